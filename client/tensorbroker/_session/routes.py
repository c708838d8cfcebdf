"""A client's routes, with the work that it has outstanding on each. They open when needed, and close when not."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from weakref import WeakSet

from tensorbroker._graph.nodes import Node
from tensorbroker._graph.origins import Program
from tensorbroker._session import moving, reports
from tensorbroker._session.route import Route
from tensorbroker._session.streams import Stream
from tensorbroker._transport.locks import if_free
from tensorbroker_protocol.errors import BackendUnavailable, Blamed, Cancelled, Error, Timeout, WorkerLost
from tensorbroker_protocol.host import descriptors
from tensorbroker_protocol.messages.compute import Inspected

_LISTEN_SECONDS = 0.05
_IDLE_SECONDS = 30.0
# No route opens for this long after one has got no lease, or a lease on a worker that the client had already.
_REFUSED_SECONDS, _DOUBLED_SECONDS = 15.0, 1.0
_PROMPTS = 64


@dataclass(eq=False)
class Load:
    """What one route has. Nodes are held weakly, since a program may drop a result without reading it."""

    route: Route
    backend: str = ""  # the home's, when it was opened
    reads: WeakSet[Node] = field(default_factory=WeakSet)
    ahead: WeakSet[Node] = field(default_factory=WeakSet)  # one for each call that is at work before its read
    kept: WeakSet[Node] = field(default_factory=WeakSet)  # results that wait on a further route for their reads
    streams: set[Stream] = field(default_factory=set)
    prompts: deque[tuple[int, bytes]] = field(default_factory=lambda: deque(maxlen=_PROMPTS))
    too_large: WeakSet[Program] = field(default_factory=WeakSet)
    used_at: float = 0.0
    is_retired: bool = False  # it gets no more work

    @property
    def calls(self) -> int:
        return len(self.reads) + len(self.ahead)

    @property
    def is_spare(self) -> bool:
        """For one with no work."""
        return (self.is_retired and not self.kept) or monotonic() > self.used_at + _IDLE_SECONDS


class Routes:
    def __init__(self, home: Route, spare_memory: Callable[[], object]) -> None:
        self.is_spreading = False  # it has ever had a choice of workers
        self.home = Load(home)
        self.loads = [self.home]
        self._spare_memory = spare_memory
        self._leases = home.connection.leases
        self._most = descriptors.most_leases()
        home.connection.on_lease += [self._take_count, self._retire_misfits]
        self.after_fork()

    def after_fork(self) -> None:
        """A child keeps the routes, and each takes a lease of its own when it is next used."""
        self._opening = threading.Lock()
        self._listened_at = self._open_after = -inf
        self._is_asked_to_move = False
        self._past: list[Inspected] = []  # at most one, for the workers that it has left by choice
        self._past_round_trips = self._past_recoveries = 0
        for load in self.loads:
            for work in (load.reads, load.ahead, load.streams):
                work.clear()
            if load is not self.home:
                load.route.after_fork()

    def least(self, program: Program, work: Callable[[Load], tuple[int, int]]) -> Load:
        """The route with the least `work`, which is a new one if all have some. Of equals it is the oldest, so a
        lone caller stays at home. It waits for nothing: a new route takes its lease when it first sends.
        """
        if (now := monotonic()) > self._listened_at + _LISTEN_SECONDS:
            self.listen()
        loads = [load for load in self.loads if not load.is_retired]
        best = min([load for load in loads if program not in load.too_large], key=work)
        if len(loads) < self._workers() and work(best) > (0, 0) and now >= self._open_after:
            if_free(self._opening, 0, self._open)
            best = next((load for load in self.loads[::-1] if load not in loads and not load.is_retired), best)
        best.used_at = now
        return best

    def leaves_to_home(self, load: Load, program: Program, error: Exception) -> bool:
        """For work that has failed. A further worker may be smaller or gone, so the home has the last word."""
        if load is self.home or isinstance(error, Timeout | Cancelled | Blamed):
            return False
        if isinstance(error, MemoryError):
            load.too_large.add(program)
        elif isinstance(error, BackendUnavailable | WorkerLost):
            self._retire(load, _REFUSED_SECONDS)
        return True

    def listen(self) -> None:
        """Take what the broker has advised."""
        self._listened_at = monotonic()
        if advice := self._leases.advice():
            self._is_asked_to_move |= any(each.move for each in advice)
            self._take_count()

    def tidy(self) -> bool:
        """For the background thread. True while there is more to do."""
        self.listen()
        if not self.is_spreading:
            return False
        if self._is_asked_to_move:
            self._is_asked_to_move = False
            with contextlib.suppress(Timeout):
                moving.move(self.home.route, self._remember)
        for load in list(self.loads):
            worker = load.route.connection.worker
            if load.ahead and worker is not None and (worker.channel.broken or not worker.channel.unsettled):
                load.ahead.clear()
            if load.calls or load.streams:
                load.used_at = monotonic()
            elif load is not self.home and load.is_spare:
                self._close(load)
        return any(
            load.route.connection.worker and (load.ahead or (load.is_retired and load.calls)) for load in self.loads
        )

    def report(self) -> tuple[Inspected, int, int]:
        """The sum of its workers' reports, its round trips and its recoveries."""
        report = reports.added(
            self.home.route.reader.inspect(), *filter(None, map(_last_report, self.loads[1:])), *self._past
        )
        routes = [load.route for load in self.loads]
        round_trips = self._past_round_trips + sum([route.reader.round_trips for route in routes])
        return report, round_trips, self._past_recoveries + sum([route.connection.recoveries for route in routes])

    def close(self) -> None:
        for load in self.loads[1:]:
            load.route.close()

    def _workers(self) -> int:
        return min(self._leases.workers, self._most)

    def _take_count(self) -> None:
        self.is_spreading |= self._leases.workers > 1
        self._open_after = -inf

    def _open(self) -> None:
        home = self.home.route.connection
        if home.closed or sum([not load.is_retired for load in self.loads]) >= self._workers():
            return
        # With "auto", a route that loses the last GPU settles for a CPU, and warns, just as the home does.
        lease = self._leases.current
        backend = home.options.backend if lease.fallback is None else lease.backend
        route = Route(None, home.options._replace(backend=backend, recover=True), self._spare_memory, home)
        route.connection.on_lease.append(self._retire_misfits)
        self.loads.append(Load(route, lease.backend, used_at=monotonic()))
        if home.closed:
            route.close()

    def _retire_misfits(self) -> None:
        """After a worker's death, its route is on another. It makes way for one to the worker that comes back."""
        backend, seen = self._leases.current.backend, set()
        for load in [load for load in self.loads if not load.is_retired]:
            lease = load.route.connection.leases.last
            worker = load if lease is None else (lease.address, lease.pid, lease.key)
            if load is not self.home and (worker in seen or backend != (lease or load).backend):
                self._retire(load, _DOUBLED_SECONDS)
            seen.add(worker)

    def _retire(self, load: Load, pause: float) -> None:
        if not load.is_retired:
            load.is_retired, self._open_after = True, monotonic() + pause
            self.home.route.background.nudge()

    def _close(self, load: Load) -> None:
        load.is_retired = True
        report = None
        with contextlib.suppress(Timeout):
            report = _last_report(load)
        self.loads.remove(load)
        if report is not None:
            self._remember(report)
        self._past_round_trips += load.route.reader.round_trips
        self._past_recoveries += load.route.connection.recoveries
        load.route.close()

    def _remember(self, report: Inspected) -> None:
        self._past = [reports.added(report.replace(cache_bytes=0), *self._past)]


def _last_report(load: Load) -> Inspected | None:
    """None without a worker, which is not worth a new lease."""
    if (worker := load.route.connection.worker) is None or worker.channel.broken:
        return None
    try:
        return load.route.reader.inspect()
    except Timeout:
        raise
    except Error:
        return None
