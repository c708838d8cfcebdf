"""Activations. None of them overflows for a large input."""

from typing import Literal

from tensorbroker._graph.layers import layer
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api.elementwise import exp, expm1, logaddexp, maximum, minimum
from tensorbroker.array_api.searching import where
from tensorbroker_protocol.ops.layers import Gelu, Softmax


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
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}')
    x = arguments.tensor(x)
    return narrowed(Tensor(layer("gelu", Gelu(approximate == "tanh"), node_of(widened(x)))), x)


def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    return _softmax(arguments.tensor(x), axis, log=False)


def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    return _softmax(arguments.tensor(x), axis, log=True)


def _softmax(x: Tensor, axis: Axes, log: bool) -> Tensor:
    attrs = Softmax(tuple(sorted(arguments.axes(axis, x.ndim))), log)
    return narrowed(Tensor(layer("softmax", attrs, node_of(widened(x)))), x)


def _floats(x: Tensor) -> Tensor:
    x = arguments.tensor(x)
    return x if x.dtype.kind == "f" else widened(x)
