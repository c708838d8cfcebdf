"""A node: a value that never changes, which is yet to be computed or else is a source of others."""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from operator import attrgetter
from typing import Any, NamedTuple, Protocol
from weakref import ref

from msgspec import Struct

from tensorbroker._graph.local_work import LocalWork
from tensorbroker._graph.origins import Explain, HostData, Origin, Program, RemoteValue, with_weights
from tensorbroker_protocol.messages.compute import INLINE_BYTES
from tensorbroker_protocol.ops.dtypes import ITEMSIZE, Array, Spec

SOURCE = "source"
PUBLISHED = "published"  # the op of a source that is in the pool's store
_by_serial = attrgetter("serial")


class Owner(Protocol):
    """Where nodes belong: a client's session, or a trace."""

    held: set["Node"]  # the nodes that tensors hold
    max_depth: float
    local: LocalWork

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


# A struct is made in a quarter of a dataclass's time, and every op makes a node.
class Node(Struct, eq=False, weakref=True):
    """It is pending while `serial` is set, and otherwise its `payload` says what it is.

    That is a scalar's bytes, data on the host, a value on the worker, a call whose output number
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

    def __repr__(self) -> str:
        return f"<Node: {self.op}>"  # its operands may lead to thousands more

    @property
    def origin(self) -> Origin | None:
        """Where its value comes from, once it has been given an id on the worker."""
        return payload.origin if type(payload := self.payload) is RemoteValue else None

    def become(self, payload: "Payload", position: int = 0) -> None:
        """Be a source from now on. It calls nothing, so Ctrl-C cannot leave it half done."""
        self.attrs = position
        self.payload = payload
        self.op = SOURCE
        self.serial = self.depth = 0
        self.operands = ()


class Call(Struct, eq=False):
    """A run of a program that is yet to be sent, and afterwards its results. Its weights are not among `inputs`."""

    program: Program
    scalars: bytes
    inputs: Sequence[Node]
    specs: Sequence[Spec]
    small: bool  # do all of its results fit in one answer?
    sizes: tuple[int, ...] = ()
    explain: Explain | None = None
    outputs: Sequence[ref[Node]] = ()
    fetchable: bool = False  # a read may run it and take its results in one request, leaving nothing on the worker
    awaited: bool = False  # a read needs it, and sends it when its turn comes
    results: Sequence[RemoteValue | HostData] | None = None
    copy: Any = None  # that runs on another worker than the client's own

    def is_stateless(self) -> bool:
        """Are all of its inputs host arrays that no tensor holds, as those of a served model's call are?"""
        return all(
            isinstance(data := node.payload, HostData) and not (data.fetched or node.tensors)
            for node in self.inputs
        )


Payload = bytes | HostData | RemoteValue | Call | Argument | Captured | Derived | Drawn | None


def bind_published(program: Program, inputs: Sequence[Node]) -> tuple[Program, Sequence[Node]]:
    """The program with the published tensors among its inputs as weights, and the inputs that are left."""
    for node in inputs:
        if node.op == PUBLISHED:
            weights = {n: origin for n, x in enumerate(inputs) if x.op == PUBLISHED and (origin := x.origin)}
            return with_weights(program, len(inputs), weights), [x for x in inputs if x.op != PUBLISHED]
    return program, inputs


def are_small(specs: Iterable[Spec]) -> bool:
    total = 0
    for dtype, shape in specs:
        total += prod(shape) * ITEMSIZE[dtype]
    return total < INLINE_BYTES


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
