"""A plain local socket to the worker, for awaited requests and their answers. It passes no I/O thread."""

import socket

from tensorbroker_protocol.host import linux
from tensorbroker_protocol.messages import compute


class Shortcut:
    _socket: socket.socket | None = None

    def __init__(self, name: str, token: bytes) -> None:
        """Raises OSError, as it does when the worker is in another container."""
        self.greeted = False  # until then, the worker may yet refuse
        self._socket = connection = linux.connect_for_packets(name)
        self.descriptor = connection.fileno()
        self._send, self._receive = connection.send, connection.recv
        self._send(token, socket.MSG_NOSIGNAL)

    def send(self, message: bytes) -> bool:
        """False: it has not gone, and is for ZeroMQ to carry."""
        try:
            return (
                self.greeted
                and len(message) <= compute.PACKET_BYTES
                and bool(self._send(message, socket.MSG_NOSIGNAL))
            )
        except OSError:
            return False

    def receive(self) -> bytes | None:
        """None if nothing waits, and empty if the worker has closed its end."""
        try:
            message = self._receive(compute.ANSWER_PACKET_BYTES)
        except BlockingIOError:
            return None
        except OSError:
            return b""
        self.greeted = bool(message)
        return message

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()

    __del__ = close  # a forked child only drops what it inherited
