"""The ops that have been recorded but not yet sent, and their translation into a structure."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorbroker import _tape as tape
from tensorbroker_protocol import ops
from tensorbroker_protocol.compute import INLINE_BYTES
from tensorbroker_protocol.dtypes import Array, Spec, scalar_width
from tensorbroker_protocol.graph import pack_structure
from tensorbroker_protocol.symbols import VARYING, live

ON_HOST = frozenset({"upload", "fetched"})

# From a run's inputs, those that are known on the host, to the cause of its IndexError.
Explain = Callable[[Sequence[Array | None]], str | None]

_LARGE_BYTES = 2**25
_serials = count(1)
_by_serial = attrgetter("serial")


class Owner(Protocol):
    """Where nodes belong: a client's runtime, or a trace."""

    held: set["Node"]  # the nodes that tensors hold
    max_depth: float

    def infer(self, op: str, attrs: Any, *operands: Spec) -> tuple[Spec, bool]:
        """An op's result, and whether the op is large."""

    def settle(self, node: "Node") -> None:
        """Called for a node at `max_depth`."""

    def note_large(self, node: "Node") -> None:
        """Called for an op that reads or makes a large tensor."""

    def upload(self, array: Any, spec: Spec) -> "Node":
        """A node with a copy of a host array."""


class Node:
    """A value that never changes. It is pending while `serial` is set, and is otherwise a source.

    A source's `op` says what its `payload` is. "scalar": bytes. "upload": host data. "fetched": host data that
    the worker computed. "stored": the handle of a tensor on the worker. "call": a Call, whose output number
    `attrs` this is.
    """

    __slots__ = (
        "__weakref__",
        "attrs",
        "depth",
        "holders",
        "op",
        "operands",
        "owner",
        "payload",
        "readers",
        "serial",
        "spec",
    )

    def __init__(self, op: str, spec: Spec, owner: Any, payload: Any = None) -> None:
        self.op = op
        self.spec = spec
        self.owner: Owner = owner
        self.payload = payload
        self.attrs: Any = ()
        self.operands: Sequence[Node] = ()
        self.serial = self.depth = 0
        self.holders = 0  # tensors
        self.readers = 0  # pending nodes

    def become(self, op: str, payload: Any, position: int = 0) -> None:
        """Be a source from now on. It calls nothing, so Ctrl-C cannot leave it half done."""
        self.attrs = position
        self.payload = payload
        self.op = op
        self.serial = self.depth = 0
        self.operands = ()


class Call:
    """A run of a structure that is yet to be sent, and afterwards its results."""

    __slots__ = (
        "_kind",
        "explain",
        "inputs",
        "merge",
        "results",
        "scalars",
        "sizes",
        "small",
        "specs",
        "structure",
        "thread",
    )

    def __init__(
        self,
        structure: bytes,
        scalars: bytes,
        inputs: Sequence[Node],
        specs: Sequence[Spec],
        merge: bool,
        small: bool,
        sizes: tuple[int, ...] = (),
    ) -> None:
        self.structure = structure
        self.scalars = scalars
        self.inputs = inputs
        self.specs = specs
        self.merge = merge
        self.small = small  # do all of its results fit in one answer?
        self.sizes = sizes
        self.explain: Explain | None = None
        self.thread = 0  # that holds it back, if one does
        self.results: list[Any] | None = None

    def is_request(self) -> bool:
        """Does it make one result from host arrays and published tensors alone, as a served model's call does?"""
        return len(self.specs) == 1 and all(
            node.payload.origin.blob is not None
            if node.op == "stored"
            else node.op == "upload" and not node.holders
            for node in self.inputs
        )

    def finish(self, kind: str, results: list[Any]) -> None:
        self._kind, self.results, self.inputs = kind, results, ()

    def hand_over(self, node: Node) -> None:
        assert self.results is not None
        if node.op == "call":
            node.become(self._kind, self.results[node.attrs])


def are_small(specs: Iterable[Spec]) -> bool:
    return sum([spec.nbytes for spec in specs]) < INLINE_BYTES


@lru_cache(4096)
def infer(op: str, attrs: Any, *operands: Spec) -> tuple[Spec, bool]:
    """For plain sizes only, since hashing a symbol would fix it."""
    result = ops.infer(op, attrs, *operands)
    return result, op != "view" and any(spec.nbytes >= _LARGE_BYTES for spec in (result, *operands))


def apply(op: str, attrs: Any, *operands: Node, owner: Any = None, taped: bool = True) -> Node:
    """Record an op. Raises at once if the operands do not fit it."""
    depth = 0
    specs = []
    for operand in operands:
        if operand.owner is not owner and operand.owner is not None:
            if owner is not None:
                raise mixed(owner, operand.owner)
            owner = operand.owner
        if operand.depth > depth:
            depth = operand.depth
        operand.readers += 1
        specs.append(operand.spec)
    spec, large = owner.infer(op, attrs, *specs)
    node = Node(op, spec, owner)
    node.attrs = attrs
    node.operands = operands
    node.serial = next(_serials)
    node.depth = depth + 1
    if tape.active and taped:
        tape.record(node)
    if depth >= owner.max_depth:
        owner.settle(node)
    elif large:
        owner.note_large(node)
    return node


def mixed(first: Owner, second: Owner) -> ValueError:
    return ValueError(f"an op cannot mix tensors from {first} and from {second}")


def scalar(value: Any, dtype: str) -> Node:
    """A number as an operand. Unless it is a symbol, it has no owner, and takes a new place at each use."""
    if type(value) in VARYING and type(value := live(value)) in VARYING:
        node: Node = value.scope.owner.number(value, dtype)
        return node
    # 0.0 and -0.0 are equal, so they would share one entry of the cache.
    return _scalar(value, dtype) if value and type(value) is not complex else _scalar.__wrapped__(value, dtype)


@lru_cache(1024)
def _scalar(value: complex, dtype: str) -> Node:
    with np.errstate(over="ignore"):
        bits = np.array(value, dtype).tobytes().ljust(scalar_width(dtype), b"\0")
    node = Node("scalar", Spec(dtype, ()), None, bits)
    node.attrs = ("scalar", (dtype,), ())
    return node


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


class Description(NamedTuple):
    entries: list[tuple[str, Any, Sequence[int]]]
    positions: dict[Node, int]
    scalars: bytes
    sources: list[Node]

    def structure(self, outputs: Iterable[Node]) -> bytes:
        return pack_structure(self.entries, [self.positions[node] for node in outputs])


def describe(nodes: Sequence[Node]) -> Description:
    """Number the nodes for the wire. Afterwards `readers` counts only those that are not among them."""
    entries: list[tuple[str, Any, Sequence[int]]] = []
    positions: dict[Node, int] = {}
    scalars, sources = [], []
    for node in nodes:
        operands = []
        for operand in node.operands:
            position = positions.get(operand)
            if position is None:
                position = len(entries)
                if operand.op == "scalar":
                    entries.append(operand.attrs)
                    scalars.append(operand.payload)
                else:
                    positions[operand] = position
                    entries.append(("input", operand.spec, ()))
                    sources.append(operand)
            operand.readers -= 1
            operands.append(position)
        positions[node] = len(entries)
        entries.append((node.op, node.attrs, operands))
    return Description(entries, positions, b"".join(scalars), sources)
