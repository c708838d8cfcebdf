"""The norms, activations and products that onnxruntime's optimiser joins into one op each."""

from typing import Any

from tensorbroker._models.graph import MICROSOFT
from tensorbroker._models.onnx.ops import arithmetic  # noqa: F401
from tensorbroker._models.onnx.ops.layers import AUTO_PADS, conv, gemm
from tensorbroker._models.onnx.ops.table import TABLE, Value, op, widened
from tensorbroker._models.shared.formulas import taken

# The names of each one's parameters, in their order.
_ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


@op(MICROSOFT + "Gelu", MICROSOFT + "BiasGelu")
def gelu(xp: Any, x: Value, bias: Value = None, /) -> Value:
    return xp.nn.gelu(x if bias is None else x + bias)


@op(MICROSOFT + "FastGelu")
def fast_gelu(xp: Any, x: Value, bias: Value = None, /) -> Value:
    return xp.nn.gelu(x if bias is None else x + bias, approximate="tanh")


@op(MICROSOFT + "QuickGelu")
def quick_gelu(xp: Any, x: Value, /, *, alpha: float = 1.702) -> Value:
    return x * xp.nn.sigmoid(x if alpha == 1 else alpha * x)


@op(MICROSOFT + "FusedMatMul")
def matmul(
    xp: Any,
    a: Value,
    b: Value,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    a, b = (xp.moveaxis(x, 0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB)))
    a, b = (x.mT if turned and x.ndim > 1 else x for x, turned in ((a, transA), (b, transB)))
    return a @ b if alpha == 1 else (a @ b) * alpha


@op(MICROSOFT + "FusedGemm", forwards=gemm, activation=tuple(_ACTIVATIONS))
def activated_gemm(
    xp: Any,
    a: Value,
    b: Value,
    c: Value = None,
    /,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **layout: Any,
) -> Value:
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    parameters = {name: value for name, value in given.items() if value is not None}
    return TABLE[activation].function(xp, gemm(xp, a, b, c, **layout), **parameters)


@op(MICROSOFT + "FusedConv", forwards=conv, activation=tuple(_ACTIVATIONS), auto_pad=AUTO_PADS)
def activated_conv(
    xp: Any,
    x: Value,
    w: Value,
    bias: Value = None,
    added: Value = None,
    /,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **layout: Any,
) -> Value:
    result = conv(xp, x, w, bias, **layout)
    result = result if added is None else result + added
    if not activation:
        return result
    return TABLE[activation].function(xp, result, **dict(zip(_ACTIVATIONS[activation], activation_params)))


def _inverse_root(xp: Any, x: Value, axes: Any, epsilon: float) -> Value:
    return 1 / xp.sqrt(xp.mean(xp.square(widened(xp, x)), axis=axes, keepdims=True) + epsilon)


@op("SimplifiedLayerNormalization")
def simplified_norm(
    xp: Any, x: Value, weight: Value, /, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axes = range(axis % x.ndim, x.ndim)
    return xp.nn.rms_norm(x, weight, axis=axes, eps=epsilon), _inverse_root(xp, x, axes, epsilon)


@op(MICROSOFT + "SkipLayerNormalization")
def skip_norm(
    xp: Any,
    x: Value,
    skip: Value,
    weight: Value,
    shift: Value = None,
    bias: Value = None,
    /,
    *,
    epsilon: float = 1e-12,
) -> Value:
    total = (x if bias is None else x + bias) + skip
    mean = xp.mean(total, axis=-1, keepdims=True)
    return (
        xp.nn.layer_norm(total, weight, shift, eps=epsilon),
        mean,
        _inverse_root(xp, total - mean, -1, epsilon),
        total,
    )


@op(MICROSOFT + "SkipSimplifiedLayerNormalization")
def skip_simplified_norm(
    xp: Any, x: Value, skip: Value, weight: Value, bias: Value = None, /, *, epsilon: float = 1e-12
) -> Value:
    total = (x if bias is None else x + bias) + skip
    inverse = _inverse_root(xp, total, -1, epsilon)
    return xp.nn.rms_norm(total, weight, eps=epsilon), xp.zeros_like(inverse), inverse, total


def lengths_of(xp: Any, ids: Value, mask: Value) -> Value:
    return (xp.zeros_like(ids[:, 0]) if mask is None else xp.sum(mask == 1, axis=1)).astype("int32")


@op(MICROSOFT + "EmbedLayerNormalization")
def embed(
    xp: Any,
    ids: Value,
    segment_ids: Value,
    words: Value,
    positions: Value,
    segments: Value,
    weight: Value,
    shift: Value,
    mask: Value = None,
    position_ids: Value = None,
    /,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Value:
    position_ids = xp.arange(ids.shape[1], device=ids.device) if position_ids is None else position_ids
    total = widened(xp, taken(xp, words, ids, 0)) + taken(xp, positions, position_ids, 0)
    total = total if segments is None else total + taken(xp, segments, segment_ids, 0)
    result = xp.nn.layer_norm(total, weight, shift, eps=epsilon)
    return result.astype(words.dtype, copy=False), lengths_of(xp, ids, mask), total.astype(words.dtype, copy=False)
