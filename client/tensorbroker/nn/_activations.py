"""Activations. None of them overflows for a large input."""

import math
from typing import Literal

from tensorbroker._tensor.operands import elementwise
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import statistical
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api.elementwise import exp, expm1, log, logaddexp, maximum, minimum, reciprocal, tanh
from tensorbroker.array_api.searching import where


def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    x = _floats(x)
    return where(x > 0, x, x * negative_slope)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    x = _floats(x)
    return where(x > 0, x, expm1(minimum(x, 0)) * alpha)


def sigmoid(x: Tensor) -> Tensor:
    x = arguments.tensor(x)
    wide = widened(x)
    # Neither branch overflows, which would make the gradient NaN.
    small = exp(where(wide < 0, wide, -wide))
    return narrowed(where(wide < 0, small, 1.0) / (1.0 + small), x)


def silu(x: Tensor) -> Tensor:
    x = _floats(x)
    return x * sigmoid(x)


def softplus(x: Tensor) -> Tensor:
    return logaddexp(x, 0.0)


def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    x = arguments.tensor(x)
    wide = widened(x)
    if approximate == "none":
        step = Tensor(elementwise("erf", wide * math.sqrt(0.5)))
    elif approximate == "tanh":
        step = tanh(math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3))
    else:
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return narrowed(0.5 * wide * (1.0 + step), x)


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    x = arguments.tensor(x)
    powers = exp(_below_zero(x, axis))
    return narrowed(powers * reciprocal(statistical.sum(powers, axis=axis, keepdims=True)), x)


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    x = arguments.tensor(x)
    shifted = _below_zero(x, axis)
    return narrowed(shifted - log(statistical.sum(exp(shifted), axis=axis, keepdims=True)), x)


def _floats(x: Tensor) -> Tensor:
    x = arguments.tensor(x)
    return x if x.dtype.kind == "f" else widened(x)


def _below_zero(x: Tensor, axis: Axes) -> Tensor:
    wide = widened(x)
    return wide - statistical.max(wide, axis=axis, keepdims=True) if x.size else wide
