"""The thread that waits for the answers to all of a client's async reads. It starts with the first."""

import contextlib
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING

from tensorbroker._transport.channel import Channel

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future


class Collector:
    def __init__(self) -> None:
        self._channels: SimpleQueue[Channel | None] = SimpleQueue()
        self._last: Channel | None = None
        self._starting = threading.Lock()
        self._thread: int | None = None
        self._due: dict[AbstractEventLoop, list[Future[None]]] = {}

    def watch(self, channel: Channel, request: int, arrived: Callable[[bool], None]) -> None:
        """`arrived` is told whether the answer is a success, and is called too if the worker goes."""
        channel.watch(request, arrived)
        if self._channels.empty() or channel is not self._last:
            self._last = channel
            self._channels.put(channel)
        if self._thread is None:
            threading.Thread(target=self._work, name="tensorbroker reads", daemon=True).start()

    def wake(self, waiter: "Future[None]") -> None:
        """Any thread may call this. Waking a loop hands it the interpreter, so ours does it once for a burst."""
        if threading.get_ident() == self._thread:
            self._due.setdefault(waiter.get_loop(), []).append(waiter)
        else:
            _wake(waiter.get_loop(), [waiter])

    def stop(self) -> None:
        self._channels.put(None)

    def _work(self) -> None:
        if not self._starting.acquire(blocking=False):
            return  # another was started first
        self._thread = threading.get_ident()
        while (channel := self._channels.get()) is not None:
            channel.collect(self._wake_due)
        self._thread = None

    def _wake_due(self) -> None:
        while self._due:
            _wake(*self._due.popitem())


def _wake(loop: "AbstractEventLoop", waiters: "list[Future[None]]") -> None:
    def finish() -> None:
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)

    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(finish)
