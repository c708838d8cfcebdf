"""Finding and choosing elements."""

import operator
from typing import Any

from tensorbroker import _dtypes as dtypes
from tensorbroker import _graph as graph
from tensorbroker._graph import Node
from tensorbroker._tensor import Tensor, cast, gathered
from tensorbroker.array_api._reduce import reduce


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first of equal values wins, and NaN beats every number. Without an axis, the index is flat."""
    return reduce("argmax", x, None if axis is None else operator.index(axis), keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first of equal values wins, and NaN beats every number. Without an axis, the index is flat."""
    return reduce("argmin", x, None if axis is None else operator.index(axis), keepdims)


def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    items, kinds, owner = gathered((condition, x1, x2))
    common = dtypes.promote(*kinds[1:])
    nodes = (
        cast(item, dtype) if type(item) is Node else graph.scalar(item, dtype)
        for item, dtype in zip(items, ("bool", common, common))
    )
    return Tensor(graph.apply("where", (), *nodes, owner=owner))
