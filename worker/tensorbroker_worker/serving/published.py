"""The worker's one copy of each published tensor. It is fetched when work needs it, and may be evicted again."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from tensorbroker_protocol.errors import Cancelled
from tensorbroker_protocol.host.keys import Keys
from tensorbroker_protocol.messages.objects import MayRead, Missing, StoreLink
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_worker.loop.tasks import Signal, finish_all
from tensorbroker_worker.scheduling.memory import Memory, Value, canonical

# An unused copy stays this many ticks, for the next client that names it.
_IDLE_TICKS = 60
_FETCHES_AT_ONCE = 4
_STREAMED_BYTES = 2**21


class Published:
    def __init__(self, memory: Memory, address: str, keys: Keys | None) -> None:
        self.absent: set[Value] = set()  # named, but not here
        self._memory = memory
        self._address = address
        self._keys = keys
        self._values: dict[tuple[str, Spec], Value] = {}
        self._users: Counter[Value] = Counter()
        self._idle_ticks: dict[Value, int] = {}  # of those with no user
        self._fetching: dict[Value, Signal[None]] = {}

    def acquire(self, digest: str, spec: Spec) -> Value:
        if (value := self._values.get((digest, spec))) is None:
            value = self._values[digest, spec] = Value(canonical(spec))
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
        self._memory.quota.admit(sum(value.spec.nbytes for value in values if value not in self._fetching))
        for start in range(0, len(values), _FETCHES_AT_ONCE):
            some = [value for value in values[start : start + _FETCHES_AT_ONCE] if value in self.absent]
            for value in some:
                if value not in self._fetching:
                    self._fetching[value] = self._memory.tasks.start(self._load(value))
            await finish_all([self._fetching[value] for value in some])

    def nbytes(self) -> int:
        return sum(value.nbytes for value in self._values.values())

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

    async def _load(self, value: Value) -> None:
        try:
            self._memory.quota.take(value.spec.nbytes)
            value.nbytes = value.spec.nbytes
            value.host = await self._memory.tasks.in_thread(self._fetch, value.digest, value.spec)
            device = self._memory.device
            # A large model would otherwise be on the host as a whole first.
            if device is not None and value.nbytes >= _STREAMED_BYTES and device.holds(value.spec):
                with contextlib.suppress(MemoryError):  # which the work that needs it there reports
                    await self._memory.on_device(value)
            self.absent.remove(value)
        except Exception:
            self._evict(value)
            raise
        finally:
            del self._fetching[value]

    def _fetch(self, digest: str, spec: Spec) -> Array:
        array = np.empty(spec.shape, spec.dtype)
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
