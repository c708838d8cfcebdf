"""One of wgpu's adapters as a backend: what it can run, and how generated code becomes a program on it."""

import sys
from collections.abc import Sequence
from functools import partial

import numpy as np

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.host import linux, places
from tensorbroker_protocol.host.copying import copy_into
from tensorbroker_protocol.messages.control import OR_TORCH, Capabilities, Limit, Obstacle, Survey
from tensorbroker_protocol.ops.dtypes import Array, Spec, raw_bytes
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_worker.backends.decoding import is_packed
from tensorbroker_worker.backends.interface import (
    IDLE_SECONDS,
    Device,
    DeviceUsage,
    JobControl,
    Lane,
    Setup,
    Wanted,
    cache_budget,
)
from tensorbroker_worker.backends.rows import Inputs
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.backends.wgpu.codegen.shader import Shader, Traits, Workspace
from tensorbroker_worker.backends.wgpu.codegen.storage import WGSL_TYPES, device_bytes
from tensorbroker_worker.backends.wgpu.compiler import Code, Compiler, Trial
from tensorbroker_worker.backends.wgpu.kernels.matmul import Tiling
from tensorbroker_worker.backends.wgpu.runtime import adapters, native, vulkan
from tensorbroker_worker.backends.wgpu.runtime.buffers import Buffer, BufferPool
from tensorbroker_worker.backends.wgpu.runtime.command_cache import CommandCache
from tensorbroker_worker.backends.wgpu.runtime.kv_cache import DeviceCache
from tensorbroker_worker.backends.wgpu.runtime.pacing import DevicePace
from tensorbroker_worker.backends.wgpu.runtime.program import DeviceProgram, Resources
from tensorbroker_worker.backends.wgpu.runtime.queue import WgpuQueue
from tensorbroker_worker.backends.wgpu.runtime.stopwatch import Stopwatch
from tensorbroker_worker.backends.wgpu.runtime.transfers import Transfers
from tensorbroker_worker.backends.wgpu.runtime.tuner import Tuner, trials
from tensorbroker_worker.loop.tasks import Signal, finish_all

# A compiled kernel's memory is the driver's, so it is estimated. Lavapipe's grows with the text.
_PIPELINE_BYTES = 2**19
_SOFTWARE_BYTES_PER_CHARACTER = 400
_MAX_BINDINGS = 16
_UNPACKERS = 64
_UNKNOWN_MEMORY = 2**32
_SOFTWARE_PACE = 3000.0
# Below this many operations, a matmul takes about as long as its dispatch whatever the tiling.
_TUNED_WORK = 2 * 10**7


def survey() -> Survey:
    if found := adapters.listed():
        return Survey(adapters.with_reasons_to_hide({adapter: own.info for adapter, own in found.items()}), None)
    if sys.platform == "linux" and not vulkan.loader_present():
        remedy = "Install it (libvulkan1 on Debian and Ubuntu), and your card's Vulkan driver."
        return Survey((), Obstacle("the Vulkan loader, libvulkan.so.1, is not installed", f"{remedy} {OR_TORCH}"))
    remedy = "Install your card's Vulkan driver. In an NVIDIA container, set NVIDIA_DRIVER_CAPABILITIES=all."
    return Survey((), Obstacle("no Vulkan driver reports an adapter", f"{remedy} {OR_TORCH}"))


