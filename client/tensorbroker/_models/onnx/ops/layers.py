"""Products, convolutions, pools and norms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._models.onnx.ops.table import CHANNEL_AFFINE, DTYPES, Ints, Value, integers, op, widened
from tensorbroker._models.shared.formulas import places_of_maxima
from tensorbroker.nn._convolution import convolve, convolve_transposed
from tensorbroker.nn._pooling import Pooling, avg_pool, max_pool
from tensorbroker.nn._windows import Pairs, pairs, per_axis
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.layers import spans

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@op("MatMul")
def matmul(xp: Any, a: Value, b: Value, /) -> Value:
    return a @ b


@op("Gemm")
def gemm(
    xp: Any,
    a: Value,
    b: Value,
    c: Value = None,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    result = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    result = result if alpha == 1 else result * alpha
    if c is not None and beta:
        result = result + (c if beta == 1 else c * beta)
    return result.astype(a.dtype, copy=False)


@op("Einsum")
def einsum(xp: Any, *operands: Value, equation: str) -> Value:
    return xp.einsum(equation, *operands)


@op("Det")
def determinant(xp: Any, x: Value, /) -> Value:
    return xp.linalg.det(x).astype(x.dtype, copy=False)


def _padding(x: Value, kernel: Sequence[int], auto_pad: str, pads: Ints, strides: Ints, dilations: Ints) -> Pairs:
    rank = len(kernel)
    if not auto_pad.startswith("SAME"):
        return list(zip(pads[:rank], pads[rank:], strict=True)) if pads and auto_pad != "VALID" else [(0, 0)] * rank
    span = spans(kernel, per_axis("dilations", dilations, rank))
    widths = pairs("same", x.shape[2:], span, per_axis("strides", strides, rank))
    return widths if auto_pad == "SAME_UPPER" else [(after, before) for before, after in widths]


class _PoolLayout(NamedTuple):
    kernel: Ints
    stride: Ints
    padding: Pairs
    dilation: Ints
    ceil_mode: bool


def _pool_layout(
    x: Value, kernel: Ints, auto_pad: str, pads: Ints, strides: Ints, dilations: Ints, ceil_mode: int
) -> _PoolLayout:
    padding = _padding(x, kernel, auto_pad, pads, strides, dilations)
    return _PoolLayout(kernel, strides, padding, dilations, bool(ceil_mode) and auto_pad == "NOTSET")


@op("Conv", auto_pad=AUTO_PADS)
def conv(
    xp: Any,
    x: Value,
    w: Value,
    bias: Value = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = 1,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = (),
    strides: Ints = 1,
) -> Value:
    padding = _padding(x, w.shape[2:], auto_pad, pads, strides, dilations)
    return convolve(w.ndim - 2, x, w, bias, strides, padding, dilations, group)


@op("ConvTranspose", auto_pad=AUTO_PADS)
def conv_transpose(
    xp: Any,
    x: Value,
    w: Value,
    bias: Value = None,
    /,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = 1,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = 0,
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = 1,
) -> Value:
    rank = w.ndim - 2
    steps, extras = per_axis("strides", strides, rank), list(per_axis("output_padding", output_padding, rank, 0))
    padding = _padding(x, w.shape[2:], "NOTSET", pads, strides, dilations)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or [size * step for size, step in zip(x.shape[2:], steps)]
        for axis, span in enumerate(spans(w.shape[2:], per_axis("dilations", dilations, rank))):
            spare = steps[axis] * (x.shape[2 + axis] - 1) + extras[axis] + span - wanted[axis]
            extras[axis] += max(-spare, 0)
            less, more = max(spare, 0) // 2, -(-max(spare, 0) // 2)
            padding[axis] = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
    return convolve_transposed(rank, x, w, bias, steps, padding, extras, dilations, group)


@op("MaxPool", auto_pad=AUTO_PADS)
def maximum_pool(
    xp: Any,
    x: Value,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = 1,
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = 1,
    outputs: int,
) -> Value:
    rank, layout = len(kernel_shape), _pool_layout(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    result = max_pool(rank, x, *layout)
    if outputs == 1:
        return result
    places = xp.reshape(
        xp.arange(x.size, device=x.device), x.shape[:2] + x.shape[2:][:: -1 if storage_order else 1]
    )
    places = xp.permute_dims(places, (0, 1, *range(x.ndim - 1, 1, -1))) if storage_order else places
    return result, places_of_maxima(xp, Pooling(rank, x, *layout), x, result, places)


@op("AveragePool", auto_pad=AUTO_PADS)
def average_pool(
    xp: Any,
    x: Value,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = 1,
    pads: Ints = (),
    strides: Ints = 1,
) -> Value:
    layout = _pool_layout(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    if layout.ceil_mode and count_include_pad and max(integers(dilations)) > 1:
        raise Unsupported(
            "ONNX and onnxruntime disagree on a dilated AveragePool with ceil_mode and count_include_pad"
        )
    return avg_pool(len(kernel_shape), x, *layout, bool(count_include_pad))


@op("LpPool", auto_pad=AUTO_PADS)
def lp_pool(
    xp: Any,
    x: Value,
    /,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = 1,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = 1,
) -> Value:
    layout = _pool_layout(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    pooling = Pooling(len(kernel_shape), x, *layout)
    return xp.linalg.vector_norm(pooling.windows(x, 0), axis=pooling.axes, ord=p)


@op("MaxUnpool", static="shape")
def max_unpool(
    xp: Any,
    x: Value,
    indices: Value,
    shape: Ints = None,
    /,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = 1,
) -> Value:
    sides = zip(
        x.shape[2:],
        kernel_shape,
        per_axis("strides", strides, x.ndim - 2),
        _padding(x, kernel_shape, "NOTSET", pads, 1, 1),
    )
    whole = integers(shape) or (
        *x.shape[:2],
        *((size - 1) * step + wide - sum(pair) for size, wide, step, pair in sides),
    )
    result = xp.zeros(math.prod(whole), dtype=x.dtype, device=x.device)
    result[indices] = x
    return xp.reshape(result, whole)


@op("GlobalAveragePool")
def global_average_pool(xp: Any, x: Value, /) -> Value:
    return xp.mean(x, axis=range(2, x.ndim), keepdims=True)


@op("GlobalMaxPool")
def global_max_pool(xp: Any, x: Value, /) -> Value:
    return xp.max(x, axis=range(2, x.ndim), keepdims=True)


@op("GlobalLpPool")
def global_lp_pool(xp: Any, x: Value, /, *, p: int = 2) -> Value:
    return xp.linalg.vector_norm(x, axis=range(2, x.ndim), keepdims=True, ord=p)


@op("BatchNormalization")
def batch_norm(
    xp: Any,
    x: Value,
    weight: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    /,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    if not training_mode:
        return xp.nn.batch_norm(x, mean, variance, weight, bias, eps=epsilon).astype(x.dtype, copy=False)
    others = [0, *range(2, x.ndim)]
    seen = (xp.mean(x, axis=others), xp.var(x, axis=others))
    running = (old * momentum + new.astype(old.dtype) * (1 - momentum) for old, new in zip((mean, variance), seen))
    return xp.nn.batch_norm(x, *seen, weight, bias, eps=epsilon).astype(x.dtype, copy=False), *running


@op(CHANNEL_AFFINE)
def channel_affine(xp: Any, x: Value, scale: Value, shift: Value, /) -> Value:
    shape = (-1, *(1,) * (x.ndim - 2))
    return (x * xp.reshape(scale, shape) + xp.reshape(shift, shape)).astype(x.dtype, copy=False)


@op("InstanceNormalization")
def instance_norm(xp: Any, x: Value, weight: Value, bias: Value, /, *, epsilon: float = 1e-5) -> Value:
    return xp.nn.group_norm(x, x.shape[1], weight, bias, eps=epsilon)


@op("LayerNormalization")
def layer_norm(
    xp: Any,
    x: Value,
    weight: Value,
    bias: Value = None,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    outputs: int,
) -> Value:
    axes, wide = range(np.lib.array_utils.normalize_axis_index(axis, x.ndim), x.ndim), widened(xp, x, stash_type)
    result = xp.nn.layer_norm(wide, weight, bias, axis=axes, eps=epsilon).astype(x.dtype, copy=False)
    if outputs == 1:
        return result
    statistics = (
        xp.mean(wide, axis=axes, keepdims=True),
        1 / xp.sqrt(xp.var(wide, axis=axes, keepdims=True) + epsilon),
    )
    return result, *(value.astype(DTYPES[stash_type]) for value in statistics)


@op("LpNormalization")
def lp_norm(xp: Any, x: Value, /, *, axis: int = -1, p: int = 2) -> Value:
    norms = xp.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return xp.where(norms == 0, 0, x / norms)


@op("LRN")
def local_response_norm(
    xp: Any, x: Value, /, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    means = xp.nn.avg_pool1d(
        xp.moveaxis(widened(xp, x) ** 2, 1, -1), size, 1, padding=[((size - 1) // 2, size // 2)]
    )
    return (x / (bias + alpha * xp.moveaxis(means, -1, 1)) ** beta).astype(x.dtype, copy=False)
