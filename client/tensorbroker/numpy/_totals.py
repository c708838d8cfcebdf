"""The total weight in each bin, with the same bits in every run. Each kind of worker has its own best way."""

import math
from typing import Any

import numpy as np

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _namespace as tb
from tensorbroker.array_api._scattering import scatter
from tensorbroker.array_api.indexing import gather
from tensorbroker.numpy._dispatch import on_tensors, xp
from tensorbroker.numpy._located import is_recording

_LEAST_RUN = 8
# Threads that add to one place wait for each other, so few bins are copied until there are about this many places.
_SPREAD_PLACES = 2**16
_EXPONENTS = range(-1022, 1025)  # those n for which 2 ** -n is a float64
_NOT_FINITE = _EXPONENTS.stop


def totals(bins: Any, weights: Any, count: int) -> Any:
    """Without weights, each element counts as 1. What falls in the bin `count` is left out."""
    lease = None if is_recording() else bins._owner.connection.leases.current
    if lease and lease.backend == "cpu":
        return on_tensors(_in_order, bins, weights, count + 1)[:count].copy()
    if lease and lease.capabilities.engine == "torch" and (weights is None or weights.dtype.kind != "c"):
        return on_tensors(_by_atomics, bins, weights, count + 1)[:count].copy()
    return _by_sorting(bins, weights, count)


def _ones(bins: Tensor) -> Tensor:
    return tb.broadcast_to(tb.ones((), dtype="int64", device=bins.device), bins.shape)


def _in_order(bins: Tensor, weights: Tensor | None, count: int) -> Tensor:
    weights = _ones(bins) if weights is None else weights
    wide = np.promote_types(weights.dtype, float) if weights.dtype.kind in "fc" else weights.dtype
    zeros = tb.zeros((count, 1), dtype=wide, device=bins.device)
    return scatter(zeros, bins.astype("int64"), weights.astype(wide)[:, None], "sum")[:, 0].astype(weights.dtype)


def _by_atomics(bins: Tensor, weights: Tensor | None, count: int) -> Tensor:
    bins, weights = bins.astype("int32" if count < 2**31 else "int64"), _ones(bins) if weights is None else weights
    if weights.dtype.kind == "f":
        return _of_floats(bins, weights.astype("float64"), count).astype(weights.dtype)
    return _of_integers(bins, weights.astype("int64")[:, None], count)[:, 0].astype(weights.dtype)


def _of_integers(bins: Tensor, rows: Tensor, count: int) -> Tensor:
    """The order of their adds cannot change their totals."""
    copies = 1 << (max(1, min(_SPREAD_PLACES, bins.size) // count).bit_length() - 1)
    places = bins + (tb.arange(bins.size, dtype="int64", device=bins.device) & (copies - 1)) * count
    zeros = tb.zeros((copies * count, rows.shape[1]), dtype="int64", device=bins.device)
    return scatter(zeros, places, rows, "sum").reshape(copies, count, -1).sum(axis=0)


def _of_floats(bins: Tensor, weights: Tensor, count: int) -> Tensor:
    """In fixed point. Each weight is two integer digits, below the power of two that bounds its bin's weights.

    A bin with NaN or an infinity counts, in place of digits, the weights that make it +inf and those that make it
    -inf. NaN is both.
    """
    own = tb.clip(tb.ceil(tb.log2(abs(weights))), _EXPONENTS[0], _EXPONENTS[-1])
    own = tb.where(abs(weights) < math.inf, own, _NOT_FINITE).astype("int32")
    least = tb.full((count, 1), _EXPONENTS[0], dtype="int32", device=bins.device)
    exponents = scatter(least, bins, own[:, None], "max").astype("float64")
    scales = tb.where(exponents < _NOT_FINITE, 2.0**-exponents, 0.0)
    radix = 2.0 ** (62 - bins.size.bit_length())  # so that no total overflows
    # Both digits come from one expression over pairs, which is one kernel that stores neither.
    each = tb.broadcast_to(weights[:, None], (bins.size, 2))
    is_low = (tb.arange(each.size, device=bins.device).reshape(each.shape) & 1).astype(bool)
    scaled = each * gather(tb.broadcast_to(scales, (count, 2)), bins) * radix
    high = tb.round(scaled)
    digits = tb.where(is_low, tb.round((scaled - high) * radix), high)
    digits = tb.where(abs(each) < math.inf, digits, ~tb.where(is_low, each > 0, each < 0))
    high, low = tb.unstack(_of_integers(bins, digits.astype("int64"), count).astype("float64"), axis=1)
    infinite = tb.where(high > 0, math.inf, high) - tb.where(low > 0, math.inf, low)
    return tb.where(scales[:, 0] > 0, (high + low / radix) / radix / scales[:, 0], infinite)


def _by_sorting(bins: Any, weights: Any, count: int) -> Any:
    bins = bins.astype(np.min_scalar_type(-count - 1))  # narrow keys sort faster
    labels = xp.arange(count + 1, dtype=bins.dtype)
    if weights is None:
        return xp.diff(xp.searchsorted(xp.sort(bins), labels))
    if (width := min(math.isqrt(bins.size) + 1, bins.size // (8 * count + 8))) < _LEAST_RUN:
        xp.add.at(found := xp.zeros(count + 1, weights.dtype), bins, weights)
        return found[:count].copy()
    bounds = xp.searchsorted(bins[order := xp.argsort(bins)], labels)[:, None]
    return _sums_between(weights[order], bounds[:-1], bounds[1:], width)


def _sums_between(x: Any, starts: Any, ends: Any, width: int) -> Any:
    """Of each stretch of x. Cut into rows, it has two ragged ends, and whole rows whose sums are a shorter x."""
    first = -(-starts // width)
    last, columns = xp.maximum(ends // width, first), xp.arange(width)
    places = xp.stack([starts, last * width]) + columns
    is_inside = places < xp.stack([xp.minimum(first * width, ends), ends])
    ragged = xp.where(is_inside, x[xp.minimum(places, len(x) - 1)], 0).sum((0, 2), x.dtype)
    if len(x) < width:
        return ragged
    return ragged + _sums_between(
        x[: len(x) // width * width].reshape(-1, width).sum(1, x.dtype), first, last, width
    )
