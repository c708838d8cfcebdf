"""Rewrites a graph so that it serves several callers at once, each along a new leading axis."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorbroker_protocol.ops.dtypes import Shape, Spec
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_protocol.ops.routines import ROUTINES
from tensorbroker_protocol.ops.rules import Along, infer
from tensorbroker_protocol.ops.views import View


class _Builder:
    def __init__(self, callers: int) -> None:
        self.callers = callers
        self.nodes: list[Node] = []
        self.stacked: set[int] = set()

    def add(self, op: str, attrs: Any, operands: Sequence[int]) -> int:
        spec = infer(op, attrs, *(self.nodes[operand].spec for operand in operands))
        self.nodes.append(Node(op, attrs, tuple(operands), spec))
        return len(self.nodes) - 1

    def shape(self, index: int) -> Shape:
        return self.nodes[index].spec.shape

    def stack(self, index: int) -> int:
        """The value with a leading axis of callers, repeated if they all share it."""
        if index in self.stacked:
            return index
        shape = self.shape(index)
        return self.add("view", View.of(shape).broadcast((self.callers, *shape)), [index])

    def align(self, index: int, rank: int) -> int:
        """Pad a stacked value to `rank` axes of its own, so that broadcasting keeps the callers in front."""
        shape = self.shape(index)
        if index not in self.stacked or len(shape) - 1 == rank:
            return index
        return self.add("view", View.of((shape[0], *(1,) * (rank + 1 - len(shape)), *shape[1:])), [index])

    def per_caller(self, view: View, base: int) -> View:
        stride = self.nodes[base].spec.size // self.callers
        return View((self.callers, *view.shape), (stride, *view.strides), view.offset)


def _broadcasting(builder: _Builder, node: Node, operands: list[int]) -> int:
    return builder.add(node.op, node.attrs, [builder.align(x, len(node.spec.shape)) for x in operands])


def _gather(builder: _Builder, node: Node, operands: list[int]) -> int:
    rank = len(node.spec.shape)
    return builder.add("gather", (), [builder.align(operands[0], rank), builder.align(operands[1], rank - 1)])


def _convolve(builder: _Builder, node: Node, operands: list[int]) -> int:
    rank = len(node.spec.shape)
    return builder.add(
        node.op, node.attrs, [builder.align(operands[0], rank), builder.align(operands[1], rank + 1)]
    )


def _view(builder: _Builder, node: Node, operands: list[int]) -> int:
    return builder.add("view", builder.per_caller(node.attrs, operands[0]), operands)


def _assign(builder: _Builder, node: Node, operands: list[int]) -> int:
    base, value = map(builder.stack, operands)
    return builder.add("assign", builder.per_caller(node.attrs, base), [base, value])


def _concat(builder: _Builder, node: Node, operands: list[int]) -> int:
    return builder.add("concat", Along(node.attrs.axis + 1), [builder.stack(x) for x in operands])


def _over_axes(builder: _Builder, node: Node, operands: list[int]) -> int:
    return builder.add(node.op, node.attrs._replace(axes=tuple(a + 1 for a in node.attrs.axes)), operands)


def _scan(builder: _Builder, node: Node, operands: list[int]) -> int:
    return builder.add("scan", node.attrs._replace(axis=node.attrs.axis + 1), operands)


def _repeating(builder: _Builder, node: Node, operands: list[int]) -> int:
    """For an op that repeats itself over the leading axes, which all of its operands have."""
    return builder.add(node.op, node.attrs, [builder.stack(x) for x in operands])


# For every op that has operands: what to do when at least one of them is stacked.
RULES: dict[str, Callable[[_Builder, Node, list[int]], int]] = {
    "assign": _assign,
    "concat": _concat,
    "convolve": _convolve,
    "gather": _gather,
    "scan": _scan,
    "view": _view,
    **dict.fromkeys(["argsort", "pool", "scatter", "searchsorted", "sort", *ROUTINES], _repeating),
    **dict.fromkeys(["normalise", "reduce", "softmax"], _over_axes),
    **dict.fromkeys(["attention", "cast", "gelu", "matmul", *ELEMENTWISE], _broadcasting),
}


def vmap(graph: Graph, callers: int, private: Sequence[bool]) -> Graph:
    """`private` marks the inputs that differ between callers. Those, and all outputs, gain the axis."""
    builder = _Builder(callers)
    stacked_inputs = {index for index, own in zip(graph.inputs, private) if own}
    moved: list[int] = []
    for index, node in enumerate(graph.nodes):
        operands = [moved[operand] for operand in node.operands]
        if index in stacked_inputs:
            moved.append(builder.add("input", Spec(node.spec.dtype, (callers, *node.spec.shape)), ()))
        elif builder.stacked.intersection(operands):
            moved.append(RULES[node.op](builder, node, operands))
        else:
            moved.append(builder.add(node.op, node.attrs, operands))
            continue
        builder.stacked.add(moved[-1])
    outputs = [builder.stack(moved[output]) for output in graph.outputs]
    return Graph(builder.nodes, outputs)
