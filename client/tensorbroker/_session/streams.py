"""Streams of tokens that the worker generates. Any number of threads and event loops may read them.

A reader only takes the tokens that have come, and leaves a note when it wants more. One thread sends what the notes
ask for, and another receives. So no reader waits for a lock, credit or a worker, and Ctrl-C never meets a socket.

A stream is open on the worker only while it has tokens to come. After a pause, a lost worker or a fork, it is
opened again under a new number, with its tokens so far. After a lost worker it starts alone, so that if it kills
the next one too, the next lease names it.
"""

import contextlib
import copy
import sys
import threading
from collections import OrderedDict, deque
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbroker._graph.origins import Program
from tensorbroker._session.alarms import Alarms, wake
from tensorbroker._session.background import OnDemandThread
from tensorbroker._session.connection import Connection, closed
from tensorbroker._session.fallbacks import warn_of_ops
from tensorbroker._session.retries import Request, Retries
from tensorbroker._session.worker_state import WorkerState
from tensorbroker._transport.channel import Channel
from tensorbroker._transport.deadline import UNLIMITED, Deadline
from tensorbroker_protocol.errors import Blamed, Error, Timeout
from tensorbroker_protocol.messages import compute

if TYPE_CHECKING:
    from asyncio import Future

WINDOW = 64  # the tokens that a stream may be ahead of its reader, who asks for more at half
_MESSAGE_BYTES = 2**22
_OPENING_BYTES = 2**10  # so a message opens no more streams than a client may have
_NUMBER_BYTES = 16


class StreamDeadline(Deadline):
    def timeout(self) -> Timeout:
        return Timeout(f"the text was not done within {self.seconds:g} s. Allow a longer timeout, or fewer tokens.")


class Stream(Request, kw_only=True):
    """Its counts leave out the prompt. `failures` are the workers that it has lost since its last token."""

    program: Program
    opening: compute.Generate  # with the prompt alone, and neither a number nor a handle
    ends: frozenset[int]
    most: int
    ids: list[int] = []  # noqa: RUF012, since a Struct makes a new one for each instance
    logprobs: list[float] = []  # noqa: RUF012
    taken: int = 0
    wanted: int = 0
    allowed: int = 0  # as the worker was last told
    is_over: bool = False  # no more tokens will come
    error: Exception | None = None
    waiter: "Future[None] | SimpleQueue[None] | None" = None
    process: object = None  # that of the `Streams` which has been asked for it


