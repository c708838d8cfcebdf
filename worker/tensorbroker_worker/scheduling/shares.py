"""Who goes next. It keeps no clock and does no I/O: the caller says which lanes are free."""

from collections.abc import Container
from operator import attrgetter
from typing import Generic, TypeVar

from tensorbroker_worker.backends.interface import Lane

T = TypeVar("T")

# A client that was away may be this far behind the others, so a small request goes before a flood.
HEAD_START_SECONDS = 0.005
_spent = attrgetter("spent")


class Share:
    """One client's account. `spent` is seconds of work over weight, on a scale that all clients share."""

    __slots__ = ("seconds", "spent", "weight")

    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.spent = 0.0
        self.seconds = 0.0

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        self.spent += seconds / self.weight


class Scheduler(Generic[T]):
    """Weighted fair queueing: of the tickets for a free lane, that of whoever has spent least goes.

    A client may hold several tickets, which go in order. A batch's ticket has several references.
    """

    def __init__(self) -> None:
        self.waiting: dict[T, tuple[Lane, list[Share]]] = {}
        self.sole: Share | None = None
        self.at_length: set[Share] = set()  # those in the long lane
        self._level = 0.0

    def ask(self, share: Share, lane: Lane, ticket: T) -> None:
        self._catch_up(share)
        if ticket in self.waiting:
            self.waiting[ticket][1].append(share)
        else:
            self.waiting[ticket] = (lane, [share])

    def withdraw(self, ticket: T) -> bool:
        return self.waiting.pop(ticket, None) is not None

    def uncontested(self, share: Share, lane: Lane) -> bool:
        """Take a turn without asking, if no one else wants one."""
        if self.waiting or self.sole is not None:
            return False
        self._catch_up(share)
        self._advance(share, lane)
        return True

    def pick(self, free: Container[Lane]) -> T | None:
        chosen: tuple[T, Lane, Share] | None = None
        free = {lane for lane in Lane if lane in free} if len(self.waiting) > len(Lane) else free
        for ticket, (lane, shares) in self.waiting.items():
            if lane is Lane.ALONE or lane in free:
                share = min(shares, key=_spent)
                if lane is Lane.LONG and share in self.at_length:
                    continue
                if self.sole in (None, share) and (chosen is None or share.spent < chosen[2].spent):
                    chosen = (ticket, lane, share)
        # Once it is the turn of a client that must be alone, no other starts, so the lanes drain.
        if chosen is None or chosen[1] not in free:
            return None
        ticket, lane, share = chosen
        del self.waiting[ticket]
        self._advance(share, lane)
        if lane is Lane.ALONE:
            self.sole = share
        return ticket

    def leave(self) -> None:
        self.sole = None

    def _catch_up(self, share: Share) -> None:
        if share.spent < (least := self._level - HEAD_START_SECONDS):
            share.spent = least

    def _advance(self, share: Share, lane: Lane) -> None:
        if share.spent > self._level and lane is not Lane.INLINE and lane is not Lane.LONG:
            self._level = share.spent
