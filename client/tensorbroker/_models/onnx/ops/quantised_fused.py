"""The quantised ops that onnxruntime's tools write."""

from collections.abc import Callable
from typing import Any

from tensorbroker._models.graph import MICROSOFT
from tensorbroker._models.onnx.ops import arithmetic, reductions  # noqa: F401
from tensorbroker._models.onnx.ops.attention import self_attention
from tensorbroker._models.onnx.ops.fused import lengths_of
from tensorbroker._models.onnx.ops.layers import AUTO_PADS, average_pool, global_average_pool
from tensorbroker._models.onnx.ops.narrow import fields
from tensorbroker._models.onnx.ops.quantised import dequantise, matmul_integer, quantise_to_fit, rounded
from tensorbroker._models.onnx.ops.table import TABLE, Ints, Value, op
from tensorbroker._models.shared.formulas import taken


def _of_floats(
    xp: Any, function: Callable[..., Value], operands: tuple[Value, ...], scale: Value, zero: Value
) -> Value:
    """The function of operands that each come with a scale and a zero point, quantised as they are."""
    floats = [dequantise(xp, *operands[at : at + 3]) for at in range(0, len(operands), 3)]
    return rounded(xp, function(*floats) / scale, zero, operands[0].dtype if zero is None else zero.dtype)


def _add_rows() -> None:
    def row(name: str, count: int) -> Callable[..., Value]:
        def function(xp: Any, *inputs: Value, **attributes: Any) -> Value:
            *operands, scale, zero = (*inputs, None)[: 3 * count + 2]
            return _of_floats(
                xp, lambda *x: TABLE[name].function(xp, *x, **attributes), tuple(operands), scale, zero
            )

        return function

    for name, count in {"Add": 2, "Mul": 2, "LeakyRelu": 1, "Sigmoid": 1, "ReduceMean": 1}.items():
        op(f"{MICROSOFT}QLinear{name}")(row(name, count))
        TABLE[f"{MICROSOFT}QLinear{name}"] = TABLE[f"{MICROSOFT}QLinear{name}"]._replace(
            attributes=TABLE[name].attributes
        )


_add_rows()


@op(
    MICROSOFT + "QLinearAveragePool",
    MICROSOFT + "QLinearGlobalAveragePool",
    forwards=average_pool,
    auto_pad=AUTO_PADS,
)
def pool(
    xp: Any,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    scale: Value,
    zero: Value = None,
    /,
    *,
    channels_last: int = 0,
    **layout: Ints,
) -> Value:
    x, function = xp.moveaxis(x, -1, 1) if channels_last else x, average_pool if layout else global_average_pool
    result = _of_floats(xp, lambda x: function(xp, x, **layout), (x, x_scale, x_zero), scale, zero)
    return xp.moveaxis(result, 1, -1) if channels_last else result


@op(MICROSOFT + "QLinearSoftmax")
def softmax(
    xp: Any, x: Value, x_scale: Value, x_zero: Value, scale: Value, zero: Value, /, *, opset: int, axis: int = -1
) -> Value:
    axes = range(axis % x.ndim, x.ndim) if opset < 13 else axis
    return _of_floats(xp, lambda x: xp.nn.softmax(x, axis=axes), (x, x_scale, x_zero), scale, zero)


@op(MICROSOFT + "QLinearConcat")
def concat(xp: Any, scale: Value, zero: Value, /, *pieces: Value, axis: int) -> Value:
    return _of_floats(xp, lambda *floats: xp.concat(floats, axis=axis), pieces, scale, zero)


@op(MICROSOFT + "QLinearWhere")
def where(xp: Any, condition: Value, /, *inputs: Value) -> Value:
    return _of_floats(xp, lambda a, b: xp.where(condition, a, b), inputs[:6], *inputs[6:])


