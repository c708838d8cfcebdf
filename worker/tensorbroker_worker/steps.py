"""Carries out each client's steps, in the order in which they came."""

import contextlib
import logging
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tensorbroker_protocol import compute
from tensorbroker_protocol.dtypes import Spec, raw_bytes
from tensorbroker_protocol.errors import Cancelled, Error, Failure, ProtocolError
from tensorbroker_worker.batches import Batches
from tensorbroker_worker.engine import Engine, Task
from tensorbroker_worker.express import Express
from tensorbroker_worker.lanes import Job, Lanes
from tensorbroker_worker.merging import Merger
from tensorbroker_worker.operands import operands
from tensorbroker_worker.published import Published
from tensorbroker_worker.scheduler import Lane
from tensorbroker_worker.session import Session
from tensorbroker_worker.store import Store, Value
from tensorbroker_worker.tracing import Trace

log = logging.getLogger(__name__)

_CANCELLED = Failure.of(Cancelled("the work was cancelled"))
_UNKNOWN = Spec("bool", ())
# How far past a run to look for a read of its output.
_LOOKAHEAD = 4
_UNTRACED = (compute.Trace, compute.Inspect)


class Piece(NamedTuple):
    """A Chunk, joined with its frame."""

    id: int
    data: memoryview


class Dropped(NamedTuple):
    """Stands in the queue for a cancelled Run."""

    outputs: tuple[int, ...]


