"""Gradients of the layers that work along rows. Each is one pass, where that of its expansion would be several."""

import math

from tensorbroker._graph import ops
from tensorbroker._programs.gradients.step import Backward, Rule
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api.elementwise import exp, sqrt, square, tanh
from tensorbroker_protocol.ops.expansions import GELU_CUBIC


def _gelu(step: Backward, position: int) -> Tensor:
    """GELU is x times a distribution function, whose derivative is a density."""
    (x,), scale = step.operands, math.sqrt(2 / math.pi)
    if step.attrs.tanh:
        curve = tanh((x + square(x) * x * GELU_CUBIC) * scale)
        density = (1 - square(curve)) * (1 + square(x) * (3 * GELU_CUBIC))
    else:
        curve, density = Tensor(ops.apply("erf", (), node_of(x * math.sqrt(0.5)))), exp(square(x) * -0.5)
    return step.gradient * ((1 + curve + x * density * scale) * 0.5)


def _normalise(step: Backward, position: int) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        return values.mean(step.attrs.axes, keepdims=True)

    (x,), gradient, y = step.operands, step.gradient, step.result
    change = gradient - y * mean(gradient * y)
    if step.attrs.centred:
        x, change = x - mean(x), change - mean(gradient)
    return change * (1 / sqrt(mean(square(x)) + step.attrs.epsilon))


def _softmax(step: Backward, position: int) -> Tensor:
    gradient, y, axes = step.gradient, step.result, step.attrs.axes
    if step.attrs.log:
        return gradient - exp(y) * gradient.sum(axes, keepdims=True)
    return y * (gradient - (gradient * y).sum(axes, keepdims=True))


RULES: dict[str, Rule] = {"gelu": _gelu, "normalise": _normalise, "softmax": _softmax}
