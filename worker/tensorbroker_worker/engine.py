"""Runs graphs: finds or makes the plan, holds it to the quotas, and keeps a failure to what depends on it."""

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from time import perf_counter
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tensorbroker_protocol.compute import INLINE_BYTES, label
from tensorbroker_protocol.control import Terms
from tensorbroker_protocol.dtypes import Array
from tensorbroker_protocol.errors import Error, Failure, Unsupported
from tensorbroker_protocol.graph import Graph, parse_structure
from tensorbroker_worker.backends.numpy.program import HostProgram
from tensorbroker_worker.backends.segment import NodeError, OversizedView, Segment
from tensorbroker_worker.cache import Cache
from tensorbroker_worker.lanes import Job
from tensorbroker_worker.planner import lay_out
from tensorbroker_worker.scheduler import Lane
from tensorbroker_worker.store import Quota, Store, Value, canonical
from tensorbroker_worker.tasks import Signal

if TYPE_CHECKING:
    from tensorbroker_worker.backends.wgpu.buffers import Buffer
    from tensorbroker_worker.backends.wgpu.program import DeviceProgram

T = TypeVar("T")
log = logging.getLogger(__name__)

# Both caches are weighed in nodes, with a floor for each entry's own upkeep.
_CACHED_NODES = 2**16
_ENTRY_NODES = 64
# Larger graphs are parsed and planned on a thread.
_INLINE_NODES = 64
_BYTES_PER_NODE = 12


