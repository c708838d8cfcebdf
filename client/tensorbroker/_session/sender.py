"""Work that goes to the worker before anyone waits for it.

A thread that makes such work faster than the pool takes it waits, so its memory stays bounded. An event loop must
not, so there the work is deferred: the background thread sends it, or else the read that needs it does.
"""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING
from weakref import WeakSet, ref

from tensorbroker._graph.nodes import Call, Node
from tensorbroker._graph.origins import HostData
from tensorbroker._session.backlog import Backlog
from tensorbroker._session.connection import Connection
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.deadline import NO_WAITING, UNLIMITED, Deadline
from tensorbroker._transport.locks import if_free
from tensorbroker_protocol.errors import Error, Unsupported, WorkerLost

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

# Code that makes this much work, and neither starts an async read nor lets its loop take a turn, is synchronous
# code inside a loop, such as a notebook's cell. It then waits as a thread does.
_AHEAD_BYTES = 2**27
_CALL_BYTES = 2**10  # about what a deferred call takes, without its inputs

Unsent = Sequence[ref[Node]]  # weakly, since work whose results have been dropped need not be done


def running_loop() -> "AbstractEventLoop | None":
    try:
        loop: AbstractEventLoop = sys.modules["asyncio"].get_running_loop()  # it is too slow to import for this
    except (KeyError, AttributeError, RuntimeError):
        return None
    return loop


class Sender:
    def __init__(self, connection: Connection, on_defer: Callable[[], None]) -> None:
        self._on_defer = on_defer
        self.backlog = Backlog()
        self._connection = connection
        self._staging = connection.staging
        self._last_sent = 0
        self.after_fork()

    def after_fork(self) -> None:
        self._latest: dict[int, Unsent] = {}  # each thread's last call, if a read may yet fetch it
        self._deferred: deque[Unsent] = deque()
        self._ahead = _Ahead()

    def may_wait(self) -> bool:
        """May this thread wait for the pool, though its caller has not asked for a value?"""
        return (loop := running_loop()) is None or self._ahead.is_synchronous(loop)

    def send(self, nodes: Sequence[Node], flush: bool, deadline: Deadline | None = None) -> None:
        """Queue the nodes' work. With `flush` it leaves now, so the worker computes while the program records."""
        self._send_or_defer(self._send, nodes, flush, deadline)

    def send_early(self, nodes: Sequence[Node], deadline: Deadline | None = None) -> None:
        if nodes:
            # Whatever is wrong with these tensors is for their reads to report, not this unrelated op.
            with contextlib.suppress(Error, LookupError, ValueError):
                self.send(nodes, True, deadline)

    def start(self, call: Call, outputs: Sequence[Node], may_spread: bool) -> bool:
        """A call that can be fetched or spread stays here, in case it is read before its thread's next or a quiet
        moment.

        Returns whether anything was sent.
        """
        thread = threading.get_ident()
        earlier = _still_unsent(self._latest.pop(thread, ()))
        if earlier:
            self._send_or_defer(self._send_earlier, earlier, False)
        if (call.fetchable or may_spread) and not self._connection.closed:
            self._latest[thread] = call.outputs
            return bool(earlier)
        self.send(outputs, False)
        return True

    def kept_back(self) -> list[Node]:
        """The outputs of this thread's last call, if that is still here."""
        return _still_unsent(self._latest.get(threading.get_ident(), ()))

    def leave_to_read(self, node: Node) -> None:
        """An async read sends the work that it needs when its turn comes, and none of it if it times out first."""
        self._ahead.clear()
        unvisited = [node.payload] if type(node.payload) is Call else []
        while unvisited:
            for source in unvisited.pop().inputs:
                if type(call := source.payload) is Call and not call.awaited:
                    call.awaited = True
                    unvisited.append(call)

    def send_unsent(self, worker: WorkerState, deadline: Deadline) -> None:
        """Queue all that has been kept back. It is for the holder of the lock."""
        self._deferred.extend([self._latest.pop(thread, ()) for thread in list(self._latest)])
        self._send_deferred(worker, deadline)

    def send_next_deferred(self) -> bool:
        """False if there is none. It waits for credit without the lock, so that reads can go in between."""
        connection, worker = self._connection, self._connection.worker
        # If work that ran alone has killed its worker, only a read has someone to tell.
        if not self._deferred or (worker is not None and worker.isolated and worker.channel.broken):
            return False
        channel = connection.locked(connection.until_closed, lambda worker: worker.channel)
        with contextlib.suppress(ConnectionError):
            channel.wait(channel.has_credit, connection.until_closed)
        if not channel.broken:
            connection.locked(connection.until_closed, self._send_deferred, connection.until_closed, 1)
        return True

    def send_leftovers(self, worker: WorkerState) -> bool:
        """Send what is queued, if nothing has been sent since the last call. True while there is more to do."""
        connection = self._connection
        if not if_free(connection.lock, 0, self._send_if_quiet, worker):
            return True
        return bool(worker.channel.unsettled or self._latest or self._staging.dropped or connection.segments)

    def _send_or_defer(
        self,
        send: Callable[[WorkerState, Sequence[Node], bool, Deadline], None],
        nodes: Sequence[Node],
        flush: bool,
        deadline: Deadline | None = None,
    ) -> None:
        connection = self._connection
        if (loop := running_loop()) is not None and not self._ahead.is_synchronous(loop):
            connection.require_open()
            # The ops that make a call's arguments keep host arrays too.
            arguments = [x for node in nodes if type(call := node.payload) is Call for x in call.inputs if x.serial]
            self._ahead.add(loop, nodes, self._staging.bundle([*nodes, *arguments]))
            if self._deferred or not connection.at_once(send, nodes, flush, NO_WAITING):
                self._deferred.append([ref(node) for node in nodes])
                self._on_defer()
            return
        deadline = deadline or connection.deadline()
        if self._deferred:
            connection.locked(deadline, self._send_deferred, deadline)
        connection.locked(deadline, send, nodes, flush, deadline)

    def _send_earlier(self, worker: WorkerState, nodes: Sequence[Node], flush: bool, deadline: Deadline) -> None:
        # If an input of this work is lost for good, it is the read of its result that says so.
        with contextlib.suppress(WorkerLost, Unsupported, LookupError, ValueError):
            self._send(worker, nodes, flush, deadline)

    def _send(self, worker: WorkerState, nodes: Sequence[Node], flush: bool, deadline: Deadline) -> None:
        worker.provide(self._staging.stage(worker, nodes, deadline), deadline)
        if flush and worker.channel.has_credit():
            self._connection.release(worker)  # a write needs no copy if its old value is freed with it
            worker.channel.flush(deadline)

    def _send_deferred(self, worker: WorkerState, deadline: Deadline, most: int = sys.maxsize) -> None:
        for _ in range(min(most, len(self._deferred))):
            self._send_earlier(worker, _still_unsent(self._deferred[0]), False, deadline)
            self._deferred.popleft()

    def _send_if_quiet(self, worker: WorkerState) -> None:
        connection, channel = self._connection, worker.channel
        connection.segments.tidy()
        if channel.sent == self._last_sent:
            channel.drain()
            if channel.has_credit():
                self.send_unsent(worker, connection.deadline())
            connection.release(worker)
            if channel.outbox and channel.has_credit():
                channel.flush(UNLIMITED)
        self._last_sent = channel.sent


