"""A client's hold on a worker, which outlives any one worker: it reconnects, and decides what to try again."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TypeVar

from tensorbroker._channel import Answer
from tensorbroker._courier import Courier
from tensorbroker._graph import Node
from tensorbroker._host_data import SegmentPool
from tensorbroker._ledger import Ledger
from tensorbroker._lineage import cause_of_index_error
from tensorbroker._mirror import Mirror
from tensorbroker._options import Options
from tensorbroker._patience import UNLIMITED, Patience
from tensorbroker._recorder import Recorder
from tensorbroker._session.collector import Collector
from tensorbroker._session.locks import if_free, when_free
from tensorbroker._session.recent import Recent
from tensorbroker._tenancy import Tenancy, warn_of_fallback
from tensorbroker_protocol import compute
from tensorbroker_protocol.errors import Disposed, Error, Failure, WorkerLost

T = TypeVar("T")

_MAX_ATTEMPTS = 20
NO_RECOVERY = "the worker died, and the client was connected with recover=False"
_BLAMED = Failure("WorkerLost", "this work killed a worker while it ran alone, so it is not tried again")


class _Retry(Exception):
    """The worker forgot a tensor for a passing reason, and it is worth asking again."""


class Connection(ABC):
    def __init__(self, address: str | None, options: Options) -> None:
        self.options = options
        self.closed = False
        self.recoveries = 0
        self.courier = Courier(self._chores)
        self.collector = Collector()
        self.recent = Recent(self._nudge)
        self.tenancy = Tenancy(address, options, self._nudge)
        self.segments = SegmentPool(self._nudge)
        self._ledger = Ledger(self._nudge)
        self._lock = threading.RLock()
        self._mirror: Mirror | None = None
        self.recorder: Recorder | None = None

    def __str__(self) -> str:
        lease = self.tenancy.lease
        return f"the {lease.backend if lease else 'new'} client {self.tenancy.identity.hex()[:6]}"

    def connected(self) -> None:
        """See that there is a lease on a worker that is not known to be dead."""
        if (mirror := self._mirror) is not None:
            mirror.channel.drain()
        # A first lease may wait for a pool to start, however short the timeout.
        self._locked(lambda mirror: None, self.patience(None) if self.tenancy.lease else UNLIMITED)

    def patience(self, timeout: float | None) -> Patience:
        seconds = self.options.timeout if timeout is None else timeout
        return UNLIMITED if seconds is None else Patience(seconds)

    def close(self) -> None:
        self.closed = True
        if (mirror := self._mirror) is not None:
            mirror.channel.broken = True
        self.collector.stop()
        self.courier.stop()
        self.recent.tidy(everything=True)
        # A thread that is waiting for a new lease has the lock. Its process is on its way out, or it will
        # find the client closed.
        if_free(self._lock, 1, self._leave)

    def _leave(self) -> None:
        self._drop_worker()
        self.tenancy.leave()
        self.segments.tidy(everything=True)
        self.segments.on_return = lambda: self.segments.tidy(everything=True)
        self._ledger.live.clear()

    def after_fork(self) -> None:
        """In the child. The parent's sockets and thread are not ours, and its lock may be held for ever."""
        self._lock = threading.RLock()
        self._mirror = self.recorder = None
        self.courier = Courier(self._chores)
        self.collector = Collector()
        self.tenancy.after_fork()
        self.recoveries = 0

    def _locked(self, action: Callable[[Mirror], T], patience: Patience) -> T:
        """Act on a live worker, under the lock. The action is repeated if the worker dies under it."""
        result: T = when_free(self._lock, patience, self._on_live_worker, action, patience)
        return result

    def _on_live_worker(self, action: Callable[[Mirror], T], patience: Patience) -> T:
        for _ in range(_MAX_ATTEMPTS):
            mirror = self._mirror
            if mirror is None or mirror.channel.broken:
                mirror = self._reconnect(patience)
            if self._ledger.dropped:
                self._release(mirror)
            try:
                return action(mirror)
            except ConnectionError as error:
                if isinstance(error, WorkerLost):
                    raise
                mirror.channel.broken = True
        raise WorkerLost(f"{_MAX_ATTEMPTS} workers in a row died")

    def _receive(self, mirror: Mirror, request: int, patience: Patience, name: str, started: float) -> Answer:
        """The answer to a request that has just been sent, after work on it since `started`."""
        if (recorder := self.recorder) is None:
            return mirror.channel.receive(request, patience)
        recorder.add("client", name, started)
        sent = perf_counter()
        answer = mirror.channel.receive(request, patience)
        recorder.waited(request, sent)
        return answer

    def _persist(self, attempt: Callable[[bool], T], nodes: Sequence[Node], lossless: bool = False) -> T:
        """Repeat a request until a worker lives to answer it. `attempt` is told when not to ask for a retry."""
        retried = False
        for _ in range(_MAX_ATTEMPTS):
            try:
                return attempt(retried or not self.options.recover)
            except _Retry as retry:
                retried = retry.args[0]
            except IndexError as error:
                if cause := cause_of_index_error(node.payload.origin for node in nodes if node.op == "stored"):
                    error.args = (f"{error}: {cause}",)
                raise
            except ConnectionError as error:
                if isinstance(error, WorkerLost):
                    self._blame(error, nodes)
                    raise
                if not (self.options.recover or lossless or self.closed):
                    raise WorkerLost(NO_RECOVERY) from None
        raise WorkerLost(f"{_MAX_ATTEMPTS} workers in a row died")

    def _blame(self, error: WorkerLost, nodes: Sequence[Node]) -> None:
        for node in nodes if error.args == (_BLAMED.message,) else ():
            if node.op == "stored" and node.payload.origin.record is not None:
                node.payload.origin.failure = _BLAMED

    def _reconnect(self, patience: Patience) -> Mirror:
        if self.closed:
            raise Disposed("this tensor's client has been closed")
        if (lost := self._mirror) is not None:
            lost.channel.close()
        channel = self.tenancy.connect(patience)
        self._drop_worker()
        mirror = self._mirror = Mirror(channel, self._ledger.live, self.options.recover)
        self.segments.enabled = bool(channel.shared_memory)
        self.segments.largest = self.tenancy.memory_limit
        self.courier.start()
        if self.recorder is not None:
            channel.add(compute.Trace(True))
        if lost is not None and self.options.recover:
            self.recoveries += 1
            # Isolated work stops everyone else's, which only a worker's death is worth.
            if lost.isolated or lost.channel.worker != channel.worker:
                mirror.isolate(True)
            assert self.tenancy.lease is not None
            if self.tenancy.lease.blamed:
                raise _BLAMED.exception()
        return mirror

    def _drop_worker(self) -> None:
        if self._mirror is not None:
            self._mirror.channel.close()
            # A worker that only seemed dead might still write to the segments that it knows.
            self.segments.generation += 1
            self._mirror = None

    def _release(self, mirror: Mirror) -> None:
        self._ledger.release(mirror)
        while self.segments.closed_names:
            mirror.channel.add(compute.Unmap(self.segments.closed_names.pop()))

    def _conclude(self, mirror: Mirror, failure: Failure | None, patience: Patience, last: bool) -> None:
        if mirror.isolated:
            with self._lock:
                mirror.isolate(False)
        self._warn(mirror)
        if failure is None:
            return
        if failure.kind == "Unmapped":
            self.segments.enabled = mirror.channel.shared_memory = False
        if failure.kind == "OutOfMemory":
            self.recent.tidy(everything=True)
        if failure.passing and self.options.recover:
            self._locked(lambda current: self._purge(current, patience), patience)
            # A tensor can fail for want of memory that only its neighbours in the run needed.
            if not (last and failure.kind == "OutOfMemory"):
                raise _Retry(failure.kind == "OutOfMemory")
        elif failure.kind == "Cancelled":
            raise Error(
                "this tensor's work was dropped when a read gave up, and recover=False keeps no way to redo it"
            )
        raise failure.exception()

    def _purge(self, mirror: Mirror, patience: Patience) -> None:
        # The lock is kept throughout, so that no other thread names a tensor that the worker has forgotten.
        channel = mirror.channel
        self._release(mirror)
        channel.wait_for_credit(patience)
        try:
            purged = channel.receive(channel.ask(compute.Purge(channel.sent + 1)), patience)[0].ids
        except BaseException:
            channel.broken = True
            raise
        mirror.free(purged)
        mirror.refused.update(purged)

    def _warn(self, mirror: Mirror) -> None:
        while mirror.channel.fallbacks:
            reason = mirror.channel.fallbacks.popleft()
            advice = " NumPy makes float64 by default: try dtype=tb.float32." if "float64" in reason else ""
            warn_of_fallback(f"an op ran on the worker's CPU, because {reason}.{advice}")

    def _nudge(self) -> None:
        self.courier.nudge()

    @abstractmethod
    def _chores(self) -> bool:
        """What the courier does at a quiet moment. True while there is more to do."""
