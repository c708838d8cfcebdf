"""Starting a batch: it reserves memory, packs the callers' inputs, and runs each stage of the plan."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from operator import attrgetter
from time import perf_counter
from typing import Any, cast
from weakref import WeakKeyDictionary

from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.messages.compute import label
from tensorbroker_protocol.ops.dtypes import Array, Spec, raw_bytes
from tensorbroker_worker.backends.interface import Buffer, Executable, Wanted
from tensorbroker_worker.backends.rows import Inputs, Rows, WeightsToken, joined
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.compiler.packing.rewrite import Packing
from tensorbroker_worker.compiler.writes import LEAST_BYTES
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.memory import Amounts, Memory, Quota, Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.plans import Plan, Stage
from tensorbroker_worker.scheduling.programs import Extent
from tensorbroker_worker.scheduling.results import hand_over, share_out

_NOTHING_MORE = Wanted()
_NO_WEIGHTS = WeightsToken()
_keeps = attrgetter("keeps")


class _Batch:
    """One run of a plan. `values` are by place: a Value, one caller's bytes, or the callers' Rows."""

    def __init__(self, job: Job, plan: Plan, calls: Sequence[Call]) -> None:
        self.job, self.plan, self.calls, self.model = job, plan, calls, calls[0].model
        self.is_kept = any(map(_keeps, calls))  # does any of them keep its results?
        self.values: dict[int, Any] = calls[0].inputs | self.model.padded_weights
        self.made: list[Value] = []  # what is discarded at the end
        self.staged: list[Callable[[], None]] = []  # each frees staging memory that holds results


class Runner:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        # For each stage that a model has run, its inputs with the weights in place.
        self._prepared: WeakKeyDictionary[Model, WeakKeyDictionary[Executable, Inputs]] = WeakKeyDictionary()
        memory.on_weight_move = self._prepared.clear

    async def run(
        self, job: Job, plan: Plan, calls: Sequence[Call], failed: dict[int, Value] | None = None
    ) -> None:
        """Finish every call, or raise. `failed` are a lone call's results that the plan leaves out."""
        memory, first, batch = self._memory, calls[0], _Batch(job, plan, calls)
        first.model.last_used = perf_counter()
        amounts = self._amounts(plan.peak_bytes + plan.is_exact * first.shared_bytes, plan, calls)
        # The runs that an isolated one would wait for cannot go on until it has ended.
        await memory.reserve(amounts, lambda: not (job.cancelled or first.caller.isolated))
        try:
            try:
                await self._compute(batch)
            except NodeError as error:
                raise NodeError(plan.origins[error.node], error.error) from None
            finally:
                memory.give_back(amounts)
            plan.family.program.lane = plan.stages[0].program.lane
            if first.caller.isolated and memory.device is not None:
                await memory.device.fence()
            job.fallbacks = plan.fallbacks
            for caller in {call.caller for call in calls}:
                caller.record(job)
            results = list(map(batch.values.__getitem__, plan.result_places))
            if plan.is_exact and first.keeps:
                taken = set(results)
                batch.made = [value for value in batch.made if value not in taken]
                hand_over(plan, first, results, bool(batch.staged), failed)
            else:
                await share_out(memory, job, plan, calls, results, batch.is_kept)
        finally:
            for release in batch.staged:
                release()
            for value in batch.made:
                memory.discard(value)

    def _amounts(self, need: int, plan: Plan, calls: Sequence[Call]) -> Amounts:
        """A batch counts against the worker alone, and is admitted only if every caller has room for its part."""
        if len(calls) == 1:
            return (calls[0].caller.quota, need), (self._memory.quota, need)
        if limited := [call for call in calls if call.caller.quota.limit is not None]:
            parts: Counter[Quota] = Counter()
            for call in limited:
                parts[call.caller.quota] += call.sized.extent.tokens if plan.packing and call.sized.extent else 1
            whole = plan.shape.sizes[0] if plan.packing else plan.shape.callers
            if not all(quota.has_room(need * part // whole) for quota, part in parts.items()):
                raise OutOfMemory("a caller has no room for its part of a batch")
        return ((self._memory.quota, need),)

    async def _compute(self, batch: _Batch) -> None:
        plan, first = batch.plan, batch.calls[0]
        if batch.model.padded_weights and any(stage.on_device for stage in plan.stages):
            await self._unpublish(batch)
        if plan.packing is not None:
            await self._pack(batch, plan.packing)
        else:
            for position, spec in plan.joined:
                batch.values[position] = rows = _rows(batch, position)
                if Value in map(type, rows):
                    batch.values[position] = await self._stacked(batch, position, spec, rows)
        scalars, wanted = first.scalars + plan.scalars, _NOTHING_MORE
        if first.into and len(batch.calls) == 1 and (plan.is_exact or (plan.packing and not first.keeps)):
            wanted = Wanted(into=_filled(plan, first))
        for stage in plan.stages:
            run = self._on_device if stage.on_device else self._on_host
            outputs = await run(batch, stage, scalars, wanted)
            batch.values.update(zip(stage.targets, outputs))
            batch.made += outputs

    async def _unpublish(self, batch: _Batch) -> None:
        """A device may hold a weight in a form that only its kernels for weights read."""
        device = self._memory.device
        assert device is not None
        for position, value in batch.model.padded_weights.items():
            if device.holds(value.spec):
                buffer = await device.as_unpublished(batch.job, await self._memory.on_device(value), value.spec)
                if buffer is not None:
                    batch.values[position] = Value(value.spec, value.host, buffer)
                    batch.made.append(batch.values[position])

    async def _pack(self, batch: _Batch, packing: Packing) -> None:
        """Lay the calls' inputs end to end. A packed plan has one more input than its program: the boundaries."""
        calls, values = batch.calls, batch.values
        values[len(batch.model.program.inputs)] = [_boundaries(calls, packing, batch.plan.shape.sizes[1])]
        for position in packing.private:
            parts = [call.inputs[position] for call in calls]
            if batch.model.takes_tensors:
                parts = [raw_bytes(await self._memory.on_host(x)).data if type(x) is Value else x for x in parts]
            values[position] = parts if len(parts) == 1 else [b"".join(parts)]

    async def _stacked(self, batch: _Batch, position: int, spec: Spec, rows: list[Any]) -> Value | Rows:
        """Join the callers' rows, some of which are tensors. That is done on the device if any is only there."""
        if all(type(row) is not Value or row.host is not None for row in rows):
            return [_bytes_of(row) for row in rows]
        for number, (call, row) in enumerate(zip(_padded_calls(batch), rows)):
            if type(row) is not Value:
                rows[number] = Value(own := call.sized.inputs[position], own.over(row))
                batch.made.append(rows[number])
        batch.made.append(whole := await self._memory.stack(spec, rows))
        return whole

    def _inputs(self, model: Model, stage: Stage) -> Inputs:
        """A stage's inputs, with the weights filled in from a cache, so that their number costs a run nothing."""
        if not model.weights:
            inputs = Inputs(stage.sources)
            inputs.changing, inputs.weights = range(len(inputs)), _NO_WEIGHTS
            return inputs
        if (known := self._prepared.get(model)) is None:
            known = self._prepared[model] = WeakKeyDictionary()
        if (ready := known.get(stage.program)) is None:
            weights = [
                None if place in model.padded_weights else model.weights.get(place) for place in stage.sources
            ]
            ready = known[stage.program] = Inputs(
                [x and (x.buffer if stage.on_device else x.host) for x in weights]
            )
            ready.changing, ready.weights = [n for n, x in enumerate(ready) if x is None], WeightsToken()
        inputs = Inputs(ready)
        inputs.changing, inputs.weights = ready.changing, ready.weights
        return inputs

    async def _on_host(self, batch: _Batch, stage: Stage, scalars: bytes, wanted: Wanted) -> list[Value]:
        job, values, inputs = batch.job, batch.values, self._inputs(batch.model, stage)
        for number in inputs.changing:
            place, spec = stage.sources[number], stage.input_specs[number]
            if type(value := values[place] if place in values else batch.model.weights[place]) is not Value:
                inputs[number] = spec.over(joined(spec, value) if type(value) is list else value)
            elif value.host is None:
                started = perf_counter()
                inputs[number] = await self._memory.on_host(value)
                job.note("read", label(spec), started)
            elif place in stage.overwrites.values() and (value.borrowed or not value.host.flags.writeable):
                inputs[number] = await self._memory.tasks.in_thread(value.host.copy)
            else:
                inputs[number] = value.host
        started = perf_counter()
        results = await stage.program.run(job, inputs, scalars, wanted)
        if job.traces:
            job.note("kernel", "NumPy", started)
        return list(map(Value, stage.output_specs, results.arrays))

    async def _on_device(self, batch: _Batch, stage: Stage, scalars: bytes, on_host: Wanted) -> list[Value]:
        job, values, inputs = batch.job, batch.values, self._inputs(batch.model, stage)
        for number in inputs.changing:
            place = stage.sources[number]
            if type(value := values[place] if place in values else batch.model.weights[place]) is Value:
                inputs[number] = value.buffer or await self._to_device(job, value)
            else:
                inputs[number] = value if type(value) is list else [value]
        arrays, buffers, release = await stage.program.run(job, inputs, scalars, _wanted(batch, stage, on_host))
        if release is not None:
            batch.staged.append(release)
        for node in stage.overwrites.keys() & stage.nodes if stage.overwrites else ():
            values[stage.overwrites[node]].buffer = None
        return list(map(Value, stage.output_specs, arrays, buffers))

    async def _to_device(self, job: Job, value: Value) -> Buffer | Rows:
        """A small value that nothing will read again needs no buffer of its own."""
        if value.references == 1 and value.freed_by and value.digest is None and 0 < value.nbytes < LEAST_BYTES:
            return [_bytes_of(value)]
        started = perf_counter()
        buffer = await self._memory.on_device(value)
        job.note("upload", label(value.spec), started)
        return buffer


def _padded_calls(batch: _Batch) -> list[Call]:
    """One for each row. A spare row repeats a real caller's input, so it can fail only where that caller would."""
    calls = batch.calls
    return [*calls, *[calls[0]] * (batch.plan.shape.callers - len(calls))]


def _rows(batch: _Batch, position: int) -> list[Any]:
    """Each caller's part of an input. A padded plan has one more input than its program: the true sizes."""
    if position in batch.model.padded_weights:
        return [batch.values[position]] * batch.plan.shape.callers
    if position == len(batch.model.program.inputs):
        return [call.sized.true_sizes for call in _padded_calls(batch)]
    return [call.inputs[position] for call in _padded_calls(batch)]


def _boundaries(calls: Sequence[Call], packing: Packing, capacity: int) -> bytes:
    """Of the texts among the tokens, and if a call may have several texts, of the calls among the texts."""
    extents = cast("list[Extent]", [call.sized.extent for call in calls])
    if packing.texts is None:
        return _starts([extent.length for extent in extents], capacity)
    lengths = [extent.length for extent in extents for _ in range(extent.texts)]
    return _starts(lengths, capacity) + _starts([extent.texts for extent in extents], capacity)


def _starts(sizes: Iterable[int], capacity: int) -> bytes:
    starts = array("i", [0, *accumulate(sizes)])
    return starts.tobytes() + starts[-1:].tobytes() * (capacity + 1 - len(starts))


def _filled(plan: Plan, call: Call) -> dict[int, Array]:
    """By node, the shared memory of a lone call that the plan's outputs would fill exactly."""
    specs = {node: spec for stage in plan.stages for node, spec in zip(stage.nodes, stage.output_specs)}
    targets = [(node, call.into[position]) for position, node, _ in plan.results if position in call.into]
    return {node: x.reshape(specs[node].shape) for node, x in targets if x.size == specs[node].size}


def _wanted(batch: _Batch, stage: Stage, on_host: Wanted) -> Wanted:
    """Which outputs of a stage on the device are read back, and which stay there."""
    plan, calls = batch.plan, batch.calls
    if batch.is_kept:
        read = {position for call in calls for position in call.fetch}
        return Wanted(tuple([node for position, node, _ in plan.results if position in read]))
    if stage is plan.stages[-1] and not stage.overwrites:
        return Wanted(plan.wanted_nodes, (), on_host.into)
    return Wanted(plan.wanted_nodes)


def _bytes_of(row: Any) -> Any:
    return raw_bytes(row.host).data if type(row) is Value and row.host is not None else row
