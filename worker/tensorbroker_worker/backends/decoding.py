"""Finds the arithmetic that widens narrow weights. Each kernel that reads such a weight does that afresh."""

from collections.abc import Sequence
from itertools import pairwise

from tensorbroker_protocol.ops.dtypes import ITEMSIZE, Spec
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.subgraph import Subgraph

_MAX_OPS = 16
_PACKED_ELEMENTS = 2**10


def is_packed(spec: Spec) -> bool:
    """Once it is published."""
    return ITEMSIZE[spec.dtype] < 4 and spec.size >= _PACKED_ELEMENTS and spec.dtype != "bool"


def packed_inputs(subgraph: Subgraph) -> frozenset[int]:
    nodes = subgraph.graph.nodes
    return frozenset(
        [index for index in subgraph.inputs if index in subgraph.steady and is_packed(nodes[index].spec)]
    )


def decoders(subgraph: Subgraph) -> set[int]:
    """The short chains of views and elementwise ops that lead from weights alone, one of them packed."""
    nodes, narrow = subgraph.graph.nodes, set(packed_inputs(subgraph))
    lengths = dict.fromkeys(subgraph.steady, 0)
    for index in subgraph.members:
        op, _, operands, _ = nodes[index]
        is_light = op in ("cast", "iota", "scalar", "view") or op in ELEMENTWISE
        if is_light and all(operand in lengths for operand in operands):
            length = sum(map(lengths.__getitem__, operands)) + (op != "view" and bool(operands))
            if length <= _MAX_OPS:
                lengths[index] = length
                narrow.update([] if narrow.isdisjoint(operands) else [index])
    found = {index for index in narrow if lengths[index]}
    for index in reversed(subgraph.members):
        found.update([operand for operand in nodes[index].operands if lengths[operand]] if index in found else ())
    return found


def split(nodes: Sequence[Node], chain: set[int], index: int) -> tuple[int, View, list[int]] | None:
    """A matrix as a view of its last decoder, cut into the axes that the decoders have, and each axis's count."""
    view = View.of(nodes[index].spec.shape)
    while nodes[index].op == "view":
        if (inner := view.through(nodes[index].attrs)) is None:
            return None
        index, view = nodes[index].operands[0], inner
    size, units, unvisited = nodes[index].spec.size, set[int](), [index]
    while unvisited:
        node = nodes[unvisited.pop()]
        units.update(View.of(node.spec.shape).strides)
        if node.op != "view" or node.attrs.covers(size):
            unvisited += [x for x in node.operands if x in chain and nodes[x].spec.size == size]
    shape, strides, counts = [*view.shape[:-2]], [*view.strides[:-2]], [1] * (len(view.shape) - 2)
    for length, stride in zip(view.shape[-2:], view.strides[-2:]):
        cuts = [
            length * stride,
            *sorted((unit for unit in units if stride < unit < length * stride), reverse=True),
            stride,
        ]
        if stride <= 0 or any(outer % inner for outer, inner in pairwise(cuts)):
            return None
        shape += [outer // inner for outer, inner in pairwise(cuts)]
        strides += cuts[1:]
        counts.append(len(cuts) - 1)
    return index, View(tuple(shape), tuple(strides), view.offset), counts
