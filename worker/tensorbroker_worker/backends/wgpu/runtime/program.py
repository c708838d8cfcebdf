"""A subgraph, ready to run on the device: it takes buffers, submits its kernels in slices, and reads back."""

from collections import deque
from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise
from time import perf_counter, sleep
from typing import NamedTuple

import numpy as np

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.messages.compute import label
from tensorbroker_protocol.ops.dtypes import DTYPES, Array, Spec
from tensorbroker_worker.backends.interface import Executable, JobControl, Lane, Results, Wanted
from tensorbroker_worker.backends.rows import Inputs, Rows, WeightsToken
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.backends.wgpu.codegen.shader import FAULT_BUFFER
from tensorbroker_worker.backends.wgpu.codegen.storage import HELD_AS, device_bytes
from tensorbroker_worker.backends.wgpu.compiler import Code
from tensorbroker_worker.backends.wgpu.runtime import native
from tensorbroker_worker.backends.wgpu.runtime.binding import Binding
from tensorbroker_worker.backends.wgpu.runtime.buffer_plan import plan_buffers
from tensorbroker_worker.backends.wgpu.runtime.buffers import Buffer, BufferPool
from tensorbroker_worker.backends.wgpu.runtime.command_cache import CommandCache
from tensorbroker_worker.backends.wgpu.runtime.intake import Intake
from tensorbroker_worker.backends.wgpu.runtime.launches import Launches
from tensorbroker_worker.backends.wgpu.runtime.pacing import DevicePace, Pace
from tensorbroker_worker.backends.wgpu.runtime.queue import WgpuQueue
from tensorbroker_worker.backends.wgpu.runtime.readback import Readback
from tensorbroker_worker.backends.wgpu.runtime.stopwatch import Stopwatch
from tensorbroker_worker.backends.wgpu.runtime.transfers import Transfers
from tensorbroker_worker.loop.tasks import Signal, Tasks

_READBACKS = 8
_BINDINGS = 4
_CACHED_DISPATCHES = range(3, 2**11)  # to encode more in one go would hold up other clients
# The driver serves no thread while it makes a buffer, for about 25 ms a GiB. So after a large one, the requests
# that it held up get time to be answered.
_LARGE_BYTES = 2**28
_PAUSE_SECONDS = 0.003


class Resources(NamedTuple):
    """What all of a device's programs share."""

    tasks: Tasks
    gpu: native.Gpu
    pool: BufferPool
    queue: WgpuQueue
    transfers: Transfers
    commands: CommandCache
    stopwatch: Stopwatch
    pace: DevicePace


class _Known(NamedTuple):
    binding: Binding
    weights: WeightsToken
    numbers: list[int | None]  # of the changing inputs' buffers


