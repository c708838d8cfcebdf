"""One adapter as a backend: what it can run, and how a segment becomes a program on it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tensorbroker_protocol import linux, places
from tensorbroker_protocol.compute import label
from tensorbroker_protocol.control import Capabilities, Limit
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.graph import Graph, Node
from tensorbroker_protocol.routines import ROUTINES
from tensorbroker_protocol.sizes import format_size
from tensorbroker_worker.backends.segment import OversizedView, Segment
from tensorbroker_worker.backends.wgpu import native, pointwise, reduction, rows, scan, sorting, vulkan
from tensorbroker_worker.backends.wgpu.ahead import Ahead
from tensorbroker_worker.backends.wgpu.buffers import BufferPool
from tensorbroker_worker.backends.wgpu.expression import Kernel
from tensorbroker_worker.backends.wgpu.fusion import fuse
from tensorbroker_worker.backends.wgpu.matmul import Product, Tiling
from tensorbroker_worker.backends.wgpu.ordering import with_fewer_stalls
from tensorbroker_worker.backends.wgpu.program import DeviceProgram
from tensorbroker_worker.backends.wgpu.queue import Queue
from tensorbroker_worker.backends.wgpu.shader import Dispatch, Shader, Workspace
from tensorbroker_worker.backends.wgpu.stopwatch import Stopwatch
from tensorbroker_worker.backends.wgpu.storage import WGSL_TYPES, device_bytes
from tensorbroker_worker.backends.wgpu.transfers import Transfers
from tensorbroker_worker.backends.wgpu.tuner import Tuner, trials, worth_tuning
from tensorbroker_worker.cache import Cache
from tensorbroker_worker.lanes import Job
from tensorbroker_worker.tasks import Signal, Tasks, finish_all

_CACHED_PIPELINES = 1024
_MAX_BINDINGS = 16
_MAX_ELEMENTS = 2**31 - 1  # kernels index with 32 bits
_UNKNOWN_MEMORY = 2**32
_SOFTWARE_PACE = 3000.0
# An idle worker gives its pooled buffers back to the driver, for the card's other users.
_IDLE_SECONDS = 30
# Below this many operations, a matmul takes about as long as its dispatch whatever the tiling.
_TUNED_WORK = 2 * 10**7
_SMALL_SEGMENT = 64  # nodes
_GENERATORS = {
    "argsort": sorting.sort,
    "gather": pointwise.gather,
    "reduce": reduction.reduce,
    "scan": scan.scan,
    "scatter": pointwise.scatter,
    "searchsorted": sorting.searchsorted,
    "sort": sorting.sort,
}


class Device:
    def __init__(self, tasks: Tasks, position: int, memory_limit: int | None) -> None:
        adapter = native.list_adapters()[position]
        self.software = native.is_software(adapter)
        self.gpu = gpu = native.Gpu(adapter)
        limits = gpu.limits
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**32 - 1)
        self._max_binding = largest // 256 * 256
        self._max_shared = limits["max-compute-workgroup-storage-size"]
        # Beside what a kernel reads, it binds its output, and perhaps a scratch buffer and the fault word.
        self._max_loads = min(limits["max-storage-buffers-per-shader-stage"], _MAX_BINDINGS) - 3
        self.dtypes = {d for d, kind in WGSL_TYPES.items() if "64" not in kind or "shader-int64" in gpu.features}
        self._fused_fma = False

        if memory_limit is None and self.software:
            memory_limit = linux.host_memory() // 4
        elif memory_limit is None:
            total = vulkan.device_memory(adapter.info["vendor_id"], adapter.info["device_id"])
            memory_limit = total * 9 // 10 if total else _UNKNOWN_MEMORY
        self.pool = BufferPool(gpu, memory_limit, self._max_binding)
        self.queue = Queue(gpu, self.software)
        self.transfers = Transfers(gpu, self.queue, self.pool, tasks)
        self.ahead = Ahead(gpu, tasks)
        self.stopwatch = Stopwatch(gpu, self.queue, self.transfers)
        self.pace = _SOFTWARE_PACE if self.software else 1.0
        self.capabilities = Capabilities(
            native.name_of(adapter),
            tuple(sorted(self.dtypes)),
            (Limit("memory_bytes", memory_limit), Limit("tensor_bytes", self._max_binding)),
        )
        self._tasks = tasks
        self._pipelines: Cache[str, Signal[native.Pipeline]] = Cache(_CACHED_PIPELINES)
        self._tuner = Tuner(
            tasks, f"{native.name_of(adapter)} {adapter.info['description']}", places.cache_folder()
        )
        self._timing: Signal[None] | None = None
        self._last_use = (0, 0.0)

    def obstacle(self, graph: Graph, index: int, views_stored: bool = False) -> str | None:
        """Why a node cannot run here, if it cannot. A view is taken to need no buffer, unless `views_stored`."""
        if graph.nodes[index].op in ROUTINES:
            return f"{graph.nodes[index].op.removesuffix('_complete')} has no GPU kernel"
        involved = [graph.nodes[index]]
        for operand in graph.nodes[index].operands:
            involved.append(graph.nodes[operand])
            while involved[-1].op == "view":
                involved.append(graph.nodes[involved[-1].operands[0]])
        for node in involved:
            if node.spec.dtype not in self.dtypes:
                return f"this adapter has no {node.spec.dtype} kernels"
            stored = views_stored or node.op != "view" or node is involved[0]
            if node.spec.size > _MAX_ELEMENTS or (stored and device_bytes(node.spec) > self._max_binding):
                return f"a tensor is larger than the {format_size(self._max_binding)} that this adapter can bind"
        return None

    async def prepare(self, job: Job, segment: Segment) -> DeviceProgram:
        """Raises OversizedView."""
        # A small plan does not queue behind another client's model.
        think = self._tasks.think if len(segment.members) > _SMALL_SEGMENT else self._tasks.in_thread
        kernels = await think(fuse, segment, self._max_loads)
        stored = [*segment.inputs, *(kernel.output for kernel in kernels)]
        if any(device_bytes(segment.graph.nodes[index].spec) > self._max_binding for index in stored):
            raise OversizedView
        products = await think(_products, kernels)
        can_tune = self.gpu.can_time and not self.software
        large = [product for product in products.values() if can_tune and product.work >= _TUNED_WORK]
        tuned = await think(worth_tuning, large) if large else ()
        # All at once, so that their candidates compile side by side.
        choosing = [
            self._tasks.start(self._tiling(job, segment.graph, product, product in tuned, think))
            for product in products.values()
        ]
        tilings = dict(zip(products, await finish_all(choosing)))
        workspace = self._workspace()
        dispatches = await think(_generate, workspace, segment.graph, kernels, tilings)
        program = await self._build(job, segment, dispatches, workspace)
        program.heavy = bool(large)
        return program

    async def examine(self, job: Job) -> None:
        """Find out whether fma rounds once. If it does, kernels use it to correct quotients and roots."""
        workspace = self._workspace()
        shader = Shader(workspace)
        # (1 + 2^-12)^2 - (1 + 2^-11) is 2^-24, which rounding the product would lose.
        x, y = (
            f"bitcast<f32>({shader.size(int(np.float32(v).view(np.uint32)))})" for v in (1 + 2**-12, -1 - 2**-11)
        )
        dispatch = shader.finish(f"{shader.buffer(0, 'f32', writable=True)}[0] = fma({x}, {x}, {y});", 1, 1)
        graph = Graph([Node("iota", (), (), Spec("float32", ()))], [0])
        program = await self._build(job, Segment(graph, (0,), (), (0,)), [dispatch], workspace)
        ((result, buffer),) = await program.run(job, [], b"", [0])
        buffer.release()
        self._fused_fma = bool(result == 2**-24)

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

    def _workspace(self) -> Workspace:
        return Workspace(self._fused_fma, self._max_binding, self._max_shared, "int64" in self.dtypes)

    async def _build(
        self, job: Job, segment: Segment, dispatches: Sequence[Dispatch], workspace: Workspace
    ) -> DeviceProgram:
        compiling = []
        for dispatch in dispatches:
            pipeline = self._pipelines.get(dispatch.code)
            if pipeline is None:
                job.compiles += 1
                pipeline = self._tasks.compile(self.gpu.compile, dispatch.code, dispatch.writable)
                self._pipelines.put(dispatch.code, pipeline)
            compiling.append(pipeline)
        return DeviceProgram(self, segment, dispatches, await finish_all(compiling), workspace.scratch_bytes)

    async def _tiling(
        self, job: Job, graph: Graph, product: Product, tuned: bool, think: Callable[..., Any]
    ) -> Tiling:
        if tuned and (known := self._tuner.known.get(product.shape_class())):
            return known
        candidates: list[Tiling] = await think(product.candidates, self._workspace(), self.software)
        if not tuned:
            return candidates[0]
        measure = partial(self._time, job, graph, product)
        return await self._tuner.choose(product.shape_class(), candidates, measure)

    async def _time(self, job: Job, graph: Graph, product: Product, tilings: Sequence[Tiling]) -> list[float]:
        """The seconds that each tiling takes, on whatever the pool's buffers hold. No result is read."""

        async def build(tiling: Tiling) -> DeviceProgram:
            workspace = self._workspace()
            dispatches = await self._tasks.think(product.dispatches, workspace, tiling)
            slots = tuple({slot for dispatch in dispatches for slot in dispatch.slots if slot >= 0})
            return await self._build(job, Segment(graph, (), (), slots), dispatches, workspace)

        programs = await finish_all([self._tasks.start(build(tiling)) for tiling in tilings])
        # Trials take turns, since a job asks the scheduler for one thing at a time.
        while self._timing is not None:
            await self._timing
        timing = self._timing = Signal()
        try:
            return await trials(job, programs, bytes(graph.scalar_bytes))
        finally:
            self._timing = None
            timing.set()


def _products(kernels: Sequence[Kernel]) -> dict[int, Product]:
    return {n: Product(k) for n, k in enumerate(kernels) if k.anchor is not None and k.anchor.op == "matmul"}


def _generate(
    workspace: Workspace, graph: Graph, kernels: Sequence[Kernel], tilings: dict[int, Tiling]
) -> list[Dispatch]:
    dispatches = []
    for number, kernel in enumerate(kernels):
        spec = graph.nodes[kernel.output].spec
        if kernel.stages:
            name, own = f"row {', '.join(stage.kind for stage in kernel.stages)}", [rows.rowwise(workspace, kernel)]
        elif kernel.anchor is None:
            name, own = "elementwise", [pointwise.elementwise(workspace, kernel, spec.size)]
        elif kernel.anchor.op == "matmul":
            product, tiling = Product(kernel), tilings[number]
            name, own = f"{product} in {tiling}", product.dispatches(workspace, tiling)
        else:
            name, own = kernel.anchor.op, _GENERATORS[kernel.anchor.op](workspace, kernel)
        dispatches += [dispatch._replace(name=f"{name}: {label(spec)}") for dispatch in own]
    return with_fewer_stalls(dispatches, workspace.scratch_bytes)
