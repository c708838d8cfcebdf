"""Sums, extremes, moments and quantiles, with and without NaN."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorbroker._graph import ops
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor.storage import cast
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import _namespace as tb
from tensorbroker.array_api._reduce import reduced_node
from tensorbroker.numpy._array import ndarray
from tensorbroker.numpy._dispatch import (
    NO_VALUE,
    Given,
    composed,
    convert,
    reduced,
    require,
    xp,
)
from tensorbroker.numpy._located import SCALARS, is_recording, scalar
from tensorbroker.numpy._selected import parts_of
from tensorbroker_protocol.ops.dtypes import NAMES


def _add_rows() -> None:
    def total(name: str) -> Callable[..., Any]:
        return lambda a, axis=None, dtype=None, out=None, keepdims=False, initial=NO_VALUE, where=True: getattr(
            xp, name
        ).reduce_large(a, axis, dtype, out, keepdims, initial, where)

    def extreme(name: str) -> Callable[..., Any]:
        return lambda a, axis=None, out=None, keepdims=False, initial=NO_VALUE, where=True: getattr(
            xp, name
        ).reduce_large(a, axis, None, None, keepdims, initial, where)

    def running(name: str) -> Callable[..., Any]:
        return lambda a, axis=None, dtype=None, out=None: getattr(xp, name).accumulate(
            xp.ravel(a) if axis is None else xp.atleast_1d(a), axis or 0, dtype, out
        )

    def standard(name: str, first: int) -> Callable[..., Any]:
        def function(
            x: Given, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False
        ) -> Any:
            require(axis is not None or x.ndim < 2)
            result = running(name)(x, axis, dtype)
            return xp.insert(result, 0, first, axis or 0) if include_initial else result

        return function

    def place(kind: Any, without: float | None) -> Callable[..., Any]:
        def function(a: Given, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
            require(a.dtype.kind != "c" and a.ndim)
            if without is not None and a.dtype.kind == "f":
                if xp.any(xp.all(xp.isnan(a), axis)):
                    raise ValueError("All-NaN slice encountered")
                a = _replaced(a, without)
            return reduced(kind, a, axis=axis, keepdims=keepdims)

        return function

    def ignoring(body: Callable[..., Any], fill: float) -> Callable[..., Any]:
        return lambda a, axis=None, dtype=None, out=None, *others, **named: body(
            _replaced(convert(a), fill), axis, dtype, out, *others, **named
        )

    def ignoring_extreme(name: str, fill: float) -> Callable[..., Any]:
        def function(a: Given, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
            require(a.dtype.kind != "c")
            result = extreme(name)(_replaced(a, fill), axis, None, keepdims)
            return (
                scalar(xp.where(xp.all(xp.isnan(a), axis, keepdims=keepdims), np.nan, result))
                if a.dtype.kind == "f"
                else result
            )

        return function

    for word, name, first in (("sum", "add", 0), ("prod", "multiply", 1)):
        composed(getattr(np, word))(total(name))
        composed(getattr(np, f"nan{word}"))(ignoring(total(name), first))
        composed(getattr(np, f"cum{word}"))(running(name))
        composed(getattr(np, f"nancum{word}"))(ignoring(running(name), first))
        composed(getattr(np, f"cumulative_{word}"))(standard(name, first))
    for word, fill in (("max", -math.inf), ("min", math.inf)):
        composed(getattr(np, word), getattr(np, f"a{word}"))(extreme(f"{word}imum"))
        composed(getattr(np, f"nan{word}"))(ignoring_extreme(f"{word}imum", fill))
        composed(getattr(np, f"arg{word}"))(place(getattr(tb, f"arg{word}"), None))
        composed(getattr(np, f"nanarg{word}"))(place(getattr(tb, f"arg{word}"), fill))
    composed(np.all)(extreme("logical_and"))
    composed(np.any)(extreme("logical_or"))


def _replaced(a: Any, fill: float) -> Any:
    return xp.where(xp.isnan(a), fill, a) if a.dtype.kind in "fc" else a


_add_rows()
composed(np.ptp)(
    lambda a, axis=None, out=None, keepdims=False: xp.subtract(
        xp.max(a, axis, keepdims=keepdims), xp.min(a, axis, keepdims=keepdims)
    )
)
composed(np.count_nonzero)(
    lambda a, axis=None, *, keepdims=False: xp.sum(convert(a).astype(bool), axis, keepdims=keepdims)
)


def _count(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is not True:
        return xp.sum(xp.broadcast_to(where, a.shape), axis, keepdims=keepdims)
    return math.prod(a.shape[n] for n in (range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)))


def _dtypes(a: Any, dtype: Any) -> tuple[Any, Any]:
    """To compute in, and of the result."""
    result = np.dtype(dtype if dtype is not None else a.dtype if a.dtype.kind in "fc" else float)
    require(result.kind in "fc" and a.size)
    return np.promote_types(result, "float32"), result


@composed(np.mean)
def mean(
    a: Given, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    if (parts := parts_of(a)) and axis is None and where is True and not keepdims:
        working, result = _dtypes(parts[0], dtype)
        return _finished(_mean_where(parts[0]._value(), parts[1]._value(), working), result)
    working, result = _dtypes(a, dtype)
    if where is True and a.shape:
        return _finished(_divided_sum(cast(a._value(), NAMES[working]), axis, keepdims), result)
    total = xp.sum(a, axis, working, keepdims=keepdims, where=where)
    return (total / _count(a, axis, keepdims, where)).astype(result)


def _divided_sum(x: Node, axis: Any, keepdims: bool, ddof: Any = 0) -> Node:
    """Models call `mean` and `var` in every layer, and each of NumPy's functions costs more than its ops."""
    shape = x.spec.shape
    count = math.prod([shape[n] for n in arguments.axes(axis, len(shape))])
    divisor = ops.scalar(max(count - ddof, 0) if ddof else count, x.spec.dtype)
    return ops.apply("divide", (), reduced_node("sum", x, axis, keepdims), divisor)


