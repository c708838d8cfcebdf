"""The broker's loop: it turns sockets, signals and the clock into events, and carries out the actions."""

import logging
import os
import signal
import time
from collections import deque
from typing import Any

import zmq

from tensorbroker_broker import events
from tensorbroker_broker.object_store import ObjectStore
from tensorbroker_broker.state import Pool
from tensorbroker_broker.supervisor import Supervisor
from tensorbroker_protocol import control, linux, sockets
from tensorbroker_protocol.errors import Failure, ProtocolError

log = logging.getLogger(__name__)

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A closed connection is reported before the socket forgets it, so its peers are tried a few times.
_DOUBT_DELAYS = (0.005, 0.05, 0.5, 2.0)


class Server:
    def __init__(
        self, socket: sockets.Socket, pool: Pool, supervisor: Supervisor, store: ObjectStore, owner: int | None
    ) -> None:
        """With an `owner`, the pool stops when that process ends."""
        self._socket = socket
        self._monitor = sockets.Monitor(socket)
        self._pool = pool
        self._supervisor = supervisor
        self._store = store
        self._owner = None if owner is None else (owner, linux.process_key(owner))
        self._events: deque[events.Event] = deque()
        self._worker_peers: dict[str, bytes] = {}
        self._descriptors: dict[bytes, int] = {}  # of each member's connection
        self._processes: dict[bytes, tuple[int, str]] = {}  # of the members that this host can see
        self._doubts: list[tuple[float, bytes]] = []
        self._signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        for number in (signal.SIGCHLD, *_STOP_SIGNALS):
            # A pool started under nohup keeps ignoring the hang-up.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def serve(self) -> None:
        next_tick = time.monotonic() + 1
        while True:
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + 1
                self._tick()
            self._settle_doubts(now)
            self._events.extend(self._supervisor.reap())
            self._perform(self._pool.start_due(now))
            self._handle_events()
            if self._pool.finished:
                break
            self._wait(min(next_tick, self._pool.next_start(), *(due for due, _ in self._doubts)))
        self._monitor.close()

    def _wait(self, until: float) -> None:
        children = {child.errors: child for child in self._supervisor.children() if child.errors is not None}
        watched = [self._socket, self._monitor.socket, self._signals, *children]
        timeout = max(0, int((until - time.monotonic()) * 1000) + 1)
        for item, _ in sockets.poll([(item, sockets.POLLIN) for item in watched], timeout):
            if item is self._socket:
                self._receive()
            elif item is self._monitor.socket:
                # A descriptor is reused at once, so it only says whom to try.
                ended, now = self._monitor.ended(), time.monotonic()
                peers = [peer for peer, descriptor in self._descriptors.items() if descriptor in ended]
                self._doubts += [(now + delay, peer) for peer in peers for delay in _DOUBT_DELAYS]
            elif item == self._signals:
                self._events.extend(events.StopWanted() for n in os.read(item, 512) if n in _STOP_SIGNALS)
            else:
                children[item].relay_errors()

    def _tick(self) -> None:
        self._supervisor.tick()
        self._events.append(events.Tick())
        # A forked child keeps its dead parent's connection open, so the process itself is watched too.
        for peer, (pid, key) in self._processes.items():
            if linux.process_key(pid) != key:
                self._events.append(events.PeerLeft(peer))
        if self._owner is not None and linux.process_key(self._owner[0]) != self._owner[1]:
            self._events.append(events.StopWanted())

    def _settle_doubts(self, now: float) -> None:
        for due, peer in self._doubts:
            if due <= now and peer in self._pool.members:
                self._tell(peer, control.Check())
        self._doubts = [(due, peer) for due, peer in self._doubts if due > now]

    def _receive(self) -> None:
        sender, header, *_ = self._socket.recv_multipart(copy=False)
        peer = sender.bytes
        try:
            records = control.TO_BROKER.decode(header.bytes)
            if len(records) != 1:
                raise ProtocolError("the broker takes one record at a time")
        except ProtocolError as error:
            self._tell(peer, control.Refused(Failure.of(error)))
            return
        worker = next((name for name, known in self._worker_peers.items() if known == peer), None)
        match records[0]:
            case control.Hello() as hello:
                self._descriptors[peer] = int(header.get(zmq.SRCFD))
                if hello.process and linux.process_key(hello.pid) == hello.process:
                    self._processes[peer] = (hello.pid, hello.process)
                self._events.append(events.LeaseWanted(peer, hello, os.urandom(16)))
            case control.Goodbye():
                self._events.append(events.PeerLeft(peer))
            case control.ListBackends():
                self._events.append(events.BackendsWanted(peer))
            case control.GetStatus():
                self._tell(peer, self._pool.status())
            case control.Stop():
                self._tell(peer, control.Exiting(os.getpid()))
                self._events.append(events.StopWanted())
            case control.Register(secret, address, capabilities):
                for name, child in self._supervisor.workers.items():
                    if child.secret == secret:
                        self._worker_peers[name] = peer
                        self._events.append(events.WorkerReady(name, child.process.pid, address, capabilities))
            case control.Granted(token) if worker is not None:
                self._events.append(events.LeaseTaken(token))
            case control.Alive(usage) if worker is not None:
                self._events.append(events.WorkerHeard(worker, usage))

    def _handle_events(self) -> None:
        while self._events:
            event = self._events.popleft()
            if isinstance(event, events.WorkerExited):
                self._worker_peers.pop(event.worker, None)
                if self._pool.stopping_since is None:
                    log.warning("worker %s %s", event.worker, event.how)
            actions = self._pool.handle(event, time.monotonic())
            if isinstance(event, events.LeaseWanted | events.PeerLeft):
                self._store.clients = frozenset(member.hello.client for member in self._pool.members.values())
                if event.peer not in self._pool.members:
                    self._descriptors.pop(event.peer, None)
                    self._processes.pop(event.peer, None)
            self._perform(actions)

    def _perform(self, actions: list[events.Action]) -> None:
        for action in actions:
            match action:
                case events.StartWorker(name, adapter):
                    try:
                        self._supervisor.start(name, adapter)
                    except OSError as error:
                        self._events.append(events.WorkerExited(name, f"cannot be started: {error.strerror}"))
                case events.KillWorker(name, why) if name in self._supervisor.workers:
                    self._supervisor.workers[name].kill(why)
                case events.TellWorker(name, record) if name in self._worker_peers:
                    sockets.reply(self._socket, self._worker_peers[name], control.FROM_BROKER.encode([record]))
                case events.TellPeer(peer, record):
                    self._tell(peer, record)

    def _tell(self, peer: bytes, record: Any) -> None:
        if not sockets.reply(self._socket, peer, control.FROM_BROKER.encode([record])):
            self._events.append(events.PeerLeft(peer))
