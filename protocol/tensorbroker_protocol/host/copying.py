"""Copies of large host arrays. One core cannot use the memory's bandwidth, and these are on a request's path."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from math import isqrt
from queue import Empty, SimpleQueue

import numpy as np

from tensorbroker_protocol.host.linux import usable_cores
from tensorbroker_protocol.ops.dtypes import Array, raw_bytes

_PIECE_BYTES = 2**19
THREADS = min(8, usable_cores())
_WAKING_BYTES = 3 * 2**17  # what a thread copies in the time that it takes to wake another
# With short pieces of a new array, threads would each fault in, and clear, the same huge page.
_LONGEST_PIECE_BYTES = 2**24
_IDLE_SECONDS = 1


class _Helper(threading.Thread):
    """Starting a thread takes as long as a megabyte's copy, so it stays for a moment."""

    def __init__(self) -> None:
        super().__init__(name="tensorbroker copying", daemon=True)
        self.errands: SimpleQueue[Callable[[], None]] = SimpleQueue()  # one may be done late, or never

    def run(self) -> None:
        with contextlib.suppress(Empty):
            while True:
                self.errands.get(timeout=_IDLE_SECONDS)()


_helpers: dict[int, _Helper] = {}


def _send(number: int, errand: Callable[[], None]) -> None:
    helper = _helpers.get(number)
    if helper is None or not helper.is_alive():  # as none is after a fork
        helper = _Helper()
        try:
            helper.start()
        except RuntimeError:  # the process may have no more threads, or is exiting
            return
        _helpers[number] = helper
    helper.errands.put(errand)


def do_all(jobs: Iterable[Callable[[], object]], nbytes: int, most_threads: int = THREADS) -> None:
    """Do jobs side by side, on as many threads as their bytes are worth. The first error ends those not yet begun.

    The caller works too, and waits for no one to wake. So this also works in a process that is exiting.
    """
    waiting = deque(jobs)
    errors: list[BaseException] = []

    def work(working: threading.Lock) -> None:
        with working:
            while waiting:
                try:
                    job = waiting.popleft()
                except IndexError:
                    return  # another thread took the last one
                try:
                    job()
                except BaseException as error:
                    errors.append(error)
                    waiting.clear()

    locks = [threading.Lock() for _ in range(min(most_threads - 1, len(waiting) - 1, nbytes // (2 * _PIECE_BYTES)))]
    try:
        for number, lock in enumerate(locks):
            _send(number, partial(work, lock))
        work(threading.Lock())
    finally:
        waiting.clear()
        for lock in locks:
            with lock:
                pass
    if errors:
        raise errors.pop()


def copy_all(pairs: Iterable[tuple[Array, Array]]) -> None:
    """Copy flat arrays, each pair a target and its source.

    Helpers wake one after another, and each piece is one more wait for the interpreter. So the threads are only the
    square root of the work, and each has about one piece. The last pieces are smaller, so that all end together.
    """
    pairs = list(pairs)
    left = size = sum([target.nbytes for target, _ in pairs])
    threads = min(THREADS, isqrt(size // _WAKING_BYTES))
    piece = max(_PIECE_BYTES, min(size // (threads + 1), _LONGEST_PIECE_BYTES))
    jobs = []
    for target, source in pairs:
        at = 0
        while at < target.size:
            end = at + (piece if left > 2 * piece else piece // 2) // target.itemsize
            jobs.append(partial(np.copyto, part := target[at:end], source[at:end], "unsafe"))
            at, left = end, left - part.nbytes
    do_all(jobs, size, threads)


def copy_into(target: Array, source: Array) -> None:
    """`target` is contiguous, and of the same shape."""
    if target.nbytes < 2 * _PIECE_BYTES or not source.flags.c_contiguous:
        np.copyto(target, source, "unsafe")
    else:
        copy_all([(target.reshape(-1), np.asarray(source).reshape(-1))])


def copy_of(source: Array) -> Array:
    if source.nbytes < 2 * _PIECE_BYTES:
        return source.copy()
    copy_into(target := np.empty(source.shape, source.dtype), source)
    return target


def same_bytes(first: Array, second: Array) -> bool:
    """Of contiguous arrays of one size. It goes a piece at a time, to stop at the first difference."""
    a, b = raw_bytes(first), raw_bytes(second)
    return all(
        (a[at : at + _PIECE_BYTES] == b[at : at + _PIECE_BYTES]).all() for at in range(0, a.size, _PIECE_BYTES)
    )
