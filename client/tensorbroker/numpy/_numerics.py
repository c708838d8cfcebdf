"""Comparing, rounding, differences, interpolation and polynomials."""

import math
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.numpy._dispatch import (
    COMPOSED,
    Given,
    composed,
    convert,
    inexact,
    require,
    xp,
)
from tensorbroker.numpy._located import SCALARS, scalar


@composed(np.isclose, here=lambda a, b, *others, **named: np.broadcast(a, b).size)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = a if type(a) in SCALARS else convert(a), b * 1.0 if type(b) in SCALARS else inexact(convert(b))
    with np.errstate(invalid="ignore"):
        near = (xp.abs(a - b) <= atol + rtol * abs(b)) & xp.isfinite(b) | (a == b)
    return near | xp.isnan(a) & xp.isnan(b) if equal_nan else near


@composed(np.array_equal)
def array_equal(a1: Given, a2: Given, equal_nan: bool = False) -> bool:
    return a1.shape == a2.shape and bool(
        xp.all((a1 == a2) | xp.isnan(a1) & xp.isnan(a2) if equal_nan else a1 == a2)
    )


@composed(np.array_equiv)
def array_equiv(a1: Given, a2: Given) -> bool:
    return all(1 in pair or pair[0] == pair[1] for pair in zip(a1.shape[::-1], a2.shape[::-1])) and bool(
        xp.all(a1 == a2)
    )


composed(np.allclose)(
    lambda a, b, rtol=1e-5, atol=1e-8, equal_nan=False: bool(xp.all(isclose(a, b, rtol, atol, equal_nan)))
)
composed(np.iscomplex)(lambda x: convert(x).imag != 0)
composed(np.isreal)(lambda x: convert(x).imag == 0)
composed(np.isposinf)(lambda x, out=None: xp.isinf(x) & ~xp.signbit(x))
composed(np.isneginf)(lambda x, out=None: xp.isinf(x) & xp.signbit(x))
composed(np.fix)(lambda x, out=None: xp.trunc(x))
composed(np.angle)(
    lambda z, deg=False: xp.arctan2(convert(z).imag, convert(z).real) * (180 / math.pi if deg else 1)
)


@composed(np.sinc)
def sinc(x: Given) -> Any:
    y = xp.where(x == 0, 1, math.pi * x)
    return scalar(xp.where(x == 0, 1, xp.sin(y) / y))


@composed(np.round, np.around)
def rounded(a: Given, decimals: int = 0, out: Any = None) -> Any:
    require(a.dtype != bool)
    if a.dtype.kind in "iu" and decimals >= 0:
        return scalar(a.copy())
    scale = 10.0 ** abs(decimals)
    return (xp.rint(a * scale) / scale if decimals >= 0 else xp.rint(a / scale) * scale).astype(a.dtype)


