"""All of a key's sessions draw on one quota and one weight, so opening more of them gains nothing."""

from collections.abc import Callable
from time import monotonic

from tensorbroker_protocol.messages.control import Principal
from tensorbroker_worker.scheduling.memory import Quota
from tensorbroker_worker.scheduling.shares import Share

# A session that has done no work for this long leaves its part of the weight to the key's others.
_IDLE_SECONDS = 0.05


class Account:
    """One key's standing on this worker."""

    def __init__(self, principal: Principal) -> None:
        self.principal = principal
        self.quota = Quota(principal.memory_limit, f"the key {principal.name}")
        self.sessions = 0
        self._working: dict[KeyShare, float] = {}  # when each was last charged
        self._asked = 0.0  # the sum of their weights
        self._next_review = 0.0

    def renew(self, principal: Principal) -> None:
        self.principal, self.quota.limit = principal, principal.memory_limit

    def weight_of(self, share: "KeyShare", now: float) -> float:
        """The part of the key's weight that goes to a session which is working now."""
        if now >= self._next_review:
            self._next_review = now + _IDLE_SECONDS
            self._working = {s: at for s, at in self._working.items() if now - at < _IDLE_SECONDS or s.busy()}
            self._asked = sum(s.asked for s in self._working)
        if share not in self._working:
            self._asked += share.asked
        self._working[share] = now
        # Sessions that together ask for less than 1 want to give way to others.
        return self.principal.weight * share.asked / max(1.0, self._asked)


class KeyShare(Share):
    __slots__ = ("_account", "asked", "busy")

    def __init__(self, account: Account, asked: float, busy: Callable[[], bool]) -> None:
        super().__init__(asked)
        self.asked = asked
        self.busy = busy
        self._account = account

    def charge(self, seconds: float) -> None:
        self.weight = self._account.weight_of(self, monotonic())
        super().charge(seconds)


class KeyQuota(Quota):
    """A session's own quota, whose bytes count against its key's too."""

    def __init__(self, account: Account, limit: int | None) -> None:
        self._account = account
        self._own = Quota(limit, "this client")

    @property
    def used(self) -> int:
        return self._own.used

    @used.setter
    def used(self, count: int) -> None:
        self._account.quota.used += count - self._own.used
        self._own.used = count

    @property
    def temporary(self) -> int:
        return self._own.temporary

    @temporary.setter
    def temporary(self, count: int) -> None:
        self._account.quota.temporary += count - self._own.temporary
        self._own.temporary = count

    def may_gain_room(self, count: int) -> bool:
        return any(quota.may_gain_room(count) for quota in (self._own, self._account.quota))

    @property
    def limit(self) -> int | None:
        """What is safe even if all of the key's sessions are in one batch. `take` is exact."""
        key, own = self._account.quota, self._own
        if key.limit is None:
            return own.limit
        safe = own.used + (key.limit - key.used) // max(1, self._account.sessions)
        return safe if own.limit is None else min(safe, own.limit)

    @limit.setter
    def limit(self, limit: int | None) -> None:
        self._own.limit = limit

    def take(self, count: int) -> None:
        self._account.quota.take(count)
        try:
            self._own.take(count)
        except MemoryError:
            self._account.quota.used -= count
            raise
