"""Each model's calls wait in one queue. When its lane has room: choose a batch, start it, and finish it.

A batch that fails is run again call by call, so that each caller gets only its own errors.
"""

import logging
from collections.abc import Sequence
from functools import partial
from math import inf
from operator import attrgetter
from pathlib import Path
from time import perf_counter

from tensorbroker_protocol.errors import Cancelled, Error, Failure, Timeout
from tensorbroker_protocol.ops.graph import dependants
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.compiler.writes import LEAST_BYTES
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling import shapes
from tensorbroker_worker.scheduling.calls import Call
from tensorbroker_worker.scheduling.choice import Chooser
from tensorbroker_worker.scheduling.deadlines import most_in_time, triage
from tensorbroker_worker.scheduling.lanes import Job, Lanes
from tensorbroker_worker.scheduling.memory import Memory, Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.packer import Packer
from tensorbroker_worker.scheduling.plans import Choice, Family, Plan, Plans, family_of
from tensorbroker_worker.scheduling.programs import Programs
from tensorbroker_worker.scheduling.runner import Runner
from tensorbroker_worker.scheduling.shapes import Shape, exactly

log = logging.getLogger(__name__)

CANCELLED = Failure.of(Cancelled("the work was cancelled"))
_TOO_LATE = Failure.of(Timeout("the worker is too busy to answer within the timeout, and did not start the call"))
# A model's next calls wait while a batch that is shorter than this is submitted. They overtake a longer one.
_SHORT_SECONDS = 0.05
# One of a model's batches is packed and copied while the one before it is computed.
_RUNNING_BATCHES = 2
# The last caller of a batch to be answered is back within this time, if it has more to ask.
_RETURN_SECONDS = 0.00025
_failure, _virtual_time = attrgetter("failure"), attrgetter("caller.share.weighted_seconds")