class WgpuBackend(Device):
    def __init__(self, setup: Setup) -> None:
        tasks, identity, memory_limit, checked = setup
        assert identity is not None
        adapter = adapters.find(identity)
        software = native.is_software(adapter)
        self.gpu = gpu = native.Gpu(adapter, checked)
        limits = gpu.limits
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**32 - 1)
        self.traits = traits = Traits(
            dtypes=frozenset(
                d for d, kind in WGSL_TYPES.items() if "64" not in kind or "shader-int64" in gpu.features
            ),
            max_binding=largest // 256 * 256,
            max_shared=limits["max-compute-workgroup-storage-size"],
            max_threads=min(
                limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"]
            ),
            # Beside what a kernel reads, it binds its output, and perhaps a scratch buffer and the fault word.
            max_loads=min(limits["max-storage-buffers-per-shader-stage"], _MAX_BINDINGS) - 3,
            software=software,
            tuned_work=_TUNED_WORK if gpu.can_time and not software else float("inf"),
        )

        if memory_limit is None and software:
            memory_limit = linux.host_memory() // 4
        elif memory_limit is None:
            total = vulkan.device_memory(adapter.info["vendor_id"], adapter.info["device_id"])
            memory_limit = total * 9 // 10 if total else _UNKNOWN_MEMORY
        self.is_gpu, self.memory_limit, self.tuned_work = not software, memory_limit, traits.tuned_work
        self.capabilities = Capabilities(
            native.name_of(adapter),
            tuple(sorted(traits.dtypes)),
            (Limit("memory_bytes", memory_limit), Limit("tensor_bytes", traits.max_binding)),
            "wgpu",
        )
        self.relieve = lambda count: None
        self._tasks = tasks
        self._pool = pool = BufferPool(gpu, memory_limit, traits.max_binding, lambda count: self.relieve(count))
        self._queue = queue = WgpuQueue(gpu, software)
        self._transfers = transfers = Transfers(gpu, queue, pool, tasks)
        stopwatch, pace = Stopwatch(gpu, queue, transfers, tasks), DevicePace(_SOFTWARE_PACE if software else 1.0)
        self._resources = Resources(tasks, gpu, pool, queue, transfers, CommandCache(gpu, tasks), stopwatch, pace)
        self._pipelines: Cache[str, Signal[native.Pipeline]] = Cache(cache_budget(memory_limit, self.is_gpu))
        # The card, its driver and the checks all change what is fastest.
        setting = f"{native.name_of(adapter)} {adapter.info['description']}{' checked' * checked}"
        self._tuner = Tuner(tasks, setting, places.cache_folder())
        self._timing: Signal[None] | None = None
        self._last_use = (0, 0.0)
        self._unpackers: Cache[Spec, DeviceProgram] = Cache(_UNPACKERS)

    def compiler(self) -> Compiler:
        return Compiler(self.traits, dict(self._tuner.known))

    async def build(self, job: JobControl, code: Code) -> DeviceProgram:
        compiling, code_bytes = [], 0
        for dispatch in code.dispatches:
            if (pipeline := self._pipelines.get(dispatch.code)) is None:
                size = max(
                    _PIPELINE_BYTES, 0 if self.is_gpu else _SOFTWARE_BYTES_PER_CHARACTER * len(dispatch.code)
                )
                pipeline = self._tasks.compile(self.gpu.compile, dispatch.code, dispatch.writable)
                self._pipelines.put(dispatch.code, pipeline, size)
                job.compiles += 1
                code_bytes += size
            compiling.append(pipeline)
        program = DeviceProgram(self._resources, code, await finish_all(compiling))
        program.code_bytes = code_bytes
        return program

    def kv_cache(self, page: Spec, precision: str) -> DeviceCache:
        if page.dtype not in self.traits.dtypes:
            raise Unsupported(f"this adapter has no {page.dtype} kernels, so a decoder cannot have that type")
        return DeviceCache(self.gpu, self._pool, self.traits, page)

    async def tune(self, job: JobControl, codes: Sequence[Code]) -> bool:
        """All classes at once, so that their candidates compile side by side."""
        classes = {name: trial for code in codes for name, trial in code.trials.items()}
        choosing = [
            self._tasks.start(self._tuner.choose(name, list(trial.codes), partial(self._time, job, trial)))
            for name, trial in classes.items()
        ]
        return bool(await finish_all(choosing))

    async def warm_up(self, job: JobControl) -> None:
        """Find out whether fma rounds once, and whether the driver widens any half. Kernels use them if so."""
        shader = Shader(workspace := Workspace(self.traits))
        # (1 + 2^-12)^2 - (1 + 2^-11) is 2^-24, which rounding the product would lose.
        x, y = shader.real(1 + 2**-12), shader.real(-1 - 2**-11)
        halves = np.array([2**-24, -0.0, -np.inf, np.nan], "float16")
        values = [
            f"fma({x}, {x}, {y})",
            *(f"unpack2x16float({shader.size(int(n))}).x" for n in halves.view("uint16")),
        ]
        output = shader.buffer(0, "f32", writable=True)
        dispatch = shader.finish(" ".join(f"{output}[{n}] = {value};" for n, value in enumerate(values)), 1, 1)
        code = Code((), {0: 0}, [dispatch], {0: Spec("float32", (len(values),))}, workspace.scratch_bytes, {})
        (result,), _, release = await (await self.build(job, code)).run(job, Inputs.of(), b"", Wanted((0,), ()))
        assert result is not None and release is not None
        exact_halves = result[1:-1].tobytes() == halves[:-1].astype("float32").tobytes() and np.isnan(result[-1])
        self.traits = self.traits._replace(fused_fma=bool(result[0] == 2**-24), exact_halves=bool(exact_halves))
        release()

    async def upload(self, spec: Spec, array: Array) -> Buffer:
        return await self._transfers.upload(spec, array)

    async def upload_published(self, spec: Spec, array: Array) -> Buffer:
        if not is_packed(spec):
            return await self.upload(spec, array)
        data = raw_bytes(array)
        words = (np.pad(data, (0, -data.size % 4)) if data.size % 4 else data).view("uint32")
        buffer = await self.upload(Spec("uint32", words.shape), words)
        buffer.is_packed = True
        return buffer

    async def as_unpublished(self, job: JobControl, buffer: Buffer, spec: Spec) -> Buffer | None:
        if not buffer.is_packed:
            return None
        if (program := self._unpackers.get(spec)) is None:
            graph = Graph([Node("input", spec, (), spec), Node("positive", (), (0,), spec)], [1])
            code = self.compiler().generate(Subgraph(graph, (1,), (0,), (1,), steady=frozenset([0])))
            program = self._unpackers.put(spec, await self.build(job, code))
        (result,) = (await program.run(job, Inputs.of(buffer), b"", Wanted())).buffers
        assert isinstance(result, Buffer)
        return result

    async def download(self, buffer: Buffer, into: Array, first: int) -> None:
        if not buffer.is_packed:
            await self._transfers.download(buffer, into, first)
            return
        start, skipped = divmod(first * into.itemsize, 4)
        await self._transfers.download(buffer, words := np.empty(-(-(skipped + into.nbytes) // 4), "uint32"), start)
        copy_into(raw_bytes(into), raw_bytes(words)[skipped:][: into.nbytes])

    def stack(self, spec: Spec, rows: Sequence[tuple[Buffer, Spec]]) -> Buffer:
        return self._transfers.stack(spec, rows)

    def split(self, whole: Buffer, rows: Sequence[tuple[int, Spec]]) -> list[Buffer]:
        return self._transfers.split(whole, rows)

    def holds(self, spec: Spec) -> bool:
        return spec.dtype in self.traits.dtypes and device_bytes(spec) <= self.traits.max_binding

    def usage(self) -> DeviceUsage:
        self._pool.settle()
        return DeviceUsage(self._pool.used_bytes, self._pool.free_bytes, self._pool.free_count)

    def trim(self) -> None:
        self._pool.trim(0)
        self.gpu.reclaim()

    def tick(self, now: float) -> None:
        pool = self._pool
        if pool.acquired != self._last_use[0]:
            self._last_use = (pool.acquired, now)
        elif pool.free_count and self.idle() and now - self._last_use[1] > IDLE_SECONDS:
            self.trim()

    def poll(self) -> None:
        self._queue.poll()

    def sleep_ms(self) -> int:
        return self._queue.sleep_ms()

    def has_room(self, lane: Lane) -> bool:
        return self._queue.has_room(lane)

    def idle(self) -> bool:
        return self._queue.idle()

    async def fence(self) -> None:
        await self._queue.fence()

    async def _time(self, job: JobControl, trial: Trial, tilings: Sequence[Tiling]) -> list[float]:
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


start = WgpuBackend
