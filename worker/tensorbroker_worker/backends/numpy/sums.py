"""Sums of floats that are accurate in any layout.

NumPy adds in pairs only along the axis that is innermost in memory. Along the others it keeps a running total,
whose error grows with their length. A worker has a view where the user's NumPy would have made a copy, so it cannot
count on the layout.
"""

from math import prod
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array

LONGEST_RUN = 32  # of terms that are added one after another
_CACHED_ELEMENTS = 2**18


def total(axes: tuple[int, ...], x: Array) -> Any:
    wide = np.promote_types(x.dtype, np.float32)
    return _total(x, axes, wide).squeeze(axes).astype(x.dtype, copy=False)


def _total(x: Array, axes: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """It keeps the axes."""
    running = _running(x, axes)
    if prod([x.shape[axis] for axis in running]) <= LONGEST_RUN:
        return np.add.reduce(x, axes, dtype, keepdims=True)
    # Cutting the outermost axis leaves the longest stretches of memory whole.
    is_large = x.size > _CACHED_ELEMENTS
    axis = max(_by_stride(x) if is_large else running, key=lambda axis: abs(x.strides[axis]))
    length = x.shape[axis]
    if is_large or (length > LONGEST_RUN and length % LONGEST_RUN):
        cut = length // 2 if is_large else length
        cut = cut - cut % LONGEST_RUN or cut
        first, second = (_total(x[(*[slice(None)] * axis, half)], axes, dtype) for half in np.s_[:cut, cut:])
        return np.add(first, second, out=first) if axis in axes else np.concatenate((first, second), axis)
    run = min(length, LONGEST_RUN)
    runs = x.reshape(*x.shape[:axis], run, length // run, *x.shape[axis + 1 :])
    return _total(np.add.reduce(runs, axis, dtype), axes, dtype)


def _running(x: Array, axes: tuple[int, ...]) -> list[int]:
    """Those of the axes along which NumPy may keep a running total."""
    order = _by_stride(x)
    has_innermost = len(order) < 2 or 0 < abs(x.strides[order[0]]) < abs(x.strides[order[1]])
    return [axis for axis in order[has_innermost:] if axis in axes]


def _by_stride(x: Array) -> list[int]:
    return sorted([axis for axis, size in enumerate(x.shape) if size > 1], key=lambda axis: abs(x.strides[axis]))
