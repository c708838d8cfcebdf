"""The owner of the nodes that a function records while `compile` traces it."""

from threading import get_ident
from typing import TYPE_CHECKING, Self

from tensorbroker._graph import Node
from tensorbroker._host_data import private_copy
from tensorbroker._threads import by_thread
from tensorbroker_protocol.dtypes import Array, Spec

if TYPE_CHECKING:
    from tensorbroker._holder import Holder

# By thread. Ops test this for emptiness, which costs less than a thread-local.
active: dict[int, "Trace"] = by_thread()


class Trace:
    max_depth = float("inf")

    def __init__(self) -> None:
        self.held: set[Node] = set()
        self._placeholders: dict[int, Node] = {}

    def __str__(self) -> str:
        return "a function that tb.compile traces (return its tensors; do not keep them)"

    def __enter__(self) -> Self:
        active[get_ident()] = self
        return self

    def __exit__(self, *exception: object) -> None:
        del active[get_ident()]

    def settle(self, node: Node) -> None:
        """A trace is never sent in parts."""

    def note_large(self, node: Node) -> None:
        """Nor early."""

    def upload(self, array: Array, spec: Spec) -> Node:
        return Node("upload", spec, self, private_copy(array, spec))

    def capture(self, tensor: "Holder", spec: Spec) -> Node:
        """Stand in for a tensor from outside, which each call will read afresh."""
        return self._placeholders.setdefault(id(tensor), Node("captured", spec, self, tensor))


def current() -> Trace | None:
    return active.get(get_ident()) if active else None
