"""A short path for the request that a served model repeats: the same fetch, with new host inputs.

It does what Merger and Engine do, with no work per caller but moving bytes and answering. A call that it
cannot serve, or that fails, goes to them unchanged.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from tensorbroker_protocol import compute
from tensorbroker_protocol.errors import OutOfMemory, ProtocolError
from tensorbroker_worker.backends.numpy.program import HostProgram
from tensorbroker_worker.batches import Batches, batch_size, most_callers, stand_in
from tensorbroker_worker.engine import Engine, Task
from tensorbroker_worker.gathering import Gathering
from tensorbroker_worker.lanes import Job, Lanes
from tensorbroker_worker.scheduler import Lane, Share
from tensorbroker_worker.session import Session
from tensorbroker_worker.store import Store
from tensorbroker_worker.tasks import Signal

if TYPE_CHECKING:
    from tensorbroker_worker.backends.wgpu.buffers import Buffer
    from tensorbroker_worker.backends.wgpu.replay import Replay

_ROUTES_PER_SESSION = 64
# Waking a client holds the loop up. The rest of a large batch is left to ZeroMQ's thread, which works beside it.
_DIRECT_ANSWERS = 16


class _Call(NamedTuple):
    session: Session
    step: compute.Fetch
    brought: Sequence[bytes | memoryview]  # the enclosed inputs, then the shared ones
    target: memoryview | None
    arrival: float


class Route:
    """One program with one set of published inputs. It lasts while a session that holds them knows it."""

    def __init__(self, task: Task, step: compute.Fetch) -> None:
        self.program, self.scalars, self.terms = task.program, task.scalars, task.terms
        self.published = [None if value.digest is None else value for value in task.inputs]
        enclosed, shared = (
            [position for position, tensor in enumerate(step.inputs) if tensor == kind]
            for kind in (compute.ENCLOSED, compute.SHARED)
        )
        self.brought = enclosed + shared
        self.enclosed_bytes, self.shared_bytes = (
            [task.inputs[p].spec.nbytes for p in x] for x in (enclosed, shared)
        )
        self.has_target = step.target is not None
        self.most = most_callers(sum(self.enclosed_bytes + self.shared_bytes) + 4 * self.program.output_bytes)
        self.replays: dict[int, Replay] = {}  # by the size of the batch
        self.waiting: list[_Call] = []
        self.turn: Signal[None] | None = None  # that the waiting calls have asked for
        self.submitting = False  # one batch's slices are not mixed with the next one's
        self.gathering = Gathering()


class Express:
    def __init__(
        self, lanes: Lanes, engine: Engine, batches: Batches, store: Store, wake: Callable[[Session], None]
    ) -> None:
        self._lanes = lanes
        self._engine = engine
        self._batches = batches
        self._store = store
        self._wake = wake
        self.gathering: dict[Route, None] = {}
        self._routes: weakref.WeakValueDictionary[Hashable, Route] = weakref.WeakValueDictionary()

    def learn(self, session: Session, step: compute.Fetch, task: Task) -> None:
        """Note a fetch that has just succeeded, if its repeats can come this way."""
        key = (step.slot, step.scalars, step.inputs)
        if not (step.merge and (task.program.lane is Lane.DEVICE or task.program.heavy)) or key in session.routes:
            return
        if any(value.digest is None for tensor, value in zip(step.inputs, task.inputs) if tensor > 0):
            return
        if len(session.routes) >= _ROUTES_PER_SESSION:
            session.routes.clear()
        route, terms = Route(task, step), task.terms
        identity = (task.program, task.scalars, terms.host_threshold, terms.op_fallback, route.has_target)
        layout = (*route.published, *route.brought, len(route.shared_bytes))
        session.routes[key] = self._routes.setdefault((*identity, *layout), route)

    def offer(self, session: Session, step: compute.Fetch) -> bool:
        """Take the fetch of a session that has nothing else queued. False: it goes the ordinary way."""
        route = session.routes.get((step.slot, step.scalars, step.inputs))
        if route is None or not route.most or session.isolated:
            return False
        if list(map(len, step.enclosed)) != route.enclosed_bytes or route.has_target is (step.target is None):
            return False
        now = perf_counter()
        if route.shared_bytes or route.has_target:
            try:
                call = _with_segments(session, step, route, now)
            except (OSError, ProtocolError, ValueError):
                return False
        else:
            call = _Call(session, step, step.enclosed, None, now)
        session.serving = True
        route.waiting.append(call)
        route.gathering.note(session.token, now)
        if route.turn is None:
            self.gathering[route] = None
        else:
            self._lanes.scheduler.ask(session.share, Lane.DEVICE, route.turn)
        return True

    def advance(self) -> None:
        """Have the calls that are due ask for a turn. The loop must not sleep while any route is `gathering`."""
        now = perf_counter()
        for route in list(self.gathering):
            if route.submitting or not route.waiting or route.turn is not None:
                del self.gathering[route]
            elif route.gathering.is_due(len(route.waiting), route.waiting[0].arrival, now):
                del self.gathering[route]
                self._ask(route)

    def _ask(self, route: Route) -> None:
        route.turn = Signal()
        self._lanes.tasks.ready.append(self._serve(route, route.turn))
        for call in route.waiting:
            self._lanes.scheduler.ask(call.session.share, Lane.DEVICE, route.turn)

    def _resume(self, route: Route) -> None:
        route.submitting = False
        if route.waiting:
            self.gathering[route] = None

    async def _serve(self, route: Route, turn: Signal[None]) -> None:
        await turn
        calls, route.waiting, route.turn = route.waiting, [], None
        withdraw = self._lanes.scheduler.withdraw
        for call in calls:
            withdraw(call.session.share)
        count = min(len(calls), route.most) or len(calls)
        replay = route.replays.get(batch_size(count)) or self._stand_in(route, count, calls[0].session)
        if replay is not None and replay.callers < len(calls):
            calls.sort(key=lambda call: call.session.share.spent)
            calls, route.waiting = calls[: replay.callers], calls[replay.callers :]
        answered = 0
        if replay is not None and self._fits(calls, replay):
            answered = await self._run(route, replay, calls)
        else:
            self._resume(route)
        for number, (session, step, _, _, _) in enumerate(calls):
            if number >= answered and not session.closed:
                session.steps.appendleft(step)
                session.debts.appendleft(0)
            session.serving = False
            if session.steps or session.closed:
                self._wake(session)

    async def _run(self, route: Route, replay: "Replay", calls: list[_Call]) -> int:
        """How many of the calls have been answered."""
        job = Job(self._lanes, [call.session.share for call in calls])
        counters, traces, now = self._lanes.counters, self._lanes.traces, perf_counter()
        counters.batches[len(calls)] += 1
        counters.queue_seconds += sum([now - call.arrival for call in calls])
        answered, submitting, by_zeromq = 0, True, len(calls) - _DIRECT_ANSWERS

        def submitted() -> None:
            nonlocal submitting
            submitting = False
            self._resume(route)

        def answer(number: int, data: bytes | None) -> None:
            nonlocal answered
            session, step, _, _, arrival = calls[number]
            if traces and (trace := traces.get(session.share)):
                trace.add("queue", f"one of {len(calls)} callers", arrival, now)
                trace.add("worker", "Fetch", arrival, request=step.request)
            session.by_shortcut &= number >= by_zeromq
            session.tell(compute.Done(step.request, data))
            session.requests += 1
            session.dispatches += job.dispatches
            session.merged_calls += len(calls) > 1
            answered += 1

        route.submitting, route.gathering.batch_seconds = True, replay.program.seconds
        with contextlib.suppress(OutOfMemory):  # the ordinary path then finds whose fault it is
            await replay.run(job, [c.brought for c in calls], [c.target for c in calls], submitted, answer)
        if submitting:
            self._resume(route)
        return answered

    def _stand_in(self, route: Route, callers: int, asker: Session) -> "Replay | None":
        """Have the missing size prepared. Where that is slow, a ready size serves meanwhile."""
        size = batch_size(callers) if route.replays else 1
        if route.most:
            self._batches.prepare((route, size), self._prepare(route, size, asker))
        return route.replays.get(stand_in(callers, route.replays)) if route.program.heavy else None

    def _fits(self, calls: list[_Call], replay: "Replay") -> bool:
        """Are the quotas so far off that they need no closer look?"""
        if not self._store.quota.has_room(replay.peak_bytes):
            return False
        each = replay.peak_bytes // replay.callers
        return all(call.session.quota.limit is None or call.session.quota.has_room(each) for call in calls)

    async def _prepare(self, route: Route, size: int, asker: Session) -> None:
        from tensorbroker_worker.backends.wgpu.replay import Replay

        assert self._store.device is not None
        job = Job(self._lanes, [Share(1)])
        try:
            program = await self._batches.program(route.program, size, tuple([not v for v in route.published]))
            on_host = [value is None or value.host is not None for value in route.published]
            plan = await self._engine.plan(job, program, program.graph.outputs, on_host, route.terms)
            if len(plan.stages) > 1 and route.program.heavy:
                # A heavy model's few small ops, such as those on a mask, are not worth a stop on the host.
                terms = route.terms._replace(host_threshold=0)
                plan = await self._engine.plan(job, program, program.graph.outputs, on_host, terms)
            segment, stage = plan.stages[0]
            if len(plan.stages) > 1 or isinstance(stage, HostProgram):
                return
            sources: dict[int, Buffer | int] = {}
            for position, (index, value) in enumerate(zip(program.graph.inputs, route.published)):
                if value is None:
                    sources[index] = route.brought.index(position)
                elif index in segment.inputs and (value.buffer or value.host is not None):
                    sources[index] = await self._store.on_device(value)
            if sources.keys() >= set(segment.inputs):
                replay = Replay(self._store.device, stage, segment, sources, route.scalars, size)
                if replay.complete:
                    route.replays[size] = replay
        finally:
            asker.compiles += job.compiles
            if size not in route.replays:  # so it is not tried again
                route.most = max((ready for ready in route.replays if ready < size), default=0)


def _with_segments(session: Session, step: compute.Fetch, route: Route, now: float) -> _Call:
    def view(ref: compute.SegmentRef, size: int) -> memoryview:
        return memoryview(session.segment(ref, size))[:size]

    shared = [view(ref, size) for ref, size in zip(step.shared, route.shared_bytes, strict=True)]
    target = None if step.target is None else view(step.target, route.program.output_bytes)
    return _Call(session, step, [*step.enclosed, *shared], target, now)
