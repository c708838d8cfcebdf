"""Each layer as plain ops. This defines it, and serves wherever it has no kernel or no rule of its own."""

import math
from collections.abc import Callable
from math import prod
from typing import Any, Generic, Protocol, TypeVar

from tensorbroker_protocol.ops.dtypes import Shape, Spec, identity
from tensorbroker_protocol.ops.layers import (
    Attention,
    Convolution,
    Gelu,
    Norm,
    Pool,
    Softmax,
    padded_sizes,
    windows_of,
)
from tensorbroker_protocol.ops.rules import Product, Reduction
from tensorbroker_protocol.ops.views import View

N = TypeVar("N")
GELU_CUBIC = 0.044715


class Builder(Protocol[N]):
    """Adds to a graph, whatever stands for a node there."""

    def add(self, op: str, attrs: Any, *operands: N) -> N: ...

    def number(self, value: Any, dtype: str) -> N: ...

    def spec(self, node: N) -> Spec: ...


def expand(builder: Builder[N], op: str, attrs: Any, *operands: N) -> N:
    """`op` is a layer, or "scores" for the first half of attention."""
    function: Callable[..., N] = getattr(_Expansions(builder, builder.spec(operands[0]).dtype), op)
    return function(attrs, *operands)


class _Expansions(Generic[N]):
    def __init__(self, builder: Builder[N], dtype: str) -> None:
        self._builder, self._add, self._dtype = builder, builder.add, dtype

    def scores(self, attrs: Attention, query: N, key: N, mask: N | None = None) -> N:
        apply, hidden, rank = self._apply, self._number(-math.inf), len(self._shape(key))
        turned = self._add("view", View.of(self._shape(key)).permuted((*range(rank - 2), -1, -2)), key)
        scores = self._add("matmul", Product(attrs.precision), query, turned)
        scores = scores if attrs.scale == 1 else apply("multiply", scores, self._number(attrs.scale))
        if mask is not None:
            is_bool = self._builder.spec(mask).dtype == "bool"
            scores = apply("where", mask, scores, hidden) if is_bool else apply("add", scores, mask)
        *_, queries, keys = self._shape(scores)
        if attrs.causal and keys:
            rows, columns = (self._add("iota", Spec("int32", shape)) for shape in ((queries, 1), (keys,)))
            scores = apply("where", apply("less_equal", columns, rows), scores, hidden)
        return scores

    def attention(self, attrs: Attention, query: N, key: N, value: N, mask: N | None = None) -> N:
        apply, hidden, scores = self._apply, self._number(-math.inf), self.scores(attrs, query, key, mask)
        *outer, _, keys = self._shape(scores)
        if not keys:
            return self._add("matmul", Product(attrs.precision), scores, value)
        top = self._folded("max", scores, last := (len(outer) + 1,))
        powers = apply(
            "exp", apply("subtract", scores, apply("where", apply("equal", top, hidden), self._number(0), top))
        )
        # The total is at least 1, unless every key is hidden.
        total = apply("maximum", self._folded("sum", powers, last), self._number(0.5))
        return self._add("matmul", Product(attrs.precision), self._divided(powers, total), value)

    def convolve(self, attrs: Convolution, x: N, w: N) -> N:
        rank, groups = len(attrs.steps), attrs.groups
        own, (outputs, depth, *kernel) = self._shape(w)[: -rank - 2], self._shape(w)[-rank - 2 :]
        padded, windows = self._windows(attrs, x, tuple(kernel), 0)
        channels = len(windows.shape) - 2 * rank - 1
        batch, counts, each = windows.shape[:channels], windows.shape[-2 * rank : -rank], outputs // groups
        if depth == 1 and (groups > 1 or outputs == 1):
            # Each output reads one channel, and a matrix product would have one row.
            shape, strides = ((*part[: channels + 1], 1, *part[channels + 1 :]) for part in windows[:2])
            filters = self._reshaped(w, (*own, groups, each, *(1,) * rank, *kernel))
            terms = self._apply("multiply", self._add("view", View(shape, strides, 0), padded), filters)
            result, inner = self._over_last("sum", terms, rank), 2 + rank
        else:
            order, length = (*range(channels + 1), *range(-rank, 0), *range(-2 * rank, -rank)), depth * prod(kernel)
            columns = self._add("view", windows.permuted(order), padded)
            factors = (
                self._reshaped(w, (*own, groups, each, length)),
                self._reshaped(columns, (*batch, groups, length, prod(counts))),
            )
            result, inner = self._add("matmul", Product(attrs.precision), *factors), 3
        return self._reshaped(result, (*self._shape(result)[:-inner], outputs, *counts))

    def gelu(self, attrs: Gelu, x: N) -> N:
        apply, number = self._apply, self._number
        if attrs.tanh:
            cubic = apply("multiply", apply("multiply", apply("square", x), x), number(GELU_CUBIC))
            step = apply("tanh", apply("multiply", apply("add", x, cubic), number(math.sqrt(2 / math.pi))))
        else:
            step = apply("erf", apply("multiply", x, number(math.sqrt(0.5))))
        return apply("multiply", apply("multiply", x, number(0.5)), apply("add", step, number(1)))

    def normalise(self, attrs: Norm, x: N) -> N:
        def mean(values: N) -> N:
            return apply("divide", self._folded("sum", values, attrs.axes), count)

        apply, count = self._apply, self._number(prod(self._shape(x)[axis] for axis in attrs.axes))
        x = apply("subtract", x, mean(x)) if attrs.centred else x
        return self._divided(x, apply("sqrt", apply("add", mean(apply("square", x)), self._number(attrs.epsilon))))

    def pool(self, attrs: Pool, x: N) -> N:
        padded, windows = self._windows(attrs, x, attrs.kernel, identity(attrs.kind, self._dtype))
        return self._over_last(attrs.kind, self._add("view", windows, padded), len(attrs.kernel))

    def softmax(self, attrs: Softmax, x: N) -> N:
        shifted = self._apply("subtract", x, self._folded("max", x, attrs.axes)) if prod(self._shape(x)) else x
        total = self._folded("sum", powers := self._apply("exp", shifted), attrs.axes)
        if attrs.log:
            return self._apply("subtract", shifted, self._apply("log", total))
        return self._divided(powers, total)

    def _apply(self, op: str, *operands: N) -> N:
        return self._add(op, (), *operands)

    def _number(self, value: Any) -> N:
        return self._builder.number(value, self._dtype)

    def _shape(self, x: N) -> Shape:
        return self._builder.spec(x).shape

    def _reshaped(self, x: N, shape: Shape) -> N:
        return self._add("view", View.of(shape), x)

    def _divided(self, x: N, by_row: N) -> N:
        return self._apply("multiply", x, self._apply("reciprocal", by_row))

    def _folded(self, kind: str, x: N, axes: tuple[int, ...]) -> N:
        """A reduction that keeps its axes."""
        shape = tuple([1 if axis in axes else size for axis, size in enumerate(self._shape(x))])
        return self._reshaped(self._add("reduce", Reduction(kind, axes), x), shape)

    def _over_last(self, kind: str, x: N, count: int) -> N:
        return self._add("reduce", Reduction(kind, tuple(range(len(self._shape(x)))[-count:])), x)

    def _windows(self, attrs: Convolution | Pool, x: N, kernel: Shape, fill: Any) -> tuple[N, View]:
        """x with its padding, and the view of that as (..., *positions, *kernel)."""
        shape, rank = self._shape(x), len(kernel)
        windows, whole = windows_of(attrs, shape, kernel), View.of((*shape[:-rank], *padded_sizes(attrs, shape)))
        if any((*attrs.before, *attrs.after)):
            blank = self._add("view", View.of(()).broadcast(whole.shape), self._number(fill))
            corner = sum(unit * before for unit, before in zip(whole.strides[-rank:], attrs.before))
            x = self._add("assign", View(shape, whole.strides, corner), blank, x)
        return x, windows
