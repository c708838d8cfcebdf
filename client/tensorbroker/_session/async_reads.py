"""Reads for event loops. A thread does the waiting, so any kind of loop works and none is blocked."""

from typing import TYPE_CHECKING

from tensorbroker._graph import Node
from tensorbroker._patience import Patience
from tensorbroker._runtime import Asked, Runtime
from tensorbroker_protocol.dtypes import Array
from tensorbroker_protocol.errors import Timeout

if TYPE_CHECKING:
    from asyncio import Future


class AsyncRead:
    """Starts at once, and holds the value as it is now, whatever happens to its tensor.

    The caller sends the request if that takes no waiting, and else the courier does. The collector takes the
    answer. Whatever has to be tried again is left to the courier.
    """

    def __init__(self, runtime: Runtime, node: Node, timeout: float | None) -> None:
        self._runtime = runtime
        self._node = node
        self._outcome: Array | Exception | None = None
        self._waiter: Future[None] | None = None
        self._patience = Patience(runtime.patience(timeout).seconds)
        self._asked: Asked | None = None
        if runtime.closed or runtime.is_cached(node):
            self._finish()
            return
        try:
            self._await(runtime.ask_at_once(node))
        except Timeout:
            runtime.courier.send(self._ask)
        except Exception as error:
            self._end(error)

    async def result(self) -> Array:
        import asyncio  # it is slow to import, and whoever awaits this has it already

        # The outcome may come at any moment, so it is looked for only once the waiter is there to be woken.
        waiter = self._waiter = asyncio.get_running_loop().create_future()
        try:
            if self._outcome is None and self._patience.seconds is None:
                await waiter
            elif self._outcome is None:
                await asyncio.wait([waiter], timeout=self._patience.left())
        finally:
            self._patience.cancelled = True
            if (outcome := self._outcome) is None and (asked := self._asked) is not None:
                asked.mirror.channel.unwatch(asked.number)
        if outcome is None:
            raise self._patience.timeout()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _ask(self) -> None:
        try:
            if not self._patience.cancelled:
                self._await(self._runtime.ask(self._node, self._patience))
        except Exception as error:
            self._end(error)

    def _await(self, asked: Asked | None) -> None:
        if asked is None:
            self._runtime.courier.send(self._finish)
        else:
            self._asked = asked
            self._runtime.collector.watch(asked.mirror.channel, asked.number, self._arrived)

    def _arrived(self, clean: bool) -> None:
        if clean and self._asked is not None and not self._asked.mirror.isolated:
            self._finish()
        else:
            self._runtime.courier.send(self._finish)

    def _finish(self) -> None:
        try:
            self._end(self._runtime.read(self._node, self._patience, self._asked))
        except Exception as error:
            self._end(error)

    def _end(self, outcome: Array | Exception) -> None:
        self._outcome = outcome
        if self._waiter is not None:
            self._runtime.collector.wake(self._waiter)
