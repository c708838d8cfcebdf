"""The form in which this engine runs a subgraph."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import ITEMSIZE, Spec
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.layers import Gelu
from tensorbroker_protocol.ops.views import View

WIDTHS = ITEMSIZE | {"bfloat16": 2}
HALVES = ("float16", "bfloat16")
POINTWISE = frozenset({"cast", "gelu", *ELEMENTWISE})
ROW_OPS = ("normalise", "softmax", "total")
OVER_SEGMENTS = ("packed_attention", "paged_attention")
CACHE = 3  # the operand of paged attention that is its KV cache
# PyTorch's complex infinities and NaNs differ from NumPy's in these, so the host redoes such elements.
REDONE_ON_HOST = frozenset(
    ["acosh", "asin", "asinh", "cos", "cosh", "log1p", "pow", "reciprocal", "sign", "sin", "sinh", "tan", "tanh"]
)
# Of one program's forms, so much may be copies that only spare kernels.
MOST_COPIED_BYTES = 2**28
COUNTING = -(2**31)  # to a fused kernel, a value that needs no memory, since each element is its own number
FLAGS = -1  # the value that has a bool for each of a program's faults
# With more rows for each thread, a product spends little of its time on laying its weights out.
_PACKED_ROWS = 128
_PACKED_SIZES = range(2**12, 2**23)
# oneDNN compiles a kernel for each shape, which a smaller product does not repay. Its depth is never cut.
_LEAST_SIDE, _LEAST_STEPS, _DEPTHS = 16, 2**23, range(16, 2**13 + 1)


class Traits(NamedTuple):
    """What the compiler must know of a processor. The speeds are rough."""

    is_card: bool
    bytes_per_second: float
    float32_flops: float
    float64_flops: float
    tf32_flops: float
    half_flops: float
    has_bfloat16: bool = False
    packs: bool = False  # has it oneDNN, whose kernels want weights in layouts of their own?
    memory_bytes: int = 2**40
    capability: int = 0  # a card's, such as 90 for sm_90
    multiprocessors: int = 4
    threads: int = 1  # of the CPU


class Operand(NamedTuple):
    """A view of a stored value. Every stored value is contiguous."""

    base: int
    dtype: str
    view: View


class Step(NamedTuple):
    """`op` is the protocol's, or one of this compiler's own.

    Those are bias, check, copy, fold, fused, join, linear, pack, panels, pick, put, saturate, search and total.
    `value` is its node, or a new number.
    """

    value: int
    op: str
    attrs: Any
    operands: tuple[Operand, ...]
    spec: Spec
    in_place: bool = False  # it changes its first operand
    extras: tuple[tuple[int, Spec], ...] = ()  # more values that its kernel stores
    seconds: float = 0.0
    dead: tuple[int, ...] = ()  # the values that nothing reads afterwards


class Bounds(NamedTuple):
    """The attributes of a check, whose operands are integers and a flag.

    It counts a negative one from the end. For one that is out of bounds, it sets the flag and gives a harmless one.
    """

    least: int
    most: int


class Put(NamedTuple):
    """The attributes of a put, which stores each element of its second operand at that place in its first.

    A third operand moves the place by so many strides. `kind` is a scatter's.
    """

    base: Spec
    stride: int = 0
    kind: str = "any"


class Epilogue(NamedTuple):
    """The attributes of a matmul whose third operand is a bias."""

    precision: str
    gelu: Gelu | None = None  # which follows the bias


class Linear(NamedTuple):
    """The attributes of a product by oneDNN. Its operands are rows, a matrix, and perhaps a bias and a residual."""

    precision: str
    packed: bool  # is the matrix in oneDNN's layout?
    gelu: Gelu | None = None  # which follows the bias


class Joined(NamedTuple):
    """The attributes of a join, which lays weights side by side along its first axis. Any gaps are zeros."""

    starts: tuple[int, ...]


class Planes(NamedTuple):
    """The attributes of a convolution or a pool, as a step: over two axes of a dense (batch, channels, ...)."""

    layer: Any
    channels_last: bool
    packed: bool = False


class Code(NamedTuple):
    inputs: Mapping[int, Spec]
    scalars: Mapping[int, tuple[str, slice]]  # each value is these bytes of a run's scalars, in this dtype
    forms: Sequence[Step]  # each makes another form of steady inputs, which is kept beside them
    steps: Sequence[Step]
    outputs: Sequence[tuple[int, int, Spec]]  # each one's node, stored value and spec
    overwrites: Mapping[int, int]  # the outputs that take over an input's memory, and that input's position
    peak_bytes: int
    faults: Sequence[tuple[int, Exception]]  # for each flag, its node and what it means
    nodes: int  # how many the graph has. A value with a higher number is no one node's
    has_state: bool  # is it part of a decoder's step?


def rounding(precision: str, dtype: str, traits: Traits) -> str:
    """What a product's factors are rounded to on this processor."""
    if not traits.is_card or dtype != "float32":
        return "highest"
    return "tf32" if precision == "bfloat16" and not traits.has_bfloat16 else precision


def is_worth_packing(traits: Traits, dtype: str, weight_size: int, rows: int) -> bool:
    """Should a product's weight have a form in oneDNN's layout?"""
    has_few_rows = rows <= _PACKED_ROWS * traits.threads
    return traits.packs and dtype == "float32" and weight_size in _PACKED_SIZES and has_few_rows


def suits_onednn(traits: Traits, dtype: str, rows: int, depth: int, columns: int) -> bool:
    """For a matrix as it is stored. oneDNN takes an epilogue, and has twice MKL's speed on AMD's processors."""
    is_large = min(rows, columns) >= _LEAST_SIDE and depth in _DEPTHS and rows * depth * columns >= _LEAST_STEPS
    return traits.packs and dtype == "float32" and is_large


def bytes_of(dtype: str, shape: Sequence[int]) -> int:
    return prod(shape) * WIDTHS[dtype]


def whole(base: int, spec: Spec) -> Operand:
    return Operand(base, spec.dtype, View.of(spec.shape))
