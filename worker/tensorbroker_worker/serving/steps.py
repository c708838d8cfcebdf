"""Takes each client's steps in the order in which they came. A run or a read becomes work, which may end later."""

import contextlib
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tensorbroker_protocol.errors import Error, Failure, ProtocolError
from tensorbroker_protocol.messages import compute, objects
from tensorbroker_protocol.ops.dtypes import Spec, raw_bytes
from tensorbroker_worker.loop.tracing import Trace
from tensorbroker_worker.scheduling.batcher import CANCELLED, Batcher
from tensorbroker_worker.scheduling.lanes import Lanes
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.programs import Binding, Programs
from tensorbroker_worker.serving.handles import Models
from tensorbroker_worker.serving.mappings import unmapped
from tensorbroker_worker.serving.operands import awaited_call, call_of
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.replies import Debt
from tensorbroker_worker.serving.requests import Requests
from tensorbroker_worker.serving.session import Session
from tensorbroker_worker.serving.work import CallWork, Work

log = logging.getLogger(__name__)

_UNKNOWN = Spec("bool", ())
# How far past a run to look for a read of its output.
_LOOKAHEAD = 4
_SPANNED = (compute.Upload, compute.Free, compute.Bind, compute.Attach)

Waiting = Coroutine[Any, Any, None] | None  # a step that returns one holds up the steps after it


class Piece(NamedTuple):
    """A Chunk, joined with its frame."""

    id: int
    data: memoryview


class Dropped(NamedTuple):
    """Stands in the queue for a Run that is not to be made."""

    outputs: tuple[int, ...]
    failure: Failure


