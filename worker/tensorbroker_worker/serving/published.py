"""The worker's one copy of each published tensor. It is fetched when work needs it, and may be evicted again."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tensorbroker_protocol.errors import Cancelled
from tensorbroker_protocol.host.keys import Keys
from tensorbroker_protocol.host.linux import usable_cores
from tensorbroker_protocol.messages.objects import MayRead, Missing, StoreLink
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.tensor_files import TensorFile, path_of
from tensorbroker_worker.loop.tasks import Signal, finish_all
from tensorbroker_worker.scheduling.memory import Memory, Value

# An unused copy stays this many ticks, for the next client that names it.
_IDLE_TICKS = 60
# Checking a digest is the slowest part of a fetch, and only one core can do it for each tensor.
_FETCHES_AT_ONCE = min(12, max(4, usable_cores() * 3 // 4))
_STREAMED_BYTES = 2**21


class Published:
    def __init__(self, memory: Memory, address: str, keys: Keys | None, folder: Path | None = None) -> None:
        """`folder` is the store's, if that is on this host."""
        self.absent: set[Value] = set()  # named, but not here
        self._memory = memory
        self._address = address
        self._keys = keys
        self._folder = folder
        self._values: dict[tuple[str, Spec], Value] = {}
        self._users: Counter[Value] = Counter()
        self._idle_ticks: dict[Value, int] = {}  # of those with no user
        self._fetching: dict[Value, Signal[None]] = {}

    def acquire(self, digest: str, spec: Spec) -> Value:
        if (value := self._values.get((digest, spec))) is None:
            value = self._values[digest, spec] = Value(spec)
            value.digest = digest
            self.absent.add(value)
        self._users[value] += 1
        self._idle_ticks.pop(value, None)
        return value

    async def withheld(self, key: bytes, digests: Collection[str]) -> Collection[str]:
        """Those that the key has no right to. A copy that is here must not serve whoever knows its digest."""
        return await self._memory.tasks.in_thread(self._ask_withheld, key, tuple(digests))

    def release(self, value: Value) -> None:
        self._users[value] -= 1
        if not self._users[value]:
            del self._users[value]
            self._idle_ticks[value] = 0

    def lacking(self, values: Iterable[Value]) -> list[Value]:
        return list(dict.fromkeys(filter(self.absent.__contains__, values)))

    async def load(self, values: Sequence[Value]) -> None:
        """For work that has started, which keeps them from being evicted."""
        needed = sum(value.spec.nbytes for value in values if value not in self._fetching)
        self._memory.quota.admit(needed - self._memory.quota.temporary)  # so that a model too large fails at once
        # The largest go first, so that no long fetch is left to run alone at the end.
        waiting = sorted(values, key=lambda value: value.spec.nbytes)
        tasks, uploads = self._memory.tasks, list[Signal[None]]()

        async def load_some() -> None:
            try:
                while waiting:
                    if (value := waiting.pop()) in self.absent:
                        if value not in self._fetching:
                            self._fetching[value] = tasks.start(self._load(value, uploads))
                        await self._fetching[value]
            finally:
                waiting.clear()

        await finish_all([tasks.start(load_some()) for _ in waiting[:_FETCHES_AT_ONCE]])

    def nbytes(self) -> int:
        return sum(value.nbytes for value in self._values.values())

    def resident(self) -> list[str]:
        return [digest for (digest, _), value in self._values.items() if value not in self.absent]

    def tick(self) -> None:
        for value in list(self._idle_ticks):
            self._idle_ticks[value] += 1
            if self._idle_ticks[value] >= _IDLE_TICKS or value in self.absent:
                self._evict(value)
                del self._idle_ticks[value], self._values[value.digest or "", value.spec]
                self.absent.remove(value)

    def relieve(self, count: int, size: Callable[[Value], int], last_used: Mapping[Value, float]) -> None:
        """Free this many bytes by evicting those used longest ago, or none if that cannot be done.

        Those that running work needs were last used at infinity.
        """
        spare = [value for value in self._values.values() if size(value) and value not in self.absent]
        spare = [value for value in spare if last_used.get(value, 0) < float("inf")]
        if sum(map(size, spare)) >= count:
            for value in sorted(spare, key=lambda value: last_used.get(value, 0)):
                if count > 0:
                    count -= size(value)
                    self._evict(value)

    def _evict(self, value: Value) -> None:
        self._memory.quota.used -= value.nbytes
        value.nbytes = 0
        self._memory.discard(value)
        self.absent.add(value)

    async def _load(self, value: Value, uploads: list[Signal[None]]) -> None:
        try:
            await self._memory.wait_for_room([(self._memory.quota, value.spec.nbytes)])
            self._memory.quota.take(value.spec.nbytes)
            value.nbytes = value.spec.nbytes
            value.host = await self._memory.tasks.in_thread(self._fetch, value.digest, value.spec)
            device = self._memory.device
            # A large model would otherwise be on the host as a whole first.
            if device is not None and value.nbytes >= _STREAMED_BYTES and device.holds(value.spec):
                await self._upload(value, uploads)
            self.absent.remove(value)
        except Exception:
            self._evict(value)
            raise
        finally:
            del self._fetching[value]

    async def _upload(self, value: Value, uploads: list[Signal[None]]) -> None:
        """After the earlier `uploads`. Several at once would be no faster, and would each need staging memory."""
        uploads.append(done := Signal[None]())
        try:
            if len(uploads) > 1:
                await uploads[-2]
            with contextlib.suppress(MemoryError):  # which the work that needs it there reports
                await self._memory.on_device(value)
        finally:
            done.set()

    def _fetch(self, digest: str, spec: Spec) -> Array:
        array = np.empty(spec.shape, spec.dtype)
        if self._folder is not None:
            # If the file is missing or damaged, the store says which, and deletes a damaged one.
            with contextlib.suppress(OSError, ValueError), TensorFile(path_of(self._folder, digest)) as file:
                if file.fills(digest, spec, array):
                    return array
        with self._store() as link:
            link.get(digest, spec, array)
        return array

    def _ask_withheld(self, key: bytes, digests: tuple[str, ...]) -> set[str]:
        with self._store() as link:
            answer: Missing = link.ask(MayRead(key, digests))
        return set(answer.digests)

    @contextlib.contextmanager
    def _store(self) -> Iterator[StoreLink]:
        try:
            with StoreLink(self._address, self._keys) as link:
                yield link
        except ConnectionError:
            raise Cancelled("the pool's store went away while a published tensor was fetched") from None
