"""A call, which is the unit of waiting and of batching, and whom it is for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.memory import Quota, Value
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.programs import SizedProgram
from tensorbroker_worker.scheduling.shares import Share


class Caller:
    """A client, as far as running its calls goes."""

    def __init__(self, share: Share, quota: Quota) -> None:
        self.share = share
        self.quota = quota
        self.isolated = False
        self.dispatches = self.compiles = self.plans = self.repeated_plans = 0
        self.merged_calls = self.packed_calls = self.ready_calls = 0
        self.generated_tokens = self.reused_tokens = self.preemptions = self.cache_bytes = 0
        self.fallbacks: Counter[str] = Counter()
        self.exact_sizes: Counter[str] = Counter()
        self.unpacked: Counter[str] = Counter()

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


class Call:
    """It ends in `finish` if it `keeps` its results as tensors, and else in `answer`."""

    keeps = False
    held: Sequence[Value] = ()  # the inputs that are the caller's own tensors
    fetch: tuple[int, ...] = ()  # the outputs, by position, that are about to be read
    into: Mapping[int, Array] = {}  # the shared memory that some are to be read into
    shared_bytes = 0  # of inputs in shared memory, which count against quotas while it runs
    deadline = inf
    job: Job | None = None  # while it runs alone
    finished = cancelled = False

    caller: Caller
    model: Model
    sized: SizedProgram
    inputs: dict[int, Any]  # by position, for each that is not a weight: a Value, or else its bytes
    wanted: tuple[int, ...]  # the positions of the outputs to compute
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
        """Before it has run."""
        if self.model.meter is not None:
            self.model.meter.count_end(self.arrival, failure)
        if self.keeps:
            self.finish({n: Value(self.sized.outputs[n], failure=failure) for n in self.wanted})
        else:
            self.answer(None, failure)
