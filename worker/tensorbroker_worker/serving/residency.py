"""Which weights are on the worker when not all fit: idle ones are evicted, and busy models take turns.

Work that has started pins its weights. A model that has no room beside those waits in line. For the first in line,
KV caches shrink. If that is not enough, the models that have been here longest take no new work until it has come.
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
        self._leaving: set[Model | Work] = set()
        self._stays_until: WeakKeyDictionary[Model | Work, float] = WeakKeyDictionary()
        memory.quota.relieve = lambda count: self._relieve(count, lambda value: value.nbytes)
        if memory.device is not None:
            memory.device.relieve = lambda count: self._relieve(count, _bytes_on_device)

    def load(self, user: User) -> Awaitable[None] | None:
        """Bring the published tensors that it reads. None if it can go on at once."""
        if _reader(user) in self._leaving or (self._published.absent and self._published.lacking(_read_by(user))):
            return self._load(user)
        return None

    def tick(self) -> None:
        idle, last_used = perf_counter() - _IDLE_SECONDS, self._last_used() if self.decoders else {}
        recent = sum([value.nbytes for value, time in last_used.items() if time > idle and value.digest])
        self._memory.idle_bytes = self._published.nbytes() - recent if self.decoders else 0
        self._memory.wake_waiting()

    async def _load(self, user: User) -> None:
        reader, values = _reader(user), _read_by(user)
        if (turn := self._line.get(reader)) is None:
            before = next(reversed(self._line.values()), None)
            turn = self._line[reader] = _Turn()
            turn.users.add(user)
            self._memory.tasks.begin(self._make_room(reader, values, before))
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
        while self._published.lacking(values) and self._must_wait(set(values)):
            await self._memory.given_back()
        self._leaving.clear()
        self._line.pop(reader).set()

    def _must_wait(self, values: set[Value]) -> bool:
        """If so, it has asked others to make room. It does not wait for room that cannot come."""
        quota, active = self._memory.quota, self._active()
        others = {_reader(user): _read_by(user) for user in active}
        others = {reader: own for reader, own in others.items() if not values.issuperset(_published(own))}
        caches = sum([decoder.cache.nbytes for decoder in self.decoders.values()])
        room = (quota.limit or 0) - (quota.used - quota.temporary - self._published.nbytes() - caches)
        if _size(values) > room:
            return False
        room -= int(_HEADROOM * (quota.limit or 0))
        room -= sum([decoder.cache.nbytes for decoder in self.decoders.values() if decoder.is_busy])

        def fits() -> bool:
            return _size(values.union(*others.values())) <= room

        if fits():
            return False
        if any([user.give_way() for user in active if isinstance(user, Decoder)]):  # noqa: C419, since each must
            return True
        must_wait, now = bool(others), perf_counter()
        for reader in sorted(others, key=lambda reader: self._stays_until.get(reader, 0)):
            if fits() or self._stays_until.get(reader, 0) > now:
                break
            del others[reader]
            if isinstance(reader, Model):
                reader.loaded_at = -1  # so that its next call asks
                self._leaving.add(reader)
        return must_wait

    def _active(self) -> list[User]:
        """Whatever has started, and is not waiting in line."""
        works = [work for one in self.sessions for work in (*one.order.work, *one.stateless) if work.started]
        waiting = set().union(*[turn.users for turn in self._line.values()])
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
        """Free idle KV caches, and then published copies, first those that were used longest ago."""
        for decoder in self.decoders.values():
            if count > 0 and not decoder.is_busy:
                count -= decoder.cache.nbytes
                decoder.cache.release()
        if count > 0:
            self._published.relieve(count, size, self._last_used())
            self._memory.idle_bytes = max(0, self._memory.idle_bytes - count)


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
