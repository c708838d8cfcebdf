"""The requests that wait for an answer: reading values, waiting for them, and asking for the worker's report.

A read is `ask` and then `finish`, repeated until that gives a value. A thread waits between the two, and
`async_reads.py` does the same for event loops.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from time import perf_counter

import numpy as np
from zmq import Frame

from tensorbroker._graph.nodes import Call, Node
from tensorbroker._graph.origins import HostData, Origin, RemoteValue
from tensorbroker._session.connection import Connection
from tensorbroker._session.fallbacks import warn_of_ops
from tensorbroker._session.retries import Request, Retries
from tensorbroker._session.sender import Sender
from tensorbroker._session.shared_memory import SHARED_BYTES
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.channel import Answer
from tensorbroker._transport.deadline import Deadline
from tensorbroker_protocol.errors import Blamed
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import DTYPES

_IDS_PER_WAIT = 2**16


def known_value(node: Node) -> HostData | None:
    """The node's value, if reading it takes no request."""
    if type(payload := node.payload) is RemoteValue:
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

    def read(self, wanted: Node | Origin, deadline: Deadline) -> HostData:
        """A node keeps the value that is read, and an origin does not."""
        if isinstance(wanted, Origin):
            request = Request((), deadline, wanted)
        elif wanted.serial or type(wanted.payload) is Call or (known := known_value(wanted)) is None:
            request = Request((wanted,), deadline)
            self.prepare(wanted)
        else:
            return known
        while (data := self.finish(request, self._exchange(request, self.ask))) is None:
            pass
        return data

    def prepare(self, node: Node) -> None:
        """Begin a read. It waits for nothing, so an event loop may call it."""
        self.round_trips += 1
        self._sender.backlog.clear()
        # Now, since the call's outputs would otherwise depend on how far the program gets before it is sent.
        if node.serial and (calls := self._staging.bundle([node])):
            calls[-1].fetchable = calls[-1].small and prod(node.spec.shape) < self._host_threshold
        if type(payload := node.payload) is Call:
            payload.awaited = True

    def ask(self, worker: WorkerState, request: Request, patience: Deadline) -> None:
        """Send a read's request, under the connection's lock. `patience` limits the wait for credit."""
        recorder = self._connection.recorder
        started = 0.0 if recorder is None else perf_counter()
        request.worker, request.call, request.data = worker, None, None
        call = request.nodes[0].payload if request.nodes else None
        if type(call) is Call and call.fetchable and not worker.isolated:
            target = None if call.small else self._connection.segments.shared(call.specs[0])
            if (call.small or (target and target.ref())) and (
                number := self._staging.fetch(worker, call, target, patience, request.deadline)
            ):
                request.number, request.call, request.data = number, call, target
        if request.call is None:
            self._ask_read(worker, request, patience)
        if recorder is not None:
            recorder.add("client", "read" if request.call is None else "fetch", started)
            request.sent_at = perf_counter()

    def ask_all(self, requests: Sequence[Request], timeout: float | None) -> None:
        """Send reads without waiting for their answers. Each must then be finished or given up."""
        connection = self._connection

        def ask(worker: WorkerState) -> None:
            with worker.channel.one_message():
                for request in requests:
                    request.number = 0  # any earlier one was another worker's
                    self.ask(worker, request, connection.deadline(timeout))

        try:
            connection.locked(connection.deadline(timeout), ask)
        except BaseException as error:
            for request in requests:
                self.give_up(request)
                if isinstance(error, Blamed):
                    request.condemn(error)
            raise

    def give_up(self, request: Request) -> None:
        if request.worker is not None and request.number:
            request.worker.channel.give_up(request.number)
        request.number = 0

    def answer(self, request: Request, deadline: Deadline) -> Answer | None:
        """None if the worker went away first."""
        assert request.worker is not None
        try:
            return request.worker.channel.receive(request.number, deadline)
        except ConnectionError:
            return None

    def finish(self, request: Request, answer: Answer | None) -> HostData | None:
        """Take a read's answer, which is None if its worker went away. None: it is to be asked again."""
        if answer is None:
            self._retries.after_loss(request)
            return None
        (done, frame), call = answer, request.call
        self._note(request)
        if call is None:
            return self._finish_read(request, done, frame)
        if done.failure is not None:
            if done.failure.kind == "Timeout":
                raise done.failure.exception()
            call.fetchable = False  # an ordinary read is the one place that retries and explains
            return None
        if (target := request.data) is not None:
            target.fetched = True
            results = [target]
        else:
            results, offset = [], 0
            for dtype, shape in call.specs:
                array = np.ndarray(shape, DTYPES[dtype], done.data, offset)
                results.append(HostData(array, True))
                offset += array.nbytes
        # Another thread may have made a run of the call meanwhile, whose outputs the nodes then stand for.
        position: int = request.nodes[0].attrs
        self._staging.finish(call, results)
        return results[position]

    def may_wait(self, request: Request, answer: Answer | None) -> bool:
        """Does `finish` need the connection's lock, or the worker, for this answer?"""
        if answer is None or request.call is not None:
            return False
        return answer[0].failure is not None or (request.worker is not None and request.worker.isolated)

    def wait(self, nodes: Sequence[Node], deadline: Deadline) -> None:
        """Compute the nodes, and raise the first failure among them."""
        self._sender.backlog.clear()
        for start in range(0, len(nodes), _IDS_PER_WAIT):
            request = Request(nodes[start : start + _IDS_PER_WAIT], deadline)
            self.round_trips += 1
            while True:
                if (answer := self._exchange(request, self._ask_wait)) is None:
                    self._retries.after_loss(request)
                    continue
                self._note(request)
                if self._retries.has_succeeded(request, answer[0].failure):
                    break

    def inspect(self, held: Iterable[Node] = ()) -> compute.Inspected:
        """The worker's report, after every step so far. The `held` nodes are sent first, so that they count."""
        connection = self._connection

        def ask(worker: WorkerState, request: Request, deadline: Deadline) -> None:
            self._sender.send_unsent(worker, deadline)
            origins = self._staging.stage(worker, [node for node in list(held) if not node.origin], deadline)
            worker.provide([origin for origin in origins if origin.data is not None], deadline)
            connection.release(worker)
            worker.channel.wait_for_credit(deadline)
            request.worker, request.number = worker, worker.channel.ask(compute.Inspect(worker.channel.sent + 1))

        request, asked = Request((), connection.deadline()), perf_counter()
        while (answer := self._exchange(request, ask)) is None:
            self._retries.after_loss(request, needs_tensors=False)
            asked = perf_counter()
        report: compute.Inspected = answer[0]
        if connection.recorder is not None:
            connection.recorder.take(report, asked)
        self._note(request)
        return report

    def _exchange(self, request: Request, ask: Callable[[WorkerState, Request, Deadline], None]) -> Answer | None:
        """Send a request and wait for its answer."""
        deadline = request.deadline
        try:
            self._connection.locked(deadline, ask, request, deadline)
        except Blamed as error:
            request.condemn(error)
            raise
        return self.answer(request, deadline)

    def _ask_read(self, worker: WorkerState, request: Request, deadline: Deadline) -> None:
        connection, channel = self._connection, worker.channel
        origin = request.origin = request.origin or self._staging.stage(worker, request.nodes, deadline)[0]
        if origin.id not in worker.resident:
            worker.provide([origin], deadline)
        if self._staging.dropped:
            connection.release(worker)  # a write needs no copy if its old value is freed in the same message
        channel.wait_for_credit(deadline)
        if (data := origin.data) is not None:
            # We have the value. The worker is only asked whether it took it.
            request.data, request.number = data, channel.ask(compute.Wait(channel.sent + 1, (origin.id,)))
            return
        size = origin.spec.nbytes
        data = connection.segments.shared(origin.spec) if size >= SHARED_BYTES else None
        ref, may_stay = None, False
        if data is not None:
            channel.pins.append(data)
            # Only a CPU worker computes in place, and holding a segment for nothing would cost another.
            ref = data.ref()
            if may_stay := worker.resident[origin.id] is None and connection.leases.current.backend == "cpu":
                worker.resident[origin.id] = data
        request.data = data
        request.number = channel.ask(compute.Read(channel.sent + 1, origin.id, ref, may_stay), size)

    def _finish_read(self, request: Request, done: compute.Done, frame: Frame | None) -> HostData | None:
        if not self._retries.has_succeeded(request, done.failure):
            return None
        origin = request.origin
        assert origin is not None
        data = request.data or HostData(origin.spec.over(done.data if frame is None else frame.buffer))
        if request.nodes:
            # The value now serves as the tensor's whole history.
            origin.data = data
            origin.run = None
            origin.confirmed = True
        return data

    def _ask_wait(self, worker: WorkerState, request: Request, deadline: Deadline) -> None:
        started, channel = perf_counter(), worker.channel
        origins = self._staging.stage(worker, request.nodes, deadline)
        worker.provide(origins, deadline)
        self._connection.release(worker)
        channel.wait_for_credit(deadline)
        request.worker = worker
        request.number = channel.ask(compute.Wait(channel.sent + 1, tuple([origin.id for origin in origins])))
        if (recorder := self._connection.recorder) is not None:
            recorder.add("client", "eval", started)
            request.sent_at = perf_counter()

    def _note(self, request: Request) -> None:
        """Tell the profile of an answer, and the user of the fallbacks that came before it."""
        if request.sent_at and (recorder := self._connection.recorder) is not None:
            recorder.waited(request.number, request.sent_at)
        assert request.worker is not None
        if request.worker.channel.fallbacks:
            warn_of_ops(request.worker.channel.fallbacks)
