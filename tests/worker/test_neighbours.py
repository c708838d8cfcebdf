"""Beside other models' short batches, a decoder's steps are spaced out, and start while a batch is on the card."""

from types import SimpleNamespace

import pytest

from tensorbroker_worker.backends import queue
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.backends.queue import Queue
from tensorbroker_worker.loop.tasks import Tasks
from tensorbroker_worker.scheduling.lanes import Lanes
from tensorbroker_worker.scheduling.sequences import neighbours


class Loop(Queue):
    """A worker's loop and a card, whose clock moves only when it is told to. Times are in microseconds."""

    def __init__(self):
        super().__init__(0, 0, model_streams=3)
        self.now, self.lanes = 10**6, Lanes(Tasks(), None)
        device = SimpleNamespace(last_batch_time=lambda: self.last_batch_time, short_batches=self.short_batches)
        self.neighbours = neighbours.Neighbours(self.lanes, device)

    def _ended(self):
        return ()

    def start_batch(self, takes=300):
        self.batch = self.begin(None, Lane.MODELS, print)
        self.batch.expected_seconds = takes / 1e6
        self.lanes.run()

    def end_batch(self, after=300):
        self.now += after
        self.drop(self.batch)
        self.batch.set()
        self.lanes.tasks.run_ready()

    def idle_for(self, time):
        self.now += time
        self.lanes.run()

    def next_step(self, last_took=300):
        """The last step is started, and the next one waits."""
        began, self.now = self.now, self.now + last_took
        self.neighbours.note_start(began / 1e6)
        step = self.lanes.tasks.start(self.neighbours.let_go_first())
        self.lanes.run()
        return step


@pytest.fixture
def loop(monkeypatch):
    loop = Loop()
    for module in (neighbours, queue):
        monkeypatch.setattr(module, "perf_counter", lambda: loop.now / 1e6)
    loop.neighbours._due = loop.now / 1e6  # so that no step is late
    return loop


def test_a_decoder_that_is_alone_never_waits(loop):
    assert all(loop.next_step().done for _ in range(5))
    assert not loop.neighbours.are_busy


@pytest.mark.parametrize(("takes", "batches"), [(100, 2), (200, 4), (300, 5), (900, 3)])
def test_while_calls_keep_coming_a_step_starts_behind_the_first_batch_after_its_time(loop, takes, batches):
    """That time is seven times what a step takes to start, and at most 1.8 ms. A batch starts every 350 us."""

    loop.start_batch()
    step, started = loop.next_step(takes), 0
    while not step.done:
        loop.end_batch()
        loop.idle_for(50)
        assert not step.done
        loop.start_batch()
        started += 1
    assert started == batches


def test_a_step_does_not_follow_the_last_at_once_behind_the_same_batch(loop):
    loop.start_batch()
    first = loop.lanes.tasks.start(loop.neighbours.let_go_first())
    loop.lanes.run()
    assert first.done
    assert not loop.next_step().done


def test_a_step_starts_early_once_the_callers_have_gone(loop):
    loop.start_batch()
    step = loop.next_step()
    loop.end_batch()
    loop.idle_for(450)
    assert not step.done
    loop.idle_for(100)
    assert step.done
    assert loop.next_step().done


def test_a_step_does_not_wait_for_a_long_batch(loop):
    loop.start_batch(takes=20_000)
    step = loop.next_step()
    loop.idle_for(250)
    assert step.done
