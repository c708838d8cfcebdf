"""The worker's loop: sockets, the device and threads wake it, and it never waits for any one of them."""

import contextlib
import gc
import time
from collections import Counter
from pathlib import Path
from typing import Any

import zmq

from tensorbroker_protocol.errors import AuthError, Failure, ProtocolError
from tensorbroker_protocol.host import sockets
from tensorbroker_protocol.host.addresses import is_tcp
from tensorbroker_protocol.host.handshake import Gate, key_of
from tensorbroker_protocol.host.linux import usable_cores
from tensorbroker_protocol.host.shared_memory import map_segment
from tensorbroker_protocol.host.values import may_spin
from tensorbroker_protocol.messages import compute, control
from tensorbroker_worker.scheduling.lanes import Lanes
from tensorbroker_worker.scheduling.memory import Memory
from tensorbroker_worker.serving.principals import Account
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.replies import Debt, Replies
from tensorbroker_worker.serving.session import Services, Session
from tensorbroker_worker.serving.shortcuts import Shortcuts
from tensorbroker_worker.serving.steps import Steps
from tensorbroker_worker.serving.uploads import Piece
from tensorbroker_worker.serving.usage import usage

_REQUESTS = frozenset({compute.Call, compute.Read, compute.Wait, compute.Purge, compute.Inspect})
_CALLS = frozenset({compute.Call})
_UNQUEUED = frozenset({compute.Open, compute.Chunk, compute.Cancel, compute.Ping})
_MESSAGES_PER_ROUND = 128
_LARGE_BYTES = 2**12
_OVERTIME_SECONDS = 0.1
# A poll takes several system calls, so a loop that is not going to sleep looks at the broker only this often.
_LOOK_SECONDS = 0.002
# The next request often comes this soon, and waking for it would add a third to its time. With few cores, the
# loop would only be in the client's way.
_LINGER_SECONDS = 0.0003 if usable_cores() >= 4 else 0.0
# A full garbage collection visits every plan, and stops the loop for as long. So it waits for a quiet second.
_COLLECTIONS_OWED, _MAX_COLLECTIONS_OWED = 10, 500
# A client that keeps to its credit stays below this.
_MAX_DEBT = compute.CREDIT_BYTES + 2 * sockets.MAX_FRAME_BYTES
_NO_SESSION = compute.FROM_WORKER.encode([compute.Closed(Failure("WorkerLost", "the lease has ended"))])


