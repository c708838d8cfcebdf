"""Wakes the waiters of an event loop whose time is up, or whose answers have come.

Those that are due in the same few milliseconds share a timer. One each would be three more objects for the garbage
collector to visit, and under overload thousands wait.
"""

import contextlib
from collections import defaultdict
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

_TICK_SECONDS = 0.005


class Alarm:
    """It is spent once it has no waiters."""

    def __init__(self, loop: "AbstractEventLoop", when: float) -> None:
        self.waiters: set[Future[None]] = set()
        self._timer = loop.call_at(when, self._ring)

    def remove(self, waiter: "Future[None]") -> None:
        self.waiters.discard(waiter)
        if not self.waiters:
            self._timer.cancel()

    def _ring(self) -> None:
        release(*self.waiters)
        self.waiters.clear()


class Alarms:
    def __init__(self) -> None:
        # Each loop uses only its own entries, so several need no lock.
        self._alarms: WeakValueDictionary[tuple[int, float], Alarm] = WeakValueDictionary()

    def add(self, loop: "AbstractEventLoop", waiter: "Future[None]", seconds: float) -> Alarm:
        when = ((loop.time() + seconds) // _TICK_SECONDS + 1) * _TICK_SECONDS
        if (alarm := self._alarms.get((id(loop), when))) is None or not alarm.waiters:
            alarm = self._alarms[id(loop), when] = Alarm(loop, when)
        alarm.waiters.add(waiter)
        return alarm


def release(*waiters: "Future[None]") -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


def wake(waiters: "list[Future[None]]", running: "AbstractEventLoop | None") -> None:
    """`running` is this thread's loop. Waking another hands it the interpreter, so each is woken only once."""
    by_loop: defaultdict[AbstractEventLoop, list[Future[None]]] = defaultdict(list)
    for waiter in waiters:
        by_loop[waiter.get_loop()].append(waiter)
    for loop, group in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            if loop is running:
                release(*group)
            else:
                loop.call_soon_threadsafe(release, *group)
