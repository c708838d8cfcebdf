"""Quantised ops. Integer products are exact, in int32."""

from typing import Any

import numpy as np

from tensorbroker._models.graph import MICROSOFT
from tensorbroker._models.narrow import NARROW
from tensorbroker._models.onnx.ops.layers import AUTO_PADS, conv
from tensorbroker._models.onnx.ops.table import DTYPES, Ints, Value, op
from tensorbroker._models.shared.rounding import narrowed
from tensorbroker.array_api._arguments import along


def spread(xp: Any, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the whole tensor, each index of an axis or each block, ready to broadcast."""
    if parameter.size == 1:
        return xp.reshape(parameter, ())
    if block_size:
        return xp.repeat(parameter, block_size, axis=axis)[along(axis, x.ndim, slice(x.shape[axis]))]
    return xp.reshape(parameter, (-1, *(1,) * (x.ndim - 1 - axis % x.ndim))) if parameter.ndim == 1 else parameter


def centred(xp: Any, x: Value, zero: Value, axis: int, block_size: int = 0) -> Value:
    wide = xp.astype(x, "int32")
    return wide if zero is None else wide - xp.astype(spread(xp, zero, x, axis, block_size), "int32")


def rounded(xp: Any, x: Value, zero: Value, dtype: Any) -> Value:
    whole = xp.astype(xp.round(x), "float32") + (0 if zero is None else xp.astype(zero, "float32"))
    return xp.astype(xp.clip(whole, np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)


@op("QuantizeLinear", MICROSOFT + "QuantizeLinear", host=True)
def quantise(
    xp: Any,
    x: Value,
    scale: Value,
    zero: Value = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    working = DTYPES.get(precision, scale.dtype if scale.dtype.kind == "f" else "float32")
    ratios = xp.astype(x, working) / xp.astype(spread(xp, scale, x, axis, block_size), working)
    dtype = DTYPES.get(output_dtype, "uint8") if zero is None else zero.dtype
    zero = None if zero is None else spread(xp, zero, x, axis, block_size)
    if (kind := NARROW.get(output_dtype)) is None:
        return rounded(xp, ratios, zero, dtype)
    if kind.digits:
        return narrowed(xp, ratios if zero is None else ratios + zero, output_dtype, saturate)
    return xp.clip(rounded(xp, ratios, zero, dtype), int(kind.least), int(kind.largest))


@op("DequantizeLinear", MICROSOFT + "DequantizeLinear", host=True)
def dequantise(
    xp: Any,
    x: Value,
    scale: Value,
    zero: Value = None,
    /,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype, shape = DTYPES.get(output_dtype, scale.dtype), x.shape
    if block_size and scale.size > 1 and not shape[axis := axis % x.ndim] % block_size:
        # As an axis of their own, blocks need no repeated scales.
        x, block_size = xp.reshape(x, (*shape[:axis], -1, block_size, *shape[axis + 1 :])), 0
        scale, zero = (None if part is None else xp.expand_dims(part, axis + 1) for part in (scale, zero))
    steps = x if x.dtype.kind == "f" else xp.astype(centred(xp, x, zero, axis, block_size), "float32")
    return xp.reshape(xp.astype(steps * xp.astype(spread(xp, scale, x, axis, block_size), "float32"), dtype), shape)


@op("DynamicQuantizeLinear")
def quantise_to_fit(xp: Any, x: Value, /) -> Value:
    low, high = xp.minimum(xp.min(x), 0), xp.maximum(xp.max(x), 0)
    scale = xp.where(high == low, 1, (high - low) / 255)
    zero = rounded(xp, -low / scale, None, "uint8")
    return rounded(xp, x / scale, zero, "uint8"), scale, zero


@op("MatMulInteger")
def matmul_integer(xp: Any, a: Value, b: Value, a_zero: Value = None, b_zero: Value = None, /) -> Value:
    return centred(xp, a, a_zero, -2) @ centred(xp, b, b_zero, -1)


def _requantised(xp: Any, totals: Value, scales: tuple[Value, Value, Value], zero: Value) -> Value:
    first, second, result = (xp.astype(scale, "float32") for scale in scales)
    return rounded(xp, xp.astype(totals, "float32") * (first * second / result), zero, zero.dtype)


@op("QLinearMatMul")
def matmul_quantised(
    xp: Any,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
    /,
) -> Value:
    scales = (spread(xp, a_scale, a, -2), spread(xp, b_scale, b, -1), scale)
    return _requantised(xp, matmul_integer(xp, a, b, a_zero, b_zero), scales, zero)


@op("ConvInteger", auto_pad=AUTO_PADS, forwards=conv)
def conv_integer(
    xp: Any, x: Value, w: Value, x_zero: Value = None, w_zero: Value = None, /, **layout: Ints
) -> Value:
    return conv(xp, centred(xp, x, x_zero, 1), centred(xp, w, w_zero, 0), **layout)


@op("QLinearConv", auto_pad=AUTO_PADS, forwards=conv)
def conv_quantised(
    xp: Any,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value = None,
    /,
    **layout: Ints,
) -> Value:
    totals = conv(xp, centred(xp, x, x_zero, 1), centred(xp, w, w_zero, 0), bias, **layout)
    return _requantised(xp, totals, (x_scale, spread(xp, w_scale, totals, 1), scale), zero)
