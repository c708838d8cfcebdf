"""The broker's loop: it turns sockets, signals and the clock into events, and carries out the actions."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

from tensorbroker_broker.access import Access, Caller
from tensorbroker_broker.pool import events
from tensorbroker_broker.pool.ledger import Ledger
from tensorbroker_broker.pool.state import Pool
from tensorbroker_broker.store.server import ObjectStore
from tensorbroker_broker.supervision.departures import Departures
from tensorbroker_broker.supervision.own_clients import OwnClients
from tensorbroker_broker.supervision.signals import Signals
from tensorbroker_broker.supervision.supervisor import Supervisor
from tensorbroker_protocol.errors import AuthError, Error, Failure, ProtocolError
from tensorbroker_protocol.host import addresses, sockets
from tensorbroker_protocol.host.handshake import Gate
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.status import Status

log = logging.getLogger(__name__)

_MESSAGES_PER_ROUND = 64
_KEY_BYTES = 32
_MAX_CAUSE_LENGTH = 500
# The role that each request takes, and how a refusal puts it. Any other is a worker's.
_NEEDS: dict[type, tuple[str, str]] = {
    control.Hello: ("client", "use a worker"),
    control.Goodbye: ("client", "use a worker"),
    control.ListBackends: ("client", "list the backends"),
    control.GetStatus: ("operator", "see the pool's status"),
    control.Stop: ("operator", "stop the pool"),
    control.GiveWay: ("operator", "stop the pool"),
}


class Server:
    """A peer is its sender's key, if the pool has keys, and then its routing id. So no key can pose as another."""

    def __init__(
        self,
        socket: sockets.Router,
        pool: Pool,
        supervisor: Supervisor,
        store: ObjectStore,
        access: Access | None,
        owner: int | None,
        has_address: Callable[[], bool],
    ) -> None:
        """With an `owner`, the pool stops when that process ends."""
        self._socket = socket
        self._remote = addresses.is_tcp(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        self._pool = pool
        self._has_address = has_address
        self._supervisor = supervisor
        self._store = store
        self._started_at = time.monotonic()
        self._ledgers = (Ledger(self._started_at), Ledger(self._started_at))  # one for each of the directories
        self._access = access
        self._gate = None if access is None else Gate(access.admits)
        self._key_bytes = 0 if access is None else _KEY_BYTES
        self._departures = Departures(socket)
        self._signals = Signals(owner)
        self._own: OwnClients | None = None
        self._events: deque[events.Event] = deque()
        self._starting: dict[str, str] = {}  # the secret of each worker that has yet to register
        self._worker_peers: dict[str, bytes] = {}
        self._worker_names: dict[bytes, str] = {}

    def post(self, event: events.Event) -> None:
        self._events.append(event)

    def status(self, public: bool = False) -> Status:
        """A `public` one is for readers who show no key, and has no private name."""
        status, directory = self._pool.status(), self._store.directories[public]
        usages = [worker.usage for worker in self._pool.workers.values()]
        return status.replace(
            published=directory.published,
            models=self._ledgers[public].models(usages, directory),
            time=time.time(),
            uptime_seconds=time.monotonic() - self._started_at,
            stopping=status.stopping or (self._own is not None and self._own.stopping),
        )

    def serve(self, own: OwnClients, each_second: Callable[[], None]) -> None:
        self._own, next_tick = own, time.monotonic() + 1
        while True:
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + 1
                self._tick()
                each_second()
            for peer in self._departures.doubted(now):
                self._tell(peer, control.Check())
            self._events.extend(self._supervisor.reap())
            self._events.extend([events.StopWanted()] * own.advance(now))
            self._perform(self._pool.start_due(now))
            self._handle_events()
            if self._pool.finished:
                break
            self._wait(min(next_tick, self._pool.next_start(), self._departures.next_doubt()), own.descriptors())
        if self._gate is not None:
            self._gate.close()

    def _wait(self, until: float, wakers: list[int]) -> None:
        children = self._supervisor.error_pipes()
        watched = [self._socket, self._departures.descriptor, self._signals.descriptor, *children, *wakers]
        watched += [self._gate.socket] if self._gate else []
        timeout = max(0, int((until - time.monotonic()) * 1000) + 1)
        for item, _ in sockets.poll([(item, sockets.POLLIN) for item in watched], timeout):
            if item is self._socket:
                self._receive()
            elif item == self._departures.descriptor:
                self._departures.collect(time.monotonic())
            elif self._gate is not None and item is self._gate.socket:
                self._gate.answer()
            elif item == self._signals.descriptor:
                self._events.extend([events.StopWanted()] * self._signals.stops())
            elif item in children:
                children[item].relay_errors()

    def _tick(self) -> None:
        self._supervisor.tick()
        for ledger, directory in zip(self._ledgers, self._store.directories):
            ledger.tick(directory, time.monotonic())
        self._events.append(events.Tick())
        self._events.extend(map(events.PeerLeft, self._departures.dead()))
        if self._signals.orphaned():
            self._events.append(events.StopWanted())
        if self._access is not None and (revoked := self._access.reload()):
            peers = [*self._pool.members.by_peer, *self._pool.hosts]
            self._events.extend(events.PeerLeft(peer) for peer in peers if peer[:_KEY_BYTES] in revoked)

    def _receive(self) -> None:
        for _ in range(_MESSAGES_PER_ROUND):
            try:
                sender, header, _, excess = sockets.request(self._socket)
            except zmq.Again:
                return
            try:
                if excess:
                    raise ProtocolError(sockets.TOO_MANY_FRAMES)
                caller = Caller() if self._access is None else self._access.caller(header)
                peer = caller.key + sender
                limit = control.MAX_REPORT_BYTES if peer in self._worker_names else control.MAX_REQUEST_BYTES
                request = control.read_request(header.bytes, limit)
                caller.require(*_NEEDS.get(type(request), ("worker", "join as a worker")))
                self._take(peer, request, caller, header)
            except (Error, ValueError) as error:
                self._send(sender, control.Refused(Failure.of(error)))
            # The next message may be about a worker that this one adds or removes.
            self._handle_events()

    def _take(self, peer: bytes, request: Any, caller: Caller, header: zmq.Frame) -> None:
        emit = self._events.append
        match request:
            case control.Alive(usage) if peer in self._worker_names:
                emit(events.WorkerHeard(self._worker_names[peer], usage))
                for ledger, directory in zip(self._ledgers, self._store.directories):
                    ledger.hear(usage, directory)
            case control.Granted(token) if peer in self._worker_names:
                emit(events.LeaseTaken(token))
            case control.Present():
                emit(events.HostHeard(peer))
            case control.Hello() as hello:
                self._departures.watch(peer, header, hello.pid, hello.process)
                host = str(header.get("Peer-Address")) if self._remote else None
                emit(events.LeaseWanted(peer, hello, os.urandom(control.TOKEN_BYTES), caller.principal, host))
            case control.Goodbye():
                emit(events.PeerLeft(peer))
            case control.ListBackends():
                emit(events.BackendsWanted(peer))
            case control.GetStatus():
                self._tell(peer, self.status())
            case control.Stop():
                self._tell(peer, control.Exiting(os.getpid()))
                emit(events.StopWanted())
            case control.GiveWay():
                if self._pool.stopping_since is None:
                    if not self._pool.policy.on_demand:
                        raise Error("an operator started this pool")
                    emit(events.StopWanted())
                self._tell(peer, control.Exiting(os.getpid()))
            case control.Join() as join:
                if not self._remote:
                    raise ProtocolError("workers can join only a pool that listens at a tcp:// address")
                self._departures.watch(peer, header)
                emit(events.HostJoined(peer, join))
            case control.Register():
                self._register(peer, request)
                self._departures.watch(peer, header)
            case control.Exited(name, how, running):
                worker = self._pool.workers.get(name)
                if worker is not None and worker.host == peer and worker.running:
                    how = "".join(c if c.isprintable() else " " for c in how[:_MAX_CAUSE_LENGTH])
                    emit(events.WorkerExited(name, how, running))

    def _register(self, peer: bytes, register: control.Register) -> None:
        secret, address, capabilities, pid, key = register
        name = next((name for name, known in self._starting.items() if known == secret), None)
        if name is None or peer in self._worker_names:
            raise AuthError("the broker did not start this worker")
        if self._remote:
            address = str(addresses.parse_tcp(address))
        if len(key or b"") != self._key_bytes:
            raise ProtocolError("a worker has a key of 32 bytes if its pool has keys, and else none")
        del self._starting[name]
        self._worker_peers[name], self._worker_names[peer] = peer, name
        self._events.append(events.WorkerReady(name, pid, address, capabilities, key))
        if self._own is not None:
            self._own.worker_ready(name)

    def _forget_worker(self, name: str) -> None:
        self._starting.pop(name, None)
        self._worker_names.pop(peer := self._worker_peers.pop(name, b""), None)
        self._departures.forget(peer)

    def _handle_events(self) -> None:
        pool = self._pool
        while self._events:
            event = self._events.popleft()
            if isinstance(event, events.StopWanted) and self._own and self._own.delays_stop(time.monotonic()):
                continue
            if isinstance(event, events.WorkerExited):
                self._forget_worker(event.worker)
                worker = pool.workers.get(event.worker)
                if pool.stopping_since is None and not (worker and worker.state == "retiring"):
                    log.warning("worker %s %s", event.worker, event.how)
                    if self._own is not None:
                        self._own.worker_exited(event.worker)
                    if not self._has_address():
                        self._events.append(events.StopWanted())  # no new worker could find this broker
            actions = pool.handle(event, time.monotonic())
            if isinstance(event, events.LeaseWanted | events.HostJoined | events.PeerLeft) and not (
                event.peer in pool.members.by_peer or event.peer in pool.hosts
            ):
                self._departures.forget(event.peer)
            self._perform(actions)

    def _perform(self, actions: list[events.Action]) -> None:
        for action in actions:
            match action:
                case events.TellWorker(name, record) if name in self._worker_peers:
                    self._send(self._worker_peers[name][self._key_bytes :], record)
                case events.TellPeer(peer, record):
                    self._tell(peer, record)
                case events.StartWorker(name, adapter):
                    self._start(name, adapter)
                case events.KillWorker(name, why):
                    if (host := self._pool.workers[name].host) is None:
                        self._supervisor.kill(name, why)
                    else:
                        self._tell(host, control.Kill(name, why))
                case events.DropHost(names, why):
                    for name in names:
                        self._forget_worker(name)
                    if self._pool.stopping_since is None:
                        log.warning("%s", why)

    def _start(self, name: str, adapter: int | None) -> None:
        secret = self._starting[name] = os.urandom(16).hex()
        if (host := self._pool.workers[name].host) is None:
            self._supervisor.start(name, adapter, secret, self._pool.policy.cpu_workers)
        else:
            self._tell(host, control.Start(name, adapter, secret))

    def _tell(self, peer: bytes, record: Any) -> None:
        if not self._send(peer[self._key_bytes :], record):
            self._events.append(events.PeerLeft(peer))

    def _send(self, routing_id: bytes, record: Any) -> bool:
        return sockets.reply(self._socket, routing_id, control.FROM_BROKER.encode([record]))
