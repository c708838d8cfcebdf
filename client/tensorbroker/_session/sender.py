"""Work that goes to the worker before anyone waits for it."""

import contextlib
from collections.abc import Iterable, Sequence
from threading import get_ident

from tensorbroker._graph.nodes import Call, Node
from tensorbroker._session.backlog import Backlog
from tensorbroker._session.connection import Connection
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.deadline import UNLIMITED, Deadline
from tensorbroker._transport.locks import if_free
from tensorbroker_protocol.errors import Error, Unsupported, WorkerLost


class Sender:
    def __init__(self, connection: Connection) -> None:
        self.backlog = Backlog()
        self.held_back: dict[int, Call] = {}  # by thread
        self._connection = connection
        self._staging = connection.staging
        self._last_sent = 0

    def queue(self, node: Node, at_once: bool) -> None:
        def queue(worker: WorkerState) -> None:
            worker.provide(self._staging.stage(worker, [node], deadline), deadline)
            if at_once and worker.channel.has_credit():
                self._connection.release(worker)  # a write needs no copy if its old value is freed with it
                worker.channel.flush(deadline)

        deadline = self._connection.deadline()
        self._connection.locked(queue, deadline)

    def send_early(self, nodes: Sequence[Node]) -> None:
        def send(worker: WorkerState) -> None:
            self._staging.stage(worker, nodes, deadline)
            if worker.channel.has_credit():
                worker.channel.flush(deadline)

        if nodes:
            deadline = self._connection.deadline()
            # Whatever is wrong with these tensors is for their reads to report, not this unrelated op.
            with contextlib.suppress(Error, LookupError, ValueError):
                self._connection.locked(send, deadline)

    def start(self, call: Call, outputs: Sequence[Node]) -> None:
        """One that can be fetched is held back, in case it is read before its thread's next or a quiet moment."""
        connection = self._connection
        deadline = connection.deadline()
        if (thread := get_ident()) in self.held_back:
            connection.locked(lambda worker: self.let_go(worker, [thread], deadline), deadline)
        if (call.small or (connection.segments.enabled and call.is_request())) and not connection.closed:
            self.held_back[thread], call.thread = call, thread
        else:
            connection.locked(lambda worker: self._staging.queue(worker, call, deadline, outputs), deadline)

    def let_go(self, worker: WorkerState, threads: Iterable[int], deadline: Deadline) -> None:
        """Queue the calls that these threads hold back. It is for the holder of the lock."""
        for thread in threads:
            if (call := self.held_back.pop(thread, None)) is not None:
                # If an input is lost for good, it is the read of this call's result that says so.
                with contextlib.suppress(WorkerLost, Unsupported, LookupError, ValueError):
                    self._staging.queue(worker, call, deadline)

    def send_leftovers(self, worker: WorkerState) -> bool:
        """Send what is queued, if nothing has been sent since the last call. True while there is more to do."""
        connection = self._connection
        if not if_free(connection.lock, 0, self._send_leftovers, worker):
            return True
        return bool(worker.channel.unsettled or self.held_back or self._staging.dropped or connection.segments)

    def _send_leftovers(self, worker: WorkerState) -> None:
        connection, channel = self._connection, worker.channel
        connection.segments.tidy()
        if channel.sent == self._last_sent:
            channel.drain()
            if channel.has_credit():
                self.let_go(worker, list(self.held_back), connection.deadline())
            connection.release(worker)
            if channel.outbox and channel.has_credit():
                channel.flush(UNLIMITED)
        self._last_sent = channel.sent
