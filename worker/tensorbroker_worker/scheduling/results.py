"""Finishing a batch: each call gets its own part of the results."""

from collections.abc import Sequence
from itertools import accumulate
from time import perf_counter
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import DTYPES, ITEMSIZE, raw_bytes
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.scheduling.plans import Plan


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


async def share_out(
    memory: Memory, job: Job, plan: Plan, calls: Sequence[Call], results: list[Value], is_kept: bool
) -> None:
    """`is_kept` if any of the calls keeps its results."""
    started, is_merged, is_packed = perf_counter(), int(len(calls) > 1), int(plan.packing is not None)
    starts = [_starts(plan, calls, position, value) for position, value in zip(plan.family.wanted, results)]
    for call in calls:
        call.caller.merged_calls += is_merged
        call.caller.packed_calls += is_packed
    if is_kept:
        for row, own in _kept_rows(memory, plan, calls, results, starts).items():
            calls[row].finish(own)
    whole = [raw_bytes(value.host).data for value in results if value.host is not None]
    is_one_on_host = len(whole) == len(results) == 1
    for row, call in enumerate(calls):
        if call.keeps:
            continue
        data: Any = None
        if call.into:
            await memory.read_into(results[0], call.into[0], starts[0][row] // call.into[0].itemsize)
        elif is_one_on_host:
            data = whole[0][(start := starts[0][row]) : start + call.sized.result_bytes]
        elif len(whole) == len(results):
            parts = zip(whole, starts, call.sized.output_bytes)
            data = b"".join([one[firsts[row] : firsts[row] + size] for one, firsts, size in parts])
        else:
            pieces = [np.empty(shape, DTYPES[dtype]) for dtype, shape in call.sized.outputs]
            for value, firsts, piece in zip(results, starts, pieces):
                await memory.read_into(value, piece, firsts[row] // piece.itemsize)
            data = b"".join([raw_bytes(piece).data for piece in pieces])
        call.answer(data)
    if job.traces:
        job.note("read", "answers", started)


def _starts(plan: Plan, calls: Sequence[Call], position: int, result: Value) -> list[int]:
    """Where each call's bytes begin in an output. Packed calls lie end to end, and others at the start of a row."""
    if plan.packing is not None:
        return [0, *accumulate([call.sized.output_bytes[position] for call in calls])]
    step = result.spec.nbytes // plan.shape.callers
    return [row * step for row in range(len(calls))]


def _kept_rows(
    memory: Memory, plan: Plan, calls: Sequence[Call], results: list[Value], starts: list[list[int]]
) -> dict[int, dict[int, Value]]:
    """The results that callers keep, by row. Each is a copy, so that one which lasts does not pin the rest."""
    kept: dict[int, dict[int, Value]] = {row: {} for row, call in enumerate(calls) if call.keeps}
    try:
        for position, value, firsts in zip(plan.family.wanted, results, starts):
            parts = {}
            for row, own in kept.items():
                own[position] = Value(spec := calls[row].sized.outputs[position])
                if calls[row].needs(position):
                    parts[row] = (firsts[row] // ITEMSIZE[spec.dtype], spec)
            for row, part in zip(parts, memory.split(value, list(parts.values())) if parts else ()):
                kept[row][position] = part
    except MemoryError:
        for part in [part for own in kept.values() for part in own.values()]:
            memory.discard(part)
        raise
    return kept
