"""A client's own threads. The background one sends what the program has left queued, and tidies up after it."""

import contextlib
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

from tensorbroker_protocol.errors import Error

_ROUND_SECONDS = 0.05


class BackgroundThread:
    def __init__(self, chores: Callable[[], bool]) -> None:
        """`chores` is called a moment after `nudge`, and again for as long as it returns True."""
        self._chores = chores
        self.after_fork()

    def after_fork(self) -> None:
        self.nudged = False
        # Unlike a lock or an event, this queue may be used from a finaliser.
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._stopping = False
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._work, name="tensorbroker", daemon=True)
            self._thread.start()

    def nudge(self) -> None:
        if not self.nudged:
            self.nudged = True
            self._wakes.put(None)

    def stop(self) -> None:
        self._stopping = True
        self._wakes.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(1)

    def _work(self) -> None:
        while not self._stopping:
            try:
                self._wakes.get(timeout=_ROUND_SECONDS if self.nudged else None)
            except Empty:
                self.nudged = False
                # Whatever went wrong, the program's next call meets it too, and can report it.
                with contextlib.suppress(ConnectionError, Error):
                    if self._chores():
                        self.nudged = True


class OnDemandThread:
    """Calls a function after each `wake`. It runs only from the first, since most programs never need it."""

    def __init__(self, name: str, work: Callable[[], None]) -> None:
        self._name = name
        self._work = work
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._stopping = False
        self._running = threading.Lock()  # the thread takes it itself, so that Ctrl-C cannot leave it taken

    def nudge(self) -> None:
        """Wake it if it runs. A finaliser may call this."""
        if self._wakes.empty():
            self._wakes.put(None)

    def wake(self) -> None:
        self.nudge()
        if not self._running.locked():
            threading.Thread(target=self._run, name=self._name, daemon=True).start()

    def stop(self) -> None:
        self._stopping = True
        self._wakes.put(None)

    def _run(self) -> None:
        # Work that races with the closing of its client must still end.
        while not self._wakes.empty() and self._running.acquire(blocking=False):
            try:
                while not (self._stopping and self._wakes.empty()):
                    self._wakes.get()
                    self._work()
            finally:
                self._running.release()
