"""Functions of each element. Operands broadcast, and may be tensors, host arrays or numbers."""

from typing import Any, Protocol

from tensorbroker._graph import dtypes
from tensorbroker._tensor.operands import elementwise
from tensorbroker._tensor.storage import cast, dtype_of, node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker_protocol.ops.dtypes import COMPLEX


class _Unary(Protocol):
    def __call__(self, x: Any, /) -> Tensor: ...


class _Binary(Protocol):
    def __call__(self, x1: Any, x2: Any, /) -> Tensor: ...


def _unary(op: str) -> _Unary:
    def function(x: Any, /) -> Tensor:
        return Tensor(elementwise(op, x))

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"numpy.{op} of each element."
    return function


def _binary(op: str) -> _Binary:
    def function(x1: Any, x2: Any, /) -> Tensor:
        return Tensor(elementwise(op, x1, x2))

    function.__name__ = function.__qualname__ = op
    function.__doc__ = f"numpy.{op} of each pair of elements."
    return function


abs = _unary("abs")
acos = _unary("acos")
acosh = _unary("acosh")
add = _binary("add")
asin = _unary("asin")
asinh = _unary("asinh")
atan = _unary("atan")
atan2 = _binary("atan2")
atanh = _unary("atanh")
bitwise_and = _binary("bitwise_and")
bitwise_invert = _unary("bitwise_invert")
bitwise_left_shift = _binary("bitwise_left_shift")
bitwise_or = _binary("bitwise_or")
bitwise_right_shift = _binary("bitwise_right_shift")
bitwise_xor = _binary("bitwise_xor")
ceil = _unary("ceil")
conj = _unary("conj")
copysign = _binary("copysign")
cos = _unary("cos")
cosh = _unary("cosh")
divide = _binary("divide")
equal = _binary("equal")
exp = _unary("exp")
expm1 = _unary("expm1")
floor = _unary("floor")
floor_divide = _binary("floor_divide")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
hypot = _binary("hypot")
isfinite = _unary("isfinite")
isinf = _unary("isinf")
isnan = _unary("isnan")
less = _binary("less")
less_equal = _binary("less_equal")
log = _unary("log")
log10 = _unary("log10")
log1p = _unary("log1p")
log2 = _unary("log2")
logaddexp = _binary("logaddexp")
maximum = _binary("maximum")
minimum = _binary("minimum")
multiply = _binary("multiply")
negative = _unary("negative")
nextafter = _binary("nextafter")
not_equal = _binary("not_equal")
positive = _unary("positive")
pow = _binary("pow")
real = _unary("real")
reciprocal = _unary("reciprocal")
remainder = _binary("remainder")
round = _unary("round")
sign = _unary("sign")
signbit = _unary("signbit")
sin = _unary("sin")
sinh = _unary("sinh")
sqrt = _unary("sqrt")
square = _unary("square")
subtract = _binary("subtract")
tan = _unary("tan")
tanh = _unary("tanh")
trunc = _unary("trunc")


def imag(x: Any, /) -> Tensor:
    x = arguments.tensor(x)
    if dtype_of(x) in COMPLEX:
        return Tensor(elementwise("imag", x))
    return Tensor(cast(elementwise("bitwise_and", _truth(x), False), dtype_of(x)))


def _truth(x: Any) -> Any:
    return Tensor(cast(node_of(x), "bool")) if isinstance(x, Tensor) else dtypes.host_array(x)[0].astype(bool)


def logical_and(x1: Any, x2: Any, /) -> Tensor:
    return bitwise_and(_truth(x1), _truth(x2))


def logical_or(x1: Any, x2: Any, /) -> Tensor:
    return bitwise_or(_truth(x1), _truth(x2))


def logical_xor(x1: Any, x2: Any, /) -> Tensor:
    return bitwise_xor(_truth(x1), _truth(x2))


def logical_not(x: Any, /) -> Tensor:
    return bitwise_invert(_truth(x))


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """The result has x's dtype, unless x holds integers and a bound is a float."""
    x = arguments.tensor(x)
    result: Tensor = x.copy()
    for bound, limit, sign in ((min, maximum, -1), (max, minimum, 1)):
        # A Python integer beyond the range of an integer dtype is no bound.
        if bound is not None and not (
            type(bound) is int and bound * sign > 0 and not dtypes.fits(bound, dtype_of(x))
        ):
            result = limit(result, bound)
    return result if result.dtype.kind == "f" != x.dtype.kind else result.astype(x.dtype, copy=False)
