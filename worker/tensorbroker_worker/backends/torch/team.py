"""The OpenMP threads among which PyTorch divides a kernel on the CPU.

Waking them takes longer than a small kernel does, so they should spin from one kernel to the next. But on a busy
host, a thread that spins takes the core of the one that it waits for. GNU OpenMP has no call that turns spinning
off. It does all but stop spinning while it has more threads than the process has cores, and it keeps a team for
each thread that has used one. So only the thread that runs slices keeps a team, and a spare team is the switch.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter, thread_time
from typing import TypeVar

import numpy as np
import torch

T = TypeVar("T")

_DIVIDED_ELEMENTS = 2**16  # PyTorch divides an op on so many
# Slices may lose this part of their time, and so much beyond it, before the host counts as busy.
_USUAL_LOSS, _MOST_LOST_SECONDS = 1 / 4, 0.02
# Trying to spin again costs a busy host about that much. So a pause lasts for this much work, or else this long.
_PAUSE_WORK_SECONDS, _PAUSE_SECONDS = 1.0, 10.0


class Team:
    def __init__(self, size: int) -> None:
        """The calling thread, which is the loop's, computes alone from now on."""
        torch.get_num_threads()  # a thread's first call takes the process's setting, and would undo its own
        torch.set_num_threads(1)
        on_new_thread(lambda: torch.set_num_threads(size))
        self._spare: ThreadPoolExecutor | None = None
        self._lost = self._work_left = self._paused_until = 0.0

    def run(self, function: Callable[[], T]) -> T:
        """One slice. Its thread loses time when it waits for a core, or for a member that has none."""
        started, used = perf_counter(), thread_time()
        result = function()
        seconds = (now := perf_counter()) - started
        if self._spare is None:
            self._lost = max(0.0, self._lost + (1 - _USUAL_LOSS) * seconds - (thread_time() - used))
            if self._lost > _MOST_LOST_SECONDS:
                self._lost, self._work_left, self._paused_until = 0.0, _PAUSE_WORK_SECONDS, now + _PAUSE_SECONDS
                self._spare = ThreadPoolExecutor(1)
                self._spare.submit(torch.ones, _DIVIDED_ELEMENTS)
        else:
            self._work_left -= seconds
            if self._work_left < 0 or now > self._paused_until:
                self._spare.shutdown(wait=False)
                self._spare = None
        return result


def on_new_thread(function: Callable[[], T]) -> T:
    """Any team that it starts ends with it."""
    with ThreadPoolExecutor(1, initializer=_prepare_thread) as thread:
        return thread.submit(function).result()


def _prepare_thread() -> None:
    np.seterr("ignore")
    torch.get_num_threads()  # oneDNN's kernels do not look up the process's setting themselves
