"""A short path for the request that a served model repeats: the same small fetch, with new host inputs.

It does what Merger and Engine do, from the plans that they have already made, with no work per caller but
joining bytes and answering. A call that it cannot serve, or that fails, goes to them unchanged.
"""

import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from tensorbroker_protocol import compute
from tensorbroker_protocol.errors import OutOfMemory
from tensorbroker_worker.backends.numpy.program import HostProgram
from tensorbroker_worker.engine import Engine, Task
from tensorbroker_worker.lanes import Lanes
from tensorbroker_worker.merging import MAX_CALLERS, batch_size
from tensorbroker_worker.scheduler import Lane
from tensorbroker_worker.session import Session
from tensorbroker_worker.store import Store
from tensorbroker_worker.tasks import Signal

if TYPE_CHECKING:
    from tensorbroker_worker.backends.wgpu.buffers import Buffer
    from tensorbroker_worker.backends.wgpu.replay import Replay

_ROUTES_PER_SESSION = 64
# A longer program is cut into slices, and hides the ordinary path's cost anyway.
_MAX_SECONDS = 4e-4

_Calls = list[tuple[Session, compute.Fetch]]


class Route:
    """One program with one set of published inputs. It lasts while a session that holds them knows it."""

    def __init__(self, task: Task) -> None:
        self.program, self.scalars, self.terms = task.program, task.scalars, task.terms
        self.shared = [None if value.digest is None else value for value in task.inputs]
        self.lengths = [value.spec.nbytes for value in task.inputs if value.digest is None]
        self.usable = True
        self.replays: dict[int, Replay] = {}  # by the size of the batch
        self.waiting: _Calls = []
        self.turn: Signal[None] = Signal()


class Express:
    def __init__(self, lanes: Lanes, engine: Engine, store: Store, wake: Callable[[Session], None]) -> None:
        self._lanes = lanes
        self._engine = engine
        self._store = store
        self._wake = wake
        self._routes: weakref.WeakValueDictionary[Hashable, Route] = weakref.WeakValueDictionary()

    def learn(self, session: Session, step: compute.Fetch, task: Task) -> None:
        """Note a fetch that has just succeeded, if its repeats can come this way."""
        key = (step.slot, step.scalars, step.inputs)
        if not step.merge or task.program.lane is not Lane.DEVICE or key in session.routes:
            return
        if any(value.digest is None for tensor, value in zip(step.inputs, task.inputs) if tensor):
            return
        if len(session.routes) >= _ROUTES_PER_SESSION:
            session.routes.clear()
        route, terms = Route(task), task.terms
        identity = (task.program, task.scalars, terms.host_threshold, terms.op_fallback, *route.shared)
        session.routes[key] = self._routes.setdefault(identity, route)

    def offer(self, session: Session, step: compute.Fetch) -> bool:
        """Take the fetch of a session that has nothing else queued. False: it goes the ordinary way."""
        route = session.routes.get((step.slot, step.scalars, step.inputs))
        if route is None or not (route.usable and step.merge) or session.isolated:
            return False
        if list(map(len, step.enclosed)) != route.lengths:
            return False
        if not 0 < len(route.waiting) < MAX_CALLERS:
            route.waiting, route.turn = [], Signal()
            self._lanes.tasks.ready.append(self._serve(route, route.waiting, route.turn))
        route.waiting.append((session, step))
        session.serving = True
        self._lanes.scheduler.ask(session.share, Lane.DEVICE, route.turn)
        return True

    async def _serve(self, route: Route, calls: _Calls, turn: Signal[None]) -> None:
        await turn
        if route.waiting is calls:
            route.waiting = []
        withdraw = self._lanes.scheduler.withdraw
        for session, _ in calls:
            withdraw(session.share)
        answers = None
        replay = self._replay(route, batch_size(len(calls)))
        if replay is not None and self._fits(calls, replay):

            def charge(seconds: float, estimated: float) -> None:
                for session, _ in calls:
                    session.share.charge(seconds / len(calls))

            try:
                answers = await replay.run([step.enclosed for _, step in calls], charge)
            except OutOfMemory:
                answers = None
        for position, (session, step) in enumerate(calls):
            if replay is not None and answers is not None:
                session.tell(compute.Done(step.request, answers[position]))
                session.dispatches += replay.dispatches
                session.merged_calls += len(calls) > 1
            elif not session.closed:
                session.steps.appendleft(step)
                session.debts.appendleft(0)
            session.serving = False
            if session.steps or session.closed:
                self._wake(session)

    def _fits(self, calls: _Calls, replay: "Replay") -> bool:
        """Are the quotas so far off that they need no closer look?"""
        if not self._store.quota.has_room(replay.peak_bytes):
            return False
        each = replay.peak_bytes // replay.callers
        return all(session.quota.limit is None or session.quota.has_room(each) for session, _ in calls)

    def _replay(self, route: Route, callers: int) -> "Replay | None":
        """None until the ordinary path has planned a batch of this size, and put its inputs on the device."""
        if callers in route.replays:
            return route.replays[callers]
        from tensorbroker_worker.backends.wgpu.replay import Replay

        private = tuple([value is None for value in route.shared])
        program = route.program if callers == 1 else route.program.batched.get((callers, private))
        on_host = tuple([value is None or value.host is not None for value in route.shared])
        plan = None if program is None else self._engine.known_plan(program, on_host, route.terms)
        if program is None or plan is None:
            return None
        segment, stage = plan.stages[0]
        if len(plan.stages) > 1 or isinstance(stage, HostProgram) or stage.estimate > _MAX_SECONDS:
            route.usable = False
            return None
        sources: dict[int, Buffer | int] = {}
        for index, value in zip(program.graph.inputs, route.shared):
            if value is None:
                sources[index] = sum(private[: program.graph.inputs.index(index)])
            elif value.buffer is not None:
                sources[index] = value.buffer
        if not sources.keys() >= set(segment.inputs):
            return None
        assert self._store.device is not None
        replay = route.replays[callers] = Replay(
            self._store.device, stage, segment, sources, route.scalars, callers
        )
        return replay