class Steps:
    def __init__(self, lanes: Lanes, memory: Memory, published: Published, blame_file: Path) -> None:
        self._lanes = lanes
        self._memory = memory
        self._published = published
        self._blame_file = blame_file
        self._programs = Programs(memory)
        self.batcher = Batcher(lanes, memory, self._programs)
        self.models = Models(published)
        requests = Requests(lanes, memory)
        self._answering: dict[type, Callable[[Session, Work, Any], Coroutine[Any, Any, None]]] = {
            compute.Read: requests.read,
            compute.Wait: requests.wait,
            compute.Inspect: requests.inspect,
        }
        self._handlers: dict[type, Callable[[Session, Any], Waiting]] = {
            compute.Attach: self._attach,
            compute.Bind: self._bind,
            compute.Call: self._call,
            compute.Free: self._free,
            compute.Run: self._run,
            compute.Upload: self._upload,
            Piece: self._add_piece,
            **dict.fromkeys(self._answering, self._request),
            **dict.fromkeys(
                [compute.Purge, compute.Trace, compute.Unbind, compute.Unmap, compute.Isolate, Dropped],
                self._rare_step,
            ),
        }

    def call_at_once(self, session: Session, record: compute.Call, debt: Debt) -> bool:
        """Start a stateless call, whatever steps wait. False if it must take its place among them."""
        model = session.handles.models.get(record.handle)
        if model is None or session.isolated or int in map(type, record.inputs):
            return False
        if (binding := model.program.binding(record.sizes)) is None:
            return False
        self._start_call(session, model, binding, record, debt)
        return True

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
                self._start(work)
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

    def _start(self, work: Work) -> None:
        """Once the published tensors that it reads are here."""
        model, moves = work.model if type(work) is CallWork else None, self._memory.weight_moves
        if self._published.absent and (model is None or model.loaded_at != moves):
            if lacking := self._published.lacking(work.published):
                return self._lanes.tasks.begin(self._load_and_start(work, lacking))
            if model is not None:
                model.loaded_at = moves
        work.start(work)

    async def _load_and_start(self, work: Work, lacking: list[Value]) -> None:
        try:
            await self._published.load(lacking)
        except Exception as error:
            work.fail(Failure.of(error))
        else:
            work.start(work)

    def _drop(self, work: Work) -> None:
        if isinstance(work, CallWork) and not work.finished:
            if work.started:
                self.batcher.cancel(work)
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

    def _call(self, session: Session, step: compute.Call) -> Waiting:
        model = session.handles.models.get(step.handle)
        if model is None or (binding := model.program.binding(step.sizes)) is None:
            return self._prepare(session, step)
        self._start_call(session, model, binding, step, session.replies.debts.popleft())
        return None

    def _start_call(
        self, session: Session, model: Model, binding: Binding, record: compute.Call, debt: Debt
    ) -> None:
        try:
            call = awaited_call(session, model, binding, record)
        except OSError as error:
            return session.replies.done(debt, record.request, None, unmapped(error))
        call.name, call.debt = "Call", debt
        if call.held or session.isolated:
            return self._add_call(session, call)
        call.is_stateless = call.started = True
        call.start, session.stateless[call] = self.batcher.submit, None
        self._start(call)

    def _run(self, session: Session, step: compute.Run) -> Waiting:
        model = session.handles.models.get(step.handle)
        if model is None or (binding := model.program.binding(step.sizes)) is None:
            return self._prepare(session, step)
        if len(step.outputs) != len(binding.outputs):
            raise ProtocolError(
                f"a run names {len(step.outputs)} outputs, and its program has {len(binding.outputs)}"
            )
        call = call_of(session, model, binding, step)
        if not all(step.outputs):
            call.wanted = tuple([position for position, tensor in enumerate(step.outputs) if tensor])
        call.name, call.keeps, call.debt = "Run", True, session.replies.debts[0]
        call.debt.open += 1
        for later in islice(session.steps, _LOOKAHEAD):
            if type(later) is compute.Read and later.id and later.id in step.outputs:
                call.fetch += (position := step.outputs.index(later.id),)
                if later.segment is not None and later.may_stay and position not in call.into:
                    spec = binding.outputs[position]
                    with contextlib.suppress(OSError):  # which the read reports
                        call.into = {
                            **call.into,
                            position: spec.over(session.mappings.of(later.segment, spec.nbytes)),
                        }
        self._add_call(session, call)
        call.made = {
            position: session.tensors.promise(step.outputs[position], binding.outputs[position], call)
            for position in call.wanted
        }
        return None

    def _add_call(self, session: Session, call: CallWork) -> None:
        call.start = partial(self._start_isolated, session.token) if session.isolated else self.batcher.submit
        session.order.add(call)

    def _start_isolated(self, token: bytes, call: CallWork) -> None:
        self._lanes.tasks.begin(self.batcher.isolate(call, self._blame_file, token))

    def _bind(self, session: Session, step: compute.Bind) -> Waiting:
        session.handles.add(step)
        return self._prepare(session, step)

    async def _prepare(self, session: Session, step: compute.Bind | compute.Run | compute.Call) -> None:
        """Make a handle's model, and check it at the sizes of a run or a call, which is then taken again."""
        failure: Failure | None = None
        if (model := session.handles.models.get(step.handle)) is None:
            bind = session.handles.step_of(step.handle)
            program = await self._programs.define(bind.structure)
            failure = await self._refusal(session, [weight.digest for weight in bind.weights])
            if failure is None and not session.closed:
                model = self.models.get(program, bind, session.terms)
                session.handles.models.put(step.handle, model, len(program.nodes))
        if session.closed or isinstance(step, compute.Bind):
            return
        if model is not None:
            session.steps.appendleft(step)
            await self._programs.bind(model.program, step.sizes)
        elif isinstance(step, compute.Run):
            assert failure is not None
            session.steps.appendleft(Dropped(step.outputs, failure))
        else:
            session.replies.done(session.replies.debts.popleft(), step.request, None, failure)

    async def _refusal(self, session: Session, digests: list[str]) -> Failure | None:
        """Why the session may not use these published tensors. Knowing a digest gives no right to its content."""
        unknown = [digest for digest in digests if not session.readable.get(digest)] if session.account else []
        if session.account is None or not unknown:
            return None
        try:
            withheld = await self._published.withheld(session.account.principal.key, unknown)
        except Error as error:
            return Failure.of(error)
        for digest in set(unknown).difference(withheld):
            session.readable.put(digest, True)
        return Failure.of(objects.absent(min(withheld))) if withheld else None

    def _request(self, session: Session, step: compute.Read | compute.Wait | compute.Inspect) -> None:
        ids = (step.id,) if isinstance(step, compute.Read) else step.ids if isinstance(step, compute.Wait) else ()
        debt = session.replies.debts.popleft()
        if isinstance(step, compute.Wait) and not ids:
            session.replies.requests += 1
            debt.farewell = compute.Done(step.request)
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
        session.order.add(work)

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

    async def _attach(self, session: Session, step: compute.Attach) -> None:
        spec = Spec(step.dtype, step.shape).checked()
        failure = await self._refusal(session, [step.digest])
        if not session.closed:
            value = Value(spec, failure=failure) if failure else self._published.acquire(step.digest, spec)
            session.tensors.put(step.id, value)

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

    def _upload(self, session: Session, step: compute.Upload) -> Waiting:
        spec = Spec(step.dtype, step.shape).checked()
        if not (session.quota.has_room(spec.nbytes) and self._memory.quota.has_room(spec.nbytes)):
            return self._upload_when_room(session, step, spec)
        self._take_upload(session, step, spec)
        return None

    async def _upload_when_room(self, session: Session, step: compute.Upload, spec: Spec) -> None:
        amounts = (session.quota, spec.nbytes), (self._memory.quota, spec.nbytes)
        with contextlib.suppress(MemoryError):  # which the upload then meets too, and keeps
            await self._memory.reserve(amounts, lambda: not session.closed)
            self._memory.give_back(amounts)
        if not session.closed:
            self._take_upload(session, step, spec)

    def _take_upload(self, session: Session, step: compute.Upload, spec: Spec) -> None:
        size = spec.nbytes
        if step.data is not None and len(step.data) != size:
            raise ProtocolError(f"{spec} has {size} bytes, not {len(step.data)}")
        value = Value(spec)
        try:
            session.tensors.admit(size)
            if step.data is not None:
                value.host = spec.over(step.data)
            elif step.segment is not None:
                value.host, value.borrowed = spec.over(session.mappings.of(step.segment, size)), True
            else:
                value.host = np.empty(spec.shape, spec.dtype)
        except MemoryError as error:
            value.failure = Failure.of(error)
        except OSError as error:
            value.failure = unmapped(error)
        session.tensors.put(step.id, value)
        if size and step.data is None and step.segment is None:
            # The array holds whatever its memory held before, so it cannot be used until it is filled.
            session.tensors.arriving[step.id] = size

    async def _add_piece(self, session: Session, step: Piece) -> None:
        tensor, data = step
        left = session.tensors.arriving.get(tensor, 0)
        if not 0 < len(data) <= left:
            raise ProtocolError(f"tensor {tensor} awaits {left} bytes, not {len(data)}")
        host = session.tensors.by_id[tensor].host
        if host is not None:
            target = raw_bytes(host)[-left:][: len(data)]
            await self._lanes.tasks.in_thread(np.copyto, target, np.frombuffer(data, np.uint8))
        session.tensors.arriving[tensor] -= len(data)
        if not session.tensors.arriving[tensor]:
            del session.tensors.arriving[tensor]
