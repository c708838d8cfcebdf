"""Plans: making them, keeping them, and choosing which are worth making while others stand in."""

import logging
from collections.abc import Hashable, Sequence
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from msgspec import Struct

from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.messages.control import Obstacle
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.interface import Executable, cache_budget
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.compiler.blueprints import Blueprint, Part, Recipe, draw
from tensorbroker_worker.compiler.packing.rewrite import Packing
from tensorbroker_worker.loop import helpers
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling import shapes
from tensorbroker_worker.scheduling.calls import Call, Caller
from tensorbroker_worker.scheduling.lanes import Job, Lanes
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.programs import Programs, SizedProgram, next_power
from tensorbroker_worker.scheduling.shapes import Shape
from tensorbroker_worker.scheduling.shares import Share

log = logging.getLogger(__name__)

# A plan's size in the cache is estimated. The minimum limits the number of small plans, which cost the driver too.
_LEAST_BYTES = 2**19
_NODE_BYTES = 1500
_REMEMBERED = 2**13  # plans that were made, to count those that are made again
_MAX_PREPARING = max(2, helpers.COUNT)
# A shape gets its own plan once stand-ins have wasted this long, times the number of plans that its program has.
_LOSS_FOR_A_PLAN_SECONDS = 0.0005
# A stand-in is taken to waste at least this part of its time, since estimates miss the gain of a better tiling.
_LEAST_LOSS = 0.05
# A ready plan serves in place of one that is slow to make, if it takes at most this much longer.
_SLOW_PLAN_SECONDS = 0.1
# A plan that is quick to make is waited for, unless a ready one takes at most this many times as long, and wastes
# less time than planning would take.
_CLOSE_ENOUGH = 2
_LARGE_WORK = 2 * 10**7
_held = attrgetter("held")


class Stage(NamedTuple):
    """A plan's part for the host or the device. Places number a run's values: inputs, then stages' outputs."""

    program: Executable
    on_device: bool
    sources: tuple[int, ...]
    input_specs: list[Spec]
    nodes: tuple[int, ...]  # of its outputs
    targets: range  # the places of its outputs
    output_specs: list[Spec]
    overwrites: dict[int, int]  # by node, the values whose memory it takes over


class Plan:
    def __init__(self, family: "Family", shape: Shape, sized: SizedProgram) -> None:
        self.family, self.shape, self.sized = family, shape, sized
        self.stages: list[Stage] = []
        self.packing = shape.padding if isinstance(shape.padding, Packing) else None
        self.is_exact = shape.callers == 1 and shape.padding is None  # so its call's inputs serve as they are
        self.joined: list[tuple[int, Spec]] = []  # the inputs that are made of the callers' rows, unless it packs
        self.results: list[tuple[int, int, int]] = []  # each wanted output's position, node and place
        self.wanted_nodes: tuple[int, ...] = ()
        self.result_places: list[int] = []
        self.scalars = b""  # after the program's own
        self.origins: Sequence[int] = ()  # for each of its nodes, the program's, if it is exact and for one caller
        self.fallbacks: tuple[Obstacle, ...] = ()
        self.peak_bytes = 0
        self.code_bytes = 0  # of the kernels that were compiled for it, which it keeps alive

    def seconds(self) -> float:
        """What a run is expected to take. A device has learned that from earlier ones."""
        learned = self.stages[-1].program.seconds
        return shapes.seconds(self.shape, self.sized) if learned is None else learned

    def resized(self, sized: SizedProgram) -> "Plan":
        """This plan at other sizes. It must be one exact stage on the host."""
        (stage,) = self.stages
        assert sized.variant is not None
        other = object.__new__(Plan)
        vars(other).update(vars(self), shape=Shape(sized.sizes), sized=sized)
        other.scalars = sized.variant.scalars(sized.sizes)
        specs = {node: sized.outputs[position] for position, node, _ in self.results}
        other.stages = [
            stage._replace(
                program=stage.program.resized(sized.variant.nodes(sized.sizes)),
                input_specs=[sized.inputs[place] for place in stage.sources],
                output_specs=[specs[node] for node in stage.nodes],
                overwrites={},
            )
        ]
        pairs = zip(sized.outline.node_bytes, self.sized.outline.node_bytes)
        other.peak_bytes = int(self.peak_bytes * max([new / old for new, old in pairs if old], default=1))
        return other


class Family:
    """One program's plans for one set of outputs and terms, at any shapes."""

    def __init__(self, model: Model, wanted: tuple[int, ...], off_host: tuple[int, ...]) -> None:
        self.program, self.terms, self.merge = model.program, model.terms, model.merge
        self.wanted, self.off_host, self.key = wanted, off_host, _key(model, wanted, off_host)
        self.published = tuple(sorted(model.weights.keys() - model.padded_weights.keys()))
        self.plans: dict[Shape, Plan] = {}
        self.planning: dict[Shape, Signal[None]] = {}
        self.on_host: WeakValueDictionary[Hashable, Plan] = WeakValueDictionary()  # by variant and class of sizes
        self.stand_ins: Cache[Shape, Plan | None] = Cache(_REMEMBERED)
        self.time_lost: Cache[Shape, float] = Cache(_REMEMBERED)
        self.refused: set[Shape] = set()
        self.seconds_to_plan = 0.0  # what the last plan took

    @staticmethod
    def of(model: Model, wanted: tuple[int, ...], off_host: tuple[int, ...]) -> "Family":
        """`off_host` are the inputs that are small enough for the host, but are only on the device."""
        families, key = model.program.families, _key(model, wanted, off_host)
        family: Family = families.get(key) or families.setdefault(key, Family(model, wanted, off_host))
        return family


