"""The thread that waits for the answers to all of a client's async reads. It starts with the first."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from tensorbroker._channel import Channel


class Collector:
    def __init__(self) -> None:
        self._channels: SimpleQueue[Channel | None] = SimpleQueue()
        self._last: Channel | None = None
        self._starting = threading.Lock()

    def watch(self, channel: Channel, request: int, arrived: Callable[[bool], None]) -> None:
        """`arrived` is told whether the answer is a success, and is called too if the worker goes."""
        channel.watch(request, arrived)
        if self._channels.empty() or channel is not self._last:
            self._last = channel
            self._channels.put(channel)
        if self._starting.acquire(blocking=False):
            threading.Thread(target=self._work, name="tensorbroker reads", daemon=True).start()

    def stop(self) -> None:
        self._channels.put(None)

    def _work(self) -> None:
        while (channel := self._channels.get()) is not None:
            channel.collect()