class Steps:
    def __init__(self, lanes: Lanes, store: Store, published: Published, blame_file: Path) -> None:
        self._lanes = lanes
        self._store = store
        self._published = published
        self._blame_file = blame_file
        self._engine = Engine(store)
        batches = Batches(lanes, self._engine)
        self._merger = Merger(lanes, self._engine, batches, store)
        self.express = Express(lanes, self._engine, batches, store, self.wake)

    def wake(self, session: Session) -> None:
        if not session.serving:
            session.serving = True
            self._lanes.tasks.ready.append(self._serve(session))

    def close(self, session: Session) -> None:
        """Drop the session's work, and free its tensors as soon as nothing computes with them."""
        session.closed = True
        session.listener = None
        session.steps.clear()
        self._lanes.traces.pop(session.share, None)
        if session.job is not None:
            session.job.cancel()
        self.wake(session)

    def cancel(self, session: Session, request: int) -> None:
        """Drop the queued runs that a request depends on."""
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
        running = session.step
        if session.job is not None and (
            running.request == request if type(running) is compute.Fetch else needed.intersection(running.outputs)
        ):
            session.job.cancel()

    async def _serve(self, session: Session) -> None:
        steps, traces = session.steps, self._lanes.traces
        try:
            while steps:
                session.step = step = steps.popleft()
                kind = type(step)
                started = perf_counter() if traces else 0.0
                if kind is compute.Fetch:
                    await self._fetch(session, step)
                elif kind is compute.Run:
                    await self._run(session, step)
                elif kind is compute.Read:
                    await self._read(session, step)
                elif kind is compute.Upload:
                    self._upload(session, step)
                elif kind is compute.Free:
                    for tensor in step.ids:
                        session.free(tensor)
                else:
                    await self._rare_step(session, step)
                if started and (trace := traces.get(session.share)) and kind not in _UNTRACED:
                    trace.add("worker", kind.__name__, started, request=getattr(step, "request", 0))
        except Exception as error:
            if not isinstance(error, Error | ValueError | TypeError | IndexError):
                log.exception("a step failed")
            session.tell(compute.Closed(Failure.of(error)))
            self.close(session)
        session.serving = False
        session.step = None
        if session.closed:
            session.free_all()

    async def _rare_step(self, session: Session, step: Any) -> None:
        match step:
            case compute.Wait(request, ids):
                values = [session.get(tensor) for tensor in ids]
                if self._store.device is not None and any(value.host is None for value in values):
                    await self._store.device.queue.fence()
                failure = next((value.failure for value in values if value.failure), None)
                session.answer(compute.Done(request, None, failure))
            case compute.Define(slot, structure):
                if not 0 <= slot < compute.PROGRAM_SLOTS:
                    raise ProtocolError(f"there is no program slot {slot}")
                session.routes.clear()
                session.programs[slot] = await self._engine.program(structure)
            case compute.Attach(tensor, dtype, shape, digest):
                spec = Spec(dtype, shape).checked()
                try:
                    session.put(tensor, await self._published.acquire(digest, spec))
                except (Error, KeyError, MemoryError, ValueError) as error:
                    session.put(tensor, Value(spec, failure=Failure.of(error)))
            case Piece(tensor, data):
                await self._add_piece(session, tensor, data)
            case Dropped(outputs):
                for tensor in filter(None, outputs):
                    session.put(tensor, Value(_UNKNOWN, failure=_CANCELLED))
            case compute.Purge(request):
                ids = tuple(i for i, value in session.tensors.items() if value.failure and value.failure.passing)
                for tensor in ids:
                    session.free(tensor)
                session.answer(compute.Purged(request, ids))
            case compute.Inspect(request):
                spans = await trace.take() if (trace := self._lanes.traces.get(session.share)) else ()
                session.answer(session.inspect(request)._replace(spans=spans, clock=perf_counter()))
            case compute.Trace(True):
                self._lanes.traces[session.share] = Trace()
            case compute.Trace(False):
                self._lanes.traces.pop(session.share, None)
            case compute.Unmap(name):
                session.unmap(name)
            case compute.Isolate(on):
                session.isolated = on

    def _upload(self, session: Session, step: compute.Upload) -> None:
        spec = Spec(step.dtype, step.shape).checked()
        size = spec.nbytes
        if step.data is not None and len(step.data) != size:
            raise ProtocolError(f"{spec} has {size} bytes, not {len(step.data)}")
        value = Value(spec)
        try:
            session.admit(size)
            if step.data is not None:
                value.host = spec.over(step.data)
            elif step.segment is not None:
                value.host = spec.over(session.segment(step.segment, size))
            else:
                value.host = np.empty(spec.shape, spec.dtype)
        except MemoryError as error:
            value.failure = Failure.of(error)
        except OSError as error:
            value.failure = _unmapped(error)
        session.put(step.id, value)
        if size and step.data is None and step.segment is None:
            # The array holds whatever its memory held before, so it cannot be used until it is filled.
            session.arriving[step.id] = size

    async def _add_piece(self, session: Session, tensor: int, data: memoryview) -> None:
        left = session.arriving.get(tensor, 0)
        if not 0 < len(data) <= left:
            raise ProtocolError(f"tensor {tensor} awaits {left} bytes, not {len(data)}")
        host = session.tensors[tensor].host
        if host is not None:
            target = raw_bytes(host)[-left:][: len(data)]
            await self._lanes.tasks.in_thread(np.copyto, target, np.frombuffer(data, np.uint8))
        session.arriving[tensor] -= len(data)
        if not session.arriving[tensor]:
            del session.arriving[tensor]

    async def _read(self, session: Session, step: compute.Read) -> None:
        value = session.get(step.id)
        failure = value.failure
        data = frame = None
        started = perf_counter()
        try:
            if failure is None and step.segment is not None:
                target = value.spec.over(session.segment(step.segment, value.spec.nbytes))
                await self._store.read_into(value, target)
            elif failure is None:
                array = value.host if value.host is not None else await self._store.on_host(value)
                if array.nbytes < compute.INLINE_BYTES:
                    data = array.tobytes()
                else:
                    frame = raw_bytes(array)
        except MemoryError as error:
            failure = Failure.of(error)
        except OSError as error:
            failure = _unmapped(error)
        self._note_read(session, value, started)
        session.answer(compute.Done(step.request, data, failure), frame)
        self._store.drop_spare_copy(value)

    def _note_read(self, session: Session, value: Value, started: float) -> None:
        if self._lanes.traces and (trace := self._lanes.traces.get(session.share)):
            trace.add("read", compute.label(value.spec), started)

    async def _run(self, session: Session, step: compute.Run) -> None:
        program, inputs = operands(session, step, (), ())
        outputs = program.graph.outputs
        if len(step.outputs) != len(outputs):
            raise ProtocolError(f"a run names {len(step.outputs)} outputs, and its program has {len(outputs)}")
        wanted = tuple([index for index, tensor in zip(outputs, step.outputs) if tensor])
        fetch, into = [], {}
        for later in islice(session.steps, _LOOKAHEAD):
            if type(later) is compute.Read and later.id in step.outputs:
                fetch.append(index := outputs[step.outputs.index(later.id)])
                if later.segment is not None and later.may_stay and index not in into:
                    spec = program.graph.nodes[index].spec
                    with contextlib.suppress(OSError):  # which the read reports
                        into[index] = spec.over(session.segment(later.segment, spec.nbytes))
        task = Task(program, inputs, step.scalars, wanted, fetch, session.terms, into)
        results = await self._compute(session, task, step.merge)
        for index, tensor in zip(outputs, step.outputs):
            if tensor != compute.UNWANTED:
                session.put(tensor, results[index])

    async def _fetch(self, session: Session, step: compute.Fetch) -> None:
        try:
            program, inputs = operands(session, step, step.enclosed, step.shared)
            target = None if step.target is None else session.segment(step.target, program.output_bytes)
            shared = zip(step.inputs, inputs) if step.shared else ()
            if brought := sum([value.spec.nbytes for tensor, value in shared if tensor == compute.SHARED]):
                session.admit(brought)
        except (MemoryError, OSError) as error:
            failed = _unmapped(error) if isinstance(error, OSError) else Failure.of(error)
            session.answer(compute.Done(step.request, None, failed))
            return
        outputs = program.graph.outputs
        if target is None and program.output_bytes >= compute.INLINE_BYTES:
            raise ProtocolError(f"{program.output_bytes} bytes are too many to fetch")
        if target is not None and len(outputs) != 1:
            raise ProtocolError(f"a fetch into a segment takes one output, not {len(outputs)}")
        into = {} if target is None else {outputs[0]: program.graph.nodes[outputs[0]].spec.over(target)}
        task = Task(program, inputs, step.scalars, outputs, outputs, session.terms, into)
        session.charge(brought)
        results = await self._compute(session, task, step.merge)
        session.charge(-brought)
        pieces, failure = [], None
        try:
            for index in outputs:
                value = results[index]
                if (failure := value.failure) is not None:
                    break
                if target is None:
                    pieces.append(
                        (value.host if value.host is not None else await self._store.on_host(value)).tobytes()
                    )
                else:
                    started = perf_counter()
                    await self._store.read_into(value, value.spec.over(target))
                    self._note_read(session, value, started)
        except MemoryError as error:
            failure = Failure.of(error)
        session.answer(
            compute.Done(step.request, None if failure or target is not None else b"".join(pieces), failure)
        )
        if failure is None:
            self.express.learn(session, step, task)
        for value in results.values():
            self._store.discard(value)
        for tensor, value in zip(step.inputs, inputs):
            if value.buffer is not None and tensor <= 0:
                self._store.discard(value)

    async def _compute(self, session: Session, task: Task, merge: bool) -> dict[int, Value]:
        session.job = job = Job(self._lanes, (session.share,))
        results = None
        if session.isolated:
            results = await self._run_isolated(session, job, task)
        elif merge and task.wanted:
            results = await self._merger.run(session, job, task)
        if results is None:
            results = await self._engine.run(job, task, session.quota)
            session.record(job)
        session.job = None
        return results

    async def _run_isolated(self, session: Session, job: Job, task: Task) -> dict[int, Value] | None:
        scheduler = self._lanes.scheduler
        try:
            await job.turn(Lane.ALONE)
            self._blame_file.write_bytes(session.token)
            results = await self._engine.run(job, task, session.quota)
            session.record(job)
            if self._store.device is not None:
                await self._store.device.queue.fence()
        except (Cancelled, OSError):
            return None
        finally:
            if scheduler.sole is session.share:
                self._blame_file.unlink(missing_ok=True)
                scheduler.leave()
        return results


def _unmapped(error: OSError) -> Failure:
    return Failure("Unmapped", f"the worker cannot map the client's shared memory: {error}")