def _finished(x: Node, dtype: Any) -> Any:
    return scalar(ndarray._holding(cast(x, NAMES[dtype])))


def _mean_where(x: Node, mask: Node, working: Any) -> Node:
    """In one round trip."""
    name = NAMES[working]
    total = reduced_node("sum", ops.apply("where", (), mask, cast(x, name), ops.scalar(0, name)), None, False)
    return ops.apply("divide", (), total, cast(reduced_node("sum", cast(mask, "int64"), None, False), name))


def _ddof(ddof: Any, correction: Any) -> Any:
    require(correction is NO_VALUE or not ddof)
    return ddof if correction is NO_VALUE else correction


@composed(np.var)
def var(
    a: Given,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: Any = NO_VALUE,
) -> Any:
    ddof, (working, result) = _ddof(ddof, correction), _dtypes(a, dtype)
    require(dtype is None or result.kind == "f")
    if where is True and a.shape and type(ddof) is int and a.dtype.kind != "c":
        x = cast(a._value(), NAMES[np.promote_types(a.dtype, working)])
        squares = ops.apply("square", (), ops.apply("subtract", (), x, _divided_sum(x, axis, True)))
        return _finished(_divided_sum(squares, axis, keepdims, ddof), result)
    deviations = a - mean(a, axis, working, keepdims=True, where=where)
    squares = xp.square(abs(deviations) if deviations.dtype.kind == "c" else deviations)
    freedom = _count(a, axis, keepdims, where) - ddof
    freedom = max(freedom, 0) if where is True else xp.maximum(freedom, 0)
    return (xp.sum(squares, axis, keepdims=keepdims, where=where) / freedom).astype(np.finfo(result).dtype)


