"""Reads for event loops. A thread does the waiting, so any kind of loop works and none is blocked."""

import contextlib
from concurrent.futures import Future, InvalidStateError

from tensorbroker._graph import Node
from tensorbroker._patience import Patience
from tensorbroker._runtime import Asked, Runtime
from tensorbroker_protocol.dtypes import Array
from tensorbroker_protocol.errors import Timeout


class AsyncRead:
    """Starts at once, and holds the value as it is now, whatever happens to its tensor.

    The caller sends the request if that takes no waiting, and else the courier does. The collector takes the
    answer. Whatever has to be tried again is left to the courier.
    """

    def __init__(self, runtime: Runtime, node: Node, timeout: float | None) -> None:
        self._runtime = runtime
        self._node = node
        self._future: Future[Array] = Future()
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
            self._future.set_exception(error)

    async def result(self) -> Array:
        import asyncio  # it is slow to import, and whoever awaits this has it already

        waited = asyncio.wrap_future(self._future)
        try:
            if (
                self._patience.seconds is not None
                and not (await asyncio.wait([waited], timeout=self._patience.left()))[0]
            ):
                raise self._patience.timeout()
            return await waited
        finally:
            self._patience.cancelled = True
            if not waited.done() or waited.cancelled():
                waited.cancel()
                if (asked := self._asked) is not None:
                    asked.mirror.channel.unwatch(asked.number)

    def _ask(self) -> None:
        try:
            if not self._patience.cancelled:
                self._await(self._runtime.ask(self._node, self._patience))
        except Exception as error:
            self._fail(error)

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
            array = self._runtime.read(self._node, self._patience, self._asked)
        except Exception as error:
            self._fail(error)
        else:
            with contextlib.suppress(InvalidStateError):
                self._future.set_result(array)

    def _fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):  # it has been cancelled
            self._future.set_exception(error)
