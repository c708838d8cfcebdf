"""Runs one step: its body and then its head, or the whole. The next may follow once the device has all of it."""

from collections.abc import Mapping, Sequence
from operator import attrgetter, sub
from typing import Any, NamedTuple

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.backends.rows import Rows
from tensorbroker_worker.compiler.packing.sampler import PLAIN, Needs
from tensorbroker_worker.loop.tasks import Signal, finish_all
from tensorbroker_worker.scheduling.calls import Call, Caller
from tensorbroker_worker.scheduling.lanes import Job, Lanes
from tensorbroker_worker.scheduling.memory import Memory, Quota
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.plans import Plan, Plans
from tensorbroker_worker.scheduling.runner import Runner
from tensorbroker_worker.scheduling.sequences import inputs
from tensorbroker_worker.scheduling.sequences.cache import Cache
from tensorbroker_worker.scheduling.sequences.programs import (
    DecoderPrograms,
    Runnable,
    body_sizes,
    bucket,
    check_placement,
)
from tensorbroker_worker.scheduling.sequences.scheduler import Step
from tensorbroker_worker.scheduling.shares import Share

_LEAST_ADJUSTMENTS = 2**10
_virtual_time = attrgetter("share.weighted_seconds")
_wants_logprobs = attrgetter("wants_logprobs")


class Host(NamedTuple):
    """What a worker's decoders share with its other work."""

    lanes: Lanes
    memory: Memory
    plans: Plans
    runner: Runner


class Drawn(NamedTuple):
    """Each has at least one item for each of a step's draws, unless none of them asked for log-probabilities."""

    tokens: list[int]
    logprobs: list[float]


class _Job(Job):
    """Owners pay by their tokens, and the least served one's turns are taken."""

    def __init__(self, lanes: Lanes, tokens: Mapping[Caller, int]) -> None:
        super().__init__(lanes, [owner.share for owner in sorted(tokens, key=_virtual_time)])
        self.tokens, self._has_begun = tokens, False

    async def turn(self, lane: Lane) -> None:
        """While nobody else wants the device, a run queues behind the last step's two, so that it never idles."""
        has_begun, self._has_begun = self._has_begun, True
        if has_begun or lane is not Lane.DEVICE or not self.lanes.scheduler.uncontested(self.shares[0], lane):
            await super().turn(lane)

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        each = seconds / sum(self.tokens.values())
        for owner, tokens in self.tokens.items():
            owner.share.charge(each * tokens)


class _Worker(Caller):
    """A step's temporaries count against the worker alone, and its owners keep their own records."""

    def record(self, job: Job) -> None:
        for owner in job.tokens if isinstance(job, _Job) else ():
            owner.record(job)


class Run(Call):
    data = b""
    has_drawn: bool

    def answer(self, data: Any, failure: Failure | None = None) -> None:
        self.data = bytes(data)


