"""Each kernel's time by the device's own clock, for profiles and for tuning."""

from collections.abc import Sequence
from time import perf_counter

import numpy as np

from tensorbroker_worker.backends.interface import JobControl
from tensorbroker_worker.backends.wgpu.runtime import native
from tensorbroker_worker.backends.wgpu.runtime.queue import WgpuQueue
from tensorbroker_worker.backends.wgpu.runtime.transfers import Transfers
from tensorbroker_worker.loop.tasks import Signal, Tasks


class Stopwatch:
    def __init__(self, gpu: native.Gpu, queue: WgpuQueue, transfers: Transfers, tasks: Tasks) -> None:
        self._tasks = tasks
        self._gpu = gpu
        self._queue = queue
        self._transfers = transfers
        self._last_end = 0.0

    def submit(self, job: JobControl, names: Sequence[str], work: native.Work) -> None:
        """Submit, and add the kernels to the job's traces once they have run."""
        size = 16 * len(names)
        stamps = self._transfers.borrow(size, native.READBACK)
        self._gpu.submit(work, stamps)
        mapped = self._queue.track((stamps, size))
        noted = self._tasks.start(self._note(job, names, stamps, mapped, perf_counter()))
        for trace in job.traces:
            trace.expect(noted)

    async def _note(
        self,
        job: JobControl,
        names: Sequence[str],
        stamps: native.Allocation,
        mapped: Signal[None],
        submitted: float,
    ) -> None:
        await mapped
        ticks = np.frombuffer(stamps.mapped(16 * len(names)), np.int64)
        seconds = (ticks - ticks[0]) * self._gpu.tick_seconds
        stamps.unmap()
        self._transfers.give_back(stamps, native.READBACK)
        # The two clocks share no origin. The kernels are drawn as early as they can have run.
        seconds += min(max(submitted, self._last_end), perf_counter() - seconds[-1])
        self._last_end = float(seconds[-1])
        for name, (start, end) in zip(names, seconds.reshape(-1, 2).tolist()):
            job.note("kernel", name, start, end)
