"""Depthwise convolutions, as sums over the last axes of windows times filters.

An image's rows are too short for NumPy's inner loop. With the channels last, that loop takes all of them for a row.
"""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_worker.backends.numpy import threads

_LEAST_CHANNELS = 16
_BLOCK_ELEMENTS = 2**17


def channel_axis(windows: Array, filters: Array, taps: int) -> int | None:
    """Of two arrays of one shape, (..., channels, *positions, *taps). None unless each channel has a plane of its
    own, and one filter for all of its positions.
    """
    varying = [axis for axis in range(windows.ndim - taps) if filters.strides[axis] and filters.shape[axis] > 1]
    if not varying or windows.shape[axis := varying[-1]] < _LEAST_CHANNELS or min(windows.strides) < 0:
        return None
    span = _span(windows, axis)
    overlaps = span < prod(windows.shape[axis + 1 :]) and axis < windows.ndim - taps - 1
    is_aligned = not any(stride % windows.itemsize for stride in windows.strides)
    return axis if overlaps and is_aligned and span * windows.itemsize <= windows.strides[axis] else None


def convolve(windows: Array, filters: Array, taps: int, axis: int) -> Array:
    result, span = np.empty(windows.shape[:-taps], windows.dtype), _span(windows, axis)
    inner = list(range(windows.ndim - axis - 1))
    last = len(inner) - taps - 1
    # Where positions lie side by side, the filters are repeated, so that a whole row makes one loop.
    run = windows.shape[-taps - 1] if windows.strides[-taps - 1] == windows.itemsize else 1

    def compute(key: tuple[int | slice, ...]) -> None:
        x, w = windows[key], np.moveaxis(filters[key], 0, -1)[(0,) * (last + 1)]
        planes = np.ascontiguousarray(as_strided(x, (span, len(x)), (x.itemsize, x.strides[0])))
        shape, strides = [*x.shape[1:], run * len(x)], [*(n * len(x) for n in x.strides[1:]), x.itemsize]
        shape[last] //= run
        sums = np.einsum(
            as_strided(planes, shape, strides),
            [*inner, ...],
            np.tile(w.copy(), run),
            [*inner[-taps:], ...],
            [*inner[:-taps], ...],
        )
        result[key] = np.moveaxis(sums.reshape(*x.shape[1:-taps], len(x)), -1, 0)

    step = _LEAST_CHANNELS * max(1, _BLOCK_ELEMENTS // span // _LEAST_CHANNELS)
    cuts = [slice(at, at + step) for at in range(0, windows.shape[axis], step)]
    keys = [(*outer, cut) for outer in np.ndindex(windows.shape[:axis]) for cut in cuts]
    threads.for_each(compute, keys, windows.nbytes)
    return result


def _span(windows: Array, axis: int) -> int:
    """How many elements lie between a channel's first and its last."""
    pairs = zip(windows.shape[axis + 1 :], windows.strides[axis + 1 :])
    return 1 + sum([(size - 1) * stride for size, stride in pairs]) // windows.itemsize
