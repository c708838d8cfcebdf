"""float16 values, which stay in float32 from one arithmetic op to the next, as they do in onnxruntime on a CPU.

Exports spell a norm or a softmax out as several ops, whose squares and sums would overflow in between. A value is
rounded where it leaves the graph, or meets an op whose result jumps, such as a comparison.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._models.graph import MICROSOFT, Node
from tensorbroker._models.onnx.ops.table import CHANNEL_AFFINE, DTYPES
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.dtypes import Array

# The float results of these have the dtype of their first float input.
_ARITHMETIC_NAMES = """
    Acos Acosh Add Asin Asinh Atan Atanh AveragePool BatchNormalization Celu Conv ConvTranspose Cos Cosh CumProd
    CumSum Det Div Einsum Elu Erf Exp Expm1 GRU Gelu Gemm GlobalAveragePool GlobalLpPool GridSample HardSigmoid
    HardSwish InstanceNormalization LRN LSTM LayerNormalization LeakyRelu Log Log1p LogSoftmax LpNormalization
    LpPool MatMul Mean Mish Mul PRelu Pow RNN Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean
    ReduceProd ReduceSum ReduceSumSquare Resize Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Sub Sum Tan
    Tanh Upsample DeformConv RoiAlign SimplifiedLayerNormalization
"""
# These round nothing, so they take float32 only if an input is in it already.
_EXACT_NAMES = """
    Abs Clip Concat Expand Flatten Gather GlobalMaxPool Identity Max MaxPool Min Neg Pad ReduceMax ReduceMin Relu
    Reshape Shape Size Slice Split Squeeze Tile Transpose Unsqueeze Where
"""
_FUSED_NAMES = """
    Attention BiasGelu FastGelu FusedConv FusedGemm FusedMatMul Gelu GroupQueryAttention MatMulNBits
    MultiHeadAttention QuickGelu RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization
"""
_ARITHMETIC = frozenset(
    [CHANNEL_AFFINE, *_ARITHMETIC_NAMES.split(), *(MICROSOFT + name for name in _FUSED_NAMES.split())]
)
_EXACT = frozenset(_EXACT_NAMES.split())
_PRODUCT_NAMES = "Conv ConvTranspose Einsum Gemm MatMul"
_FUSED_PRODUCT_NAMES = (
    "Attention FusedConv FusedGemm FusedMatMul GroupQueryAttention MatMulNBits MultiHeadAttention"
)
_PRODUCTS = frozenset([*_PRODUCT_NAMES.split(), *(MICROSOFT + name for name in _FUSED_PRODUCT_NAMES.split())])
_WITH_STATISTICS = ("BatchNormalization", "LayerNormalization")  # which have a dtype of their own


class Unrounded(NamedTuple):
    wide: Tensor | Array


def rounded(value: Any) -> Any:
    return value.wide.astype("float16") if type(value) is Unrounded else value


def would_round(node: Node, values: list[Any]) -> bool:
    return node.op in _ARITHMETIC and any(map(_is_half, values))


def is_product(node: Node, values: list[Any]) -> bool:
    return node.op in _PRODUCTS and _is_half(values[0])


def through(node: Node, values: list[Any], apply: Callable[[list[Any]], Any]) -> Any:
    """A node's results, where `apply` knows nothing of unrounded values."""
    floats = [value for value in values if type(value) is Unrounded or _dtype(value).startswith("float")]
    if not any(map(_is_half, floats)):
        return apply(values)
    if node.op == "Cast" and DTYPES[node.attributes["to"]] in ("float32", "float64"):
        return apply(list(map(_widened, values)))
    computes = node.op in _ARITHMETIC and not (node.op in _WITH_STATISTICS and len(node.outputs) > 1)
    continues = node.op in _EXACT and Unrounded in map(type, floats)
    if not ((computes or continues) and _is_half(values[node.op == "Where"])):
        return apply(list(map(rounded, values)))
    return [Unrounded(r) if _dtype(r) == "float32" else r for r in apply(list(map(_widened, values)))]


def _dtype(value: Any) -> str:
    return value.dtype.name if isinstance(value, Tensor | np.ndarray) else ""


def _is_half(value: Any) -> bool:
    return type(value) is Unrounded or _dtype(value) == "float16"


def _widened(value: Any) -> Any:
    return value.wide if type(value) is Unrounded else value.astype("float32") if _is_half(value) else value
