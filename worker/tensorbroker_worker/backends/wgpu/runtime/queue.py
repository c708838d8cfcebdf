"""How wgpu tells that a submission has ended. It does not say how long that took, so the loop's clock must."""

from collections.abc import Iterable
from itertools import count
from time import perf_counter

from tensorbroker_worker.backends.queue import LINGER_SECONDS, Queue, Ticket
from tensorbroker_worker.backends.wgpu.runtime.native import Allocation, Gpu, exit_for_lost_device

_SPIN_SECONDS = 0.004
_SOFTWARE_SPIN_SECONDS = 0.0003  # spinning takes a core from a software adapter
_STUCK_SECONDS = 60
_SOFTWARE_STUCK_SECONDS = 3600


class WgpuQueue(Queue):
    def __init__(self, gpu: Gpu, software: bool) -> None:
        super().__init__(*((_SOFTWARE_SPIN_SECONDS, 0) if software else (_SPIN_SECONDS, LINGER_SECONDS)))
        self._gpu = gpu
        self._stuck_seconds = _SOFTWARE_STUCK_SECONDS if software else _STUCK_SECONDS
        self._estimates: dict[int, tuple[Ticket, float]] = {}  # by the number that wgpu reports
        self._numbers = count(1)
        self._computing_since = 0.0

    def track(
        self, readback: tuple[Allocation, int] | None = None, ticket: Ticket | None = None, estimate: float = 0.0
    ) -> Ticket:
        """Follow the last submission, and map the first bytes of `readback` after it."""
        if ticket is None:
            ticket = Ticket()
        elif len(self._slices) == 1:
            self._computing_since = perf_counter()
        number = self._number(ticket, estimate)
        if readback is None:
            self._gpu.report_when_done(number)
        else:
            self._gpu.report_when_mapped(number, *readback, write=False)
        return ticket

    def map_for_writing(self, staging: Allocation, size: int) -> Ticket:
        self._gpu.report_when_mapped(self._number(ticket := Ticket(), 0.0), staging, size, write=True)
        return ticket

    def _number(self, ticket: Ticket, estimate: float) -> int:
        self._follow(ticket)
        self._estimates[number := next(self._numbers)] = (ticket, estimate)
        return number

    def _ended(self) -> Iterable[tuple[Ticket, float]]:
        if not (numbers := self._gpu.poll()):
            if perf_counter() - self.since > self._stuck_seconds:
                exit_for_lost_device(f"it has finished nothing for {self._stuck_seconds} s")
            return ()
        ended = list(map(self._estimates.pop, numbers))
        if not (estimated := sum([estimate for _, estimate in ended])):
            return ended
        # Slices that are seen to end together share the time as their estimates say.
        began, self._computing_since = self._computing_since, perf_counter()
        return [(ticket, (self._computing_since - began) * estimate / estimated) for ticket, estimate in ended]
