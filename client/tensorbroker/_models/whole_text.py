"""Simplifies a decoder's trace, given that it reads one whole text: its mask is ones, and its positions count up.

Exports compute those in ways that read across tokens, which a step over a few new tokens could not follow.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tensorbroker._graph import ops
from tensorbroker._graph.nodes import Captured, Node, pending
from tensorbroker._models.shared.values import number_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import map_sizes
from tensorbroker_protocol.ops.rules import Target
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import LEAST, alike, terms_of

_HOLD_POSITIONS = ("int32", "int64", "float32", "float64")
# Of a value and a bound: the answer while the value is small, and by how much it must then stay below the bound.
_WHILE_BELOW = {"less": (True, 1), "less_equal": (True, 0), "greater": (False, 0), "greater_equal": (False, 1)}
_MIRRORED = {"less": "greater", "less_equal": "greater_equal", "greater": "less", "greater_equal": "less_equal"}


def may_be_mask(weight: Tensor) -> bool:
    """GPT-2 and its kin store a causal mask for their whole context, and cut each text's from its corner."""
    return weight.ndim == 4 and weight.shape[:3] == (1, 1, weight.shape[3])


def window_of(weight: Tensor) -> int | None:
    """How many keys a query sees, if this is such a mask. It reads the weight, so no trace may be open."""
    table = weight.numpy()[0, 0]
    size, window = len(table), int(np.count_nonzero(table[-1]))
    return (
        window if np.array_equal(table, np.tri(size, dtype=bool) & ~np.tri(size, k=-window, dtype=bool)) else None
    )


