"""The way back to one client, and the credit that its unsettled messages hold."""

import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.messages import compute

Send = Callable[[bytes, bytes, Any], bool]


class Message:
    """It is settled, and its credit returns, once nothing of it is `open`."""

    __slots__ = ("cost", "farewell", "open")

    def __init__(self, cost: int) -> None:
        self.cost = cost
        self.open = 1  # its request, its runs, and its frees of tensors that are still in use
        self.farewell: Any = None  # what the client is told then


class Replies:
    def __init__(self, send: Send) -> None:
        self.listener: bytes | None = None  # the peer that takes them
        self.shortcut: socket.socket | None = None
        self.by_shortcut = False  # did the last message come that way?
        self.messages: deque[Message] = deque()  # whose requests are still among the session's steps
        self.debt = 0
        self.requests = 0  # that have been answered
        self._send = send

    def tell(self, record: Any, frame: Any = None) -> None:
        if self.listener is None:
            return
        message = compute.FROM_WORKER.encode([record])
        if self.by_shortcut and self.shortcut and frame is None and len(message) <= compute.ANSWER_PACKET_BYTES:
            try:
                self.shortcut.send(message)
                return
            except OSError:
                self.by_shortcut = False
        self._send(self.listener, message, frame)

    def done(
        self, message: Message, request: int, data: Any = None, failure: Failure | None = None, frame: Any = None
    ) -> None:
        self.answer(message, compute.Done(request, data, failure, message.open > 1), frame)

    def answer(self, message: Message, record: Any, frame: Any = None) -> None:
        self.tell(record, frame)
        self.requests += 1
        message.open -= 1
        if message.open:
            message.farewell = compute.Settled(record.request)
        else:
            self.debt -= message.cost

    def settle(self, message: Message) -> None:
        """One more part of the message is done."""
        message.open -= 1
        if not message.open:
            self.debt -= message.cost
            self.tell(message.farewell)