class Batcher:
    def __init__(self, lanes: Lanes, memory: Memory, programs: Programs) -> None:
        self.due: dict[Model, None] = {}  # whose calls have yet to ask for a turn
        self._batches: dict[Job, Sequence[Call]] = {}  # under way
        self._lanes = lanes
        self._memory = memory
        self.plans = Plans(lanes, memory, programs)
        self._packer = Packer(lanes.tasks, programs, self.plans, self._go_on)
        self._chooser = Chooser(self.plans, self._packer, memory.device is not None)
        self.runner = Runner(memory)

    def submit(self, call: Call) -> None:
        model = call.model
        # A run that is replayed may leave some outputs out, and so needs another plan than its model's other calls.
        is_whole = call.wanted and call.wanted is model.program.all_outputs
        may_queue = is_whole and not (call.held and any(map(_failure, call.held)))
        if may_queue and call.deadline < inf:
            model.has_deadlines = True
        elif not (may_queue and model.merge):
            call.job = self._job([call])
            run = self._run_alone if model.meter is None else self._run_unqueued
            return self._lanes.tasks.begin(run(call.job, call))
        model.waiting.append(call)
        if model.turn is None:
            self.due[model] = None
        else:
            self._lanes.scheduler.ask(call.caller.share, model.program.lane, model.turn)
        return None

    def step(self) -> None:
        """Call this once the waiting messages are read, so that calls which came together go together."""
        due, self.due = self.due, {}
        lanes, now = self._lanes, perf_counter()
        # Each batch costs the loop as much as ten calls. While a decoder can use that time, there should be few.
        are_few = now < lanes.loop_shared_until
        for model in due:
            if not model.waiting or model.turn or (model.running and not _may_overlap(model, are_few)):
                continue
            if are_few and len(model.waiting) < model.expected_calls and now < model.answered_at + _RETURN_SECONDS:
                self.due[model] = None
                continue
            lane, shares = model.program.lane, {call.caller.share for call in model.waiting}
            first = lanes.scheduler.least_served(shares)
            if lane in lanes and lanes.scheduler.uncontested(first, lane):
                lanes.tasks.begin(self._serve(model, lane, len(shares)))
            else:
                turn = model.turn = Signal()
                lanes.tasks.begin(self._serve(model, lane, len(shares)))
                for share in shares:
                    lanes.scheduler.ask(share, lane, turn)

    def cancel(self, call: Call) -> None:
        """Cancel a call that was submitted. A batch that has begun goes on while anyone wants it."""
        call.cancelled = True
        if call.job is not None:
            call.job.cancel()
        elif call in call.model.waiting:
            call.model.waiting.remove(call)
            call.fail(CANCELLED)
        for job, calls in self._batches.items():
            if all(other.cancelled for other in calls):
                job.cancel()
        self._memory.wake_waiting()

    async def isolate(self, call: Call, blame_file: Path, token: bytes) -> None:
        """Run a call with the worker to itself, so that a crash names its cause."""
        job = call.job = self._job([call])
        async with job.alone(blame_file, token):
            await self._run_unqueued(job, call)

    async def _serve(self, model: Model, lane: Lane, clients: int) -> None:
        """One batch, from its turn to its answers. The waiting calls are of so many `clients`."""
        if model.turn is not None:
            await model.turn
            model.turn, clients = None, len({call.caller.share for call in model.waiting})
        # Clients with one call each take turns by arrival. One with many must not put them all before another's.
        if clients < len(model.waiting):
            model.waiting.sort(key=_virtual_time)
        started = perf_counter()
        if not (chosen := self._choose(model, started)):
            return
        calls, choice = chosen
        job, model.last_callers = self._job(calls, lane), len(calls)
        arrivals = self._count(job, calls, started)

        # Calls with timeouts wait in the queue, where they are triaged, or all would share the device and be late.
        is_timed = model.merge and calls[0].deadline < inf
        holds_queue = choice.plan is not None and (is_timed or choice.plan.seconds() < _SHORT_SECONDS)
        if choice.plan is not None and len(calls) == 1:
            # A call that must wait for room in its own client's quota holds up no other client.
            holds_queue &= calls[0].caller.quota.has_room(choice.plan.peak_bytes + calls[0].shared_bytes)
        model.is_submitting, model.running = holds_queue, model.running + holds_queue
        if holds_queue:
            job.on_submission = partial(self._submitted, model)
        else:
            self._go_on(model)
        if len(calls) == 1:
            await self._run_alone(job, calls[0], choice)
        elif not await self._run_batch(job, calls, choice):
            job.submitted()
            await self._run_each(calls)

        job.submitted()
        model.running -= holds_queue
        model.expected_calls, model.answered_at = len(calls) + len(model.waiting), (ended := perf_counter())
        if model.meter is not None:
            model.meter.count_batch(arrivals, started)
        if choice.plan is not None:
            model.slowness = (ended - started) / shapes.seconds(choice.plan.shape, choice.plan.sized)
        self._go_on(model)

    def _choose(self, model: Model, now: float) -> tuple[list[Call], Choice] | None:
        """Take the next batch out of the queue."""
        candidates = _in_time(model, now) if model.has_deadlines and model.waiting else model.waiting
        if not candidates:
            return None
        attempt = None
        if model.packable and (attempt := self._packer.attempt(model, candidates[0].sized)) is None:
            return None  # until it is known whether the calls can be packed
        calls, choice = self._chooser.choose(model, candidates, attempt)
        if len(calls) == len(model.waiting):
            model.waiting, model.has_deadlines = [], False
        else:
            taken = set(calls)
            model.waiting = [call for call in model.waiting if call not in taken]
        return calls, choice

    def _job(self, calls: Sequence[Call], granted: Lane | None = None) -> Job:
        job = Job(self._lanes, [call.caller.share for call in calls], granted)
        job.model = calls[0].model if calls[0].model.merge else None
        return job

    def _count(self, job: Job, calls: Sequence[Call], now: float) -> list[float]:
        """Returns when each call arrived."""
        counters, arrivals = self._lanes.counters, [call.arrival for call in calls]
        counters.batches[len(calls)] += calls[0].model.merge
        counters.queue_seconds += now * len(calls) - sum(arrivals)
        for call in calls if job.traces else ():
            if trace := self._lanes.traces.get(call.caller.share):
                trace.add("queue", f"one of {len(calls)} callers", call.arrival, now)
        return arrivals

    def _submitted(self, model: Model) -> None:
        model.is_submitting = False
        self._go_on(model)

    def _go_on(self, model: Model) -> None:
        if model.waiting:
            self.due[model] = None

    async def _run_batch(self, job: Job, calls: Sequence[Call], choice: Choice) -> bool:
        """Try a batch, or a padded call. False after an error, which may not be a caller's own."""
        self._batches[job] = calls
        try:
            if (plan := choice.plan) is None:
                job.granted = None
                plan = await self.plans.get(job, choice.family, choice.shape, choice.sized)
            else:
                for call in calls:
                    call.caller.ready_calls += 1
            await self.runner.run(job, plan, calls)
        except Exception as error:
            _log_if_ours(error)
            return False
        finally:
            del self._batches[job]
        return True

    async def _run_each(self, calls: Sequence[Call]) -> None:
        """One at a time, since their batch may have lacked memory. None waits on another client's quota."""
        for call in [call for call in calls if not call.finished]:
            run = self._run_alone(self._job([call]), call)
            if call.caller.quota.may_gain_room(0):
                self._lanes.tasks.begin(run)
            else:
                await run

    async def _run_unqueued(self, job: Job, call: Call) -> None:
        started = perf_counter()
        await self._run_alone(job, call)
        if call.model.meter is not None:
            call.model.meter.count_batch([call.arrival], started)

    async def _run_alone(self, job: Job, call: Call, choice: Choice | None = None) -> None:
        """If a padded plan fails, the call runs at its exact sizes, where an error spoils only its dependants."""
        model, sized, wanted, call.job = call.model, call.sized, call.wanted, job
        if call.cancelled:
            job.cancel()
        failed: dict[int, Value] = {}
        if call.held and any(map(_failure, call.held)):
            for position, value in call.inputs.items():
                if type(value) is Value and value.failure is not None:
                    wanted = _without(call, wanted, model.program.inputs[position], value.failure, failed)
        elif wanted and (choice is not None or model.program.symbols):
            if choice is None:
                attempt = self._packer.attempt(model, sized) if model.packable else None
                choice = self._chooser.choose(model, [call], attempt)[1]
            shape = choice.shape if choice.plan is None else choice.plan.shape
            if (shape.padding or shape.callers > 1) and await self._run_batch(job, [call], choice):
                return
        while wanted and (call.keeps or not failed):
            try:
                family = family_of(model, (call,), wanted)
                shape = exactly(sized.sizes)
                if model.program.written:
                    shape = shape._replace(donated=_donated(call))
                if (plan := self.plans.ready(family, shape) or self._resized(call, family, shape)) is not None:
                    call.caller.ready_calls += 1
                else:
                    job.granted = None
                    plan = await self.plans.get(job, family, shape, sized)
                await self.runner.run(job, plan, (call,), failed)
                if failed:
                    _count_error(model, failed)
                return
            except NodeError as error:
                wanted = _without(call, wanted, error.node, Failure.of(error.error), failed)
            except Exception as error:
                _log_if_ours(error)
                wanted = _without(call, wanted, None, Failure.of(error), failed)
        call.caller.record(job)
        _count_error(model, failed)
        if call.keeps:
            call.finish(failed)
        else:
            call.answer(None, failed[min(failed)].failure if failed else None)

    def _resized(self, call: Call, family: Family, shape: Shape) -> Plan | None:
        """A resized plan overestimates its memory, so near a limit the call gets a plan of its own instead."""
        plan = None if shape.donated or not family.on_host else self.plans.resized(family, call.sized)
        fits = plan and call.caller.quota.has_room(plan.peak_bytes) and self._memory.quota.has_room(plan.peak_bytes)
        return plan if fits else None


