"""Ordering. Every sort is stable, and NaN counts as the largest value."""

from typing import NamedTuple

from tensorbroker._graph import ops
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.indexing import take_along_axis
from tensorbroker.array_api.manipulation import flip, moveaxis
from tensorbroker_protocol.symbolic.symbols import index


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def sort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    return _ordered("sort", x, axis, descending)


def argsort(x: Tensor, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Tensor:
    order = _ordered("argsort", x, axis, descending)
    return order.shape[axis] - 1 - order if descending else order


def topk(x: Tensor, k: int, /, *, axis: int = -1, largest: bool = True) -> TopK:
    """The k largest or smallest values along an axis, best first, and their indices."""
    x = arguments.tensor(x)
    axis = arguments.axis(axis, x.ndim)
    if not 0 <= index(k) <= x.shape[axis]:
        raise ValueError(f"cannot take the top {k} of an axis of size {x.shape[axis]}")
    indices = argsort(x, axis=axis, descending=largest)[arguments.along(axis, x.ndim, slice(k))].copy()
    return TopK(take_along_axis(x, indices, axis=axis), indices)


def _ordered(op: str, x: Tensor, axis: int, descending: bool) -> Tensor:
    if axis is None:
        raise TypeError(f"{op} needs an axis: for the whole tensor, pass x.ravel()")
    rows = moveaxis(x, axis, -1)
    # Reversing before and after keeps equal values in their order.
    result = Tensor(ops.apply(op, (), node_of(flip(rows, axis=-1) if descending else rows)))
    return moveaxis(flip(result, axis=-1) if descending else result, -1, axis).copy()
