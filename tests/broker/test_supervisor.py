"""Whose doing a worker's death is, which decides whether its work is blamed."""

import signal

import pytest

from support.pools import frozen, is_gone, until, with_startup
from tensorbroker_broker.supervision.supervisor import Child


@pytest.fixture
def child(folder):
    child = Child(["wait"], with_startup(folder, "wait", "print(flush=True); time.sleep(60)"), capture=True)
    child.process.stdout.readline()
    yield child
    child.process.kill()
    child.process.wait()


def fate(child):
    child.kill("did not answer")
    child.process.wait()
    return child.killed_from_outside, child.ending()


def test_a_worker_that_runs_and_is_silent_may_hang_in_its_work(child):
    assert fate(child) == (False, "did not answer")


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_frozen_worker_that_someone_kills_just_before_its_timeout_blames_no_work(child, has_ended):
    with frozen(child.process.pid):
        child.process.send_signal(signal.SIGKILL)
        until(lambda: not has_ended or is_gone(child.process.pid))
        assert fate(child) == (True, "crashed (Killed)")
