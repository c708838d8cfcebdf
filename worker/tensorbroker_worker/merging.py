"""Runs the calls that wait for one program as a single call, and gives each caller its own rows."""

import logging
from collections import deque
from collections.abc import Sequence
from operator import attrgetter
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.errors import Error
from tensorbroker_worker.backends.segment import NodeError
from tensorbroker_worker.batches import Batches, batch_size, most_callers, stand_in
from tensorbroker_worker.engine import Engine, Task
from tensorbroker_worker.lanes import Job, Lanes
from tensorbroker_worker.scheduler import Lane, Share
from tensorbroker_worker.session import Session
from tensorbroker_worker.store import Quota, Store, Value
from tensorbroker_worker.tasks import Signal

log = logging.getLogger(__name__)

_UNPARTED_RESULTS = 4
# Larger inputs go straight from each caller's memory to the device, on threads.
_STACKED_ON_LOOP_BYTES = 2**20

Results = dict[int, Value]
_failure, _digest = attrgetter("failure"), attrgetter("digest")


class _Call(NamedTuple):
    session: Session
    task: Task
    job: Job
    asked: float
    # Set by the scheduler, to None; or by the caller that merged this one, to its results if all went well.
    signal: Signal[Results | None]


class Merger:
    def __init__(self, lanes: Lanes, engine: Engine, batches: Batches, store: Store) -> None:
        self._lanes = lanes
        self._engine = engine
        self._batches = batches
        self._store = store
        self._unparted: deque[list[Value]] = deque()
        self._waiting: dict[tuple[Any, ...], dict[Session, _Call]] = {}

    async def run(self, session: Session, job: Job, task: Task) -> Results | None:
        """Wait for a turn, then run with whoever waits for the same. None: the caller is to run alone."""
        terms = task.terms
        if any(map(_failure, task.inputs)):
            return None
        digests = tuple(map(_digest, task.inputs))
        key = (task.program, task.scalars, task.wanted, terms.host_threshold, terms.op_fallback, digests)
        call = _Call(session, task, job, perf_counter(), Signal())
        group = self._waiting.setdefault(key, {})
        group[session] = call
        lane = task.program.lane
        self._lanes.scheduler.ask(session.share, lane, call.signal)
        results = await call.signal
        if group.pop(session, None) is None:
            return results
        size = self._size(session, task, 1 + len(group)) if group and not job.cancelled else 1
        others = self._recruit(group, size - 1)
        for each_call in (call, *others):
            each_call.job.waited(lane, each_call.asked)
        self._lanes.counters.batches[1 + len(others)] += 1
        if not group:
            del self._waiting[key]
        if not others:
            job.granted = lane
            return None

        # From here the run is everyone's, so one caller's cancelling must not stop it.
        session.job = None
        calls = [call, *others]
        each: Sequence[Results | None] = [None] * len(calls)
        try:
            each = await self._run_as_one(calls, size, lane)
        except (Error, MemoryError, NodeError):
            pass  # each caller now runs alone, so only the one at fault fails
        except Exception:
            log.exception("a merged run failed")
        finally:
            session.job = job
            for other, own in zip(others, each[1:]):
                other.signal.set(own)
        return each[0]

    def _size(self, session: Session, task: Task, callers: int) -> int:
        """Of the batch to run now. No caller waits while a new size is tuned."""
        nodes = task.program.graph.nodes
        copied = sum(value.spec.nbytes for value in task.inputs if value.digest is None)
        copied += sum(nodes[index].spec.nbytes for index in task.wanted)
        callers = min(callers, most_callers(copied))
        size, private = batch_size(callers), _private(task)
        if size == 1 or not task.program.heavy:
            return size
        ready = [n for (n, own), program in task.program.batched.items() if own == private and program.planned]
        if size not in ready:
            self._batches.prepare((task.program, size, private), self._prepare(session, task, size))
        return stand_in(callers, [1, *ready])

    async def _prepare(self, asker: Session, task: Task, size: int) -> None:
        job, on_host = Job(self._lanes, [Share(1)]), [value.host is not None for value in task.inputs]
        program = await self._batches.program(task.program, size, _private(task))
        stacked_output = dict(zip(task.program.graph.outputs, program.graph.outputs))
        try:
            await self._engine.plan(
                job, program, tuple(map(stacked_output.__getitem__, task.wanted)), on_host, task.terms
            )
        finally:
            asker.compiles += job.compiles
            program.planned = True  # after a failure too, which a merged run then meets and passes on

    def _recruit(self, group: dict[Session, _Call], room: int) -> list[_Call]:
        withdraw = self._lanes.scheduler.withdraw
        calls: list[_Call] = []
        for session in list(group) if room else ():
            # A caller that the scheduler no longer lists has been cancelled, and is on its way out.
            if len(calls) < room and withdraw(session.share) is not None:
                calls.append(group.pop(session))
        return calls

    async def _run_as_one(self, calls: list[_Call], size: int, lane: Lane) -> list[Results]:
        first = calls[0].task
        program = await self._batches.program(first.program, size, _private(first))
        stacked_output = dict(zip(first.program.graph.outputs, program.graph.outputs))
        read_by_all = [index for index in first.wanted if all(index in call.task.fetch for call in calls)]
        job = Job(self._lanes, [call.session.share for call in calls], lane)
        temporary: list[Value] = []
        each: list[Results] = [{} for _ in calls]
        try:
            inputs = list(first.inputs)
            for position, value in enumerate(inputs):
                if value.digest is None:
                    inputs[position] = await self._stack([call.task.inputs[position] for call in calls], size)
                    temporary.append(inputs[position])
            wanted = tuple([stacked_output[index] for index in first.wanted])
            fetch = [stacked_output[index] for index in read_by_all]
            task = Task(program, inputs, first.scalars, wanted, fetch, first.terms)
            results = await self._engine.attempt(job, task, _SharedQuota(calls, size))
            temporary += results.values()
            first.program.lane = program.lane
            for index in first.wanted:
                rows = self._split(results[stacked_output[index]], len(calls))
                for own, row in zip(each, rows):
                    own[index] = row
        except BaseException:
            temporary += [row for own in each for row in own.values()]
            raise
        finally:
            for value in temporary:
                self._store.discard(value)
        for call in calls:
            call.session.merged_calls += 1
            call.session.record(job)
        return each

    async def _stack(self, values: list[Value], size: int) -> Value:
        # Padding repeats a real caller's input, so it can fail only where that caller would.
        values = values + values[:1] * (size - len(values))
        spec = Spec(values[0].spec.dtype, (size, *values[0].spec.shape))
        arrays = [value.host for value in values if value.host is not None]
        device = self._store.device
        if len(arrays) == size and (
            device is None or spec.nbytes <= _STACKED_ON_LOOP_BYTES or spec.dtype not in device.dtypes
        ):
            return Value(spec, np.array(arrays))
        assert device is not None
        if len(arrays) == size:
            return Value(spec, buffer=await device.transfers.upload(spec, *arrays))
        buffers = [await self._store.on_device(value) for value in values]
        return Value(spec, buffer=device.transfers.stack(buffers, values[0].spec))

    def _split(self, stacked: Value, count: int) -> list[Value]:
        spec = Spec(stacked.spec.dtype, stacked.spec.shape[1:])
        if stacked.host is not None:
            # A row is nearly always read and freed soon. One that lasts gets a copy, so as not to pin the rest.
            self._unparted.append([Value(spec, stacked.host[row, ...]) for row in range(count)])
            for value in self._unparted.popleft() if len(self._unparted) > _UNPARTED_RESULTS else ():
                value.host = None if value.host is None else value.host.copy()
            return self._unparted[-1]
        assert self._store.device is not None and stacked.buffer is not None
        buffers = self._store.device.transfers.split(stacked.buffer, spec, count)
        return [Value(spec, buffer=buffer) for buffer in buffers]


def _private(task: Task) -> tuple[bool, ...]:
    return tuple([value.digest is None for value in task.inputs])


class _SharedQuota(Quota):
    """Admits a merged run only if every caller has room for its part."""

    def __init__(self, calls: list[_Call], size: int) -> None:
        rooms = [q.limit - q.used for call in calls if (q := call.session.quota).limit is not None]
        super().__init__(min(rooms) * size if rooms else None, "a caller")
