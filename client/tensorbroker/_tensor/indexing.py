"""Basic indexing, as a change to a view."""

from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from tensorbroker._tensor.storage import Storage
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import Size, index

_BASIC = frozenset({int, slice, NoneType, EllipsisType})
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
    ellipses, consumed = 0, len(items)
    for item in items:
        if item is None or item is Ellipsis:
            ellipses, consumed = ellipses + (item is Ellipsis), consumed - 1
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    if consumed > len(sizes):
        raise IndexError(f"too many indices: the tensor has {len(sizes)} axes, and {consumed} are indexed")
    shape: list[int] = []
    strides: list[int] = []
    axis = 0
    for item in items:
        if type(item) is slice:
            size, stride = sizes[axis], steps[axis]
            if type(size) is int and type(item.start) is not Size and type(item.stop) is not Size:
                start, stop, step = item.indices(size)
                count = stop - start if step == 1 and stop > start else len(range(start, stop, step))
            else:
                start, count, step = _span(item, size)
            shape.append(count)
            strides.append(stride * step if step != 1 and count > 1 else stride)
            offset += start * stride
            axis += 1
        elif type(item) is int and type(size := sizes[axis]) is int and 0 <= item < size:
            offset += item * steps[axis]
            axis += 1
        elif item is None:
            shape.append(1)
            strides.append(0)
        elif item is Ellipsis:
            end = axis + len(sizes) - consumed
            shape += sizes[axis:end]
            strides += steps[axis:end]
            axis = end
        else:
            offset += _position(item, axis, sizes[axis]) * steps[axis]
            axis += 1
    return View(tuple(shape) + sizes[axis:], tuple(strides) + steps[axis:], offset)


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
