"""A node: a value that never changes, which is yet to be computed or else is a source of others."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from tensorbroker._graph.origins import Explain, Handle, HostData, Origin
from tensorbroker_protocol.messages.compute import INLINE_BYTES
from tensorbroker_protocol.ops.dtypes import Array, Spec

SOURCE = "source"
_by_serial = attrgetter("serial")


class Owner(Protocol):
    """Where nodes belong: a client's session, or a trace."""

    held: set["Node"]  # the nodes that tensors hold
    max_depth: float
    local_limit: int  # fewer elements than this may be computed in this process

    def infer(self, op: str, attrs: Any, *operands: Spec) -> tuple[Spec, bool]:
        """An op's result, and whether the op is large."""

    def settle(self, node: "Node") -> None:
        """Called for a node at `max_depth`."""

    def note_large(self, node: "Node") -> None:
        """Called for an op that reads or makes a large tensor."""

    def upload(self, array: Any, spec: Spec) -> "Node":
        """A node with a copy of a host array."""


class Argument(NamedTuple):
    """An argument of a function that is being traced."""

    position: int


class Captured(NamedTuple):
    """A tensor from outside a trace, which each call reads afresh."""

    tensor: "HoldsNode"


class Derived(NamedTuple):
    """A host array that each call makes, from numbers that depend on its sizes."""

    function: Callable[..., Array]
    operands: tuple[Any, ...]


class Drawn(NamedTuple):
    """A random key that each call draws."""

    draw: Callable[[], Array]


class HoldsNode(Protocol):
    _node: "Node"


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Node:
    """It is pending while `serial` is set, and otherwise its `payload` says what it is.

    That is a scalar's bytes, data on the host, the handle of a tensor on the worker, a call whose output number
    `attrs` this is, or one of a trace's four kinds of input.
    """

    op: str
    spec: Spec
    owner: Any  # an Owner. A scalar has none
    payload: "Payload" = None
    attrs: Any = ()
    operands: Sequence["Node"] = ()
    serial: int = 0
    depth: int = 0  # of the pending nodes behind it
    tensors: int = 0  # that hold it
    readers: int = 0  # the pending nodes that read it
    may_fail: bool = False  # it depends on something that only the worker can check, such as an index

    @property
    def origin(self) -> Origin | None:
        """Where its value comes from, once it has been given an id on the worker."""
        return payload.origin if type(payload := self.payload) is Handle else None

    def become(self, payload: "Payload", position: int = 0) -> None:
        """Be a source from now on. It calls nothing, so Ctrl-C cannot leave it half done."""
        self.attrs = position
        self.payload = payload
        self.op = SOURCE
        self.serial = self.depth = 0
        self.operands = ()


@dataclass(eq=False, repr=False, slots=True)
class Call:
    """A run of a structure that is yet to be sent, and afterwards its results."""

    structure: bytes
    scalars: bytes
    inputs: Sequence[Node]
    specs: Sequence[Spec]
    merge: bool
    small: bool  # do all of its results fit in one answer?
    sizes: tuple[int, ...] = ()
    explain: Explain | None = None
    thread: int = 0  # that holds it back, if one does
    results: Sequence[Handle | HostData] | None = None

    def is_request(self) -> bool:
        """Does it make one result from host arrays and published tensors alone, as a served model's call does?"""
        return len(self.specs) == 1 and all(
            payload.origin.blob is not None
            if type(payload := node.payload) is Handle
            else isinstance(payload, HostData) and not (payload.fetched or node.tensors)
            for node in self.inputs
        )

    def finish(self, results: Sequence[Handle | HostData]) -> None:
        self.results, self.inputs = results, ()

    def hand_over(self, node: Node) -> None:
        assert self.results is not None
        if node.payload is self:
            node.become(self.results[node.attrs])


Payload = bytes | HostData | Handle | Call | Argument | Captured | Derived | Drawn | None


def are_small(specs: Iterable[Spec]) -> bool:
    return sum([spec.nbytes for spec in specs]) < INLINE_BYTES


def pending(targets: Iterable[Node]) -> list[Node]:
    """The pending nodes that the targets need, in the order in which they were recorded."""
    unvisited = [node for node in targets if node.serial]
    found = set(unvisited)
    while unvisited:
        for operand in unvisited.pop().operands:
            if operand.serial and operand not in found:
                found.add(operand)
                unvisited.append(operand)
    return sorted(found, key=_by_serial)
