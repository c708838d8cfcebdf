"""How each tensor that the worker was asked for can be made again, after a crash or a fork."""

import mmap
import tempfile
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tensorbroker._graph.origins import FileData, HostData, Origin
from tensorbroker_protocol.ops.dtypes import raw_bytes

_IN_MEMORY_BYTES = 2**16
_ALIGNMENT = 64


class History(NamedTuple):
    """What a client keeps only so that it can replay."""

    runs: int
    nbytes: int
    computed: list[Origin]  # the live tensors that depend on it


def measure(live: Mapping[int, Origin]) -> History:
    computed = [origin for origin in live.values() if origin.run is not None]
    runs = set()
    seen = set(live)
    programs = set()
    nbytes = 0
    unvisited = list(computed)
    while unvisited:
        run = unvisited.pop().run
        if run is None or run in runs:
            continue
        runs.add(run)
        programs.add(run.program)
        nbytes += len(run.scalars)
        for origin in run.inputs:
            if origin.id not in seen:
                seen.add(origin.id)
                nbytes += 0 if origin.data is None else origin.spec.nbytes
                unvisited.append(origin)
    return History(len(runs), nbytes + sum([len(program.structure) for program in programs]), computed)


def cause_of_index_error(origins: Iterable[Origin]) -> str | None:
    """The explanation of the first run in these tensors' history that has one."""
    unvisited, seen = list(origins), set()
    while unvisited:
        if (run := unvisited.pop().run) is not None and run not in seen:
            seen.add(run)
            unvisited += run.inputs
            inputs = zip(run.program.positions(len(run.inputs)), run.inputs) if run.explain else ()
            arrays = {position: origin.data.array for position, origin in inputs if origin.data is not None}
            if run.explain and (cause := run.explain(arrays)):
                return cause
    return None


def snapshot(values: Iterable[tuple[Origin, HostData | None]]) -> None:
    """Give each tensor its value in place of its history. Large ones go to a file that has no name."""
    offsets = []
    with tempfile.TemporaryFile() as file:
        for origin, data in values:
            if data is not None and origin.spec.nbytes <= _IN_MEMORY_BYTES:
                origin.data, origin.run = data, None
            elif data is not None:
                offsets.append((origin, file.seek(-file.tell() % _ALIGNMENT, 1)))
                file.write(raw_bytes(data.array).data)
        if offsets:
            file.flush()
            memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            for origin, offset in offsets:
                origin.data = FileData(origin.spec.over(memory[offset:]))
                origin.run = None
