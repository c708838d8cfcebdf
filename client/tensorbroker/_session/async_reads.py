"""Reads for event loops. Any number may wait here, and no loop is ever blocked.

A loop sends its reads itself, many in one message, and while answers come quickly it looks for them between its
other callbacks. Whatever would mean waiting is left to two threads: one sends as credit allows, and the other
receives. So any kind of loop works, and no slow upload or reconnection holds up the answers that have come.
"""

import contextlib
import copy
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING, Any

from tensorbroker._graph.nodes import Call, Node
from tensorbroker._graph.origins import HostData
from tensorbroker._session.alarms import Alarms, wake
from tensorbroker._session.background import OnDemandThread
from tensorbroker._session.connection import Connection, closed
from tensorbroker._session.reader import Reader, known_value
from tensorbroker._session.retries import Request
from tensorbroker._session.sender import Sender, running_loop
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.channel import Answer, Channel
from tensorbroker._transport.deadline import NO_WAITING, Deadline
from tensorbroker_protocol.errors import Blamed, Timeout, WorkerLost
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Array

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

# The sending thread then lets go of the lock, so that other threads get their turns.
_READS_PER_TURN = compute.CREDIT_BYTES // compute.CALL_COST
# A loop sends this many without waiting for its turn to end, so the worker starts on them while it makes more.
_READS_PER_MESSAGE = 16
# Making room for a result of this size, or copying it, takes long enough that a thread does it.
_LARGE_BYTES = 2**20
_is_large = attrgetter("is_large")


class _Read(Request, kw_only=True):
    writeable: bool
    is_large: bool
    answer: Answer | None = None  # one that is left for the sending thread to finish
    watched: tuple[Channel, int] | None = None  # its latest request, as one value since two threads use it
    outcome: Array | Exception | None = None
    waiter: "Future[None] | None" = None


class _Visits(threading.local):
    """Of the loop on this thread."""

    loop: "AbstractEventLoop | None" = None  # while a visit is scheduled on it
    since = 0.0  # when it last started a read or got an answer


