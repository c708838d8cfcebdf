"""One lease's conversation with its worker: steps out within their credit, and answers in by number."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter
from typing import Any

import zmq

from tensorbroker._transport.deadline import UNLIMITED, Deadline
from tensorbroker._transport.locks import if_free
from tensorbroker._transport.shortcut import Shortcut
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.host import sockets
from tensorbroker_protocol.host.addresses import is_tcp
from tensorbroker_protocol.host.keys import Keys
from tensorbroker_protocol.host.linux import usable_cores
from tensorbroker_protocol.host.shared_memory import Segment
from tensorbroker_protocol.host.values import may_spin
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.messages.control import Lease

# A worker answers pings however busy it is. The broker replaces a silent one sooner than we give up.
_PING_SECONDS = 2.0
_SILENCE_SECONDS = 30.0
# No answer overtakes a long frame, so over a network a large transfer may be silent for longer.
_SLOWEST_BYTES_PER_SECOND = 2**16
# Waking from sleep is a third of a small request's time, so a client whose answers come this fast stays awake.
# With cores to spare, that goes for a crowd too, whose worker would otherwise spend its time on waking them.
_SPIN_SECONDS = 0.0012 if usable_cores() >= 8 else 0.0004
# With cores to spare, a longer wait that repeats is slept through until its end is near, and spins from there.
_FORESEEN_SECONDS = 0.02 if usable_cores() >= 8 else _SPIN_SECONDS
_EARLY_SECONDS = 0.0002
_CAN_SPIN = hasattr(os, "sched_yield")
_CORES_TO_SPIN_ON_TCP = 4
_OUTBOX_STEPS = 32
_OUTBOX_BYTES = 2**22
# The data of the calls that share a message. With their headers, they then still fit the shortcut.
_MESSAGE_BYTES = compute.PACKET_BYTES - 2**14
_ANSWERS = frozenset({compute.Done, compute.Inspected, compute.Purged})

Answer = tuple[Any, Any]  # a record, and its raw frame if it has one


class Channel:
    """Sending is for the holder of the connection's lock. Any thread may wait.

    Requests and answers have a socket each, so a thread that waits never holds up one that sends. Whichever
    waiter comes first receives for all. Once the worker is gone, every method raises ConnectionError.
    """

    def __init__(self, lease: Lease, keys: Keys | None, deadline: Deadline) -> None:
        self.broken = False
        self.worker = (lease.address, lease.pid, lease.key)
        self.sent = 0  # the last request's number
        self.outbox: list[Any] = []
        self.pins: list[Any] = []  # what the worker may use until the outbox is acknowledged
        self.fallbacks: deque[compute.FellBack] = deque()  # that the user has not been warned of
        self.shared_memory: bool | None = None
        self.refusal: Exception | None = None  # why the worker ended the session, if it said
        self.watchers: dict[
            int, Any
        ] = {}  # for each request that no thread waits for, whoever is to get its answer
        self.arrivals: deque[int] = deque()  # the watched requests that have their answers
        self.streamed: deque[compute.Tokens | compute.Ended] = deque()
        self._outbox_bytes = 0
        self._gathers = False  # do calls wait in `_message` for the next ones?
        self._message: list[Any] = []  # the steps and requests that are about to go, which have taken their credit
        self._message_bytes = self._first_number = 0
        self._unacknowledged: dict[int, tuple[int, list[Any]]] = {}  # each request's cost and pins
        self._overtakable: set[int] = set()  # the first of each such message that went by ZeroMQ
        self._spent = self._refunded = 0
        self._answers: dict[int, Answer | None] = {}
        self._silence = self._pinged_at = 0.0
        self._sending = threading.Lock()
        self._receiving = threading.Lock()
        self._followers: dict[threading.Lock, Callable[[], object]] = {}  # a bell for each, and what it waits for
        self._remote = is_tcp(lease.address)
        # On TCP, with few cores, spinning holds up the threads that encrypt, and makes a request slower.
        self._may_spin = may_spin() and _CAN_SPIN and (not self._remote or usable_cores() >= _CORES_TO_SPIN_ON_TCP)
        keys = None if keys is None or lease.key is None else Keys(keys.secret, lease.key)
        self._requests = sockets.Link(lease.address, keys=keys)
        self._replies = sockets.Link(lease.address, keeps_answers=True, keys=keys)
        self._token = lease.token
        self._shortcut_name: str | None = None  # until it is tried
        self._shortcut: Shortcut | None = None
        self._readable: list[tuple[Any, int]] = [(self._replies.socket, sockets.POLLIN)]
        self._last_wait = float("inf")
        self._looking_since = 0.0  # if a loop has looked in vain since the last message, which counts as waiting
        try:
            self._open(lease.token, deadline)
        except BaseException as error:
            self.close()
            if isinstance(error, ConnectionError) and self._remote:
                raise ConnectionError(
                    f"{lease.address} cannot be reached. Check the worker's --advertise, and that its port is open."
                ) from None
            raise

    def _open(self, token: bytes, deadline: Deadline) -> None:
        probe = None
        with contextlib.suppress(OSError):
            probe = None if self._remote else Segment(4096)
        try:
            ref = probe.ref() if probe else None
            self._replies.send(compute.TO_WORKER.encode([compute.Open(token, True, ref)]))
            self.signal(compute.Open(token, False))
            self.wait(lambda: self.shared_memory is not None, deadline)
        finally:
            if probe is not None:
                probe.close()

    @property
    def unsettled(self) -> bool:
        return bool(self.outbox or self._unacknowledged)

    @property
    def reads(self) -> int:
        """How many requests are awaited."""
        return len(self._answers)

    def add(self, step: Any, size: int = 0) -> None:
        self.outbox.append(step)
        self._outbox_bytes += size

    def flush_if_full(self, deadline: Deadline) -> None:
        if len(self.outbox) >= _OUTBOX_STEPS or self._outbox_bytes >= _OUTBOX_BYTES:
            self.flush(deadline)

    def flush(self, deadline: Deadline) -> None:
        self.wait_for_credit(deadline)
        self.send(compute.Wait(self.sent + 1))

    def has_credit(self) -> bool:
        return self._spent - self._refunded < compute.CREDIT_BYTES

    def wait_for_credit(self, deadline: Deadline) -> None:
        if self._spent - self._refunded >= compute.CREDIT_BYTES:
            if self._message:
                self._send_message(None)
            self.wait(self.has_credit, deadline)

    @contextlib.contextmanager
    def one_message(self) -> Iterator[None]:
        """Calls that follow one another in this block go together."""
        self._gathers = True
        try:
            yield
        finally:
            self._gathers = False
            if self._message and not self.broken:
                self._send_message(None)

    def ask(self, request: Any, size: int = 0) -> int:
        """Send a request, numbered `sent + 1`, for `receive` or `watch`. `size` is of its data and its answer's."""
        self._answers[request.request] = None
        # However large the answer, and however long it takes, other requests can still be sent.
        self._outbox_bytes += min(size, compute.CREDIT_BYTES // 2)
        self.send(request)
        return self.sent

    def send(self, request: Any, chunk: compute.Chunk | None = None, frame: Any = None) -> None:
        try:
            if chunk is not None:
                self.add(chunk, frame.size)
            is_call, size = type(request) is compute.Call, self._outbox_bytes
            if self._message and (self.outbox or not is_call or self._message_bytes + size > _MESSAGE_BYTES):
                self._send_message(None)
            self.sent = request.request
            self._spent += (cost := max(compute.CALL_COST if is_call else compute.REQUEST_COST, size))
            self._unacknowledged[self.sent] = (cost, self.pins)
            if not self._message:
                self._message, self._message_bytes, self._first_number = self.outbox, 0, self.sent
            self._message.append(request)
            self._message_bytes += size
            self.outbox, self.pins, self._outbox_bytes = [], [], 0
            if not (is_call and self._gathers):
                self._send_message(frame)
        except BaseException:
            # After an interrupt here, no one knows what the worker got. A new lease starts clean.
            self.broken = True
            raise

    def signal(self, record: Any) -> None:
        """Send a record that skips the queue and needs no credit."""
        header = compute.TO_WORKER.encode([record])
        with self._sending:
            if self.broken:
                raise ConnectionError("the worker is gone")
            self._requests.send(header)

    def receive(self, number: int, deadline: Deadline) -> Answer:
        """If the wait is given up, the work that the request needs is cancelled."""
        answers = self._answers
        try:
            self.wait(partial(answers.get, number), deadline)
        except BaseException:
            self.give_up(number)
            raise
        answer = answers.pop(number)
        assert answer is not None
        return answer

    def watch(self, number: int, watcher: object) -> None:
        """Have `next_arrival` give the answer with this object."""
        self.watchers[number] = watcher
        if self._answers.get(number) is not None:
            self.arrivals.append(number)
            self._wake_followers()

    def unwatch(self, number: int) -> None:
        if self.watchers.pop(number, None) is not None:
            self.give_up(number)

    def wait_for_arrivals(self) -> None:
        """If the worker goes first, every watched request arrives without an answer."""
        try:
            self.wait(lambda: self.arrivals or not self.watchers, UNLIMITED)
        except Exception:
            self.arrivals.extend(list(self.watchers))

    def next_arrival(self, is_for_others: Callable[[Any], bool] | None) -> tuple[Any, Answer | None] | None:
        """A watcher and its answer. Several threads may be taking them."""
        while True:
            try:
                number = self.arrivals.popleft()
            except IndexError:
                return None
            if is_for_others and (watcher := self.watchers.get(number)) is not None and is_for_others(watcher):
                self.arrivals.appendleft(number)
                return None
            if (watcher := self.watchers.pop(number, None)) is not None:
                return watcher, self._answers.pop(number)

    def look(self) -> bool:
        """Take a message if one has come. False if another thread is receiving, or the worker is gone."""
        self._looking_since = self._looking_since or perf_counter()
        try:
            return if_free(self._receiving, 0, self._receive_ready) and not self.broken
        except Exception:
            return False  # the channel is now broken, which every waiter finds out for itself
        finally:
            if self._followers:
                self._wake_followers(successor=True)

    @property
    def spin_seconds(self) -> float:
        """For how long it pays to `look` again and again, where a thread would otherwise wait."""
        return _SPIN_SECONDS if self._last_wait < _SPIN_SECONDS else 0.0

    def give_up(self, number: int) -> None:
        self._answers.pop(number, None)
        with contextlib.suppress(ConnectionError):
            self.signal(compute.Cancel(number))

    def drain(self) -> None:
        """Take the answers that have arrived, if no other thread is doing so."""
        try:
            if_free(self._receiving, 0, self._receive_all)
        finally:
            if self._followers:
                self._wake_followers(successor=True)

    def _receive_all(self) -> None:
        ended = self.broken or self._replies.broken()  # a broken channel may be closed
        while self._receive_ready():
            pass
        self.broken = self.broken or ended

    def _receive_ready(self) -> bool:
        if self.broken or not (ready := sockets.poll(self._readable, 0)):
            return False
        self._read(ready[0][0])
        return True

    def close(self) -> None:
        self.broken = True
        with self._sending:
            self._requests.close()
        with self._receiving:
            self._replies.close()
            if self._shortcut is not None:
                self._shortcut.close()

    def _send_message(self, frame: Any) -> None:
        try:
            header, self._message = compute.TO_WORKER.encode(self._message), []
            with self._sending:
                if self.broken:
                    raise ConnectionError("the worker is gone")
                # Only an awaited message that has none to overtake may take the shortcut.
                if frame is None and self.sent in self._answers and not self._overtakable:
                    if self._shortcut_name is not None:
                        self._open_shortcut(self._shortcut_name)
                    if self._shortcut is not None and self._shortcut.send(header):
                        return
                self._overtakable.add(self._first_number)
                self._requests.send(header, frame)
        except BaseException:
            self.broken = True
            raise

    def _open_shortcut(self, name: str) -> None:
        self._shortcut_name = None
        with contextlib.suppress(OSError):
            self._shortcut = Shortcut(name, self._token)
            # It is read first, since what came by it is never the later.
            self._readable = [(self._shortcut.descriptor, sockets.POLLIN), *self._readable]

    def wait(self, done: Callable[[], object], deadline: Deadline) -> None:
        """Receive, or let another thread do so, until `done` gives something true."""
        try:
            while not done():
                if self.broken:
                    raise self.refusal or ConnectionError("the worker is gone")
                seconds = deadline.slice()
                if not if_free(self._receiving, 0, self._receive_for, done, seconds):
                    self._follow(done, seconds)
                elif self._followers:
                    self._wake_followers()
        finally:
            if self._followers and not self._receiving.locked():
                self._wake_followers(successor=True)

    def _receive_for(self, done: Callable[[], object], seconds: float) -> None:
        if not (self.broken or done()):
            self._receive_one(seconds)

    def _follow(self, done: Callable[[], object], seconds: float) -> None:
        bell = threading.Lock()
        bell.acquire()
        self._followers[bell] = done
        try:
            if self._receiving.locked() and not done():
                bell.acquire(timeout=seconds)
        finally:
            self._followers.pop(bell, None)

    def _wake_followers(self, successor: bool = False) -> None:
        """Wake the threads whose wait is over. With `successor`, wake one more, to receive for the rest."""
        for bell, done in list(self._followers.items()):
            if ((over := self.broken or done()) or successor) and self._followers.pop(bell, None) is not None:
                bell.release()
                successor = successor and bool(over)

    def _receive_one(self, seconds: float) -> None:
        readable, started, ready = self._readable, perf_counter(), None
        # Other waiters would need the interpreter. A stream awaits no answer, and its worker never waits for it.
        if self._last_wait < _FORESEEN_SECONDS and len(self._answers) == 1 and not self.watchers:
            nap = int((self._last_wait - _EARLY_SECONDS) * 1000) if self._last_wait > _SPIN_SECONDS else 0
            ready = sockets.poll(readable, nap)
            until = perf_counter() + _SPIN_SECONDS
            while not ready and perf_counter() < until:
                os.sched_yield()
                ready = sockets.poll(readable, 0)
        if not (ready := ready or sockets.poll(readable, int(seconds * 1000) + 1)):
            self._last_wait = float("inf")
            self._endure(seconds)
            return
        if self._may_spin:
            self._last_wait = perf_counter() - (self._looking_since or started)
        self._read(ready[0][0])

    def _read(self, source: object) -> None:
        """Take a message from the socket or the descriptor that has one."""
        try:
            if source is (socket := self._replies.socket):
                self._take(socket.recv(), socket)
            elif self._shortcut is not None:
                if header := self._shortcut.receive():
                    self._take(header, None)
                elif header is not None:
                    self._readable = self._readable[1:]  # ZeroMQ tells why, and may still bring a last answer
        except BaseException:
            self.broken = True
            raise

    def _take(self, header: bytes, socket: sockets.Socket | None) -> None:
        """`socket` has the message's raw frame, if there is one."""
        self._silence = self._pinged_at = self._looking_since = 0.0
        for record in compute.FROM_WORKER.decode(header):
            kind, frame = type(record), None
            if kind not in _ANSWERS:
                self._note(record)
                continue
            number = record.request
            if kind is compute.Done and record.data is None and socket is not None and socket.get(zmq.RCVMORE):
                frame = socket.recv(copy=False)
            if not (kind is compute.Done and record.unsettled):
                self._refunded += self._unacknowledged.pop(number)[0]
            self._overtakable.discard(number)
            if number in self._answers:
                self._answers[number] = (record, frame)
                if number in self.watchers:
                    self.arrivals.append(number)

    def _note(self, record: Any) -> None:
        match record:
            case compute.Tokens() | compute.Ended():
                self.streamed.append(record)
            case compute.Opened(shared_memory, shortcut):
                self._shortcut_name, self.shared_memory = shortcut, shared_memory
            case compute.Settled(number):
                self._refunded += self._unacknowledged.pop(number)[0]
            case compute.FellBack():
                self.fallbacks.append(record)
            case compute.Closed(failure):
                if failure.kind != "WorkerLost":
                    self.refusal = Error(f"the worker ended the session: {failure.message}")
                self.broken = True

    def _endure(self, seconds: float) -> None:
        self._silence += seconds
        allowed = _SILENCE_SECONDS
        if self._remote:
            costs = [cost for cost, _ in list(self._unacknowledged.values())]
            allowed += sum([max(0, cost - compute.REQUEST_COST) for cost in costs]) / _SLOWEST_BYTES_PER_SECOND
        # The last answers can arrive just before the connection ends.
        if (self._replies.broken() and not self._replies.socket.poll(0)) or self._silence > allowed:
            self.broken = True
        elif self._silence - self._pinged_at > _PING_SECONDS:
            self._pinged_at = self._silence
            with contextlib.suppress(ConnectionError):
                self.signal(compute.Ping())
