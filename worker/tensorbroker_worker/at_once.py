"""Answers a small fetch that has run on the host before, with no coroutine and no plan to look up."""

from time import perf_counter

from tensorbroker_protocol import compute
from tensorbroker_worker.backends.segment import NodeError
from tensorbroker_worker.lanes import Lanes
from tensorbroker_worker.operands import operands
from tensorbroker_worker.scheduler import Lane
from tensorbroker_worker.session import Session
from tensorbroker_worker.store import Store


def answer_at_once(lanes: Lanes, store: Store, session: Session, step: compute.Fetch) -> bool:
    """For a session with nothing else queued. False: it goes the ordinary way, which also reports any fault."""
    program = session.programs.get(step.slot)
    known = None if program is None else program.inline.get(session.terms.host_threshold)
    if known is None or step.shared or step.target or session.isolated or session.share in lanes.traces:
        return False
    stage, places = known
    if not (session.quota.has_room(stage.peak_bytes) and store.quota.has_room(stage.peak_bytes)):
        return False
    if (started := perf_counter()) > lanes.deadline or not lanes.scheduler.uncontested(session.share, Lane.INLINE):
        return False
    inputs = operands(session, step, step.enclosed, ())[1]
    arrays = [value.host for value in inputs if value.host is not None]
    if len(arrays) < len(inputs):
        return False
    try:
        results = stage.run_inline([arrays[place] for place in places], step.scalars)
    except (NodeError, MemoryError):
        return False
    session.tell(compute.Done(step.request, b"".join([array.tobytes() for array in results])))
    session.requests += 1
    session.share.charge(perf_counter() - started)
    return True