class _Ahead(threading.local):
    """The bytes of the work that the code on a thread's event loop has made since it last let the loop go on."""

    def __init__(self) -> None:
        self._total = self._largest = self._task = 0
        self._counted: WeakSet[HostData] = WeakSet()  # an upload and several calls may have the same array

    def clear(self) -> None:
        if self._total:
            self._total = self._largest = 0

    def is_synchronous(self, loop: "AbstractEventLoop") -> bool:
        import asyncio  # it is slow to import, and whoever has a loop has it already

        # Any number of tasks may run before the loop comes to the callback that clears this.
        if (task := id(asyncio.current_task(loop))) != self._task:
            self._task = task
            self.clear()
        return self._total - self._largest > _AHEAD_BYTES  # one request may bring an array of any size

    def add(self, loop: "AbstractEventLoop", nodes: Sequence[Node], bundled: Sequence[Call]) -> None:
        if not self._total:
            loop.call_soon(self.clear)
        calls = {*bundled, *[call for node in nodes if type(call := node.payload) is Call]}
        size = _CALL_BYTES + sum([len(call.scalars) for call in calls])
        for node in [*nodes, *[node for call in calls for node in call.inputs]]:
            if isinstance(data := node.payload, HostData) and data not in self._counted:
                self._counted.add(data)
                size += data.array.nbytes
        self._total, self._largest = self._total + size, max(self._largest, size)


def _still_unsent(unsent: Unsent) -> list[Node]:
    """Those of the nodes that the program still has, and that no read has taken over."""
    nodes = []
    for weak in unsent:
        if (node := weak()) is None or (type(payload := node.payload) is Call and payload.awaited):
            continue
        if not (isinstance(payload, HostData) and payload.fetched):
            nodes.append(node)
    return nodes
