"""The requests that wait for an answer: reading values, waiting for them, and asking for the worker's report."""

from collections.abc import Iterable, Sequence
from functools import partial
from math import prod
from time import perf_counter
from typing import NamedTuple

import numpy as np

from tensorbroker._graph.nodes import Call, Node
from tensorbroker._graph.origins import Handle, HostData, Origin
from tensorbroker._session.connection import Connection
from tensorbroker._session.fallbacks import warn_of_fallback
from tensorbroker._session.retries import Retries, condemn
from tensorbroker._session.sender import Sender
from tensorbroker._session.shared_memory import SHARED_BYTES
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.channel import Answer
from tensorbroker._transport.deadline import Deadline
from tensorbroker._transport.locks import when_free
from tensorbroker_protocol.errors import Blamed
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import DTYPES, Spec

_IDS_PER_WAIT = 2**16
_LOCK_SECONDS = 0.005
_NO_WAITING = Deadline(0)


class Asked(NamedTuple):
    """A request that has gone out. A fetch has a `call`, and a read an `origin`."""

    worker: WorkerState
    number: int
    started: float
    data: HostData | None  # where its result will be, if not in the answer
    origin: Origin | None = None
    call: Call | None = None
    outputs: Sequence[Node] = ()


def known_value(node: Node) -> HostData | None:
    """The node's value, if reading it takes no request."""
    if type(payload := node.payload) is Handle:
        return payload.origin.data if payload.origin.confirmed else None
    return payload if isinstance(payload, HostData) and payload.fetched else None


