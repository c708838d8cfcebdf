"""Sums, extremes and moments. Without an axis, each covers the whole tensor."""

import builtins
import math
from typing import Any

from tensorbroker._graph import dtypes, ops
from tensorbroker._tensor import large_integers
from tensorbroker._tensor.storage import cast, dtype_of, node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import elementwise
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api._reduce import reduce
from tensorbroker.array_api.creation import full
from tensorbroker.array_api.manipulation import concat
from tensorbroker_protocol.ops.dtypes import COMPLEX, FLOATS, UNSIGNED
from tensorbroker_protocol.ops.rules import Scan
from tensorbroker_protocol.symbolic.symbols import real


def sum(x: Tensor, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    x = arguments.tensor(x)
    return reduce("sum", x, axis, keepdims, _accumulator(x, dtype))


def prod(x: Tensor, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    x = arguments.tensor(x)
    return reduce("prod", x, axis, keepdims, _accumulator(x, dtype))


def cumulative_sum(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _running("sum", x, axis, dtype, include_initial)


def cumulative_prod(
    x: Tensor, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _running("prod", x, axis, dtype, include_initial)


def max(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduce("max", x, axis, keepdims)


def min(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduce("min", x, axis, keepdims)


def mean(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The mean of integers or bools is float32."""
    x = arguments.tensor(x)
    if dtype_of(x) in large_integers.WIDE:
        high, low = (sum(Tensor(p), axis=axis, keepdims=keepdims) for p in large_integers.split(node_of(x)))
        carried, rest = large_integers.split(node_of(low))
        total = Tensor(large_integers.joined(node_of(high + Tensor(carried)), rest))
    else:
        total = reduce("sum", x, axis, keepdims, dtypes.precise(dtype_of(x)))
    return narrowed(total / real(float, _count(x, axis)), x)


def var(x: Tensor, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    x = arguments.tensor(x)
    if dtype_of(x) in large_integers.WIDE and _count(x, axis):
        values = Tensor(large_integers.difference(node_of(x), node_of(min(x, axis=axis, keepdims=True))))
    else:
        values = widened(x)
    deviations = values - mean(values, axis=axis, keepdims=True)
    if dtype_of(x) in COMPLEX:
        deviations = elementwise.abs(deviations)
    total = reduce("sum", elementwise.square(deviations), axis, keepdims)
    return narrowed(total / real(_freedom, _count(x, axis), correction), x)


def std(x: Tensor, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    return elementwise.sqrt(var(x, axis=axis, correction=correction, keepdims=keepdims))


def _running(kind: str, x: Tensor, axis: int | None, dtype: Any, include_initial: bool) -> Tensor:
    x = arguments.tensor(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"a cumulative {kind} over shape {x.shape} needs an axis")
    x = x if x.ndim else x[None]
    axis = arguments.axis(axis or 0, x.ndim)
    result = Tensor(ops.apply("scan", Scan(kind, axis), cast(node_of(x), _accumulator(x, dtype))))
    if not include_initial:
        return result
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return concat([full(shape, int(kind == "prod"), dtype=result.dtype, device=x.device), result], axis=axis)


def _accumulator(x: Tensor, dtype: Any) -> str:
    if dtype is not None:
        return dtypes.name_of(dtype)
    own = dtype_of(x)
    return own if own in FLOATS else "uint64" if own in UNSIGNED else "int64"


def _freedom(count: int, correction: float) -> float:
    return float(builtins.max(count - correction, 0))


def _count(x: Tensor, axis: Axes | None) -> int:
    return math.prod(x.shape[position] for position in arguments.axes(axis, x.ndim))
