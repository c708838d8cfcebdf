"""One queue of waiting calls for each route. A batch that fails is run again call by call."""

import logging
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from time import perf_counter

from tensorbroker_protocol.errors import Cancelled, Error, Failure
from tensorbroker_protocol.ops.graph import dependants
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.compiler.writes import LEAST_BYTES
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling.calls import Call, Route
from tensorbroker_worker.scheduling.choice import Choice, Chooser, family_of
from tensorbroker_worker.scheduling.growing import append
from tensorbroker_worker.scheduling.lanes import Job, Lanes
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.scheduling.plans import Family, Plan, Plans
from tensorbroker_worker.scheduling.programs import Programs
from tensorbroker_worker.scheduling.runner import Runner
from tensorbroker_worker.scheduling.shapes import Shape, exactly

log = logging.getLogger(__name__)

CANCELLED = Failure.of(Cancelled("the work was cancelled"))
# While a shorter batch is submitted, the next one's calls gather. They do not wait for a longer one.
_SHORT_SECONDS = 0.05
_failure = attrgetter("failure")


class Batcher:
    def __init__(self, lanes: Lanes, memory: Memory, programs: Programs) -> None:
        self.gathering: dict[Route, None] = {}  # the loop must not sleep while there is any
        self._batches: dict[Job, Sequence[Call]] = {}  # under way
        self._lanes = lanes
        self._memory = memory
        self._plans = Plans(lanes, memory, programs)
        self._chooser = Chooser(self._plans, memory.device is not None)
        self._runner = Runner(memory)

    def submit(self, call: Call) -> None:
        route = call.route
        if route.program.appends and call.keeps and route.wanted:
            self._lanes.tasks.begin(self._append(Job(self._lanes, (call.caller.share,)), call))
            return
        if not route.merge or (call.held and any(map(_failure, call.held))):
            self._lanes.tasks.begin(self._alone(Job(self._lanes, (call.caller.share,)), call))
            return
        route.waiting.append(call)
        route.gathering.note(call.caller, call.arrival, call.company)
        if route.turn is None:
            self.gathering[route] = None
        else:
            self._lanes.scheduler.ask(call.caller.share, route.program.lane, route.turn)

    async def isolate(self, call: Call, blame_file: Path, token: bytes) -> None:
        """Run a call with the worker to itself, so that a crash names its cause."""
        job = call.job = Job(self._lanes, (call.caller.share,))
        try:
            await job.turn(Lane.ALONE)
            blame_file.write_bytes(token)
        except (Cancelled, OSError):
            pass  # the run reports the one, and goes on without the other
        await self._alone(job, call)
        if self._lanes.scheduler.sole is call.caller.share:
            blame_file.unlink(missing_ok=True)
            self._lanes.scheduler.leave()

    def cancel(self, call: Call) -> None:
        """Cancel a call that was submitted. A batch that has begun goes on while anyone wants it."""
        call.cancelled = True
        if call.job is not None:
            call.job.cancel()
        elif call in call.route.waiting:
            call.route.waiting.remove(call)
            call.fail(CANCELLED)
        for job, calls in self._batches.items():
            if all(other.cancelled for other in calls):
                job.cancel()

    def advance(self) -> None:
        """Have the calls that are due ask for a turn."""
        now = perf_counter()
        for route in list(self.gathering):
            waiting, lane = route.waiting, route.program.lane
            if route.submitting or not waiting or route.turn is not None:
                del self.gathering[route]
            elif route.gathering.is_due(len(waiting), waiting[0].arrival, now) or lane is Lane.INLINE:
                del self.gathering[route]
                turn: Signal[None] = Signal()
                route.turn = turn
                self._lanes.tasks.ready.append(self._serve(route, lane, turn))
                for call in waiting:
                    self._lanes.scheduler.ask(call.caller.share, lane, turn)

    def _resume(self, route: Route) -> None:
        route.submitting = False
        if route.waiting:
            self.gathering[route] = None

    async def _serve(self, route: Route, lane: Lane, turn: Signal[None]) -> None:
        await turn
        route.turn = None
        if not route.waiting:
            return
        calls, choice = self._chooser.choose(route, route.waiting)
        taken = set(calls) if len(calls) < len(route.waiting) else None
        route.waiting = [call for call in route.waiting if call not in taken] if taken else []
        job = Job(self._lanes, [call.caller.share for call in calls], lane)
        counters, now = self._lanes.counters, perf_counter()
        counters.batches[len(calls)] += 1
        counters.queue_seconds += sum([now - call.arrival for call in calls])
        for call in calls if job.traces else ():
            if trace := self._lanes.traces.get(call.caller.share):
                trace.add("queue", f"one of {len(calls)} callers", call.arrival, now)
        if (plan := choice.plan) is not None and (seconds := plan.seconds()) < _SHORT_SECONDS:
            route.submitting = True
            if (crowd := route.gathering.crowd) > 2:
                once, each = plan.binding.seconds
                whole = seconds * (once + crowd * each) / (once + plan.shape.callers * each)
                route.gathering.went(now, seconds, whole, plan.loop_seconds())
            job.on_submission = partial(self._resume, route)
        else:
            self._resume(route)
        if len(calls) == 1:
            await self._alone(job, calls[0], choice)
        elif not await self._attempt(job, calls, choice):
            job.submitted()
            for call in [call for call in calls if not call.finished]:
                await self._alone(Job(self._lanes, (call.caller.share,)), call)
        job.submitted()
        route.gathering.came_back(perf_counter())

    async def _append(self, job: Job, call: Call) -> None:
        call.job, value = job, None
        try:
            value = await append(self._memory, job, call)
        except Exception as error:
            _log_if_ours(error)
        if value is None:
            await self._alone(job, call)
        else:
            call.finish({0: value})

    async def _attempt(self, job: Job, calls: Sequence[Call], choice: Choice) -> bool:
        """Try a batch, or a padded call. False after an error, which may not be a caller's own."""
        self._batches[job] = calls
        try:
            if (plan := choice.plan) is None:
                job.granted = None
                plan = await self._plans.get(job, choice.family, choice.shape, choice.binding)
            else:
                for call in calls:
                    call.caller.ready_calls += 1
            await self._runner.run(job, plan, calls)
        except Exception as error:
            _log_if_ours(error)
            return False
        finally:
            del self._batches[job]
        return True

    async def _alone(self, job: Job, call: Call, choice: Choice | None = None) -> None:
        route, binding, call.job = call.route, call.binding, job
        if call.cancelled:
            job.cancel()
        program, wanted = route.program, route.wanted
        failed: dict[int, Value] = {}
        if call.held and any(map(_failure, call.held)):
            for index, value in zip(program.inputs, call.inputs):
                if type(value) is Value and value.failure is not None:
                    wanted = _without(call, wanted, index, value.failure, failed)
        elif choice is not None or program.symbols:
            choice = choice or self._chooser.choose(route, [call])[1]
            shape = choice.shape if choice.plan is None else choice.plan.shape
            if (shape.padding or shape.callers > 1) and await self._attempt(job, [call], choice):
                return
        while wanted and (call.keeps or not failed):
            try:
                family = family_of(route, [call], wanted)
                shape = Shape(binding.sizes, spent=_spent(call)) if program.written else exactly(binding.sizes)
                if (plan := self._plans.ready(family, shape) or self._resized(call, family, shape)) is not None:
                    call.caller.ready_calls += 1
                else:
                    job.granted = None
                    plan = await self._plans.get(job, family, shape, binding)
                await self._runner.run(job, plan, (call,), failed)
                return
            except NodeError as error:
                wanted = _without(call, wanted, error.node, Failure.of(error.error), failed)
            except Exception as error:
                _log_if_ours(error)
                wanted = _without(call, wanted, None, Failure.of(error), failed)
        call.caller.record(job)
        if call.keeps:
            call.finish(failed)
        else:
            call.answer(None, failed[min(failed)].failure if failed else None)

    def _resized(self, call: Call, family: Family, shape: Shape) -> Plan | None:
        """Its need of memory is only an upper bound, so near a limit it gives way to a plan of its own."""
        plan = None if shape.spent or not family.on_host else self._plans.resized(family, call.binding)
        fits = plan and call.caller.quota.has_room(plan.peak_bytes) and self._memory.quota.has_room(plan.peak_bytes)
        return plan if fits else None


def _spent(call: Call) -> tuple[int, ...]:
    """The inputs that the call writes to, and that nothing else holds."""
    inputs = call.inputs
    return tuple(
        [
            position
            for position in call.route.program.written
            if type(value := inputs[position]) is Value
            and value.references == 1
            and value.digest is None
            and value.room is None
            and value.nbytes >= LEAST_BYTES
        ]
    )


def _without(
    call: Call, wanted: tuple[int, ...], culprit: int | None, failure: Failure, failed: dict[int, Value]
) -> tuple[int, ...]:
    """Move the wanted outputs that depend on a node to `failed`. Without a node, all of them."""
    program = call.route.program
    spoiled = program.outputs if culprit is None else dependants(program.nodes, [culprit])
    for position in wanted:
        if program.outputs[position] in spoiled:
            failed[position] = Value(call.binding.outputs[position], failure=failure)
    return tuple([position for position in wanted if position not in failed])


def _log_if_ours(error: Exception) -> None:
    if not isinstance(error, Error | MemoryError | NodeError):
        log.exception("a run failed")
