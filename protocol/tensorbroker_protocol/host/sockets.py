"""ZeroMQ sockets, with the options that keep them from dropping, hanging or replaying messages."""

import atexit
import errno
import os
from collections.abc import Callable
from typing import Any

import zmq
import zmq.backend

from tensorbroker_protocol.host import descriptors
from tensorbroker_protocol.host.addresses import Tcp, is_tcp, parse_tcp
from tensorbroker_protocol.host.connections import EVENT, Connections
from tensorbroker_protocol.host.keys import Keys, public_of

Socket = zmq.Socket[bytes]

MAX_FRAME_BYTES = 2**25
NOBLOCK = int(zmq.NOBLOCK)
SNDMORE = int(zmq.SNDMORE)
POLLIN = int(zmq.POLLIN)
TOO_MANY_FRAMES = "a message is a header and at most one raw frame"
ZAP_DOMAIN = b"tensorbroker"
_MAX_SOCKETS = 2**14  # a client takes nine, and ZeroMQ allows 1,023 unless told
_CONNECT_MS = 4000
_VANISHED_SECONDS = 60
_HANDSHAKE_FAILED = int(
    zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_WEEKS_MS = 2 * 10**9

# (sockets or descriptors, each with its flags; milliseconds) -> those that are ready, with theirs
poll: Callable[[list[tuple[Any, int]], int], list[tuple[Any, int]]] = zmq.zmq_poll

# Socket.send without its Python wrapper, which only adds options that are not used here.
_send: Callable[..., object] = zmq.backend.Socket.send

_contexts: dict[int, zmq.Context[Socket]] = {}


class Closed(ConnectionError):
    """The peer has gone, or was never there."""

    def __str__(self) -> str:
        return "the connection is closed"


class Router(Socket):
    """A listening socket. Its `connections` use its one monitor."""

    connections: Connections


def context() -> zmq.Context[Socket]:
    """This process's context. The one that a forked child inherits has no I/O thread, and is left alone."""
    pid = os.getpid()
    if pid not in _contexts:
        own: zmq.Context[Socket] = zmq.Context()
        own.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        _contexts.setdefault(pid, own)
    return _contexts[pid]


def listen(address: str, secret: bytes | None = None, ports: range | None = None, limit: int = 0) -> Router:
    """A ROUTER that raises, rather than drops, when a peer is gone or has stopped reading.

    With a `secret`, it admits only those whom the process's Gate does. `ports` are those that "any port" may be.
    It keeps up to `limit` connections, by default a broker's share of this process's descriptors.
    """
    socket, limit = context().socket(zmq.ROUTER, Router), limit or descriptors.most_connections()
    assert isinstance(socket, Router)
    socket.connections = Connections(socket, limit)
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
    # All that wait are accepted at once, before any can be turned away.
    socket.setsockopt(zmq.BACKLOG, min(1024, limit // 2))
    socket.setsockopt(zmq.LINGER, 1000)
    if secret is not None:
        socket.setsockopt(zmq.CURVE_SERVER, 1)
        socket.setsockopt(zmq.CURVE_SECRETKEY, secret)
        socket.setsockopt(zmq.ZAP_DOMAIN, ZAP_DOMAIN)
        # Otherwise a process without a Gate would admit any key.
        socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
    try:
        if is_tcp(address):
            _bind_tcp(socket, parse_tcp(address), ports)
        else:
            socket.bind(address)
    except BaseException:
        socket.close(0)
        raise
    return socket


def _bind_tcp(socket: Socket, wanted: Tcp, ports: range | None) -> None:
    numeric = wanted.numeric()
    _tune_tcp(socket, numeric)
    choices = [wanted.port] if wanted.port or ports is None else ports
    for port in choices:
        try:
            socket.bind(str(numeric._replace(port=port)))
            return
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE:
                absent = error.errno in (zmq.EADDRNOTAVAIL, errno.ENODEV)
                cause = "it is not an address of this host" if absent else zmq.strerror(error.errno or 0)
                raise OSError(f"cannot listen at {wanted}: {cause}") from None
    taken = f"port {choices[0]} is" if len(choices) == 1 else f"ports {choices[0]} to {choices[-1]} are all"
    raise OSError(f"cannot listen at {wanted}: {taken} in use")


def _tune_tcp(socket: Socket, address: Tcp) -> None:
    socket.setsockopt(zmq.IPV6, ":" in address.host)
    # A host that vanishes closes nothing, so the kernel looks for it. ZeroMQ's heartbeats can abort a ROUTER.
    socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
    socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, _VANISHED_SECONDS // 2)
    socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, _VANISHED_SECONDS // 6)
    socket.setsockopt(zmq.TCP_KEEPALIVE_CNT, 3)
    socket.setsockopt(zmq.TCP_MAXRT, _VANISHED_SECONDS * 1000)


def port_of(listening: Socket) -> int:
    return int(listening.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def request(router: Socket) -> tuple[bytes, zmq.Frame, zmq.Frame | None, bool]:
    """The sender, the header, the raw frame if there is one, and whether there were more. Raises zmq.Again."""
    sender, header = router.recv(NOBLOCK), router.recv(copy=False)
    frame = router.recv(copy=False) if header.more else None
    excess = frame is not None and frame.more
    while excess and router.get(zmq.RCVMORE):
        router.recv()
    return sender, header, frame, excess


def reply(router: Socket, peer: bytes, header: bytes, frame: Any = None) -> bool:
    """Send without blocking. False if the peer is gone or its queue is full."""
    try:
        _send(router, peer, NOBLOCK | SNDMORE)
    except zmq.ZMQError as error:
        if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
            return False
        raise
    if frame is None:
        _send(router, header)
    else:
        router.send(header, SNDMORE)
        router.send(frame, copy=False)
    return True


class Monitor:
    """Tells when a socket's connections end."""

    def __init__(self, watched: Socket, events: int = zmq.EVENT_DISCONNECTED) -> None:
        self._watched = watched
        self.socket = watched.get_monitor_socket(events, f"inproc://monitor-{os.urandom(8).hex()}")

    def events(self) -> list[tuple[int, int]]:
        """The events since the last call. The second number of a connection's end is its descriptor."""
        events = []
        while self.socket.poll(0):
            # A frame at a time, since an interrupt may have left the last event half read.
            if (frame := self.socket.recv(copy=False)).more:
                events.append(EVENT.unpack(frame.bytes))
        return events

    def close(self) -> None:
        self._watched.disable_monitor()
        self.socket.close(0)


class Link:
    """A DEALER for one connection. It never reconnects, so a new server never gets an old queue's tail."""

    def __init__(self, address: str, keeps_answers: bool = False, keys: Keys | None = None) -> None:
        """When the connection ends, a send fails at once, or with `keeps_answers`, what came is still read.

        Raises ConnectionError for an unknown host.
        """
        tcp = parse_tcp(address).numeric() if is_tcp(address) else None
        self.socket = context().socket(zmq.DEALER)
        # Where reconnecting is off, libzmq drops the unread messages along with the connection.
        self.socket.setsockopt(zmq.RECONNECT_IVL, _WEEKS_MS if keeps_answers else -1)
        self.socket.setsockopt(zmq.SNDHWM, 0)
        self.socket.setsockopt(zmq.RCVHWM, 0)
        self.socket.setsockopt(zmq.LINGER, 0)
        ends = int(zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        if tcp is not None:
            _tune_tcp(self.socket, tcp)
            self.socket.setsockopt(zmq.CONNECT_TIMEOUT, _CONNECT_MS)
            # A server would count its peers up, and another could then ask for ours and get our answers.
            self.socket.setsockopt(zmq.ROUTING_ID, b"\1" + os.urandom(16))
            ends |= _HANDSHAKE_FAILED
        if keys is not None:
            self.socket.setsockopt(zmq.CURVE_SERVERKEY, keys.server)
            self.socket.setsockopt(zmq.CURVE_PUBLICKEY, public_of(keys.secret))
            self.socket.setsockopt(zmq.CURVE_SECRETKEY, keys.secret)
        self.monitor = Monitor(self.socket, ends)
        self.handshake_failed = self.key_refused = False
        self._broken = False
        self.socket.connect(address if tcp is None else str(tcp))

    def broken(self) -> bool:
        """Has the connection been refused, or ended?"""
        if not self._broken and self.monitor.socket.poll(0):
            self._broken = True
            for event, _ in self.monitor.events():
                self.handshake_failed |= bool(event & _HANDSHAKE_FAILED)
                self.key_refused |= event == zmq.EVENT_HANDSHAKE_FAILED_AUTH
        return self._broken

    def send(self, header: bytes, frame: Any = None) -> None:
        """Raises ConnectionError."""
        try:
            if frame is None:
                _send(self.socket, header, NOBLOCK)
            else:
                self.socket.send(header, NOBLOCK | SNDMORE)
                # With a copy: without, pyzmq checks on a thread of its own, and Ctrl-C in that check can hang it.
                self.socket.send(frame, NOBLOCK)
        except zmq.ZMQError:
            raise Closed from None

    def receive(self, seconds: float) -> list[bytes] | None:
        """The next message, or None after `seconds`. Raises ConnectionError."""
        poller = zmq.Poller()
        poller.register(self.socket, zmq.POLLIN)
        poller.register(self.monitor.socket, zmq.POLLIN)
        if not self._broken:
            poller.poll(max(0, round(seconds * 1000)))
        broken = self.broken()
        if self.socket.poll(0):
            return self.socket.recv_multipart()
        if broken:
            raise Closed
        return None

    def close(self, linger_ms: int = 0) -> None:
        if not self.socket.closed:
            self.monitor.close()
            self.socket.close(linger_ms)


@atexit.register
def _end_context() -> None:
    # A send without a copy that is still in flight would crash an interpreter that is shutting down.
    own = _contexts.pop(os.getpid(), None)
    if own is not None:
        own.destroy()