@composed(np.nan_to_num)
def nan_to_num(x: Any, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    require(copy or isinstance(x, Tensor))
    result = convert(x).copy() if copy else convert(x)
    for part in {"f": [result], "c": [result.real, result.imag]}.get(result.dtype.kind, ()):
        top = np.finfo(part.dtype).max
        ends = xp.where(part > 0, top if posinf is None else posinf, -top if neginf is None else neginf)
        part[...] = xp.where(xp.isnan(part), nan, xp.where(xp.isinf(part), ends, part))
    return scalar(result)


@composed(np.real_if_close, here=False)
def real_if_close(a: Given, tol: float = 100) -> Any:
    return (
        a.real
        if a.dtype.kind == "c" and xp.all(abs(a.imag) < (tol * np.finfo(a.dtype).eps if tol > 1 else tol))
        else a
    )


@composed(np.diff)
def diff(a: Given, n: int = 1, axis: int = -1, prepend: Given = None, append: Given = None) -> Any:
    require(a.ndim and n >= 0)
    axis = normalize_axis_index(axis, a.ndim)
    if n and not prepend is append is None:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        a = xp.concatenate(
            [x if x.ndim else xp.broadcast_to(x, edge) for x in (prepend, a, append) if x is not None], axis
        )
    for _ in range(n):
        later, earlier = (a[(slice(None),) * axis + (cut,)] for cut in (slice(1, None), slice(-1)))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


@composed(np.ediff1d)
def ediff1d(ary: Given, to_end: Given = None, to_begin: Given = None) -> Any:
    flat = ary.ravel()
    return xp.concatenate(
        [x for x in (to_begin, flat[1:] - flat[:-1], to_end) if x is not None], None, dtype=ary.dtype
    )


@composed(np.gradient)
def gradient(f: Given, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    spacings = (
        [*varargs] * len(axes) if len(varargs) == 1 and not xp.ndim(varargs[0]) else varargs or [1.0] * len(axes)
    )
    require(len(spacings) == len(axes) and edge_order in (1, 2) and all(f.shape[n] > edge_order for n in axes))
    results = [
        _slopes(xp.moveaxis(inexact(f), n, -1), spacing, edge_order, n) for n, spacing in zip(axes, spacings)
    ]
    return results[0] if len(results) == 1 else tuple(results)


def _slopes(y: Any, spacing: Any, edge_order: int, axis: int) -> Any:
    """Of the parabola through each point and its neighbours."""
    if xp.ndim(spacing):
        require(xp.shape(spacing) == y.shape[-1:])
        steps = diff(inexact(convert(spacing)))
        before, after, chords = steps[:-1], steps[1:], diff(y) / steps
        middle = (chords[..., :-1] * after + chords[..., 1:] * before) / (before + after)
        ends = [chords[..., :1], chords[..., -1:]]
    else:
        middle, ends = (
            (y[..., 2:] - y[..., :-2]) / (2 * spacing),
            [diff(y[..., :2]) / spacing, diff(y[..., -2:]) / spacing],
        )
    if edge_order == 2:
        ends = [2 * ends[0] - middle[..., :1], 2 * ends[1] - middle[..., -1:]]
    return xp.moveaxis(xp.concatenate([ends[0], middle, ends[1]], -1).astype(y.dtype), -1, axis)


@composed(np.trapezoid)
def trapezoid(y: Given, x: Given = None, dx: Any = 1.0, axis: int = -1) -> Any:
    require(x is None or x.ndim in (1, y.ndim))
    steps, y = dx if x is None else diff(x if x.ndim == 1 else xp.moveaxis(x, axis, -1)), xp.moveaxis(y, axis, -1)
    return (steps * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)


@composed(np.unwrap)
def unwrap(p: Given, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Any:
    require(p.dtype.kind == "f")
    steps, half = diff(p, axis=axis), period / 2
    wrapped = (steps + half) % period - half
    jumps = xp.where((wrapped == -half) & (steps > 0), half, wrapped) - steps
    return p + xp.cumulative_sum(
        xp.where(abs(steps) < (half if discont is None else discont), 0, jumps), axis=axis, include_initial=True
    )


@composed(np.interp)
def interp(x: Given, xp_: Given, fp: Given, /, left: Any = None, right: Any = None) -> Any:
    require(xp_.ndim == 1 and xp_.shape == fp.shape and len(fp) > 1 and fp.dtype.kind != "c")
    x, points, values = x.astype(float), xp_.astype(float), fp.astype(float)
    at = xp.clip(xp.searchsorted(points, x, "right") - 1, 0, len(points) - 2)
    low, high, base, top = points[at], points[at + 1], values[at], values[at + 1]
    slope = (top - base) / (high - low)
    between = slope * (x - low) + base
    between = xp.where(xp.isnan(between), slope * (x - high) + top, between)  # an infinity may spoil one end only
    between = xp.where((x == low) | (base == top) & (x == x), base, between)
    first, last = (values[n : n + 1 or None].reshape(()) for n in (0, -1))
    inside = xp.where(x == points[-1:].reshape(()), last, between)
    outside = xp.where(
        is_before := x < points[:1].reshape(()), first if left is None else left, last if right is None else right
    )
    return scalar(xp.where(is_before | (x > points[-1:].reshape(())), outside, inside))


def _coefficients(p: Any) -> Any:
    require(not isinstance(p, np.poly1d) and (p := xp.atleast_1d(p)).ndim == 1)
    return p


@composed(np.polyval)
def polyval(p: Any, x: Any) -> Any:
    require(not isinstance(x, np.poly1d))
    p, x = _coefficients(p), convert(x)
    return reduce(lambda total, n: total * x + p[n], range(len(p)), xp.zeros_like(x))


def _aligned(*polynomials: Any) -> list[Any]:
    given = list(map(_coefficients, polynomials))
    return [xp.concatenate([xp.zeros(max(map(len, given)) - len(p), p.dtype), p]) for p in given]


composed(np.polyadd)(lambda a1, a2: xp.add(*_aligned(a1, a2)))
composed(np.polysub)(lambda a1, a2: xp.subtract(*_aligned(a1, a2)))


@composed(np.polyder)
def polyder(p: Any, m: int = 1) -> Any:
    require(m >= 0)
    return reduce(lambda p, _: p[:-1] * xp.arange(len(p) - 1, 0, -1), range(m), _coefficients(p))


@composed(np.polyfit)
def polyfit(x: Given, y: Given, deg: int) -> Any:
    require(x.ndim == 1 and x.size and y.ndim in (1, 2) and len(y) == len(x) and deg >= 0)
    powers = xp.vander(x + 0.0, deg + 1)
    scale = xp.sqrt((powers * powers).sum(0))
    return (
        COMPOSED[np.linalg.lstsq](powers / scale, y + 0.0, len(x) * np.finfo((x + 0.0).dtype).eps)[0].T / scale
    ).T