class Program:
    """A checked graph. All clients that send the same structure share one, so it can key their plans."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.input_specs = [canonical(graph.nodes[index].spec) for index in graph.inputs]
        self.output_bytes = sum(graph.nodes[index].spec.nbytes for index in graph.outputs)
        self.lane = Lane.INLINE  # where its last run began
        self.heavy = False  # has it large products, whose compiling and tuning make a new plan slow?
        self.planned = False
        # By host threshold: its whole plan, if that is small host work, and which inputs that reads.
        self.inline: dict[int, tuple[HostProgram, list[int]]] = {}
        self.input_sizes = [spec.size for spec in self.input_specs]
        self.batched: dict[tuple[int, tuple[bool, ...]], Program] = {}


class Task(NamedTuple):
    """What to compute. `wanted` and `fetch` are nodes; the fetched ones are about to be read."""

    program: Program
    inputs: Sequence[Value]
    scalars: bytes
    wanted: tuple[int, ...]
    fetch: Container[int]
    terms: Terms
    into: Mapping[int, Array] = MappingProxyType({})  # the shared memory that some are to be read into


class Plan(NamedTuple):
    stages: list[tuple[Segment, "HostProgram | DeviceProgram"]]
    fallbacks: tuple[str, ...]
    peak_bytes: int


class Engine:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._programs: Cache[bytes, Program] = Cache(_CACHED_NODES)
        self._plans: Cache[tuple[Any, ...], Plan] = Cache(_CACHED_NODES)
        self._planning: dict[tuple[Any, ...], Signal[None]] = {}

    async def program(self, structure: bytes) -> Program:
        program = self._programs.get(structure)
        if program is None:
            graph = await self.think(len(structure) // _BYTES_PER_NODE, parse_structure, structure)
            # Another client may have defined the same structure meanwhile.
            program = self._programs.get(structure) or Program(graph)
            self._programs.put(structure, program, _ENTRY_NODES + len(graph.nodes))
        return program

    async def think(self, nodes: int, function: Callable[..., T], *arguments: Any) -> T:
        if nodes <= _INLINE_NODES:
            return function(*arguments)
        return await self._store.tasks.think(function, *arguments)

    async def run(self, job: Job, task: Task, quota: Quota) -> dict[int, Value]:
        """A value for each wanted node. Those that cannot be computed hold their failure."""
        failed: dict[int, Value] = {}
        for index, value in zip(task.program.graph.inputs, task.inputs):
            if value.failure is not None:
                task = _without(task, [index], value.failure, failed)
        while task.wanted:
            try:
                return await self.attempt(job, task, quota) | failed
            except NodeError as error:
                task = _without(task, [error.node], Failure.of(error.error), failed)
            except Exception as error:
                if not isinstance(error, Error | MemoryError):
                    log.exception("a run failed")
                task = _without(task, task.wanted, Failure.of(error), failed)
        return failed

    async def plan(
        self, job: Job, program: Program, wanted: tuple[int, ...], on_host: Sequence[bool], terms: Terms
    ) -> Plan:
        """`on_host` says which inputs have a host copy."""
        # Only a small input's place matters, so weights that move to the device need no new plan.
        threshold = terms.host_threshold
        near = tuple([hosted and size < threshold for hosted, size in zip(on_host, program.input_sizes)])
        key = (program, wanted, near, threshold, terms.op_fallback)
        while (plan := self._plans.get(key)) is None and key in self._planning:
            await self._planning[key]
        if plan is not None:
            return plan
        self._planning[key] = Signal()
        started = perf_counter()
        try:
            try:
                plan = await self._plan(job, program, wanted, near, terms, views_stored=False)
            except OversizedView:
                plan = await self._plan(job, program, wanted, near, terms, views_stored=True)
        finally:
            self._planning.pop(key).set()
            job.note("planner", f"plan {len(program.graph.nodes)} nodes", started)
        program.planned = True
        (segment, stage), *later = plan.stages
        whole = not (later or plan.fallbacks) and segment.outputs == program.graph.outputs and all(on_host)
        if (
            whole
            and isinstance(stage, HostProgram)
            and stage.lane is Lane.INLINE
            and program.output_bytes < INLINE_BYTES
        ):
            places = {index: place for place, index in enumerate(program.graph.inputs)}
            program.inline = {threshold: (stage, [places[index] for index in segment.inputs])}
        return self._plans.put(key, plan, _ENTRY_NODES + len(program.graph.nodes))

    async def attempt(self, job: Job, task: Task, quota: Quota) -> dict[int, Value]:
        """Compute every wanted node, or raise. The caller is to charge the results to their owners."""
        on_host = [value.host is not None for value in task.inputs]
        plan = await self.plan(job, task.program, task.wanted, on_host, task.terms)
        task.program.lane = plan.stages[0][1].lane
        worker_quota = self._store.quota
        quota.take(plan.peak_bytes)
        try:
            worker_quota.take(plan.peak_bytes)
            try:
                results = await self._execute(job, task, plan)
            finally:
                worker_quota.used -= plan.peak_bytes
        finally:
            quota.used -= plan.peak_bytes
        job.fallbacks += plan.fallbacks
        return results

    async def _plan(
        self,
        job: Job,
        whole: Program,
        wanted: tuple[int, ...],
        on_host: Sequence[bool],
        terms: Terms,
        views_stored: bool,
    ) -> Plan:
        graph, device = whole.graph, self._store.device
        obstacle = partial(device.obstacle, views_stored=views_stored) if device else None
        size = len(graph.nodes)
        layout = await self.think(size, lay_out, graph, wanted, on_host, terms.host_threshold, obstacle)
        if layout.fallbacks and not terms.op_fallback:
            index, reason = next(iter(layout.fallbacks.items()))
            message = f"{graph.nodes[index].op} cannot run on the GPU, and op_fallback is off: {reason}"
            raise NodeError(index, Unsupported(message))
        stages: list[tuple[Segment, HostProgram | DeviceProgram]] = []
        peak = held = 0
        for on_device, segment in layout.stages:
            program: HostProgram | DeviceProgram
            if on_device and device is not None:
                program = await device.prepare(job, segment)
                whole.heavy |= program.heavy
            else:
                program = await self.think(size, HostProgram, segment)
            stages.append((segment, program))
            results = sum(graph.nodes[index].spec.nbytes for index in segment.outputs)
            peak = max(peak, held + program.peak_bytes, held + results)
            held += results
        return Plan(stages, tuple(layout.fallbacks.values()), peak)

    async def _execute(self, job: Job, task: Task, plan: Plan) -> dict[int, Value]:
        store, nodes = self._store, task.program.graph.nodes
        values = dict(zip(task.program.graph.inputs, task.inputs))
        made: dict[int, Value] = {}
        try:
            for segment, program in plan.stages:
                inputs = [values[index] for index in segment.inputs]
                if isinstance(program, HostProgram):
                    arrays = [v.host if v.host is not None else await self._to_host(job, v) for v in inputs]
                    started = perf_counter()
                    for index, array in zip(
                        segment.outputs, await program.run(job, arrays, task.scalars, task.into)
                    ):
                        values[index] = made[index] = Value(nodes[index].spec, array)
                    job.note("kernel", "NumPy", started)
                else:
                    buffers = [value.buffer or await self._to_device(job, value) for value in inputs]
                    results = await program.run(job, buffers, task.scalars, task.fetch)
                    for index, (copy, buffer) in zip(segment.outputs, results):
                        values[index] = made[index] = Value(nodes[index].spec, copy, buffer)
            return {index: made.pop(index) for index in task.wanted}
        finally:
            for value in made.values():
                store.discard(value)

    async def _to_host(self, job: Job, value: Value) -> Array:
        started = perf_counter()
        array = await self._store.on_host(value)
        job.note("read", label(value.spec), started)
        return array

    async def _to_device(self, job: Job, value: Value) -> "Buffer":
        started = perf_counter()
        buffer = await self._store.on_device(value)
        if job.traces:
            job.note("upload", label(value.spec), started)
        return buffer


def _without(task: Task, culprits: Sequence[int], failure: Failure, failed: dict[int, Value]) -> Task:
    """Move the wanted nodes that depend on the culprits to `failed`."""
    graph = task.program.graph
    for index in graph.dependants(culprits).intersection(task.wanted):
        failed[index] = Value(graph.nodes[index].spec, failure=failure)
    return task._replace(wanted=tuple(index for index in task.wanted if index not in failed))