class Choice(Struct):
    family: Family
    shape: Shape
    sized: SizedProgram
    plan: Plan | None  # for that shape, or standing in. Without one, the calls wait for theirs.


def family_of(model: Model, calls: Sequence[Call], wanted: tuple[int, ...]) -> Family:
    """The plans that suit these calls. A plan depends on where small inputs lie, but not on where large ones do."""
    off_host = [position for position, weight in model.small_weights.items() if weight.host is None]
    for call in filter(_held, calls) if model.takes_tensors else ():
        counts, threshold = call.sized.input_counts, model.terms.host_threshold
        off_host += [
            n for n, x in call.inputs.items() if type(x) is Value and x.host is None and counts[n] < threshold
        ]
    if off_host or wanted is not model.program.all_outputs:
        return Family.of(model, wanted, tuple(sorted(set(off_host))))
    if model.family is None:
        model.family = Family.of(model, wanted, ())
    family: Family = model.family
    return family


class Plans:
    def __init__(self, lanes: Lanes, memory: Memory, programs: Programs) -> None:
        self._lanes = lanes
        self._host, self._device = memory.host, memory.device
        self._programs = programs
        on_gpu = memory.device is not None and memory.device.is_gpu
        self._cache: Cache[Plan, Plan] = Cache(cache_budget(memory.quota.limit or 0, on_gpu), _forget)
        self._made: Cache[int, bool] = Cache(_REMEMBERED)
        self._preparing = 0

    def ready(self, family: Family, shape: Shape) -> Plan | None:
        plan = family.plans.get(shape)
        return plan and self._cache.get(plan)

    def resized(self, family: Family, sized: SizedProgram) -> Plan | None:
        """A plan for a lone call on the host, made quickly from the one for nearby sizes."""
        plan: Plan | None = sized.resized.get(family)
        if plan is None and (model := family.on_host.get(_size_class(sized))) is not None:
            self._cache.get(model)
            plan = sized.resized[family] = model.resized(sized)
        return plan

    def is_slow_to_make(self, sized: SizedProgram) -> bool:
        """Has it large products, which are compiled in many tilings and timed?"""
        return self._device is not None and _work(sized) >= self._device.tuned_work

    def stand_in(self, ideal: Choice, is_slow: bool, asker: Caller) -> Plan | None:
        """A ready plan that is worth running while the ideal one is lacking, and `is_slow` to make or not.

        Only in place of a slow one may it have room for just some of the calls. Otherwise they stay together.
        """
        family, shape, sized = ideal.family, ideal.shape, ideal.sized
        if shape not in family.stand_ins:
            family.stand_ins.put(shape, shapes.stand_in(family.plans.values(), shape, sized, whole=not is_slow))
        if (plan := family.stand_ins.get(shape)) is None:
            return None
        best, taken = shapes.seconds(shape, sized), shapes.seconds(plan.shape, plan.sized)
        allowed = _SLOW_PLAN_SECONDS if is_slow else min(best * (_CLOSE_ENOUGH - 1), family.seconds_to_plan)
        if taken > best + allowed:
            return None
        self.miss(family, shape, sized, taken * shapes.runs(plan.shape, shape), asker)
        return self._cache.get(plan)

    def miss(self, family: Family, shape: Shape, sized: SizedProgram, taken: float, asker: Caller) -> None:
        """Calls of this shape have `taken` this long on another plan. Make its own once the loss adds up."""
        if shape in family.plans or shape in family.planning or shape in family.refused:
            return
        lost = max(0, taken * (1 + _LEAST_LOSS) - shapes.seconds(shape, sized))
        time_lost = family.time_lost.put(shape, (family.time_lost.get(shape) or 0) + lost)
        if time_lost >= _LOSS_FOR_A_PLAN_SECONDS * len(family.plans) and self._preparing < _MAX_PREPARING:
            family.time_lost.clear()
            self._preparing += 1
            self._lanes.tasks.ready.append(self._prepare(family, shape, sized, asker))

    async def get(self, job: Job, family: Family, shape: Shape, sized: SizedProgram) -> Plan:
        while (plan := self.ready(family, shape)) is None and shape in family.planning:
            await family.planning[shape]
        if plan is not None:
            return plan
        family.planning[shape] = Signal()
        program, started = family.program, perf_counter()
        identity = hash((program.identity, family.key, shape))
        job.plans += 1
        try:
            plan = await self._make(job, family, shape, sized)
        finally:
            family.planning.pop(shape).set()
            job.note("planner", f"plan {len(program.nodes)} nodes", started)
        job.repeated_plans += bool(self._made.get(identity))
        self._made.put(identity, True)
        family.plans[shape], family.seconds_to_plan = plan, perf_counter() - started
        family.stand_ins.clear()
        if sized.variant and _is_one_host_stage(shape, plan.stages):
            family.on_host[_size_class(sized)] = plan
        return self._cache.put(plan, plan, max(_LEAST_BYTES, _NODE_BYTES * len(program.nodes) + plan.code_bytes))

    async def _prepare(self, family: Family, shape: Shape, sized: SizedProgram, asker: Caller) -> None:
        job = Job(self._lanes, [Share(1)])
        try:
            await self.get(job, family, shape, sized)
        except Exception as error:
            family.refused.add(shape)  # its callers go on with what stands in
            if not isinstance(error, Error | MemoryError | NodeError):
                log.exception("a plan could not be prepared")
        finally:
            self._preparing -= 1
            asker.record(job)

    async def _make(self, job: Job, family: Family, shape: Shape, sized: SizedProgram) -> Plan:
        program, plan, device = family.program, Plan(family, shape, sized), self._device
        source, private, joined = program.source, shape.private, set(shape.private)
        if (rewrite := shape.padding) is not None:
            padded = rewrite.program(shape.sizes) if isinstance(rewrite, Packing) else rewrite.padded
            assert padded is not None
            source, plan.scalars = padded.template, padded.scalars(shape.sizes)
            private = (*(rewrite.private if isinstance(rewrite, Packing) else private), len(program.inputs))
            joined.update(private, program.varying)
        # A large program's few small ops, such as those on a mask, are not worth a stop on the host.
        whole = shape.padding is not None or (family.merge and is_large(sized))
        recipe = Recipe(
            source,
            shape.sizes,
            shape.callers,
            family.wanted,
            private,
            family.published,
            family.off_host,
            shape.donated,
            family.terms,
            whole,
            device is not None and device.has_host_speed,
        )
        blueprint = await self._draw(len(program.nodes), recipe)
        if device is not None and await device.tune(job, [part.code for part in blueprint.parts if part.on_device]):
            blueprint = await self._draw(len(program.nodes), recipe)
        places = {node: place for place, node in enumerate(blueprint.inputs)}
        copies = [(place, spec) for place, spec in enumerate(blueprint.inputs.values()) if place in joined]
        plan.joined, held = [] if plan.packing else copies, sum(spec.nbytes for _, spec in copies)
        kinds = sized.variant.kinds if sized.variant and _is_one_host_stage(shape, blueprint.parts) else None
        for on_device, code, inputs, outputs, overwrites in blueprint.parts:
            if on_device and device is not None:
                made = await device.build(job, code)
            else:
                made = await self._host.build(job, code._replace(kinds=kinds))
            plan.code_bytes += made.code_bytes
            sources = tuple(map(places.__getitem__, inputs))
            taken = {node: places[base] for node, base in overwrites.items()}
            targets = range(len(places), len(places) + len(outputs))
            specs, output_specs = [*inputs.values()], [*outputs.values()]
            plan.stages.append(Stage(made, on_device, sources, specs, tuple(outputs), targets, output_specs, taken))
            places.update(zip(outputs, targets))
            results = sum(spec.nbytes for node, spec in outputs.items() if node not in overwrites)
            plan.peak_bytes = max(plan.peak_bytes, held + made.peak_bytes, held + results)
            held += results
        plan.results = [(position, node, places[node]) for position, node in zip(family.wanted, blueprint.outputs)]
        plan.result_places = [places[node] for node in blueprint.outputs]
        plan.wanted_nodes, plan.fallbacks = blueprint.outputs, blueprint.fallbacks
        plan.scalars, plan.origins = plan.scalars + blueprint.scalars, blueprint.origins
        return plan

    async def _draw(self, nodes: int, recipe: Recipe) -> Blueprint:
        return await self._programs.work_out(nodes, draw, recipe, self._device.compiler() if self._device else None)


def _key(model: Model, wanted: tuple[int, ...], off_host: tuple[int, ...]) -> Hashable:
    return wanted, off_host, model.per_caller, model.terms.host_threshold, model.terms.op_fallback, model.merge


def _is_one_host_stage(shape: Shape, stages: Sequence[Stage | Part]) -> bool:
    """Only such a plan, exact and for one caller, has its nodes numbered as its variant's are.

    A variant has every layer expanded, whereas a plan keeps the layers that the device has a kernel for.
    """
    return shape == Shape(shape.sizes) and [x.on_device for x in stages] == [False]


def _forget(plan: Plan) -> None:
    del plan.family.plans[plan.shape]
    plan.family.stand_ins.clear()


def is_large(sized: SizedProgram) -> bool:
    return bool(_work(sized) >= _LARGE_WORK)


def _work(sized: SizedProgram) -> Any:
    """A run's arithmetic, in flops. Reading a byte of weights takes a GPU as long as 16 of those."""
    work = sized.outline.work
    return work.flops + work.narrow_flops + 16 * work.weight_bytes


def _size_class(sized: SizedProgram) -> Hashable:
    return sized.variant, *map(next_power, sized.sizes)
