"""Elementwise ops, activations, casts and random numbers."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from tensorbroker._models.narrow import NARROW
from tensorbroker._models.onnx.ops.table import DTYPES, Ints, Value, integers, op, widened
from tensorbroker._models.onnx.sizes import Sizes, as_operand, from_items
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.formulas import truncated_quotient, truncated_remainder
from tensorbroker._models.shared.rounding import narrowed
from tensorbroker._models.shared.values import on_host
from tensorbroker._tensor.operands import elementwise

_SAME_NAME = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p Reciprocal Round"
_UNARY = {
    **{name: name.lower() for name in f"{_SAME_NAME} Sign Sin Sinh Sqrt Tan Tanh".split()},
    **{"BitwiseNot": "bitwise_invert", "Neg": "negative", "Not": "logical_not"},
}
_BINARY = {
    **{"Add": "add", "Sub": "subtract", "Mul": "multiply", "Equal": "equal", "Greater": "greater", "Less": "less"},
    **{"GreaterOrEqual": "greater_equal", "LessOrEqual": "less_equal"},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_FOLDED = {"Max": "maximum", "Min": "minimum", "Sum": "add"}
# Each takes float32 at least, and its result is cast back.
_ACTIVATIONS: dict[str, Any] = {
    "Celu": lambda x, *, alpha=1.0: tb.where(x > 0, x, alpha * tb.expm1(x / alpha)),
    "Elu": lambda x, *, alpha=1.0: tb.nn.elu(x, alpha),
    "Erf": lambda x: tb.Tensor(elementwise("erf", x)),
    "Gelu": lambda x, *, approximate="none": tb.nn.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: tb.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * tb.clip(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda x, *, alpha=0.01: tb.nn.leaky_relu(x, alpha),
    "Mish": lambda x: x * tb.tanh(tb.nn.softplus(x)),
    "Relu": lambda x: tb.nn.relu(x),
    "Selu": lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * tb.nn.elu(x, alpha),
    "Shrink": lambda x, *, bias=0.0, lambd=0.5: tb.where(x < -lambd, x + bias, tb.where(x > lambd, x - bias, 0)),
    "Sigmoid": lambda x: tb.nn.sigmoid(x),
    "Softplus": lambda x: tb.nn.softplus(x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "ThresholdedRelu": lambda x, *, alpha=1.0: tb.where(x > alpha, x, 0),
}


def _add_rows() -> None:
    def activation(function: Callable[..., Value]) -> Callable[..., Value]:
        def row(xp: Any, x: Value, /, **attributes: Any) -> Value:
            return function(widened(xp, x), **attributes).astype(x.dtype, copy=False)

        return row

    def unary(function: str) -> Callable[..., Value]:
        return lambda xp, x, /: getattr(xp, function)(x)

    def folded(function: str) -> Callable[..., Value]:
        return lambda xp, *operands: reduce(getattr(xp, function), operands)

    for name, function in _UNARY.items():
        op(name, host=True)(unary(function))
    for name, function in (_BINARY | _FOLDED).items():
        op(name, host=True)(folded(function))
    for name, formula in _ACTIVATIONS.items():
        op(name, forwards=formula)(activation(formula))


_add_rows()


@op("Mean")
def mean(xp: Any, *operands: Value) -> Value:
    return reduce(xp.add, operands) / len(operands)


@op("Div", host=True)
def divide(xp: Any, a: Value, b: Value, /) -> Value:
    return a / b if a.dtype.kind == "f" else truncated_quotient(xp, a, b)


@op("Mod", host=True)
def modulo(xp: Any, a: Value, b: Value, /, *, fmod: int = 0) -> Value:
    return truncated_remainder(xp, a, b) if fmod else a % b


@op("Pow", host=True)
def power(xp: Any, a: Value, b: Value, /) -> Value:
    if a.dtype.kind != "f" and b.dtype.kind == "f":
        return xp.astype(xp.astype(a, "float64") ** xp.astype(b, "float64"), a.dtype)
    return a ** xp.astype(b, a.dtype)


@op("BitShift", host=True, direction=("LEFT", "RIGHT"))
def shift(xp: Any, a: Value, b: Value, /, *, direction: str) -> Value:
    return a << b if direction == "LEFT" else a >> b


@op("IsInf", host=True)
def is_infinite(xp: Any, x: Value, /, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


@op("Where", host=True)
def where(xp: Any, condition: Value, a: Value, b: Value, /) -> Value:
    return xp.where(condition, a, b)


@op("Clip", host=True)
def clip(xp: Any, x: Value, /, min: Value = None, max: Value = None) -> Value:
    above = x if min is None else xp.maximum(x, min)
    return above if max is None else xp.minimum(above, max)


@op("PRelu")
def parametric_relu(xp: Any, x: Value, slope: Value, /) -> Value:
    return xp.where(x < 0, x * slope, x)


def _as_dtype(xp: Any, x: Value, dtype: str) -> Value:
    if x.dtype != object:
        return xp.astype(x, dtype)
    sizes = from_items(x.flat, x.shape, dtype if dtype in ("int32", "int64") else "int64")
    assert isinstance(sizes, Sizes)
    return sizes if sizes.kind == dtype else as_operand(sizes).astype(dtype)


# `round_mode` concerns only float8e8m0.
@op("Cast", host=True)
def cast(xp: Any, x: Value, /, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    if to not in NARROW:
        return _as_dtype(xp, x, DTYPES[to])
    x = _as_dtype(xp, x, "float32") if x.dtype == object else x
    return narrowed(tb if isinstance(x, tb.Tensor) else np, x, to, saturate)


@op("CastLike", host=True, shape_only="like")
def cast_like(xp: Any, x: Value, like: Value, /, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return _as_dtype(xp, x, like.kind if isinstance(like, Sizes) else like.dtype.name)


@op("Dropout", static="training_mode", kept="ratio")
def dropout(
    xp: Any, x: Value, /, ratio: Value = 0.5, training_mode: Value = None, *, seed: int = 0, outputs: int
) -> Value:
    if training_mode is not None and training_mode and (ratio is None or on_host(ratio) != 0):
        raise tb.Unsupported("the model runs Dropout in training mode: export it in evaluation mode")
    return x, xp.ones_like(x, dtype="bool")


def _draw(kind: str, a: float, b: float, shape: Ints, dtype: Any, seed: float | None, device: Any) -> Value:
    number = None if seed is None else int(np.float32(seed).view("uint32"))
    return getattr(tb.random, kind)(a, b, integers(shape), dtype=dtype, seed=number, device=device)


@op("RandomNormal", "RandomNormalLike")
def normal(
    xp: Any,
    like: Value = None,
    /,
    *,
    shape: Ints = (),
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    device: Any,
) -> Value:
    return _draw(
        "normal",
        mean,
        scale,
        getattr(like, "shape", shape),
        DTYPES.get(dtype, getattr(like, "dtype", None)),
        seed,
        device,
    )


@op("RandomUniform", "RandomUniformLike")
def uniform(
    xp: Any,
    like: Value = None,
    /,
    *,
    shape: Ints = (),
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    device: Any,
) -> Value:
    return _draw(
        "uniform",
        low,
        high,
        getattr(like, "shape", shape),
        DTYPES.get(dtype, getattr(like, "dtype", None)),
        seed,
        device,
    )
