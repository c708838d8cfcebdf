"""Locks the shared memory that clients keep using, so that the card copies to and from it with no stop between."""

import mmap
from time import monotonic
from weakref import WeakSet

import numpy as np
import torch
from cuda.bindings import driver

from tensorbroker_protocol.host.linux import host_memory
from tensorbroker_protocol.host.mapped import mapping_of
from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_worker.backends.torch.card.streams import Streams
from tensorbroker_worker.loop.tasks import Tasks

LEAST_BYTES = 2**18
_IDLE_SECONDS = 5


class Locks:
    def __init__(self, tasks: Tasks, streams: Streams) -> None:
        self._tasks, self._streams = tasks, streams
        self._context = driver.cuCtxGetCurrent()[1]
        self._room = host_memory() // 16
        # Locking costs several copies, so it waits for a second use. It is tried once.
        self._seen: WeakSet[mmap.mmap] = WeakSet()
        self._tried: WeakSet[mmap.mmap] = WeakSet()
        self._last_used: dict[mmap.mmap, float] = {}  # of those that are locked, which must stay mapped

    def address(self, data: Array) -> int | None:
        """Of these bytes, if they are locked. A copy must end before they are the client's again."""
        if data.size < LEAST_BYTES or (segment := mapping_of(data)) is None:
            return None
        if segment in self._last_used:
            self._last_used[segment] = monotonic()
            return data.ctypes.data
        if segment in self._seen and segment not in self._tried and len(segment) <= self._room:
            self._tried.add(segment)
            self._tasks.start(self._lock(segment))
        self._seen.add(segment)
        return None

    def release_unused(self) -> None:
        for segment, used in list(self._last_used.items()):
            if used < monotonic() - _IDLE_SECONDS:
                del self._last_used[segment]
                self._tasks.start(self._unlock(segment))

    async def _lock(self, segment: mmap.mmap) -> None:
        def lock() -> bool:
            driver.cuCtxSetCurrent(self._context)
            return not driver.cuMemHostRegister(_address(segment), len(segment), 0)[0]

        self._room -= len(segment)
        if await self._tasks.in_thread(lock):
            self._last_used[segment] = monotonic()
        else:
            self._room += len(segment)

    async def _unlock(self, segment: mmap.mmap) -> None:
        def unlock() -> None:
            torch.cuda.current_stream().synchronize()
            driver.cuMemHostUnregister(_address(segment))

        self._streams.wait_for_models()
        await self._tasks.in_order(unlock)
        self._room += len(segment)
        self._tried.discard(segment)
        self._seen.discard(segment)


def _address(segment: mmap.mmap) -> int:
    return np.frombuffer(segment, "uint8").ctypes.data
