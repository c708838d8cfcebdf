"""Interpolation and adaptive pools. They go one axis at a time, with taps that are worked out on the host."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorbroker._models.aten.table import Ints, Value, op
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.formulas import cubic
from tensorbroker._tensor.operands import derive
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.symbolic.symbols import Size

_TAPS = {"linear": 2, "cubic": 4}


def _table(x: Value, function: Callable[[int, int], Array], size: int, count: int, spec: Spec) -> Value:
    """A function of an axis's old and new size. One trace serves all of those."""

    def typed(size: int, count: int) -> Array:
        return function(size, count).astype(spec.dtype)

    if Size in map(type, (size, count)):
        return tb.Tensor(derive(typed, (size, count), spec))
    return tb.asarray(typed(size, count), device=x.device)


def _step(size: int, count: int, factor: float | None, corners: bool, dtype: str) -> Any:
    """How far apart the results lie in the old axis, rounded as PyTorch's kernels have it."""
    real = np.dtype(dtype).type
    if corners:
        return real(size - 1) / real(count - 1) if count > 1 else real(0)
    return real(1 / factor) if factor else real(size) / real(count)


def _nearest(is_exact: bool, factor: float | None, has_shortcuts: bool, size: int, count: int) -> Array:
    if has_shortcuts and count in (size, 2 * size):
        return np.arange(count) // (count // size)
    at = (np.arange(count) + is_exact / 2) * _step(size, count, factor, False, "float32")
    places: Array = np.minimum(np.floor(at.astype("float32")), size - 1)
    return places


def _sources(mode: str, corners: bool, factor: float | None, dtype: str, part: int, size: int, count: int) -> Array:
    """The places of each result's taps if `part` is 0, and else their weights."""
    at, step = np.arange(count, dtype=dtype), _step(size, count, factor, corners, dtype)
    if not (mode == "linear" and size == count):
        at = at * step if corners else (at + 0.5) * step - 0.5
    at = np.maximum(at, 0) if mode == "linear" else at
    below = np.minimum(np.floor(at), size - 1)
    offsets = np.arange(_TAPS[mode])[:, None] + 1 - _TAPS[mode] // 2
    distances = abs(np.clip(at - below, 0, 1) - offsets)
    weights = 1 - distances if mode == "linear" else cubic(np, distances, -0.75)
    result: Array = weights if part else np.clip(below + offsets, 0, size - 1)
    return result


def _smoothed(mode: str, step: float, size: int, count: int) -> tuple[Array, Array]:
    """With antialiasing, the filter widens as the axis shrinks, and ends at the edges."""
    stretch, centres = max(step, 1), step * (np.arange(count) + 0.5)
    reach = _TAPS[mode] / 2 * stretch
    taps = np.maximum((centres - reach + 0.5).astype(int), 0) + np.arange(2 * math.ceil(reach) + 1)[:, None]
    distances = abs(taps + 0.5 - centres) / stretch
    weights = np.maximum(1 - distances, 0) if mode == "linear" else cubic(np, distances, -0.5)
    weights = weights * (taps < size)
    return np.minimum(taps, size - 1), weights / np.where(weights.sum(0), weights.sum(0), 1)


def _resized(x: Value, counts: Ints, factors: Any, mode: str, corners: bool, antialias: bool) -> Value:
    dtype, rank = x.dtype.name, x.ndim - 2
    if counts is None:
        counts = [size * int(f) if f % 1 == 0 else int(size * f) for size, f in zip(x.shape[2:], factors)]
    for axis, count, factor in zip(range(2, x.ndim), counts, factors or [None] * rank):
        size = x.shape[axis]
        if mode not in _TAPS:
            places = partial(_nearest, mode == "exact", factor, mode == "nearest" and rank == 2)
            x = tb.take(x, _table(x, places, size, count, Spec("int64", (count,))), axis=axis)
            continue
        if antialias and size == count:
            continue
        if antialias:
            size, count = int(size), int(count)
            picks, weights = _smoothed(mode, float(_step(size, count, factor, corners, dtype)), size, count)
            weights = weights.astype(dtype)
        else:
            sources, shape = partial(_sources, mode, corners, factor, dtype), (_TAPS[mode], count)
            picks = _table(x, partial(sources, 0), size, count, Spec("int64", shape))
            weights = _table(x, partial(sources, 1), size, count, Spec(dtype, shape))
        spread = weights.reshape(-1, count, *(1,) * (x.ndim - 1 - axis))
        x = tb.sum(tb.take(x, picks, axis=axis) * spread, axis=axis)
    return x


