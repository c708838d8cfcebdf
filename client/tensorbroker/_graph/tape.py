"""The record of the ops that depend on what `grad` differentiates. A node forgets its operands once it is sent."""

from collections.abc import Sequence
from threading import get_ident
from typing import Any, NamedTuple, Self

from tensorbroker._graph.nodes import Node
from tensorbroker._graph.threads import by_thread
from tensorbroker_protocol.ops.dtypes import FLOATS

# By thread, outermost first. Ops test this for emptiness, which costs less than a thread-local.
active: dict[int, list["Tape"]] = by_thread()


class Entry(NamedTuple):
    result: Node
    op: str
    attrs: Any
    operands: Sequence[Node]


class Tape:
    def __init__(self, sources: Sequence[Node]) -> None:
        self.entries: list[Entry] = []
        self.tracked = set(sources)

    def __enter__(self) -> Self:
        active.setdefault(get_ident(), []).append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        active[get_ident()].remove(self)
        if not active[get_ident()]:
            del active[get_ident()]


def record(node: Node) -> None:
    for tape in active.get(get_ident(), ()):
        if node.spec.dtype in FLOATS and not tape.tracked.isdisjoint(node.operands):
            tape.tracked.add(node)
            tape.entries.append(Entry(node, node.op, node.attrs, node.operands))


def is_recording() -> bool:
    return get_ident() in active
