"""Keeps the connections of a listening socket within a limit. libzmq accepts every one, and has no such limit."""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable

import zmq

EVENT = struct.Struct("=Hi")  # of a socket's monitor: what has happened, and to which descriptor
_ACCEPTED, _ENDED, _STOPPED = int(zmq.EVENT_ACCEPTED), int(zmq.EVENT_DISCONNECTED), int(zmq.EVENT_MONITOR_STOPPED)


class Connections:
    """Past the limit, the oldest that is not known gives way, so idle strangers cannot keep anyone out.

    It has a thread of its own, since libzmq goes on accepting while the owner's loop is busy. The owner may set
    `is_known` and `on_end`, which take a connection's descriptor and are called on that thread.
    """

    def __init__(self, listening: "zmq.Socket[bytes]", limit: int) -> None:
        self.is_known: Callable[[int], bool] = lambda descriptor: False
        self.on_end: Callable[[int], None] = lambda descriptor: None
        self._limit = limit
        self._open: dict[int, bytes] = {}  # oldest first, each with the address that it came to
        address = f"inproc://connections-{os.urandom(8).hex()}"
        listening.monitor(address, _ACCEPTED | _ENDED | _STOPPED)
        # Not made by the context, which would close it at exit while the thread reads it.
        events: zmq.Socket[bytes] = zmq.Socket(listening.context, zmq.PAIR)
        # With the monitor's own queue, libzmq then waits once it is about 1,000 events ahead of the thread.
        events.setsockopt(zmq.RCVHWM, 1)
        events.connect(address)
        threading.Thread(target=self._watch, args=(events,), name="connections", daemon=True).start()

    def _watch(self, events: "zmq.Socket[bytes]") -> None:
        with events, contextlib.suppress(zmq.ContextTerminated):
            while True:
                (event, descriptor), address = EVENT.unpack(events.recv()), events.recv()
                if event == _STOPPED:
                    return
                self._open.pop(descriptor, None)
                if event == _ENDED:
                    self.on_end(descriptor)
                    continue
                self._open[descriptor] = address
                if len(self._open) > self._limit:
                    oldest = next((other for other in self._open if not self.is_known(other)), descriptor)
                    _hang_up(oldest, self._open.pop(oldest))


def _hang_up(descriptor: int, address: bytes) -> None:
    """libzmq then closes it. If it has done so already, the number may be another file's, which is left alone."""
    with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as connection:
        own = connection.getsockname()
        if address.endswith(b":%d" % own[1] if isinstance(own, tuple) else b"://" + os.fsencode(own)):
            connection.shutdown(socket.SHUT_RDWR)