@composed(np.nanmean)
def nanmean(
    a: Given, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    return mean(a, axis, dtype, None, keepdims, where=~xp.isnan(a) & where)


@composed(np.nanvar)
def nanvar(
    a: Given,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: Any = NO_VALUE,
) -> Any:
    ddof, counted = _ddof(ddof, correction), ~xp.isnan(a) & where
    result = var(a, axis, dtype, None, ddof, keepdims, where=counted)
    return (
        scalar(xp.where(_count(a, axis, keepdims, counted) > ddof, result, np.nan))
        if a.dtype.kind in "fc"
        else result
    )


composed(np.std)(
    lambda a, axis=None, dtype=None, out=None, *others, **named: xp.sqrt(
        var(a, axis, dtype, None, *others, **named)
    )
)
composed(np.nanstd)(
    lambda a, axis=None, dtype=None, out=None, *others, **named: xp.sqrt(
        nanvar(a, axis, dtype, None, *others, **named)
    )
)


@composed(np.average)
def average(
    a: Given, axis: Any = None, weights: Given = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        total = result.dtype.type(a.size / result.size)
    else:
        if weights.shape != a.shape:
            require(isinstance(axis, int) and weights.shape == a.shape[axis:][:1])
            weights = weights.reshape(-1, *(1,) * (a.ndim - 1 - axis % a.ndim))
        dtype = np.result_type(a.dtype, weights.dtype, *(["float64"] if a.dtype.kind in "biu" else []))
        total = xp.sum(weights, axis if weights.ndim == a.ndim else 0, dtype, keepdims=keepdims)
        total = total if weights.shape == a.shape else total.reshape(())
        if not is_recording() and xp.any(total == 0):
            raise ZeroDivisionError("Weights sum to zero, can't be normalized")
        result = xp.sum(xp.multiply(a, weights, dtype=dtype), axis, keepdims=keepdims) / total
    return (result, scalar(xp.full(result.shape, total))) if returned else result


def _quantiles(a: Any, q: Any, axis: Any, method: str, keepdims: bool, skips_nan: bool, dtype: Any) -> Any:
    """The method "median" is "midpoint", but for infinities, between which NumPy's quantiles give NaN."""
    require(a.size and a.ndim and a.dtype.kind in "iuf")
    axes = range(a.ndim) if axis is None else normalize_axis_tuple(axis, a.ndim)
    kept = [size for n, size in enumerate(a.shape) if n not in axes]
    rows = xp.sort(xp.moveaxis(a, axes, range(-len(axes), 0)).reshape(math.prod(kept), -1))
    last = xp.maximum(xp.sum(~xp.isnan(rows), -1, keepdims=True) - 1, 0) if skips_nan else rows.shape[1] - 1
    places = np.ravel(q).astype(float)[None] * last
    rounding = {"higher": xp.ceil, "nearest": xp.rint}.get(method, xp.floor)
    result = xp.take_along_axis(rows, rounding(places).astype(int), -1).astype(dtype)
    if method in ("linear", "midpoint", "median"):
        above, part = xp.take_along_axis(rows, xp.ceil(places).astype(int), -1).astype(dtype), places % 1
        if method == "median":
            between = result / 2 + above / 2
        else:
            part = (xp.sign(part) / 2 if method == "midpoint" else convert(part)).astype(dtype)
            between = xp.where(part < 0.5, result + (above - result) * part, above - (above - result) * (1 - part))
        result = xp.where(above == result, result, between)
    if a.dtype.kind == "f" and not skips_nan:
        result = xp.where(xp.isnan(rows[:, -1:]), np.nan, result)
    return scalar(
        result.T.reshape(
            *np.shape(q), *([1 if n in axes else size for n, size in enumerate(a.shape)] if keepdims else kept)
        )
    )


def _add_quantiles(real: Any, whole: int) -> None:
    def function(
        a: Given,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Any:
        require(method in ("linear", "lower", "higher", "nearest", "midpoint"))
        q = q if type(q) in SCALARS else np.asarray(q)
        dtype = real(np.ones(2, a.dtype), q, method=method).dtype  # which checks q too
        return _quantiles(a, np.divide(q, whole), axis, method, keepdims, "nan" in real.__name__, dtype)

    composed(real)(function)


def _add_median(real: Any) -> None:
    def function(
        a: Given, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
    ) -> Any:
        return _quantiles(a, 0.5, axis, "median", keepdims, "nan" in real.__name__, _dtypes(a, None)[1])

    composed(real)(function)


for _prefix in ("", "nan"):
    _add_quantiles(getattr(np, f"{_prefix}quantile"), 1)
    _add_quantiles(getattr(np, f"{_prefix}percentile"), 100)
    _add_median(getattr(np, f"{_prefix}median"))