class Reader:
    def __init__(self, connection: Connection, sender: Sender, retries: Retries) -> None:
        self.round_trips = 0
        self._connection = connection
        self._staging = connection.staging
        self._sender = sender
        self._retries = retries
        self._host_threshold = connection.options.host_threshold

    def ask(self, node: Node, deadline: Deadline) -> Asked | None:
        """Send the request that `read` will wait for. None if the value is here already."""
        self._sender.backlog.clear()
        try:
            fetchable = type(node.payload) is Call or (node.serial and prod(node.spec.shape) < self._host_threshold)
            asked = self._ask_fetch(node, deadline) if fetchable else None
            return asked or (None if known_value(node) else self._ask_read(node, deadline))
        except Blamed as error:
            condemn([node], error)
            raise

    def ask_at_once(self, node: Node) -> Asked | None:
        """Like `ask`, but raises Timeout sooner than wait for another thread, for credit or for a worker."""
        return when_free(self._connection.lock, Deadline(_LOCK_SECONDS), self._ask_at_once, node)

    def read(self, node: Node, deadline: Deadline, asked: Asked | None = None) -> HostData:
        if asked is None and (known_value(node) or (asked := self.ask(node, deadline)) is None):
            known = known_value(node)
            assert known is not None
            return known
        self.round_trips += 1
        if asked.call is not None and (data := self._finish_fetch(node, asked, asked.call, deadline)):
            return data
        unanswered = [asked] if asked.call is None else []

        def attempt(last: bool) -> HostData:
            return self._finish_read(
                unanswered.pop() if unanswered else self._ask_read(node, deadline), deadline, last
            )

        data = self._retries.persist(attempt, [node])
        origin = node.origin
        assert origin is not None
        # The value now serves as the tensor's whole history.
        origin.data = data
        origin.run = None
        origin.confirmed = True
        return data

    def read_staged(self, origin: Origin, deadline: Deadline) -> HostData:
        return self._retries.persist(
            lambda last: self._finish_read(self._ask_read(origin, deadline), deadline, last), []
        )

    def wait(self, nodes: Sequence[Node], deadline: Deadline) -> None:
        """Compute the nodes, and raise the first failure among them."""
        self._sender.backlog.clear()
        for start in range(0, len(nodes), _IDS_PER_WAIT):
            some = nodes[start : start + _IDS_PER_WAIT]
            self.round_trips += 1
            self._retries.persist(partial(self._wait, some, deadline), some)

    def inspect(self, held: Iterable[Node] = ()) -> compute.Inspected:
        """The worker's report, after every step so far. The `held` nodes are sent first, so that they count."""
        connection = self._connection
        deadline = connection.deadline()

        def ask(worker: WorkerState) -> tuple[WorkerState, int]:
            self._sender.let_go(worker, list(self._sender.held_back), deadline)
            origins = self._staging.stage(worker, [node for node in list(held) if not node.origin], deadline)
            worker.provide([origin for origin in origins if origin.data is not None], deadline)
            connection.release(worker)
            worker.channel.wait_for_credit(deadline)
            return worker, worker.channel.ask(compute.Inspect(worker.channel.sent + 1))

        def attempt(last: bool) -> compute.Inspected:
            asked = perf_counter()
            worker, number = connection.locked(ask, deadline)
            report: compute.Inspected = worker.channel.receive(number, deadline)[0]
            if connection.recorder is not None:
                connection.recorder.take(report, asked)
            _warn(worker)
            return report

        return self._retries.persist(attempt, [], lossless=True)

    def _ask_at_once(self, node: Node) -> Asked | None:
        if (worker := self._connection.worker) and not worker.channel.broken and worker.channel.has_credit():
            return self.ask(node, _NO_WAITING)
        if node.serial:
            # Its outputs would otherwise depend on how far the program gets before another thread sends it.
            call, _ = self._staging.bundle([node])
            call.small &= node.spec.size < self._host_threshold
        raise _NO_WAITING.timeout()

    def _ask_fetch(self, node: Node, deadline: Deadline) -> Asked | None:
        """Compute and read a value with the least work on both ends. None: it takes an ordinary read."""

        def ask(worker: WorkerState) -> Asked | None:
            if worker.isolated:
                return None
            if node.serial:
                call, outputs = self._staging.bundle([node])
            elif type(node.payload) is Call:
                call, outputs = node.payload, [node]
            else:
                return None
            held = self._sender.held_back.get(call.thread) is call
            large = held and not call.small and call.results is None
            target = self._connection.segments.shared(node.spec) if large else None
            if node.serial or call.results is not None or not (call.small or (target and target.ref())):
                self._staging.queue(worker, call, deadline, outputs)
                return None
            number = self._staging.fetch(worker, call, target, deadline)
            if held:
                del self._sender.held_back[call.thread]
            return Asked(worker, number, started, target, None, call, outputs)

        started = perf_counter()
        return self._connection.locked(ask, deadline)

    def _finish_fetch(self, node: Node, asked: Asked, call: Call, deadline: Deadline) -> HostData | None:
        """None after any failure, so that the ordinary read is the one place that retries and reports."""
        done = None
        try:
            done = self._receive(asked, deadline, "fetch")[0]
        except ConnectionError:
            self._retries.require_recovery()
        with self._connection.lock:
            if done is not None and done.failure is None and call.results is None:
                if asked.data:
                    asked.data.fetched = True
                call.finish([asked.data] if asked.data else _split(done.data, call.specs))
            if call.results is not None:
                for output in asked.outputs:
                    call.hand_over(output)
            return node.payload if isinstance(node.payload, HostData) else None

    def _ask_read(self, wanted: Node | Origin, deadline: Deadline) -> Asked:
        def ask(worker: WorkerState) -> Asked:
            connection, channel = self._connection, worker.channel
            origin = wanted if isinstance(wanted, Origin) else self._staging.stage(worker, [wanted], deadline)[0]
            if origin.id not in worker.resident:
                worker.provide([origin], deadline)
            if origin is not wanted and self._staging.dropped:
                connection.release(worker)  # a write needs no copy if its old value is freed in the same message
            channel.wait_for_credit(deadline)
            if (data := origin.data) is not None:
                # We have the value. The worker is only asked whether it took it.
                return Asked(
                    worker, channel.ask(compute.Wait(channel.sent + 1, (origin.id,))), started, data, origin
                )
            size = origin.spec.nbytes
            data = connection.segments.shared(origin.spec) if size >= SHARED_BYTES else None
            ref, may_stay = None, False
            if data is not None:
                channel.pins.append(data)
                # Only a CPU worker computes in place, and holding a segment for nothing would cost another.
                ref = data.ref()
                if may_stay := worker.resident[origin.id] is None and connection.leases.current.backend == "cpu":
                    worker.resident[origin.id] = data
            number = channel.ask(compute.Read(channel.sent + 1, origin.id, ref, may_stay), size)
            return Asked(worker, number, started, data, origin)

        started = perf_counter()
        return self._connection.locked(ask, deadline)

    def _finish_read(self, asked: Asked, deadline: Deadline, last: bool) -> HostData:
        done, frame = self._receive(asked, deadline, "read")
        if done.failure is not None or asked.worker.isolated:
            self._retries.conclude(asked.worker, done.failure, deadline, last)
        assert asked.origin is not None
        return asked.data or HostData(asked.origin.spec.over(done.data if frame is None else frame.buffer))

    def _wait(self, nodes: Sequence[Node], deadline: Deadline, last: bool) -> None:
        def ask(worker: WorkerState) -> Asked:
            origins, channel = self._staging.stage(worker, nodes, deadline), worker.channel
            worker.provide(origins, deadline)
            self._connection.release(worker)
            channel.wait_for_credit(deadline)
            request = compute.Wait(channel.sent + 1, tuple([origin.id for origin in origins]))
            return Asked(worker, channel.ask(request), started, None)

        started = perf_counter()
        asked = self._connection.locked(ask, deadline)
        self._retries.conclude(asked.worker, self._receive(asked, deadline, "eval")[0].failure, deadline, last)

    def _receive(self, asked: Asked, deadline: Deadline, name: str) -> Answer:
        channel = asked.worker.channel
        if (recorder := self._connection.recorder) is None:
            answer = channel.receive(asked.number, deadline)
        else:
            recorder.add("client", name, asked.started)
            sent = perf_counter()
            answer = channel.receive(asked.number, deadline)
            recorder.waited(asked.number, sent)
        if channel.fallbacks:
            _warn(asked.worker)
        return answer


def _warn(worker: WorkerState) -> None:
    while worker.channel.fallbacks:
        reason, remedy = worker.channel.fallbacks.popleft()
        warn_of_fallback(f"an op ran on the worker's CPU, because {reason}. {remedy}".rstrip())


def _split(content: bytes, specs: Sequence[Spec]) -> list[HostData]:
    """Tensors whose bytes follow one another."""
    pieces, offset = [], 0
    for dtype, shape in specs:
        array = np.ndarray(shape, DTYPES[dtype], content, offset)
        pieces.append(HostData(array, True))
        offset += array.nbytes
    return pieces
