"""Derivatives of the elementwise table."""

import math
from collections.abc import Callable
from typing import Any

from tensorbroker._programs.gradients.step import Backward, Rule, conjugate
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api.elementwise import copysign, cos, cosh, exp, floor_divide, log, sign, sin, sinh, sqrt
from tensorbroker.array_api.searching import where

# For each operand, its derivative as a function of the result and the operands.
_DERIVATIVES: dict[str, tuple[Callable[..., Any], ...]] = {
    "acos": (lambda y, x: -1 / sqrt(1 - x * x),),
    "acosh": (lambda y, x: 1 / (sqrt(x - 1) * sqrt(x + 1)),),
    "asin": (lambda y, x: 1 / sqrt(1 - x * x),),
    "asinh": (lambda y, x: 1 / sqrt(1 + x * x),),
    "atan": (lambda y, x: 1 / (1 + x * x),),
    "atan2": (lambda y, a, b: b / _or_one(a * a + b * b), lambda y, a, b: -a / _or_one(a * a + b * b)),
    "atanh": (lambda y, x: 1 / (1 - x * x),),
    "copysign": (lambda y, a, b: sign(a) * copysign(1.0, b), lambda y, a, b: y * 0),
    "cos": (lambda y, x: -sin(x),),
    "cosh": (lambda y, x: sinh(x),),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "erf": (lambda y, x: 2 / math.sqrt(math.pi) * exp(-x * x),),
    "exp": (lambda y, x: y,),
    "expm1": (lambda y, x: y + 1,),
    "hypot": (lambda y, a, b: a / _or_one(y), lambda y, a, b: b / _or_one(y)),
    "log": (lambda y, x: 1 / x,),
    "log10": (lambda y, x: 1 / math.log(10) / x,),
    "log1p": (lambda y, x: 1 / (1 + x),),
    "log2": (lambda y, x: 1 / math.log(2) / x,),
    "logaddexp": (lambda y, a, b: exp(a - y), lambda y, a, b: exp(b - y)),
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "pow": (lambda y, a, b: b * a ** (_or_one(b) - 1), lambda y, a, b: y * log(_or_one(a))),
    "reciprocal": (lambda y, x: -y * y,),
    "sin": (lambda y, x: cos(x),),
    "sinh": (lambda y, x: cosh(x),),
    "sqrt": (lambda y, x: 0.5 / y,),
    "square": (lambda y, x: 2 * x,),
    "tan": (lambda y, x: 1 + y * y,),
    "tanh": (lambda y, x: 1 - y * y,),
}


def _or_one(x: Tensor) -> Tensor:
    return where(x == 0, 1, x)


def _chained(step: Backward, position: int) -> Tensor:
    return step.gradient * conjugate(_DERIVATIVES[step.entry.op][position](step.result, *step.operands))


def _extreme(step: Backward, position: int) -> Tensor:
    """Two tensors share a tie. Against a number a tie gives nothing, so that relu has no slope at 0."""
    own, other = step.operands[position], step.operands[1 - position]
    loses = own <= other if step.entry.op == "maximum" else own >= other
    tied: Any = 0 if step.entry.operands[1 - position].op == "scalar" else where(own == other, step.gradient / 2, 0)
    return where(loses, tied, step.gradient)


def _sign(step: Backward, position: int) -> Tensor | None:
    """The sign of a complex number turns as the number does."""
    if step.result.dtype.kind != "c":
        return None
    return 1j * step.result * (step.gradient * step.result.conj()).imag / _or_one(abs(step.operands[0]))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_DERIVATIVES, _chained),
    **dict.fromkeys(("add", "cast", "positive", "real"), lambda step, _: step.gradient),
    **dict.fromkeys(("ceil", "floor", "floor_divide", "round", "trunc"), lambda step, _: None),
    "abs": lambda step, _: step.gradient * sign(step.operands[0]),
    "conj": lambda step, _: conjugate(step.gradient),
    "imag": lambda step, _: step.gradient * 1j,
    "maximum": _extreme,
    "minimum": _extreme,
    "negative": lambda step, _: -step.gradient,
    "nextafter": lambda step, position: None if position else step.gradient,
    "remainder": lambda step, position: (
        -step.gradient * floor_divide(*step.operands) if position else step.gradient
    ),
    "sign": _sign,
    "subtract": lambda step, position: -step.gradient if position else step.gradient,
    "where": lambda step, position: where(step.operands[0], *[step.gradient, 0][:: 1 if position == 1 else -1]),
}
