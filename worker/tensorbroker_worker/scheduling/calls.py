"""A call, which is the unit of waiting and of batching, and whom it is for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.messages.control import Terms
from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling.gathering import Gathering
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.memory import Quota, Value
from tensorbroker_worker.scheduling.programs import Binding, Program
from tensorbroker_worker.scheduling.shares import Share


class Caller:
    """A client, as far as running its calls goes."""

    def __init__(self, share: Share, quota: Quota) -> None:
        self.share = share
        self.quota = quota
        self.isolated = False
        self.dispatches = self.compiles = self.plans = self.repeated_plans = 0
        self.merged_calls = self.ready_calls = 0
        self.fallbacks: Counter[str] = Counter()
        self.exact_sizes: Counter[str] = Counter()

    def record(self, job: Job) -> None:
        self.dispatches += job.dispatches
        if job.plans:
            self.compiles += job.compiles
            self.plans += job.plans
            self.repeated_plans += job.repeated_plans
        for reason, remedy in job.fallbacks:
            if reason not in self.fallbacks:
                self.warn(reason, remedy)
            self.fallbacks[reason] += 1
            job.lanes.counters.fallbacks[reason] += 1

    def warn(self, reason: str, remedy: str) -> None:
        """An op has fallen back for this reason for the first time."""


class Route:
    """What calls must have in common to share a batch, and those that are waiting for one."""

    def __init__(
        self, program: Program, wanted: tuple[int, ...], terms: Terms, merge: bool, own: Sequence[int]
    ) -> None:
        self.program = program
        self.wanted = wanted  # by position among the outputs
        self.terms = terms
        self.merge = merge
        self.own = tuple(own)  # the positions of the inputs that are not published
        self.private = tuple(sorted({*own, *program.varying}))  # those that may differ between callers
        self.unsteady = sorted(set(program.varying).difference(own))  # those that are published, and yet may differ
        self.family: Any = None  # of its plans, when every small input is on the host
        self.waiting: list[Call] = []
        self.turn: Signal[None] | None = None  # that the waiting calls have asked for
        self.submitting = False  # one short batch's slices are not mixed with the next one's
        self.gathering = Gathering()


class Call:
    """An input is a Value, or its bytes. A call ends in `finish` if it `keeps` its results, else in `answer`."""

    keeps = False
    company = 0  # its client's other reads that were under way
    held: Sequence[Value] = ()  # the inputs that are the caller's own tensors
    watched: Sequence[int] = ()  # the positions of the inputs that may be small, and yet not on the host
    fetch: tuple[int, ...] = ()  # the outputs, by position, that are about to be read
    into: Mapping[int, Array] = {}  # the shared memory that some are to be read into
    brought_bytes = 0  # of inputs in shared memory, which count against quotas while it runs
    job: Job | None = None  # while it runs alone
    finished = cancelled = False

    caller: Caller
    route: Route
    binding: Binding
    inputs: list[Any]
    scalars: bytes
    arrival: float

    def needs(self, position: int) -> bool:
        """Can anything still read this output, which it keeps?"""
        return True

    def finish(self, results: Mapping[int, Value]) -> None:
        """With a value for each wanted output, by position. Those that could not be computed hold a failure."""
        raise NotImplementedError

    def answer(self, data: Any, failure: Failure | None = None) -> None:
        """With the bytes of all outputs, or None once the only one is in `into`."""
        raise NotImplementedError

    def fail(self, failure: Failure) -> None:
        if self.keeps:
            self.finish({n: Value(self.binding.outputs[n], failure=failure) for n in self.route.wanted})
        else:
            self.answer(None, failure)