class Streams:
    def __init__(self, connection: Connection, retries: Retries) -> None:
        self._connection = connection
        self._retries = retries
        self._numbers = count(1)
        self.after_fork()

    def after_fork(self) -> None:
        """A child opens only those of its parent's streams that it reads."""
        self._process = object()
        self._noted: deque[Stream] = deque()  # that want more, or have been closed
        self._sending = OnDemandThread("tensorbroker sends streams", self._send_all)
        self._receiving = OnDemandThread("tensorbroker receives tokens", self._receive_all)
        self._alarms = Alarms()
        self._lock = threading.Lock()  # of the two threads, for what follows. Neither waits while it has it
        self._worker: WorkerState | None = None
        self._open: dict[int, Stream] = {}  # on that worker, by number
        self._paused: list[int] = []  # the numbers that it has yet to be told to stop
        self._queued: OrderedDict[Stream, None] = OrderedDict()

    def stop(self) -> None:
        self._sending.stop()
        self._receiving.stop()

    # For a stream's reader.

    def new(self, program: Program, opening: compute.Generate, deadline: Deadline) -> Stream:
        """It starts when its reader first waits."""
        ends, most = frozenset(opening.ends), opening.most - opening.prompt_length
        return Stream((), deadline, program=program, opening=opening, ends=ends, most=most, is_over=not most)

    def take(self, stream: Stream) -> int:
        """The place of its next token, which has come."""
        stream.taken += 1
        if stream.wanted - stream.taken <= WINDOW // 2 and stream.wanted < stream.most and not stream.is_over:
            self._ask(stream)
        return stream.taken - 1

    def wait(self, stream: Stream) -> bool:
        """For a token to take. False at the stream's end."""
        deadline = self._before_waiting(stream)
        stream.waiter = bell = SimpleQueue[None]()
        try:
            while _must_wait(stream):
                left = deadline.left()
                bell.get(timeout=left and min(left, threading.TIMEOUT_MAX))
        except Empty:
            raise deadline.timeout() from None
        finally:
            stream.waiter = None
        return _has_token(stream)

    async def wait_async(self, stream: Stream) -> bool:
        loop, deadline = sys.modules["asyncio"].get_running_loop(), self._before_waiting(stream)
        while True:
            # A token may come at any moment, so it is looked for only once the waiter is there to be woken.
            stream.waiter = waiter = loop.create_future()
            alarm = None
            try:
                if not _must_wait(stream):
                    return _has_token(stream)
                if (left := deadline.left()) is not None:
                    if not left:
                        raise deadline.timeout()
                    alarm = self._alarms.add(loop, waiter, left)
                await waiter
            finally:
                stream.waiter = None
                if alarm is not None:
                    alarm.remove(waiter)

    def close(self, stream: Stream) -> None:
        """A finaliser may call it."""
        if not stream.is_over:
            stream.is_over = True
            self._noted.append(stream)
            self._sending.nudge()

    def release(self, stream: Stream) -> None:
        """Let one that has failed here go on in another route. A note of it may still come, and is passed over."""
        stream.process, stream.number, stream.failures, stream.error = None, 0, 0, None
        stream.is_over = False

    def _before_waiting(self, stream: Stream) -> Deadline:
        """Without a timeout of the stream's own, the client's goes for each token."""
        if _must_wait(stream):
            self._connection.require_open()
            if stream.process is not self._process:
                self._ask(stream)
        if stream.deadline.seconds is not None or (seconds := self._connection.options.timeout) is None:
            return stream.deadline
        return _TokenDeadline(seconds)

    def _ask(self, stream: Stream) -> None:
        stream.wanted, stream.process = min(stream.most, stream.taken + WINDOW), self._process
        self._noted.append(stream)
        self._sending.wake()

    # Sending.

    def _send_all(self) -> None:
        connection = self._connection
        while self._sort_notes():
            try:
                channel = connection.locked(connection.until_closed, lambda worker: worker.channel)
                # The connection's lock is free while this waits, so that other threads' reads can go.
                with contextlib.suppress(ConnectionError):
                    channel.wait(channel.has_credit, connection.until_closed)
                connection.locked(connection.until_closed, self._send_some)
            except Blamed:
                pass  # a read was in flight on that worker, and gets it
            except Exception as cause:
                self._fail_all(closed() if connection.closed else cause)

    def _sort_notes(self) -> bool:
        """Is there anything to tell a worker? The notes that remain are those of open streams."""
        with self._lock:
            for _ in range(len(self._noted)):
                if self._is_open(stream := self._noted.popleft()):
                    self._noted.append(stream)
                else:
                    self._queue(stream)
            return bool(self._noted) or self._has_work()

    def _send_some(self, worker: WorkerState) -> None:
        channel = worker.channel
        if not channel.has_credit():
            return
        with self._lock:
            if worker is not self._worker:
                self._leave_worker()
                self._worker = worker
            while self._paused:
                channel.add(compute.Stop(self._paused.pop()))
            for _ in range(min(len(self._noted), compute.MAX_STREAMS)):
                self._tell(channel, self._noted.popleft())
            size = 0
            while self._queued and len(self._open) < compute.MAX_STREAMS and size < _MESSAGE_BYTES:
                size += self._start(worker, self._queued.popitem(last=False)[0])
        self._receiving.wake()
        if channel.outbox:
            channel.flush(UNLIMITED)

    def _tell(self, channel: Channel, stream: Stream) -> None:
        if not self._is_open(stream):
            self._queue(stream)
        elif stream.is_over:
            channel.add(compute.Stop(stream.number))
            del self._open[stream.number]
        elif stream.wanted > stream.allowed:
            stream.allowed = stream.wanted
            channel.add(compute.Allow(stream.number, stream.opening.prompt_length + stream.allowed))

    def _start(self, worker: WorkerState, stream: Stream) -> int:
        """Returns about how many bytes that adds to the message."""
        opening = stream.opening
        if (left := stream.deadline.left()) == 0:
            _ring([_end(stream, stream.deadline.timeout())])
        elif stream.ids and _is_whole(stream):
            _ring([_end(stream)])  # the process was forked just as its last token came
        elif stream.number == self._connection.leases.current.blamed_stream:
            _ring([_end(stream, Blamed("this text killed a worker while it ran alone, so it is not tried again"))])
        if stream.is_over:
            return 0
        stream.worker, stream.number, stream.allowed = worker, next(self._numbers), stream.wanted
        self._open[stream.number] = stream
        del stream.logprobs[len(stream.ids) :]
        step = opening.replace(
            stream=stream.number,
            handle=worker.programs.handle(stream.program),
            tokens=opening.tokens + np.array(stream.ids, "int32").tobytes(),
            allowed=opening.prompt_length + stream.allowed,
            timeout=left,
            isolated=stream.failures > 0,
        )
        size = _OPENING_BYTES + len(step.tokens) + _NUMBER_BYTES * (len(step.ends) + len(step.sampling.logit_bias))
        size += sum([len(constant) for constant in step.inputs if isinstance(constant, bytes)])
        worker.channel.add(step, size)
        return size

    def _fail_all(self, error: Exception) -> None:
        with self._lock:
            noted = [self._noted.popleft() for _ in range(len(self._noted))]
            streams = [*self._open.values(), *self._queued, *[x for x in noted if x.process is self._process]]
            self._open, self._queued, self._paused = {}, OrderedDict(), []
        _ring([_end(stream, copy.copy(error)) for stream in streams])  # raising an error adds to its traceback

    # Receiving.

    def _receive_all(self) -> None:
        while self._open and (worker := self._worker) is not None:
            channel, is_lost = worker.channel, False
            try:
                channel.wait(partial(self._has_news, worker), UNLIMITED)
            except Exception:
                is_lost = True
            changed: list[Stream] = []
            with self._lock:
                while channel.streamed:
                    self._take(channel.streamed.popleft(), changed)
                if is_lost and worker is self._worker:
                    self._leave_worker()
                has_work = self._has_work()
            _ring(changed)
            if self._connection.closed:
                self._fail_all(closed())
            elif has_work:
                self._sending.wake()

    def _has_news(self, worker: WorkerState) -> bool:
        return bool(worker.channel.streamed) or not self._open or worker is not self._worker

    def _take(self, record: compute.Tokens | compute.Ended, changed: list[Stream]) -> None:
        opened = self._open
        if isinstance(record, compute.Ended):
            if (stream := opened.pop(record.stream, None)) is not None:
                changed.append(_end(stream, None if record.failure is None else record.failure.exception()))
            return
        for place, (number, token) in enumerate(zip(record.streams, record.ids)):
            if (stream := opened.get(number)) is None:
                continue
            if stream.opening.logprobs:
                stream.logprobs.append(record.logprobs[place])
            stream.ids.append(token)
            stream.failures = 0
            changed.append(stream)
            if _is_whole(stream):
                _end(opened.pop(number))
            elif len(stream.ids) >= stream.allowed >= stream.wanted:
                del opened[number]
                self._paused.append(number)

    # For both threads, under the lock.

    def _has_work(self) -> bool:
        return bool(self._paused or (self._queued and len(self._open) < compute.MAX_STREAMS))

    def _is_open(self, stream: Stream) -> bool:
        return self._open.get(stream.number) is stream

    def _queue(self, stream: Stream) -> None:
        if stream.is_over or stream.process is not self._process:
            self._queued.pop(stream, None)
        elif stream.wanted > len(stream.ids):
            self._queued[stream] = None

    def _leave_worker(self) -> None:
        """The streams that were open on it go first on the next."""
        lost, self._open, self._paused = self._open, {}, []
        for stream in reversed(lost.values()):
            try:
                self._retries.after_loss(stream, needs_tensors=False)
            except Error as error:
                _ring([_end(stream, copy.copy(error))])
            self._queue(stream)
            if stream in self._queued:
                self._queued.move_to_end(stream, last=False)


