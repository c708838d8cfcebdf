"""The worker's end of the shortcuts: plain local sockets for awaited requests and their answers.

ZeroMQ hands each message to an I/O thread on either side. Waking those is half of a small request's time.
"""

import os
import select
import socket
from collections.abc import Callable, Mapping

from tensorbroker_protocol.host import linux
from tensorbroker_protocol.messages import compute
from tensorbroker_worker.serving.session import Session

_PACKETS_PER_ROUND = 128
_STRANGERS = 32
_GREETING = compute.FROM_WORKER.encode([compute.Pong()])


class Shortcuts:
    def __init__(self, by_token: Mapping[bytes, Session], deliver: Callable[[Session, memoryview], None]) -> None:
        """Raises OSError where there are no such sockets."""
        self.name = f"tensorbroker-{os.urandom(16).hex()}"
        self._listener = linux.listen_for_packets(self.name)
        self._ready = select.epoll()
        self._ready.register(self._listener, select.EPOLLIN)
        self.descriptor = self._ready.fileno()
        self._by_token = by_token
        self._deliver = deliver
        self._sessions: dict[int, Session] = {}
        self._strangers: dict[int, socket.socket] = {}  # they have yet to show a token
        self._packet = memoryview(bytearray(compute.PACKET_BYTES))

    def receive(self) -> None:
        """Deliver what waits. Clients take turns, a packet each, and the loop goes on after a round's worth."""
        left = _PACKETS_PER_ROUND
        while left > 0 and (ready := self._ready.poll(0, left)):
            left -= len(ready)
            for descriptor, _ in ready:
                if (session := self._sessions.get(descriptor)) is not None:
                    self.take(session)
                elif descriptor in self._strangers:
                    self._greet(self._strangers.pop(descriptor))
                elif descriptor == self._listener.fileno():
                    self._accept()

    def take(self, session: Session) -> bool:
        """Deliver the session's next packet. False if none waits."""
        assert session.replies.shortcut is not None
        try:
            size = session.replies.shortcut.recv_into(self._packet)
        except BlockingIOError:
            return False
        except OSError:
            size = 0
        if size:
            session.replies.by_shortcut = True
            self._deliver(session, self._packet[:size])
        else:
            self.drop(session)
        return bool(size)

    def drop(self, session: Session) -> None:
        if session.replies.shortcut is not None:
            del self._sessions[session.replies.shortcut.fileno()]
            self._close(session.replies.shortcut)
            session.replies.shortcut, session.replies.by_shortcut = None, False

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            self._close(self._listener)  # out of descriptors: later clients do without
            return
        if len(self._strangers) >= _STRANGERS:
            self._close(self._strangers.pop(next(iter(self._strangers))))
        if linux.is_same_user(connection):
            connection.setblocking(False)
            self._strangers[connection.fileno()] = connection
            self._ready.register(connection, select.EPOLLIN)
        else:
            connection.close()

    def _greet(self, connection: socket.socket) -> None:
        try:
            session = self._by_token.get(connection.recv(len(self._packet)))
            if session is not None and session.replies.shortcut is None:
                connection.send(_GREETING)
                session.replies.shortcut, self._sessions[connection.fileno()] = connection, session
                return
        except OSError:
            pass
        self._close(connection)

    def _close(self, connection: socket.socket) -> None:
        self._ready.unregister(connection)
        connection.close()
