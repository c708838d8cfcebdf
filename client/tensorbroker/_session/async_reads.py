"""Reads for event loops. Any number may wait here, and no loop is ever blocked.

One thread sends the waiting reads as credit allows, many in one message, and another receives their answers. So any
kind of loop works, and a slow upload or a reconnection does not hold up the answers that have come.
"""

import contextlib
import copy
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from tensorbroker._graph.nodes import Call, Node
from tensorbroker._graph.origins import HostData
from tensorbroker._session.connection import Connection, closed
from tensorbroker._session.reader import Reader, known_value
from tensorbroker._session.retries import Request
from tensorbroker._session.sender import Sender
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.channel import Answer, Channel
from tensorbroker._transport.deadline import NO_WAITING, Deadline
from tensorbroker_protocol.errors import Blamed, WorkerLost
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Array

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future

# The sending thread then lets go of the lock, so that other threads get their turns.
_READS_PER_TURN = compute.CREDIT_BYTES // compute.CALL_COST
# Making room for a result of this size, or copying it, takes milliseconds, so a thread does it.
_LARGE_BYTES = 2**22


class _Read(Request, kw_only=True):
    writeable: bool
    answer: Answer | None = None  # one that is left for the sending thread to finish
    watched: tuple[Channel, int] | None = None  # its latest request, as one value since two threads use it
    outcome: Array | Exception | None = None
    waiter: "Future[None] | None" = None