@op(MICROSOFT + "QGemm")
def gemm(
    xp: Any,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value = None,
    scale: Value = None,
    zero: Value = None,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    totals = matmul_integer(xp, a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    totals, factor = (totals if c is None else totals + c).astype("float32"), alpha * a_scale * b_scale
    return totals * factor if scale is None else rounded(xp, totals * (factor / scale), zero, zero.dtype)


@op(MICROSOFT + "MatMulIntegerToFloat")
def matmul_to_float(
    xp: Any,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value = None,
    b_zero: Value = None,
    bias: Value = None,
    /,
) -> Value:
    result = matmul_integer(xp, a, b, a_zero, b_zero).astype("float32") * (a_scale * b_scale)
    return (result if bias is None else result + bias).astype(a_scale.dtype, copy=False)


@op(MICROSOFT + "DynamicQuantizeMatMul")
def matmul_of_float(
    xp: Any, a: Value, b: Value, b_scale: Value, b_zero: Value = None, bias: Value = None, /
) -> Value:
    a, a_scale, a_zero = quantise_to_fit(xp, a)
    return matmul_to_float(xp, a, b, a_scale, b_scale, a_zero, b_zero, bias)


@op(MICROSOFT + "QAttention", forwards=self_attention, do_rotary=(0,), past_present_share_buffer=(0,))
def attention(
    xp: Any,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value = None,
    x_zero: Value = None,
    w_zero: Value = None,
    past: Value = None,
    /,
    *,
    outputs: int,
    **settings: Any,
) -> Value:
    projected = matmul_to_float(xp, x, w, x_scale, w_scale, x_zero, w_zero)
    return self_attention(xp, projected, None, bias, mask, past, outputs=outputs, **settings)


@op(MICROSOFT + "QEmbedLayerNormalization")
def embed(xp: Any, ids: Value, segment_ids: Value, /, *inputs: Value, epsilon: float = 1e-12) -> Value:
    """The inputs are three tables, a weight and a shift, the mask, and then the five scales and zero points."""
    picks = (ids, xp.arange(ids.shape[1], device=ids.device), segment_ids, None, None)
    *parts, weight, shift = (
        None if x is None else dequantise(xp, x if at is None else taken(xp, x, at, 0), scale, zero)
        for x, at, scale, zero in zip(inputs, picks, inputs[6:11], inputs[11:])
    )
    total = sum(part for part in parts if part is not None)
    return xp.nn.layer_norm(total, weight, shift, eps=epsilon), lengths_of(xp, ids, inputs[5])


def _unpacked(xp: Any, packed: Value, bits: int, count: int) -> Value:
    """The first so many numbers of each row of bytes."""
    return xp.reshape(fields(xp, packed, bits), (*packed.shape[:-1], -1))[..., :count]


@op(MICROSOFT + "MatMulNBits", bits=(2, 4, 8), weight_prepacked=(0,), without="groups")
def matmul_blocks(
    xp: Any,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value = None,
    groups: None = None,
    bias: Value = None,
    /,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """A block's depth goes by the place in a byte and then by the byte, so that neighbours lie side by side."""
    blocks, each = -(-K // block_size), 8 // bits
    if zeros is not None and zeros.dtype == "uint8":
        zeros = _unpacked(xp, xp.reshape(zeros, (N, -1)), bits, blocks)
    centre = 2 ** (bits - 1) if zeros is None else xp.reshape(zeros, (N, blocks, 1, 1)).astype(a.dtype)
    steps = fields(xp, xp.reshape(b, (N, blocks, -1)), bits, -2).astype(a.dtype) - centre
    weights = xp.reshape(steps * xp.reshape(scales, (N, blocks, 1, 1)), (N, -1))
    whole = xp.pad(a, [*[(0, 0)] * (a.ndim - 1), (0, blocks * block_size - K)]) if K % block_size else a
    ordered = xp.reshape(whole, (*a.shape[:-1], blocks, block_size // each, each)).mT
    result = xp.reshape(ordered, whole.shape) @ weights.T
    return result if bias is None else result + bias


@op(MICROSOFT + "GatherBlockQuantized", bits=(2, 4, 8))
def gather_blocks(
    xp: Any,
    x: Value,
    indices: Value,
    scales: Value,
    zeros: Value = None,
    /,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    packed: int = 1,
) -> Value:
    """The importer sets `packed` to 0 where x has a narrow type, and is not bytes of several numbers each."""
    axis, rank = quantize_axis % x.ndim, x.ndim
    picks_first = axis != gather_axis % rank
    if picks_first:
        x, scales, zeros = (None if t is None else taken(xp, t, indices, gather_axis) for t in (x, scales, zeros))
        axis += (indices.ndim - 1) * (axis > gather_axis % rank)
    if packed:
        x = _unpacked(xp, x, bits, x.shape[-1] * 8 // bits)
        if zeros is None:
            zeros = xp.full_like(scales, 2 ** (bits - 1), dtype="uint8")
        else:
            zeros = _unpacked(xp, zeros, bits, scales.shape[-1])
    result = dequantise(xp, x, scales, zeros, axis=axis, block_size=block_size)
    return result if picks_first else xp.take(result, indices, axis=gather_axis)
