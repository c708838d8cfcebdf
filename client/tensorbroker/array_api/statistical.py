"""Sums, extremes and moments. Without an axis, each covers the whole tensor."""

import builtins
import math
from typing import Any

from tensorbroker import _dtypes as dtypes
from tensorbroker._tensor import Tensor, dtype_of
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import elementwise
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api._reduce import reduce
from tensorbroker_protocol.dtypes import COMPLEX, FLOATS, UNSIGNED


def sum(x: Tensor, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    x = arguments.tensor(x)
    return reduce("sum", x, axis, keepdims, _accumulator(x, dtype))


def prod(x: Tensor, /, *, axis: Axes | None = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    x = arguments.tensor(x)
    return reduce("prod", x, axis, keepdims, _accumulator(x, dtype))


def max(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduce("max", x, axis, keepdims)


def min(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduce("min", x, axis, keepdims)


def mean(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    """The mean of integers or bools is float32."""
    x = arguments.tensor(x)
    total = reduce("sum", x, axis, keepdims, _working(x))
    return _narrowed(total / float(_count(x, axis)), x)


def var(x: Tensor, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    x = arguments.tensor(x)
    values = x.astype(_working(x), copy=False)
    deviations = values - mean(values, axis=axis, keepdims=True)
    if dtype_of(x) in COMPLEX:
        deviations = elementwise.abs(deviations)
    total = reduce("sum", elementwise.square(deviations), axis, keepdims)
    return _narrowed(total / float(builtins.max(_count(x, axis) - correction, 0)), x)


def std(x: Tensor, /, *, axis: Axes | None = None, correction: float = 0.0, keepdims: bool = False) -> Tensor:
    return elementwise.sqrt(var(x, axis=axis, correction=correction, keepdims=keepdims))


def _accumulator(x: Tensor, dtype: Any) -> str:
    if dtype is not None:
        return dtypes.name_of(dtype)
    own = dtype_of(x)
    return own if own in FLOATS else "uint64" if own in UNSIGNED else "int64"


def _working(x: Tensor) -> str:
    """float16 overflows in a sum long before its mean would."""
    return dtype_of(x) if dtype_of(x) in FLOATS - {"float16"} else "float32"


def _narrowed(result: Tensor, x: Tensor) -> Tensor:
    return result.astype("float16") if dtype_of(x) == "float16" else result


def _count(x: Tensor, axis: Axes | None) -> int:
    return math.prod(x.shape[position] for position in arguments.axes(axis, x.ndim))
