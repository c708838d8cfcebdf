"""Basic indexing, as a change to a view."""

import operator
from typing import Any

import numpy as np

from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.views import View


def is_array_index(item: Any) -> bool:
    return isinstance(item, list | range) or (hasattr(item, "shape") and not isinstance(item, np.generic))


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
    if isinstance(item, bool | np.bool_) or (is_array_index(item) and np.ndim(item) != 0):
        raise Unsupported(
            "masks are not supported as indices, and an array of integers only as the one index of a read. "
            "Use tb.where or tb.take."
        )
    try:
        position = operator.index(item)
    except TypeError:
        raise IndexError(f"an index must be an integer, a slice, None or ..., not {type(item).__name__}") from None
    if not -size <= position < size:
        raise IndexError(f"index {position} is out of range for axis {axis}, which has size {size}")
    return position % size
