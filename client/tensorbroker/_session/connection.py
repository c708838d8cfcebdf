"""A client's connection, which outlives any one worker. Whatever is sent goes through `locked` or `at_once`."""

import threading
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from tensorbroker._graph.origins import Blob, RemoteValue
from tensorbroker._session.lease import Leases
from tensorbroker._session.options import Options
from tensorbroker._session.recorder import Recorder
from tensorbroker._session.shared_memory import SegmentPool
from tensorbroker._session.staging import Staging
from tensorbroker._session.store import StoreClient
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.deadline import UNLIMITED, Deadline
from tensorbroker._transport.locks import if_free, when_free
from tensorbroker_protocol.errors import Blamed, Disposed, Timeout, WorkerLost
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Spec

P = ParamSpec("P")
T = TypeVar("T")
MAX_ATTEMPTS = 20


class Connection:
    def __init__(
        self, address: str | None, options: Options, on_garbage: Callable[[], None], home: "Connection | None"
    ) -> None:
        """`on_garbage` is called, perhaps by a finaliser, when there is something to free.

        With a `home`, this is a further connection of that client's. It uses the home's weights and shared memory,
        and is told when those go.
        """
        self.options = options
        self.closed = False
        self.until_closed = Deadline()  # for the waits of the client's own threads
        self.recoveries = 0
        self.leases: Leases = Leases(address, options, None if home is None else home.leases)
        self.store = StoreClient(self.leases.broker.keys, options.timeout, on_garbage)
        self.segments: SegmentPool = SegmentPool(on_garbage) if home is None else home.segments
        self.staging = Staging(on_garbage)
        self.lock = threading.RLock()
        self.worker: WorkerState | None = None
        self.recorder: Recorder | None = None
        self.on_lease: list[Callable[[], None]] = []
        self._home = home
        self._further: list[Connection] = []
        self._on_garbage = on_garbage
        self._unmapped = self.segments.closed_names if home is None else []
        if home is not None:
            self.staging.ids = home.staging.ids
            home._further.append(self)

    def deadline(self, timeout: float | None = None) -> Deadline:
        seconds = self.options.timeout if timeout is None else timeout
        return UNLIMITED if seconds is None else Deadline(seconds)

    def check(self) -> None:
        """See that there is a lease on a worker that is not known to be dead."""
        if (worker := self.worker) is not None:
            worker.channel.drain()
        # A first lease may wait for a pool to start, however short the timeout.
        self.locked(self.deadline() if self.leases.last else UNLIMITED, lambda worker: None)

    def locked(
        self, deadline: Deadline, action: Callable[Concatenate[WorkerState, P], T], *given: P.args, **_: P.kwargs
    ) -> T:
        """Act on a live worker, under the lock. The action is repeated if the worker dies under it."""
        result: T = when_free(self.lock, deadline, self._on_live_worker, deadline, action, given)
        return result

    def at_once(
        self, action: Callable[Concatenate[WorkerState, P], object], *given: P.args, **named: P.kwargs
    ) -> bool:
        """Like `locked`, for an event loop. False if that would mean waiting for the lock, credit or a worker.

        The action must not wait either: it raises Timeout instead, and leaves the rest of its work for later.
        """

        def act() -> None:
            if (worker := self.worker) is not None and not worker.channel.broken and worker.channel.has_credit():
                try:
                    if self.staging.dropped:
                        self.release(worker)
                    action(worker, *given, **named)
                    done.append(True)
                except (Timeout, ConnectionError) as error:
                    if isinstance(error, WorkerLost):
                        raise
                    if isinstance(error, ConnectionError):
                        worker.channel.broken = True

        done: list[bool] = []
        if_free(self.lock, 0, act)
        return bool(done)

    def require_open(self) -> None:
        if self.closed:
            raise closed()

    def release(self, worker: WorkerState) -> None:
        """Queue the frees that finalisers have left."""
        self.staging.release(worker)
        while self._unmapped:
            worker.channel.add(compute.Unmap(name := self._unmapped.pop()))
            for further in list(self._further):
                further._unmapped.append(name)
                further._on_garbage()

    def published(self, spec: Spec, blob: Blob) -> RemoteValue:
        return self.staging.published(spec, blob, self._drop_weight)

    def renew(self) -> None:
        """Take another lease, though nothing is wrong with this one. It is for the holder of the lock."""
        self._drop_worker()
        self._reconnect(self.until_closed)

    def interrupt(self) -> None:
        """The first half of closing, which ends every wait."""
        self.closed = self.until_closed.cancelled = True
        if (worker := self.worker) is not None:
            worker.channel.broken = True

    def close(self) -> None:
        # A thread that is waiting for a new lease has the lock. Its process is on its way out, or it will
        # find the client closed.
        if_free(self.lock, 1, self._leave)

    def before_fork(self) -> None:
        """The child shares what exists by then, so neither side may reuse it."""
        self.segments.generation += 1
        self.store.share_claim()

    def after_fork(self) -> None:
        """Start afresh in the child, where the sockets are the parent's and a lock may be held for ever."""
        self.lock, self.segments.lock, self.staging.graph_lock = (threading.RLock() for _ in range(3))
        self.worker = self.recorder = None
        self.leases.after_fork()
        self.store.after_fork()
        self.recoveries = 0

    def _drop_weight(self, tensor: int) -> None:
        for connection in [self, *self._further]:
            connection.staging.drop(tensor)

    def _on_live_worker(self, deadline: Deadline, action: Callable[..., T], given: tuple[Any, ...]) -> T:
        for _ in range(MAX_ATTEMPTS):
            worker = self.worker
            if worker is None or worker.channel.broken:
                worker = self._reconnect(deadline)
            if self.staging.dropped:
                self.release(worker)
            try:
                return action(worker, *given)
            except ConnectionError as error:
                if isinstance(error, WorkerLost):
                    raise
                worker.channel.broken = True
        raise WorkerLost(f"{MAX_ATTEMPTS} workers in a row died")

    def _reconnect(self, deadline: Deadline) -> WorkerState:
        self.require_open()
        if (lost := self.worker) is not None:
            lost.channel.close()
        channel = self.leases.take(deadline, self.store.connect)
        self._drop_worker()
        worker = self.worker = WorkerState(channel, self.staging.live, self.staging.drop, self.options.recover)
        lease = self.leases.current
        limit = dict(lease.capabilities.limits)["memory_bytes"]
        self.segments.enabled = bool(channel.shared_memory)
        self.segments.largest = min(limit, lease.memory_limit or limit)
        for on_lease in self.on_lease:
            on_lease()
        if self.recorder is not None:
            channel.add(compute.Trace(True))
        if lost is not None and self.options.recover:
            self.recoveries += 1
            # Isolated work stops everyone else's, which only a worker's death is worth.
            if lost.isolated or lost.channel.worker != channel.worker:
                worker.isolate(True)
            if lease.blamed:
                lost.blamed = Blamed("this work killed a worker while it ran alone, so it is not tried again")
                raise lost.blamed
        return worker

    def _drop_worker(self) -> None:
        if self.worker is not None:
            self.worker.channel.close()
            # A worker that only seemed dead might still write to the segments that it knows.
            self.segments.generation += 1
            self.worker = None

    def _leave(self) -> None:
        self._drop_worker()
        self.store.leave()
        self.leases.leave()
        if self._home is None:
            self.segments.tidy(everything=True)
            self.segments.on_return = lambda: self.segments.tidy(everything=True)
        elif self in self._home._further:
            self._home._further.remove(self)
        self.staging.live.clear()


def closed() -> Disposed:
    return Disposed("this tensor's client has been closed")
