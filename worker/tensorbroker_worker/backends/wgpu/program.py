"""A segment, ready to replay on the device: pipelines, a uniform block, and buffers shared by liveness."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate, pairwise, zip_longest
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensorbroker_protocol.compute import label
from tensorbroker_protocol.dtypes import DTYPES, Array, Spec
from tensorbroker_worker.backends.rows import Rows
from tensorbroker_worker.backends.segment import NodeError
from tensorbroker_worker.backends.wgpu import native
from tensorbroker_worker.backends.wgpu.buffers import Buffer
from tensorbroker_worker.backends.wgpu.generation import Code
from tensorbroker_worker.backends.wgpu.intake import Intake
from tensorbroker_worker.backends.wgpu.readback import Readback
from tensorbroker_worker.backends.wgpu.shader import FAULT_SLOT, Dispatch
from tensorbroker_worker.backends.wgpu.storage import HELD_AS, device_bytes
from tensorbroker_worker.lanes import Job
from tensorbroker_worker.scheduler import Lane
from tensorbroker_worker.tasks import Signal

if TYPE_CHECKING:
    from tensorbroker_worker.backends.wgpu.device import Device

# Another client waits for at most two slices.
_SLICE_SECONDS = 0.001
_FIRST_SLICE_SECONDS = 0.0001
# wgpu spends a tenth of this or more on every submission, for each buffer that the device has ever had at once.
# Among very many tensors a slice must grow with that cost, or there is room in it for nothing else.
_SLICE_SECONDS_PER_BUFFER = 1e-7
_UNIFORM_ALIGNMENT = 256
_BIND_GROUPS_PER_STEP = 128
_READBACKS = 8
_MANY_DISPATCHES = 32
_AHEAD_DISPATCHES = range(3, 2**11)  # to encode more in one go would hold up other clients
_number = attrgetter("number")


class _Step:
    __slots__ = ("grid", "groups", "pipeline", "positions", "uniforms")

    def __init__(
        self, dispatch: Dispatch, pipeline: native.Pipeline, positions: list[int], uniforms: tuple[int, int]
    ) -> None:
        self.pipeline = pipeline
        self.positions = positions  # of its buffers, among the run's
        self.uniforms = uniforms  # offset and size in the block
        self.grid = dispatch.grid
        self.groups: dict[tuple[int, ...], native.Handle] = {}


class Results(NamedTuple):
    """For each output. The arrays lie in mapped memory, which `release` ends."""

    arrays: list[Array | None]
    buffers: list[Buffer | None]
    release: Callable[[], None] | None = None


class DeviceProgram:
    lane = Lane.DEVICE

    def __init__(self, device: "Device", code: Code, pipelines: Sequence[native.Pipeline]) -> None:
        self._device = device
        self._input_specs = [code.specs[slot] for slot in code.inputs]
        self._faults = code.faults
        self._pace = device.pace
        dispatches = code.dispatches
        positions = self._assign_buffers(code)
        self._outputs = [(index, positions[slot], code.specs[index]) for index, slot in code.outputs.items()]
        self._fault = positions.get(FAULT_SLOT)
        self.peak_bytes = sum(self._sizes)
        self._readbacks: dict[Collection[int], Readback] = {}
        self._last_own: tuple[Intake, list[Buffer]] | None = None

        self._steps = []
        words: list[int] = []
        scalar_words: list[tuple[int, int]] = []
        for dispatch, pipeline in zip(dispatches, pipelines):
            start = len(words)
            scalar_words += [(start + word, source) for word, source in dispatch.scalar_words]
            words += dispatch.words
            words += [0] * (-len(words) % (_UNIFORM_ALIGNMENT // 4))
            uniforms = (start * 4, (len(words) - start) * 4)
            self._steps.append(_Step(dispatch, pipeline, [positions[s] for s in dispatch.slots], uniforms))
        self.dispatches = len(self._steps)
        self._names = [dispatch.name for dispatch in dispatches]
        self._ends = [0.0, *accumulate(dispatch.seconds for dispatch in dispatches)]
        self._continues = {number for number, dispatch in enumerate(dispatches) if dispatch.continues}
        self._words = np.array(words, np.uint32)
        self._scalar_targets, self._scalar_sources = np.array(scalar_words, np.intp).reshape(-1, 2).T
        self._uniforms = device.allocate_uniforms(max(_UNIFORM_ALIGNMENT, self._words.nbytes))
        self._loaded_scalars: bytes | None = None
        self._last_numbers: list[int] = []
        self._last_launches: list[native.Launch] = []
        self._binding = object()  # stands for those launches

    @property
    def seconds(self) -> float:
        """What a run is expected to take on the device."""
        return self._ends[-1] * self._pace

    def _assign_buffers(self, code: Code) -> dict[int, int]:
        """Each slot's position in a run's buffers: the inputs, the outputs, then shared temporaries."""
        rounded, dispatches = self._device.pool.rounded, code.dispatches
        fresh = [slot for slot in code.outputs.values() if slot not in code.inputs]
        positions = {slot: position for position, slot in enumerate((*code.inputs, *fresh))}
        self._sizes = [rounded(device_bytes(code.specs[slot])) for slot in fresh]
        last_use = {slot: number for number, dispatch in enumerate(dispatches) for slot in dispatch.slots}
        spare: dict[int, list[int]] = {}
        temporary: dict[int, int] = {}
        for number, dispatch in enumerate(dispatches):
            for slot in dispatch.slots:
                if slot in positions:
                    continue
                size = rounded(code.scratch_bytes[slot] if slot < 0 else device_bytes(code.specs[slot]))
                if slot != FAULT_SLOT:
                    temporary[slot] = size
                if slot in temporary and spare.get(size):
                    positions[slot] = spare[size].pop()
                else:
                    positions[slot] = len(code.inputs) + len(self._sizes)
                    self._sizes.append(size)
            for slot in dispatch.slots:
                if last_use[slot] == number and slot in temporary:
                    spare.setdefault(temporary.pop(slot), []).append(positions[slot])
        return positions

    async def run(
        self,
        job: Job,
        inputs: Sequence[Buffer | Rows],
        scalars: bytes,
        fetch: Collection[int],
        keep: Collection[int] | None = None,
    ) -> Results:
        """Small outputs in `fetch` come back as arrays. With `keep`, only those and large ones retain a buffer.

        An output that was written in place has its input's buffer. The run waits for the device only if there is an
        array, or a kernel that can meet a bad value.
        """
        device, readback = self._device, self._readbacks.get(fetch) or self._readback(fetch)
        await job.turn(Lane.DEVICE)
        brought = [position for position, source in enumerate(inputs) if type(source) is list]
        intake, own = self._acquire(brought)
        buffers: list[Any] = [*inputs, *own[len(intake.sizes) :]]
        kept: list[Buffer | None] = []
        staging = None
        try:
            try:
                for position, buffer in zip(intake.large, own):
                    rows, buffers[position] = buffers[position], buffer
                    await self._fill(job, buffer, self._input_specs[position], rows)
                if len(brought) > len(intake.large):
                    shared = own[len(intake.large)]
                    if content := intake.content(inputs):
                        device.gpu.write(shared.allocation, content)
                    for position, part in intake.parts(shared):
                        buffers[position] = part
                staging = device.transfers.borrow(readback.size, native.READBACK) if readback.reads else None
                done = (
                    await self._launch(job, buffers, scalars, readback, staging) if self._steps or staging else None
                )
                kept = [
                    buffers[position]
                    if keep is None or i in keep or (i in fetch and i not in readback.offsets)
                    else None
                    for i, position, _ in self._outputs
                ]
            finally:
                # The queue keeps its order, so the next run can have the same buffers, and their bind groups.
                retained = set(kept)
                for buffer in reversed(own):
                    if buffer not in retained:
                        buffer.release()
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

    def _let_go(self, staging: native.Allocation) -> None:
        staging.unmap()
        self._device.transfers.give_back(staging, native.READBACK)

    def _acquire(self, brought: list[int]) -> tuple[Intake, list[Buffer]]:
        pool = self._device.pool
        if self._last_own is not None and (intake := self._last_own[0]).brought == brought:
            self._last_own = (intake, pool.acquire_again(self._last_own[1]))
        else:
            intake = Intake(self._input_specs, brought)
            self._last_own = (intake, pool.acquire_all([*map(pool.rounded, intake.sizes), *self._sizes]))
        return self._last_own

    async def _fill(self, job: Job, buffer: Buffer, spec: Spec, rows: Rows) -> None:
        started = perf_counter()
        await self._device.transfers.fill(buffer, spec, rows)
        job.note("upload", label(spec), started)
        await job.turn(Lane.DEVICE)

    def _readback(self, fetch: Collection[int]) -> Readback:
        if len(self._readbacks) >= _READBACKS:
            self._readbacks.clear()
        results = [
            (index, position, device_bytes(spec)) for index, position, spec in self._outputs if index in fetch
        ]
        return self._readbacks.setdefault(fetch, Readback(self._fault, results))

    async def _launch(
        self, job: Job, buffers: list[Buffer], scalars: bytes, readback: Readback, staging: native.Allocation | None
    ) -> Signal[None]:
        """Submit it all, in slices, starting on a turn that the job has. The signal tells of the last one's end."""
        device, ends = self._device, self._ends

        def charge(seconds: float, estimated: float) -> None:
            job.charge(seconds)
            self._pace = device.learn_pace(self._pace, seconds, estimated)

        launches = self._launches(buffers)
        copies = readback.copies(buffers, staging) if staging else ()
        work = native.Work(launches, copies, None if self._fault is None else buffers[self._fault].allocation)
        run = (self._binding, *copies)
        encoded = device.ahead.take(run) if self.dispatches in _AHEAD_DISPATCHES else None
        timed = bool(job.traces) and device.gpu.can_time and bool(launches)
        if encoded and encoded.finishing and not (encoded.commands or timed):
            await encoded.finishing  # which is sooner than encoding them again
            await job.turn(Lane.DEVICE)
        commands = encoded.commands if encoded and not timed else ()
        cuts = encoded.cuts if encoded and commands else self._cuts(early_start=device.queue.idle())
        before = job.seconds  # the kernel that is under way
        for number, (start, stop) in enumerate(pairwise(cuts)):
            if number:
                await job.turn(Lane.DEVICE)
                if start in self._continues:
                    job.check_op_time(self._names[start].partition(" in ")[0], job.seconds - before)
                if not self._continues.issuperset(range(start, stop)):
                    before = job.seconds
            started, last = perf_counter(), stop == self.dispatches
            # Checked for every slice, since another client's run of this program may come between two.
            if scalars != self._loaded_scalars:
                self._load(scalars)
            if commands:
                device.gpu.send(commands[number])
            elif timed:
                device.stopwatch.submit(job, self._names[start:stop], work.slice(start, stop))
            else:
                device.gpu.submit(work.slice(start, stop))
            mapping = (staging, readback.size) if last and staging else None
            done = device.queue.track(mapping, ends[stop] - ends[start], charge)
            job.dispatches += stop - start
            if job.traces:
                job.note("dispatch", f"{stop - start} kernels", started)
        if encoded is not None and not timed:
            device.ahead.encode(run, self._cuts(early_start=False), work)
        return done

    def _cuts(self, early_start: bool) -> list[int]:
        """Where the slices begin and end. With `early_start`, the device works while most is still encoded."""
        seconds = self.seconds
        length = longest = max(_SLICE_SECONDS, self._device.pool.most_buffers * _SLICE_SECONDS_PER_BUFFER)
        if seconds <= longest and self.dispatches <= _MANY_DISPATCHES:
            return [0, self.dispatches]
        if early_start:
            # A short program's many kernels take longer to encode than to run.
            length = _FIRST_SLICE_SECONDS if seconds > longest else 0.7 * seconds
        cuts = [0]
        while (start := cuts[-1]) < self.dispatches:
            furthest = min(self.dispatches, start + native.MAX_TIMED_LAUNCHES)
            cuts.append(
                bisect_right(self._ends, self._ends[start] + length / self._pace, start + 2, furthest + 1) - 1
            )
            length = min(4 * length, longest)
        return cuts

    def _launches(self, buffers: list[Buffer]) -> list[native.Launch]:
        """The whole program, on its inputs and on buffers of its own."""
        numbers = list(map(_number, buffers))
        if numbers != self._last_numbers:
            # Usually only an input and an output differ from the last run's.
            changed = {n for n, (new, old) in enumerate(zip_longest(numbers, self._last_numbers)) if new != old}
            self._last_launches = [
                last
                if last and changed.isdisjoint(step.positions)
                else (step.pipeline.handle, self._bind_group(step, buffers), *step.grid)
                for step, last in zip_longest(self._steps, self._last_launches)
            ]
            self._last_numbers, self._binding = numbers, object()
        return self._last_launches

    def _load(self, scalars: bytes) -> None:
        self._words[self._scalar_targets] = np.frombuffer(scalars, np.uint32)[self._scalar_sources]
        self._device.gpu.write(self._uniforms, self._words)
        self._loaded_scalars = scalars

    def _bind_group(self, step: _Step, buffers: list[Buffer]) -> native.Handle:
        key = tuple([buffers[position].number for position in step.positions])
        group = step.groups.get(key)
        if group is None:
            if len(step.groups) >= _BIND_GROUPS_PER_STEP:
                step.groups.clear()
            storage = [(own.allocation, own.offset, own.size) for own in map(buffers.__getitem__, step.positions)]
            group = self._device.gpu.bind(step.pipeline, [(self._uniforms, *step.uniforms), *storage])
            step.groups[key] = group
        return group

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
