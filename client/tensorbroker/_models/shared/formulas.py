"""Formulas that both tables have, under other names and with other arguments. `xp` is the namespace."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorbroker._graph import ops
from tensorbroker._models.shared.values import Value
from tensorbroker._tensor.storage import node_of
from tensorbroker.array_api._arguments import along
from tensorbroker.array_api._scattering import scatter, scatter_combining
from tensorbroker.nn._pooling import Pooling


def truncated_quotient(xp: Any, a: Value, b: Value) -> Value:
    """Of integers, rounded towards zero."""
    if xp is np and np.all(a >= 0) and np.all(b > 0):
        return a // b  # which decides nothing on the remainder of a symbol
    return a // b + xp.astype((a % b != 0) & ((a < 0) != (b < 0)), a.dtype)


def truncated_remainder(xp: Any, a: Value, b: Value) -> Value:
    """With the sign of `a`, as C's fmod has it."""
    return xp.copysign(abs(a) % abs(b), a) if a.dtype.kind == "f" else a - truncated_quotient(xp, a, b) * b


def extreme(xp: Any, name: str, x: Value, **options: Any) -> Value:
    """Of no elements, the end of the dtype's range."""
    if x.size:
        return getattr(xp, name)(x, **options)
    ends: Any = (-math.inf, math.inf) if x.dtype.kind == "f" else (False, True)
    if x.dtype.kind in "iu":
        ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return xp.full_like(xp.sum(x, **options), ends[name == "min"], dtype=x.dtype)


def log_sum_exp(xp: Any, x: Value, *, axis: Any, keepdims: bool) -> Value:
    top = extreme(xp, "max", x, axis=axis, keepdims=True)
    top = xp.where(xp.isfinite(top), top, 0)
    result = xp.log(xp.sum(xp.exp(x - top), axis=axis, keepdims=True)) + top
    return result if keepdims else xp.squeeze(result, axis)


def taken(xp: Any, x: Value, indices: Value, axis: int) -> Value:
    """Of a table that is widened, only what is taken is."""
    if xp is np or (node := node_of(x)).op not in ("cast", "from_bfloat16"):
        return xp.take(x, indices, axis=axis)
    picked = taken(xp, xp.Tensor(node.operands[0]), indices, axis)
    return xp.Tensor(ops.apply(node.op, node.attrs, node_of(picked)))


def _as_far_as(x: Value, indices: Value, axis: int) -> Value:
    """The part of x that the indices span on the other axes."""
    return x[tuple([slice(None if n == axis % x.ndim else size) for n, size in enumerate(indices.shape)])]


def gathered_elements(xp: Any, x: Value, indices: Value, axis: int) -> Value:
    return xp.take_along_axis(_as_far_as(x, indices, axis), indices, axis=axis)


def scattered_rows(xp: Any, base: Value, indices: Value, updates: Value, combiner: str | None) -> Value:
    """`combiner` names the function that joins an update to what is there. Without one, the last update wins."""
    if combiner is None:
        return scatter(base, indices, updates)
    return scatter_combining(base, indices, updates, getattr(xp, combiner))


def scattered_elements(xp: Any, x: Value, indices: Value, updates: Value, axis: int, combiner: str | None) -> Value:
    result = x.copy()
    part, picks, values = (xp.moveaxis(t, axis, -1) for t in (_as_far_as(result, indices, axis), indices, updates))
    part[...] = scattered_rows(xp, part[..., None], picks, values[..., None], combiner)[..., 0]
    return result


def padded(xp: Any, x: Value, amounts: Sequence[tuple[int, int, int]], mode: str, **fill: Any) -> Value:
    """Each amount is an axis, and what goes before and after it. A negative one cuts."""
    widths = [(0, 0)] * x.ndim
    for axis, before, after in amounts:
        total = before + x.shape[axis] + after
        x = x[along(axis, x.ndim, slice(max(-before, 0), max(0, x.shape[axis] + min(after, 0))))]
        lead = min(max(before, 0), total)
        widths[axis] = (lead, total - lead - x.shape[axis])
    return xp.pad(x, widths, mode, **fill) if x.ndim else x


def places_of_maxima(xp: Any, pooling: Pooling, x: Value, maxima: Value, places: Value) -> Value:
    """For each window, what `places` holds where the window's maximum comes first."""
    flat = (*maxima.shape, math.prod(pooling.kernel))
    values, candidates = xp.reshape(pooling.windows(x, 0), flat), xp.reshape(pooling.windows(places, -1), flat)
    is_top = (values == maxima[..., None]) | xp.isnan(values)
    return xp.take_along_axis(candidates, xp.argmax(is_top & (candidates >= 0), axis=-1, keepdims=True))[..., 0]


def cubic(xp: Any, distance: Value, a: float) -> Value:
    """The weight of a tap in a cubic interpolation."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))
