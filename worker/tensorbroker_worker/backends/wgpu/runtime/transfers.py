"""Copies to, from and within the device. Large ones go in chunks, through reused staging buffers."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.host.copying import THREADS, copy_all, copy_into
from tensorbroker_protocol.ops.dtypes import DTYPES, NAMES, Array, Spec, raw_bytes
from tensorbroker_worker.backends.rows import Rows, joined
from tensorbroker_worker.backends.wgpu.codegen.storage import HELD_AS, as_held, device_bytes
from tensorbroker_worker.backends.wgpu.runtime import native
from tensorbroker_worker.backends.wgpu.runtime.buffers import Buffer, BufferPool
from tensorbroker_worker.backends.wgpu.runtime.queue import WgpuQueue
from tensorbroker_worker.loop.tasks import Tasks, finish_all

# Up to this size, data is copied on the loop and travels with the submission that makes or needs it.
SMALL_BYTES = 2**20
# Small enough to copy on the loop within one scheduling slice, which is cheaper than waking a thread.
# Each copy wakes the helpers anew, so with many of those a chunk is larger.
_CHUNK_BYTES = max(2**23, 2**22 << (THREADS.bit_length() - 1))
_CHUNKS_IN_FLIGHT = 2
_SPARE_STAGING = 4


def held_bytes(spec: Spec, rows: Rows) -> Any:
    """The whole tensor, as the device holds it."""
    data = joined(spec, rows)
    if HELD_AS[spec.dtype] == DTYPES[spec.dtype]:
        return data
    return raw_bytes(as_held(np.frombuffer(data, spec.dtype))).data


class Transfers:
    def __init__(self, gpu: native.Gpu, queue: WgpuQueue, pool: BufferPool, tasks: Tasks) -> None:
        self._gpu = gpu
        self._queue = queue
        self._pool = pool
        self._tasks = tasks
        self._staging: dict[tuple[int, int], list[native.Allocation]] = {}

    def borrow(self, size: int, usage: int) -> native.Allocation:
        size = max(2**16, 1 << (size - 1).bit_length())
        spare = self._staging.get((size, usage))
        try:
            return spare.pop() if spare else self._gpu.allocate(size, usage)
        except native.GPUError:
            raise OutOfMemory("the GPU's driver has no memory left for a transfer") from None

    def give_back(self, allocation: native.Allocation, usage: int) -> None:
        spare = self._staging.setdefault((allocation.size, usage), [])
        if len(spare) < _SPARE_STAGING:
            spare.append(allocation)
        else:
            self._gpu.destroy(allocation)  # a program's last runs may still name it

    @contextmanager
    def staging(self, size: int, usage: int) -> Iterator[native.Allocation]:
        allocation = self.borrow(size, usage)
        try:
            yield allocation
        finally:
            self.give_back(allocation, usage)

    async def upload(self, spec: Spec, array: Array) -> Buffer:
        buffer = self._pool.acquire(self._pool.rounded(device_bytes(spec)))
        try:
            await self.fill(buffer, spec, [raw_bytes(array).data])
        except Exception:
            buffer.release()
            raise
        return buffer

    async def fill(self, buffer: Buffer, spec: Spec, rows: Rows) -> None:
        size, held = device_bytes(spec), HELD_AS[spec.dtype]
        if size <= SMALL_BYTES:
            if size:
                self._gpu.write(buffer.allocation, held_bytes(spec, rows))
            return
        sources, width = [np.frombuffer(row, spec.dtype) for row in rows], spec.size // len(rows)

        def pairs(target: Array, first: int) -> Iterator[tuple[Array, Array]]:
            while target.size:
                row, at = divmod(first, width)
                piece = sources[row][at : at + target.size]
                if piece.size:
                    yield target[: piece.size], as_held(piece) if spec.dtype == "bool" else piece
                target, first = target[width - at :], first + width - at

        async def send(start: int, length: int) -> None:
            with self.staging(length, native.OUTGOING) as staging:
                await self._queue.map_for_writing(staging, length)
                copy_all(pairs(np.frombuffer(staging.mapped(length), held), start // held.itemsize))
                staging.unmap()
                self._gpu.copy([(staging, 0, buffer.allocation, start, length)])

        await self._in_chunks(size, send)

    async def download(self, buffer: Buffer, into: Array, first: int) -> None:
        """Fill an array with the buffer's elements from number `first` on."""
        held = HELD_AS[NAMES[into.dtype]]
        flat = into.reshape(-1)

        async def fetch(start: int, length: int) -> None:
            with self.staging(length, native.READBACK) as staging:
                self._gpu.copy([(buffer.allocation, first * held.itemsize + start, staging, 0, length)])
                await self._queue.track((staging, length))
                source = np.frombuffer(staging.mapped(length), held)
                copy_into(flat[start // held.itemsize :][: source.size], source)
                staging.unmap()

        await self._in_chunks(flat.size * held.itemsize, fetch)

    def stack(self, spec: Spec, rows: Sequence[tuple[Buffer, Spec]]) -> Buffer:
        """Each row lies at the start of its equal part of the whole."""
        whole, step = self._pool.acquire(self._pool.rounded(device_bytes(spec))), device_bytes(spec) // len(rows)
        places = [(row.allocation, n * step, device_bytes(own)) for n, (row, own) in enumerate(rows)]
        self._gpu.copy([(row, 0, whole.allocation, at, size) for row, at, size in places if size])
        return whole

    def split(self, whole: Buffer, rows: Sequence[tuple[int, Spec]]) -> list[Buffer]:
        """A row is given by the number of its first element, and its spec."""
        parts = self._pool.acquire_all([self._pool.rounded(device_bytes(spec)) for _, spec in rows])
        copies = [
            (whole.allocation, first * HELD_AS[spec.dtype].itemsize, part.allocation, 0, device_bytes(spec))
            for part, (first, spec) in zip(parts, rows)
        ]
        self._gpu.copy([copy for copy in copies if copy[-1]])
        return parts

    async def _in_chunks(self, size: int, move: Callable[[int, int], Awaitable[None]]) -> None:
        starts = range(0, size, _CHUNK_BYTES)
        remaining = iter(starts)

        async def work() -> None:
            for start in remaining:
                await move(start, min(_CHUNK_BYTES, size - start))

        if len(starts) == 1:
            await work()
            return
        await finish_all([self._tasks.start(work()) for _ in starts[:_CHUNKS_IN_FLIGHT]])
