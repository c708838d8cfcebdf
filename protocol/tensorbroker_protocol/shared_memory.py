"""Segments of memory that a client owns and its worker maps. Nothing is left of them after a kill."""

import mmap
import os

from tensorbroker_protocol import linux
from tensorbroker_protocol.records import Record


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
            self.memory = mmap.mmap(self._descriptor, size)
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
    descriptor = linux.open_sealed_memory(*ref)
    try:
        return mmap.mmap(descriptor, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)
