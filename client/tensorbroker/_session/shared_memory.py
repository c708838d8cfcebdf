"""The client's own copies of tensors, in shared memory where that saves the worker a copy."""

import threading
import time
from collections import deque
from collections.abc import Callable

from tensorbroker._graph.origins import HostData
from tensorbroker_protocol.host import linux
from tensorbroker_protocol.host.shared_memory import Segment, SegmentRef
from tensorbroker_protocol.host.sizes import size_class
from tensorbroker_protocol.ops.dtypes import Spec

# Below this, a socket's copies cost less than managing a segment.
SHARED_BYTES = 2**17
_IDLE_SECONDS = 3.0
_IDLE_SEGMENTS = 16
# Small segments come in few sizes, and more are kept, since a server has many results of varied size under way.
_SMALL_BYTES = 2**20
_IDLE_SMALL_SEGMENTS = 64


class _SharedData(HostData, kw_only=True):
    """Its segment is reused once this is dropped, so `array` must not be used after that."""

    segment: Segment
    pool: "SegmentPool"
    generation: int

    def ref(self) -> SegmentRef | None:
        return self.segment.ref()

    def __del__(self) -> None:
        self.pool.returned.append((self.segment, self.generation))
        self.pool.on_return()


class SegmentPool:
    """Segments for reuse, since a fresh one costs more than sending its bytes through a socket.

    Finalisers only append to `returned`. It has a lock of its own, which no one holds while waiting for the pool.
    """

    def __init__(self, on_return: Callable[[], None]) -> None:
        self.enabled = False
        self.largest = 0  # the worker refuses a larger tensor, so nothing is reserved for one
        self.generation = 0  # a fork raises this: the child still reads the older segments
        self.returned: deque[tuple[Segment, int]] = deque()
        self.closed_names: list[str] = []  # for the worker to unmap
        self.on_return = on_return
        self.lock = threading.RLock()
        self._idle: list[tuple[Segment, int, float]] = []
        # A segment holds a descriptor, and most of the process's are left to the program.
        self._room = min(1024, linux.descriptor_limit() // 8)

    def __bool__(self) -> bool:
        """Is there anything that `tidy` will close in time?"""
        return bool(self._idle or self.returned or self.closed_names)

    def shared(self, spec: Spec) -> HostData | None:
        """Unfilled shared memory for a tensor. None if none is to be had."""
        if not self.enabled or spec.nbytes > self.largest:
            return None
        size = size_class(spec.nbytes) if spec.nbytes > _SMALL_BYTES else 1 << (spec.nbytes - 1).bit_length()
        with self.lock:
            self._take_back()
            for position in reversed(range(len(self._idle))):
                segment, generation, _ = self._idle[position]
                if segment.size == size and generation == self.generation:
                    del self._idle[position]
                    return self._data_in(segment, spec)
            self._tidy(False)
            if self._room <= 0:
                return None
        # A large one takes long to make, and an event loop may need the lock meanwhile.
        try:
            segment = Segment(size)
        except OSError:
            return None
        with self.lock:
            self._room -= 1
        return self._data_in(segment, spec)

    def tidy(self, everything: bool = False) -> None:
        with self.lock:
            self._tidy(everything)

    def _data_in(self, segment: Segment, spec: Spec) -> HostData:
        return _SharedData(spec.over(segment.memory), segment=segment, pool=self, generation=self.generation)

    def _tidy(self, everything: bool) -> None:
        self._take_back()
        now, idle, self._idle = time.monotonic(), self._idle, []
        for position, (segment, generation, since) in enumerate(idle):
            room = _IDLE_SEGMENTS if segment.size > _SMALL_BYTES else _IDLE_SMALL_SEGMENTS
            recent = now - since < _IDLE_SECONDS and len(idle) - position <= room
            if recent and generation == self.generation and not everything:
                self._idle.append((segment, generation, since))
            else:
                segment.close()
                self.closed_names.append(segment.name)
                self._room += 1

    def _take_back(self) -> None:
        while self.returned:
            self._idle.append((*self.returned.popleft(), time.monotonic()))
