"""When each piece of a session's work may start.

Work waits for the values that it reads, and for nothing else while memory is plentiful. What goes ahead of earlier
work may take only a small part of the free memory, so that a program which fits in order still fits.
"""

from collections import deque

from tensorbroker_worker.compiler.writes import LEAST_BYTES
from tensorbroker_worker.scheduling.memory import Quota, Value
from tensorbroker_worker.serving.work import CallWork, Work

_MAX_AHEAD_BYTES = 2**30
_FREE_MEMORY_DIVISOR = 8
_MAX_STARTED = 256


class Order:
    def __init__(self, *quotas: Quota) -> None:
        self.work: dict[Work, None] = {}  # all that is unfinished, the earliest first
        self.unblocked: deque[Work] = deque()
        self.deferred: dict[Work, None] = {}  # work that is ready, but may not take the memory to go ahead
        self.stored = 0  # the bytes of the session's tensors
        self._stored_before = 0  # what was stored when the earliest work became the earliest
        self._started = self._ahead_bytes = 0
        self._quotas = quotas

    def add(self, work: Work) -> None:
        if not self.work:
            self._stored_before = self.stored
        self.work[work] = None
        for value in work.held:
            if (producer := value.producer) is not None:
                work.blockers += 1
                if not producer.followers:
                    producer.followers = []
                producer.followers.append(work)
        if not work.blockers:
            self.unblocked.append(work)

    def next(self) -> Work | None:
        """Work that may start now, which the caller then starts."""
        while self.unblocked:
            if not (work := self.unblocked.popleft()).finished:
                if self._may_start(work):
                    return work
                self.deferred[work] = None
        if self.deferred:
            for work in (next(iter(self.work)), next(iter(self.deferred))):
                if work in self.deferred and self._may_start(work):
                    del self.deferred[work]
                    return work
        return None

    def allowance(self) -> int:
        """The bytes that may yet be taken ahead of earlier work."""
        most = _MAX_AHEAD_BYTES
        for quota in self._quotas:
            if (limit := quota.limit) is not None:
                most = min(most, (limit - quota.used) // _FREE_MEMORY_DIVISOR)
        return most - self._ahead_bytes - max(0, self.stored - self._stored_before)

    def end(self, work: Work) -> None:
        work.finished = True
        if next(iter(self.work)) is work:
            self._stored_before = self.stored
        del self.work[work]
        if work.started:
            self._started -= 1
            self._ahead_bytes -= work.ahead_bytes
        else:
            self.deferred.pop(work, None)
        for follower in work.followers:
            follower.blockers -= 1
            if not follower.blockers:
                self.unblocked.append(follower)

    def _may_start(self, work: Work) -> bool:
        if len(self.work) > 1 and next(iter(self.work)) is not work:
            if work.waits_for_all or (work.footprint and not self._may_overtake(work)):
                return False
            work.ahead_bytes = work.footprint
            self._ahead_bytes += work.ahead_bytes
        work.started = True
        self._started += 1
        return True

    def _may_overtake(self, work: Work) -> bool:
        if self._started >= _MAX_STARTED or work.footprint > self.allowance():
            return False
        if not isinstance(work, CallWork):
            return True
        # A write waits for the earlier readers of its base, and then needs no copy of it.
        bases = [base for n in work.model.program.written if type(base := work.inputs.get(n)) is Value]
        return not any(base.freed_by and base.references > 1 and base.nbytes >= LEAST_BYTES for base in bases)
