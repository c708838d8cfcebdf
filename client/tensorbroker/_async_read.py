"""Reads for event loops. The courier does the waiting, so any kind of loop works and none is blocked."""

from concurrent.futures import Future

from tensorbroker._graph import Node
from tensorbroker._patience import Patience
from tensorbroker._runtime import Runtime
from tensorbroker_protocol.dtypes import Array


class AsyncRead:
    """Starts at once, and holds the value as it is now, whatever happens to its tensor."""

    def __init__(self, runtime: Runtime, node: Node, timeout: float | None) -> None:
        self._future: Future[Array] = Future()
        self._patience = Patience(runtime.patience(timeout).seconds)
        future, patience = self._future, self._patience

        def read() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(runtime.read(node, patience))
                except Exception as error:
                    future.set_exception(error)

        if runtime.closed or runtime.is_cached(node):
            read()
        else:
            runtime.seal(node)
            runtime.courier.send(read)

    async def result(self) -> Array:
        import asyncio  # it is slow to import, and whoever awaits this has it already

        waited = asyncio.wrap_future(self._future)
        try:
            # The courier may be busy with an earlier read, so the deadline is kept here as well.
            await asyncio.wait([waited], timeout=self._patience.seconds)
            if not waited.done():
                raise self._patience.timeout()
            return waited.result()
        finally:
            self._patience.cancelled = True
            waited.cancel()
