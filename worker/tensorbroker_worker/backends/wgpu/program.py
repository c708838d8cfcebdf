"""A segment, ready to replay on the device: pipelines, a uniform block, and buffers shared by liveness."""

from collections.abc import Container, Mapping, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from tensorbroker_protocol.dtypes import Array
from tensorbroker_worker.backends.segment import NodeError, Segment, index_error, negative_power_error
from tensorbroker_worker.backends.wgpu import native
from tensorbroker_worker.backends.wgpu.buffers import Buffer
from tensorbroker_worker.backends.wgpu.shader import FAULT_SLOT, Dispatch
from tensorbroker_worker.backends.wgpu.storage import HELD_AS, device_bytes
from tensorbroker_worker.lanes import Job
from tensorbroker_worker.scheduler import Lane

if TYPE_CHECKING:
    from tensorbroker_worker.backends.wgpu.device import Device

# Another client waits for at most two slices.
_SLICE_SECONDS = 0.001
_FIRST_SLICE_SECONDS = 0.0001
_UNIFORM_ALIGNMENT = 256
_BIND_GROUPS_PER_STEP = 128
_MANY_DISPATCHES = 32
# Results up to this size come back with the submission that makes them.
_FETCHED_BYTES = 2**22
_number = attrgetter("number")


def estimate(dispatch: Dispatch) -> float:
    """Seconds on a large GPU. A program's `pace` scales this to what is seen."""
    return 4e-6 + dispatch.flops / 30e12 + dispatch.traffic * 4 / 2e12


class _Step:
    __slots__ = ("estimate", "grid", "groups", "pipeline", "positions", "uniforms")

    def __init__(
        self, dispatch: Dispatch, pipeline: native.Pipeline, positions: list[int], uniforms: tuple[int, int]
    ) -> None:
        self.pipeline = pipeline
        self.positions = positions  # of its buffers, among the run's
        self.uniforms = uniforms  # offset and size in the block
        self.grid = dispatch.grid
        self.estimate = estimate(dispatch)
        self.groups: dict[tuple[int, ...], native.Handle] = {}


class DeviceProgram:
    lane = Lane.DEVICE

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
        self.estimate = sum(step.estimate for step in self._steps)
        self._words = np.array(words, np.uint32)
        self._scalar_targets, self._scalar_sources = np.array(scalar_words, np.intp).reshape(-1, 2).T
        self._uniforms = device.allocate_uniforms(max(_UNIFORM_ALIGNMENT, self._words.nbytes))
        self._loaded_scalars: bytes | None = None
        self._last_numbers: list[int] = []
        self._last_launches: list[native.Launch] = []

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
            copies = await self._launch(job, [*inputs, *own], scalars, len(inputs), fetch)
            kept = len(self._outputs)
            return [(copies.get(position), own[position]) for position in range(kept)]
        finally:
            # In reverse, so that the next run draws the same buffers and finds its bind groups ready.
            for buffer in reversed(own[kept:]):
                buffer.release()

    async def _launch(
        self, job: Job, buffers: list[Buffer], scalars: bytes, first_output: int, fetch: Container[int]
    ) -> dict[int, Array]:
        gpu, queue = self._device.gpu, self._device.queue

        def charge(seconds: float, estimated: float) -> None:
            job.charge(seconds)
            self._pace = self._device.learn_pace(self._pace, seconds, estimated)

        if self.fault is not None:
            gpu.write(buffers[self.fault].allocation, bytes(4))
        launches: list[native.Launch] = []
        estimated = 0.0
        # An idle device gets a long program's start early, and works while the rest is encoded.
        long = self.estimate * self._pace > _SLICE_SECONDS
        length = _FIRST_SLICE_SECONDS if long and queue.idle() else _SLICE_SECONDS
        if not long and self.dispatches > _MANY_DISPATCHES and queue.idle():
            length = self.estimate * self._pace * 0.7  # encoding these takes longer than running them
        for step, launch in zip(self._steps, self.launches(buffers)):
            if launches and (estimated + step.estimate) * self._pace > length:
                length = min(4 * length, _SLICE_SECONDS)
                self.submit(scalars, launches, ())
                queue.track(None, estimated, charge)
                launches, estimated = [], 0.0
                await job.turn(Lane.DEVICE)
            launches.append(launch)
            estimated += step.estimate
            job.dispatches += 1

        reads = [] if self.fault is None else [(self.fault, 0, 4)]  # position, offset in staging, bytes
        size = 8 * len(reads)
        for position, (index, spec) in enumerate(self._outputs, first_output):
            if index in fetch and 0 < (count := device_bytes(spec)) <= _FETCHED_BYTES - size:
                reads.append((position, size, count))
                size += count + count % 8
        if not reads:
            if launches:
                self.submit(scalars, launches, ())
                queue.track(None, estimated, charge)
            return {}
        with self._device.transfers.staging(size, native.READBACK) as staging:
            self.submit(scalars, launches, [(buffers[p].allocation, 0, staging, at, n) for p, at, n in reads])
            await queue.track((staging, size), estimated, charge)
            try:
                return self._unpack(staging.mapped(size), reads, first_output)
            finally:
                staging.unmap()

    def launches(self, buffers: list[Buffer]) -> list[native.Launch]:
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
            self._last_numbers = numbers
        return self._last_launches

    def submit(self, scalars: bytes, launches: list[native.Launch], copies: Sequence[native.Copy]) -> None:
        # Checked for every slice, since another client's run of this program may come between two.
        if scalars != self._loaded_scalars:
            self._words[self._scalar_targets] = np.frombuffer(scalars, np.uint32)[self._scalar_sources]
            self._device.gpu.write(self._uniforms, self._words)
            self._loaded_scalars = scalars
        self._device.gpu.submit(launches, copies)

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

    def _unpack(self, data: memoryview, reads: list[tuple[int, int, int]], first_output: int) -> dict[int, Array]:
        copies = {}
        for position, offset, _ in reads:
            if position != self.fault:
                spec = self._outputs[position - first_output][1]
                held = np.ndarray(spec.shape, HELD_AS[spec.dtype], data, offset)
                copies[position - first_output] = held.astype(spec.dtype)
            elif flag := int.from_bytes(data[:4], "little"):
                node = self._nodes[flag - 1]
                if node.op in ("gather", "scatter"):
                    raise NodeError(flag - 1, index_error(self._nodes[node.operands[0]].spec.shape[-2]))
                raise NodeError(flag - 1, negative_power_error())
        return copies