class WholeText:
    """`logits` are right for texts of up to `context` tokens. Equal nodes are made once, for all layers."""

    def __init__(self, ids: Node, logits: Node, windows: Mapping[int, int]) -> None:
        """`windows` has the stored masks, by their weights' ids."""
        self._ids, self._length, self._windows = ids, ids.spec.size, windows
        self._made: dict[Hashable, Node] = {}
        self._counts: dict[Node, int] = {}  # these hold positions, plus so much
        self._lasts: dict[Node, int] = {}  # and these the last position
        self.context: int | None = None
        self.vocabulary: int = logits.spec.shape[-1]
        self.convolves_tokens = False
        new: dict[Node, Node] = {}
        for node in pending([logits]):
            operands = [new.get(x, x) for x in node.operands]
            new[node] = self._simpler(node, operands) or self._apply(node.op, node.attrs, *operands)
        self.logits = new[logits]

    def limit(self, context: int | None) -> None:
        self.context = min(filter(None, (self.context, context)), default=None)

    def _simpler(self, node: Node, operands: list[Node]) -> Node | None:
        numbers = list(map(number_of, operands))
        match node.op:
            case "cast" if numbers[0] in (0, 1):
                return self._full(numbers[0], node.spec)
            case "gather" if numbers[0] == 1:
                return self._full(1, node.spec)
            case "gather" if self._are_in_order(operands[1]) and alike(operands[0].spec.shape, node.spec.shape):
                return operands[0]  # a table that was first cut to the text's length
            case "gather":
                return self._rows(node.attrs, *operands)
            case "scan" if numbers == [1] and node.attrs.kind == "sum":
                return self._running_count(node.spec, node.attrs.axis)
            case "view":
                return self._corner(node.attrs, operands[0])
            case "convolve":
                self.convolves_tokens |= type(node.spec.shape[-1]) is not int
            case op if op in _WHILE_BELOW or op == "maximum":
                return self._while_short(node, operands, numbers)
        return None

    def _rows(self, attrs: Any, table: Node, indices: Node) -> Node:
        if table.op == "cast":  # a rotary table of float16 would be widened whole, at every step
            return self._apply("cast", table.attrs, self._rows(attrs, table.operands[0], indices))
        if indices in self._counts and type(rows := table.spec.shape[-2]) is int:
            self.limit(rows - self._counts[indices])
        elif self._are_ids(indices):
            self.vocabulary = min(self.vocabulary, table.spec.shape[-2])
        return self._apply("gather", attrs, table, indices)

    def _are_in_order(self, node: Node) -> bool:
        """Are these all of the positions, from the first to the last?"""
        while self._counts.get(node) == 0 and node.op != "iota":
            if node.op == "view" and not (
                alike([node.spec.size], [self._length]) and node.attrs.covers(self._length)
            ):
                return False
            (node,) = [x for x in node.operands if x in self._counts]
        return self._counts.get(node) == 0

    def _are_ids(self, node: Node) -> bool:
        while node.op in ("cast", "view"):
            node = node.operands[0]
        return node is self._ids

    def _running_count(self, spec: Spec, axis: int) -> Node:
        counted = self._apply("iota", Spec(spec.dtype, (spec.shape[axis],)))
        view = View(spec.shape, tuple([int(n == axis) for n in range(len(spec.shape))]), 0)
        return self._apply("view", view, self._apply("add", (), counted, ops.scalar(1, spec.dtype)))

    def _corner(self, view: View, table: Node) -> Node | None:
        """Of a stored mask, as the comparison that it stands for."""
        stored = table
        while stored.op == "cast":
            stored = stored.operands[0]
        if type(stored.payload) is not Captured or (window := self._windows.get(id(stored.payload.tensor))) is None:
            return None
        length, size, outer = self._length, table.spec.shape[-1], list(zip(view.shape, view.strides))[:-2]
        is_corner = alike([*view.shape[-2:], *view.strides[-2:], view.offset], [length, length, size, 1, 0])
        if not is_corner or not all(alike([count], [1]) or alike([stride], [0]) for count, stride in outer):
            return None
        keys = self._apply("iota", Spec("int32", (length,)))
        behind = self._apply("subtract", (), self._apply("view", View.of((length, 1)), keys), keys)
        seen = self._apply("greater_equal", (), behind, ops.scalar(0, "int32"))
        if window < size:
            seen = self._apply(
                "bitwise_and", (), seen, self._apply("less", (), behind, ops.scalar(window, "int32"))
            )
        seen = seen if table.spec.dtype == "bool" else self._apply("cast", Target(table.spec.dtype), seen)
        return self._apply("view", View(view.shape, (*[0] * len(outer), length, 1), 0), seen)

    def _while_short(self, node: Node, operands: list[Node], numbers: list[float | None]) -> Node | None:
        """Some rotary positions change their frequencies past a length, which would outdate the cached keys."""
        op = node.op
        if numbers[0] is not None:
            op, operands, numbers = _MIRRORED.get(op, op), operands[::-1], numbers[::-1]
        if operands[0] not in self._lasts or (bound := numbers[1]) is None or not bound.is_integer():
            return None
        answer, margin = _WHILE_BELOW.get(op, (bound, 0))
        if (context := int(bound) - margin - self._lasts[operands[0]] + 1) < LEAST:
            return None
        self.limit(context)
        return self._full(answer, node.spec)

    def _full(self, number: Any, spec: Spec) -> Node:
        return self._apply("view", View(spec.shape, (0,) * len(spec.shape), 0), ops.scalar(number, spec.dtype))

    def _apply(self, op: str, attrs: Any, *operands: Node) -> Node:
        given = [(x.spec.dtype, x.payload) if type(x.payload) is bytes else x for x in operands]
        if (key := (op, map_sizes(op, attrs, terms_of), *given)) not in self._made:
            self._made[key] = ops.apply(op, attrs, *operands, owner=self._ids.owner)
            self._note_positions(self._made[key])
        return self._made[key]

    def _note_positions(self, node: Node) -> None:
        if node.spec.dtype not in _HOLD_POSITIONS:
            return
        if node.op == "iota" and alike([node.spec.size], [self._length]):
            self._counts[node] = 0
        elif node.op == "reduce" and node.attrs.kind == "max" and node.operands[0] in self._counts:
            self._lasts[node] = self._counts[node.operands[0]]
        for known in (self._counts, self._lasts):
            for place, operand in enumerate(node.operands):
                if operand in known and (added := _added(node, place)) is not None:
                    known[node] = known[operand] + added


def _added(node: Node, place: int) -> int | None:
    """The constant that an op adds to one of its operands, if it does no more than that."""
    if node.op in ("cast", "view"):
        return 0
    if node.op not in ("add", "subtract", "multiply"):
        return None
    if (other := number_of(node.operands[1 - place])) is None or not other.is_integer():
        return None
    if node.op == "multiply":
        return 0 if other == 1 else None
    return int(other) if node.op == "add" else None if place else -int(other)
