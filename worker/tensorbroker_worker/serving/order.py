"""When each piece of a session's work may start.

Work waits for the values that it reads, and for nothing else while memory is plentiful. What goes ahead of earlier
work may take only a small part of the room that is left, so that a program which fits in order still fits.
"""

from collections.abc import Callable
from itertools import count

from tensorbroker_worker.compiler.writes import LEAST_BYTES
from tensorbroker_worker.lanes import Lanes
from tensorbroker_worker.serving.work import CallWork, Work
from tensorbroker_worker.session import Session
from tensorbroker_worker.store import Quota, Value

_MAX_LEAD_BYTES = 2**30
_PART_OF_ROOM = 8
_MAX_STARTED = 256


class Order:
    def __init__(self, lanes: Lanes, worker_quota: Quota, wake: Callable[[Session], None]) -> None:
        self._lanes = lanes
        self._worker_quota = worker_quota
        self._wake = wake
        self._serials = count(1)

    def add(self, session: Session, work: Work) -> None:
        work.session, work.end = session, self.end
        work.serial = session.last_serial = next(self._serials)
        if not session.work:
            session.stored_before = session.stored
        session.work[work] = None
        for value in work.held:
            value.holders += 1
            if (producer := value.producer) is not None:
                work.blockers += 1
                if not producer.followers:
                    producer.followers = []
                producer.followers.append(work)
        if not work.blockers:
            session.unblocked.append(work)

    def next(self, session: Session) -> Work | None:
        """Work that may start now, which the caller then starts."""
        while session.unblocked:
            if not (work := session.unblocked.popleft()).finished:
                if self._may_start(session, work):
                    return work
                session.deferred[work] = None
        if session.deferred:
            for work in (next(iter(session.work)), next(iter(session.deferred))):
                if work in session.deferred and self._may_start(session, work):
                    del session.deferred[work]
                    return work
        return None

    def allowance(self, session: Session) -> int:
        """The bytes that may yet be taken ahead of earlier work."""
        room = _MAX_LEAD_BYTES
        for quota in (session.quota, self._worker_quota):
            if (limit := quota.limit) is not None:
                room = min(room, (limit - quota.used) // _PART_OF_ROOM)
        return room - session.lead - max(0, session.stored - session.stored_before)

    def end(self, work: Work) -> None:
        session = work.session
        work.finished = True
        if next(iter(session.work)) is work:
            session.stored_before = session.stored
        del session.work[work]
        if work.started:
            session.started -= 1
            session.lead -= work.lead
        else:
            session.deferred.pop(work, None)
        for value in work.held:
            session.release(value)
        for follower in work.followers:
            follower.blockers -= 1
            if not follower.blockers:
                session.unblocked.append(follower)
        if session.lent:
            session.return_published()
        if self._lanes.traces and work.name and (trace := self._lanes.traces.get(session.share)):
            trace.add("worker", work.name, work.arrival, request=work.request)
        if session.steps or session.unblocked or session.deferred or session.closed:
            self._wake(session)

    def _may_start(self, session: Session, work: Work) -> bool:
        if len(session.work) > 1 and next(iter(session.work)) is not work:
            if work.patient or (work.footprint and not self._may_lead(session, work)):
                return False
            work.lead = work.footprint
            session.lead += work.lead
        work.started = True
        session.started += 1
        return True

    def _may_lead(self, session: Session, work: Work) -> bool:
        if session.started >= _MAX_STARTED or work.footprint > self.allowance(session):
            return False
        if not isinstance(work, CallWork):
            return True
        # A write waits for the earlier readers of its base, and then needs no copy of it.
        bases = [base for position in work.route.program.written if type(base := work.inputs[position]) is Value]
        return not any(base.freed_by and base.holders > 1 and base.nbytes >= LEAST_BYTES for base in bases)
