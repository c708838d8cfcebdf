"""Device memory, recycled. A new buffer costs an allocation and a pass of zeros."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from itertools import count
from operator import attrgetter

from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.host.sizes import format_size, size_class
from tensorbroker_worker.backends.wgpu.runtime import native

# Every buffer slows submissions down. More than this many are kept free only once as many have been in use.
_FREE_BUFFERS = 4096
_is_free = attrgetter("is_free")


class Buffer:
    __slots__ = ("allocation", "is_free", "is_packed", "number", "pool", "size")
    offset = 0

    def __init__(self, pool: "BufferPool", allocation: native.Allocation, number: int) -> None:
        self.pool = pool
        self.allocation = allocation
        self.size = allocation.size
        self.is_free = self.is_packed = False
        self.number = number  # never reused, so it can key a bind group

    def release(self) -> None:
        """Safe once the last use is submitted, since the queue keeps its order."""
        self.is_packed = False
        self.pool.take_back(self)


class BufferPool:
    def __init__(self, gpu: native.Gpu, limit: int, largest: int, relieve: Callable[[int], None]) -> None:
        self.limit = limit
        self.used_bytes = self.free_bytes = self.free_count = self.acquired = 0
        self.most_buffers = self._buffers = 0  # at any time, and now
        self._most_free = _FREE_BUFFERS
        self.relieve = relieve
        self._gpu = gpu
        self._largest = largest
        self._free: dict[int, dict[Buffer, None]] = {}  # by size; the size that was freed longest ago is first
        self._numbers = count()
        self._lent: Sequence[Buffer] = ()  # in use, but listed and counted as free until `settle`

    def rounded(self, size: int) -> int:
        return min(size_class(size), self._largest)

    def acquire(self, size: int) -> Buffer:
        """`size` is already rounded."""
        self.settle()
        self.acquired += 1
        if size in self._free:
            buffer = self._remove(size)
        else:
            buffer = Buffer(self, self._allocate(size), next(self._numbers))
            self._buffers += 1
            self.most_buffers = max(self.most_buffers, self._buffers)
            self._most_free = max(self._most_free, self._buffers - self.free_count)
        self.used_bytes += size
        return buffer

    def acquire_all(self, sizes: Iterable[int]) -> list[Buffer]:
        buffers: list[Buffer] = []
        try:
            for size in sizes:
                buffers.append(self.acquire(size))
        except OutOfMemory:
            for buffer in buffers:
                buffer.release()
            raise
        return buffers

    def are_free(self, buffers: list[Buffer]) -> bool:
        self.settle()
        return all(map(_is_free, buffers))

    def acquire_again(self, buffers: list[Buffer]) -> list[Buffer]:
        """Buffers of the same sizes, and the very same where they are free, so their bind groups are ready.

        If all are free it is the same list. That mostly comes back before any other use of the pool, and then
        has cost no bookkeeping.
        """
        self.settle()
        self.acquired += 1
        if all(map(_is_free, buffers)):
            self._lent = buffers
            return buffers
        self._lent = free = list(filter(_is_free, buffers))
        self.settle()
        kept = set(free)
        try:
            others = iter(self.acquire_all([buffer.size for buffer in buffers if buffer not in kept]))
        except OutOfMemory:
            for buffer in free:
                buffer.release()
            raise
        return [buffer if buffer in kept else next(others) for buffer in buffers]

    def release_all(self, buffers: list[Buffer], kept: Sequence[Buffer | None]) -> None:
        """All but those that are kept."""
        if buffers is self._lent and not any(kept):
            self._lent = ()
            return
        self.settle()
        retained = set(kept)
        for buffer in reversed(buffers):
            if buffer not in retained:
                buffer.release()

    def settle(self) -> None:
        """Bring the lists and the counts up to date."""
        for buffer in self._lent:
            self.used_bytes += self._remove(buffer.size, buffer).size
        self._lent = ()

    async def stock(self, sizes: Iterable[int], pause: Callable[[], Awaitable[None]]) -> None:
        """Leave buffers of these sizes free, with a pause after each one that has to be made."""
        buffers: list[Buffer] = []
        try:
            for size in sizes:
                self.settle()
                is_new = size not in self._free
                buffers.append(self.acquire(size))
                if is_new:
                    await pause()
        finally:
            for buffer in reversed(buffers):
                self._add(buffer)

    def take_back(self, buffer: Buffer) -> None:
        self._add(buffer)
        if self.free_bytes > self.limit // 2 or self.free_count > self._most_free:
            self.trim(self.limit // 2)

    def trim(self, keep_bytes: int) -> None:
        self.settle()
        while self._free and (self.free_bytes > keep_bytes or self.free_count > self._most_free):
            self._gpu.destroy(self._remove(next(iter(self._free))).allocation)
            self._buffers -= 1

    def _add(self, buffer: Buffer) -> None:
        self._free[buffer.size] = spare = self._free.pop(buffer.size, {})
        spare[buffer], buffer.is_free = None, True
        self.used_bytes -= buffer.size
        self.free_bytes += buffer.size
        self.free_count += 1

    def _remove(self, size: int, buffer: Buffer | None = None) -> Buffer:
        spare = self._free[size]
        if buffer is None:
            buffer, _ = spare.popitem()
        else:
            del spare[buffer]
        if not spare:
            del self._free[size]
        buffer.is_free = False
        self.free_bytes -= size
        self.free_count -= 1
        return buffer

    def _allocate(self, size: int) -> native.Allocation:
        if self.used_bytes + size > self.limit:
            self.relieve(self.used_bytes + size - self.limit)
        cause = f"the worker's memory_limit is {format_size(self.limit)}"
        if self.used_bytes + size <= self.limit:
            self.trim(self.limit - self.used_bytes - size)
            try:
                return self._gpu.allocate(size, native.STORAGE)
            except native.GPUError:
                self.relieve(size)
                self.trim(0)
                self._gpu.reclaim()
            try:
                return self._gpu.allocate(size, native.STORAGE)
            except native.GPUError:
                cause = "the driver has no more to give"
        raise OutOfMemory(
            f"the work needs {format_size(size)} more on the GPU, where tensors take "
            f"{format_size(self.used_bytes)}, and {cause}. Drop some tensors, or work in smaller pieces."
        )
