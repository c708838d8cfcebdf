"""Basic indexing, as a change to a view."""

import operator
from typing import Any

import numpy as np

from tensorbroker_protocol.views import View


def is_array(item: Any) -> bool:
    """Is this item of a key a mask or an array of integers?"""
    if isinstance(item, list | tuple | range | bool | np.bool_):
        return True
    return hasattr(item, "shape") and not isinstance(item, np.generic)


def is_advanced(key: Any) -> bool:
    return any(map(is_array, key)) if isinstance(key, tuple) else is_array(key)


def indexed(view: View, key: Any) -> View:
    """The view that integers, slices, None and an ellipsis select."""
    items = key if isinstance(key, tuple) else (key,)
    ellipses = sum(item is Ellipsis for item in items)
    consumed = sum(item is not None for item in items) - ellipses
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    if consumed > len(view.shape):
        raise IndexError(f"too many indices: the tensor has {len(view.shape)} axes, and {consumed} are indexed")
    shape: list[int] = []
    strides: list[int] = []
    offset, axis = view.offset, 0
    for item in items if ellipses else (*items, Ellipsis):
        if item is None:
            shape.append(1)
            strides.append(0)
        elif item is Ellipsis:
            skipped = len(view.shape) - consumed
            shape += view.shape[axis : axis + skipped]
            strides += view.strides[axis : axis + skipped]
            axis += skipped
        elif isinstance(item, slice):
            chosen = range(*item.indices(view.shape[axis]))
            shape.append(len(chosen))
            strides.append(view.strides[axis] * (chosen.step if len(chosen) > 1 else 1))
            offset += chosen.start * view.strides[axis]
            axis += 1
        else:
            offset += _position(item, axis, view.shape[axis]) * view.strides[axis]
            axis += 1
    return View(tuple(shape), tuple(strides), offset)


def _position(item: Any, axis: int, size: int) -> int:
    try:
        position = operator.index(item)
    except TypeError:
        raise IndexError(
            f"an index must be an integer, a slice, an array, None or ..., not {type(item).__name__}"
        ) from None
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of range for axis {axis}, which has size {size}")
    return position % size
