"""Where a tensor's value is, and how it can be had again: from the host, from the pool's store, or by a run."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakValueDictionary, ref

import numpy as np
from msgspec import Struct

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.host.copying import copy_of
from tensorbroker_protocol.host.mapped import drop_pages
from tensorbroker_protocol.host.shared_memory import SegmentRef
from tensorbroker_protocol.ops.dtypes import DTYPES, Array, Spec, raw_bytes

# From those of a run's inputs that are known on the host, by their positions, to the cause of its IndexError.
Explain = Callable[[Mapping[int, Array]], str | None]


class HostData(Struct, eq=False, weakref=True):
    """A contiguous array that never changes once it is filled. It is `fetched` if the worker computed it."""

    array: Array
    fetched: bool = False

    def ref(self) -> SegmentRef | None:
        """How the worker can map it, if it can."""
        return None

    def copy(self) -> Array:
        return copy_of(self.array)

    @property
    def __array_interface__(self) -> dict[str, Any]:
        """`np.asarray` of this is no copy, cannot be written to, and keeps this alive."""
        interface: dict[str, Any] = self.array.__array_interface__
        return interface | {"data": (interface["data"][0], True)}

    def piece(self, span: slice) -> Array:
        """Some of its bytes, to be sent."""
        return raw_bytes(self.array)[span]


class FileData(HostData):
    """In a file that never changes, and in memory only while it is read."""

    def copy(self) -> Array:
        array = super().copy()
        drop_pages(self.array)
        return array

    def piece(self, span: slice) -> Array:
        return FileData(super().piece(span)).copy()


def private_copy(array: Array, spec: Spec) -> HostData:
    return HostData(np.array(array, DTYPES[spec.dtype], order="C"))


@dataclass(eq=False)
class Blob:
    """Published content. The pool keeps it for as long as the client has this object."""

    digest: str


class Origin(Struct, eq=False):
    """One tensor, by its id on the worker. It comes from `data`, else `blob`, else `run`."""

    id: int
    spec: Spec
    data: HostData | None = None
    blob: Blob | None = None
    run: "Run | None" = None
    confirmed: bool = False  # a read has succeeded, so `data` can answer the next
    failure: Failure | None = None  # it must not be tried again
    is_enclosed: bool = False  # one run alone reads `data`, and brings it along
    remote: "ref[RemoteValue] | None" = None

    def __repr__(self) -> str:
        return f"<Origin {self.id}>"  # its history may lead to thousands more


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class Program:
    """A graph's structure with the published tensors that it reads, which a worker is told of once.

    Equal programs are one object, so a call finds its handle by identity, however many weights there are.
    """

    structure: bytes
    scalars: bytes  # empty unless it may merge: the others take theirs with each call
    merge: bool
    weights: Mapping[int, Origin] = field(default_factory=dict)  # by position among the structure's inputs

    def positions(self, count: int) -> list[int]:
        """Where the structure has each of the `count` inputs that a call gives."""
        return [position for position in range(count + len(self.weights)) if position not in self.weights]


_programs: WeakValueDictionary[Hashable, Program] = WeakValueDictionary()


def program_of(structure: bytes, scalars: bytes = b"", merge: bool = False) -> Program:
    key = (structure, scalars, merge)
    return _programs.get(key) or _programs.setdefault(key, Program(*key))


def with_weights(program: Program, count: int, weights: Mapping[int, Origin]) -> Program:
    """The program that no longer takes some of its `count` inputs, since they are these published tensors."""
    key = (program, *weights.items())
    if (known := _programs.get(key)) is not None:
        return known
    positions = program.positions(count)
    added = {positions[number]: origin for number, origin in weights.items()}
    made = Program(program.structure, program.scalars, program.merge, {**program.weights, **added})
    return _programs.setdefault(key, made)


@dataclass(eq=False, repr=False, slots=True)
class Run:
    """A call that has been sent. It names its outputs by id alone, so that it does not keep them alive."""

    program: Program
    scalars: bytes
    inputs: list[Origin]
    outputs: tuple[int, ...]
    sizes: tuple[int, ...]
    explain: Explain | None
    serial: int = field(default_factory=count().__next__)


class RemoteValue:
    """Keeps a tensor on the worker for as long as a node stands for it."""

    __slots__ = ("__weakref__", "_on_drop", "origin")

    def __init__(self, origin: Origin, on_drop: Callable[[int], None]) -> None:
        """`on_drop` gets the id, on any thread and in the middle of anything."""
        self.origin = origin
        self._on_drop = on_drop
        origin.remote = ref(self)

    def __del__(self) -> None:
        self._on_drop(self.origin.id)
