"""A program's kernels with their parameters: one uniform block for all, and a bind group for each."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_worker.backends.wgpu.codegen.shader import Dispatch
from tensorbroker_worker.backends.wgpu.runtime import native
from tensorbroker_worker.backends.wgpu.runtime.buffers import Buffer

_UNIFORM_ALIGNMENT = 256
_BIND_GROUPS_PER_STEP = 128
_number = attrgetter("number")


class _Step(NamedTuple):
    pipeline: native.Pipeline
    positions: list[int]  # of its buffers, among the run's
    uniforms: tuple[int, int]  # offset and size in the block
    grid: tuple[int, int]
    groups: Cache[tuple[int, ...], native.Handle]


class Launches:
    def __init__(
        self,
        gpu: native.Gpu,
        dispatches: Sequence[Dispatch],
        pipelines: Sequence[native.Pipeline],
        positions: Mapping[int, int],
    ) -> None:
        self.scalars: bytes | None = None  # that the block holds
        self._gpu = gpu
        self._steps = []
        words: list[int] = []
        scalar_words: list[tuple[int, int]] = []
        for dispatch, pipeline in zip(dispatches, pipelines):
            start = len(words)
            scalar_words += [(start + word, source) for word, source in dispatch.scalar_words]
            words += dispatch.words
            words += [0] * (-len(words) % (_UNIFORM_ALIGNMENT // 4))
            own, uniforms = [positions[n] for n in dispatch.buffer_ids], (start * 4, (len(words) - start) * 4)
            self._steps.append(_Step(pipeline, own, uniforms, dispatch.grid, Cache(_BIND_GROUPS_PER_STEP)))
        self._words = np.array(words, np.uint32)
        self._scalar_targets, self._scalar_sources = np.array(scalar_words, np.intp).reshape(-1, 2).T
        try:
            self._block = gpu.allocate(max(_UNIFORM_ALIGNMENT, self._words.nbytes), native.UNIFORM)
        except native.GPUError:
            raise OutOfMemory("the GPU's driver has no memory left for a program's parameters") from None
        self._last_numbers: list[int] = []
        self._last: list[native.Launch] = []

    def on(self, buffers: list[Buffer]) -> list[native.Launch]:
        numbers = list(map(_number, buffers))
        if numbers != self._last_numbers:
            # Usually only an input and an output differ from the last run's.
            changed = {n for n, (new, old) in enumerate(zip_longest(numbers, self._last_numbers)) if new != old}
            self._last = [
                last if last and changed.isdisjoint(step.positions) else self._launch(step, buffers, numbers)
                for step, last in zip_longest(self._steps, self._last)
            ]
            self._last_numbers = numbers
        return self._last

    def load(self, scalars: bytes) -> None:
        self._words[self._scalar_targets] = np.frombuffer(scalars, np.uint32)[self._scalar_sources]
        self._gpu.write(self._block, self._words)
        self.scalars = scalars

    def _launch(self, step: _Step, buffers: list[Buffer], numbers: list[int]) -> native.Launch:
        pipeline, positions, uniforms, grid, groups = step
        if (group := groups.get(key := tuple(map(numbers.__getitem__, positions)))) is None:
            storage = [(own.allocation, own.offset, own.size) for own in map(buffers.__getitem__, positions)]
            group = groups.put(key, self._gpu.bind(pipeline, [(self._block, *uniforms), *storage]))
        return pipeline.handle, group, *grid