class Server:
    def __init__(
        self, memory: Memory, lanes: Lanes, published: Published, socket: sockets.Router, blame_file: Path
    ) -> None:
        self._memory = memory
        self._lanes = lanes
        self._published = published
        self._steps = Steps(lanes, memory, self._published, blame_file)
        self._calls = self._steps.calls
        self._socket = socket
        self._remote = is_tcp(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        # The allow-list of a worker is the keys that hold a lease on it.
        self._accounts: dict[bytes, Account] = {}
        self._gate = Gate(lambda key, _: key in self._accounts) if socket.getsockopt(zmq.CURVE_SERVER) else None
        self._by_token: dict[bytes, Session] = {}
        self._by_peer: dict[bytes, Session] = {}
        self._descriptors: dict[bytes, int] = {}  # of each peer's connection
        self._known: Counter[int] = Counter()  # a descriptor may be reused before its last session has ended
        socket.connections.is_known = lambda descriptor: self._known[descriptor] > 0
        self._unsent: dict[Replies, None] = {}
        self._services = Services(
            memory, published, lanes.traces, self._send, self._unsent, self._steps.wake, self._remote
        )
        self._draining = False
        self._heard = 0.0  # when a client's last message came
        self._shortcuts: Shortcuts | None = None
        with contextlib.suppress(OSError):
            self._shortcuts = None if self._remote else Shortcuts(self._by_token, self._accept)

    def serve(self, broker: sockets.Link) -> None:
        """Return once the broker is gone, or has asked for a stop and the accepted work is done."""
        tasks, device, batcher = self._lanes.tasks, self._memory.device, self._calls.batcher
        watched = [self._socket, tasks.wake_descriptor, broker.socket, broker.monitor.socket]
        watched += [self._gate.socket] if self._gate else []
        watched += [shortcuts.descriptor] if (shortcuts := self._shortcuts) else []
        readable = [(self._socket, sockets.POLLIN)]
        items = [(item, sockets.POLLIN) for item in watched]
        gc.set_threshold(*gc.get_threshold()[:2], _MAX_COLLECTIONS_OWED)
        busy, next_look, spins = False, 0.0, may_spin()
        while not (self._draining and self._drained()):
            timeout = 0 if busy else device.sleep_ms() if device else -1
            now = time.perf_counter()
            if now < self._heard + _LINGER_SECONDS and not self._lanes.host_busy:
                timeout = 0
            if not (spins or busy or timeout):
                timeout = 1
            if not timeout and now < next_look:
                if sockets.poll(readable, 0):
                    self._receive()
                tasks.take_finished()
            else:
                for item, _ in sockets.poll(items, timeout):
                    if item is self._socket:
                        self._receive()
                    elif item is broker.socket:
                        self._obey(broker)
                    elif item is broker.monitor.socket:
                        return
                    elif self._gate is not None and item is self._gate.socket:
                        self._gate.answer()
                    elif item == tasks.wake_descriptor:
                        tasks.collect()
                next_look = time.perf_counter() + _LOOK_SECONDS
            # Answers go first, so that the callers who come straight back are in time for the next batch.
            if device is not None:
                device.poll()
                tasks.run_ready()
                self._flush()
            if shortcuts is not None:
                self._lanes.begin_round()
                shortcuts.receive()
            if batcher.due:
                batcher.step()
            busy = self._lanes.run()
            self._flush()
            busy = busy or bool(batcher.due or tasks.ready)

    def _flush(self) -> None:
        while self._unsent:
            self._unsent.popitem()[0].flush()

    def close(self) -> None:
        self._socket.close()
        if self._gate is not None:
            self._gate.close()

    def _drained(self) -> bool:
        return not any(session.serving for session in self._by_token.values())

    def _obey(self, broker: sockets.Link) -> None:
        for order in control.FROM_BROKER.decode(broker.socket.recv()):
            match order:
                case control.Grant(token, terms, principal):
                    account = None if principal is None else self._account(principal)
                    self._by_token[token] = Session(token, terms, account, self._services)
                    self._steps.residency.sessions.add(self._by_token[token])
                    broker.send(control.TO_BROKER.encode([control.Granted(token)]))
                case control.Revoke(token) if token in self._by_token:
                    self._end(self._by_token[token], Failure("WorkerLost", "the lease has ended"))
                case control.Check():
                    self._steps.streams.tick()
                    self._steps.residency.tick()
                    self._calls.models.release_unclaimed()
                    self._published.tick()
                    self._lanes.review()
                    if gc.get_count()[2] > _COLLECTIONS_OWED and time.perf_counter() > self._heard + 1:
                        gc.collect()
                    # Work that outlives its session still counts against the key.
                    self._accounts = {key: a for key, a in self._accounts.items() if a.sessions or a.quota.used}
                    if self._memory.device is not None:
                        self._memory.device.tick(time.monotonic())
                    sessions, decoders = self._by_token.values(), self._steps.residency.decoders.values()
                    report = usage(self._memory, self._published, self._lanes.counters, sessions, decoders)
                    broker.send(control.TO_BROKER.encode([control.Alive(report)]))
                case control.Drain():
                    self._receive()
                    if self._shortcuts is not None:
                        self._shortcuts.receive()
                    self._draining = True

    def _account(self, principal: control.Principal) -> Account:
        account = self._accounts.setdefault(principal.key, Account(principal))
        account.renew(principal)
        account.sessions += 1
        return account

    def _send(self, peer: bytes, header: bytes, frame: Any) -> bool:
        if sockets.reply(self._socket, peer, header, frame):
            return True
        # Credit keeps a client's answers far below the queue's limit, so this one is gone or misbehaves.
        if (session := self._by_peer.get(peer)) is not None:
            session.replies.listener = None
            self._lanes.tasks.ready.append(self._end_later(session))
        return False

    async def _end_later(self, session: Session) -> None:
        """The work whose answer could not be sent is halfway through ending, and must not be dropped as well."""
        self._end(session, Failure("WorkerLost", "the client stopped reading"))

    def _end(self, session: Session, failure: Failure) -> None:
        session.replies.tell(compute.Closed(failure))
        if self._by_token.pop(session.token, None) is not None:
            self._lanes.counters.requests += session.replies.requests
            self._lanes.counters.busy_seconds += session.share.seconds
            if session.account is not None:
                session.account.sessions -= 1
        for peer in session.peers:
            self._by_peer.pop(peer, None)
            if peer in self._descriptors:
                self._known[self._descriptors.pop(peer)] -= 1
        if self._shortcuts is not None:
            self._shortcuts.drop(session)
        self._steps.close(session)

    def _receive(self) -> None:
        guarded = self._gate is not None
        self._lanes.begin_round()
        for _ in range(_MESSAGES_PER_ROUND):
            try:
                peer, header, frame, excess = sockets.request(self._socket)
            except zmq.Again:
                return
            session = self._by_peer.get(peer)
            if guarded and session is not None and not _owns(header, session):
                continue
            if session is not None and session.replies.shortcut and self._shortcuts is not None:
                while session.replies.shortcut and self._shortcuts.take(session):
                    pass  # packets on the shortcut were sent before this message
                session.replies.by_shortcut = False
            try:
                if excess:
                    raise ProtocolError(sockets.TOO_MANY_FRAMES)
                if session is None:
                    self._open(peer, compute.TO_WORKER.decode(header.bytes), header)
                else:
                    self._accept(session, header.bytes, None if frame is None else frame.buffer)
            except (ProtocolError, AuthError) as error:
                if session is None:
                    self._send(peer, compute.FROM_WORKER.encode([compute.Closed(Failure.of(error))]), None)
                else:
                    self._end(session, Failure.of(error))
            # Small work is answered before the next message is read. Calls that can merge wait for the round's end.
            self._lanes.tasks.run_ready()
            # Decoding the largest message takes a second, and the broker must not take a run of them for a hang.
            if len(header) > _LARGE_BYTES and time.perf_counter() > self._lanes.deadline + _OVERTIME_SECONDS:
                return

    def _open(self, peer: bytes, records: list[Any], header: zmq.Frame) -> None:
        match records:
            case [compute.Open(token, listens, probe)] if token in self._by_token:
                session = self._by_token[token]
                if self._gate is not None and not _owns(header, session):
                    raise AuthError("this lease belongs to another key")
                if len(session.peers) >= 2:
                    raise ProtocolError("this lease is already in use")
                session.peers.append(peer)
                self._by_peer[peer], self._descriptors[peer] = session, int(header.get(zmq.SRCFD))
                self._known[self._descriptors[peer]] += 1
                if listens:
                    session.replies.listener = peer
                    mapped = probe is not None and not self._remote and _can_map(probe)
                    session.replies.tell(compute.Opened(mapped, self._shortcuts.name if self._shortcuts else None))
            case _:
                self._send(peer, _NO_SESSION, None)

    def _accept(self, session: Session, header: bytes | memoryview, frame: memoryview | None = None) -> None:
        """Take one of a session's messages. A wrong one ends the session."""
        if session.closed:
            return
        self._heard = session.last_used = time.perf_counter()
        try:
            records, size, steps = compute.TO_WORKER.decode(header), len(header), None
            if not records or type(records[-1]) not in _REQUESTS:
                return self._signal(session, records)
            if self._draining:
                return
            # The first request pays for the steps before it, and for whatever the calls after it do not.
            cost, later = compute.CALL_COST, (len(records) - 1) * compute.CALL_COST
            if type(records[0]) is not compute.Call or (later and not _CALLS.issuperset(map(type, records))):
                steps, records, frame_size = _split(records, frame)
                size, later = size + frame_size, len(records) * compute.CALL_COST
                cost = cost if type(steps[-1]) is compute.Call else compute.REQUEST_COST
            if size > cost + later:
                cost = size - later
            session.replies.owed += cost + later
            if session.replies.owed > _MAX_DEBT:
                raise ProtocolError("the client sent more than its credit allows")
            if steps is not None:
                self._steps.add(session, steps, Debt(cost))
                cost = compute.CALL_COST
            for record in records:
                debt, cost = Debt(cost), compute.CALL_COST
                if not (session.closed or self._calls.start_call(session, record, debt)):
                    self._steps.add(session, [record], debt)
        except ProtocolError as error:
            self._end(session, Failure.of(error))

    def _signal(self, session: Session, records: list[Any]) -> None:
        match records:
            case [compute.Cancel(request)]:
                self._steps.cancel(session, request)
            case [compute.Ping()]:
                session.replies.tell(compute.Pong())
            case []:
                raise ProtocolError("a message needs at least one record")
            case _:
                raise ProtocolError("a message must end with a request")


def _split(records: list[Any], frame: memoryview | None) -> tuple[list[Any], list[Any], int]:
    """A message's steps with their request, the calls after that, and the bytes of the frame that a Chunk took."""
    end, size = len(records), 0
    while end > 1 and type(records[end - 1]) is compute.Call and type(records[end - 2]) in _REQUESTS:
        end -= 1
    for position, record in enumerate(records[: end - 1]):
        if (kind := type(record)) in _UNQUEUED or kind in _REQUESTS:
            if kind is not compute.Chunk or frame is None:
                raise ProtocolError(f"{kind.__name__} cannot stand in the middle of this message")
            records[position], size, frame = Piece(record.id, frame), len(frame), None
    return records[:end], records[end:], size


def _owns(header: zmq.Frame, session: Session) -> bool:
    return session.account is not None and key_of(header) == session.account.principal.key


def _can_map(probe: Any) -> bool:
    try:
        map_segment(probe).close()
    except (OSError, ValueError):
        return False
    return True
