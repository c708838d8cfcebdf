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
from tensorbroker_worker.scheduling.programs import Programs
from tensorbroker_worker.serving.mappings import unmapped
from tensorbroker_worker.serving.operands import Operands
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.requests import Requests
from tensorbroker_worker.serving.session import Session
from tensorbroker_worker.serving.slots import Slot
from tensorbroker_worker.serving.work import CallWork, Work

log = logging.getLogger(__name__)

_UNKNOWN = Spec("bool", ())
# How far past a run to look for a read of its output.
_LOOKAHEAD = 4
_ATTACHED_AT_ONCE = 1024
_SPANNED = (compute.Upload, compute.Free, compute.Define, compute.Attach)

Waiting = Coroutine[Any, Any, None] | None  # a step that returns one holds up the steps after it


class Piece(NamedTuple):
    """A Chunk, joined with its frame."""

    id: int
    data: memoryview


class Dropped(NamedTuple):
    """Stands in the queue for a cancelled Run."""

    outputs: tuple[int, ...]


class Steps:
    def __init__(self, lanes: Lanes, memory: Memory, published: Published, blame_file: Path) -> None:
        self._lanes = lanes
        self._published = published
        self._blame_file = blame_file
        self._programs = Programs(memory)
        self.batcher = Batcher(lanes, memory, self._programs)
        self._operands = Operands()
        requests = Requests(lanes, memory)
        self._answering: dict[type, Callable[[Session, Work, Any], Coroutine[Any, Any, None]]] = {
            compute.Read: requests.read,
            compute.Wait: requests.wait,
            compute.Inspect: requests.inspect,
        }
        self._handlers: dict[type, Callable[[Session, Any], Waiting]] = {
            compute.Attach: self._attach,
            compute.Define: self._define,
            compute.Fetch: self._fetch,
            compute.Free: self._free,
            compute.Run: self._run,
            compute.Upload: self._upload,
            Piece: self._add_piece,
            **dict.fromkeys(self._answering, self._request),
            **dict.fromkeys(
                [compute.Purge, compute.Trace, compute.Unmap, compute.Isolate, Dropped], self._rare_step
            ),
        }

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
                if self._published.absent and (lacking := self._published.lacking(work.operands)):
                    self._lanes.tasks.begin(self._load_and_start(work, lacking))
                else:
                    work.start(work)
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
        for work in list(session.order.work):
            self._drop(work)
        self.wake(session)

    def cancel(self, session: Session, request: int) -> None:
        """Drop the unfinished runs that a request depends on."""
        needed: set[int] = set()
        steps = list(session.steps)
        for position in reversed(range(len(steps))):
            step = steps[position]
            if isinstance(step, compute.Read | compute.Wait) and step.request == request:
                needed = {step.id} if isinstance(step, compute.Read) else set(step.ids)
            elif isinstance(step, compute.Fetch) and step.request == request:
                needed = set(step.inputs)
                steps[position] = compute.Wait(request)
            elif isinstance(step, compute.Run) and needed.intersection(step.outputs):
                needed.update(step.inputs)
                steps[position] = Dropped(step.outputs)
        session.steps.clear()
        session.steps.extend(steps)
        values = {session.tensors.by_id.get(tensor) for tensor in needed}
        for work in list(reversed(session.order.work)):
            if (work.request and work.request == request) or not values.isdisjoint(work.made.values()):
                values.update(work.held)
                self._drop(work)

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
        if session.isolated or not session.unordered or kind is compute.Purge or kind is compute.Isolate:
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

    def _fetch(self, session: Session, step: compute.Fetch) -> Waiting:
        if (slot := session.slots.parsed.get(step.slot)) is None:
            return self._define_again(session, step)
        if (binding := slot.program.binding(step.sizes)) is None:
            return self._bind(session, slot, step)
        call = self._operands.call(session, slot, binding, step, slot.program.all_outputs)
        call.message = session.replies.messages.popleft()
        try:
            self._operands.bring(session, slot, call, step.enclosed, step.shared)
            if step.target is not None:
                if len(binding.outputs) != 1:
                    raise ProtocolError(f"a fetch into a segment takes one output, not {len(binding.outputs)}")
                call.into = {0: binding.outputs[0].over(session.mappings.of(step.target, binding.result_bytes))}
            elif binding.result_bytes >= compute.INLINE_BYTES:
                raise ProtocolError(f"{binding.result_bytes} bytes are too many to fetch")
        except OSError as error:
            session.replies.done(call.message, step.request, None, unmapped(error))
            return None
        call.name, call.request, call.company, call.fetch = "Fetch", step.request, step.company, call.route.wanted
        self._add_call(session, call)
        return None

    def _run(self, session: Session, step: compute.Run) -> Waiting:
        if (slot := session.slots.parsed.get(step.slot)) is None:
            return self._define_again(session, step)
        if (binding := slot.program.binding(step.sizes)) is None:
            return self._bind(session, slot, step)
        if len(step.outputs) != len(binding.outputs):
            raise ProtocolError(
                f"a run names {len(step.outputs)} outputs, and its program has {len(binding.outputs)}"
            )
        wanted = (
            slot.program.all_outputs if all(step.outputs) else tuple([n for n, x in enumerate(step.outputs) if x])
        )
        call = self._operands.call(session, slot, binding, step, wanted)
        if slot.enclosed or slot.shared:
            self._operands.bring(session, slot, call, step.enclosed)
        call.name, call.keeps, call.message = "Run", True, session.replies.messages[0]
        call.message.open += 1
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
            for position in wanted
        }
        return None

    def _add_call(self, session: Session, call: CallWork) -> None:
        call.owner, call.arrival = session, perf_counter()
        call.start = partial(self._start_isolated, session.token) if session.isolated else self.batcher.submit
        session.order.add(call)

    def _start_isolated(self, token: bytes, call: CallWork) -> None:
        self._lanes.tasks.begin(self.batcher.isolate(call, self._blame_file, token))

    def _bind(self, session: Session, slot: Slot, step: compute.Run | compute.Fetch) -> Waiting:
        session.steps.appendleft(step)
        return self._programs.bind(slot.program, step.sizes)

    def _request(self, session: Session, step: compute.Read | compute.Wait | compute.Inspect) -> None:
        ids = (step.id,) if isinstance(step, compute.Read) else step.ids if isinstance(step, compute.Wait) else ()
        message = session.replies.messages.popleft()
        if isinstance(step, compute.Wait) and not ids:
            session.replies.requests += 1
            message.farewell = compute.Done(step.request)
            session.replies.settle(message)
            return
        work = Work()
        work.held, work.message, work.request, work.arrival = (
            list(map(session.tensors.get, ids)),
            message,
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

    async def _define(self, session: Session, step: compute.Define) -> None:
        if not 0 <= step.slot < compute.PROGRAM_SLOTS:
            raise ProtocolError(f"there is no program slot {step.slot}")
        session.slots.define(step.slot, step.structure, await self._programs.define(step.structure))

    def _define_again(self, session: Session, step: compute.Run | compute.Fetch) -> Waiting:
        if step.slot not in session.slots.structures:
            raise ProtocolError(f"program slot {step.slot} is empty")
        session.steps.appendleft(step)
        return self._define(session, compute.Define(step.slot, session.slots.structures[step.slot]))

    def _attach(self, session: Session, step: compute.Attach) -> Waiting:
        spec = Spec(step.dtype, step.shape).checked()
        if session.account is not None and not session.readable.get(step.digest):
            return self._attach_if_readable(session, session.account.principal.key, step, spec)
        session.tensors.put(step.id, self._published.acquire(step.digest, spec))
        return None

    async def _attach_if_readable(self, session: Session, key: bytes, step: compute.Attach, spec: Spec) -> None:
        # A model's weights come in a row, and one question covers them.
        waiting = (later for later in islice(session.steps, _ATTACHED_AT_ONCE) if type(later) is compute.Attach)
        digests = {step.digest, *(later.digest for later in waiting)}
        failure = Failure.of(objects.absent(step.digest))
        try:
            for digest in digests.difference(await self._published.withheld(key, digests)):
                session.readable.put(digest, True)
        except Error as error:
            failure = Failure.of(error)
        if session.closed:
            return
        if step.digest in session.readable:
            session.tensors.put(step.id, self._published.acquire(step.digest, spec))
        else:
            session.tensors.put(step.id, Value(spec, failure=failure))

    def _rare_step(self, session: Session, step: Any) -> None:
        match step:
            case Dropped(outputs):
                for tensor in filter(None, outputs):
                    session.tensors.put(tensor, Value(_UNKNOWN, failure=CANCELLED))
            case compute.Purge(request):
                ids = tuple(
                    i for i, value in session.tensors.by_id.items() if value.failure and value.failure.passing
                )
                for tensor in ids:
                    session.tensors.free(tensor)
                session.replies.answer(session.replies.messages.popleft(), compute.Purged(request, ids))
            case compute.Trace(True):
                self._lanes.traces[session.share] = Trace()
            case compute.Trace(False):
                self._lanes.traces.pop(session.share, None)
            case compute.Unmap(name):
                session.mappings.by_name.discard(name)
            case compute.Isolate(on):
                session.isolated = on

    def _upload(self, session: Session, step: compute.Upload) -> None:
        spec = Spec(step.dtype, step.shape).checked()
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
