"""Products that widen a narrow weight as they go, for engines that have no kernels of their own to do that in.

A panel is some of the weight's rows, as they are stored. Each is widened, and multiplied while it is in the cache.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from math import gcd, lcm, prod
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends import decoding
from tensorbroker_worker.backends.subgraph import Subgraph

_PANEL_ELEMENTS = 2**19
_LEAST_PANELS = 4

Kernel = Callable[[Node, Sequence[Spec]], Callable[..., Any]]


class Panels(NamedTuple):
    """The attributes of a "panels" node. Its operands are the left factor, and then the decoders' inputs."""

    by_depth: bool  # are the weight's rows the product's depth, or its columns?
    rows: int
    width: int
    step: int  # the rows of a panel
    decoders: tuple[tuple[Node, bool], ...]  # the inputs first. Each is cut along with the weight, or is not

    @property
    def passes(self) -> int:
        return sum(node.op not in ("input", "view") for node, is_cut in self.decoders if is_cut)

    @property
    def scratch(self) -> int:
        return sum(node.spec.nbytes for node in self._nodes(self.step) if node.op not in ("input", "view"))

    def factors(self, kernel: Kernel) -> Callable[..., Iterator[tuple[Any, Any]]]:
        """A function of the operands, which yields the two factors of each panel's product."""
        made = {count: self._nodes(count) for count in (self.step, self.rows % self.step) if count}
        calls = {
            count: [(kernel(n, [nodes[x].spec for x in n.operands]), n.operands) for n in nodes if n.operands]
            for count, nodes in made.items()
        }

        def each(a: Any, *inputs: Any) -> Iterator[tuple[Any, Any]]:
            sources = [(x.reshape(-1) if is_cut else x, is_cut) for x, (_, is_cut) in zip(inputs, self.decoders)]
            for start in range(0, self.rows, self.step):
                count = min(self.step, self.rows - start)
                values = [
                    x[len(x) * start // self.rows :][: node.spec.size].reshape(node.spec.shape) if is_cut else x
                    for (x, is_cut), node in zip(sources, made[count])
                ]
                for function, operands in calls[count]:
                    values.append(function(*map(values.__getitem__, operands)))
                panel = values[-1].reshape(count, self.width)
                yield (a[..., start : start + count], panel) if self.by_depth else (a, panel.T)

        return each

    def _nodes(self, count: int) -> list[Node]:
        """For a panel of so many rows."""
        nodes = []
        for node, is_cut in self.decoders:
            if is_cut:
                shape, axis = list(node.spec.shape), _first_axis(node)
                shape[axis] = shape[axis] * count // self.rows
                spec = Spec(node.spec.dtype, tuple(shape))
                node = node._replace(
                    spec=spec, attrs=node.attrs._replace(shape=spec.shape) if node.op == "view" else node.attrs
                )
            nodes.append(node)
        return nodes


def with_panels(subgraph: Subgraph) -> Subgraph:
    """Its products with large narrow weights become "panels" nodes, and the decoders that they replace go."""
    if not (chain := decoding.decoders(subgraph)):
        return subgraph
    nodes = list(subgraph.graph.nodes)
    readers = Counter([*subgraph.outputs, *(x for index in subgraph.members for x in nodes[index].operands)])
    for index in subgraph.members:
        if nodes[index].op == "matmul" and nodes[index].operands[1] in chain:
            nodes[index] = _in_panels(nodes, chain, readers, nodes[index]) or nodes[index]
    live = set(subgraph.outputs)
    for index in reversed(subgraph.members):
        live.update(nodes[index].operands if index in live else ())
    members = tuple([index for index in subgraph.members if index in live])
    return subgraph._replace(graph=Graph(nodes, subgraph.graph.outputs), members=members)


def _in_panels(nodes: Sequence[Node], chain: set[int], readers: Counter[int], product: Node) -> Node | None:
    (a, last), spec = product.operands, product.spec
    view = View.of(nodes[last].spec.shape)
    (*batch, depth, columns), size = view.shape, view.size
    if size < _LEAST_PANELS * _PANEL_ELEMENTS or prod(batch) != 1 or spec.dtype == "float16" or not spec.size:
        return None
    while nodes[last].op == "view" and readers[last] == 1 and (inner := view.through(nodes[last].attrs)):
        last, view = nodes[last].operands[0], inner
    matrix = View(view.shape[-2:], view.strides[-2:], view.offset)
    by_depth = matrix.covers(whole := nodes[last].spec.size)
    if readers[last] != 1 or not (by_depth or matrix.permuted((1, 0)).covers(whole)):
        return None  # another reader needs all of it anyway
    rows, width = (depth, columns) if by_depth else (columns, depth)
    decoders, leaves = _cut(nodes, chain, last)
    unit = lcm(*[rows // gcd(rows, n.spec.shape[_first_axis(n)]) for n, is_cut in decoders if is_cut])
    step = max(1, _PANEL_ELEMENTS // width // unit) * unit
    # Adding up the panels' results must not cost more than widening does.
    if 2 * step > rows or (by_depth and spec.size > step * width) or len(leaves) == len(decoders):
        return None
    return Node("panels", Panels(by_depth, rows, width, step, decoders), (a, *leaves), spec)


def _cut(nodes: Sequence[Node], chain: set[int], last: int) -> tuple[tuple[tuple[Node, bool], ...], list[int]]:
    """The decoders that can be computed panel by panel, renumbered, and the nodes that are their inputs."""
    reads: dict[tuple[int, bool], list[tuple[int, bool]]] = {}
    unvisited = [(last, True)]
    while unvisited:
        index, is_cut = key = unvisited.pop()
        if key not in reads:
            cuts = _cut_operands(nodes, nodes[index]) if is_cut and index in chain else []
            reads[key] = list(zip(nodes[index].operands, cuts))
            unvisited += reads[key]
    order = sorted(reads, key=lambda key: (bool(reads[key]), key))
    decoders = []
    for index, is_cut in order:
        node, operands = nodes[index], tuple(map(order.index, reads[index, is_cut]))
        decoders.append(
            (node._replace(operands=operands) if operands else Node("input", (), (), node.spec), is_cut)
        )
    return tuple(decoders), [index for index, is_cut in order if not reads[index, is_cut]]


def _cut_operands(nodes: Sequence[Node], node: Node) -> list[bool]:
    """Does a part of the node read the same part of each operand, or all of it? Empty if it is neither."""
    shape, axis, given = node.spec.shape, _first_axis(node), [nodes[x].spec for x in node.operands]
    if node.op == "pow":
        return []  # which may raise, in its own name
    if node.op != "view":
        return [((1,) * len(shape) + x.shape)[axis - len(shape)] > 1 for x in given]
    stride, (low, high) = node.attrs.strides[axis], node.attrs.sliced(axis, 0, 1).bounds()
    is_even = stride * shape[axis] == given[0].size and 0 <= low <= high < stride
    return [bool(stride)] if is_even or not stride else []


def _first_axis(node: Node) -> int:
    return next(axis for axis, size in enumerate(node.spec.shape) if size > 1)