def _is_fixed_point(arguments: Mapping[str, Any]) -> str | None:
    return None if "float" in arguments["dtype"] else "integers"


def _add_nearest(name: str, mode: str) -> None:
    op(f"{name}.vec", "moving")(lambda x, counts, factors: _resized(x, counts, factors, mode, False, False))
    op(name, "moving")(lambda x, counts, *factors: _resized(x, counts, factors, mode, False, False))


def _add_smooth(name: str, mode: str, antialias: bool = False) -> None:
    @op(f"{name}.vec", refuses=_is_fixed_point)
    def row(x: Value, counts: Ints, corners: bool, factors: Any) -> Value:
        return _resized(x, counts, factors, mode, corners, antialias)

    op(name, refuses=_is_fixed_point)(lambda x, counts, corners, *factors: row(x, counts, corners, factors))


def _windows(size: int, count: int) -> tuple[Array, Array]:
    """For each of an adaptive pool's results, its window's places, with the last repeated, and their number."""
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    return np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1), ends - starts


def _adaptive_means(x: Value, counts: Ints) -> Value:
    axes = range(x.ndim - len(counts), x.ndim)
    if all(type(count) is int and count == 1 for count in counts):
        return tb.mean(x, axis=axes, keepdims=True)
    for axis, count in zip(axes, counts):
        rows = tb.moveaxis(x, axis, -1)
        if not count:
            means = rows[..., :0]
        elif rows.shape[-1] % count == 0:
            means = tb.mean(tb.reshape(rows, (*rows.shape[:-1], count, rows.shape[-1] // count)), axis=-1)
        else:
            places, lengths = _windows(int(rows.shape[-1]), int(count))
            values = tb.where(np.arange(places.shape[1]) < lengths[:, None], tb.take(rows, places, axis=-1), 0)
            means = tb.sum(values, axis=-1) / lengths.astype(x.dtype)
        x = tb.moveaxis(means, -1, axis)
    return x


def _adaptive_maxima(x: Value, counts: Ints) -> tuple[Value, Value]:
    """The last axis goes first, so that the first of equal values wins."""
    sizes = x.shape[-len(counts) :]
    places = tb.broadcast_to(tb.reshape(tb.arange(math.prod(sizes), device=x.device), sizes), x.shape)
    for axis, count in zip(range(-1, -1 - len(counts), -1), counts[::-1]):
        both = [tb.moveaxis(t, axis, -1) for t in (x, places)]
        if count == 1:
            values, candidates = (t[..., None, :] for t in both)
        else:
            picks = _windows(int(x.shape[axis]), int(count))[0] if count else np.zeros((0, 1), "int64")
            values, candidates = (tb.take(t, picks, axis=-1) for t in both)
        best = tb.take_along_axis(candidates, tb.argmax(values, axis=-1, keepdims=True))[..., 0]
        x, places = tb.moveaxis(tb.max(values, axis=-1), -1, axis), tb.moveaxis(best, -1, axis)
    return x, places


for _rank, _linear in enumerate(["linear", "bilinear", "trilinear"], 1):
    _add_nearest(f"upsample_nearest{_rank}d", "nearest")
    _add_nearest(f"_upsample_nearest_exact{_rank}d", "exact")
    _add_smooth(f"upsample_{_linear}{_rank}d", "linear")
    op(f"adaptive_avg_pool{_rank}d")(_adaptive_means)
    op(f"adaptive_max_pool{_rank}d", "jumping")(_adaptive_maxima)
op("_adaptive_avg_pool2d _adaptive_avg_pool3d")(_adaptive_means)
_add_smooth("upsample_bicubic2d", "cubic")
_add_smooth("_upsample_bilinear2d_aa", "linear", antialias=True)
_add_smooth("_upsample_bicubic2d_aa", "cubic", antialias=True)