class _TokenDeadline(Deadline):
    def timeout(self) -> Timeout:
        return Timeout(f"no token came within the client's timeout of {self.seconds:g} s. Allow a longer one.")


def _is_whole(stream: Stream) -> bool:
    return stream.ids[-1] in stream.ends or len(stream.ids) >= stream.most


def _must_wait(stream: Stream) -> bool:
    return not stream.is_over and stream.taken == len(stream.ids)


def _has_token(stream: Stream) -> bool:
    """The tokens that came before a failure are taken first."""
    if stream.worker is not None and stream.worker.channel.fallbacks:
        warn_of_ops(stream.worker.channel.fallbacks)
    if stream.taken < len(stream.ids):
        return True
    if stream.error is not None:
        raise copy.copy(stream.error)  # or its traceback and the stream would keep each other
    return False


def _end(stream: Stream, error: Exception | None = None) -> Stream:
    if not stream.is_over:
        stream.error = error
        stream.is_over = True
    return stream


def _ring(streams: list[Stream]) -> None:
    """Wake their readers, and each event loop only once."""
    futures: list[Any] = []
    for stream in streams:
        if type(waiter := stream.waiter) is SimpleQueue:
            waiter.put(None)
        elif waiter is not None:
            futures.append(waiter)
    wake(futures, None)
