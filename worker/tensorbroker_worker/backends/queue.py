"""Work in flight on a device. An engine's own queue adds only how it learns that a piece of work has ended."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from math import inf
from time import perf_counter

from tensorbroker_worker.backends.interface import JobControl, Lane
from tensorbroker_worker.loop.tasks import Signal

# One slice runs while the next waits. A deeper queue would only delay other clients' small requests.
SLICES_IN_FLIGHT = 2
# The next request often comes this soon after an answer, even if its caller first copies a large result and a
# large input. Waking for it would add a third to a small one's time.
LINGER_SECONDS = 0.002


class Ticket(Signal[None]):
    """It is set when its piece of work has ended: a copy, or a slice of computing."""

    __slots__ = ()
    lane = Lane.DEVICE


class Slice(Ticket):
    __slots__ = ("charge", "expected_seconds", "job", "lane", "number")

    def __init__(self, job: JobControl, lane: Lane, charge: Callable[[float], None], number: int) -> None:
        Signal.__init__(self)
        self.job, self.lane, self.charge, self.number = job, lane, charge, number
        self.expected_seconds = inf  # known only for a model's whole batch


class Queue(ABC):
    def __init__(self, spin_seconds: float, linger_seconds: float, model_streams: int = 0) -> None:
        """A sleep lasts a millisecond or more, so the loop spins for the first `spin_seconds` of a wait."""
        self.since = 0.0  # when the device began what it is doing now, or last ended anything
        self.last_batch_time = 0.0  # when a slice last began or ended on a model's own stream
        self._spin_seconds, self._linger_seconds = spin_seconds, linger_seconds
        self._tickets: dict[Ticket, None] = {}  # that the device has been given
        self._slices: dict[Slice, None] = {}  # the oldest first, with those that a thread is still submitting
        self._slices_begun = 0
        self._room = {Lane.DEVICE: SLICES_IN_FLIGHT, Lane.MODELS: SLICES_IN_FLIGHT * model_streams}

    @abstractmethod
    def _ended(self) -> Iterable[tuple[Ticket, float]]:
        """Those that have ended since the last call, each with its seconds on the device. It must not block."""

    def begin(self, job: JobControl, lane: Lane, charge: Callable[[float], None]) -> Slice:
        """Take room for a slice. `charge` is told its seconds when it has ended."""
        self._slices[begun := Slice(job, lane, charge, self._slices_begun)] = None
        self._slices_begun += 1
        if lane is Lane.MODELS:
            self.last_batch_time = perf_counter()
        self._room[lane] -= 1
        return begun

    def drop(self, begun: Slice) -> None:
        """Give back the room of a slice that has ended, or could not be submitted."""
        del self._slices[begun]
        self._room[begun.lane] += 1
        if begun.lane is Lane.MODELS:
            self.last_batch_time = perf_counter()

    def _follow(self, ticket: Ticket) -> None:
        if not self._tickets:
            self.since = perf_counter()
        self._tickets[ticket] = None

    def poll(self) -> None:
        if not self._tickets:
            return
        for ticket, seconds in self._ended():
            del self._tickets[ticket]
            if type(ticket) is Slice:
                self.drop(ticket)
                ticket.charge(seconds)
            ticket.set()
            self.since = perf_counter()

    def has_room(self, lane: Lane) -> bool:
        return self._room[lane] > 0

    def rivals(self) -> list[JobControl]:
        """The jobs in flight, unless a new slice would be no more than the next after the oldest of them."""
        if not self._slices or self._slices_begun - next(iter(self._slices)).number < SLICES_IN_FLIGHT:
            return []
        return [running.job for running in self._slices]

    def short_batches(self, seconds: float) -> list[Slice]:
        return [running for running in self._slices if running.expected_seconds < seconds]

    def idle(self) -> bool:
        return not (self._tickets or self._slices)

    def sleep_ms(self) -> int:
        """How long the loop may sleep; -1 is for ever. It leaves the interpreter to a thread that is submitting."""
        waited = perf_counter() - self.since
        if self._tickets:
            return 0 if waited < self._spin_seconds else 1
        return 0 if waited < self._linger_seconds and not self._slices else -1

    async def fence(self) -> None:
        """A run on a model's stream leaves no tensor behind, so nothing else has to wait for it."""
        for ticket in [ticket for ticket in self._tickets if ticket.lane is Lane.DEVICE]:
            await ticket
