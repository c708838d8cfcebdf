"""A short program as one submission, from its callers' bytes to their answers."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tensorbroker_protocol.dtypes import DTYPES
from tensorbroker_worker.backends.segment import Segment
from tensorbroker_worker.backends.wgpu import native
from tensorbroker_worker.backends.wgpu.buffers import Buffer
from tensorbroker_worker.backends.wgpu.program import DeviceProgram
from tensorbroker_worker.backends.wgpu.storage import HELD_AS, as_held, device_bytes

if TYPE_CHECKING:
    from tensorbroker_worker.backends.wgpu.device import Device

_FAULT_BYTES = 8  # the fault word leads the staging buffer, padded to align what follows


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
        self.dispatches = program.dispatches
        self.peak_bytes = program.peak_bytes
        self._device = device
        self._program = program
        self._scalars = scalars
        nodes = segment.graph.nodes
        self._inputs = [sources[index] for index in segment.inputs]
        brought = [(place, nodes[i].spec) for i in segment.inputs if isinstance(place := sources[i], int)]
        self._brought = [(place, spec.dtype) for place, spec in brought]
        self._sizes = [device.pool.rounded(device_bytes(spec)) for _, spec in brought] + program.sizes

        self._reads = [] if program.fault is None else [(program.fault, 0, 4)]  # position, offset, bytes
        self._outputs = []  # dtype, offset, bytes
        self._read_bytes = _FAULT_BYTES
        for index in segment.graph.outputs:
            if size := device_bytes(nodes[index].spec):
                self._reads.append((len(segment.inputs) + segment.outputs.index(index), self._read_bytes, size))
                self._outputs.append((nodes[index].spec.dtype, self._read_bytes, size))
                self._read_bytes += size + size % 8

        # The pool nearly always hands out the buffers that it did last time.
        self._own: list[Buffer] = []
        self._buffers: list[Buffer] = []
        self._launches: list[native.Launch] = []

    async def run(
        self, brought: list[Sequence[bytes]], charge: Callable[[float, float], None]
    ) -> Sequence[bytes] | None:
        """Each caller's outputs, joined. None if a kernel met a bad value. Raises OutOfMemory."""
        device = self._device
        staging = device.transfers.borrow(self._read_bytes, native.READBACK)
        try:
            self._submit(brought, staging)
            await device.queue.track((staging, self._read_bytes), self._program.estimate, charge)
            try:
                return self._answers(memoryview(staging.mapped(self._read_bytes)), len(brought))
            finally:
                staging.unmap()
        finally:
            device.transfers.give_back(staging, native.READBACK)

    def _submit(self, brought: list[Sequence[bytes]], staging: native.Allocation) -> None:
        gpu, program = self._device.gpu, self._program
        own = self._device.pool.acquire_all(self._sizes)
        if own != self._own:
            unassigned = iter(own)
            self._buffers = [next(unassigned) if isinstance(x, int) else x for x in self._inputs] + list(unassigned)
            self._own, self._launches = own, program.launches(self._buffers)
        buffers = self._buffers
        # Padding repeats a real caller's input, so it can fail only where that caller would.
        padded = brought + brought[:1] * (self.callers - len(brought))
        for (place, dtype), buffer in zip(self._brought, own):
            if data := b"".join([pieces[place] for pieces in padded]):
                native_width = HELD_AS[dtype] == DTYPES[dtype]
                gpu.write(buffer.allocation, data if native_width else as_held(np.frombuffer(data, dtype)))
        if program.fault is not None:
            gpu.write(buffers[program.fault].allocation, bytes(4))
        program.submit(
            self._scalars, self._launches, [(buffers[p].allocation, 0, staging, at, n) for p, at, n in self._reads]
        )
        for buffer in reversed(own):
            buffer.release()

    def _answers(self, data: memoryview, count: int) -> Sequence[bytes] | None:
        if self._program.fault is not None and any(data[:4]):
            return None
        columns = []
        for dtype, offset, size in self._outputs:
            rows = data[offset : offset + size]
            if HELD_AS[dtype] != DTYPES[dtype]:
                rows = memoryview(np.frombuffer(rows, HELD_AS[dtype]).astype(dtype).tobytes())
            step = len(rows) // self.callers
            columns.append([rows[start : start + step] for start in range(0, count * step, step)])
        return list(map(b"".join, zip(*columns))) if columns else [b""] * count
