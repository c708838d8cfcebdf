"""Builds a padded graph: the nodes that tell real elements from padding, and that move them between layouts.

A Size in a shape stands for its value at the bucket. Its value for the caller is read from the graph's last input.
"""

from collections.abc import Iterable
from functools import reduce
from math import prod
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import Shape, Spec
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.rules import Target, infer
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import exact_quotient, present, terms_of
from tensorbroker_worker.compiler import layouts
from tensorbroker_worker.compiler.layouts import Factors, Layout, is_one, varies

INDEX = "int32"
_ROOM = 2**30  # for true sizes, until their count is known


class Padded(NamedTuple):
    node: int
    layout: Layout


class Builder:
    def __init__(self, leaves: Iterable[Node]) -> None:
        """The program's own inputs and scalars come first, so that they keep their numbers."""
        self.nodes = list(leaves)
        self.true_sizes: list[Any] = []  # what each caller brings
        self.numbers: list[tuple[str, Any]] = []  # the scalars after the program's own
        self._sizes = self.add("input", Spec(INDEX, (_ROOM,)))
        self._made: dict[Any, int] = {}
        self._permuted: dict[int, tuple[View, Padded]] = {}  # the views that show each element of a base once

    def finish(self) -> list[Node]:
        spec = Spec(INDEX, (len(self.true_sizes),))
        self.nodes[self._sizes] = Node("input", spec, (), spec)
        return self.nodes

    def add(self, op: str, attrs: Any, *operands: int) -> int:
        self.nodes.append(Node(op, attrs, operands, infer(op, attrs, *map(self.spec, operands))))
        return len(self.nodes) - 1

    def apply(self, op: str, *operands: int) -> int:
        return self.add(op, (), *operands)

    def once(self, op: str, *operands: int) -> int:
        """For what each of a model's layers would make again."""
        if (key := (op, *operands)) not in self._made:
            self._made[key] = self.apply(op, *operands)
        return self._made[key]

    def spec(self, node: int) -> Spec:
        return self.nodes[node].spec

    def cast(self, node: int, dtype: str) -> int:
        return node if self.spec(node).dtype == dtype else self.add("cast", Target(dtype), node)

    def reshaped(self, node: int, shape: Shape) -> int:
        return self.add("view", View.of(shape), node)

    def number(self, value: Any, dtype: str = INDEX) -> int:
        """A constant, or a size at the bucket."""
        if (key := (dtype, value.terms if varies(value) else value)) not in self._made:
            self.numbers.append((dtype, value))
            self._made[key] = self.add("scalar", Target(dtype))
        return self._made[key]

    def true(self, size: Any, dtype: str = INDEX) -> int:
        """A size as the caller has it."""
        if not varies(size):
            return self.number(size, dtype)
        if (key := ("true", size.terms)) not in self._made:
            self._made[key] = self.add("view", View((), (), len(self.true_sizes)), self._sizes)
            self.true_sizes.append(size)
        return self.cast(self._made[key], dtype)

    def count(self, size: Any) -> int:
        return self.add("iota", Spec(INDEX, (size,)))

    def valid(self, layout: Layout, axes: Iterable[int] | None = None) -> int | None:
        """Is an element real along these axes? It broadcasts to the tensor. None if they have no padding."""
        chosen = range(len(layout)) if axes is None else [axis % len(layout) for axis in axes]
        layout = tuple(
            [own if axis in chosen and any(map(varies, own)) else (1,) for axis, own in enumerate(layout)]
        )
        factors = [factor for own in layout for factor in own]
        if not any(map(varies, factors)):
            return None
        if (key := ("valid", *(tuple(map(terms_of, own)) for own in layout))) not in self._made:
            tests = [
                self._along(self._is_real(factor), digit, len(factors))
                for digit, factor in enumerate(factors)
                if varies(factor)
            ]
            whole = reduce(lambda a, b: self.apply("bitwise_and", a, b), tests)
            self._made[key] = self._joined(whole, layout)
        return self._made[key]

    def masked(self, x: Padded, fill: Any, axes: Iterable[int] | None = None) -> int:
        """A selection, since a product with zero would keep a NaN."""
        if (mask := self.valid(x.layout, axes)) is None:
            return x.node
        return self.apply("where", mask, x.node, self.number(fill, self.spec(x.node).dtype))

    def zeroed(self, x: Padded, axes: Iterable[int] | None) -> int:
        """A product's operand with zeros for padding. Before a transpose, the mask fuses with what makes it."""
        if x.node not in self._permuted:
            return self.masked(x, 0, axes)
        view, base = self._permuted[x.node]
        return self.add("view", view, self.zeroed(base, None))

    def viewed(self, x: Padded, view: View) -> Padded:
        if (layout := layouts.aligned(view, x.layout)) is None:
            return self.picked(x, view, layouts.plain(view.shape))
        node, size = self.add("view", view, x.node), self.spec(x.node).size
        order = sorted(range(len(view.shape)), key=lambda axis: -present(view.strides[axis]))
        if terms_of(view.size) == terms_of(size) and view.permuted(order).covers(size):
            self._permuted[node] = (view, x)
        return Padded(node, layout)

    def conformed(self, x: Padded, layout: Layout) -> Padded:
        spec = self.spec(x.node)
        if all(map(layouts.same, x.layout, layout)) or not spec.size:
            return Padded(x.node, layout)
        return self.picked(x, View.of(spec.shape), layout)

    def picked(self, x: Padded, view: View, layout: Layout) -> Padded:
        """Any view, in any layout, as a gather."""
        places, width = self.places(view, layout, x.layout)
        rows = exact_quotient(self.spec(x.node).size, width)
        gathered = self.apply("gather", self.reshaped(x.node, (rows, width)), self.clipped(places, rows))
        return Padded(self.reshaped(gathered, view.shape), layout)

    def places(self, view: View, layout: Layout, base: Layout) -> tuple[int, int]:
        """Where the view's rows are among the base's, and the width of a row. Those of padding are arbitrary."""
        *outer, inner = layouts.flattened(base)
        rank, width = len(view.shape), 1
        while rank and not varies(size := view.shape[rank - 1]):
            stride = view.strides[rank - 1]
            if size != 1 and (varies(stride) or stride != width):
                break
            rank, width = rank - 1, width * size
        strides = [0 if is_one(size) else stride for size, stride in zip(view.shape, view.strides)]
        if any(exact_quotient(number, width) is None for number in (inner, view.offset, *strides[:rank])):
            rank, width = len(view.shape), 1
        inner, offset, *strides = (exact_quotient(n, width) for n in (inner, view.offset, *strides[:rank]))
        index = self.position(View(view.shape[:rank], tuple(strides), offset), layout[:rank])
        flat = self.reshaped(index, (prod(view.shape[:rank]),))
        return self.to_padded(flat, (*outer, inner)), width

    def position(self, view: View, layout: Layout) -> int:
        """Each element's index in the view's base, as if there were no padding."""
        total, rank = self.true(view.offset), sum(map(len, layout))
        digit = 0
        for factors, stride in zip(layout, view.strides):
            for factor, unit in zip(factors, View.of(factors).strides):
                if not is_one(factor) and terms_of(stride):
                    step = self.apply("multiply", self.count(factor), self.true(unit * stride))
                    total = self.apply("add", total, self._along(step, digit, rank))
                digit += 1
        return self._joined(total, layout)

    def to_padded(self, index: int, factors: Factors) -> int:
        return self._rebased(index, factors, self.true, self.number)

    def to_true(self, index: int, factors: Factors) -> int:
        return self._rebased(index, factors, self.number, self.true)

    def clipped(self, index: int, size: Any) -> int:
        return self.apply("minimum", self.apply("maximum", index, self.number(0)), self.number(size - 1))

    def _rebased(self, index: int, factors: Factors, old: Any, new: Any) -> int:
        """The index that has the same digits under the factors' other values."""
        if len(factors) == 1:
            return index
        *outer, inner = factors
        dtype = self.spec(index).dtype
        high = self._rebased(self.apply("floor_divide", index, old(inner, dtype)), tuple(outer), old, new)
        low = self.apply("remainder", index, old(inner, dtype))
        return self.apply("add", self.apply("multiply", high, new(inner, dtype)), low)

    def _is_real(self, factor: Any) -> int:
        if (key := ("real", factor.terms)) not in self._made:
            self._made[key] = self.apply("less", self.count(factor), self.true(factor))
        return self._made[key]

    def _along(self, vector: int, axis: int, rank: int) -> int:
        return self.reshaped(vector, (*self.spec(vector).shape, *(1,) * (rank - 1 - axis)))

    def _joined(self, node: int, layout: Layout) -> int:
        """From a tensor that broadcasts to an axis for each factor, one with the layout's own axes."""
        spread = View.of(self.spec(node).shape).broadcast(tuple([factor for own in layout for factor in own]))
        return self.reshaped(self.add("view", spread, node), tuple(map(prod, layout)))
