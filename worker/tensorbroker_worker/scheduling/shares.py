"""Who goes next. It keeps no clock and does no I/O: the caller says which lanes are free."""

from collections.abc import Callable, Collection, Container
from math import inf
from operator import attrgetter
from typing import Generic, TypeVar

from tensorbroker_worker.backends.interface import Lane

T = TypeVar("T")

# A client that was away comes back this far behind the others, so that a small request goes before a flood.
HEAD_START_SECONDS = 0.005
weighted_seconds = attrgetter("weighted_seconds")
_ON_DEVICE = (Lane.DEVICE, Lane.MODELS)


class Share:
    """One client's account. `weighted_seconds` is its virtual time: it grows by seconds of work over weight."""

    __slots__ = ("seconds", "weight", "weighted_seconds")

    def __init__(self, weight: float) -> None:
        self.weight = weight
        self.weighted_seconds = 0.0
        self.seconds = 0.0

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        self.weighted_seconds += seconds / self.weight


class Scheduler(Generic[T]):
    """Weighted fair queueing: of the tickets for a free lane, that of the client with the least virtual time goes.

    A client may hold several tickets, which go in order. A batch's ticket is held by all of its callers.

    Left alone, a card's streams would each get the same time, whatever their clients' weights. So a client may
    overtake work that is running on another stream only while it is not far ahead of that work's client.
    `least_served_rival` gives the least virtual time among the clients that a new slice would overtake.
    """

    def __init__(self, least_served_rival: Callable[[], float] = lambda: inf) -> None:
        self.waiting: dict[T, tuple[Lane, list[Share]]] = {}
        self.sole: Share | None = None  # the client that has the worker to itself
        self.trials: set[T] = set()  # tickets that go even then, since that client's plan may wait for them
        self.in_long_op: set[Share] = set()
        self._least_served_rival = least_served_rival
        self._virtual_time = 0.0  # the greatest with which a client has started a slice

    def ask(self, share: Share, lane: Lane, ticket: T) -> None:
        self._limit_head_start(share)
        if ticket in self.waiting:
            self.waiting[ticket][1].append(share)
        else:
            self.waiting[ticket] = (lane, [share])

    def least_served(self, shares: Collection[Share]) -> Share:
        """Of clients that have come with work."""
        if (least := min(shares, key=weighted_seconds)).weighted_seconds < self._virtual_time - HEAD_START_SECONDS:
            for share in shares:
                self._limit_head_start(share)
        return least

    def withdraw(self, ticket: T) -> bool:
        return self.waiting.pop(ticket, None) is not None

    def uncontested(self, share: Share, lane: Lane) -> bool:
        """Take a turn without asking, if no one else wants one."""
        if self.waiting or self.sole is not None or self._is_too_far_ahead(share, lane):
            return False
        self._limit_head_start(share)
        self._start(share, lane)
        return True

    def pick(self, free: Container[Lane]) -> T | None:
        chosen: tuple[T, Lane, Share] | None = None
        least = inf
        free = {lane for lane in Lane if lane in free} if len(self.waiting) > len(Lane) else free
        for ticket, (lane, shares) in self.waiting.items():
            if lane is not Lane.ALONE and lane not in free:
                continue
            share = min(shares, key=weighted_seconds)
            if share.weighted_seconds < least and self._may_start(share, lane, ticket):
                chosen, least = (ticket, lane, share), share.weighted_seconds
        # Once it is the turn of a client that must be alone, no other starts, so the lanes drain.
        if chosen is None or chosen[1] not in free:
            return None
        ticket, lane, share = chosen
        del self.waiting[ticket]
        self._start(share, lane)
        if lane is Lane.ALONE:
            self.sole = share
        return ticket

    def leave(self) -> None:
        """The client that had the worker to itself has finished."""
        self.sole = None

    def _may_start(self, share: Share, lane: Lane, ticket: T) -> bool:
        if self.sole not in (None, share) and ticket not in self.trials:
            return False
        if (lane is Lane.LONG and share in self.in_long_op) or (lane is Lane.ALONE and self.sole is not None):
            return False
        return not self._is_too_far_ahead(share, lane)

    def _is_too_far_ahead(self, share: Share, lane: Lane) -> bool:
        return lane in _ON_DEVICE and share.weighted_seconds > self._least_served_rival() + HEAD_START_SECONDS

    def _limit_head_start(self, share: Share) -> None:
        """A client cannot save up the time for which it was idle."""
        if share.weighted_seconds < (least := self._virtual_time - HEAD_START_SECONDS):
            share.weighted_seconds = least

    def _start(self, share: Share, lane: Lane) -> None:
        """Inline work and long ops run beside the rest, so their clients do not set the others' time."""
        if share.weighted_seconds > self._virtual_time and lane is not Lane.INLINE and lane is not Lane.LONG:
            self._virtual_time = share.weighted_seconds
