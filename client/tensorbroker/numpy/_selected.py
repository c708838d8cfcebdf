"""What a mask picks, until someone asks how many elements that is.

The count costs a round trip, and each new count a plan. `x[mask] = f(y[mask])` and `y[mask].sum()` need none: they
work on all elements, and apply the mask at the end.
"""

from threading import get_ident
from typing import Any
from weakref import WeakSet

from tensorbroker._graph import tracing
from tensorbroker._graph.nodes import Node
from tensorbroker.array_api import _advanced_indexing
from tensorbroker.numpy._cell import Cell
from tensorbroker_protocol.ops.views import View

# Each keeps a whole array alive, so a program that collects what it picks must not make many.
_MOST_UNCOUNTED = 4
_COMPARED_DEPTH = 3
_uncounted: WeakSet["Selected"] = WeakSet()


def _after_counting(name: str) -> Any:
    return property(lambda cell: getattr(cell.count(), name))


class Selected(Cell):
    """`parts` are all the elements and the mask, as arrays of its own. Once counted, it is a plain cell."""

    spec, held, whole = map(_after_counting, ("spec", "held", "whole"))

    def __init__(self, elements: Any, mask: Any) -> None:
        self.owner, self.parts = elements._owner, (elements, mask)
        _uncounted.add(self)

    def __del__(self) -> None:
        """It holds no node before it is counted."""

    def count(self) -> Cell:
        elements, mask = self.parts
        trips = self.owner.reader.round_trips
        trace = tracing.active.pop(get_ident(), None)  # it was picked outside any trace that now reads it
        try:
            node = _advanced_indexing.picked(elements._value(), mask._value())
        finally:
            if trace is not None:
                tracing.active[get_ident()] = trace
        self.owner.local.spend(node.spec.size)
        if self.owner.reader.round_trips > trips:  # a mask that serves again is not counted again
            self.owner.local.earn()
        _uncounted.discard(self)
        # Arrays already refer to this object, so it becomes the plain cell itself.
        self.__class__ = Cell  # type: ignore[assignment]
        self.spec, self.whole = node.spec, View.of(node.spec.shape)
        self.hold(node)
        del self.parts
        return self


def has_room() -> bool:
    return len(_uncounted) < _MOST_UNCOUNTED


def parts_of(value: Any) -> tuple[Any, Any] | None:
    return cell.parts if type(cell := getattr(value, "_cell", None)) is Selected else None


def alike(a: Node, b: Node, depth: int = _COMPARED_DEPTH) -> bool:
    """Are they known to be equal, as the two masks of `x[x > 0] = f(x[x > 0])` are?"""
    if a is b or a.op == "scalar":
        return (a.spec, a.payload) == (b.spec, b.payload)
    if not (depth and a.serial) or (a.op, a.attrs, len(a.operands)) != (b.op, b.attrs, len(b.operands)):
        return False
    return all(alike(x, y, depth - 1) for x, y in zip(a.operands, b.operands))
