"""Takes each client's steps in the order in which they came. A run or a read becomes work, which may end later."""

import logging
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from tensorbroker_protocol.errors import Error, Failure
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.loop.tracing import Trace
from tensorbroker_worker.scheduling.batcher import CANCELLED
from tensorbroker_worker.scheduling.lanes import Lanes
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.serving.access import Access
from tensorbroker_worker.serving.calls import Calls, Dropped
from tensorbroker_worker.serving.handles import Models
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.replies import Debt
from tensorbroker_worker.serving.requests import Requests
from tensorbroker_worker.serving.residency import Residency
from tensorbroker_worker.serving.session import Session, Waiting
from tensorbroker_worker.serving.streams import Streams
from tensorbroker_worker.serving.uploads import Piece, Uploads
from tensorbroker_worker.serving.work import CallWork, Work

log = logging.getLogger(__name__)

_UNKNOWN = Spec("bool", ())
_SPANNED = (compute.Upload, compute.Free, compute.Bind, compute.Attach)


class Steps:
    def __init__(self, lanes: Lanes, memory: Memory, published: Published, blame_file: Path) -> None:
        self._lanes = lanes
        self.residency = residency = Residency(memory, published)
        self._access = Access(memory, published, residency)
        self.calls = calls = Calls(lanes, memory, Models(published, lanes.counters), self._access, blame_file)
        self.streams = streams = Streams(lanes, memory, residency, calls)
        requests, uploads = Requests(lanes, memory), Uploads(memory)
        self._answering: dict[type, Callable[[Session, Work, Any], Coroutine[Any, Any, None]]] = {
            compute.Read: requests.read,
            compute.Wait: requests.wait,
            compute.Inspect: requests.inspect,
        }
        self._handlers: dict[type, Callable[[Session, Any], Waiting]] = {
            compute.Attach: self._access.attach,
            compute.Bind: calls.bind,
            compute.Call: calls.call,
            compute.Free: self._free,
            compute.Generate: streams.generate,
            compute.Allow: streams.allow,
            compute.Stop: streams.stop,
            compute.Run: calls.run,
            compute.Upload: uploads.upload,
            Piece: uploads.add_piece,
            **dict.fromkeys(self._answering, self._request),
            **dict.fromkeys(
                [compute.Purge, compute.Trace, compute.Unbind, compute.Unmap, compute.Isolate, Dropped],
                self._rare_step,
            ),
        }

    def add(self, session: Session, steps: list[Any], debt: Debt) -> None:
        """Steps that end with a request."""
        session.steps.extend(steps)
        session.replies.debts.append(debt)
        self.advance(session)

    def advance(self, session: Session) -> None:
        """Take the steps, and start the work, that need not wait."""
        if session.advancing:
            return
        session.advancing = True
        steps, order = session.steps, session.order
        try:
            while True:
                # Work starts only afterwards, so that it knows which of its inputs have been freed.
                while steps and not session.blocked and (not order.work or self._may_take(session, steps[0])):
                    step = steps.popleft()
                    started = perf_counter() if self._lanes.traces and type(step) in _SPANNED else 0.0
                    if (waiting := self._handlers[type(step)](session, step)) is not None:
                        session.blocked = True
                        self._lanes.tasks.begin(self._wait_for(session, waiting))
                    if started and (trace := self._lanes.traces.get(session.share)):
                        trace.add("worker", type(step).__name__, started)
                if (work := order.next()) is None:
                    break
                self._access.start(work)
                if not (steps or order.unblocked or order.deferred):
                    break
        except Exception as error:
            self._refuse(session, error)
        session.advancing = False
        if session.closed and not session.serving:
            session.free_all()

    def close(self, session: Session) -> None:
        """Drop the session's work, and free its tensors as soon as nothing computes with them."""
        session.closed = True
        session.replies.listener = None
        session.steps.clear()
        self._lanes.traces.pop(session.share, None)
        for work in [*session.order.work, *session.stateless]:
            self._drop(work)
        while session.streams:
            session.streams.popitem()[1].stop()
        self.wake(session)

    def cancel(self, session: Session, request: int) -> None:
        """Drop the unfinished runs that a request depends on."""
        for work in session.stateless:
            if work.request == request:
                return self._drop(work)
        needed: set[Any] = set()
        steps = list(session.steps)
        for position in reversed(range(len(steps))):
            step = steps[position]
            if isinstance(step, compute.Read | compute.Wait) and step.request == request:
                needed = {step.id} if isinstance(step, compute.Read) else set(step.ids)
            elif isinstance(step, compute.Call) and step.request == request:
                needed = set(step.inputs)
                steps[position] = compute.Wait(request)
            elif isinstance(step, compute.Run) and needed.intersection(step.outputs):
                needed.update(step.inputs)
                steps[position] = Dropped(step.outputs, CANCELLED)
        session.steps.clear()
        session.steps.extend(steps)
        values = {session.tensors.by_id.get(tensor) for tensor in needed}
        for work in list(reversed(session.order.work)):
            if (work.request and work.request == request) or not values.isdisjoint(work.made.values()):
                values.update(work.held)
                self._drop(work)

    def _drop(self, work: Work) -> None:
        if isinstance(work, CallWork) and not work.finished:
            if work.started:
                self.calls.batcher.cancel(work)
            else:
                work.fail(CANCELLED)

    def wake(self, session: Session) -> None:
        async def advance() -> None:
            session.woken = False
            self.advance(session)

        if not (session.woken or session.advancing):
            session.woken = True
            self._lanes.tasks.ready.append(advance())

    def _refuse(self, session: Session, error: Exception) -> None:
        if not isinstance(error, Error | ValueError | TypeError | IndexError):
            log.error("a step failed", exc_info=error)
        session.replies.tell(compute.Closed(Failure.of(error)))
        self.close(session)

    def _may_take(self, session: Session, step: Any) -> bool:
        """May this step be taken while earlier work is under way?"""
        kind = type(step)
        if kind is compute.Free:
            return True
        if session.isolated or kind is compute.Purge or kind is compute.Isolate:
            return False
        if kind is compute.Upload and step.data is None:
            return Spec(step.dtype, step.shape).checked().nbytes <= session.order.allowance()
        return True

    async def _wait_for(self, session: Session, waiting: Coroutine[Any, Any, None]) -> None:
        try:
            await waiting
        except Exception as error:
            self._refuse(session, error)
        session.blocked = False
        self.wake(session)

    def _request(self, session: Session, step: compute.Read | compute.Wait | compute.Inspect) -> None:
        ids = (step.id,) if isinstance(step, compute.Read) else step.ids if isinstance(step, compute.Wait) else ()
        debt = session.replies.debts.popleft()
        if isinstance(step, compute.Wait) and not ids:
            session.replies.requests += 1
            debt.notice = compute.Done(step.request)
            session.replies.settle(debt)
            return
        work = Work()
        work.held, work.debt, work.request, work.arrival = (
            list(map(session.tensors.get, ids)),
            debt,
            step.request,
            perf_counter(),
        )
        work.name, work.waits_for_all = type(step).__name__ if ids else "", not ids
        work.owner, work.start = session, partial(self._start_request, session, step)
        session.add(work)

    def _start_request(self, session: Session, step: Any, work: Work) -> None:
        async def answer() -> None:
            try:
                if not session.closed:
                    await self._answering[type(step)](session, work, step)
            except Exception as error:
                self._refuse(session, error)
            session.end(work)

        self._lanes.tasks.begin(answer())

    def _free(self, session: Session, step: compute.Free) -> None:
        for tensor in step.ids:
            session.tensors.free(tensor)

    def _rare_step(self, session: Session, step: Any) -> None:
        match step:
            case Dropped(outputs, failure):
                for tensor in filter(None, outputs):
                    session.tensors.put(tensor, Value(_UNKNOWN, failure=failure))
            case compute.Purge(request):
                ids = tuple(
                    i for i, value in session.tensors.by_id.items() if value.failure and value.failure.passing
                )
                for tensor in ids:
                    session.tensors.free(tensor)
                session.replies.answer(session.replies.debts.popleft(), compute.Purged(request, ids))
            case compute.Trace(True):
                self._lanes.traces[session.share] = Trace()
            case compute.Trace(False):
                self._lanes.traces.pop(session.share, None)
            case compute.Unbind(handles):
                for handle in handles:
                    session.handles.remove(handle)
            case compute.Unmap(name):
                session.mappings.by_name.discard(name)
            case compute.Isolate(on):
                session.isolated = on
