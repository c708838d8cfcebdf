"""Runs a plan for its calls, within their quotas, and gives each call its own results."""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np

from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_protocol.messages.compute import label
from tensorbroker_protocol.ops.dtypes import DTYPES, raw_bytes
from tensorbroker_worker.backends.interface import Buffer, Wanted
from tensorbroker_worker.backends.rows import Rows, joined
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.compiler.writes import LEAST_BYTES
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.scheduling.plans import Plan, Stage

_NOTHING_MORE = Wanted()
_keeps, _caller = attrgetter("keeps"), attrgetter("caller")


class Runner:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    async def run(
        self, job: Job, plan: Plan, calls: Sequence[Call], failed: dict[int, Value] | None = None
    ) -> None:
        """Finish every call, or raise. `failed` are a lone call's results that the plan leaves out."""
        memory, first = self._memory, calls[0]
        exact = plan.shape.callers == 1 and not plan.packed
        quota, need = first.caller.quota, plan.peak_bytes + (first.brought_bytes if exact else 0)
        if len(calls) > 1:
            _check_shares(calls, need // plan.shape.callers)
        own = need if len(calls) == 1 else 0
        # An input is a Value, or bytes, or a list of the callers' bytes. The stages' outputs follow.
        values = first.inputs.copy()
        made: list[Value] = []
        mapped: list[Callable[[], None]] = []
        try:
            if own:
                quota.take(own)
            try:
                memory.quota.take(need)
                try:
                    if first.route.unsteady and any(stage.on_device for stage in plan.stages):
                        await self._unpublish(job, first, values, made)
                    if plan.packed:
                        await self._pack(plan, calls, values, made)
                    scalars = first.scalars + plan.scalars
                    wanted = _NOTHING_MORE
                    if exact and first.into:
                        wanted = Wanted(into={n: first.into[p] for p, n, _ in plan.results if p in first.into})
                    for stage in plan.stages:
                        if stage.on_device:
                            asked = _wanted(plan, stage, calls, wanted)
                            outputs = await self._on_device(job, stage, values, scalars, asked, mapped)
                        else:
                            outputs = await self._on_host(job, stage, values, scalars, wanted)
                        values += outputs
                        made += outputs
                except NodeError as error:
                    raise NodeError(plan.origins[error.node], error.error) from None
                finally:
                    memory.quota.used -= need
            finally:
                quota.used -= own
            plan.family.program.lane = plan.stages[0].program.lane
            if first.caller.isolated and memory.device is not None:
                await memory.device.fence()
            job.fallbacks = plan.fallbacks
            for caller in set(map(_caller, calls)) if len(calls) > 1 else (first.caller,):
                caller.record(job)
            results = list(map(values.__getitem__, plan.result_places))
            if exact and first.keeps:
                self._hand_over(plan, first, results, made, bool(mapped), failed)
            elif exact and len(results) == 1 and not first.into and (array := results[0].host) is not None:
                first.answer(array.tobytes())
            else:
                await self._share_out(job, plan, calls, results)
        finally:
            for release in mapped:
                release()
            for value in made:
                memory.discard(value)

    async def _unpublish(self, job: Job, call: Call, values: list[Any], made: list[Value]) -> None:
        device = self._memory.device
        assert device is not None
        for position in call.route.unsteady:
            value = values[position]
            if device.holds(value.spec):
                buffer = await device.as_unpublished(job, await self._memory.on_device(value), value.spec)
                made += [] if buffer is None else [value := Value(value.spec, value.host, buffer)]
                values[position] = value

    async def _pack(self, plan: Plan, calls: Sequence[Call], values: list[Any], made: list[Value]) -> None:
        # A spare row repeats a real caller's input, so it can fail only where that caller would.
        everyone = [*calls, *[calls[0]] * (plan.shape.callers - len(calls))]
        for position, spec in plan.packed:
            if position == len(values):
                values.append([call.binding.true_sizes for call in everyone])
                continue
            rows: list[Any] = [call.inputs[position] for call in everyone]
            rows = [values[position]] * len(rows) if position in calls[0].route.unsteady else rows
            values[position] = rows
            if Value not in map(type, rows):
                continue
            if len(rows) == 1 and (room := rows[0].room) and room.buffer and room.size >= spec.size:
                values[position] = Value(spec, buffer=room.buffer)  # the rest of its room is its padding
                continue
            if all(type(row) is not Value or row.host is not None for row in rows):
                values[position] = [_bytes_of(row) for row in rows]
                continue
            for number, (call, row) in enumerate(zip(everyone, rows)):
                if type(row) is not Value:
                    made.append(Value(own := call.binding.inputs[position], own.over(row)))
                    rows[number] = made[-1]
            made.append(await self._memory.stack(spec, rows))
            values[position] = made[-1]

    async def _on_host(
        self, job: Job, stage: Stage, values: list[Any], scalars: bytes, wanted: Wanted
    ) -> list[Value]:
        program, _, sources, specs, _, output_specs, overwrites = stage
        arrays = []
        for place, spec in zip(sources, specs):
            if type(value := values[place]) is not Value:
                arrays.append(spec.over(joined(spec, value) if type(value) is list else value))
            elif value.host is None:
                started = perf_counter()
                arrays.append(await self._memory.on_host(value))
                job.note("read", label(spec), started)
            elif overwrites and place in overwrites.values() and (value.borrowed or not value.host.flags.writeable):
                arrays.append(await self._memory.tasks.in_thread(value.host.copy))
            else:
                arrays.append(value.host)
        started = perf_counter()
        results = await program.run(job, arrays, scalars, wanted)
        if job.traces:
            job.note("kernel", "NumPy", started)
        return list(map(Value, output_specs, results.arrays))

    async def _on_device(
        self,
        job: Job,
        stage: Stage,
        values: list[Any],
        scalars: bytes,
        wanted: Wanted,
        mapped: list[Callable[[], None]],
    ) -> list[Value]:
        inputs = [
            (x.buffer or await self._to_device(job, x)) if type(x) is Value else x if type(x) is list else [x]
            for x in map(values.__getitem__, stage.sources)
        ]
        arrays, buffers, release = await stage.program.run(job, inputs, scalars, wanted)
        if release is not None:
            mapped.append(release)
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

    def _hand_over(
        self,
        plan: Plan,
        call: Call,
        results: list[Value],
        made: list[Value],
        mapped: bool,
        failed: dict[int, Value] | None,
    ) -> None:
        kept = dict(zip(plan.family.wanted, results))
        for position, value in kept.items():
            if mapped and value.host is not None and value.buffer is not None:
                value.host = value.host.copy()
            value.borrowed = position in call.into
        taken = set(results)
        made[:] = [value for value in made if value not in taken]
        call.finish(kept | failed if failed else kept)

    async def _share_out(self, job: Job, plan: Plan, calls: Sequence[Call], results: list[Value]) -> None:
        """Each caller's elements lie at the start of its row."""
        callers, started, merged = plan.shape.callers, perf_counter(), len(calls) > 1
        columns = [None if value.host is None else raw_bytes(value.host).data for value in results]
        steps = [plan.binding.output_bytes[position] for position in plan.family.wanted]
        only, step = columns[0] if len(columns) == 1 else None, steps[0]
        kept = self._kept_rows(plan, calls, results) if any(map(_keeps, calls)) else {}
        for row, own in kept.items():
            calls[row].caller.merged_calls += merged
            calls[row].finish(own)
        for row, call in enumerate(calls):
            if call.keeps:
                continue
            data: Any = None
            if call.into:
                await self._memory.read_into(results[0], call.into[0], row * (results[0].spec.size // callers))
            elif only is not None:
                data = only[row * step : row * step + call.binding.result_bytes]
            else:
                pieces = [np.empty(shape, DTYPES[dtype]) for dtype, shape in call.binding.outputs]
                for value, piece in zip(results, pieces):
                    await self._memory.read_into(value, piece, row * (value.spec.size // callers))
                data = b"".join([raw_bytes(piece).data for piece in pieces])
            call.caller.merged_calls += merged
            call.answer(data)
        if job.traces:
            job.note("read", "answers", started)

    def _kept_rows(self, plan: Plan, calls: Sequence[Call], results: list[Value]) -> dict[int, dict[int, Value]]:
        """The results that callers keep, by row. Each is a copy, so that one which lasts does not pin the rest."""
        kept: dict[int, dict[int, Value]] = {row: {} for row, call in enumerate(calls) if call.keeps}
        try:
            for position, value in zip(plan.family.wanted, results):
                step, parts = value.spec.size // plan.shape.callers, {}
                for row, own in kept.items():
                    own[position] = Value(spec := calls[row].binding.outputs[position])
                    if calls[row].needs(position):
                        parts[row] = (row * step, spec)
                for row, part in zip(parts, self._memory.split(value, list(parts.values())) if parts else ()):
                    kept[row][position] = part
        except MemoryError:
            for part in [part for own in kept.values() for part in own.values()]:
                self._memory.discard(part)
            raise
        return kept


def _wanted(plan: Plan, stage: Stage, calls: Sequence[Call], on_host: Wanted) -> Wanted:
    """Of a stage on the device."""
    if any(map(_keeps, calls)):
        read = {position for call in calls for position in call.fetch}
        return Wanted(tuple([node for position, node, _ in plan.results if position in read]))
    if stage is plan.stages[-1] and not stage.overwrites:
        return Wanted(plan.wanted_nodes, (), on_host.into)
    return Wanted(plan.wanted_nodes)


def _bytes_of(row: Any) -> Any:
    return raw_bytes(row.host).data if hasattr(row, "host") else row


def _check_shares(calls: Sequence[Call], each: int) -> None:
    """A batch is admitted only if every caller has room for its part."""
    if limited := [call.caller for call in calls if call.caller.quota.limit is not None]:
        for caller, count in Counter(limited).items():
            if not caller.quota.has_room(each * count):
                raise OutOfMemory("a caller has no room for its part of a batch")