class DeviceProgram(Executable):
    lane = Lane.DEVICE

    def __init__(self, device: Resources, code: Code, pipelines: Sequence[native.Pipeline]) -> None:
        positions, self._sizes = plan_buffers(code, device.pool.rounded)
        self.peak_bytes = sum(self._sizes)
        self._large = [size for size in self._sizes if size >= _LARGE_BYTES]
        self.dispatches = len(code.dispatches)
        self.pace = Pace(code.dispatches, device.pace)
        self._device = device
        self._launches = Launches(device.gpu, code.dispatches, pipelines, positions)
        self._input_specs = [code.specs[index] for index in code.inputs]
        self._outputs = [(index, positions[own], code.specs[index]) for index, own in code.outputs.items()]
        self._fault, self._faults = positions.get(FAULT_BUFFER), code.faults
        self._names = [dispatch.name for dispatch in code.dispatches]
        self._continues = {number for number, dispatch in enumerate(code.dispatches) if dispatch.continues}
        self._readbacks: Cache[Collection[int], Readback] = Cache(_READBACKS)
        self._recent: deque[_Known] = deque(maxlen=_BINDINGS)  # the newest first

    @property
    def seconds(self) -> float:
        return self.pace.seconds

    async def run(self, job: JobControl, inputs: Inputs, scalars: bytes, wanted: Wanted) -> Results:
        """It waits for the device only if a small output is fetched, or a kernel can meet a bad value."""
        fetch, keep, _ = wanted
        device, readback = self._device, self._readbacks.get(fetch) or self._readback(fetch)
        await job.turn(Lane.DEVICE)
        if self._large:
            await device.pool.stock(self._large, partial(self._pause, job))
        binding = self._bind(inputs)
        intake, own, buffers = binding.intake, binding.own, binding.buffers
        kept: list[Buffer | None] = []
        staging = done = None
        try:
            try:
                for position in intake.large:
                    await self._fill(job, buffers[position], self._input_specs[position], inputs[position])
                if content := intake.content(inputs):
                    device.gpu.write(own[len(intake.large)].allocation, content)
                staging = device.transfers.borrow(readback.size, native.READBACK) if readback.reads else None
                if self.dispatches or staging:
                    mapping = (staging, readback.size) if staging else None
                    done = await self._launch(job, binding.work(readback, staging), scalars, mapping)
                kept = [
                    buffers[position]
                    if keep is None or i in keep or (i in fetch and i not in readback.offsets)
                    else None
                    for i, position, _ in self._outputs
                ]
            finally:
                # The queue keeps its order, so the next run can have the same buffers, and their bind groups.
                device.pool.release_all(own, kept)
            job.submitted()
            if staging is None or done is None:
                return Results([None] * len(kept), kept)
            await done
            try:
                arrays = self._unpack(memoryview(staging.mapped(readback.size)), readback)
            except NodeError:
                staging.unmap()
                raise
        except BaseException:
            for buffer in set(own).intersection(kept):
                buffer.release()
            if staging is not None:
                device.transfers.give_back(staging, native.READBACK)
            raise
        return Results(arrays, kept, partial(self._let_go, staging))

    async def _pause(self, job: JobControl) -> None:
        await self._device.tasks.in_thread(sleep, _PAUSE_SECONDS)
        await job.turn(Lane.DEVICE)

    def _let_go(self, staging: native.Allocation) -> None:
        staging.unmap()
        self._device.transfers.give_back(staging, native.READBACK)

    def _bind(self, inputs: Inputs) -> Binding:
        """Acquire a run's buffers. A repeated run looks at none of its weights.

        A state that each run replaces takes turns among a few sets of buffers, so such runs repeat too.
        """
        pool, recent = self._device.pool, self._recent
        numbers = [None if type(x) is list else x.number for x in map(inputs.__getitem__, inputs.changing)]
        brought = [position for position, number in zip(inputs.changing, numbers) if number is None]
        alike = [known for known in recent if known.binding.intake.brought == brought]
        free = [known for known in alike if pool.are_free(known.binding.own)]
        for known in free:
            if known.weights is inputs.weights and known.numbers == numbers:
                pool.acquire_again(known.binding.own)
                return known.binding
        last = (free or alike)[0].binding if alike else None
        if last is not None:
            intake, own = last.intake, pool.acquire_again(last.own)
        else:
            intake = Intake(self._input_specs, brought)
            own = pool.acquire_all([*map(pool.rounded, intake.sizes), *self._sizes])
        try:
            binding = Binding(
                self._launches, inputs, intake, own, self._fault, recent[0].binding if recent else None
            )
        except BaseException:
            pool.release_all(own, ())
            raise
        recent.appendleft(_Known(binding, inputs.weights, numbers))
        return binding

    async def _fill(self, job: JobControl, buffer: Buffer, spec: Spec, rows: Rows) -> None:
        started = perf_counter()
        await self._device.transfers.fill(buffer, spec, rows)
        job.note("upload", label(spec), started)
        await job.turn(Lane.DEVICE)

    def _readback(self, fetch: Collection[int]) -> Readback:
        results = [
            (index, position, device_bytes(spec)) for index, position, spec in self._outputs if index in fetch
        ]
        return self._readbacks.put(fetch, Readback(self._fault, results))

    async def _launch(
        self, job: JobControl, work: native.Work, scalars: bytes, mapping: tuple[native.Allocation, int] | None
    ) -> Signal[None]:
        """Submit it all, in slices, starting on a turn that the job has. The signal tells of the last one's end."""
        device, pace, bound = self._device, self.pace, self._launches

        def charge(estimated: float, seconds: float) -> None:
            job.charge(seconds)
            pace.learn(seconds, estimated)

        encoded = device.commands.take(work) if self.dispatches in _CACHED_DISPATCHES else None
        timed = bool(job.traces) and device.gpu.can_time and bool(work.launches)
        if encoded and encoded.finishing and not (encoded.commands or timed):
            await encoded.finishing  # which is sooner than encoding them again
            await job.turn(Lane.DEVICE)
        commands = encoded.commands if encoded and not timed else ()
        cuts = encoded.cuts if encoded and commands else pace.cuts(device.pool.most_buffers, device.queue.idle())
        before = job.seconds  # the kernel that is under way
        for number, (start, stop) in enumerate(pairwise(cuts)):
            if number:
                await job.turn(Lane.DEVICE)
                if start in self._continues:
                    job.check_op_time(self._names[start].partition(" in ")[0], job.seconds - before)
                if not self._continues.issuperset(range(start, stop)):
                    before = job.seconds
            started = perf_counter()
            # Checked for every slice, since another client's run of this program may come between two.
            if scalars != bound.scalars:
                bound.load(scalars)
            if commands:
                device.gpu.send(commands[number])
            elif timed:
                device.stopwatch.submit(job, self._names[start:stop], work.slice(start, stop))
            else:
                device.gpu.submit(work.slice(start, stop))
            estimate = pace.ends[stop] - pace.ends[start]
            begun = device.queue.begin(job, Lane.DEVICE, partial(charge, estimate))
            done = device.queue.track(mapping if stop == self.dispatches else None, begun, estimate)
            job.dispatches += stop - start
            if job.traces:
                job.note("dispatch", f"{stop - start} kernels", started)
        if encoded is not None and not timed:
            device.commands.encode(work, pace.cuts(device.pool.most_buffers, early_start=False))
        return done

    def _unpack(self, data: memoryview, readback: Readback) -> list[Array | None]:
        if flag := readback.fault(data):
            raise NodeError(flag - 1, self._faults[flag - 1])
        offsets = readback.offsets
        return [
            np.ndarray(shape, HELD_AS[dtype], data, offsets[i]).astype(DTYPES[dtype], copy=False)
            if i in offsets
            else None
            for i, _, (dtype, shape) in self._outputs
        ]
