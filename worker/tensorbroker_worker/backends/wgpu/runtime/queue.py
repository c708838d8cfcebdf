"""Submissions in flight: when each one ends, and how long the device spent on it."""

from collections.abc import Callable
from itertools import count
from time import perf_counter
from typing import NamedTuple

from tensorbroker_worker.backends.interface import LINGER_SECONDS, SLICES_IN_FLIGHT
from tensorbroker_worker.backends.wgpu.runtime.native import Allocation, Gpu, exit_for_lost_device
from tensorbroker_worker.loop.tasks import Signal

# A sleep lasts at least a millisecond, so the loop spins instead while the end of a slice is this near.
_SPIN_SECONDS = 0.004
_SOFTWARE_SPIN_SECONDS = 0.0003  # spinning takes a core from a software adapter
_STUCK_SECONDS = 60
_SOFTWARE_STUCK_SECONDS = 3600


class _Ticket(NamedTuple):
    signal: Signal[None]
    estimate: float
    charge: Callable[[float, float], None] | None


class Queue:
    def __init__(self, gpu: Gpu, software: bool) -> None:
        self._gpu = gpu
        self._spin = _SOFTWARE_SPIN_SECONDS if software else _SPIN_SECONDS
        self._linger = 0 if software else LINGER_SECONDS
        self._stuck = _SOFTWARE_STUCK_SECONDS if software else _STUCK_SECONDS
        self._tickets: dict[int, _Ticket] = {}
        self._numbers = count(1)
        self._slices = 0
        self._since = 0.0  # when the device began what it is doing now

    def has_room(self) -> bool:
        return self._slices < SLICES_IN_FLIGHT

    def idle(self) -> bool:
        return not self._tickets

    def sleep_ms(self) -> int:
        """How long the loop may sleep; -1 is for ever."""
        waited = perf_counter() - self._since
        if not self._tickets:
            return 0 if waited < self._linger else -1
        return 0 if waited < self._spin else 1

    def track(
        self,
        readback: tuple[Allocation, int] | None = None,
        estimate: float = 0.0,
        charge: Callable[[float, float], None] | None = None,
    ) -> Signal[None]:
        """Follow the last submission, and map the first bytes of `readback` after it.

        With `charge` it is a slice of computing: that is called with the seconds taken and `estimate`.
        """
        number, signal = self._open(estimate, charge)
        if readback is None:
            self._gpu.report_when_done(number)
        else:
            self._gpu.report_when_mapped(number, *readback, write=False)
        return signal

    def map_for_writing(self, staging: Allocation, size: int) -> Signal[None]:
        number, signal = self._open(0.0, None)
        self._gpu.report_when_mapped(number, staging, size, write=True)
        return signal

    async def fence(self) -> None:
        """Wait for all computing that has been submitted."""
        for ticket in list(self._tickets.values()):
            if ticket.charge is not None:
                await ticket.signal

    def poll(self) -> None:
        if not self._tickets:
            return
        ended = [self._tickets.pop(number) for number in self._gpu.poll()]
        now = perf_counter()
        if not ended:
            if now - self._since > self._stuck:
                exit_for_lost_device(f"it has finished nothing for {self._stuck} s")
            return
        # Slices that are seen to end together share the time as their estimates say.
        estimated = sum([ticket.estimate for ticket in ended])
        for signal, estimate, charge in ended:
            if charge is not None:
                self._slices -= 1
                charge((now - self._since) * estimate / estimated if estimate else 0.0, estimate)
            signal.set()
        if estimated or not self._slices:
            self._since = now

    def _open(self, estimate: float, charge: Callable[[float, float], None] | None) -> tuple[int, Signal[None]]:
        if not self._slices:
            self._since = perf_counter()
        self._slices += charge is not None
        number = next(self._numbers)
        ticket = self._tickets[number] = _Ticket(Signal(), estimate, charge)
        return number, ticket.signal
