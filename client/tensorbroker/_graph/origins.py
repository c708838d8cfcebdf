"""Where a tensor's value is, and how it can be had again: from the host, from the pool's store, or by a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.host.copying import copy_of
from tensorbroker_protocol.host.mapped import drop_pages
from tensorbroker_protocol.host.shared_memory import SegmentRef
from tensorbroker_protocol.ops.dtypes import Array, Spec, raw_bytes

# From a run's inputs, those that are known on the host, to the cause of its IndexError.
Explain = Callable[[Sequence[Array | None]], str | None]


@dataclass(eq=False, repr=False, slots=True, weakref_slot=True)
class HostData:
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

    def piece(self, start: int, size: int) -> Array:
        """Some of its bytes, to be sent."""
        return raw_bytes(self.array)[start : start + size]


class FileData(HostData):
    """In a file that never changes, and in memory only while it is read."""

    __slots__ = ()

    def copy(self) -> Array:
        array = super().copy()
        drop_pages(self.array)
        return array

    def piece(self, start: int, size: int) -> Array:
        return FileData(super().piece(start, size)).copy()


def private_copy(array: Array, spec: Spec) -> HostData:
    return HostData(np.array(array, spec.dtype, order="C"))


@dataclass(eq=False)
class Blob:
    """Published content. The pool keeps it for as long as the client has this object."""

    digest: str


@dataclass(eq=False, repr=False, slots=True)
class Origin:
    """One tensor, by its id on the worker. It comes from `data`, else `blob`, else `run`."""

    id: int
    spec: Spec
    data: HostData | None = None
    blob: Blob | None = None
    run: "Run | None" = None
    confirmed: bool = False  # a read has succeeded, so `data` can answer the next
    failure: Failure | None = None  # it must not be tried again
    is_enclosed: bool = False  # one run alone reads `data`, and brings it along


@dataclass(eq=False, repr=False, slots=True)
class Run:
    """A call that has been sent. It names its outputs by id alone, so that it does not keep them alive."""

    structure: bytes
    scalars: bytes
    inputs: list[Origin]
    outputs: tuple[int, ...]
    merge: bool
    sizes: tuple[int, ...]
    explain: Explain | None
    serial: int = field(default_factory=count().__next__)


class Handle:
    """Keeps a tensor on the worker for as long as a node stands for it."""

    __slots__ = ("_on_drop", "origin")

    def __init__(self, origin: Origin, on_drop: Callable[[int], None]) -> None:
        """`on_drop` gets the id, on any thread and in the middle of anything."""
        self.origin = origin
        self._on_drop = on_drop

    def __del__(self) -> None:
        self._on_drop(self.origin.id)
