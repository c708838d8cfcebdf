"""One client's machinery: it turns pending nodes into runs, reads results, and outlives its workers."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from math import prod
from typing import TypeVar

import numpy as np

from tensorbroker import _graph as graph
from tensorbroker._courier import Courier
from tensorbroker._graph import Node
from tensorbroker._host_data import SHARED_BYTES, HostData, SegmentPool, private_copy
from tensorbroker._lineage import Blob, Origin, Record
from tensorbroker._mirror import Mirror
from tensorbroker._options import Options
from tensorbroker._patience import UNLIMITED, Patience
from tensorbroker._snapshots import Snapshots
from tensorbroker._tenancy import Tenancy, warn_of_fallback
from tensorbroker_protocol import compute
from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.errors import Disposed, Error, Failure, WorkerLost

T = TypeVar("T")

_MAX_DEPTH = 256
_NODES_PER_RUN = 4096
_IDS_PER_WAIT = 2**16
_SMALL_FREES = 64
_MAX_ATTEMPTS = 20
_BLAMED = Failure("WorkerLost", "this work killed a worker while it ran alone, so it is not tried again")


class Handle:
    """Keeps a tensor on the worker for as long as a node stands for it."""

    __slots__ = ("origin", "runtime")

    def __init__(self, origin: Origin, runtime: "Runtime") -> None:
        self.origin = origin
        self.runtime = runtime

    def __del__(self) -> None:
        # This can run on any thread, in the middle of anything, so it only leaves a note.
        runtime = self.runtime
        runtime.dropped.append(self.origin.id)
        if prod(self.origin.spec.shape) >= runtime.options.host_threshold:
            runtime.frees_due = True
        if not runtime.courier.nudged:
            runtime.courier.nudge()


class _Retry(Exception):
    """The worker forgot a tensor for a passing reason, and it is worth asking again."""


class Runtime:
    def __init__(self, address: str | None, options: Options) -> None:
        self.options = options
        self.held: set[Node] = set()
        self.max_depth: float = 0 if options.eager else _MAX_DEPTH
        self.dropped: deque[int] = deque()
        self.frees_due = False  # small tensors are freed many at a time; a large one goes with the next message
        self.live: dict[int, Origin] = {}
        self.closed = False
        self.round_trips = self.recoveries = 0
        self.courier = Courier(self._chores)
        self.tenancy = Tenancy(address, options, self._nudge)
        self.segments = SegmentPool(self._nudge)
        self._snapshots = Snapshots(self.live, self._confirm, self._fetch_for_snapshot)
        self._ids = count(1)
        self._lock = threading.RLock()
        self._mirror: Mirror | None = None
        self._last_sent = 0

    def __str__(self) -> str:
        lease = self.tenancy.lease
        return f"the {lease.backend if lease else 'new'} client {self.tenancy.identity.hex()[:6]}"

    # Recording.

    def upload(self, array: Array, spec: Spec) -> Node:
        small = spec.nbytes < SHARED_BYTES
        if small:
            node = Node("upload", spec, self, private_copy(array, spec))
        else:
            data = self._locked(lambda mirror: self.segments.shared(spec), UNLIMITED)
            if data is None:
                data = private_copy(array, spec)
            else:
                np.copyto(data.array, array, "unsafe")
            node = Node("upload", spec, self, data)
        if not small or self.options.eager:
            self.settle(node)
        return node

    def published(self, spec: Spec, blob: Blob) -> Node:
        with self._lock:
            return self._stored(Origin(next(self._ids), spec, blob=blob))

    def settle(self, node: Node) -> None:
        """Send a node's work without waiting for it, unless the client is eager."""
        if self.options.eager:
            self.wait([node])
            return

        def send(mirror: Mirror) -> None:
            mirror.provide(self._stage(mirror, [node], UNLIMITED), UNLIMITED)

        self._locked(send, UNLIMITED)
        self.courier.nudge()
        self._snapshots.consider()

    def call(
        self, structure: bytes, scalars: bytes, inputs: Sequence[Node], specs: Sequence[Spec], merge: bool
    ) -> list[Node]:
        """Queue a run of a compiled program."""

        def queue(mirror: Mirror) -> list[Node]:
            sources = self._stage(mirror, inputs, UNLIMITED)
            outputs = [Origin(next(self._ids), spec) for spec in specs]
            nodes = [self._stored(origin) for origin in outputs]
            mirror.run(self._record(structure, scalars, sources, outputs, merge), outputs, UNLIMITED)
            return nodes

        nodes = self._locked(queue, UNLIMITED)
        self.courier.nudge()
        if self.options.eager:
            self.wait(nodes)
        self._snapshots.consider()
        return nodes

    # Reading.

    def patience(self, timeout: float | None) -> Patience:
        seconds = self.options.timeout if timeout is None else timeout
        return UNLIMITED if seconds is None else Patience(seconds)

    def cached(self, node: Node) -> Array | None:
        if node.op == "stored" and node.payload.origin.confirmed:
            array: Array = node.payload.origin.data.array.copy()
            return array
        return None

    def read(self, node: Node, patience: Patience) -> Array:
        if (array := self.cached(node)) is not None:
            return array
        self.round_trips += 1
        data = self._persist(lambda last: self._read(node, None, patience, last), [node])
        origin: Origin = node.payload.origin
        # The value now serves as the tensor's whole history.
        origin.data = data
        origin.record = None
        origin.confirmed = True
        self._snapshots.consider()
        return data.array.copy()

    def wait(self, nodes: Sequence[Node], timeout: float | None = None) -> None:
        """Compute the nodes, and raise the first failure among them."""
        patience = self.patience(timeout)
        for start in range(0, len(nodes), _IDS_PER_WAIT):
            some = nodes[start : start + _IDS_PER_WAIT]
            self.round_trips += 1
            self._persist(lambda last: self._wait(some, patience, last), some)  # noqa: B023
        self._snapshots.consider()

    def inspect(self, everything: bool, patience: Patience) -> compute.Inspected:
        """With `everything`, all tensors that the program holds are sent first, so the count is exact."""

        def ask(mirror: Mirror) -> tuple[Mirror, int]:
            if everything:
                for node in [node for node in list(self.held) if node.op == "upload"]:
                    mirror.provide(self._stage(mirror, [node], patience), patience)
                self._stage(mirror, [node for node in list(self.held) if node.serial], patience)
            self._release(mirror)
            mirror.channel.wait_for_credit(patience)
            return mirror, mirror.channel.ask(compute.Inspect(mirror.channel.sent + 1))

        def attempt(last: bool) -> compute.Inspected:
            mirror, number = self._locked(ask, patience)
            report: compute.Inspected = mirror.channel.receive(number, patience)[0]
            self._warn(mirror)
            return report

        return self._persist(attempt, [], lossless=True)

    def connected(self) -> None:
        """See that there is a lease on a worker that is not known to be dead."""
        if (mirror := self._mirror) is not None:
            mirror.channel.drain()
        self._locked(lambda mirror: None, UNLIMITED)

    # Life and death.

    def close(self) -> None:
        self.closed = True
        if (mirror := self._mirror) is not None:
            mirror.channel.broken = True
        self.courier.stop()
        # A thread that is waiting for a new lease has the lock. Its process is on its way out, or it will
        # find the client closed.
        if self._lock.acquire(timeout=1):
            try:
                self._drop_worker()
                self.tenancy.broker.leave()
                self.segments.tidy(everything=True)
                self.segments.on_return = lambda: self.segments.tidy(everything=True)
                self.live.clear()
            finally:
                self._lock.release()

    def after_fork(self) -> None:
        """In the child. The parent's sockets and thread are not ours, and its lock may be held for ever."""
        self._lock = threading.RLock()
        self._mirror = None
        self.courier = Courier(self._chores)
        self.tenancy.after_fork()
        self._snapshots.after_fork()
        self.round_trips = self.recoveries = 0

    def _locked(self, action: Callable[[Mirror], T], patience: Patience) -> T:
        """Act on a live worker, under the lock. The action is repeated if the worker dies under it."""
        locked = self._lock.acquire(False)
        while not locked:
            locked = self._lock.acquire(timeout=patience.slice())
        try:
            for _ in range(_MAX_ATTEMPTS):
                mirror = self._mirror
                if mirror is None or mirror.channel.broken:
                    mirror = self._reconnect(patience)
                if self.frees_due or len(self.dropped) >= _SMALL_FREES:
                    self._release(mirror)
                try:
                    return action(mirror)
                except ConnectionError as error:
                    if isinstance(error, WorkerLost):
                        raise
                    mirror.channel.broken = True
            raise WorkerLost(f"{_MAX_ATTEMPTS} workers in a row died")
        finally:
            self._lock.release()

    def _persist(self, attempt: Callable[[bool], T], nodes: Sequence[Node], lossless: bool = False) -> T:
        """Repeat a request until a worker lives to answer it. `attempt` is told when not to ask for a retry."""
        retried = False
        for _ in range(_MAX_ATTEMPTS):
            try:
                return attempt(retried or not self.options.recover)
            except _Retry as retry:
                retried = retry.args[0]
            except ConnectionError as error:
                if isinstance(error, WorkerLost):
                    if error.args == (_BLAMED.message,):
                        self._condemn(nodes)
                    raise
                if not (self.options.recover or lossless or self.closed):
                    raise WorkerLost("the worker died, and the client was connected with recover=False") from None
        raise WorkerLost(f"{_MAX_ATTEMPTS} workers in a row died")

    def _condemn(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.op == "stored" and node.payload.origin.record is not None:
                node.payload.origin.failure = _BLAMED

    def _reconnect(self, patience: Patience) -> Mirror:
        if self.closed:
            raise Disposed("this tensor's client has been closed")
        lost = self._mirror is not None
        if self._mirror is not None:
            self._mirror.channel.close()
        channel = self.tenancy.connect(patience)
        self._drop_worker()
        mirror = self._mirror = Mirror(channel, self.live, self.options.recover)
        self.segments.enabled = bool(channel.shared_memory)
        self.courier.start()
        if lost and self.options.recover:
            self.recoveries += 1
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

    # Under the lock.

    def _stored(self, origin: Origin) -> Node:
        self.live[origin.id] = origin
        return Node("stored", origin.spec, self, Handle(origin, self))

    def _origin(self, node: Node) -> Origin:
        if node.op == "upload":
            origin = Origin(next(self._ids), node.spec, node.payload)
            self.live[origin.id] = origin
            self._snapshots.new_bytes += node.payload.array.nbytes
            node.become(Handle(origin, self))
            return origin
        stored: Origin = node.payload.origin
        return stored

    def _record(
        self, structure: bytes, scalars: bytes, inputs: list[Origin], outputs: list[Origin], merge: bool
    ) -> Record:
        record = Record(structure, scalars, inputs, tuple([origin.id for origin in outputs]), merge)
        for origin in outputs:
            origin.record = record
        self._snapshots.new_records += 1
        return record

    def _stage(self, mirror: Mirror, targets: Sequence[Node], patience: Patience) -> list[Origin]:
        """Queue the pending work behind the targets. Values that the program can still reach are kept."""
        while unsent := [node for node in targets if node.serial]:
            nodes = graph.pending(unsent)
            del nodes[_NODES_PER_RUN:]
            description = graph.describe(nodes)
            wanted = {nodes[-1], *targets}
            kept = [node for node in nodes if node.holders or node.readers > 0 or node in wanted]
            inputs = [self._origin(source) for source in description.sources]
            outputs = [Origin(next(self._ids), node.spec) for node in kept]
            record = self._record(description.structure(kept), description.scalars, inputs, outputs, False)
            for node, origin in zip(kept, outputs):
                self.live[origin.id] = origin
                node.become(Handle(origin, self))
            mirror.run(record, outputs, patience)
        return [self._origin(node) for node in targets]

    def _release(self, mirror: Mirror) -> None:
        self.frees_due = False
        ids = []
        while self.dropped:
            ids.append(self.dropped.popleft())
            self.live.pop(ids[-1], None)
        mirror.free(ids)
        while self.segments.closed_names:
            mirror.channel.add(compute.Unmap(self.segments.closed_names.pop()))

    # One attempt at a request.

    def _read(self, node: Node | None, origin: Origin | None, patience: Patience, last: bool) -> HostData:
        """Of a node, or else of a tensor that is already staged."""

        def ask(mirror: Mirror) -> tuple[Mirror, Origin, HostData | None, int]:
            channel = mirror.channel
            target = origin if node is None else self._stage(mirror, [node], patience)[0]
            assert target is not None
            if target.id not in mirror.resident:
                mirror.provide([target], patience)
            channel.wait_for_credit(patience)
            if (data := target.data) is not None:
                # We have the value. The worker is only asked whether it took it.
                return mirror, target, data, channel.ask(compute.Wait(channel.sent + 1, (target.id,)))
            size = target.spec.nbytes
            data = self.segments.shared(target.spec) if size >= SHARED_BYTES else None
            ref = None
            if data is not None and data.segment is not None:
                channel.pins.append(data)
                ref = data.segment.ref()
            number = channel.ask(compute.Read(channel.sent + 1, target.id, ref), size)
            return mirror, target, data, number

        mirror, target, data, number = self._locked(ask, patience)
        done, frame = mirror.channel.receive(number, patience)
        if done.failure is not None or mirror.isolated or mirror.channel.fallbacks:
            self._conclude(mirror, done.failure, patience, last)
        return data or HostData(target.spec.over(done.data if frame is None else frame.buffer))

    def _wait(self, nodes: Sequence[Node], patience: Patience, last: bool) -> None:
        def ask(mirror: Mirror) -> tuple[Mirror, int]:
            origins = self._stage(mirror, nodes, patience)
            mirror.provide(origins, patience)
            channel = mirror.channel
            channel.wait_for_credit(patience)
            return mirror, channel.ask(compute.Wait(channel.sent + 1, tuple([origin.id for origin in origins])))

        mirror, number = self._locked(ask, patience)
        self._conclude(mirror, mirror.channel.receive(number, patience)[0].failure, patience, last)

    def _conclude(self, mirror: Mirror, failure: Failure | None, patience: Patience, last: bool) -> None:
        if mirror.isolated:
            with self._lock:
                mirror.isolate(False)
        self._warn(mirror)
        if failure is None:
            return
        if failure.kind == "Unmapped":
            self.segments.enabled = mirror.channel.shared_memory = False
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

    # For snapshots.

    def _confirm(self) -> None:
        """Wait until the worker has taken every step so far."""
        self.inspect(False, UNLIMITED)

    def _fetch_for_snapshot(self, origin: Origin) -> HostData | None:
        if origin.id not in self.live:
            return None
        try:
            return self._persist(lambda last: self._read(None, origin, UNLIMITED, last), [])
        except (IndexError, KeyError, ValueError, NotImplementedError) as error:
            origin.failure, origin.record = Failure.of(error), None
        except (Error, MemoryError):
            pass  # the history stays, and the program meets the error when it reads
        finally:
            if origin.id not in self.live:
                self.dropped.append(origin.id)
        return None

    # On the courier's thread.

    def _nudge(self) -> None:
        self.courier.nudge()

    def _chores(self) -> bool:
        """Send what is queued if the program has gone quiet. True while there is more to do."""
        mirror = self._mirror
        if mirror is None or mirror.channel.broken:
            return False
        channel = mirror.channel
        if self.tenancy.released:
            with contextlib.suppress(ConnectionError), self.tenancy.store() as store:
                self.tenancy.hold(store)
        if not self._lock.acquire(blocking=False):
            return True
        try:
            self.segments.tidy()
            if channel.sent == self._last_sent:
                channel.drain()
                self._release(mirror)
                if channel.outbox and channel.has_credit():
                    channel.flush(UNLIMITED)
            self._last_sent = channel.sent
            return bool(channel.unsettled or self.dropped or self.segments)
        finally:
            self._lock.release()
