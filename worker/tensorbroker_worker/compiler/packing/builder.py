"""Builds a packed graph, in which a value has a row for each token, for each text or for each call.

The graph's sizes are two symbols: its capacity in tokens, and in texts. It has as many rows for calls as for texts.
Its last input has the boundaries of the texts among the tokens, and then those of the calls among the texts.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array, Shape, Spec, scalar_bytes
from tensorbroker_protocol.ops.graph import Graph, Node, map_sizes
from tensorbroker_protocol.ops.rules import Scan, Side, Target, infer
from tensorbroker_protocol.ops.segments import SegmentReduction
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import Size, Symbols, terms_of

INDEX = "int32"


class Unpackable(Exception):
    """An op mixes tokens or texts in a way that has no rule."""


class Level(IntEnum):
    """What a value has a row for. A shared one, such as a weight, has no axis of rows."""

    SHARED = 0
    CALL = 1
    TEXT = 2
    TOKEN = 3


def _operator(op: str) -> Callable[["Ref", Any], "Ref"]:
    return lambda self, other: self.builder.apply(op, self, other)


class Ref:
    """A node of the packed graph."""

    def __init__(self, builder: "Builder", op: str, attrs: Any, operands: tuple["Ref", ...], level: Level) -> None:
        self.builder, self.op, self.attrs, self.operands, self.level = builder, op, attrs, operands, level
        self.spec: Spec = infer(op, attrs, *[x.spec for x in operands])
        self.row_view: View | None = None  # for a view, how each of its rows shows a row of its base

    @property
    def row_shape(self) -> Shape:
        return self.spec.shape[self.level != Level.SHARED :]

    __add__, __sub__, __mul__ = _operator("add"), _operator("subtract"), _operator("multiply")
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __lt__, __ge__, __and__ = _operator("less"), _operator("greater_equal"), _operator("bitwise_and")


class Builder:
    """Its vectors of indices have rows of one element. In rows of padding they may hold anything."""

    # A decoder's step cannot run again unpacked. So its attention is what the program means, with no checks on
    # the device, and need not treat overflow and NaN as the program's own ops would.
    decodes = False

    def __init__(self, scalars: bytes, has_texts: bool) -> None:
        """Unless the program `has_texts` as an axis whose size varies, each call is one text."""
        self.scope = Symbols((2**8, 2**7))  # no rule looks at their values, but a head's state must hold them
        self.call = Level.CALL if has_texts else Level.TEXT
        self.numbers: list[tuple[str, Any]] = []  # the scalars after the program's own
        self.consulted: dict[int, bytes] = {}  # by offset, the program's scalars whose values the graph relies on
        self.masks: dict[Any, Any] = {}  # those that have been examined, since layers share them
        self._scalars = scalars
        self._values: dict[Ref, Array] = {}
        self._offsets: dict[Ref, int] = {}
        self._leaves: list[Ref] = []
        self._made: dict[Any, Ref] = {}
        self._boundaries = self.extra(Spec(INDEX, ((self.rows(Level.TEXT) + 1) * (1 + has_texts),)))

    def finish(self, outputs: Sequence[Ref]) -> Graph:
        return self.graph([self._boundaries], outputs)

    def ancestors(self, outputs: Sequence[Ref]) -> set[Ref]:
        """With the outputs themselves."""
        live = set(outputs)
        for ref in reversed(self._made.values()):
            if ref in live:
                live.update(ref.operands)
        return live

    def graph(self, inputs: Sequence[Ref], outputs: Sequence[Ref]) -> Graph:
        """It has all of the program's inputs, and then these."""
        live = self.ancestors(outputs)
        kept = [*self._leaves, *inputs, *(ref for ref in self._made.values() if ref in live or ref.op == "scalar")]
        places = {ref: place for place, ref in enumerate(kept)}
        nodes = [Node(x.op, x.attrs, tuple([places[operand] for operand in x.operands]), x.spec) for x in kept]
        # An output must be a node of its own, and two of the program's may have become one.
        for ref in outputs:
            nodes.append(Node("view", View.of(ref.spec.shape), (places[ref],), ref.spec))
        is_own = [outputs.count(ref) == 1 and ref.op not in ("input", "scalar") for ref in outputs]
        return Graph(nodes, [places[x] if is_own[n] else len(kept) + n for n, x in enumerate(outputs)])

    def rows(self, level: Level) -> Any:
        return self.scope.given[level != Level.TOKEN]

    def input(self, dtype: str, row_shape: Shape, level: Level) -> Ref:
        shape = (self.rows(level), *row_shape) if level else row_shape
        self._leaves.append(Ref(self, "input", Spec(dtype, shape), (), level))
        return self._leaves[-1]

    def extra(self, spec: Spec, level: Level = Level.SHARED) -> Ref:
        """An input that is none of the program's."""
        return Ref(self, "input", spec, (), level)

    def scalar(self, dtype: str, offset: int) -> Ref:
        self._leaves.append(ref := Ref(self, "scalar", Target(dtype), (), Level.SHARED))
        self._offsets[ref] = offset
        return ref

    def number(self, value: Any, dtype: str = INDEX) -> Ref:
        is_size = type(value) is Size
        if (key := (dtype, value.terms if is_size else scalar_bytes(value, dtype))) not in self._made:
            self.numbers.append((dtype, value))
            self._made[key] = Ref(self, "scalar", Target(dtype), (), Level.SHARED)
            if not is_size:
                self._values[self._made[key]] = np.array(value, dtype)
        return self._made[key]

    def value_of(self, scalar: Ref) -> Array | None:
        """From now on, the graph is right only for scalars that have this value there."""
        if (offset := self._offsets.get(scalar)) is None:
            return self._values.get(scalar)
        value: Array = np.ndarray((), scalar.spec.dtype, self._scalars, offset)
        self.consulted[offset] = value.tobytes()
        return value

    def add(self, op: str, attrs: Any, *operands: Ref, level: Level | None = None) -> Ref:
        """What each of a model's layers would make again is made once."""
        level = max([x.level for x in operands], default=Level.SHARED) if level is None else level
        if (key := (op, map_sizes(op, attrs, terms_of), operands, level)) not in self._made:
            self._made[key] = Ref(self, op, attrs, operands, level)
        return self._made[key]

    def apply(self, op: str, *operands: Any, attrs: Any = ()) -> Ref:
        """An elementwise op. An operand may be a number, or have fewer rows than another."""
        refs = [x for x in operands if type(x) is Ref]
        level, typed = max(x.level for x in refs), [x for x in operands[op == "where" :] if type(x) is Ref]
        dtype = typed[0].spec.dtype if typed else INDEX
        given = [x if type(x) is Ref else self.number(x, dtype) for x in operands]
        return self.add(op, attrs, *[self.lifted(x, level) if x.level else x for x in given])

    def cast(self, x: Ref, dtype: str) -> Ref:
        return x if x.spec.dtype == dtype else self.add("cast", Target(dtype), x)

    def viewed(self, x: Ref, view: View) -> Ref:
        """The same view of each row."""
        if x.row_view is not None and (composed := view.through(x.row_view)) is not None:
            x, view = x.operands[0], composed
        if view.shape == x.row_shape and view.covers(view.size):
            return x
        ref = self.add("view", self.of_each_row(x, view), x)
        ref.row_view = view
        return ref

    def of_each_row(self, x: Ref, view: View) -> View:
        if x.level == Level.SHARED:
            return view
        return View((self.rows(x.level), *view.shape), (prod(x.row_shape), *view.strides), view.offset)

    def reshaped(self, x: Ref, row_shape: Shape) -> Ref:
        return self.viewed(x, View.of(row_shape))

    def flat(self, x: Ref) -> Ref:
        return self.reshaped(x, (prod(x.row_shape),))

    def lifted(self, x: Ref, level: Level) -> Ref:
        """With a row for each token of its text, say."""
        if x.level >= level:
            return x
        if x.level == Level.SHARED:
            return self.add(
                "view", View.of(x.spec.shape).broadcast((self.rows(level), *x.row_shape)), x, level=level
            )
        return self.reshaped(self.gathered(self.flat(x), self.owner(level, x.level)), x.row_shape)

    def gathered(self, table: Ref, indices: Ref) -> Ref:
        """Rows of a matrix, side by side for each row of the indices."""
        level, count, width = indices.level, prod(indices.row_shape), table.spec.shape[1]
        vector = self.add("view", View.of((indices.spec.size,)), self.flat(indices))
        rows = self.add("gather", (), table, vector, level=level)
        if level and count == 1:
            return rows
        return self.add("view", View.of((*indices.spec.shape[: bool(level)], count * width)), rows)

    def reduced(self, kind: str, x: Ref) -> Ref:
        """Over each text's tokens, or each call's texts."""
        level = Level(x.level - 1)
        rows = self.add(
            "reduce_segments", SegmentReduction(kind), self.flat(x), self.boundaries(level), level=level
        )
        return self.reshaped(rows, x.row_shape)

    def sums_before(self, x: Ref) -> Ref:
        """The sum of all earlier rows, whichever text they are in. Differences of these are exact for integers."""
        return self.add("scan", Scan("sum", 0), x) - x

    def boundaries(self, level: Level) -> Ref:
        """Of the texts among the tokens, or of the calls among the texts."""
        count = self.rows(level) + 1
        return self.add("view", View((count,), (1,), count if level == Level.CALL else 0), self._boundaries)

    def start(self, level: Level, offset: int = 0) -> Ref:
        """The first token of each text, or the first text of each call."""
        rows = self.rows(level)
        view = View((rows, 1), (1, 1), offset + (rows + 1 if level == Level.CALL else 0))
        return self.add("view", view, self._boundaries, level=level)

    def stop(self, level: Level) -> Ref:
        return self.start(level, 1)

    def size(self, level: Level) -> Ref:
        """How many tokens each text has, or texts each call. It is a divisor, so it is 1 in the padding."""
        return self.apply("maximum", self.stop(level) - self.start(level), 1)

    def counted(self, level: Level) -> Ref:
        return self.add("iota", Spec(INDEX, (self.rows(level), 1)), level=level)

    def owner(self, level: Level, of: Level) -> Ref:
        """For each row, the number of the text or the call that it is in. It is in range in the padding too."""
        if level == of:
            return self.counted(level)
        if level - of > 1:
            return self.lifted(self.owner(Level.TEXT, of), level)
        # Without the last boundary, the padding counts as part of the last row.
        rows, inner = self.rows(of), self.rows(level)
        stops = self.add("view", View((rows - 1,), (1,), 1), self.boundaries(of))
        found = self.add("searchsorted", Side(True), stops, self.add("iota", Spec(INDEX, (inner,))), level=level)
        return self.add("view", View.of((inner, 1)), self.cast(found, INDEX))

    def is_real(self, level: Level) -> Ref:
        if level == Level.TOKEN:
            return self.counted(level) < self.add("view", View((), (), self.rows(Level.TEXT)), self._boundaries)
        return self.start(level) < self.stop(level)

    def clipped(self, index: Ref, size: Any) -> Ref:
        return self.apply("minimum", self.apply("maximum", index, 0), size - 1)

    @cached_property
    def positions(self) -> Ref:
        """Of each token in its text."""
        return self.counted(Level.TOKEN) - self.start(Level.TEXT)

    @cached_property
    def text_numbers(self) -> Ref:
        """Of each text in its call."""
        return self.counted(Level.TEXT) - self.start(Level.CALL)

    def failing_where(self, condition: Ref) -> Ref:
        """Zeros. If the condition holds in a real row, the batch fails, and its calls run again, each unpacked."""
        table = self.add("iota", Spec(INDEX, (1, 1)))
        return self.gathered(table, self.cast(condition & self.is_real(condition.level), INDEX))
