"""Commands that are encoded before they are needed, while the device or the client is at work.

Encoding a kernel takes longer than running a small one, and a command buffer can be submitted only once. So
when a run repeats the one before it, buffers and all, the next repeat is encoded straight away.
"""

from collections.abc import Hashable, Sequence
from itertools import pairwise

from tensorbroker_protocol.cache import Cache
from tensorbroker_worker.backends.wgpu.runtime import native
from tensorbroker_worker.loop.tasks import Signal, Tasks

# Enough for every bucket of a few models. A run counts as at least _LEAST_LAUNCHES.
_LAUNCHES = 2**15
_LEAST_LAUNCHES = 64
# Most of the cost is in one call that needs no interpreter, and from this many kernels a thread repays its start.
_THREAD_LAUNCHES = 16


class Encoded:
    """A run in slices. `commands` is empty until a thread has finished them."""

    def __init__(self, cuts: Sequence[int]) -> None:
        self.cuts = cuts
        self.commands: list[native.Handle] = []
        self.finishing: Signal[None] | None = None


_NOTHING = Encoded(())


class CommandCache:
    def __init__(self, gpu: native.Gpu, tasks: Tasks) -> None:
        self._gpu = gpu
        self._tasks = tasks
        self._runs: Cache[Hashable, Encoded] = Cache(_LAUNCHES)

    def take(self, work: native.Work) -> Encoded | None:
        """None if the run is new, or unsent commands would leak. It may have no commands."""
        if not self._gpu.frees_unsent:
            return None
        encoded = self._runs.get(work.identity)
        self._runs.put(work.identity, _NOTHING, _LEAST_LAUNCHES)
        return encoded

    def encode(self, work: native.Work, cuts: Sequence[int]) -> None:
        launches, gpu = work.launches, self._gpu
        encoded = self._runs.put(work.identity, Encoded(cuts), max(_LEAST_LAUNCHES, len(launches)))
        encoders = [gpu.record(work.slice(start, stop)) for start, stop in pairwise(cuts)]
        destroyed = gpu.destroyed

        def finish() -> None:
            # To finish commands that name a destroyed buffer is an error.
            with gpu.destroying:
                if gpu.destroyed == destroyed:
                    encoded.commands = [gpu.finish_early(encoder) for encoder in encoders]

        if len(launches) < _THREAD_LAUNCHES:
            encoded.commands = [gpu.finish_early(encoder) for encoder in encoders]
        else:
            encoded.finishing = self._tasks.in_order(finish)
