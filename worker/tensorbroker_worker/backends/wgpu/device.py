"""One adapter as a backend: what it can run, and how generated code becomes a program on it."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from tensorbroker_protocol import linux, places
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.control import Capabilities, Limit
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_worker.backends.interface import cache_budget
from tensorbroker_worker.backends.wgpu import adapters, native, vulkan
from tensorbroker_worker.backends.wgpu.ahead import Ahead
from tensorbroker_worker.backends.wgpu.buffers import BufferPool
from tensorbroker_worker.backends.wgpu.generation import Code, Traits, Trial
from tensorbroker_worker.backends.wgpu.matmul import Tiling
from tensorbroker_worker.backends.wgpu.program import DeviceProgram
from tensorbroker_worker.backends.wgpu.queue import Queue
from tensorbroker_worker.backends.wgpu.shader import Shader
from tensorbroker_worker.backends.wgpu.stopwatch import Stopwatch
from tensorbroker_worker.backends.wgpu.storage import WGSL_TYPES
from tensorbroker_worker.backends.wgpu.transfers import Transfers
from tensorbroker_worker.backends.wgpu.tuner import Tuner, trials
from tensorbroker_worker.lanes import Job
from tensorbroker_worker.tasks import Signal, Tasks, finish_all

# A compiled kernel's memory is the driver's, so it is estimated. Lavapipe's grows with the text.
_PIPELINE_BYTES = 2**19
_SOFTWARE_BYTES_PER_CHARACTER = 400
_MAX_BINDINGS = 16
_UNKNOWN_MEMORY = 2**32
_SOFTWARE_PACE = 3000.0
# An idle worker gives its pooled buffers back to the driver, for the card's other users.
_IDLE_SECONDS = 30
# Below this many operations, a matmul takes about as long as its dispatch whatever the tiling.
_TUNED_WORK = 2 * 10**7


class Device:
    def __init__(self, tasks: Tasks, identity: str, memory_limit: int | None) -> None:
        adapter = adapters.find(identity)
        self.software = native.is_software(adapter)
        self.gpu = gpu = native.Gpu(adapter)
        limits = gpu.limits
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**32 - 1)
        self.traits = traits = Traits(
            dtypes=frozenset(
                d for d, kind in WGSL_TYPES.items() if "64" not in kind or "shader-int64" in gpu.features
            ),
            max_binding=largest // 256 * 256,
            max_shared=limits["max-compute-workgroup-storage-size"],
            # Beside what a kernel reads, it binds its output, and perhaps a scratch buffer and the fault word.
            max_loads=min(limits["max-storage-buffers-per-shader-stage"], _MAX_BINDINGS) - 3,
            software=self.software,
            tuned_work=_TUNED_WORK if gpu.can_time and not self.software else float("inf"),
        )

        if memory_limit is None and self.software:
            memory_limit = linux.host_memory() // 4
        elif memory_limit is None:
            total = vulkan.device_memory(adapter.info["vendor_id"], adapter.info["device_id"])
            memory_limit = total * 9 // 10 if total else _UNKNOWN_MEMORY
        self.pool = BufferPool(gpu, memory_limit, traits.max_binding)
        self.queue = Queue(gpu, self.software)
        self.transfers = Transfers(gpu, self.queue, self.pool, tasks)
        self.ahead = Ahead(gpu, tasks)
        self.stopwatch = Stopwatch(gpu, self.queue, self.transfers)
        self.pace = _SOFTWARE_PACE if self.software else 1.0
        self.capabilities = Capabilities(
            native.name_of(adapter),
            tuple(sorted(traits.dtypes)),
            (Limit("memory_bytes", memory_limit), Limit("tensor_bytes", traits.max_binding)),
        )
        self._tasks = tasks
        self._pipelines: Cache[str, Signal[native.Pipeline]] = Cache(cache_budget(memory_limit, not self.software))
        self._tuner = Tuner(
            tasks, f"{native.name_of(adapter)} {adapter.info['description']}", places.cache_folder()
        )
        self._timing: Signal[None] | None = None
        self._last_use = (0, 0.0)

    @property
    def tilings(self) -> dict[str, Tiling]:
        return dict(self._tuner.known)

    def uncompiled_bytes(self, code: Code) -> int:
        texts = {dispatch.code for dispatch in code.dispatches}
        return sum(self._bytes_of(text) for text in texts if self._pipelines.get(text) is None)

    def _bytes_of(self, text: str) -> int:
        return max(_PIPELINE_BYTES, self.software * _SOFTWARE_BYTES_PER_CHARACTER * len(text))

    async def build(self, job: Job, code: Code) -> DeviceProgram:
        compiling = []
        for dispatch in code.dispatches:
            pipeline = self._pipelines.get(dispatch.code)
            if pipeline is None:
                job.compiles += 1
                pipeline = self._tasks.compile(self.gpu.compile, dispatch.code, dispatch.writable)
                self._pipelines.put(dispatch.code, pipeline, self._bytes_of(dispatch.code))
            compiling.append(pipeline)
        return DeviceProgram(self, code, await finish_all(compiling))

    async def tune(self, job: Job, classes: Mapping[str, Trial]) -> None:
        """All at once, so that their candidates compile side by side."""
        choosing = [
            self._tasks.start(self._tuner.choose(name, list(trial.codes), partial(self._time, job, trial)))
            for name, trial in classes.items()
        ]
        await finish_all(choosing)

    async def examine(self, job: Job) -> None:
        """Find out whether fma rounds once. If it does, kernels use it to correct quotients and roots."""
        workspace = self.traits.workspace()
        shader = Shader(workspace)
        # (1 + 2^-12)^2 - (1 + 2^-11) is 2^-24, which rounding the product would lose.
        x, y = (
            f"bitcast<f32>({shader.size(int(np.float32(v).view(np.uint32)))})" for v in (1 + 2**-12, -1 - 2**-11)
        )
        dispatch = shader.finish(f"{shader.buffer(0, 'f32', writable=True)}[0] = fma({x}, {x}, {y});", 1, 1)
        code = Code((), {0: 0}, [dispatch], {0: Spec("float32", ())}, workspace.scratch_bytes, {})
        (result,), _, release = await (await self.build(job, code)).run(job, [], b"", (0,), ())
        self.traits = self.traits._replace(fused_fma=bool(result == 2**-24))
        assert release is not None
        release()

    def allocate_uniforms(self, size: int) -> native.Allocation:
        try:
            return self.gpu.allocate(size, native.UNIFORM)
        except native.GPUError:
            raise OutOfMemory("the GPU's driver has no memory left for a program's parameters") from None

    def learn_pace(self, pace: float, seconds: float, estimated: float) -> float:
        """A program's new ratio of real to estimated time. New programs start from the recent ones'."""
        if seconds < 3e-4 and estimated * pace < 3e-4:
            return pace  # such a short time is mostly the loop's own delay
        seen = min(seconds / estimated, 4 * pace)
        self.pace += (seen - self.pace) / 16
        return pace + (seen - pace) / 4

    def tick(self, now: float) -> None:
        if self.pool.acquired != self._last_use[0]:
            self._last_use = (self.pool.acquired, now)
        elif self.pool.free_count and self.queue.idle() and now - self._last_use[1] > _IDLE_SECONDS:
            self.pool.trim(0)
            self.gpu.reclaim()

    async def _time(self, job: Job, trial: Trial, tilings: Sequence[Tiling]) -> list[float]:
        """The seconds that each tiling takes, on whatever the pool's buffers hold. No result is read."""
        programs = await finish_all([self._tasks.start(self.build(job, trial.codes[tiling])) for tiling in tilings])
        # Trials take turns, so that they cost other clients no more than one job would.
        while self._timing is not None:
            await self._timing
        timing = self._timing = Signal()
        try:
            return await trials(job, programs, bytes(trial.scalar_bytes))
        finally:
            self._timing = None
            timing.set()
