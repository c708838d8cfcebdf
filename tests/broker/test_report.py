"""What the pool's state says about itself, without sockets or processes."""

import pytest

from tensorbroker_broker.pool import events, placement
from tensorbroker_broker.pool.policy import Policy
from tensorbroker_broker.pool.state import Pool
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.status import LeaseUsage, Load, Usage
from tensorbroker_protocol.version import VERSION

TOKEN = b"a secret token"
READY = events.WorkerReady("cpu0", 7, "address", control.Capabilities("NumPy", (), (), "numpy"))


@pytest.fixture
def pool():
    pool = Pool(Policy(), 1, "store", 0)
    pool.start_due(0)
    return pool


def serving(pool, program=""):
    pool.handle(READY, 0)
    hello = control.Hello(VERSION, b"id", 5, "", "cpu", (), control.Terms(), program)
    pool.handle(events.LeaseWanted(b"peer", hello, TOKEN), 0)


def hear(pool, now, requests):
    lease = LeaseUsage(TOKEN, 2, 64, requests, requests / 100)
    pool.handle(events.WorkerHeard("cpu0", Usage(requests=requests, leases=(lease,))), now)


def test_backends_are_described_without_starting_one(pool):
    def states():
        return [row.state for row in pool.status().backends]

    assert states() == ["starting"] * 3
    pool.handle(READY, 0)
    pool.handle(events.Surveyed(control.Survey((control.Adapter(0, "llvmpipe", True),), None)), 0)
    assert states() == ["unavailable", "on demand", "available"]
    assert pool.status().backends[0].reason == "the only adapter is llvmpipe, a software renderer"
    assert pool.start_due(1) == []


def test_a_client_is_shown_with_its_rates_and_without_its_token(pool):
    serving(pool, "x" * 1000)
    hear(pool, 1, 10)
    hear(pool, 3, 50)
    (client,) = pool.status().clients
    assert (client.program, client.tensors, client.bytes, client.requests_per_second) == ("x" * 128, 2, 64, 20)
    assert client.busy == pytest.approx(0.2)
    assert TOKEN not in control.FROM_BROKER.encode([pool.status()])


def test_reports_that_come_at_once_give_no_wild_rate(pool):
    serving(pool)
    for now, requests in ((1, 10), (4.999, 40), (5, 50)):
        hear(pool, now, requests)
    assert pool.status().workers[0].load.requests_per_second == pytest.approx(10)


def test_a_restart_keeps_its_cause_and_starts_the_rates_afresh(pool):
    serving(pool)
    hear(pool, 1, 500)
    pool.handle(events.WorkerExited("cpu0", "crashed"), 2)
    (worker,) = pool.status().workers
    assert (worker.restarts, worker.last_exit, worker.load) == (1, "crashed", Load())
    pool.handle(READY, 3)
    hear(pool, 4, 5)
    assert pool.status().workers[0].load.requests_per_second == 5


def test_a_crash_has_a_time_and_loses_neither_counts_nor_idle_clients(pool):
    serving(pool, "idle.py")
    pool.handle(events.LeaseTaken(TOKEN), 0)
    pool.handle(events.WorkerHeard("cpu0", Usage(requests=5, batches=(1, 2))), 1)
    pool.handle(events.WorkerExited("cpu0", "crashed"), 2)
    pool.handle(READY, 3)
    pool.handle(events.WorkerHeard("cpu0", Usage(requests=1, batches=(1,))), 9)
    (worker,), (client,) = pool.status().workers, pool.status().clients
    assert (worker.seconds_since_exit, worker.usage.requests, worker.usage.batches) == (7, 6, (2, 2))
    assert (client.program, client.worker) == ("idle.py", "")


def test_a_worker_that_does_not_answer_is_silent_and_has_no_rates(pool):
    serving(pool)
    hear(pool, 1, 10)
    for now in range(2, 6):
        assert pool.status().workers[0].state == "ready"
        pool.handle(events.Tick(), now)
    (worker,), (client,) = pool.status().workers, pool.status().clients
    assert (worker.state, worker.load, client.requests_per_second) == ("silent", Load(), 0)
    hear(pool, 6, 10)
    assert pool.status().workers[0].state == "ready"


@pytest.mark.parametrize("wanted_at", [None, "ready", "retiring"])
def test_a_software_worker_that_only_an_inquiry_started_is_not_shown_and_ends(pool, wanted_at):
    def want_if(state):
        if wanted_at == state:
            hello = control.Hello(VERSION, b"id", 5, "", "software", (), control.Terms())
            pool.handle(events.LeaseWanted(b"peer", hello, TOKEN), 1)

    pool.handle(READY, 0)
    pool.handle(events.Surveyed(control.Survey((control.Adapter(0, "llvmpipe", True),), None)), 0)
    assert pool.handle(events.BackendsWanted(b"asker"), 0) == [events.StartWorker("software0", 0)]
    answer = pool.handle(READY._replace(worker="software0"), 1)[-1]
    assert answer.record.backends[1].capabilities is not None
    assert ([w.name for w in pool.status().workers], pool.status().backends[1].state) == (["cpu0"], "on demand")
    want_if("ready")
    ends = events.KillWorker("software0", "was not needed") in pool.handle(events.Tick(), 7)
    assert ends == (wanted_at != "ready")
    if ends:
        want_if("retiring")
        actions = pool.handle(events.WorkerExited("software0", "was not needed"), 7)
        assert actions == ([events.StartWorker("software0", 0)] if wanted_at else [])
    shown = [(w.name, w.restarts, w.last_exit) for w in pool.status().workers[1:]]
    assert shown == ([("software0", 0, "")] if wanted_at else [])


def test_under_no_gpu_each_remedy_says_to_drop_it(pool):
    pool.handle(events.Surveyed(control.Survey((), placement.NO_GPU)), 0)
    assert ["without --no-gpu" in row.remedy for row in pool.status().backends] == [True, True, False]
