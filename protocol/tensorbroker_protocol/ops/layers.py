"""Layers of neural networks as single ops, so that an engine can use a kernel of its own for one.

`expansions.py` says what each means. A layer has no empty operand, and no attribute that is a symbol.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import BOOL, NUMBERS, REALS, Shape, Spec, check_precision
from tensorbroker_protocol.ops.views import View, broadcast_shapes

_PRECISE = frozenset({"float32", "float64"})
_LONGEST = 2**31


class Convolution(NamedTuple):
    steps: tuple[int, ...]
    gaps: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    groups: int
    precision: str = "highest"


class Pool(NamedTuple):
    steps: tuple[int, ...]
    gaps: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    kernel: tuple[int, ...]
    kind: str


class Attention(NamedTuple):
    scale: float
    causal: bool
    precision: str = "highest"


class Norm(NamedTuple):
    axes: tuple[int, ...]
    centred: bool
    epsilon: float


class Softmax(NamedTuple):
    axes: tuple[int, ...]
    log: bool


class Gelu(NamedTuple):
    tanh: bool


def spans(kernel: Sequence[int], gaps: Sequence[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps)]


def padded_sizes(attrs: Convolution | Pool, shape: Shape) -> Shape:
    return tuple([sum(parts) for parts in zip(attrs.before, shape[-len(attrs.steps) :], attrs.after)])


def positions(attrs: Convolution | Pool, shape: Shape, kernel: Shape) -> Shape:
    """How many windows lie along each of the last axes."""
    rank = len(attrs.steps)
    if not 0 < rank <= len(shape) or any(len(numbers) != rank for numbers in (*attrs[:4], kernel)):
        raise ValueError(f"windows over shape {shape} need as many steps, gaps and paddings as their axes")
    if not all(least <= n < _LONGEST for numbers, least in zip(attrs[:4], (1, 1, 0, 0)) for n in numbers):
        raise ValueError("steps and gaps must be at least 1, paddings at least 0, and all under 2**31")
    sizes, span = padded_sizes(attrs, shape), spans(kernel, attrs.gaps)
    counts = tuple([(size - wide) // step + 1 for size, wide, step in zip(sizes, span, attrs.steps)])
    if any(size < 1 for size in (*counts, *kernel)):
        raise ValueError(f"a window of {tuple(span)} does not fit in {sizes}, padding included")
    return counts


def windows_of(attrs: Convolution | Pool, shape: Shape, kernel: Shape) -> View:
    """A tensor of this shape, once it has its padding, as (..., *positions, *kernel)."""
    counts, rank = positions(attrs, shape, kernel), len(kernel)
    units = View.of((*shape[:-rank], *padded_sizes(attrs, shape))).strides
    strides = [unit * n for numbers in (attrs.steps, attrs.gaps) for unit, n in zip(units[-rank:], numbers)]
    return View((*shape[:-rank], *counts, *kernel), (*units[:-rank], *strides), 0)


def _convolve(attrs: Convolution, x: Spec, w: Spec) -> Shape:
    check_precision(attrs.precision)
    rank, groups = len(attrs.steps), attrs.groups
    if len(x.shape) <= rank or len(w.shape) < rank + 2:
        raise ValueError(f"cannot convolve {rank} axes of shape {x.shape} with shape {w.shape}")
    outputs, depth, *kernel = w.shape[-rank - 2 :]
    if groups < 1 or outputs % groups or x.shape[-rank - 1] != depth * groups:
        raise ValueError(f"weights of shape {w.shape} in {groups} group(s) do not fit shape {x.shape}")
    batch = broadcast_shapes(x.shape[: -rank - 1], w.shape[: -rank - 2])
    return (*batch, outputs, *positions(attrs, x.shape, tuple(kernel)))


def _pool(attrs: Pool, x: Spec) -> Shape:
    if attrs.kind not in ("max", "sum"):
        raise TypeError(f"there is no pool of the kind {attrs.kind:.40}")
    return (*x.shape[: -len(attrs.steps)], *positions(attrs, x.shape, attrs.kernel))


def _attention(attrs: Attention, query: Spec, key: Spec, value: Spec, mask: Spec | None = None) -> Shape:
    check_precision(attrs.precision)
    shapes = [x.shape for x in (query, key, value, mask) if x is not None]
    if min(map(len, shapes)) < 2 or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(f"attention is not defined for shapes {', '.join(map(str, shapes))}")
    scores = (query.shape[-2], key.shape[-2])
    if mask is not None and broadcast_shapes(mask.shape[-2:], scores) != scores:
        raise ValueError(f"a mask of shape {mask.shape} does not fit {scores[0]} queries and {scores[1]} keys")
    return (*broadcast_shapes(*(shape[:-2] for shape in shapes)), query.shape[-2], value.shape[-1])


def _over_axes(attrs: Norm | Softmax, x: Spec) -> Shape:
    if list(attrs.axes) != sorted(set(attrs.axes) & set(range(len(x.shape)))):
        raise ValueError(f"shape {x.shape} has no axes {attrs.axes[: len(x.shape) + 1]}")
    return x.shape


class Layer(NamedTuple):
    name: str
    attrs: type
    accepts: frozenset[str]
    shape: Callable[..., Shape]

    def takes(self, operands: Sequence[Spec]) -> bool:
        """All have one dtype, but for attention's mask, which may be bool."""
        dtypes = [x.dtype for position, x in enumerate(operands) if position < 3 or x.dtype != "bool"]
        return len(set(dtypes)) == 1 and dtypes[0] in self.accepts and all(x.size for x in operands)

    def infer(self, attrs: Any, *operands: Spec) -> Spec:
        if not self.takes(operands):
            raise TypeError(f"{self.name} is not defined for {' and '.join(map(str, operands[:5]))}")
        return Spec(operands[0].dtype, self.shape(attrs, *operands))


_ROWS = (
    Layer("attention", Attention, _PRECISE, _attention),
    Layer("convolve", Convolution, NUMBERS, _convolve),
    Layer("gelu", Gelu, _PRECISE, lambda attrs, x: x.shape),
    Layer("normalise", Norm, _PRECISE, _over_axes),
    Layer("pool", Pool, REALS | BOOL, _pool),
    Layer("softmax", Softmax, _PRECISE, _over_axes),
)
LAYERS = {row.name: row for row in _ROWS}
