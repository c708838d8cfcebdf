"""Which calls with timeouts are served next. The caller gives the time."""

from collections.abc import Callable, Sequence
from math import inf

from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.shapes import BATCH_SIZES


def triage(calls: Sequence[Call], now: float, least_seconds: float) -> tuple[list[Call], list[Call]]:
    """The calls to serve, in order, and those to refuse since even a batch of one would end too late for them.

    Under overload, a queue that went by arrival would reach each call just as its time ran out. So calls that have
    used half of their time go after the others, and of those the one with most time left goes first.
    """
    # A batch's time is only a guess. Where no other call needs the device, trying costs nothing, and corrects it.
    soonest = now + least_seconds if any(call.deadline > now + least_seconds for call in calls) else now
    early, late, hopeless = [], [], []
    for call in calls:
        if call.deadline <= soonest:
            hopeless.append(call)
        elif call.deadline - now < now - call.arrival:
            late.append(call)
        else:
            early.append(call)
    return early + sorted(late, key=lambda call: -call.deadline), hopeless


def most_in_time(calls: Sequence[Call], now: float, seconds: Callable[[int], float]) -> int:
    """How many of the first calls may share a batch that ends in time for all. `seconds` is by a batch's size."""
    count, deadline = 0, inf
    for size in BATCH_SIZES:
        deadline = min([deadline, *[call.deadline for call in calls[count:size]]])
        if count and now + seconds(size) > deadline:
            return count
        if (count := size) >= len(calls):
            break
    return len(calls)
