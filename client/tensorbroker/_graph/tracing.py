"""The owner of the nodes that a function records while `compile` traces it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any, Self

import numpy as np

from tensorbroker._graph import ops
from tensorbroker._graph.local_work import LocalWork
from tensorbroker._graph.nodes import SOURCE, Argument, Captured, Derived, HoldsNode, Node, pending
from tensorbroker._graph.origins import private_copy
from tensorbroker._graph.threads import by_thread
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.ops.rules import infer
from tensorbroker_protocol.symbolic.symbols import Symbols

# By thread. Ops test this for emptiness, which costs less than a thread-local.
active: dict[int, "Trace"] = by_thread()


class NeedsValue(Unsupported):
    """A model's shape or branch depends on this node of a trace."""

    def __init__(self, node: Node) -> None:
        super().__init__("a shape or a branch of this model depends on its data, so it cannot be compiled")
        reached = [node, *(operand for step in pending([node]) for operand in step.operands)]
        self.arguments = {x.payload.position for x in reached if type(x.payload) is Argument}


class Trace:
    max_depth = float("inf")
    local = LocalWork(0)

    def __init__(self, scope: Symbols | None) -> None:
        self.scope = scope
        if scope is not None:
            scope.owner = self
        self.held: set[Node] = set()
        self.made: dict[Any, Node] = {}  # what each of a model's layers would make again
        self._numbers: dict[tuple[int, str], Node] = {}
        self._placeholders: dict[int, Node] = {}

    def __str__(self) -> str:
        return "a function that tb.compile traces (return its tensors; do not keep them)"

    def __enter__(self) -> Self:
        active[get_ident()] = self
        return self

    def __exit__(self, *exception: object) -> None:
        del active[get_ident()]
        self.made.clear()
        self._placeholders.clear()  # a symbol may outlast the trace, and must not keep its tensors

    def infer(self, op: str, attrs: Any, *operands: Spec) -> tuple[Spec, bool]:
        return ops.infer(op, attrs, *operands) if self.scope is None else (infer(op, attrs, *operands), False)

    def settle(self, node: Node) -> None:
        """A trace is never sent in parts."""

    def note_large(self, node: Node) -> None:
        """A trace is never sent early."""

    def upload(self, array: Array, spec: Spec) -> Node:
        return Node(SOURCE, spec, self, private_copy(array, spec))

    def derive(self, function: Callable[..., Array], operands: tuple[Any, ...], spec: Spec) -> Node:
        return Node(SOURCE, spec, self, Derived(function, operands))

    def number(self, value: Any, dtype: str) -> Node:
        derived = self.derive(partial(_number, dtype), (value,), Spec(dtype, ()))
        return self._numbers.setdefault((id(value), dtype), derived)

    def capture(self, tensor: HoldsNode, spec: Spec) -> Node:
        return self._placeholders.setdefault(id(tensor), Node(SOURCE, spec, self, Captured(tensor)))


def _number(dtype: str, value: Any) -> Array:
    with np.errstate(over="ignore"):
        return np.array(value, dtype)


@contextmanager
def unwatched() -> Iterator[None]:
    """For code that reads nothing that can change. The hook that notes what a trace runs would only slow it."""
    if current() is None or not callable(hook := sys.getprofile()):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(hook)


def current() -> Trace | None:
    return active.get(get_ident()) if active else None