class AsyncReads:
    def __init__(
        self, connection: Connection, sender: Sender, reader: Reader, as_array: Callable[[HostData, bool], Array]
    ) -> None:
        """`as_array` gives a value to the caller, who may want it writeable."""
        self._as_array = as_array
        self._connection = connection
        self._sender = sender
        self._reader = reader
        self.after_fork()

    def after_fork(self) -> None:
        """A child has none of the threads, and must not take the answers to its parent's reads."""
        self._again: deque[_Read] = deque()  # which failed for a passing reason, or which a loop could not send
        self._waiting: OrderedDict[_Read, None] = OrderedDict()
        self._late: OrderedDict[_Read, None] = OrderedDict()  # which have used half of their time
        self._sending = OnDemandThread("tensorbroker sends", self._send_all)
        self._receiving = OnDemandThread("tensorbroker receives", self._receive_all)
        self._channels: deque[Channel] = deque()  # that have reads in flight
        self._visits = _Visits()
        self._alarms = Alarms()
        # A fetch brings all of a call's results, so the reads of the others wait for it here.
        self._fetches: dict[Call, list[_Read]] = {}
        self._fetches_lock = threading.Lock()

    def start(self, node: Node, seconds: float | None, writeable: bool) -> Coroutine[Any, Any, Array]:
        is_large = not (type(call := node.payload) is Call and call.small) and node.spec.nbytes >= _LARGE_BYTES
        read = _Read((node,), Deadline(seconds), writeable=writeable, is_large=is_large)
        try:
            if (known := known_value(node)) is None:
                self._start(read, node)
            elif writeable and read.is_large:
                return self._copied(known)
            else:
                read.outcome = self._as_array(known, writeable)
        except Exception as error:
            read.outcome = error
        return self._result(read)

    def take_over(self) -> None:
        """Have the threads do what is left. A loop may be busy for long, or may stop before its next visit."""
        if self._again or self._waiting or self._late:
            self._sending.wake()
        if any(channel.watchers for channel in list(self._channels)):
            self._receiving.wake()

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # no thread can start while the interpreter exits
            self.take_over()
        self._sending.stop()
        self._receiving.stop()

    def _start(self, read: _Read, node: Node) -> None:
        connection = self._connection
        connection.require_open()
        self._reader.prepare(node)
        self._sender.leave_to_read(node)
        self._waiting[read] = None
        # A lone read goes at once. The others gather until the loop has run the tasks that are ready.
        if len(self._waiting) >= _READS_PER_MESSAGE or not ((worker := connection.worker) and worker.channel.reads):
            self._send_at_once()
        if (loop := running_loop()) is None:
            self.take_over()
        else:
            self._visits.since = perf_counter()
            self._visit_soon(loop)

    async def _copied(self, data: HostData) -> Array:
        import asyncio  # it is slow to import, and whoever awaits this has it already

        return await asyncio.to_thread(self._as_array, data, True)

    async def _result(self, read: _Read) -> Array:
        # The outcome may come at any moment, so it is looked for only once the waiter is there to be woken.
        loop = sys.modules["asyncio"].get_running_loop()
        waiter = read.waiter = loop.create_future()
        if read.outcome is None:
            alarm = None if (left := read.deadline.left()) is None else self._alarms.add(loop, waiter, left)
            try:
                await waiter
            finally:
                if alarm is not None:
                    alarm.remove(waiter)
                if read.outcome is None:
                    self._give_up(read)
        outcome, read.outcome = read.outcome, None  # an error's traceback will hold the read
        if outcome is None:
            raise read.deadline.timeout()
        if isinstance(outcome, Exception):
            try:
                raise outcome
            finally:
                del outcome
        return outcome

    def _give_up(self, read: _Read) -> None:
        read.deadline.cancelled = True
        self._waiting.pop(read, None)
        self._late.pop(read, None)
        if (watched := read.watched) is not None:
            watched[0].unwatch(watched[1])
            self._resume_others(read.call)

    def _resume_others(self, call: Call | None) -> None:
        """A fetch is over. The reads that waited for it will find their values, or else ask for themselves."""
        if call is not None and call in self._fetches:
            with self._fetches_lock:
                others = self._fetches.pop(call, None)
            if others:
                self._again.extend(others)
                self._sending.wake()

    # On a loop.

    def _visit_soon(self, loop: "AbstractEventLoop") -> None:
        if self._visits.loop is not loop:
            loop.call_soon(self._visit, loop)
            self._visits.loop = loop

    def _visit(self, loop: "AbstractEventLoop") -> None:
        """Send what has gathered, and take the answers that have come. It waits for nothing."""
        visits = self._visits
        visits.loop = None
        if self._waiting:
            self._send_at_once()
        channel = None if (worker := self._connection.worker) is None else worker.channel
        if channel is not None and channel.watchers and channel.look():
            if channel.arrivals:
                self._hand_over(channel, loop)
                visits.since = perf_counter()
            if channel.watchers and not channel.arrivals and perf_counter() < visits.since + channel.spin_seconds:
                return self._visit_soon(loop)
        return self.take_over()

    def _send_at_once(self) -> None:
        self._connection.at_once(self._send_some, _READS_PER_MESSAGE, NO_WAITING)
        if self._again or self._waiting or self._late:
            self._sending.wake()

    # Sending.

    def _send_all(self) -> None:
        connection = self._connection
        while self._again or self._waiting or self._late:
            try:
                channel = connection.locked(connection.until_closed, lambda worker: worker.channel)
                # Which reads go is decided once there is credit, and the lock is free until then.
                with contextlib.suppress(ConnectionError):
                    channel.wait(channel.has_credit, connection.until_closed)
                connection.locked(connection.until_closed, self._send_some, _READS_PER_TURN, None)
            except Blamed:
                pass  # the read that was in flight on that worker gets it
            except Exception as cause:
                error = closed() if connection.closed else cause
                while (read := self._next()) is not None:
                    self._end(read, copy.copy(error))  # raising one adds to its traceback

    def _send_some(self, worker: WorkerState, most: int, patience: Deadline | None) -> None:
        """A loop gives a `patience` of no time. Without one, each read may wait until its own deadline."""
        channel = worker.channel
        with channel.one_message():
            for _ in range(most):
                if not channel.has_credit() or (read := self._next()) is None:
                    return
                try:
                    self._send(worker, read, patience)
                except BaseException as error:
                    if _is_for_later(error, patience):
                        self._again.appendleft(read)
                        raise
                    assert isinstance(error, Exception)
                    if isinstance(error, Blamed):
                        read.condemn(error)
                    self._end(read, error)

    def _send(self, worker: WorkerState, read: _Read, patience: Deadline | None) -> None:
        read.deadline.slice()  # which raises if it has timed out or been cancelled
        if patience is not None and (read.is_large or read.answer is not None):
            raise patience.timeout()
        if (lost := read.worker) is not None and (blame := lost.blamed) is not None:
            lost.blamed = None
            raise blame
        answer, read.answer = read.answer, None
        # Another read may have brought the value while this one waited.
        data = known_value(read.nodes[0]) if answer is None else self._reader.finish(read, answer)
        if data is not None:
            self._end(read, self._as_array(data, read.writeable))
        elif worker.channel.broken:
            raise ConnectionError("the worker is gone")
        else:
            self._ask(worker, read, patience or read.deadline)
            if patience is None:
                self._receiving.wake()

    def _next(self) -> _Read | None:
        """The oldest, unless some have used half of their time. That is overload, in which the oldest would always
        be answered just too late. So those go last, and a new read goes before one that has less time left.
        """
        if self._again:
            return self._again.popleft()
        while (oldest := _pop(self._waiting, newest=False)) is not None and oldest.deadline.is_half_over():
            self._late[oldest] = None
        if oldest is None:
            return _pop(self._late, newest=True)
        if not self._late or (newest := _pop(self._waiting, newest=True)) is None:
            return oldest
        if oldest.deadline.end >= newest.deadline.end:
            self._waiting[newest] = None
            return oldest
        self._waiting[oldest] = None
        with contextlib.suppress(KeyError):  # its caller has just given up
            self._waiting.move_to_end(oldest, last=False)
        return newest

    def _ask(self, worker: WorkerState, read: _Read, patience: Deadline) -> None:
        channel = worker.channel
        if self._fetches and type(call := read.nodes[0].payload) is Call:
            with self._fetches_lock:
                if call in self._fetches:
                    return self._fetches[call].append(read)
        self._reader.ask(worker, read, patience)
        if read.call is not None and len(read.call.specs) > 1:
            self._fetches[read.call] = []
        number = read.number
        read.watched = (channel, number)
        channel.watch(number, read)
        if read.deadline.cancelled:
            channel.unwatch(number)
            self._resume_others(read.call)
        if channel not in self._channels:
            self._channels.append(channel)
        return None

    # Receiving.

    def _receive_all(self) -> None:
        while self._channels:
            channel = self._channels.popleft()
            while channel.watchers:
                channel.wait_for_arrivals()
                self._hand_over(channel, None)

    def _hand_over(self, channel: Channel, loop: "AbstractEventLoop | None") -> None:
        """End the reads whose answers have arrived. `loop` is this thread's, which leaves large ones alone."""
        waiters: list[Future[None]] = []
        try:
            while (arrival := channel.next_arrival(_is_large if loop else None)) is not None:
                read, answer = arrival
                if self._take(read, answer) and read.waiter is not None:
                    waiters.append(read.waiter)
        finally:
            # Waking a loop hands it the interpreter, so that is done once for all the answers that came together.
            wake(waiters, loop)

    def _take(self, read: _Read, answer: Answer | None) -> bool:
        """True if that gives the read its outcome. Otherwise it is for the sending thread to go on with."""
        is_over = False
        try:
            if self._reader.may_wait(read, answer):
                # Its caller has a timer of its own, so the sending thread can see a purge through.
                read.answer, read.patience = answer, self._connection.until_closed
            elif (data := self._reader.finish(read, answer)) is not None:
                read.outcome, is_over = self._as_array(data, read.writeable), True
            if not is_over:
                self._connection.require_open()
        except Exception as error:
            # If it was cancelled no one would take the error, whose traceback keeps the read and its inputs.
            read.outcome, is_over = None if read.deadline.cancelled else error, True
        finally:
            if self._fetches:
                self._resume_others(read.call)
            if not is_over:
                self._again.append(read)
                self._sending.wake()
        return is_over

    def _end(self, read: _Read, outcome: Array | Exception) -> None:
        if not read.deadline.cancelled:
            read.outcome = outcome
            wake([] if read.waiter is None else [read.waiter], None)


def _pop(reads: OrderedDict[_Read, None], newest: bool) -> _Read | None:
    try:
        return reads.popitem(last=newest)[0]
    except KeyError:
        return None


def _is_for_later(error: BaseException, patience: Deadline | None) -> bool:
    """Is it no fault of the read's? The worker has gone, a loop would have had to wait, or Ctrl-C came."""
    if isinstance(error, ConnectionError):
        return not isinstance(error, WorkerLost)
    return not isinstance(error, Exception) or (patience is not None and isinstance(error, Timeout))
