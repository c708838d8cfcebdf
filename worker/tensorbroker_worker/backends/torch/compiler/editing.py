"""A subgraph that a rewrite is changing, and the questions that rewrites ask of it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_protocol.ops.rules import ALL_OPS, PRODUCTS
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.backends.torch.compiler.steps import Traits, rounding


def precision_of(node: Node, traits: Traits) -> str:
    precision = ALL_OPS[node.op].attrs(*node.attrs[:1] if node.op == "matmul" else node.attrs).precision
    return rounding(precision, node.spec.dtype, traits)


def widened_from(nodes: Sequence[Node], index: int) -> str | None:
    """The floats of 16 bits that a node only makes float32. A weight of bfloat16 is held as its bits."""
    op, _, operands, spec = nodes[index]
    if op == "cast" and spec.dtype == "float32" and nodes[operands[0]].spec.dtype == "float16":
        return "float16"
    return "bfloat16" if op == "from_bfloat16" else None


class Editor:
    """A node keeps its number and its spec when it is replaced. `readers` are those from before any change."""

    def __init__(self, subgraph: Subgraph, traits: Traits) -> None:
        self.subgraph, self.traits, self.nodes = subgraph, traits, list(subgraph.graph.nodes)
        self.order = {index: place for place, index in enumerate(subgraph.members)}
        # Each of these needs memory of its own, at its own place in the order.
        self.pinned = {*subgraph.outputs, *subgraph.saved, *subgraph.reuses, *subgraph.reuses.values()}
        self.readers: defaultdict[int, list[int]] = defaultdict(list)
        for index in subgraph.members:
            for operand in self.nodes[index].operands:
                self.readers[operand].append(index)
        self._added: defaultdict[int, list[int]] = defaultdict(list)  # by the member that they come before

    def each(self, op: str) -> Iterator[tuple[int, Node]]:
        """The members with this op that may be replaced."""
        for index in self.subgraph.members:
            if (node := self.nodes[index]).op == op and node.spec.size and index not in self.pinned:
                yield index, node

    def add(self, before: int, op: str, attrs: Any, operands: tuple[int, ...], spec: Spec) -> int:
        self._added[before].append(len(self.nodes))
        self.nodes.append(Node(op, attrs, operands, spec))
        return len(self.nodes) - 1

    def viewed(self, before: int, base: int, view: View) -> int:
        return self.add(before, "view", view, (base,), Spec(self.nodes[base].spec.dtype, view.shape))

    def redirect(self, index: int, base: int, view: View | None = None) -> None:
        """Make a node a view of another, which by default is a reshape."""
        spec = self.nodes[index].spec
        self.nodes[index] = Node("view", view or View.of(spec.shape), (base,), spec)

    def source(self, index: int) -> tuple[int, View]:
        """A node as one view of the first node that it shows."""
        view = View.of(self.nodes[index].spec.shape)
        while index in self.order and index not in self.pinned and (node := self.nodes[index]).op == "view":
            if (inner := view.through(node.attrs)) is None:
                break
            index, view = node.operands[0], inner
        return index, view

    def is_reshape(self, index: int) -> bool:
        node = self.nodes[index]
        return (
            index in self.order and node.op == "view" and node.attrs.covers(self.nodes[node.operands[0]].spec.size)
        )

    def only_reader(self, index: int, op: str) -> tuple[int, int] | None:
        """The one node that reads this one, past any reshapes, if it has this op. And the operand that it reads."""
        while len(readers := self.readers[index]) == 1 and self.pinned.isdisjoint((index, *readers)):
            if not self.is_reshape(readers[0]):
                return (readers[0], index) if self.nodes[readers[0]].op == op else None
            index = readers[0]
        return None

    def bias(self, product: int) -> tuple[int, int, View] | None:
        """The sum that is a product's only reader and adds one row to each of its own, and that row's source."""
        if (found := self.only_reader(product, "add")) is None:
            return None
        (total, term), spec = found, self.nodes[product].spec
        (row,) = set(self.nodes[total].operands) - {term}
        base, view = self.source(row)
        if self.nodes[total].spec.size != spec.size or not view.size == spec.shape[-1] == (view.shape or (0,))[-1]:
            return None
        is_ready = self.order.get(base, -1) < self.order[product]
        return (total, base, View((view.size,), view.strides[-1:], view.offset)) if is_ready else None

    def uses(self, index: int) -> list[tuple[int, str | None]]:
        """What reads a node or its views, each with its precision if it takes that as a factor."""
        found: list[tuple[int, str | None]] = []
        names = [index]
        for name in names:
            found += [(name, None)] * (name in self.pinned)
            for reader in self.readers[name]:
                if (node := self.nodes[reader]).op == "view":
                    names.append(reader)
                elif node.op in PRODUCTS and name not in node.operands[PRODUCTS[node.op] :]:
                    found.append((reader, precision_of(node, self.traits)))
                else:
                    found.append((reader, None))
        return found

    def edited(self) -> Subgraph:
        """Without the nodes that nothing reads any more."""
        if not self._added:
            return self.subgraph
        members = [index for member in self.subgraph.members for index in (*self._added.get(member, ()), member)]
        live = set(self.subgraph.outputs)
        for index in reversed(members):
            live.update(self.nodes[index].operands if index in live else ())
        graph = Graph(self.nodes, self.subgraph.graph.outputs)
        return self.subgraph._replace(graph=graph, members=tuple([index for index in members if index in live]))
