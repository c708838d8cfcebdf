"""Turns on the host and the device, as the scheduler hands them out."""

import contextlib
import select
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable, Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar, cast

from tensorbroker_protocol.errors import Cancelled, Timeout
from tensorbroker_protocol.messages.control import Obstacle
from tensorbroker_worker.backends.interface import Device, Lane
from tensorbroker_worker.loop.tasks import Signal, Tasks
from tensorbroker_worker.loop.tracing import Trace
from tensorbroker_worker.scheduling.counters import Counters
from tensorbroker_worker.scheduling.shares import Scheduler, Share, weighted_seconds

T = TypeVar("T")

# The loop looks at its sockets at least this often, however much work is ready.
_LOOP_SECONDS = 0.001
# While no other work waits, slices follow one another on their thread, and are charged for this often.
_LONGEST_TURN_SECONDS = 0.05
# Each takes a thread for as long as it lasts, and copies need some of the threads too.
_LONG_OPS_AT_ONCE = 8


@dataclass
class _LongOp:
    stop: Callable[[], None] | None
    started: float
    charged_until: float


class Lanes:
    def __init__(self, tasks: Tasks, device: Device | None) -> None:
        self.op_timeout: float | None = None
        self.long_ops: dict[Job, _LongOp] = {}
        self.tasks = tasks
        self.scheduler: Scheduler[Signal[Any]] = Scheduler(self._least_served_rival)
        self.host_busy = False
        self.deadline = 0.0
        self.loop_shared_until = 0.0  # while a decoder and short batches both want the loop's time
        self.counters = Counters()
        self.traces: dict[Share, Trace] = {}  # of the clients that are being profiled
        self._device = device
        self._next_round: Signal[None] | None = None

    def __contains__(self, lane: object) -> bool:
        """Is this lane free?"""
        if lane is Lane.INLINE:
            return True
        if lane is Lane.HOST:
            return not self.host_busy
        if lane is Lane.LONG:
            return len(self.scheduler.in_long_op) < _LONG_OPS_AT_ONCE
        if lane is Lane.ALONE:
            return not self.host_busy and (self._device is None or self._device.idle())
        return self._device is None or self._device.has_room(cast(Lane, lane))

    def _least_served_rival(self) -> float:
        rivals = () if self._device is None else self._device.rivals()
        return min([job.least_served() for job in rivals]) if rivals else inf

    def begin_round(self) -> None:
        """Until the round ends, work that no one competes with takes its turns without queueing."""
        self.deadline = perf_counter() + _LOOP_SECONDS

    def run(self) -> bool:
        """Do ready work for a short while. True if some is left."""
        self.begin_round()
        if (waited_for := self._next_round) is not None:
            self._next_round = None
            waited_for.set()
        self.tasks.run_ready()
        while self.scheduler.waiting and (turn := self.scheduler.pick(self)) is not None:
            turn.set()
            self.tasks.run_ready()
            if perf_counter() > self.deadline:
                return True
        return self._next_round is not None

    def next_round(self) -> Signal[None]:
        """It is set once the loop has looked at its sockets, and has started the calls that were waiting."""
        self._next_round = self._next_round or Signal()
        return self._next_round

    def review(self) -> None:
        """Charge for long ops while they run, so that their time shows, and stop those that are past the limit."""
        now = perf_counter()
        for job, op in self.long_ops.items():
            job.charge(now - op.charged_until)
            op.charged_until = now
            if op.stop is not None and self.op_timeout is not None and now - op.started > self.op_timeout:
                op.stop()

    def complete(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run one coroutine to its end, where there is no server to drive the loop."""
        signal = self.tasks.start(coroutine)
        while not signal.done:
            if select.select([self.tasks.wake_descriptor], [], [], 0.0001)[0]:
                self.tasks.collect()
            if self._device is not None:
                self._device.poll()
            self.run()
        return signal.result()


class Job:
    """One run, as the backends see it: whose turns it takes, who pays, and what it has done."""

    cancelled = is_trial = False
    seconds = 0.0
    dispatches = compiles = plans = repeated_plans = 0
    fallbacks: tuple[Obstacle, ...] = ()  # one for each op that fell back
    traces: Sequence[Trace] = ()
    model: Hashable = None  # what its calls have in common, if they may share a batch
    on_submission: Callable[[], None] | None = None
    _ticket: Signal[None] | None = None

    def __init__(self, lanes: Lanes, shares: Sequence[Share], granted: Lane | None = None) -> None:
        self.lanes = lanes
        self.shares = shares
        self.granted = granted  # a turn that the job already has
        if lanes.traces:
            self.traces = [lanes.traces[share] for share in set(shares) if share in lanes.traces]

    def trial(self, trace: Trace) -> "Job":
        """A job at the same client's cost, whose kernels are timed in this trace."""
        job = Job(self.lanes, self.shares[:1])
        job.traces, job.is_trial = [trace], True
        return job

    def least_served(self) -> float:
        """The least virtual time among its callers."""
        least: float = min(map(weighted_seconds, self.shares))
        return least

    def has_host_rivals(self) -> bool:
        """Is other work using the host's cores, or waiting for them?"""
        lanes = self.lanes
        waiting = any(lane is Lane.HOST for lane, _ in lanes.scheduler.waiting.values())
        return waiting or lanes.host_busy or bool(lanes.long_ops)

    def submitted(self) -> None:
        """The device has all of the work that it can be given for now."""
        if (tell := self.on_submission) is not None:
            self.on_submission = None
            tell()

    def note(self, stage: str, name: str, start: float, end: float | None = None) -> None:
        for trace in self.traces:
            trace.add(stage, name, start, end)

    def waited(self, lane: Lane, since: float) -> None:
        self.lanes.counters.queue_seconds += (perf_counter() - since) * len(self.shares)
        if self.traces:
            self.note("queue", lane.name.lower(), since)

    async def turn(self, lane: Lane) -> None:
        """Wait until this job may use a lane for one slice. Raises Cancelled."""
        lanes, share = self.lanes, self.shares[0]
        granted, self.granted = self.granted, None
        at_once = lane in lanes and (
            (granted is lane and lanes.scheduler.sole is None)
            or (lane < Lane.ALONE and perf_counter() < lanes.deadline and lanes.scheduler.uncontested(share, lane))
        )
        if not (at_once or self.cancelled):
            signal = self._ticket = Signal()
            lanes.scheduler.ask(share, lane, signal)
            asked = perf_counter()
            if self.is_trial:
                lanes.scheduler.trials.add(signal)
            await signal
            if self.is_trial:
                lanes.scheduler.trials.remove(signal)
            self.waited(lane, asked)
        if self.cancelled:
            raise Cancelled("the work was cancelled")

    @contextlib.asynccontextmanager
    async def alone(self, blame_file: Path, running: bytes) -> AsyncIterator[None]:
        """Have the worker to itself, so that a crash names its cause."""
        try:
            await self.turn(Lane.ALONE)
            blame_file.write_bytes(running)
        except (Cancelled, OSError):
            pass  # the run reports a cancellation, and a crash without the file only goes unblamed
        try:
            yield
        finally:
            if self.lanes.scheduler.sole is self.shares[0]:
                blame_file.unlink(missing_ok=True)
                self.lanes.scheduler.leave()

    async def on_host(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run one slice of long NumPy work."""
        await self.turn(Lane.HOST)
        self.lanes.host_busy = True
        started = perf_counter()
        try:
            return await self.lanes.tasks.compute(function, *arguments)
        finally:
            self.lanes.host_busy = False
            self.charge(perf_counter() - started)

    async def in_slices(self, advance: Callable[[], T | None]) -> T | None:
        """Call `advance`, which does one slice, until it has a result or the turn is over. None in that case."""
        waiting = self.lanes.scheduler.waiting

        def while_alone() -> T | None:
            end = perf_counter() + _LONGEST_TURN_SECONDS
            while (result := advance()) is None and not (waiting or self.cancelled) and perf_counter() < end:
                pass
            return result

        return await self.on_host(while_alone)

    async def at_length(self, name: str, function: Callable[[], T], stop: Callable[[], None] | None = None) -> T:
        """Run one op that cannot be sliced. Calling `stop` must make `function` raise Cancelled."""
        lanes = self.lanes
        await self.turn(Lane.LONG)
        lanes.scheduler.in_long_op.add(self.shares[0])
        op = lanes.long_ops[self] = _LongOp(stop, now := perf_counter(), now)
        try:
            return await lanes.tasks.in_thread(function)
        except Cancelled:
            self.check_op_time(name, perf_counter() - op.started)
            raise
        finally:
            del lanes.long_ops[self]
            lanes.scheduler.in_long_op.remove(self.shares[0])
            self.charge(perf_counter() - op.charged_until)

    def check_op_time(self, name: str, seconds: float) -> None:
        """Raise Timeout if one op may not take this long."""
        if (limit := self.lanes.op_timeout) is not None and seconds > limit:
            raise Timeout(
                f"{name} was stopped, since the pool allows one op {limit:g} s. "
                "Work in smaller pieces, or raise the pool's --op-timeout."
            )

    def charge(self, seconds: float) -> None:
        self.seconds += seconds
        each = seconds / len(self.shares)
        for share in self.shares:
            share.charge(each)

    def cancel(self) -> None:
        self.cancelled = True
        if self._ticket is not None and self.lanes.scheduler.withdraw(self._ticket):
            self._ticket.set()
        if (op := self.lanes.long_ops.get(self)) is not None and op.stop is not None:
            op.stop()
