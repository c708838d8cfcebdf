"""Elementwise ops and activations."""

import math
from collections.abc import Callable
from typing import Any

from tensorbroker._models.aten.ops.casts import number
from tensorbroker._models.aten.table import Kind, Value, op
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.formulas import truncated_quotient, truncated_remainder
from tensorbroker._tensor.operands import elementwise


def _rows(kind: Kind, table: dict[str, Callable[..., Value]], **options: Any) -> None:
    for names, function in table.items():
        op(names, kind, **options)(function)


def _unary(function: str) -> Callable[..., Value]:
    return lambda x: tb.Tensor(elementwise(function, x))


def _binary(function: str) -> Callable[..., Value]:
    return lambda a, b: getattr(tb, function)(a, b)


def _both(*names: str) -> str:
    return " ".join(f"{name}.Tensor {name}.Scalar" for name in names)


def _is(x: Any, number: int) -> bool:
    return type(x) in (int, float, bool) and x == number


def _tensor(x: Any, like: Value) -> Value:
    return x if isinstance(x, tb.Tensor) else tb.full((), x, dtype=like.dtype, device=like.device)


def _whole(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda x: function(x) if x.dtype.kind == "f" else x


_SMOOTH = "acos acosh asin asinh atan atanh cos cosh erf exp expm1 log log10 log1p log2 sin sinh sqrt tan tanh"
_rows("smooth", {name: _unary(name) for name in _SMOOTH.split() if name != "exp"}, promoted="x")
_rows(
    "smooth",
    {"exp": _unary("exp"), "reciprocal": _unary("reciprocal"), "square": lambda x: x * x},
    promoted="x",
    takes_complex=True,
)
_rows(
    "smooth",
    {
        "celu": lambda x, alpha: tb.where(x > 0, x, alpha * tb.expm1(x / alpha)),
        "elu": lambda x, alpha, scale, inner: tb.where(x > 0, x, alpha * tb.expm1(x * inner)) * scale,
        "exp2": lambda x: 2.0**x,
        "gelu": lambda x, *, approximate: tb.nn.gelu(x, approximate=approximate),
        "hardsigmoid": lambda x: tb.clip(x + 3, 0, 6) / 6,
        "hardswish": lambda x: x * tb.clip(x + 3, 0, 6) / 6,
        "leaky_relu": lambda x, slope: tb.nn.leaky_relu(x, slope),
        "log_sigmoid": lambda x: -tb.nn.softplus(-x),
        "mish": lambda x: x * tb.tanh(tb.nn.softplus(x)),
        "rsqrt": lambda x: tb.reciprocal(tb.sqrt(x)),
        "sigmoid": lambda x: tb.nn.sigmoid(x),
        "silu": lambda x: tb.nn.silu(x),
        "softplus": lambda x, beta, linear: tb.where(x * beta > linear, x, tb.nn.softplus(x * beta) / beta),
    },
    promoted="x",
)
_rows("moving", {"abs": lambda x: abs(x), "neg": lambda x: -x}, takes_complex=True)
_rows(
    "moving",
    {
        "relu": lambda x: tb.nn.relu(x),
        "relu6": lambda x: tb.clip(x, 0, 6),
    },
)
_rows(
    "jumping",
    {
        **{name: _whole(getattr(tb, name)) for name in ("ceil", "floor", "round", "trunc")},
        **{name: _unary(name) for name in ("isfinite", "isinf", "isnan")},
        "bitwise_not": lambda x: ~x,
        "logical_not": lambda x: tb.logical_not(x),
        "sign": lambda x: x if x.dtype == bool else (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),
        "signbit": lambda x: tb.signbit(x) if x.dtype.kind == "f" else x < 0,
        **{name: _binary(name) for name in ("logical_and", "logical_or", "logical_xor")},
    },
)
_rows("smooth", {name: _binary(name) for name in ("atan2", "hypot", "logaddexp")}, promoted="a b")
_rows(
    "moving",
    {
        _both("copysign"): _binary("copysign"),
        "fmax": lambda a, b: tb.where(tb.isnan(b) | (b < a), a, b),
        "fmin": lambda a, b: tb.where(tb.isnan(b) | (b > a), a, b),
        "maximum max.other": _binary("maximum"),
        "minimum min.other": _binary("minimum"),
    },
    promoted="a b",
)
_rows(
    "jumping",
    {
        **{_both(f"bitwise_{name}", f"__{name}__"): _binary(f"bitwise_{name}") for name in ("and", "or", "xor")},
        "floor_divide floor_divide.Scalar": _binary("floor_divide"),
        _both("remainder") + " remainder.Scalar_Tensor": _binary("remainder"),
        _both("fmod"): lambda a, b: truncated_remainder(tb, a, _tensor(b, a)),
        _both("__lshift__") + " bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar": lambda a, b: a << b,
        _both("__rshift__") + " bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar": lambda a, b: a >> b,
    },
    promoted="a b",
)
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_rows(
    "jumping",
    {_both(name): _binary(function) for name, function in (_COMPARISONS | {"ge": "greater_equal"}).items()},
    promoted="a b",
    compares=True,
)


op("round.decimals", "jumping")(lambda x, *, decimals: x.round(decimals))


def scaled(x: Any, alpha: Any, like: Value) -> Any:
    """One of x and `like` is a tensor, whose dtype the product has."""
    if _is(alpha, 1):
        return x
    x = _tensor(x, like)
    return x * number(alpha, x.dtype.name)


@op(_both("add"), promoted="a b", takes_complex=True)
def add(a: Value, b: Value, alpha: Any = 1) -> Value:
    if type(b) is int and b == 0:  # as in the offsets of transformers' positions
        return a
    return a + scaled(b, alpha, a)


@op(_both("sub"), promoted="a b", takes_complex=True)
def subtract(a: Value, b: Value, alpha: Any = 1) -> Value:
    return a - scaled(b, alpha, a)


op(_both("rsub"), promoted="a b", takes_complex=True)(lambda a, b, alpha=1: subtract(b, a, alpha))


@op(_both("mul"), promoted="a b", ends_layer=True, takes_complex=True)
def multiply(a: Value, b: Value) -> Value:
    return a if _is(b, 1) else a * b


@op(_both("div", "true_divide"), promoted="a b", ends_layer=True, takes_complex=True)
def divide(a: Value, b: Value) -> Value:
    return a if _is(b, 1) else a / b


@op("div.Tensor_mode div.Scalar_mode", "jumping", promoted="a b")
def rounded_quotient(a: Value, b: Value, *, rounding_mode: str | None) -> Value:
    if rounding_mode != "trunc":
        return a // b if rounding_mode else a / b
    a = _tensor(a, b)
    return tb.trunc(a / b) if a.dtype.kind == "f" else truncated_quotient(tb, a, _tensor(b, a))


@op("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar", promoted="a b")
def power(a: Value, b: Value) -> Value:
    if type(b) is float and b in (0.5, -0.5):
        return tb.sqrt(a) if b > 0 else tb.reciprocal(tb.sqrt(a))
    if isinstance(b, tb.Tensor) and b.dtype.kind == "i":
        # Only 1 and -1 have a negative power that is not rounded to 0.
        a = _tensor(a, b)
        return tb.where((b < 0) & (abs(a) != 1), 0, a ** tb.where(b < 0, b & 1, b))
    return a**b


@op("clamp clamp.Tensor clip clip.Tensor clamp_min clamp_min.Tensor", "moving", promoted="x least most")
def clamp(x: Value, least: Value = None, most: Value = None) -> Value:
    if x.dtype.kind != "f":  # hardtanh's bounds do not promote
        least, most = (int(bound) if type(bound) is float else bound for bound in (least, most))
    above = x if least is None else tb.maximum(x, least)
    return above if most is None else tb.minimum(above, most)


op("hardtanh", "moving")(clamp)
op("clamp_max clamp_max.Tensor", "moving", promoted="x most")(lambda x, most: tb.minimum(x, most))


@op("where.self where.Scalar where.ScalarSelf where.ScalarOther", "moving", promoted="a b", takes_complex=True)
def where(condition: Value, a: Value, b: Value) -> Value:
    return tb.where(condition, a, b)


@op(_both("masked_fill"), "moving", promoted="x filling")
def masked_fill(x: Value, mask: Value, filling: Value) -> Value:
    return tb.where(mask, filling, x)


@op("prelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return tb.where(x > 0, x, x * tb.reshape(slope, (-1, *(1,) * (x.ndim - 2)) if x.ndim > 1 else ()))


op("view_as_real", "moving", takes_complex=True)(lambda x: tb.stack([x.real, x.imag], axis=-1))
op("real", "moving", takes_complex=True)(lambda x: tb.real(x))
op("imag", "moving", takes_complex=True)(lambda x: tb.imag(x))
op("conj _conj conj_physical _conj_physical", "moving", takes_complex=True)(
    lambda x: tb.conj(x) if x.dtype.kind == "c" else x
)


@op("complex", takes_complex=True)
def from_parts(real: Value, imaginary: Value, *, dtype: str) -> Value:
    real, imaginary = tb.broadcast_arrays(real, imaginary)
    result = real.astype(dtype)
    result.imag = imaginary
    return result


@op("view_as_complex", takes_complex=True)
def from_pairs(x: Value, *, dtype: str) -> Value:
    return from_parts(x[..., 0], x[..., 1], dtype=dtype)


@op("polar", takes_complex=True)
def from_polar(size: Value, angle: Value, *, dtype: str) -> Value:
    return from_parts(size * tb.cos(angle), size * tb.sin(angle), dtype=dtype)


@op("angle", "jumping", takes_complex=True)
def angle(x: Value) -> Value:
    if x.dtype.kind == "c":
        return tb.atan2(x.imag, x.real)
    signs = tb.where(x < 0, tb.full((), math.pi, dtype=tb.result_type(x, 1.0), device=x.device), 0)
    return tb.where(tb.isnan(x), math.nan, signs)
