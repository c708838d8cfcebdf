"""A decoder lets other models' short batches end before its step, and never waits for long ones."""

from math import inf

from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.backends.queue import Queue
from tensorbroker_worker.loop.tasks import Tasks
from tensorbroker_worker.scheduling.sequences.neighbours import Neighbours


class Still(Queue):
    def _ended(self):
        return ()


def test_a_step_waits_only_for_batches_shorter_than_itself_and_runs_ahead_again_once_they_stop():
    queue, tasks, slices = Still(0, 0, model_streams=3), Tasks(), []
    for seconds in (0.0003, 0.02, inf):
        slices.append(queue.begin(None, Lane.MODELS, print))
        slices[-1].expected_seconds = seconds
    neighbours = Neighbours(queue)

    def step():
        started = tasks.start(neighbours.let_finish(0.001))
        tasks.run_ready()
        return started

    assert not neighbours.are_busy
    first = step()
    assert neighbours.are_busy and not first.done
    queue.drop(slices[0])
    slices[0].set()
    tasks.run_ready()
    assert first.done
    assert [step().done and neighbours.are_busy for _ in range(9)] == [True] * 7 + [False] * 2
