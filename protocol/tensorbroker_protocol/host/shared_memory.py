"""Segments of memory that a client owns and its worker maps. Nothing is left of them after a kill."""

import mmap
import os
import weakref

from tensorbroker_protocol.host import descriptors, linux
from tensorbroker_protocol.records import Record

# Linux allows a process 65,530 mappings, and a worker that has none left cannot even allocate memory.
_MOST_MAPPED = 2**14
_mapped: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


class SegmentRef(Record):
    pid: int
    descriptor: int
    name: str


class Segment:
    """The owner's end. Creating one raises OSError where shared memory is full or missing."""

    _descriptor = -1

    def __init__(self, size: int) -> None:
        self.size = size
        self.name = f"tensorbroker-{os.urandom(16).hex()}"
        self._pid = os.getpid()
        self._descriptor = linux.create_sealed_memory(self.name, size)
        try:
            if not descriptors.is_plentiful(self._descriptor):
                raise OSError("half of this process's descriptors are in use, and the rest are left to its program")
            self.memory = linux.map_memory(self._descriptor, size)
        except OSError:
            self.close()
            raise

    def ref(self) -> SegmentRef | None:
        """None in a forked child that has closed the descriptors it inherited."""
        pid = os.getpid()
        if pid != self._pid and not linux.is_memory(pid, self._descriptor, self.name):
            return None
        return SegmentRef(pid, self._descriptor, self.name)

    def close(self) -> None:
        """The mapping goes with the last array that uses it."""
        if self._descriptor >= 0 and self.ref() is not None:
            descriptor, self._descriptor = self._descriptor, -1
            os.close(descriptor)

    __del__ = close  # for one that an interrupt has dropped


def map_segment(ref: SegmentRef) -> mmap.mmap:
    """The worker's end. Raises OSError."""
    if len(_mapped) >= _MOST_MAPPED:
        raise OSError(f"it has mapped {_MOST_MAPPED} segments already")
    descriptor = linux.open_sealed_memory(*ref)
    try:
        _mapped.add(mapping := linux.map_memory(descriptor, os.fstat(descriptor).st_size))
    finally:
        os.close(descriptor)
    return mapping
