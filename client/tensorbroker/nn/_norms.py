"""Normalisation. `weight` and `bias` scale and shift the result."""

import math

from tensorbroker._graph.layers import layer
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api.elementwise import reciprocal, sqrt
from tensorbroker.array_api.manipulation import reshape
from tensorbroker_protocol.ops.layers import Norm


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    axis: Axes | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Over `axis`; by default over as many last axes as `weight` has, or the last."""
    x = arguments.tensor(x)
    return narrowed(_affine(_normalised(widened(x), _axes(axis, weight), eps), weight, bias), x)


def rms_norm(x: Tensor, weight: Tensor | None = None, *, axis: Axes | None = None, eps: float = 1e-6) -> Tensor:
    x = arguments.tensor(x)
    return narrowed(_affine(_normalised(widened(x), _axes(axis, weight), eps, centred=False), weight, None), x)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """Over each group of the channels, which are axis 1. One group for each channel is instance normalisation."""
    x = arguments.tensor(x)
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise ValueError(f"cannot divide the channels of shape {x.shape} into {groups} groups")
    grouped = reshape(widened(x), (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    result = reshape(_normalised(grouped, -1, eps), x.shape)
    return narrowed(_affine(result, by_channel(weight, x), by_channel(bias, x)), x)


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """For each channel, which is axis 1: by the given statistics, or without them, by this batch's."""
    x = arguments.tensor(x)
    centre, variance = by_channel(running_mean, x), by_channel(running_var, x)
    if centre is None and variance is None:
        result = _normalised(widened(x), [0, *range(2, x.ndim)], eps)
    elif centre is None or variance is None:
        raise ValueError("batch_norm needs both running_mean and running_var, or neither")
    else:
        result = (widened(x) - centre) * reciprocal(sqrt(widened(variance) + eps))
    return narrowed(_affine(result, by_channel(weight, x), by_channel(bias, x)), x)


def by_channel(values: Tensor | None, x: Tensor) -> Tensor | None:
    """One value for each channel, shaped to broadcast against x."""
    if values is None:
        return None
    values = arguments.tensors([x, values])[1]
    if x.ndim < 2 or values.shape != x.shape[1:2]:
        raise ValueError(f"shape {values.shape} is not one value for each channel of shape {x.shape}")
    return reshape(values, (*values.shape, *(1,) * (x.ndim - 2)))


def _axes(axis: Axes | None, weight: Tensor | None) -> Axes:
    return range(-max(1, getattr(weight, "ndim", 1)), 0) if axis is None else axis


def _normalised(x: Tensor, axis: Axes, eps: float, centred: bool = True) -> Tensor:
    attrs = Norm(tuple(sorted(arguments.axes(axis, x.ndim))), centred, float(eps))
    return Tensor(layer("normalise", attrs, node_of(x)))


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = x if weight is None else x * weight
    return scaled if bias is None else scaled + bias
