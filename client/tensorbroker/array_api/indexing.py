"""Taking elements by index. A negative index counts from the end, and one out of range raises IndexError."""

from math import prod
from typing import Any

from tensorbroker._graph import dtypes, ops
from tensorbroker._tensor.storage import dtype_of, node_in_shape, node_of, viewed
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.elementwise import minimum
from tensorbroker.array_api.manipulation import moveaxis, reshape
from tensorbroker_protocol.ops.dtypes import INTEGERS, Array
from tensorbroker_protocol.ops.views import View


def take(x: Tensor, indices: Any, /, *, axis: int | None = None) -> Tensor:
    """Without an axis, x is flattened first. `indices` may have any shape."""
    x = arguments.tensor(x)
    if axis is None:
        x, axis = reshape(x, -1), 0
    return take_at(x, indices, arguments.axis(axis, x.ndim), isinstance(indices, Tensor))


def take_at(x: Tensor, indices: Any, axis: int, may_fail: bool) -> Tensor:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    picks = as_indices(x, indices, size)
    table, flat = node_in_shape(x, (*before, size, prod(after))), node_in_shape(picks, (picks.size,))
    return viewed(gather(Tensor(table), Tensor(flat), may_fail), View.of((*before, *picks.shape, *after)))


def take_along_axis(x: Tensor, indices: Any, /, *, axis: int = -1) -> Tensor:
    x = arguments.tensor(x)
    axis = arguments.axis(axis, x.ndim)
    picks = as_indices(x, indices, x.shape[axis])
    if picks.ndim != x.ndim:
        raise ValueError(f"indices of shape {picks.shape} must have as many axes as shape {x.shape}")
    taken = gather(moveaxis(x, axis, -1)[..., None], moveaxis(picks, axis, -1), isinstance(indices, Tensor))
    return moveaxis(taken[..., 0], -1, axis)


def gather(table: Tensor, picks: Tensor, may_fail: bool = False) -> Tensor:
    """Rows of table (..., n, c) at picks (..., i). Leading axes broadcast. Unchecked picks `may_fail`."""
    node = ops.apply("gather", (), node_of(table), node_of(picks))
    node.may_fail |= may_fail
    return Tensor(node)


def check_range(indices: Array, size: int) -> None:
    if indices.size and not -size <= int(indices.min()) <= int(indices.max()) < size:
        worst = int(indices.max()) if int(indices.max()) >= size else int(indices.min())
        raise IndexError(f"index {worst} is out of range for an axis of size {size}")


def as_indices(x: Tensor, indices: Any, size: int) -> Tensor:
    """As int32 or int64, beside x. Those on the host are checked here, so that the error is on this line."""
    if not isinstance(indices, Tensor):
        indices, dtype = dtypes.host_array(indices)
        if not indices.size:
            indices = indices.astype("int64")
        elif dtype in INTEGERS:
            check_range(indices, size)
    picks = indices if isinstance(indices, Tensor) else arguments.tensors([x, indices])[1]
    if dtype_of(picks) not in INTEGERS:
        raise TypeError(f"indices must be integers, not {picks.dtype}")
    if dtype_of(picks) == "uint64":
        picks = minimum(picks, size)  # a huge one must not wrap to a valid negative index
    return picks if dtype_of(picks) in ("int32", "int64") else picks.astype("int64")
