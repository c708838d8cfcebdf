"""Which weights are on the worker when not all fit: idle ones are evicted, and busy models take turns.

Work that has started pins its weights. A model that has no room beside those waits in line, and so does a decoder
that has none for one sequence's pages. For the first in line, KV caches shrink. If that is not enough, the models
that have been here longest take no new work until it has come.
"""

from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from math import inf
from time import perf_counter
from weakref import WeakKeyDictionary, WeakSet

from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.sequences.decoder import Decoder
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.session import Session
from tensorbroker_worker.serving.work import CallWork, Work

# A busy model stays this many times as long as it took to bring, so that most of the time goes to computing.
_STAY = 3
# Of the worker's memory, this part is left for temporaries while other models are busy.
_HEADROOM = 1 / 16
# Weights that nothing has used for this long count as room that a KV cache may grow into.
_IDLE_SECONDS = 2

User = Work | Decoder


class _Turn(Signal[None]):
    """It is set when its users, which all read the same weights, may have them."""

    def __init__(self) -> None:
        super().__init__()
        self.users: set[User] = set()


class Residency:
    def __init__(self, memory: Memory, published: Published) -> None:
        self.sessions: WeakSet[Session] = WeakSet()  # with those that have ended, whose work may still run
        self.decoders: dict[Hashable, Decoder] = {}
        self._memory, self._published = memory, published
        self._line: dict[Model | Work, _Turn] = {}
        self._leaving: WeakSet[Model] = WeakSet()
        self._stays_until: WeakKeyDictionary[Model | Work, float] = WeakKeyDictionary()
        memory.quota.relieve = lambda count: self._relieve(count, lambda value: value.nbytes)
        memory.ask_decoders = self._ask_decoders
        if memory.device is not None:
            memory.device.relieve = lambda count: self._relieve(count, _bytes_on_device)

    def load(self, user: User) -> Awaitable[None] | None:
        """Bring the published tensors that it reads. None if it can go on at once."""
        is_lacking = self._published.absent and self._published.lacking(_read_by(user))
        wants_pages = isinstance(user, Decoder) and user.cache.wanted_bytes
        return self._load(user) if is_lacking or wants_pages or _reader(user) in self._leaving else None

    def fits_alone(self, decoder: Decoder) -> bool:
        return _size(_read_by(decoder)) + _cache_bytes([decoder]) <= self._room()

    def tick(self) -> None:
        self._memory.idle_bytes = self._idle_bytes() if self.decoders else 0
        self._memory.wake_waiting()

    def _idle_bytes(self) -> int:
        since = perf_counter() - _IDLE_SECONDS
        recent = [value for value, time in self._last_used().items() if time > since and value.digest]
        return self._published.nbytes() - sum([value.nbytes for value in recent])

    async def _load(self, user: User) -> None:
        reader, values = _reader(user), _read_by(user)
        self._memory.wake_waiting()  # since others may be waiting for this user to stop
        if (turn := self._line.get(reader)) is None:
            before = next(reversed(self._line.values()), None)
            turn = self._line[reader] = _Turn()
            self._memory.tasks.ready.append(self._make_room(reader, values, before))
        turn.users.add(user)
        await turn
        if lacking := self._published.lacking(values):
            started, self._stays_until[reader] = perf_counter(), inf
            try:
                await self._published.load(lacking)
            finally:
                self._stays_until[reader] = (now := perf_counter()) + _STAY * (now - started)
                self._memory.wake_waiting()

    async def _make_room(self, reader: Model | Work, values: Collection[Value], before: _Turn | None) -> None:
        if before is not None:
            await before
        while self._must_wait(set(values), _cache_bytes(self._line[reader].users)):
            await self._memory.given_back()
        self._leaving.clear()
        self._line.pop(reader).set()

    def _must_wait(self, values: set[Value], cache_bytes: int) -> bool:
        """If so, it has asked others to make room. It does not wait for room that cannot come."""
        if _size(values) > (room := self._room() - cache_bytes):
            return False
        room -= int(_HEADROOM * (self._memory.quota.limit or 0))
        active = self._active()
        decoders = [user for user in active if isinstance(user, Decoder)]
        others = {_reader(user): _read_by(user) for user in active}
        others = {reader: own for reader, own in others.items() if not values.issuperset(_published(own))}
        others |= {decoder.model: _read_by(decoder) for decoder in decoders}

        def fits(with_caches: bool) -> bool:
            caches = _cache_bytes([decoder for decoder in decoders if with_caches and decoder.model in others])
            return _size(values.union(*others.values())) + caches <= room

        if fits(with_caches=True):
            return False
        if (weights_fit := fits(with_caches=False)) and _give_way(decoders):
            return True
        must_wait, now = bool(others), perf_counter()
        for reader in sorted(others, key=lambda reader: self._stays_until.get(reader, 0)):
            if fits(with_caches=weights_fit) or self._stays_until.get(reader, 0) > now:
                break
            del others[reader]
            if isinstance(reader, Model):
                reader.loaded_at = -1  # so that its next call asks
                self._leaving.add(reader)
        return must_wait

    def _room(self) -> int:
        """What there would be with no weights, no KV caches and no work under way."""
        quota, caches = self._memory.quota, sum([decoder.cache.nbytes for decoder in self.decoders.values()])
        return (quota.limit or 0) - (quota.used - quota.temporary - self._published.nbytes() - caches)

    def _ask_decoders(self, count: int, is_for_client: bool) -> bool:
        """For a tensor or for temporaries, busy decoders shrink, or else go in line. True if any will.

        No decoder waits for a client's work that has yet to start, so that may wait for one that is waiting too.
        """
        quota = self._memory.quota
        if not self.decoders or quota.has_room(count - quota.temporary):
            return False
        active = self._active()
        decoders = [user for user in active if isinstance(user, Decoder)]
        decoders = [decoder for decoder in decoders if is_for_client or not decoder.cache.is_waiting]
        pinned = {value for user in active if user not in decoders for value in _read_by(user)}
        if count + _size(pinned) > self._room():
            return False
        if not _give_way(decoders):
            self._leaving.update([decoder.model for decoder in decoders])
        return bool(decoders)

    def _in_line(self) -> set[User]:
        return {user for turn in self._line.values() for user in turn.users}

    def _active(self) -> list[User]:
        """Whatever has started, and is not waiting in line."""
        works = [work for one in self.sessions for work in (*one.order.work, *one.stateless) if work.started]
        waiting = self._in_line()
        users: list[User] = [*works, *[decoder for decoder in self.decoders.values() if decoder.is_busy]]
        return [user for user in users if user not in waiting]

    def _last_used(self) -> dict[Value, float]:
        """Infinity for the pinned."""
        models = {model for session in self.sessions for model in session.handles.models.values()}
        models.update([decoder.model for decoder in self.decoders.values()])
        uses: list[tuple[float, Iterable[Value]]] = [(x.last_used, x.weights.values()) for x in models]
        uses += [(session.last_used, session.tensors.by_id.values()) for session in self.sessions]
        uses += [(inf, values) for values in {_reader(user): _read_by(user) for user in self._active()}.values()]
        return {value: time for time, values in sorted(uses, key=lambda use: use[0]) for value in values}

    def _relieve(self, count: int, size: Callable[[Value], int]) -> None:
        """Free idle KV caches, then the weights used longest ago, and last the caches of decoders in line."""
        count = _release([decoder for decoder in self.decoders.values() if not decoder.is_busy], count)
        if count > 0 and not self._evict(count, size):
            self._evict(_release([user for user in self._in_line() if isinstance(user, Decoder)], count), size)

    def _evict(self, count: int, size: Callable[[Value], int]) -> bool:
        """False if there are too few idle weights, which then all stay."""
        before = self._published.nbytes()
        self._published.relieve(count, size, self._last_used())
        evicted = before - self._published.nbytes()
        self._memory.idle_bytes = max(0, self._memory.idle_bytes - evicted)
        return evicted > 0


def _release(decoders: Iterable[Decoder], count: int) -> int:
    """Free their caches until so many bytes are free. Returns how many are still lacking."""
    for decoder in decoders:
        if count > 0 and decoder.cache.nbytes:
            count -= decoder.cache.nbytes
            decoder.release_cache()
    return count


def _give_way(decoders: Iterable[Decoder]) -> bool:
    """Each is asked. True if any will."""
    return True in [decoder.give_way() for decoder in decoders if not decoder.cache.is_waiting]


def _cache_bytes(users: Iterable[User]) -> int:
    return sum([max(x.cache.nbytes, x.cache.wanted_bytes) for x in users if isinstance(x, Decoder)])


def _reader(user: User) -> Model | Work:
    """What stands for all users of the same weights."""
    return user.model if isinstance(user, CallWork | Decoder) else user


def _read_by(user: User) -> Collection[Value]:
    return user.model.weights.values() if isinstance(user, CallWork | Decoder) else user.held


def _published(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.digest is not None]


def _size(values: Iterable[Value]) -> int:
    return sum([value.spec.nbytes for value in _published(values)])


def _bytes_on_device(value: Value) -> int:
    return value.buffer.size if value.buffer else 0
