"""Work in flight on the card's main stream: when each piece ends, and how long it took."""

from collections import deque
from collections.abc import Callable
from time import perf_counter

import torch

from tensorbroker_worker.backends.interface import LINGER_SECONDS, SLICES_IN_FLIGHT
from tensorbroker_worker.loop.tasks import Signal

# A sleep lasts a millisecond or more, which only a longer wait than this can spare.
_SPIN_SECONDS = 0.02

Charge = Callable[[float], None]


class Queue:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.slices = 0  # in flight, or being started on a thread
        self._stream = stream
        self._tickets: deque[tuple[torch.Event, Signal[None], torch.Event | None, Charge | None]] = deque()
        self.since = 0.0  # when the card began what it is doing now, or last ended anything

    def mark(self) -> torch.Event:
        """Any thread may call this."""
        event = torch.Event("cuda", enable_timing=True)
        event.record(self._stream)
        return event

    def track(
        self, end: torch.Event | None = None, start: torch.Event | None = None, charge: Charge | None = None
    ) -> Signal[None]:
        """Follow all that has been started. With `start` it is a slice, and `charge` is told its seconds."""
        if not self._tickets:
            self.since = perf_counter()
        self.slices += start is not None
        self._tickets.append((end or self.mark(), signal := Signal[None](), start, charge))
        return signal

    def poll(self) -> None:
        """An error that has spoilt CUDA's context is raised here, and ends the worker."""
        while self._tickets and self._tickets[0][0].query():
            end, signal, start, charge = self._tickets.popleft()
            self.since = perf_counter()
            if start is not None and charge is not None:
                self.slices -= 1
                charge(start.elapsed_time(end) / 1000)
            signal.set()

    def has_room(self) -> bool:
        return self.slices < SLICES_IN_FLIGHT

    def idle(self) -> bool:
        return not (self._tickets or self.slices)

    def sleep_ms(self) -> int:
        waited = perf_counter() - self.since
        if self._tickets:
            return 0 if waited < _SPIN_SECONDS else 1
        return 0 if waited < LINGER_SECONDS and not self.slices else -1
