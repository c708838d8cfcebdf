"""Orders dispatches so that the device stalls less.

A dispatch that reads what the one before it wrote waits for the whole device to drain. The small last pass
of a split reduction would do that twice, so it is put off until something needs its result.
"""

from collections.abc import Iterable, Mapping

from tensorbroker_worker.backends.wgpu.codegen.shader import FAULT_BUFFER, Dispatch

_HELD_BYTES = 2**23  # of partial results that wait for their last pass


def with_fewer_stalls(dispatches: Iterable[Dispatch], scratch_bytes: Mapping[int, int]) -> list[Dispatch]:
    ordered: list[Dispatch] = []
    waiting: list[Dispatch] = []
    unwritten: set[int] = set()
    held = 0
    for dispatch in dispatches:
        uses = list(zip(dispatch.buffer_ids, dispatch.writable))
        partials = sum(
            scratch_bytes[buffer_id] for buffer_id, writes in uses if buffer_id < FAULT_BUFFER and not writes
        )
        if held + partials > _HELD_BYTES or not unwritten.isdisjoint(dispatch.buffer_ids):
            ordered += waiting
            waiting, unwritten, held = [], set(), 0
        if 0 < partials <= _HELD_BYTES and dispatch.traffic * 4 <= _HELD_BYTES:
            waiting.append(dispatch)
            unwritten.update(buffer_id for buffer_id, writes in uses if writes)
            held += partials
        else:
            ordered.append(dispatch)
    return ordered + waiting
