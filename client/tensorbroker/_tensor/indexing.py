"""Basic indexing, as a change to a view."""

from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from tensorbroker._graph import tracing
from tensorbroker._tensor.storage import Storage
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import index

_BASIC = frozenset({int, slice, NoneType, EllipsisType})
_tracing = tracing.active  # only there can a size be a symbol
_ARRAYS = (Storage, list, tuple, range, bool, np.bool_)


def is_array(item: Any) -> bool:
    """Is this item of a key a mask or an array of integers?"""
    if (kind := type(item)) in _BASIC:
        return False
    # A failing `isinstance` would ask an array for its `__class__`, which is slow.
    if issubclass(kind, _ARRAYS):
        return True
    return hasattr(item, "shape") and not issubclass(kind, np.generic)


def is_advanced(key: Any) -> bool:
    return any(map(is_array, key)) if isinstance(key, tuple) else is_array(key)


def indexed(view: View, key: Any) -> View:
    """The view that integers, slices, None and an ellipsis select."""
    items, (sizes, steps, offset) = key if isinstance(key, tuple) else (key,), view
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    axis, rank = 0, len(sizes)
    for item in items:
        if item is None:
            shape, strides = (*shape, 1), (*strides, 0)
        elif item is Ellipsis:
            end = axis + _spanned(items, rank)
            shape, strides, axis = shape + sizes[axis:end], strides + steps[axis:end], end
        elif axis == rank:
            _spanned(items, rank)
        elif type(item) is slice:
            size, stride = sizes[axis], steps[axis]
            if _tracing:
                start, count, step = _span(item, size)
            else:
                start, stop, step = item.indices(size)
                count = stop - start if step == 1 and stop > start else len(range(start, stop, step))
            shape += (count,)
            strides += (stride * step if step != 1 and count > 1 else stride,)
            offset += start * stride
            axis += 1
        else:
            is_plain = type(item) is int and not _tracing and 0 <= item < sizes[axis]
            offset += (item if is_plain else _position(item, axis, sizes[axis])) * steps[axis]
            axis += 1
    if axis < rank:
        shape, strides = shape + sizes[axis:], strides + steps[axis:]
    return View(shape, strides, offset)


def _spanned(items: tuple[Any, ...], rank: int) -> int:
    """The axes that an ellipsis would stand for. Raises if the items do not fit."""
    if sum([item is Ellipsis for item in items]) > 1:
        raise IndexError("an index can have only one ellipsis")
    if (count := sum([item is not None and item is not Ellipsis for item in items])) > rank:
        raise IndexError(f"too many indices: the tensor has {rank} axes, and {count} are indexed")
    return rank - count


def _span(item: slice, size: int) -> tuple[int, int, int]:
    """A slice's first position, count and step. `slice.indices` would turn symbols into numbers."""
    step = slice(None, None, item.step).indices(0)[2]
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(bound: Any, default: int) -> Any:
        if bound is None:
            return default
        return max(bound + size, low) if (bound := index(bound)) < 0 else min(bound, high)

    start, stop = clamped(item.start, low if step > 0 else high), clamped(item.stop, high if step > 0 else low)
    distance = stop - start if step > 0 else start - stop
    return start, (distance - 1) // abs(step) + 1 if distance > 0 else 0, step


def _position(item: Any, axis: int, size: int) -> int:
    try:
        position: int = index(item)
    except TypeError:
        raise IndexError(
            f"an index must be an integer, a slice, an array, None or ..., not {type(item).__name__}"
        ) from None
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of range for axis {axis}, which has size {size}")
    return position + size if position < 0 else position