class AsyncReads:
    def __init__(
        self, connection: Connection, sender: Sender, reader: Reader, as_array: Callable[[HostData, bool], Array]
    ) -> None:
        """`as_array` gives a value to the caller, who may want it writeable."""
        self._as_array = as_array
        self._connection = connection
        self._sender = sender
        self._reader = reader
        self._again: deque[_Read] = deque()  # which were sent, and failed for a passing reason
        self._waiting: OrderedDict[_Read, None] = OrderedDict()
        self._late: OrderedDict[_Read, None] = OrderedDict()  # which have used half of their time
        self._sending = _Thread("tensorbroker sends", self._send_all)
        self._receiving = _Thread("tensorbroker receives", self._receive_all)
        self._channels: deque[Channel] = deque()  # that have reads in flight
        self._due: dict[AbstractEventLoop, list[Future[None]]] = {}  # for the receiving thread to wake
        # A fetch brings all of a call's results, so the reads of the others wait for it here.
        self._fetches: dict[Call, list[_Read]] = {}
        self._fetches_lock = threading.Lock()

    def start(self, node: Node, seconds: float | None, writeable: bool) -> Coroutine[Any, Any, Array]:
        read = _Read((node,), Deadline(seconds), writeable=writeable)
        try:
            if (known := known_value(node)) is None:
                self._start(read, node)
            elif writeable and known.array.nbytes >= _LARGE_BYTES:
                return self._copied(known)
            else:
                read.outcome = self._as_array(known, writeable)
        except Exception as error:
            read.outcome = error
        return self._result(read)

    def stop(self) -> None:
        self._sending.stop()
        self._receiving.stop()

    def _start(self, read: _Read, node: Node) -> None:
        connection = self._connection
        connection.require_open()
        self._reader.prepare(node)
        self._sender.leave_to_read(node)
        # A lone read is spared a thread's delay. The others gather until the loop lets go of the interpreter.
        is_alone = not (self._waiting or self._late) and (worker := connection.worker) and not worker.channel.reads
        if not (is_alone and node.spec.nbytes < _LARGE_BYTES and connection.at_once(self._ask, read, NO_WAITING)):
            self._waiting[read] = None
            self._sending.wake()

    async def _copied(self, data: HostData) -> Array:
        import asyncio  # it is slow to import, and whoever awaits this has it already

        return await asyncio.to_thread(self._as_array, data, True)

    async def _result(self, read: _Read) -> Array:
        import asyncio  # it is slow to import, and whoever awaits this has it already

        # The outcome may come at any moment, so it is looked for only once the waiter is there to be woken.
        loop = asyncio.get_running_loop()
        waiter = read.waiter = loop.create_future()
        if read.outcome is None:
            timer = None if (left := read.deadline.left()) is None else loop.call_later(left, _release, waiter)
            try:
                await waiter
            finally:
                if timer is not None:
                    timer.cancel()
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

    # Sending.

    def _send_all(self) -> None:
        connection = self._connection
        while self._again or self._waiting or self._late:
            try:
                channel = connection.locked(connection.until_closed, lambda worker: worker.channel)
                # Which reads go is decided once there is credit, and the lock is free until then.
                with contextlib.suppress(ConnectionError):
                    channel.wait(channel.has_credit, connection.until_closed)
                connection.locked(connection.until_closed, self._send_some)
            except Blamed:
                pass  # the read that was in flight on that worker gets it
            except Exception as cause:
                error = closed() if connection.closed else cause
                while (read := self._next()) is not None:
                    self._end(read, copy.copy(error))  # raising one adds to its traceback

    def _send_some(self, worker: WorkerState) -> None:
        with worker.channel.one_message():
            for _ in range(_READS_PER_TURN):
                if not worker.channel.has_credit() or (read := self._next()) is None:
                    return
                try:
                    self._send(worker, read)
                except Exception as error:
                    if isinstance(error, ConnectionError) and not isinstance(error, WorkerLost):
                        self._again.appendleft(read)
                        raise
                    if isinstance(error, Blamed):
                        read.condemn(error)
                    self._end(read, error)

    def _send(self, worker: WorkerState, read: _Read) -> None:
        read.deadline.slice()  # which raises if it has timed out or been cancelled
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
            self._ask(worker, read, read.deadline)

    def _next(self) -> _Read | None:
        """The oldest, unless some have used half of their time. That is overload, in which the oldest would always
        be answered just too late. So those go last, and a new read goes before one that has less time left.
        """
        if self._again:
            return self._again.popleft()
        while (oldest := _take(self._waiting, newest=False)) is not None and oldest.deadline.is_half_over():
            self._late[oldest] = None
        if oldest is None:
            return _take(self._late, newest=True)
        if not self._late or (newest := _take(self._waiting, newest=True)) is None:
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
        channel.watch(number, partial(self._arrived, read))
        if read.deadline.cancelled:
            channel.unwatch(number)
            self._resume_others(read.call)
        if channel not in self._channels:
            self._channels.append(channel)
        return self._receiving.wake()

    # Receiving.

    def _receive_all(self) -> None:
        while self._channels:
            self._channels.popleft().collect(self._wake_due)

    def _arrived(self, read: _Read, answer: Answer | None) -> None:
        try:
            if self._reader.may_wait(read, answer):
                # Its caller has a timer of its own, so the sending thread can see a purge through.
                read.answer, read.patience = answer, self._connection.until_closed
            elif (data := self._reader.finish(read, answer)) is not None:
                return self._end(read, self._as_array(data, read.writeable))
            self._connection.require_open()
        except Exception as error:
            return self._end(read, error)
        finally:
            self._resume_others(read.call)
        self._again.append(read)
        return self._sending.wake()

    def _end(self, read: _Read, outcome: Array | Exception) -> None:
        if read.deadline.cancelled:
            return  # no one would take an error, whose traceback keeps the read and its inputs in a cycle
        read.outcome = outcome
        if (waiter := read.waiter) is None:
            return
        if threading.get_ident() == self._receiving.ident:
            # Waking a loop hands it the interpreter, so that is done once for all the answers that came together.
            self._due.setdefault(waiter.get_loop(), []).append(waiter)
        else:
            _wake(waiter.get_loop(), [waiter])

    def _wake_due(self) -> None:
        while self._due:
            _wake(*self._due.popitem())


class _Thread:
    """Calls a function after each `wake`. It runs only from the first, since most programs have no event loop."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self.ident: int | None = None
        self._name = name
        self._work = work
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._stopping = False
        self._running = threading.Lock()

    def wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)
        if self._running.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name=self._name, daemon=True).start()
            except RuntimeError:
                self._running.release()
                raise

    def stop(self) -> None:
        self._stopping = True
        self._wakes.put(None)

    def _run(self) -> None:
        self.ident = threading.get_ident()
        while not (self._stopping and self._wakes.empty()):
            self._wakes.get()
            self._work()
        self.ident = None
        self._running.release()
        if not self._wakes.empty():
            self.wake()  # a read that raced with the closing of its client must still end


def _take(reads: OrderedDict[_Read, None], newest: bool) -> _Read | None:
    try:
        return reads.popitem(last=newest)[0]
    except KeyError:
        return None


def _wake(loop: "AbstractEventLoop", waiters: "list[Future[None]]") -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(_release, *waiters)


def _release(*waiters: "Future[None]") -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
