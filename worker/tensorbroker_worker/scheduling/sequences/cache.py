"""A decoder's memory: the KV cache, which grows and shrinks with its use, and the state between its graphs."""

import contextlib
from collections.abc import Iterator

import numpy as np

from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.compiler.packing.decoder import DRAWN, Decoder
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.scheduling.sequences.pages import Pages

_LEAST_PAGES = 64
_PAGE_TABLE_BYTES = 256  # that the host takes for each page, even of a model without attention
# The cache grows to keep prefixes that nobody is using until it has this part of the worker's memory.
_FOR_PREFIXES = 1 / 32


class Cache:
    """The worker pays for all of it, and each owner for the pages that its sequences have."""

    def __init__(self, memory: Memory, form: Decoder) -> None:
        self.pages = Pages()
        self._memory, self._specs = memory, (DRAWN, form.hidden)
        self._layers = [(memory.device or memory.host).kv_cache(*layer) for layer in form.layers]
        self._states: list[Value] = []
        self.operands = [Value(layer.page) for layer in form.layers]
        self.page_bytes = max(_PAGE_TABLE_BYTES, sum([layer.page_bytes for layer in self._layers]))
        self.most_pages = min([layer.most_pages for layer in self._layers], default=2**31)
        self.ceiling = self.most_pages  # of its growth. It is lowered when other work lacks room
        self.wanted_bytes = 0  # the room that its decoder waits for in line, to have one sequence's step
        self.is_waiting = False
        self.nbytes = 0  # what the worker is charged for it

    def bytes_with(self, pages: int) -> int:
        return pages * self.page_bytes + sum([spec.nbytes for spec in self._specs])

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """While its decoder waits for memory, no other may wait for it to make room: that could be a deadlock."""
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False

    def states(self) -> list[Value]:
        """New values for each run, since one that is read on the host would keep that copy."""
        return [Value(state.spec, state.host, state.buffer) for state in self._states]

    def should_grow(self, wanted: int) -> bool:
        pages, limit = self.pages, self._memory.quota.limit or 0
        keeps_prefixes = pages.capacity * self.page_bytes < limit * _FOR_PREFIXES
        return wanted > (len(pages.free) if keeps_prefixes else pages.available) and self._most() > pages.capacity

    async def grow(self, wanted: int) -> None:
        """To have so many more pages in use, if that leaves other models their part of the memory."""
        pages = self.pages
        await self.resize(min(max(_LEAST_PAGES, 2 * pages.capacity, len(pages.users) + wanted), self._most()))

    async def fit(self, pages: int) -> None:
        """One sequence may take more than the cache's usual part of the memory. Raises OutOfMemory."""
        quota, more = self._memory.quota, self.bytes_with(pages) - self.nbytes
        await self._memory.wait_for_room([(quota, more)])
        # Room to grow spares it a preemption at every page.
        spare = ((quota.limit or 0) - quota.used - more) // 8 // self.page_bytes
        await self.resize(pages + max(0, min(spare, pages // 4, self.ceiling - pages)))
        self.ceiling = max(self.ceiling, pages)

    def _most(self) -> int:
        """Half of what it has and what is free or idle. A growth copies it, so a small gain counts as none."""
        quota, capacity = self._memory.quota, self.pages.capacity
        room = (quota.limit or 0) - quota.used + quota.temporary + self._memory.idle_bytes
        room += capacity * self.page_bytes
        most = min(self.ceiling, room // 2 // self.page_bytes)
        return most if most > capacity + capacity // 8 else capacity

    def smaller(self) -> int | None:
        """A capacity to shrink to, if most of it has been without a user."""
        half, limit = self.pages.capacity // 2, self._memory.quota.limit or 0
        is_sparse = max(self.pages.users, default=0) < half // 2
        return half if is_sparse and half * self.page_bytes >= limit * _FOR_PREFIXES else None

    async def resize(self, capacity: int) -> None:
        """Raises OutOfMemory, and then has the capacity that it had."""
        pages = self.pages
        if capacity > self.most_pages:
            raise OutOfMemory(f"this device's buffers hold at most {self.most_pages:,} pages")
        while len(self._states) < len(self._specs):
            self._states.append(await self._zeros(self._specs[len(self._states)]))
        more = (capacity - pages.capacity) * self.page_bytes
        self._take(max(0, more))
        try:
            for layer in self._layers:
                await layer.resize(capacity)
        except MemoryError:
            self._give_back(max(0, more))
            pages.forget_from(capacity)  # the layers that have shrunk have lost those
            for layer in self._layers:
                await layer.resize(pages.capacity)
            raise
        finally:
            self._note_operands()
        self._give_back(max(0, -more))
        pages.resize(capacity)

    def release(self) -> None:
        """No sequence may be running. It does not wait, since other work may need the memory at once."""
        memory = self._memory
        self._give_back(self.nbytes)
        for layer in self._layers:
            memory.tasks.begin(layer.resize(0))
        while self._states:
            memory.discard(self._states.pop())
        self.pages.resize(0)
        self._note_operands()

    def _take(self, count: int) -> None:
        self._memory.quota.take(count)
        self.nbytes += count

    def _give_back(self, count: int) -> None:
        self._memory.quota.used -= count
        self.nbytes -= count

    async def _zeros(self, spec: Spec) -> Value:
        memory, zeros = self._memory, np.zeros(spec.shape, spec.dtype)
        self._take(spec.nbytes)
        if memory.device is None:
            return Value(spec, zeros)
        try:
            return Value(spec, buffer=await memory.device.upload(spec, zeros))
        except MemoryError:
            self._give_back(spec.nbytes)
            raise

    def _note_operands(self) -> None:
        for value, layer in zip(self.operands, self._layers):
            operand = layer.operand if self.pages.capacity or self._states else None
            value.host, value.buffer = (operand, None) if self._memory.device is None else (None, operand)
        self._memory.on_weight_move()
