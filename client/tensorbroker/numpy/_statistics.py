"""Counts, histograms and covariances."""

import math
from functools import reduce
from typing import Any

import numpy as np

from tensorbroker.array_api import _namespace as tb
from tensorbroker.numpy._dispatch import (
    Given,
    composed,
    convert,
    require,
    xp,
)
from tensorbroker.numpy._located import is_recording
from tensorbroker.numpy._totals import totals

_MOST_EVEN_EDGES = 2**20


@composed(np.bincount, here=lambda x, weights=None, minlength=0: max(minlength, np.asarray(x).max(initial=0)))
def bincount(x: Given, /, weights: Given = None, minlength: int = 0) -> Any:
    require(x.ndim == 1 and x.size and np.can_cast(x.dtype, int) and minlength >= 0)
    require(weights is None or (weights.shape == x.shape and weights.dtype.kind != "c"))
    if x.min() < 0:
        raise ValueError("'list' argument must have no negative elements")
    return totals(x, None if weights is None else weights.astype(float), max(minlength, int(x.max()) + 1))


@composed(np.histogram_bin_edges)
def bin_edges(a: Given, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    require(not isinstance(bins, str) and a.size and a.dtype.kind in "iuf")
    ends = np.zeros(1, a.dtype)
    if range is None and not xp.ndim(bins):
        ends = tb.concat([end(a._tensor(), keepdims=True) for end in (tb.min, tb.max)]).numpy()
    return convert(np.histogram_bin_edges(ends, np.asarray(bins), range), shares=False)


def _bins(a: Any, edges: Any) -> tuple[Any, Any]:
    """Each value's, and whether it has one. The last edge belongs to the last bin."""
    first, last, count = edges[0], edges[-1], len(edges) - 1
    inside = (a >= first) & (a <= last)
    if not _are_even(edges):
        return xp.searchsorted(edges, a, "right") - 1 - (a == last), inside
    # A search takes far longer than finding the nearest edge, and then its side.
    nearest = xp.where(inside, _steps(a, first, last, count) + 0.5, 0).astype("int32")
    return xp.minimum(nearest - (a < edges[nearest]), count - 1), inside


def _steps(a: Any, first: Any, last: Any, count: int) -> Any:
    return (a - first) * (count / (last - first))


def _are_even(edges: Any) -> bool:
    if edges.dtype not in ("float32", "float64") or not 1 < len(edges) <= _MOST_EVEN_EDGES or is_recording():
        return False
    with np.errstate(all="ignore"):
        steps = _steps(host := edges.numpy(), host[0], host[-1], len(host) - 1)
        return bool((abs(steps - np.arange(len(host))) < 0.25).all())


@composed(np.histogram)
def histogram(a: Given, bins: Any = 10, range: Any = None, density: Any = None, weights: Given = None) -> Any:
    require(weights is None or (weights.shape == a.shape and weights.dtype.kind != "b"))
    edges = bin_edges(a, bins, range)
    if weights is None and not _are_even(edges):
        ordered = xp.sort(a, None)
        counts = xp.diff(
            xp.concatenate([xp.searchsorted(ordered, edges[:-1]), xp.searchsorted(ordered, edges[-1:], "right")])
        )
    else:
        places, inside = _bins(a.ravel(), edges)
        counts = totals(
            xp.where(inside, places, len(edges) - 1), None if weights is None else weights.ravel(), len(edges) - 1
        )
    return counts / xp.diff(edges).astype(float) / counts.sum() if density else counts, edges


@composed(np.histogramdd)
def histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Given = None) -> Any:
    columns = list(convert(sample).T if hasattr(sample, "shape") else convert(sample))
    require(all(x.ndim == 1 for x in columns) and (not np.iterable(bins) or len([*bins]) == len(columns)))
    spans = zip(
        columns,
        bins if np.iterable(bins) else [bins] * len(columns),
        [None] * len(columns) if range is None else range,
    )
    edges = [bin_edges(*span) for span in spans]
    shape, place, inside = [len(own) - 1 for own in edges], 0, True
    for (own, is_inside), size in zip(map(_bins, columns, edges), shape):
        place, inside = place * size + own, is_inside & inside
    counts = totals(
        xp.where(inside, place, math.prod(shape)),
        None if weights is None else weights.astype(float),
        math.prod(shape),
    )
    counts = counts.reshape(shape).astype(float)
    return counts / counts.sum() / reduce(xp.multiply.outer, map(xp.diff, edges)) if density else counts, edges


@composed(np.histogram2d)
def histogram2d(
    x: Given, y: Given, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    require(x.shape == y.shape)
    counts, edges = histogramdd(
        [x, y], [bins] * 2 if np.iterable(bins) and len([*bins]) > 2 else bins, range, density, weights
    )
    return counts, *edges


@composed(np.digitize)
def digitize(x: Given, bins: Given, right: bool = False) -> Any:
    require(bins.ndim == 1 and bins.size and x.dtype.kind != "c")
    if xp.all(bins[1:] >= bins[:-1]):
        return xp.searchsorted(bins, x, "left" if right else "right")
    require(xp.all(bins[1:] <= bins[:-1]))
    return len(bins) - digitize(x, bins[::-1], right)


def _pairs(m: Any, y: Any = None, rowvar: bool = True, *others: Any, **named: Any) -> int:
    return int(np.shape(m)[not rowvar] ** 2 if np.ndim(m) == 2 else 1)


@composed(np.cov, here=_pairs)
def cov(
    m: Given, y: Given = None, rowvar: bool = True, bias: bool = False, ddof: Any = None, *, dtype: Any = None
) -> Any:
    given = [m] if y is None else [m, y]
    require(all(0 < x.ndim < 3 and x.size for x in given) and (ddof is None or ddof == int(ddof)))
    dtype = np.result_type(*(x.dtype for x in given), "float64") if dtype is None else dtype
    rows = xp.concatenate(
        [x.T if x.ndim == 2 and not rowvar and (x is m or len(x) > 1) else xp.atleast_2d(x) for x in given]
    ).astype(dtype)
    rows = rows - rows.mean(1, keepdims=True)
    return (rows @ rows.T.conj() / max(rows.shape[1] - (not bias if ddof is None else ddof), 0)).squeeze()


@composed(np.corrcoef, here=lambda x, *others, **named: _pairs(x, *others, **named))
def corrcoef(x: Given, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    if not (c := cov(x, y, rowvar, dtype=dtype)).ndim:
        return c / c
    c = c / (spread := xp.sqrt(c.diagonal().real))[:, None] / spread
    return c if c.dtype.kind == "c" else c.clip(-1, 1)
