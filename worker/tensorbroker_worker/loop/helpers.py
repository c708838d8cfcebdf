"""Processes that work for a worker: they plan for a GPU, and compute long ops on the host.

A thread would do for planning, but for the interpreter's lock. Every call into wgpu gives that up, and a thread
that plans then keeps it for a whole interval, so a model would be served hundreds of times more slowly.
"""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tensorbroker_protocol.errors import Cancelled
from tensorbroker_protocol.host import linux

T = TypeVar("T")

COUNT = max(1, min(4, linux.usable_cores() // 4))
_NICENESS = 10
_own = threading.local()


class Helper:
    """It ends with the thread that starts it."""

    def __init__(self, gives_way: bool = False, one_thread: bool = False) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        environment = os.environ | (linux.thread_limits(1) if one_thread else {})
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        if gives_way:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, os.nice(0) + _NICENESS)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Raises Cancelled if the process dies."""
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        try:
            process.stdin.write(pickle.dumps((function, arguments)))
            process.stdin.flush()
            result: T
            result, error = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            raise Cancelled(f"the process that had this work ended with status {process.returncode}") from None
        if error is not None:
            raise error
        return result

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError), self._process:
            pass  # which closes its pipes
        self._process.wait()


def call(function: Callable[..., T], *arguments: Any) -> T:
    """In this thread's helper, which is started if need be."""
    helper: Helper | None = getattr(_own, "helper", None)
    if helper is None or not helper.is_alive():
        helper = _own.helper = Helper()
    return helper.call(function, *arguments)


def main() -> None:
    linux.die_with_parent()
    gc.set_threshold(100_000)
    requests = open(0, "rb")  # noqa: SIM115
    outcome: tuple[Any, Exception | None]
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        try:
            outcome = (function(*arguments), None)
        except Exception as error:
            outcome = (None, error)
        sys.stdout.buffer.write(pickle.dumps(outcome))
        sys.stdout.buffer.flush()
        del outcome  # an error holds its frames, and they their memory


if __name__ == "__main__":
    # These mean that the worker has ended. A traceback would bury its last line, which gives the cause.
    with contextlib.suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
        main()
    os._exit(0)
