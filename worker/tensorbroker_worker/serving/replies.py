"""The way back to one client, and the credit that its unsettled requests hold."""

import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from tensorbroker_protocol.codec import pack
from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.messages import compute

Send = Callable[[bytes, bytes, Any], bool]
_ARRAY_HEADER_BYTES = 5


class Debt:
    """The credit that a request and the steps before it have taken. It returns once nothing of them is `open`."""

    __slots__ = ("cost", "notice", "open")

    def __init__(self, cost: int) -> None:
        self.cost = cost
        self.open = 1  # the request, the runs, and the frees of tensors that are still in use
        self.notice: Any = None  # what the client is told then


class Replies:
    def __init__(self, send: Send, unsent: "dict[Replies, None]") -> None:
        """While answers wait to go in one message, this is among the `unsent`, which the loop flushes."""
        self.listener: bytes | None = None  # the peer that takes them
        self.shortcut: socket.socket | None = None
        self.by_shortcut = False  # did the last message come that way?
        self.debts: deque[Debt] = deque()  # of the requests that are still among the session's steps
        self.owed = 0
        self.requests = 0  # that have been answered
        self._send, self._unsent = send, unsent
        self._waiting: list[Any] = []
        self._waiting_bytes = 0

    def tell(self, record: Any, frame: Any = None) -> None:
        if self._waiting:
            self.flush()
        self._transmit(compute.FROM_WORKER.encode((record,)), frame)

    def tell_soon(self, record: Any) -> None:
        """It is encoded now, since its data may lie in memory that is about to be reused."""
        pair = compute.FROM_WORKER.encode_pair(record)
        if self._waiting_bytes + len(pair) > compute.ANSWER_PACKET_BYTES - _ARRAY_HEADER_BYTES:
            self.flush()
        self._waiting.append(pair)
        self._waiting_bytes += len(pair)
        self._unsent[self] = None

    def flush(self) -> None:
        pairs, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if pairs:
            self._transmit(pack(pairs), None)

    def done(
        self, debt: Debt, request: int, data: Any = None, failure: Failure | None = None, frame: Any = None
    ) -> None:
        self.answer(debt, compute.Done(request, data, failure, debt.open > 1), frame)

    def answer(self, debt: Debt, record: Any, frame: Any = None) -> None:
        """A client that has other requests under way is likely to get more answers from the same batch."""
        if frame is None and (self._waiting or self.owed > debt.cost):
            self.tell_soon(record)
        else:
            self.tell(record, frame)
        self.requests += 1
        debt.open -= 1
        if debt.open:
            debt.notice = compute.Settled(record.request)
        else:
            self.owed -= debt.cost

    def settle(self, debt: Debt) -> None:
        """One more part of it is done."""
        debt.open -= 1
        if not debt.open:
            self.owed -= debt.cost
            self.tell(debt.notice)

    def _transmit(self, message: bytes, frame: Any) -> None:
        if self.listener is None:
            return
        if self.by_shortcut and self.shortcut and frame is None and len(message) <= compute.ANSWER_PACKET_BYTES:
            try:
                self.shortcut.send(message)
                return
            except OSError:
                self.by_shortcut = False
        self._send(self.listener, message, frame)