def _in_time(model: Model, now: float) -> list[Call]:
    """Refuse the calls that would be late, and return those that the next batch may take."""
    once, each = min([call.sized.seconds for call in model.waiting])

    def seconds(callers: int) -> float:
        return float(once + callers * each) * model.slowness

    model.waiting, hopeless = triage(model.waiting, now, seconds(1))
    for call in hopeless:
        call.fail(_TOO_LATE)
    return model.waiting[: most_in_time(model.waiting, now, seconds)]


def _may_overlap(model: Model, are_few: bool) -> bool:
    """A second batch is worth starting if it has as many calls as the first, or outweighs a run's fixed cost.

    Callers that come straight back then settle into two groups, and one is answered while the other is computed.
    If batches `are_few`, they stay one group.
    """
    if model.is_submitting or model.running >= _RUNNING_BATCHES:
        return False
    once, each = model.waiting[0].sized.seconds
    return (len(model.waiting) >= model.last_callers and not are_few) or len(model.waiting) * each >= once


def _donated(call: Call) -> tuple[int, ...]:
    """The inputs that the call writes to, and that nothing else holds."""
    return tuple(
        [
            position
            for position in call.model.program.written
            if type(value := call.inputs.get(position)) is Value
            and value.references == 1
            and value.nbytes >= LEAST_BYTES
        ]
    )


def _without(
    call: Call, wanted: tuple[int, ...], culprit: int | None, failure: Failure, failed: dict[int, Value]
) -> tuple[int, ...]:
    """Move the wanted outputs that depend on a node to `failed`. Without a node, all of them."""
    program = call.model.program
    spoiled = program.outputs if culprit is None else dependants(program.nodes, [culprit])
    for position in wanted:
        if program.outputs[position] in spoiled:
            failed[position] = Value(call.sized.outputs[position], failure=failure)
    return tuple([position for position in wanted if position not in failed])


def _count_error(model: Model, failed: dict[int, Value]) -> None:
    if model.meter is not None and failed and (failure := failed[min(failed)].failure) is not None:
        model.meter.count_error(failure)


def _log_if_ours(error: Exception) -> None:
    if not isinstance(error, Error | MemoryError | NodeError):
        log.exception("a run failed")
