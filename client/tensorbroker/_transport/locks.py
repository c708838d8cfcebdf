"""Taking a lock with a time limit, in a way that Ctrl-C cannot leave it taken."""

from collections.abc import Callable
from typing import Any, TypeVar

from tensorbroker._transport.deadline import Deadline

T = TypeVar("T")

_BLOCKING = (True,)


def when_free(lock: Any, deadline: Deadline, action: Callable[..., T], *arguments: Any) -> T:
    # An interrupt can come just after any call, and before its result is stored. Here the call itself stores it.
    taken: list[bool] = []
    try:
        taken.extend(map(lock.acquire, (False,)))
        while not taken[0]:
            del taken[0]
            taken.extend(map(lock.acquire, _BLOCKING, (deadline.slice(),)))
        return action(*arguments)
    finally:
        if taken and taken[0]:
            lock.release()


def if_free(lock: Any, seconds: float, action: Callable[..., object], *arguments: Any) -> bool:
    """False if another thread keeps the lock for this long."""
    taken: list[bool] = []
    try:
        taken.extend(map(lock.acquire, _BLOCKING, (seconds,)))
        if taken[0]:
            action(*arguments)
        return taken[0]
    finally:
        if taken and taken[0]:
            lock.release()
