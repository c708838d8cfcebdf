"""Clients that share a model share its queue. Here they do so in one process, where the order of answers shows."""

from math import inf
from time import perf_counter
from types import SimpleNamespace

import pytest

from support.pools import until
from tensorbroker_protocol.messages.control import Terms
from tensorbroker_protocol.ops.graph import pack_structure
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.backends.numpy.backend import NumpyBackend
from tensorbroker_worker.loop.tasks import Tasks
from tensorbroker_worker.loop.tracing import Trace
from tensorbroker_worker.scheduling.batcher import Batcher
from tensorbroker_worker.scheduling.calls import Call, Caller
from tensorbroker_worker.scheduling.lanes import Job, Lanes
from tensorbroker_worker.scheduling.memory import Memory, Quota
from tensorbroker_worker.scheduling.meters import Meter
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.programs import Programs
from tensorbroker_worker.scheduling.shares import HEAD_START_SECONDS, Share

NEGATE = pack_structure([("input", ("float32", ((0,),)), ()), ("negative", (), (0,))], [1], [("size", 0, 0)])


class Worker:
    def __init__(self):
        tasks = Tasks()
        self.lanes = Lanes(tasks, None)
        self.memory = memory = Memory(
            tasks, NumpyBackend(SimpleNamespace(tasks=tasks, memory_limit=2**30)), None, 2**30
        )
        self.programs = Programs(memory)
        self.batcher = Batcher(self.lanes, memory, self.programs)
        self.model = Model(self.lanes.complete(self.programs.define(NEGATE)), {}, b"", True, Terms())
        self.answered = []

    def submit(self, caller, length, timeout=inf):
        program, call = self.model.program, Call()
        self.lanes.complete(self.programs.analyse(program, (length,)))
        call.caller, call.model, call.sized, call.wanted = (
            caller,
            self.model,
            program.at((length,)),
            program.all_outputs,
        )
        call.inputs, call.scalars, call.arrival = {0: bytes(4 * length)}, b"", perf_counter()
        call.deadline, call.answer = (
            call.arrival + timeout,
            lambda data, failure=None: self.answered.append(failure or caller),
        )
        self.batcher.submit(call)

    def next_batch(self):
        def answered():
            self.batcher.step()
            self.lanes.tasks.take_finished()
            self.lanes.run()
            return list(self.answered)

        self.answered.clear()
        return until(answered, seconds=5)


def caller(served=0.0):
    share = Share(1)
    share.charge(served)
    return Caller(share, Quota(None, ""))


@pytest.mark.parametrize(("length", "timeout"), [(8, inf), (1, inf), (8, 60)], ids=["alike", "unlike", "timed"])
def test_a_light_client_goes_before_a_flood_of_the_same_model(length, timeout):
    worker, flood, light = Worker(), caller(served=1), caller()
    for _ in range(200):
        worker.submit(flood, 8, timeout)
    worker.submit(light, length, timeout)
    worker.model.slowness = 2e5  # so that only a few calls at a time would end within the timeout
    worker.model.program.at((8,)).seconds = (1e-5, 1e-4)
    assert light in worker.next_batch()


def test_a_packed_batch_is_bounded_by_its_tokens_and_not_by_its_callers():
    worker, one = Worker(), caller()
    for number in range(300):
        worker.submit(one, 2 + number % 7)
    assert len(worker.next_batch()) == one.packed_calls == 300
    for length in range(5000, 5005):
        worker.submit(one, length)
    worker.batcher.step()
    assert worker.lanes.counters.batches[3] == 1


def test_a_models_meter_has_the_calls_that_ran_and_those_that_were_late_or_cancelled():
    worker, one = Worker(), caller()
    meter = worker.model.meter = Meter(b"", 0)
    for timeout in (inf, -1, inf, inf):
        worker.submit(one, 8, timeout)
    worker.batcher.cancel(worker.model.waiting[-1])
    until(lambda: one in worker.next_batch())
    counts = meter.take()
    assert (counts.latency.count, counts.started, counts.batch_size.mean) == (4, 2, 2)
    assert counts.errors_by_reason() == {"timeout": 1, "cancelled": 1, "memory": 0, "other": 0}


def test_a_packed_batch_is_bounded_by_its_time():
    worker, one = Worker(), caller()
    for number in range(20):
        worker.submit(one, 2 + number % 2)
        worker.model.program.at((2 + number % 2,)).seconds = (1e-4, 1e-3)
    worker.next_batch()
    assert max(worker.lanes.counters.batches) == 6


def test_a_program_forgets_its_oldest_sizes_and_still_serves_them():
    worker, one = Worker(), caller()
    for length in [*range(2, 1500), 2]:
        worker.submit(one, length)
    assert len(worker.model.program.by_sizes) < 1400
    while worker.model.waiting:
        assert set(worker.next_batch()) == {one}


def test_a_newcomer_to_a_busy_model_cannot_spend_the_time_for_which_it_was_away():
    worker, old, new = Worker(), caller(served=100), caller()
    worker.lanes.scheduler.uncontested(old.share, Lane.DEVICE)
    for client in (old, new):
        worker.submit(client, 8)
    worker.next_batch()
    assert new.share.weighted_seconds - new.share.seconds == pytest.approx(100 - HEAD_START_SECONDS)


@pytest.mark.parametrize("together", [False, True])
def test_a_client_that_waits_for_room_in_its_own_quota_holds_up_no_other(together):
    worker, full, other = Worker(), caller(), caller()
    worker.submit(other, 8)
    worker.next_batch()
    full.quota.limit, amounts = 2**20, [(full.quota, 2**20)]
    worker.lanes.complete(worker.memory.reserve(amounts, lambda: False))
    worker.submit(full, 8)
    if not together:
        worker.batcher.step()
    worker.submit(other, 8)
    assert worker.next_batch() == [other]
    worker.memory.give_back(amounts)
    assert worker.next_batch() == [full]


def test_an_isolated_run_can_wait_for_a_tiling_that_another_client_is_timing():
    lanes = Lanes(Tasks(), None)
    isolated, other = Job(lanes, [Share(1)]), Job(lanes, [Share(1)])
    lanes.complete(isolated.turn(Lane.ALONE))
    trial, run = (lanes.tasks.start(job.turn(Lane.DEVICE)) for job in (other.trial(Trace()), other))
    lanes.run()
    lanes.run()
    assert (trial.done, run.done) == (True, False)
