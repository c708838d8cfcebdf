"""ZeroMQ sockets, with the options that keep them from dropping, hanging or replaying messages."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import zmq
import zmq.backend

Socket = zmq.Socket[bytes]

MAX_FRAME_BYTES = 2**25
NOBLOCK = int(zmq.NOBLOCK)
SNDMORE = int(zmq.SNDMORE)
POLLIN = int(zmq.POLLIN)
_EVENT_BYTES = 2
_WEEKS_MS = 2 * 10**9

# (sockets or descriptors, each with its flags; milliseconds) -> those that are ready, with theirs
poll: Callable[[list[tuple[Any, int]], int], list[tuple[Any, int]]] = zmq.zmq_poll

# Socket.send without its Python wrapper, which only adds options that are not used here.
_send: Callable[..., object] = zmq.backend.Socket.send

_contexts: dict[int, zmq.Context[Socket]] = {}


def context() -> zmq.Context[Socket]:
    """This process's context. The one that a forked child inherits has no I/O thread, and is left alone."""
    pid = os.getpid()
    if pid not in _contexts:
        _contexts.setdefault(pid, zmq.Context())
    return _contexts[pid]


def listen(address: str) -> Socket:
    """A ROUTER that raises, rather than drops, when a peer is gone or has stopped reading."""
    socket = context().socket(zmq.ROUTER)
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
    socket.setsockopt(zmq.BACKLOG, 1024)
    socket.setsockopt(zmq.LINGER, 1000)
    socket.bind(address)
    return socket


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

    def ended(self) -> list[int]:
        """The descriptors of the connections that ended since the last call."""
        descriptors = []
        while self.socket.poll(0):
            event = self.socket.recv_multipart()[0]
            descriptors.append(memoryview(event[_EVENT_BYTES:]).cast("i")[0])
        return descriptors

    def close(self) -> None:
        self._watched.disable_monitor()
        self.socket.close(0)


class Link:
    """A DEALER for one connection. It never reconnects, so a new server never gets an old queue's tail."""

    def __init__(self, address: str, keeps_answers: bool = False) -> None:
        """When the connection ends, a send fails at once, or with `keeps_answers`, what came is still read."""
        self.socket = context().socket(zmq.DEALER)
        # Where reconnecting is off, libzmq drops the unread messages along with the connection.
        self.socket.setsockopt(zmq.RECONNECT_IVL, _WEEKS_MS if keeps_answers else -1)
        self.socket.setsockopt(zmq.SNDHWM, 0)
        self.socket.setsockopt(zmq.RCVHWM, 0)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.monitor = Monitor(self.socket, zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._broken = False
        self.socket.connect(address)

    def broken(self) -> bool:
        """Has the connection been refused, or ended?"""
        self._broken = self._broken or bool(self.monitor.ended())
        return self._broken

    def send(self, header: bytes, frame: Any = None) -> None:
        """Raises ConnectionError. A frame must never change afterwards, since it is not copied."""
        try:
            if frame is None:
                _send(self.socket, header, NOBLOCK)
            else:
                self.socket.send(header, NOBLOCK | SNDMORE)
                self.socket.send(frame, NOBLOCK, copy=False)
        except zmq.ZMQError:
            raise ConnectionError("the connection is closed") from None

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
            raise ConnectionError("the connection is closed")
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
