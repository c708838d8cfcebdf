"""Steps in the making, and the ways to have a value in the order, dtype or shape that a step needs."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from tensorbroker_protocol.ops.dtypes import Shape, Spec
from tensorbroker_protocol.ops.rules import Target
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.backends.torch.compiler.steps import Operand, Step, whole

Order = Sequence[int]  # a value's axes as they are stored, the outermost first


def order_of(view: View) -> Order:
    """Axes of size 1 stay where they are."""
    moved = iter(sorted((a for a, size in enumerate(view.shape) if size > 1), key=lambda a: -abs(view.strides[a])))
    return [next(moved) if size > 1 else axis for axis, size in enumerate(view.shape)]


def turned(x: Operand, order: Order) -> Operand:
    return x._replace(view=x.view.permuted(order))


def turned_back(x: Operand, order: Order) -> Operand:
    return turned(x, sorted(range(len(order)), key=order.__getitem__))


class Draft:
    def __init__(self, subgraph: Subgraph) -> None:
        self.steps: list[Step] = []
        self.forms: list[Step] = []
        self.steady = subgraph.steady
        self.numbers = count(len(subgraph.graph.nodes))
        self._made: dict[Any, Operand] = {}

    def add(
        self,
        value: int | None,
        op: str,
        attrs: Any,
        operands: Sequence[Operand],
        spec: Spec,
        in_place: bool = False,
    ) -> Operand:
        value = next(self.numbers) if value is None else value
        self.steps.append(Step(value, op, attrs, tuple(operands), spec, in_place))
        return whole(value, spec)

    def derived(self, op: str, attrs: Any, x: Operand, spec: Spec, *others: Operand) -> Operand:
        """Made once for the program. Where its operands are weights, it is made once for all runs."""
        if (key := (op, attrs, operands := (x, *others), spec)) not in self._made:
            self._made[key] = self.add(None, op, attrs, operands, spec)
            if all(base in self.steady and not view.overlaps() for base, _, view in operands):
                self.forms.append(self.steps.pop())
        return self._made[key]

    def multiples(self, step: int, count: int) -> Operand:
        """So many of a number, from 0 on, in int32. They are made once for the program."""
        spec = Spec("int32", (step * (count - 1) + 1,))
        if spec not in self._made:
            self._made[spec] = self.add(None, "iota", spec, (), spec)
        return self._made[spec]._replace(view=View((count,), (step,), 0))

    def dense(self, x: Operand, dtype: str, order: Order | None = None) -> Operand:
        """All of a stored value, in this dtype and order."""
        order = range(len(x.view.shape)) if order is None else order
        if x.dtype == dtype and x.view.permuted(order).covers(x.view.size):
            return x
        given = turned(x, order)
        op, attrs = ("copy", ()) if x.dtype == dtype else ("cast", Target(dtype))
        return turned_back(self.derived(op, attrs, given, Spec(dtype, given.view.shape)), order)

    def reshaped(self, x: Operand, shape: Shape) -> Operand:
        view = x.view.reshaped(shape)
        return self.dense(x, x.dtype)._replace(view=View.of(shape)) if view is None else x._replace(view=view)

    def viewed(self, x: Operand, view: View) -> Operand:
        if not view.size:
            return x._replace(view=View.of(view.shape))
        if x.view.covers(x.view.size):
            return x._replace(view=view)
        direct = view.through(x.view)
        return self.dense(x, x.dtype)._replace(view=view) if direct is None else x._replace(view=direct)

    def pointwise(self, value: int | None, op: str, attrs: Any, operands: Sequence[Operand], spec: Spec) -> Operand:
        """It is stored as its operands are, so that images keep their channels last between convolutions."""
        full = [x.view for x in operands if x.view.shape == spec.shape and not x.view.repeats()]
        order, *others = {tuple(order_of(view)) for view in full} or [()]
        if others or not spec.size or list(order) == sorted(order):
            return self.add(value, op, attrs, operands, spec)
        given = [
            turned(x._replace(view=x.view.broadcast(spec.shape)), order) if x.view.shape else x for x in operands
        ]
        shape = tuple([spec.shape[axis] for axis in order])
        return turned_back(self.add(value, op, attrs, given, Spec(spec.dtype, shape)), order)
