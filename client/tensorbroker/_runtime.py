"""One client's machinery: it turns pending nodes into runs and reads their results."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from math import prod
from threading import get_ident
from time import perf_counter
from typing import NamedTuple

from tensorbroker import _graph as graph
from tensorbroker._backlog import Backlog
from tensorbroker._connection import NO_RECOVERY, Connection
from tensorbroker._graph import Call, Node
from tensorbroker._host_data import SHARED_BYTES, HostData, private_copy, split
from tensorbroker._lineage import Blob, Origin
from tensorbroker._mirror import Mirror
from tensorbroker._options import Options
from tensorbroker._patience import UNLIMITED, Patience
from tensorbroker._recorder import Recorder
from tensorbroker._session.locks import if_free, when_free
from tensorbroker._snapshots import Snapshots
from tensorbroker_protocol import compute
from tensorbroker_protocol.copying import copy_into, copy_of
from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.errors import Error, Failure, Timeout, Unsupported, WorkerLost

_MAX_DEPTH = 256
_IDS_PER_WAIT = 2**16
_SEAL_SECONDS = 0.005
_NO_WAITING = Patience(0)


class Asked(NamedTuple):
    """A request that has gone out. A fetch has a `call`, and a read an `origin`."""

    mirror: Mirror
    number: int
    started: float
    data: HostData | None  # where its result will be, if not in the answer
    origin: Origin | None = None
    call: Call | None = None
    outputs: Sequence[Node] = ()


class Runtime(Connection):
    infer = staticmethod(graph.infer)

    def __init__(self, address: str | None, options: Options) -> None:
        super().__init__(address, options)
        self.round_trips = 0
        self.held: set[Node] = set()
        self.max_depth: float = 0 if options.eager else _MAX_DEPTH
        self._snapshots = Snapshots(self._ledger, self._confirm, self._fetch_for_snapshot)
        self._backlog = Backlog()
        self.exact_sizes: Counter[str] = Counter()
        self._held_back: dict[int, Call] = {}  # by thread
        self._last_sent = 0

    def after_fork(self) -> None:
        super().after_fork()
        self._held_back = {}
        self.exact_sizes.clear()
        self._snapshots.after_fork()
        self.round_trips = 0

    # Recording.

    def upload(self, array: Array, spec: Spec) -> Node:
        started = perf_counter()
        node = self.host_copy(array, spec)
        if node.payload.array.nbytes >= SHARED_BYTES or self.options.eager:
            if self.recorder is not None:
                self.recorder.add("client", f"copy {compute.label(spec)}", started)
            self._send_early(self._backlog.uploaded(spec.nbytes, self.held))
            self.settle(node)
        return node

    def host_copy(self, array: Array, spec: Spec) -> Node:
        """It stays here until work that needs it is sent."""
        data = (
            self._locked(lambda mirror: self.segments.shared(spec), self.patience(None))
            if spec.nbytes >= SHARED_BYTES
            else None
        )
        if data is None:
            data = private_copy(array, spec)
        else:
            copy_into(data.array, array)
        return Node("upload", spec, self, data)

    def published(self, spec: Spec, blob: Blob) -> Node:
        return Node(
            "stored", spec, self, when_free(self._lock, self.patience(None), self._ledger.published, spec, blob)
        )

    def settle(self, node: Node) -> None:
        """Send a node's work without waiting for it, unless the client is eager."""
        if self.options.eager:
            self.wait([node])
            return

        def send(mirror: Mirror) -> None:
            mirror.provide(self._ledger.stage(mirror, [node], patience), patience)

        patience = self.patience(None)
        self._locked(send, patience)
        self.courier.nudge()
        self._snapshots.consider()

    def note_large(self, node: Node) -> None:
        self._send_early(self._backlog.add(node))

    def _send_early(self, nodes: Sequence[Node]) -> None:
        def send(mirror: Mirror) -> None:
            self._ledger.stage(mirror, nodes, patience)
            if mirror.channel.has_credit():
                mirror.channel.flush(patience)

        if nodes:
            patience = self.patience(None)
            # Whatever is wrong with these tensors is for their reads to report, not this unrelated op.
            with contextlib.suppress(Error, LookupError, ValueError):
                self._locked(send, patience)

    def call(self, call: Call) -> list[Node]:
        """Start a run of a compiled program.

        One that can be fetched is held back, in case it is read before its thread's next call or a quiet moment.
        """
        nodes, patience = [], self.patience(None)
        for position, spec in enumerate(call.specs):
            nodes.append(Node("call", spec, self, call))
            nodes[-1].attrs = position
        if (thread := get_ident()) in self._held_back:
            self._locked(lambda mirror: self._let_go(mirror, [thread], patience), patience)
        if (call.small or (self.segments.enabled and call.is_request())) and not self.closed:
            self._held_back[thread], call.thread = call, thread
        else:
            self._locked(lambda mirror: self._ledger.queue(mirror, call, patience, nodes), patience)
        self.courier.nudge()
        if self.options.eager:
            self.wait(nodes)
        self._snapshots.consider()
        return nodes

    # Reading.

    def is_cached(self, node: Node) -> bool:
        return node.op == "fetched" or (node.op == "stored" and node.payload.origin.confirmed)

    def ask_at_once(self, node: Node) -> Asked | None:
        """Like `ask`, but raises Timeout sooner than wait for another thread, for credit or for a worker."""
        return when_free(self._lock, Patience(_SEAL_SECONDS), self._ask_at_once, node)

    def _ask_at_once(self, node: Node) -> Asked | None:
        if (mirror := self._mirror) is not None and not mirror.channel.broken and mirror.channel.has_credit():
            return self.ask(node, _NO_WAITING)
        if node.serial:
            # Its outputs would otherwise depend on how far the program gets before another thread sends it.
            call, _ = self._ledger.bundle([node])
            call.small &= node.spec.size < self.options.host_threshold
        raise _NO_WAITING.timeout()

    def ask(self, node: Node, patience: Patience) -> Asked | None:
        """Send the request that `read` will wait for. None if the value is here already."""
        self._backlog.clear()
        try:
            fetchable = node.op == "call" or (node.serial and prod(node.spec.shape) < self.options.host_threshold)
            asked = self._ask_fetch(node, patience) if fetchable else None
            return asked or (None if self.is_cached(node) else self._ask_read(node, None, patience))
        except WorkerLost as error:
            self._blame(error, [node])
            raise

    def read(self, node: Node, patience: Patience, asked: Asked | None = None) -> Array:
        if asked is None and not self.is_cached(node):
            asked = self.ask(node, patience)
        if asked is None:
            known = node.payload  # another thread may be turning a fetched node into a stored one
            return copy_of((known if isinstance(known, HostData) else known.origin.data).array)
        self.round_trips += 1
        if asked.call is not None and (data := self._fetch(node, asked, asked.call, patience)):
            return self._own_copy(data)
        first = [asked] if asked.call is None else []
        data = self._persist(
            lambda last: self._read(first.pop() if first else self._ask_read(node, None, patience), patience, last),
            [node],
        )
        origin: Origin = node.payload.origin
        # The value now serves as the tensor's whole history.
        origin.data = data
        origin.record = None
        origin.confirmed = True
        self._snapshots.consider()
        return self._own_copy(data)

    def _own_copy(self, data: HostData) -> Array:
        if self.recorder is None:
            return copy_of(data.array)
        started = perf_counter()
        array = copy_of(data.array)
        self.recorder.add("client", "copy the result", started)
        return array

    def wait(self, nodes: Sequence[Node], timeout: float | None = None) -> None:
        """Compute the nodes, and raise the first failure among them."""
        patience = self.patience(timeout)
        self._backlog.clear()
        for start in range(0, len(nodes), _IDS_PER_WAIT):
            some = nodes[start : start + _IDS_PER_WAIT]
            self.round_trips += 1
            self._persist(lambda last: self._wait(some, patience, last), some)  # noqa: B023
        self._snapshots.consider()

    def inspect(self, everything: bool, patience: Patience) -> compute.Inspected:
        """With `everything`, all tensors that the program holds are sent first, so the count is exact."""

        def ask(mirror: Mirror) -> tuple[Mirror, int]:
            self._let_go(mirror, list(self._held_back), patience)
            if everything:
                self._send_held(mirror, patience)
            self._release(mirror)
            mirror.channel.wait_for_credit(patience)
            return mirror, mirror.channel.ask(compute.Inspect(mirror.channel.sent + 1))

        def attempt(last: bool) -> compute.Inspected:
            asked = perf_counter()
            mirror, number = self._locked(ask, patience)
            report: compute.Inspected = mirror.channel.receive(number, patience)[0]
            if self.recorder is not None:
                self.recorder.take(report, asked)
            self._warn(mirror)
            return report

        return self._persist(attempt, [], lossless=True)

    def record(self, recorder: Recorder | None) -> None:
        """Start a profile, or finish one."""
        try:
            if recorder is None:
                self.inspect(False, self.patience(None))
        finally:
            self.recorder = None
            self._locked(
                lambda mirror: mirror.channel.add(compute.Trace(recorder is not None)), self.patience(None)
            )
            self.recorder = recorder

    # Under the lock.

    def _let_go(self, mirror: Mirror, threads: Sequence[int], patience: Patience) -> None:
        for thread in threads:
            if (call := self._held_back.pop(thread, None)) is not None:
                # If an input is lost for good, it is the read of this call's result that says so.
                with contextlib.suppress(WorkerLost, Unsupported, LookupError, ValueError):
                    self._ledger.queue(mirror, call, patience)

    def _send_held(self, mirror: Mirror, patience: Patience) -> None:
        unsent = [node for node in list(self.held) if node.op != "stored"]
        origins = self._ledger.stage(mirror, unsent, patience)
        mirror.provide([origin for origin in origins if origin.data is not None], patience)

    # One attempt at a request.

    def _ask_fetch(self, node: Node, patience: Patience) -> Asked | None:
        """Compute and read a value with the least work on both ends. None: it takes an ordinary read."""

        def ask(mirror: Mirror) -> Asked | None:
            if mirror.isolated:
                return None
            if node.serial:
                call, outputs = self._ledger.bundle([node])
            elif node.op == "call":
                call, outputs = node.payload, [node]
            else:
                return None
            held = self._held_back.get(call.thread) is call
            target = self.segments.shared(node.spec) if held and not call.small and call.results is None else None
            if node.serial or call.results is not None or not (call.small or (target and target.ref())):
                self._ledger.queue(mirror, call, patience, outputs)
                return None
            number = self._ledger.fetch(mirror, call, target, patience)
            if held:
                del self._held_back[call.thread]
            return Asked(mirror, number, started, target, None, call, outputs)

        started = perf_counter()
        return self._locked(ask, patience)

    def _fetch(self, node: Node, asked: Asked, call: Call, patience: Patience) -> HostData | None:
        """None after any failure, so that the ordinary read is the one place that retries and reports."""
        mirror, done = asked.mirror, None
        try:
            done = self._receive(mirror, asked.number, patience, "fetch", asked.started)[0]
        except ConnectionError:
            if not (self.options.recover or self.closed):
                raise WorkerLost(NO_RECOVERY) from None
        if mirror.channel.fallbacks:
            self._warn(mirror)
        with self._lock:
            if done is not None and done.failure is None and call.results is None:
                call.finish("fetched", [asked.data] if asked.data else split(done.data, call.specs))
            if call.results is not None:
                for output in asked.outputs:
                    call.hand_over(output)
            return node.payload if node.op == "fetched" else None

    def _ask_read(self, node: Node | None, origin: Origin | None, patience: Patience) -> Asked:
        """Of a node, or else of a tensor that is already staged."""

        def ask(mirror: Mirror) -> Asked:
            channel, lease = mirror.channel, self.tenancy.lease
            on_cpu = lease is not None and lease.backend == "cpu"
            target = origin if node is None else self._ledger.stage(mirror, [node], patience)[0]
            assert target is not None
            if target.id not in mirror.resident:
                mirror.provide([target], patience)
            if node is not None and self._ledger.dropped:
                self._release(mirror)  # a write needs no copy if its old value is freed in the same message
            channel.wait_for_credit(patience)
            if (data := target.data) is not None:
                # We have the value. The worker is only asked whether it took it.
                return Asked(
                    mirror, channel.ask(compute.Wait(channel.sent + 1, (target.id,))), started, data, target
                )
            size = target.spec.nbytes
            data = self.segments.shared(target.spec) if size >= SHARED_BYTES else None
            ref, may_stay = None, False
            if data is not None:
                channel.pins.append(data)
                # Only a CPU worker computes in place, and holding a segment for nothing would cost another.
                ref, may_stay = data.ref(), mirror.resident[target.id] is None and on_cpu
                if may_stay:
                    mirror.resident[target.id] = data
            number = channel.ask(compute.Read(channel.sent + 1, target.id, ref, may_stay), size)
            return Asked(mirror, number, started, data, target)

        started = perf_counter()
        return self._locked(ask, patience)

    def _read(self, asked: Asked, patience: Patience, last: bool) -> HostData:
        mirror, number, started, data, target, _, _ = asked
        done, frame = self._receive(mirror, number, patience, "read", started)
        if done.failure is not None or mirror.isolated or mirror.channel.fallbacks:
            self._conclude(mirror, done.failure, patience, last)
        assert target is not None
        return data or HostData(target.spec.over(done.data if frame is None else frame.buffer))

    def _wait(self, nodes: Sequence[Node], patience: Patience, last: bool) -> None:
        def ask(mirror: Mirror) -> tuple[Mirror, int]:
            origins = self._ledger.stage(mirror, nodes, patience)
            mirror.provide(origins, patience)
            self._release(mirror)
            channel = mirror.channel
            channel.wait_for_credit(patience)
            return mirror, channel.ask(compute.Wait(channel.sent + 1, tuple([origin.id for origin in origins])))

        started = perf_counter()
        mirror, number = self._locked(ask, patience)
        self._conclude(mirror, self._receive(mirror, number, patience, "eval", started)[0].failure, patience, last)

    # For snapshots.

    def _confirm(self) -> None:
        """Wait until the worker has taken every step so far."""
        self.inspect(False, self.patience(None))

    def _fetch_for_snapshot(self, origin: Origin) -> HostData | None:
        if origin.id not in self._ledger.live:
            return None
        patience = self.patience(None)
        try:
            return self._persist(
                lambda last: self._read(self._ask_read(None, origin, patience), patience, last), []
            )
        except (IndexError, KeyError, ValueError, NotImplementedError) as error:
            origin.failure, origin.record = Failure.of(error), None
        except Timeout:
            raise
        except (Error, MemoryError):
            pass  # the history stays, and the program meets the error when it reads
        finally:
            if origin.id not in self._ledger.live:
                self._ledger.dropped.append(origin.id)
        return None

    # On the courier's thread.

    def _chores(self) -> bool:
        """Send what is queued if the program has gone quiet. True while there is more to do."""
        mirror, keeping = self._mirror, self.recent.tidy()
        if mirror is None or mirror.channel.broken:
            return keeping
        channel = mirror.channel
        if self.tenancy.released:
            with contextlib.suppress(ConnectionError):
                self.tenancy.with_store(self.tenancy.hold)
        if not if_free(self._lock, 0, self._send_leftovers, mirror):
            return True
        return bool(keeping or channel.unsettled or self._held_back or self._ledger.dropped or self.segments)

    def _send_leftovers(self, mirror: Mirror) -> None:
        channel = mirror.channel
        self.segments.tidy()
        if channel.sent == self._last_sent:
            channel.drain()
            if channel.has_credit():
                self._let_go(mirror, list(self._held_back), self.patience(None))
            self._release(mirror)
            if channel.outbox and channel.has_credit():
                channel.flush(UNLIMITED)
        self._last_sent = channel.sent
