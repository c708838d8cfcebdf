"""A served program at one size of batch, from its callers' bytes to their answers."""

from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbroker_protocol.compute import label
from tensorbroker_protocol.copying import copy_into
from tensorbroker_protocol.dtypes import DTYPES, Spec
from tensorbroker_worker.backends.segment import Segment
from tensorbroker_worker.backends.wgpu import native
from tensorbroker_worker.backends.wgpu.buffers import Buffer
from tensorbroker_worker.backends.wgpu.program import DeviceProgram
from tensorbroker_worker.backends.wgpu.storage import HELD_AS, as_held, device_bytes
from tensorbroker_worker.backends.wgpu.transfers import SMALL_BYTES
from tensorbroker_worker.lanes import Job
from tensorbroker_worker.scheduler import Lane

if TYPE_CHECKING:
    from tensorbroker_worker.backends.wgpu.device import Device

Bytes = Any  # bytes or a memoryview


class Replay:
    def __init__(
        self,
        device: "Device",
        program: DeviceProgram,
        segment: Segment,
        sources: Mapping[int, Buffer | int],
        scalars: bytes,
        callers: int,
    ) -> None:
        """`sources` gives each input node its buffer, or its place among the bytes that each caller brings."""
        self.callers = callers
        self._device = device
        self.program = program
        self._scalars = scalars
        nodes = segment.graph.nodes
        self._inputs: list[Any] = [sources[index] for index in segment.inputs]
        self._brought = [
            (position, place, nodes[index].spec)
            for position, (index, place) in enumerate(zip(segment.inputs, self._inputs))
            if isinstance(place, int)
        ]
        self._sizes = [device.pool.rounded(device_bytes(spec)) for _, _, spec in self._brought] + program.sizes
        self.peak_bytes = sum(self._sizes)
        self._own: list[Buffer] = []  # those of the last run
        self._readback = program.readback(segment.graph.outputs)
        offsets = self._readback.offsets
        filled = [index for index in segment.graph.outputs if nodes[index].spec.size]
        self.complete = all(index in offsets for index in filled)  # else it must not be run
        self._outputs = [
            (nodes[index].spec.dtype, offsets[index], device_bytes(nodes[index].spec))
            for index in (filled if self.complete else ())
        ]

    async def run(
        self,
        job: Job,
        brought: list[Sequence[Bytes]],
        targets: Sequence[memoryview | None],
        submitted: Callable[[], None],
        answer: Callable[[int, Bytes | None], None],
    ) -> None:
        """Call `answer` with each caller's number and outputs, or with None once they are in its target.

        It is not called if a kernel meets a bad value. `submitted` is called once the device has all of the
        work. Raises OutOfMemory.
        """
        device, readback = self._device, self._readback
        staging = device.transfers.borrow(readback.size, native.READBACK)
        try:
            own = self._own = (
                device.pool.acquire_again(self._own) if self._own else device.pool.acquire_all(self._sizes)
            )
            try:
                buffers = self._inputs + own[len(self._brought) :]
                # Padding repeats a real caller's input, so it can fail only where that caller would.
                padded = brought + brought[:1] * (self.callers - len(brought))
                started = perf_counter()
                for (position, place, spec), buffer in zip(self._brought, own):
                    buffers[position] = buffer
                    rows = [pieces[place] for pieces in padded]
                    if buffer.size <= SMALL_BYTES:
                        self._write(buffer, spec, b"".join(rows))
                    else:
                        await device.transfers.fill(buffer, spec, [np.frombuffer(r, spec.dtype) for r in rows])
                        job.note("upload", label(spec), started)
                        await job.turn(Lane.DEVICE)
                        started = perf_counter()
                done = await self.program.launch(job, buffers, self._scalars, readback, staging)
            finally:
                for buffer in reversed(own):
                    buffer.release()
            submitted()
            await done
            try:
                data = memoryview(staging.mapped(readback.size))
                if not readback.fault(data):
                    self._answer(job, data, targets, answer)
            finally:
                staging.unmap()
        finally:
            device.transfers.give_back(staging, native.READBACK)

    def _write(self, buffer: Buffer, spec: Spec, data: bytes) -> None:
        if data:
            native_width = HELD_AS[spec.dtype] == DTYPES[spec.dtype]
            self._device.gpu.write(
                buffer.allocation, data if native_width else as_held(np.frombuffer(data, spec.dtype))
            )

    def _answer(
        self,
        job: Job,
        data: memoryview,
        targets: Sequence[memoryview | None],
        answer: Callable[[int, Bytes | None], None],
    ) -> None:
        started = perf_counter()
        columns: list[list[Bytes]] = []
        for dtype, offset, size in self._outputs:
            rows = data[offset : offset + size]
            if HELD_AS[dtype] != DTYPES[dtype]:
                rows = np.frombuffer(rows, HELD_AS[dtype]).astype(dtype).view(np.uint8).data
            step = len(rows) // self.callers
            columns.append([rows[start : start + step] for start in range(0, len(targets) * step, step)])
        joined = columns[0] if len(columns) == 1 else [b"".join(c[n] for c in columns) for n in range(len(targets))]
        for number, (target, content) in enumerate(zip(targets, joined)):
            if target is None:
                answer(number, content)
            else:
                copy_into(np.frombuffer(target, np.uint8), np.frombuffer(content, np.uint8))
                answer(number, None)
        job.note("read", "answers", started)
