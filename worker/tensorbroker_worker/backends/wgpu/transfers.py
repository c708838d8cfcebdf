"""Copies to, from and within the device. Large ones go in chunks, through reused staging buffers."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tensorbroker_protocol.copying import copy_all, copy_into
from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_worker.backends.wgpu import native
from tensorbroker_worker.backends.wgpu.buffers import Buffer, BufferPool
from tensorbroker_worker.backends.wgpu.queue import Queue
from tensorbroker_worker.backends.wgpu.storage import HELD_AS, as_held, device_bytes
from tensorbroker_worker.tasks import Tasks, finish_all

# Up to this size, data is copied on the loop and travels with the submission that makes or needs it.
SMALL_BYTES = 2**20
# The loop copies a chunk itself, with helpers, in about the time of a slice. Handing it over took longer.
_CHUNK_BYTES = 2**23
_CHUNKS_IN_FLIGHT = 2
_SPARE_STAGING = 4


class Transfers:
    def __init__(self, gpu: native.Gpu, queue: Queue, pool: BufferPool, tasks: Tasks) -> None:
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

    @contextmanager
    def staging(self, size: int, usage: int) -> Iterator[native.Allocation]:
        allocation = self.borrow(size, usage)
        try:
            yield allocation
        finally:
            self.give_back(allocation, usage)

    async def upload(self, spec: Spec, *rows: Array) -> Buffer:
        """The tensor whose elements are those of equal arrays, one after another."""
        buffer = self._pool.acquire(self._pool.rounded(device_bytes(spec)))
        try:
            await self.fill(buffer, spec, rows)
        except Exception:
            buffer.release()
            raise
        return buffer

    async def fill(self, buffer: Buffer, spec: Spec, rows: Sequence[Array]) -> None:
        size, held = device_bytes(spec), HELD_AS[spec.dtype]
        sources = [row.reshape(-1) for row in rows]
        if size <= SMALL_BYTES:
            if size:
                self._gpu.write(
                    buffer.allocation, as_held(sources[0] if len(rows) == 1 else np.concatenate(sources))
                )
            return

        def pairs(target: Array, first: int) -> Iterator[tuple[Array, Array]]:
            while target.size:
                row, at = divmod(first, sources[0].size)
                piece = sources[row][at : at + target.size]
                yield target[: piece.size], as_held(piece) if spec.dtype == "bool" else piece
                target, first = target[piece.size :], first + piece.size

        async def send(start: int, length: int) -> None:
            with self.staging(length, native.OUTGOING) as staging:
                await self._queue.map_for_writing(staging, length)
                copy_all(pairs(np.frombuffer(staging.mapped(length), held), start // held.itemsize))
                staging.unmap()
                self._gpu.submit((), [(staging, 0, buffer.allocation, start, length)])

        await self._in_chunks(size, send)

    async def download(self, buffer: Buffer, spec: Spec, into: Array) -> None:
        held = HELD_AS[spec.dtype]
        flat = into.reshape(-1)

        async def fetch(start: int, length: int) -> None:
            with self.staging(length, native.READBACK) as staging:
                self._gpu.submit((), [(buffer.allocation, start, staging, 0, length)])
                await self._queue.track((staging, length))
                source = np.frombuffer(staging.mapped(length), held)
                copy_into(flat[start // held.itemsize :][: source.size], source)
                staging.unmap()

        await self._in_chunks(device_bytes(spec), fetch)

    def stack(self, rows: Sequence[Buffer], row: Spec) -> Buffer:
        size = device_bytes(row)
        whole = self._pool.acquire(self._pool.rounded(size * len(rows)))
        self._gpu.submit((), [(r.allocation, 0, whole.allocation, i * size, size) for i, r in enumerate(rows)])
        return whole

    def split(self, whole: Buffer, row: Spec, count: int) -> list[Buffer]:
        size = device_bytes(row)
        rows = self._pool.acquire_all([self._pool.rounded(size)] * count)
        self._gpu.submit((), [(whole.allocation, i * size, r.allocation, 0, size) for i, r in enumerate(rows)])
        return rows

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
