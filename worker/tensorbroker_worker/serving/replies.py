"""The way back to one client, and the credit that its unsettled requests hold."""

import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from tensorbroker_protocol.codec import pack
from tensorbroker_protocol.messages import compute

Send = Callable[[bytes, bytes, Any], bool]
_TAGS = compute.FROM_WORKER.tags
_PACKET_ROOM = compute.ANSWER_PACKET_BYTES - 5  # without the header of the array of answers


class Debt(Struct, eq=False, gc=False):
    """The credit that a request and the steps before it have taken. It returns once nothing of them is `open`."""

    cost: int
    open: int = 1  # the request, the runs, and the frees of tensors that are still in use
    notice: Any = None  # what the client is told then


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
        self._waiting: list[Raw] = []
        self._waiting_bytes = 0

    def tell(self, record: Any, frame: Any = None) -> None:
        self.flush()
        self._transmit(compute.FROM_WORKER.encode((record,)), frame)

    def stream(self, record: compute.Tokens | compute.Ended) -> None:
        """Always by ZeroMQ, so that none overtakes another."""
        if self.listener is not None:
            self._send(self.listener, compute.FROM_WORKER.encode((record,)), None)

    def answer(self, debt: Debt, record: Any, frame: Any = None) -> None:
        """Answer the debt's request. The record is encoded now, since its data may be about to be overwritten."""
        self.requests += 1
        debt.open -= 1
        if debt.open:
            debt.notice = compute.Settled(record.request)
            record = record.replace(unsettled=True) if type(record) is compute.Done else record
        else:
            self.owed -= debt.cost
        if frame is not None:
            return self.tell(record, frame)
        pair = (_TAGS[type(record)], record)
        if not (self.owed or self._waiting):
            return self._transmit(pack((pair,)), None)
        # A client that has other requests under way is likely to get more answers from the same batch.
        packed = pack(pair)
        if self._waiting_bytes + len(packed) > _PACKET_ROOM:
            self.flush()
        self._waiting.append(Raw(packed))
        self._waiting_bytes += len(packed)
        if not self.owed:
            return self.flush()  # it need not wait for the other clients' answers
        self._unsent[self] = None
        return None

    def flush(self) -> None:
        if self._waiting:
            pairs, self._waiting, self._waiting_bytes = self._waiting, [], 0
            self._transmit(pack(pairs), None)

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
