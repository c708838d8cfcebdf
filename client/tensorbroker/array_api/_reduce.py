"""What every reduction shares."""

from tensorbroker._graph import ops
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor.storage import cast, node_of, restrided
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._arguments import Axes
from tensorbroker_protocol.ops.rules import Reduction
from tensorbroker_protocol.ops.views import View


def reduce(kind: str, x: Tensor, axis: Axes | None, keepdims: bool, dtype: str | None = None) -> Tensor:
    """With `dtype`, x is cast first."""
    node = node_of(arguments.tensor(x))
    return Tensor(reduced_node(kind, node if dtype is None else cast(node, dtype), axis, keepdims))


def reduced_node(kind: str, x: Node, axis: Axes | None, keepdims: bool) -> Node:
    shape = x.spec.shape
    axes = tuple(sorted(arguments.axes(axis, len(shape))))
    result = ops.apply("reduce", Reduction(kind, axes), x)
    if keepdims:
        result = restrided(result, View.of(tuple([1 if a in axes else size for a, size in enumerate(shape)])))
    return result
