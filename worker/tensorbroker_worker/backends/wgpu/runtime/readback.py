"""Where a run's fault word and small results lie in the one staging buffer that comes back with it."""

from collections.abc import Sequence

from tensorbroker_worker.backends.wgpu.runtime import native
from tensorbroker_worker.backends.wgpu.runtime.buffers import Buffer

_FAULT_BYTES = 8  # the word leads, padded to align what follows
_MAX_BYTES = 2**23


class Readback:
    def __init__(self, fault: int | None, results: Sequence[tuple[int, int, int]]) -> None:
        """`fault` is its buffer's position in the run. A result is its node, its position and its bytes."""
        self.offsets: dict[int, int] = {}  # by node, for the results that fit
        self.size = _FAULT_BYTES
        self.reads = [] if fault is None else [(fault, 0, 4)]  # position, offset, bytes
        self._can_fault = fault is not None
        for index, position, size in results:
            if 0 < size <= _MAX_BYTES + _FAULT_BYTES - self.size:
                self.offsets[index] = self.size
                self.reads.append((position, self.size, size))
                self.size += size + size % 8

    def copies(self, buffers: Sequence[Buffer], staging: native.Allocation) -> list[native.Copy]:
        return [(buffers[position].allocation, 0, staging, at, size) for position, at, size in self.reads]

    def fault(self, data: memoryview) -> int:
        """One more than the node that met a bad value, or 0."""
        return int.from_bytes(data[:4], "little") if self._can_fault else 0
