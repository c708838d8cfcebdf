"""Runs one step: its body, and then its head. The next step may follow once the device has been given both."""

from collections import Counter
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from tensorbroker_protocol.errors import Failure
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.compiler.packing.sampler import Needs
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

    def answer(self, data: Any, failure: Failure | None = None) -> None:
        self.data = bytes(data)


class Steps:
    def __init__(
        self, host: Host, programs: DecoderPrograms, model: Model, constants: Mapping[int, bytes], cache: Cache
    ) -> None:
        self._lanes, self._runner, self._memory = host.lanes, host.runner, host.memory
        self._quota, self._cache = host.memory.quota, cache
        self._constants, self._vocabulary = constants, programs.form.vocabulary
        self._caller = _Worker(Share(1), Quota(None, "a step"))
        self._drawn = len(model.program.inputs)  # the position of the first input that is not the program's
        caches = dict(enumerate(cache.operands, self._drawn + 3))
        self._written = {self._drawn + 1, *caches}
        self.seconds = 0.0  # that the last one's body is expected to take
        self.peak_bytes = 0  # of the last run's temporaries
        self.body = Runnable(programs.body, model, caches, host.plans)
        self._heads = {needs: Runnable(head, model, {}, host.plans) for needs, head in programs.heads.items()}

    async def start(self, step: Step, runs: list[Signal[Run]], has_neighbours: bool) -> None:
        """Add each run as the device is given it. One that fails before that is the last."""
        tokens: Counter[Caller] = Counter()
        for sequence, past, stop in zip(step.sequences, step.pasts, step.stops):
            tokens[sequence.owner] += stop - past
        job, asker = _Job(self._lanes, tokens), step.sequences[0].owner
        self._caller.isolated = step.sequences[0].is_isolated
        plan = await self.body.plan(job, body_sizes(len(step.ids)), asker, self._quota)
        # Shorter chunks of prompts cost less than other models' room, so this step fails and does not ask for that.
        if len(step.ids) > len(step.sequences):
            self._quota.admit(plan.peak_bytes - self._quota.temporary)
        table, self.seconds = inputs.table_of(step, *plan.shape.sizes), plan.seconds()
        if await self._submit(job, self.body, plan, [table], self._written, runs) and step.draws:
            # The device is busy with the body, so the calls that have come meanwhile can start before the head.
            if has_neighbours:
                self._lanes.scheduler.ask(job.shares[0], Lane.INLINE, turn := Signal[None]())
                await turn
            await self._draw(_Job(self._lanes, tokens), step, runs)

    async def _draw(self, job: Job, step: Step, runs: list[Signal[Run]]) -> None:
        adjustments, capacity = inputs.adjustments_of(step, self._vocabulary) or (), _LEAST_ADJUSTMENTS
        while adjustments and capacity < len(adjustments[0]):
            capacity *= 4
        head = self._heads[Needs(bool(adjustments), any(sequence.wants_logprobs for sequence in step.draws))]
        plan = await head.plan(job, (bucket(len(step.draws)), capacity), step.draws[0].owner, self._quota)
        rows, capacity = plan.shape.sizes
        given = [*inputs.options_of(step, rows), *[inputs.repeated(x, capacity) for x in adjustments]]
        await self._submit(job, head, plan, given, {self._drawn}, runs)

    async def _submit(
        self, job: Job, part: Runnable, plan: Plan, given: list[bytes], written: set[int], runs: list[Signal[Run]]
    ) -> bool:
        """False if the run has failed already."""
        states, self.peak_bytes = self._cache.states(), plan.peak_bytes
        if self._memory.device is not None:
            check_placement(plan, written)
        call, submitted = Run(), Signal[bool]()
        call.caller, call.model, call.sized, call.wanted = self._caller, part.model, plan.sized, plan.family.wanted
        call.scalars = part.model.scalars + part.part.scalars(plan.shape.sizes)
        call.inputs = {**self._constants, **dict(enumerate([*states, *[[x] for x in given]], self._drawn))}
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


async def finish(runs: list[Signal[Run]]) -> Drawn:
    """Raises what a run did."""
    _, *heads = await finish_all(runs)
    if not heads:
        return Drawn([], [])
    data, end = memoryview(heads[0].data), heads[0].sized.output_bytes[0]
    return Drawn(data[:end].cast("i").tolist(), list(data[end:].cast("f")))
