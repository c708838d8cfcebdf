"""Reads that a thread asks for ahead. Many then share a message and a batch, and it can work meanwhile."""

from collections.abc import Sequence

from tensorbroker._graph.nodes import Node
from tensorbroker._session.retries import Request
from tensorbroker._session.session import Session
from tensorbroker._transport.deadline import Deadline
from tensorbroker_protocol.ops.dtypes import Array


class ReadAhead:
    """For one result of each call: `hold` it as it is made, `ask` for it, `take` it, and at last `close`.

    With several workers it does nothing ahead, since each call then goes to the least busy as the next is made.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._is_on = session, not session.routes.is_spreading
        self._asked: dict[Node, Request] = {}

    def hold(self, node: Node) -> Node:
        """Keep its call here until `ask`. It waits for nothing."""
        if self._is_on:
            self._session.reader.prepare(node)
        return node

    def ask(self, nodes: Sequence[Node], timeout: float | None) -> None:
        if not self._is_on:
            return
        # The client's own timeout is for each read, and starts when that is waited for.
        whole = Deadline(timeout)
        self._session.reader.ask_all(requests := [Request((node,), whole) for node in nodes], timeout)
        self._asked.update(zip(nodes, requests))

    def take(self, node: Node, timeout: float | None, writeable: bool = False) -> Array:
        """If its request has failed, an ordinary read retries or explains."""
        session = self._session
        if (request := self._asked.pop(node, None)) is not None:
            session.reader.finish(request, session.reader.answer(request, session.connection.deadline(timeout)))
        return session.read(node, timeout, writeable)

    def close(self) -> None:
        """Cancel what has not been taken."""
        while self._asked:
            self._session.reader.give_up(self._asked.popitem()[1])
