"""Work in flight on the card's main stream: when each piece ends, and how long it took."""

from collections import deque
from collections.abc import Callable
from time import perf_counter

import torch
from cuda.bindings import driver

from tensorbroker_worker.backends.interface import LINGER_SECONDS, SLICES_IN_FLIGHT
from tensorbroker_worker.backends.torch.card.errors import checked
from tensorbroker_worker.loop.tasks import Signal

# A sleep lasts a millisecond or more, which only a longer wait than this can spare.
_SPIN_SECONDS = 0.02

Charge = Callable[[float], None]


class Queue:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.slices = 0  # in flight, or being started on a thread
        self.ended = 0  # tickets
        self._stream, self._handle = stream, driver.CUstream(stream.cuda_stream)
        self._spare_events: list[torch.Event] = []
        self._tickets: deque[tuple[torch.Event, Signal[None], torch.Event | None, Charge | None]] = deque()
        self.since = 0.0  # when the card began what it is doing now, or last ended anything

    @property
    def started(self) -> int:
        return self.ended + len(self._tickets)

    def mark(self) -> torch.Event:
        """Any thread may call this."""
        try:
            event = self._spare_events.pop()
        except IndexError:
            event = torch.Event("cuda", enable_timing=True)
        event.record(self._stream)
        return event

    def copy(self, target: int, source: int, size: int) -> None:
        """Between addresses on the card or in locked memory. It spares the views and checks of `copy_`."""
        if size:
            checked(driver.cuMemcpyAsync(target, source, size, self._handle))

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
            self.since, self.ended = perf_counter(), self.ended + 1
            if start is not None and charge is not None:
                self.slices -= 1
                charge(start.elapsed_time(end) / 1000)
                self._spare_events.append(start)
            self._spare_events.append(end)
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
