"""Reads for event loops. A thread does the waiting, so any kind of loop works and none is blocked."""

from typing import TYPE_CHECKING

from tensorbroker._graph.nodes import Node
from tensorbroker._session.reader import Asked, known_value
from tensorbroker._session.session import Session
from tensorbroker._transport.deadline import Deadline
from tensorbroker_protocol.errors import Timeout
from tensorbroker_protocol.ops.dtypes import Array

if TYPE_CHECKING:
    from asyncio import Future


class AsyncRead:
    """Starts at once, and holds the value as it is now, whatever happens to its tensor.

    The caller sends the request if that takes no waiting. Otherwise the background thread does, as it does
    whatever has to be tried again. The collector takes the answer.
    """

    def __init__(self, session: Session, node: Node, timeout: float | None, writeable: bool) -> None:
        self._session = session
        self._node = node
        self._writeable = writeable
        self._outcome: Array | Exception | None = None
        self._waiter: Future[None] | None = None
        self._deadline = Deadline(session.connection.deadline(timeout).seconds)
        self._asked: Asked | None = None
        if session.connection.closed or known_value(node):
            self._finish()
            return
        try:
            self._await(session.reader.ask_at_once(node))
        except Timeout:
            session.background.run(self._ask)
        except Exception as error:
            self._end(error)

    async def result(self) -> Array:
        import asyncio  # it is slow to import, and whoever awaits this has it already

        # The outcome may come at any moment, so it is looked for only once the waiter is there to be woken.
        waiter = self._waiter = asyncio.get_running_loop().create_future()
        try:
            if self._outcome is None and self._deadline.seconds is None:
                await waiter
            elif self._outcome is None:
                await asyncio.wait([waiter], timeout=self._deadline.left())
        finally:
            self._deadline.cancelled = True
            if (outcome := self._outcome) is None and (asked := self._asked) is not None:
                asked.worker.channel.unwatch(asked.number)
        if outcome is None:
            raise self._deadline.timeout()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _ask(self) -> None:
        try:
            if not self._deadline.cancelled:
                self._await(self._session.reader.ask(self._node, self._deadline))
        except Exception as error:
            self._end(error)

    def _await(self, asked: Asked | None) -> None:
        if asked is None:
            self._session.background.run(self._finish)
        else:
            self._asked = asked
            self._session.collector.watch(asked.worker.channel, asked.number, self._arrived)

    def _arrived(self, clean: bool) -> None:
        if clean and self._asked is not None and not self._asked.worker.isolated:
            self._finish()
        else:
            self._session.background.run(self._finish)

    def _finish(self) -> None:
        try:
            self._end(self._session.read(self._node, self._deadline, self._asked, self._writeable))
        except Exception as error:
            self._end(error)

    def _end(self, outcome: Array | Exception) -> None:
        self._outcome = outcome
        if self._waiter is not None:
            self._session.collector.wake(self._waiter)
