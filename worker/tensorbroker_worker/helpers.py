"""Processes that plan for a GPU worker.

A thread would do, but for the interpreter's lock. Every call into wgpu gives that up, and a thread that plans then
keeps it for a whole interval, so a model of a hundred kernels would be served hundreds of times more slowly.
"""

import gc
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tensorbroker_protocol import linux
from tensorbroker_protocol.errors import Cancelled

T = TypeVar("T")

COUNT = max(1, min(4, linux.usable_cores() // 4))
_own = threading.local()


def call(function: Callable[..., T], *arguments: Any) -> T:
    """In this thread's helper, which is started if need be."""
    helper = getattr(_own, "helper", None)
    if helper is None or helper.poll() is not None:
        command = [sys.executable, "-P", "-m", __name__]
        helper = _own.helper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert helper.stdin is not None and helper.stdout is not None
    try:
        helper.stdin.write(pickle.dumps((function, arguments)))
        helper.stdin.flush()
        result: T
        result, error = pickle.load(helper.stdout)
    except (OSError, EOFError, pickle.UnpicklingError):
        helper.kill()
        raise Cancelled(f"the process that planned this work ended with status {helper.wait()}") from None
    if error is not None:
        raise error
    return result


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


if __name__ == "__main__":
    main()
