"""Coroutines on the worker's one loop, with threads beside it for slow work.

This is the small part of asyncio that the worker needs. asyncio's loop cannot spin on a GPU fence, and
its tasks would double the cost of a small request.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import numpy as np

from tensorbroker_protocol.host.linux import usable_cores
from tensorbroker_worker.loop import helpers

T = TypeVar("T")


class Signal(Generic[T]):
    """A result that coroutines can wait for. Only the loop's thread may set it."""

    __slots__ = ("_error", "_value", "done", "waiters")

    def __init__(self) -> None:
        self.done = False
        self.waiters: list[tuple[Tasks, Coroutine[Any, Any, None]]] = []
        self._value: T | None = None
        self._error: Exception | None = None

    def set(self, value: T | None = None, error: Exception | None = None) -> None:
        self.done, self._value, self._error = True, value, error
        for tasks, coroutine in self.waiters:
            tasks.ready.append(coroutine)
        self.waiters.clear()

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value  # type: ignore[return-value]

    def __await__(self) -> Generator["Signal[T]", None, T]:
        if not self.done:
            yield self
        return self.result()


class Tasks:
    def __init__(self) -> None:
        self.ready: deque[Coroutine[Any, Any, None]] = deque()
        self._threads = ThreadPoolExecutor(32, initializer=np.seterr, initargs=("ignore",))
        # Hundreds of shaders may wait to be compiled, and other clients' copies must not wait behind them.
        self._compilers = ThreadPoolExecutor(min(16, max(2, usable_cores() * 3 // 4)))
        # Python runs on one thread at a time, so a second of these would only take more turns from the loop.
        self._thinker = ThreadPoolExecutor(1, initializer=np.seterr, initargs=("ignore",))
        self._delegates = ThreadPoolExecutor(helpers.COUNT)
        # The allocator keeps memory for each thread, so commands that took turns among many would seem to leak.
        self._commander = ThreadPoolExecutor(1)
        # OpenMP gives each calling thread a team of its own, and an idle team spins on the next one's cores.
        self._computer = ThreadPoolExecutor(1, initializer=np.seterr, initargs=("ignore",))
        self._finished: deque[tuple[Signal[Any], Any, Exception | None]] = deque()
        self.wake_descriptor, self._waker = os.pipe()
        os.set_blocking(self._waker, False)

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Signal[T]:
        """Run a coroutine beside the caller."""
        signal: Signal[T] = Signal()

        async def report() -> None:
            try:
                signal.set(await coroutine)
            except Exception as error:
                signal.set(error=error)

        self.ready.append(report())
        return signal

    def begin(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run a coroutine now, as far as its first wait. It must not raise."""
        for signal in coroutine.__await__():
            signal.waiters.append((self, coroutine))
            return

    def in_thread(self, function: Callable[..., T], *arguments: Any) -> Signal[T]:
        """For work that releases the interpreter: copies, NumPy and waiting."""
        return self._submit(self._threads, function, arguments)

    def compute(self, function: Callable[..., T], *arguments: Any) -> Signal[T]:
        """On the one thread that runs the host's slices."""
        return self._submit(self._computer, function, arguments)

    def think(self, function: Callable[..., T], *arguments: Any) -> Signal[T]:
        """Run long work in Python on the one thread that is kept for it."""
        return self._submit(self._thinker, function, arguments)

    def delegate(self, function: Callable[..., T], *arguments: Any) -> Signal[T]:
        """For long work in Python whose function, arguments and result can be pickled."""
        return self._submit(self._delegates, helpers.call, (function, *arguments))

    def compile(self, function: Callable[..., T], *arguments: Any) -> Signal[T]:
        return self._submit(self._compilers, function, arguments)

    def in_order(self, function: Callable[..., T], *arguments: Any) -> Signal[T]:
        """On the one thread that makes a device's commands."""
        return self._submit(self._commander, function, arguments)

    def _submit(self, threads: ThreadPoolExecutor, function: Callable[..., T], arguments: Any) -> Signal[T]:
        signal: Signal[T] = Signal()

        def work() -> None:
            try:
                self._finished.append((signal, function(*arguments), None))
            except Exception as error:
                self._finished.append((signal, None, error))
            # A full pipe already wakes the loop.
            with contextlib.suppress(BlockingIOError):
                os.write(self._waker, b"!")

        threads.submit(work)
        return signal

    def collect(self) -> None:
        """Call this when `wake_descriptor` is readable."""
        os.read(self.wake_descriptor, 4096)
        self.take_finished()

    def take_finished(self) -> None:
        while self._finished:
            signal, value, error = self._finished.popleft()
            signal.set(value, error)

    def run_ready(self) -> None:
        ready = self.ready
        while ready:
            coroutine = ready.popleft()
            try:
                coroutine.send(None).waiters.append((self, coroutine))
            except StopIteration:
                continue


async def finish_all(signals: list[Signal[T]]) -> list[T]:
    """Wait for every signal, even after one has failed, so that none still uses what the caller frees."""
    results, errors = [], []
    for signal in signals:
        try:
            results.append(await signal)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return results
