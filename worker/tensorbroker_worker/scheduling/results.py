"""Finishing a batch: each call gets its own part of the results."""

from collections.abc import Sequence
from operator import attrgetter
from time import perf_counter
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import DTYPES, raw_bytes
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.scheduling.plans import Plan

_keeps = attrgetter("keeps")


def hand_over(
    plan: Plan, call: Call, results: list[Value], is_staged: bool, failed: dict[int, Value] | None
) -> None:
    """A lone call at its exact sizes keeps the results themselves. Host copies in staging memory are copied."""
    kept = dict(zip(plan.family.wanted, results))
    for position, value in kept.items():
        if is_staged and value.host is not None and value.buffer is not None:
            value.host = value.host.copy()
        value.borrowed = position in call.into
    call.finish(kept | failed if failed else kept)


async def share_out(memory: Memory, job: Job, plan: Plan, calls: Sequence[Call], results: list[Value]) -> None:
    """Each caller's elements lie at the start of its row."""
    callers, started, merged = plan.shape.callers, perf_counter(), len(calls) > 1
    if any(map(_keeps, calls)):
        for row, own in _kept_rows(memory, plan, calls, results).items():
            calls[row].caller.merged_calls += merged
            calls[row].finish(own)
    array = results[0].host if len(results) == 1 else None
    rows, step = None if array is None else raw_bytes(array).data, plan.sized.output_bytes[plan.family.wanted[0]]
    for row, call in enumerate(calls):
        if call.keeps:
            continue
        data: Any = None
        if call.into:
            await memory.read_into(results[0], call.into[0], row * (results[0].spec.size // callers))
        elif rows is not None:
            data = rows[row * step : row * step + call.sized.result_bytes]
        else:
            pieces = [np.empty(shape, DTYPES[dtype]) for dtype, shape in call.sized.outputs]
            for value, piece in zip(results, pieces):
                await memory.read_into(value, piece, row * (value.spec.size // callers))
            data = b"".join([raw_bytes(piece).data for piece in pieces])
        call.caller.merged_calls += merged
        call.answer(data)
    if job.traces:
        job.note("read", "answers", started)


def _kept_rows(
    memory: Memory, plan: Plan, calls: Sequence[Call], results: list[Value]
) -> dict[int, dict[int, Value]]:
    """The results that callers keep, by row. Each is a copy, so that one which lasts does not pin the rest."""
    kept: dict[int, dict[int, Value]] = {row: {} for row, call in enumerate(calls) if call.keeps}
    try:
        for position, value in zip(plan.family.wanted, results):
            step, parts = value.spec.size // plan.shape.callers, {}
            for row, own in kept.items():
                own[position] = Value(spec := calls[row].sized.outputs[position])
                if calls[row].needs(position):
                    parts[row] = (row * step, spec)
            for row, part in zip(parts, memory.split(value, list(parts.values())) if parts else ()):
                kept[row][position] = part
    except MemoryError:
        for part in [part for own in kept.values() for part in own.values()]:
            memory.discard(part)
        raise
    return kept
