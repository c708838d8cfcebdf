"""How each tensor that the worker was asked for can be made again, after a crash or a fork."""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Mapping
from itertools import count
from typing import NamedTuple

from tensorbroker._graph import Explain
from tensorbroker._host_data import HostData
from tensorbroker_protocol.dtypes import Spec, raw_bytes
from tensorbroker_protocol.errors import Failure

_IN_MEMORY_BYTES = 2**16
_ALIGNMENT = 64
_serials = count()


class Blob:
    """Published content. The pool keeps it for as long as the client has this object."""

    __slots__ = ("__weakref__", "digest")

    def __init__(self, digest: str) -> None:
        self.digest = digest


class Origin:
    """One tensor, by its id on the worker. It comes from `data`, else `blob`, else `record`."""

    __slots__ = ("blob", "confirmed", "data", "failure", "id", "record", "spec")

    def __init__(self, tensor: int, spec: Spec, data: HostData | None = None, blob: Blob | None = None) -> None:
        self.id = tensor
        self.spec = spec
        self.data = data
        self.blob = blob
        self.record: Record | None = None
        self.confirmed = False  # a read has succeeded, so `data` can answer the next
        self.failure: Failure | None = None  # it must not be tried again


class Record:
    """One run. It names its outputs by id alone, so that it does not keep them alive."""

    __slots__ = ("explain", "inputs", "merge", "outputs", "scalars", "serial", "sizes", "structure")

    def __init__(
        self,
        structure: bytes,
        scalars: bytes,
        inputs: list[Origin],
        outputs: tuple[int, ...],
        merge: bool,
        sizes: tuple[int, ...],
    ) -> None:
        self.serial = next(_serials)
        self.structure = structure
        self.scalars = scalars
        self.inputs = inputs
        self.outputs = outputs
        self.merge = merge
        self.sizes = sizes
        self.explain: Explain | None = None


class History(NamedTuple):
    """What a client keeps only so that it can replay."""

    records: int
    nbytes: int
    computed: list[Origin]  # the live tensors that depend on it


def measure(live: Mapping[int, Origin]) -> History:
    computed = [origin for origin in live.values() if origin.record is not None]
    records = set()
    seen = set(live)
    nbytes = 0
    unvisited = list(computed)
    while unvisited:
        record = unvisited.pop().record
        if record is None or record in records:
            continue
        records.add(record)
        nbytes += len(record.structure) + len(record.scalars)
        for origin in record.inputs:
            if origin.id not in seen:
                seen.add(origin.id)
                nbytes += 0 if origin.data is None else origin.spec.nbytes
                unvisited.append(origin)
    return History(len(records), nbytes, computed)


def cause_of_index_error(origins: Iterable[Origin]) -> str | None:
    """From the first run in their history that can tell."""
    unvisited, seen = list(origins), set()
    while unvisited:
        if (record := unvisited.pop().record) is not None and record not in seen:
            seen.add(record)
            unvisited += record.inputs
            arrays = [None if origin.data is None else origin.data.array for origin in record.inputs]
            if record.explain and (cause := record.explain(arrays)):
                return cause
    return None


def snapshot(origins: Iterable[Origin], fetch: Callable[[Origin], HostData | None]) -> None:
    """Give each tensor its value in place of its history. Large ones go to a file that has no name."""
    offsets = []
    with tempfile.TemporaryFile() as file:
        for origin in origins:
            data = fetch(origin)
            if data is not None and origin.spec.nbytes <= _IN_MEMORY_BYTES:
                origin.data, origin.record = data, None
            elif data is not None:
                offsets.append((origin, file.seek(-file.tell() % _ALIGNMENT, 1)))
                file.write(raw_bytes(data.array).data)
        if offsets:
            file.flush()
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            for origin, offset in offsets:
                origin.data = HostData(origin.spec.over(memory[offset:]))
                origin.record = None
