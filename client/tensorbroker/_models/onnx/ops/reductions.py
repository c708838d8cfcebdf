"""Reductions, scans and softmax."""

import math
from collections.abc import Callable
from typing import Any

from tensorbroker._models.onnx.ops.arithmetic import divide
from tensorbroker._models.onnx.ops.table import Ints, Value, integers, op, widened
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.formulas import extreme, log_sum_exp
from tensorbroker.array_api._arguments import along


def _mean(xp: Any, x: Value, *, axis: Any, keepdims: bool) -> Value:
    if x.dtype.kind == "f":
        return xp.mean(x, axis=axis, keepdims=keepdims)
    total = xp.sum(x, axis=axis, keepdims=keepdims)
    return divide(xp, total, max(1, math.prod(x.shape[n] for n in axis)))


def _real(xp: Any, x: Value) -> Value:
    """Integers have more digits than float32."""
    return x if x.dtype.kind == "f" else xp.astype(x, "float64")


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "ReduceL1": lambda xp, x, **over: xp.sum(abs(x), **over),
    "ReduceL2": lambda xp, x, **over: xp.sqrt(xp.sum(xp.square(_real(xp, x)), **over)),
    "ReduceLogSum": lambda xp, x, **over: xp.log(xp.sum(_real(xp, x), **over)),
    "ReduceLogSumExp": lambda xp, x, **over: log_sum_exp(xp, _real(xp, x), **over),
    "ReduceMax": lambda xp, x, **over: extreme(xp, "max", x, **over),
    "ReduceMean": _mean,
    "ReduceMin": lambda xp, x, **over: extreme(xp, "min", x, **over),
    "ReduceProd": lambda xp, x, **over: xp.prod(x, **over),
    "ReduceSum": lambda xp, x, **over: xp.sum(x, **over),
    "ReduceSumSquare": lambda xp, x, **over: xp.sum(x * x, **over),
}


def _add_reduction(name: str) -> None:
    @op(name, host=True, static="axes")
    def row(xp: Any, x: Value, /, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Value:
        over = tuple(integers(axes) or (() if noop_with_empty_axes else range(x.ndim)))
        return xp.astype(_REDUCTIONS[name](xp, widened(xp, x), axis=over, keepdims=bool(keepdims)), x.dtype)


def _add_search(name: str) -> None:
    @op(name)
    def row(xp: Any, x: Value, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        found = getattr(xp, name.lower())(
            xp.flip(x, axis=axis) if select_last_index else x, axis=axis, keepdims=bool(keepdims)
        )
        return x.shape[axis] - 1 - found if select_last_index else found


def _add_scan(name: str, function: str) -> None:
    @op(name, host=True, static="axis")
    def row(xp: Any, x: Value, axis: Ints, /, *, exclusive: int = 0, reverse: int = 0) -> Value:
        (axis,) = integers(axis)
        order = along(axis, x.ndim, slice(None, None, -1 if reverse else 1))
        totals = getattr(xp, function)(x[order], axis=axis, dtype=x.dtype, include_initial=bool(exclusive))
        return totals[along(axis, x.ndim, slice(x.shape[axis]))][order]


def _hardmax(x: Value, axis: int) -> Value:
    rows = tb.moveaxis(x, axis, -1)
    chosen = tb.argmax(rows, axis=-1, keepdims=True) == tb.arange(rows.shape[-1], device=x.device)
    return tb.moveaxis(chosen, -1, axis).astype(x.dtype)


def _add_softmax(name: str, function: Callable[[Value, int], Value]) -> None:
    @op(name)
    def row(xp: Any, x: Value, /, *, axis: int | None = None, version: int) -> Value:
        if version >= 13:
            return function(x, -1 if axis is None else axis)
        # Until then, it covered all the axes from `axis` on.
        cut = 1 if axis is None else axis
        return xp.reshape(function(xp.reshape(x, (*x.shape[:cut], math.prod(x.shape[cut:]))), -1), x.shape)


for _name in _REDUCTIONS:
    _add_reduction(_name)
_add_search("ArgMax")
_add_search("ArgMin")
_add_scan("CumSum", "cumulative_sum")
_add_scan("CumProd", "cumulative_prod")
_add_softmax("Softmax", lambda x, axis: tb.nn.softmax(x, axis))
_add_softmax("LogSoftmax", lambda x, axis: tb.nn.log_softmax(x, axis))
_add_softmax("Hardmax", _hardmax)
