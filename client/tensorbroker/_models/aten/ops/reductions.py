"""Reductions, scans and softmax. No axes, or an empty list of them, mean all."""

import math
from collections.abc import Callable
from typing import Any

from tensorbroker._models.aten.table import Ints, Kind, Value, op, ranked
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.formulas import log_sum_exp


def _over(x: Value, dims: Ints, keepdim: bool) -> dict[str, Any]:
    every = dims is None or dims == () or not x.ndim
    return {"axis": tuple(range(x.ndim)) if every else dims, "keepdims": keepdim}


def _add_reduction(names: str, function: Callable[..., Value], kind: Kind = "smooth", **options: Any) -> None:
    op(names, kind, **options)(lambda x, dims=None, keepdim=False: function(x, **_over(x, dims, keepdim)))


_add_reduction("sum sum.dim_IntList", tb.sum, promoted="x", takes_complex=True)
_add_reduction("mean mean.dim", tb.mean, promoted="x", takes_complex=True)
_add_reduction("prod prod.dim_int", tb.prod, promoted="x")
_add_reduction("amax max", tb.max, "moving")
_add_reduction("amin min", tb.min, "moving")
_add_reduction("logsumexp", lambda x, **over: log_sum_exp(tb, x, **over), promoted="x")


def _add_truth(name: str, function: Callable[..., Value]) -> None:
    @op(f"{name} {name}.dim {name}.dims", "jumping")
    def row(x: Value, dims: Ints = None, keepdim: bool = False) -> Value:
        """Here alone, an empty list of axes means none."""
        return x.astype(bool) if dims == () else function(x, **_over(x, dims, keepdim))


def _add_search(name: str, find: Callable[..., Value], extreme: Callable[..., Value]) -> None:
    @op(f"arg{name}", "jumping")
    def place(x: Value, dim: int | None, keepdim: bool) -> Value:
        return find(x, axis=dim if x.ndim else None, keepdims=keepdim)

    @op(f"{name}.dim", "jumping")
    def both(x: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
        return extreme(x, **_over(x, dim, keepdim)), place(x, dim, keepdim)


def _add_spread(name: str, function: Callable[..., Value]) -> None:
    @op(f"{name}.correction")
    def row(x: Value, dims: Ints, *, correction: Any, keepdim: bool) -> Value:
        return function(x, correction=1 if correction is None else correction, **_over(x, dims, keepdim))

    @op(f"{name}_mean.correction")
    def with_mean(x: Value, dims: Ints, *, correction: Any, keepdim: bool) -> tuple[Value, Value]:
        return row(x, dims, correction=correction, keepdim=keepdim), tb.mean(x, **_over(x, dims, keepdim))

    op(name)(lambda x, unbiased: row(x, None, correction=int(unbiased), keepdim=False))
    op(f"{name}.dim")(lambda x, dims, unbiased, keepdim: row(x, dims, correction=int(unbiased), keepdim=keepdim))


def _add_along(names: str, function: Callable[..., Value]) -> None:
    @op(names, promoted="x")
    def row(x: Value, dim: int, half_to_float: bool = False) -> Value:
        return tb.reshape(function(ranked(x), axis=dim), x.shape) if x.size else x


_add_truth("all", tb.all)
_add_truth("any", tb.any)
_add_search("max", tb.argmax, tb.max)
_add_search("min", tb.argmin, tb.min)
_add_spread("var", tb.var)
_add_spread("std", tb.std)
_add_along("cumsum", tb.cumulative_sum)
_add_along("cumprod", tb.cumulative_prod)
_add_along("softmax.int _softmax", tb.nn.softmax)
_add_along("log_softmax.int _log_softmax", tb.nn.log_softmax)


@op("_safe_softmax", promoted="x")
def safe_softmax(x: Value, dim: int) -> Value:
    weights = tb.where(tb.all(ranked(x) == -math.inf, axis=dim, keepdims=True), 0, tb.nn.softmax(ranked(x), dim))
    return tb.reshape(weights, x.shape)


@op("linalg_vector_norm", takes_complex=True)
def vector_norm(x: Value, order: float, dims: Ints, keepdim: bool, *, dtype: str) -> Value:
    sizes = abs(x) if x.dtype.kind == "c" else x
    return tb.linalg.vector_norm(sizes.astype(dtype, copy=False), ord=order, **_over(x, dims, keepdim))
