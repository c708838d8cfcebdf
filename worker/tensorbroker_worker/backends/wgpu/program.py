"""A segment, ready to replay on the device: pipelines, a uniform block, and buffers shared by liveness."""

from bisect import bisect_right
from collections.abc import Container, Mapping, Sequence
from itertools import accumulate, pairwise, zip_longest
from operator import attrgetter
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from tensorbroker_protocol.dtypes import Array
from tensorbroker_worker.backends.segment import NodeError, Segment, index_error, negative_power_error
from tensorbroker_worker.backends.wgpu import native
from tensorbroker_worker.backends.wgpu.buffers import Buffer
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
_MANY_DISPATCHES = 32
_AHEAD_DISPATCHES = range(3, 2**11)  # to encode more in one go would hold up other clients
_number = attrgetter("number")


def estimate(dispatch: Dispatch) -> float:
    """Seconds on a large GPU. A program's `pace` scales this to what is seen."""
    return 4e-6 + dispatch.flops / 30e12 + dispatch.traffic * 4 / 2e12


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


class DeviceProgram:
    lane = Lane.DEVICE
    heavy = False

    def __init__(
        self,
        device: "Device",
        segment: Segment,
        dispatches: Sequence[Dispatch],
        pipelines: Sequence[native.Pipeline],
        scratch_bytes: Mapping[int, int],
    ) -> None:
        self._device = device
        self._nodes = segment.graph.nodes
        self._outputs = [(index, self._nodes[index].spec) for index in segment.outputs]
        self._first_output = len(segment.inputs)
        self._pace = device.pace
        positions = self._assign_buffers(segment, dispatches, scratch_bytes)
        self.fault = positions.get(FAULT_SLOT)
        self.peak_bytes = sum(self.sizes)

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
        self._ends = [0.0, *accumulate(map(estimate, dispatches))]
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

    def _assign_buffers(
        self, segment: Segment, dispatches: Sequence[Dispatch], scratch_bytes: Mapping[int, int]
    ) -> dict[int, int]:
        """Each slot's position in a run's buffers: the inputs, the outputs, then shared temporaries."""
        rounded = self._device.pool.rounded
        positions = {slot: position for position, slot in enumerate((*segment.inputs, *segment.outputs))}
        self.sizes = [rounded(device_bytes(spec)) for _, spec in self._outputs]
        last_use = {slot: number for number, dispatch in enumerate(dispatches) for slot in dispatch.slots}
        spare: dict[int, list[int]] = {}
        temporary: dict[int, int] = {}
        for number, dispatch in enumerate(dispatches):
            for slot in dispatch.slots:
                if slot in positions:
                    continue
                size = rounded(scratch_bytes[slot] if slot < 0 else device_bytes(self._nodes[slot].spec))
                if slot != FAULT_SLOT:
                    temporary[slot] = size
                if slot in temporary and spare.get(size):
                    positions[slot] = spare[size].pop()
                else:
                    positions[slot] = len(segment.inputs) + len(self.sizes)
                    self.sizes.append(size)
            for slot in dispatch.slots:
                if last_use[slot] == number and slot in temporary:
                    spare.setdefault(temporary.pop(slot), []).append(positions[slot])
        return positions

    async def run(
        self, job: Job, inputs: Sequence[Buffer], scalars: bytes, fetch: Container[int]
    ) -> list[tuple[Array | None, Buffer]]:
        """Each output's buffer, with a host copy of the small ones in `fetch`.

        It waits for the device only if there is such a copy, or a kernel that can meet a bad value.
        """
        await job.turn(Lane.DEVICE)
        own = self._device.pool.acquire_all(self.sizes)
        kept = 0
        try:
            copies: dict[int, Array] = {}
            if (readback := self.readback(fetch)).reads:
                with self._device.transfers.staging(readback.size, native.READBACK) as staging:
                    await (await self.launch(job, [*inputs, *own], scalars, readback, staging))
                    try:
                        copies = self._unpack(memoryview(staging.mapped(readback.size)), readback)
                    finally:
                        staging.unmap()
            elif self._steps:
                await self.launch(job, [*inputs, *own], scalars, readback, None)
            kept = len(self._outputs)
            return [(copies.get(index), buffer) for (index, _), buffer in zip(self._outputs, own)]
        finally:
            # In reverse, so that the next run draws the same buffers and finds its bind groups ready.
            for buffer in reversed(own[kept:]):
                buffer.release()

    def readback(self, fetch: Container[int]) -> Readback:
        outputs = enumerate(self._outputs, self._first_output)
        return Readback(self.fault, [(i, at, device_bytes(spec)) for at, (i, spec) in outputs if i in fetch])

    async def launch(
        self, job: Job, buffers: list[Buffer], scalars: bytes, readback: Readback, staging: native.Allocation | None
    ) -> Signal[None]:
        """Submit it all, in slices, starting on a turn that the job has. The signal tells of the last one's end."""
        device, ends = self._device, self._ends

        def charge(seconds: float, estimated: float) -> None:
            job.charge(seconds)
            self._pace = device.learn_pace(self._pace, seconds, estimated)

        if self.fault is not None:
            device.gpu.write(buffers[self.fault].allocation, bytes(4))
        launches = self._launches(buffers)
        copies = readback.copies(buffers, staging) if staging else ()
        run = (self._binding, *copies)
        encoded = device.ahead.take(run) if self.dispatches in _AHEAD_DISPATCHES else None
        timed = bool(job.traces) and device.gpu.can_time and bool(launches)
        if encoded and encoded.finishing and not (encoded.commands or timed):
            await encoded.finishing  # which is sooner than encoding them again
            await job.turn(Lane.DEVICE)
        commands = encoded.commands if encoded and not timed else ()
        cuts = encoded.cuts if encoded and commands else self._cuts(early_start=device.queue.idle())
        for number, (start, stop) in enumerate(pairwise(cuts)):
            if number:
                await job.turn(Lane.DEVICE)
            started, last = perf_counter(), stop == self.dispatches
            # Checked for every slice, since another client's run of this program may come between two.
            if scalars != self._loaded_scalars:
                self._load(scalars)
            if commands:
                device.gpu.send(commands[number])
            elif timed:
                device.stopwatch.submit(job, self._names[start:stop], launches[start:stop], copies if last else ())
            else:
                device.gpu.submit(launches[start:stop], copies if last else ())
            mapping = (staging, readback.size) if last and staging else None
            done = device.queue.track(mapping, ends[stop] - ends[start], charge)
            job.dispatches += stop - start
            if job.traces:
                job.note("dispatch", f"{stop - start} kernels", started)
        if encoded is not None and not timed:
            device.ahead.encode(run, self._cuts(early_start=False), launches, copies)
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
        """The whole program, on its inputs and on buffers of `sizes`."""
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
            storage = [(buffers[position].allocation, 0, buffers[position].size) for position in step.positions]
            group = self._device.gpu.bind(step.pipeline, [(self._uniforms, *step.uniforms), *storage])
            step.groups[key] = group
        return group

    def _unpack(self, data: memoryview, readback: Readback) -> dict[int, Array]:
        if flag := readback.fault(data):
            node = self._nodes[flag - 1]
            if node.op in ("gather", "scatter"):
                raise NodeError(flag - 1, index_error(self._nodes[node.operands[0]].spec.shape[-2]))
            raise NodeError(flag - 1, negative_power_error())
        copies = {}
        for index, offset in readback.offsets.items():
            spec = self._nodes[index].spec
            copies[index] = np.ndarray(spec.shape, HELD_AS[spec.dtype], data, offset).astype(spec.dtype)
        return copies