class Steps:
    def __init__(
        self, host: Host, programs: DecoderPrograms, model: Model, constants: Mapping[int, bytes], cache: Cache
    ) -> None:
        self._lanes, self._runner, self._memory = host.lanes, host.runner, host.memory
        self._quota, self._cache = host.memory.quota, cache
        self._constants, self._vocabulary = dict(constants), programs.form.vocabulary
        self._caller = _Worker(Share(1), Quota(None, "a step"))
        self._drawn = len(model.program.inputs)  # the position of the first input that is not the program's
        caches = dict(enumerate(cache.operands, self._drawn + 3))
        self._written = {self._drawn + 1, *caches}
        self.peak_bytes = 0  # of the last run's temporaries
        self.body = Runnable(programs.body, model, caches, host.plans)
        self._whole = Runnable(programs.whole, model, caches, host.plans)
        self._whole_options = self._drawn + 3 + len(caches)
        self._heads = {needs: Runnable(head, model, {}, host.plans) for needs, head in programs.heads.items()}

    async def start(self, step: Step, runs: list[Signal[Run]], has_neighbours: bool) -> None:
        """Add each run as the device is given it. One that fails before that is the last."""
        tokens: dict[Caller, int] = {}
        for sequence, count in zip(step.sequences, map(sub, step.stops, step.pasts)):
            tokens[sequence.owner] = tokens.get(sequence.owner, 0) + count
        job, asker, sizes = _Job(self._lanes, tokens), step.sequences[0].owner, body_sizes(len(step.ids))
        self._caller.isolated = step.sequences[0].is_isolated
        adjustments = inputs.adjustments_of(step, self._vocabulary) or ()
        needs = Needs(bool(adjustments), any(map(_wants_logprobs, step.draws)))
        if needs == PLAIN and len(step.draws) == len(step.ids):
            if (plan := self._whole.ready(sizes)) is not None:
                given = self._given([inputs.table_of(step, *sizes)])
                given.update(_rows(inputs.options_of(step, sizes[0]), self._whole_options))
                await self._submit(job, self._whole, plan, given, self._written, runs)
                return
            # Its plan takes as long to make as the body's, which pays only if others want the loop's time.
            if has_neighbours:
                self._whole.prepare(sizes, asker)
        plan = await self.body.plan(job, sizes, asker, self._quota)
        # Shorter chunks of prompts cost less than other models' room, so this step fails and does not ask for that.
        if len(step.ids) > len(step.sequences):
            self._quota.admit(plan.peak_bytes - self._quota.temporary)
        given = self._given([inputs.table_of(step, *plan.shape.sizes)])
        if await self._submit(job, self.body, plan, given, self._written, runs) and step.draws:
            # The device is busy with the body, so the calls that have come meanwhile can start before the head.
            if has_neighbours:
                await self._lanes.next_round()
            await self._draw(_Job(self._lanes, tokens), step, self._heads[needs], adjustments, runs)

    async def _draw(
        self, job: Job, step: Step, head: Runnable, adjustments: Sequence[Array], runs: list[Signal[Run]]
    ) -> None:
        capacity = _LEAST_ADJUSTMENTS
        while adjustments and capacity < len(adjustments[0]):
            capacity *= 4
        plan = await head.plan(job, (bucket(len(step.draws)), capacity), step.draws[0].owner, self._quota)
        rows, capacity = plan.shape.sizes
        given = self._given([*inputs.options_of(step, rows), *[inputs.repeated(x, capacity) for x in adjustments]])
        await self._submit(job, head, plan, given, {self._drawn}, runs)

    def _given(self, own: list[bytes]) -> dict[int, Any]:
        """A run's inputs: the constants, the states, and then its own."""
        states = self._cache.states()
        return self._constants | dict(enumerate(states, self._drawn)) | _rows(own, self._drawn + len(states))

    async def _submit(
        self,
        job: Job,
        part: Runnable,
        plan: Plan,
        given: dict[int, Any],
        written: set[int],
        runs: list[Signal[Run]],
    ) -> bool:
        """False if the run has failed already."""
        self.peak_bytes = plan.peak_bytes
        if self._memory.device is not None:
            check_placement(plan, written)
        submitted: Signal[bool] = Signal()
        call = Run()
        call.has_drawn = part is not self.body
        call.caller, call.model, call.sized, call.wanted = self._caller, part.model, plan.sized, plan.family.wanted
        call.scalars, call.inputs = part.model.scalars + part.part.scalars(plan.shape.sizes), given
        if len(plan.stages) == 1:
            job.on_submission = lambda: submitted.set(True)

        async def run() -> Run:
            has_run = False
            try:
                if not (self._quota.has_room(plan.peak_bytes) or self._caller.isolated):
                    with self._cache.waiting():
                        await self._memory.wait_for_room([(self._quota, plan.peak_bytes)])
                await self._runner.run(job, plan, (call,))
                has_run = True
            finally:
                if not submitted.done:
                    submitted.set(has_run)
            return call

        runs.append(self._lanes.tasks.start(run()))
        return await submitted


def _rows(given: list[bytes], first: int) -> dict[int, Rows]:
    return {position: [data] for position, data in enumerate(given, first)}


async def finish(runs: list[Signal[Run]]) -> Drawn:
    """Raises what a run did."""
    last = (await finish_all(runs))[-1]
    if not last.has_drawn:
        return Drawn([], [])
    data, end = memoryview(last.data), last.sized.output_bytes[0]
    return Drawn(data[:end].cast("i").tolist(), list(data[end:].cast("f")))
