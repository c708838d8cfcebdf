"""The order in which calls with timeouts are served. The caller gives the time."""

from collections.abc import Sequence

from tensorbroker_worker.scheduling.calls import Call


def triage(calls: Sequence[Call], now: float, batch_seconds: float) -> tuple[list[Call], list[Call]]:
    """The calls to serve, in order, and those to refuse since they cannot be answered in time.

    Under overload, a queue that went by arrival would reach each call just as its time ran out. So calls that have
    used half of their time go after the others, and of those the one with most time left goes first.
    """
    # A batch's time is only a guess. Where no other call needs the device, trying costs nothing, and corrects it.
    soonest = now + batch_seconds if any(call.deadline > now + batch_seconds for call in calls) else now
    early, late, hopeless = [], [], []
    for call in calls:
        if call.deadline <= soonest:
            hopeless.append(call)
        elif call.deadline - now < now - call.arrival:
            late.append(call)
        else:
            early.append(call)
    return early + sorted(late, key=lambda call: -call.deadline), hopeless
