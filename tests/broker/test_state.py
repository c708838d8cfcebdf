"""The pool's decisions, without sockets or processes."""

from tensorbroker_broker import events
from tensorbroker_broker.events import KillWorker, StartWorker, TellPeer, TellWorker
from tensorbroker_broker.policy import Policy
from tensorbroker_broker.state import Pool
from tensorbroker_protocol import VERSION, control

CARD = control.Capabilities("card", ("float32",), ())
NUMPY = control.Capabilities("NumPy", ("float32", "float64"), ())


def pool_of(cards, **policy):
    pool = Pool(Policy(**policy), 1, "store", 0)
    pool.handle(
        events.Surveyed(control.Survey(tuple(control.Adapter(n, "card", False) for n in range(cards)), None)), 0
    )
    for name in pool.slots:
        ready(pool, name)
    return pool


def ready(pool, name, now=0):
    return pool.handle(events.WorkerReady(name, 7, name, NUMPY if "cpu" in name else CARD), now)


def hello(pool, peer, backend="auto", require=(), now=0, **terms):
    message = control.Hello(VERSION, peer, 1, "", backend, require, control.Terms(**terms))
    return pool.handle(events.LeaseWanted(peer, message, b"token " + peer), now)


def lease(pool, peer, **options):
    hello(pool, peer, **options)
    (told,) = pool.handle(events.LeaseTaken(b"token " + peer), 0)
    return told.record


def test_each_card_gets_one_worker_and_clients_go_to_the_least_loaded():
    pool = pool_of(2)
    assert [lease(pool, peer).address for peer in (b"a", b"b", b"c")] == ["gpu0", "gpu1", "gpu0"]
    assert pool.handle(events.PeerLeft(b"b"), 1) == [TellWorker("gpu1", control.Revoke(b"token b"))]
    assert lease(pool, b"d").address == "gpu1"


def test_a_requirement_that_no_card_meets_falls_back_with_the_reason():
    given = lease(pool_of(1), b"a", require=("float64",))
    assert given.backend == "cpu"
    assert "card lacks float64" in given.fallback


def test_a_refusal_says_why_each_backend_was_rejected():
    (told,) = hello(pool_of(1), b"a", require=("float128",))
    assert "gpu: card lacks float128" in told.record.failure.message
    assert "cpu: NumPy lacks float128" in told.record.failure.message


def test_the_lower_of_the_clients_and_the_operators_limits_holds():
    pool = pool_of(1, client_memory_limit=100, max_weight=2)
    terms = [hello(pool, b"%d" % n, memory_limit=n or None, weight=n + 1.0)[0].record.terms for n in (0, 50, 500)]
    assert [(t.memory_limit, t.weight) for t in terms] == [(100, 1), (50, 2), (100, 2)]


def test_a_client_waits_for_a_restart_and_then_settles_for_the_cpu():
    pool = pool_of(1)
    assert pool.handle(events.WorkerExited("gpu0", "crashed"), 100) == [StartWorker("gpu0", 0)]
    assert hello(pool, b"a", now=100) == []
    assert pool.handle(events.WorkerExited("gpu0", "crashed"), 101) == []
    assert pool.start_due(102) == [StartWorker("gpu0", 0)]
    (granted,) = pool.handle(events.WorkerExited("gpu0", "crashed"), 103)
    assert granted.worker == "cpu0"
    assert "the worker for card crashed" in pool.members.by_peer[b"a"].fallback


def test_restarts_back_off_and_a_long_life_resets_that():
    pool, now, delays = pool_of(1), 0, []
    for life in (1, 1, 1, 1, 1, 1, 1, 1, 60):
        now += life
        pool.handle(events.WorkerExited("gpu0", "crashed"), now)
        delays.append(pool.slots["gpu0"].due - now)
        now += delays[-1]
        pool.start_due(now)
        ready(pool, "gpu0", now)
    assert delays == [0, 0.125, 0.25, 0.5, 1, 2, 2, 2, 0]


def test_a_silent_worker_is_killed_and_one_that_answers_is_not():
    pool = pool_of(1, stuck_timeout=3)
    actions = []
    for second in range(1, 5):
        actions += pool.handle(events.Tick(), second)
        pool.handle(events.WorkerHeard("cpu0", control.Usage()), second)
    assert [a for a in actions if isinstance(a, KillWorker)] == [KillWorker("gpu0", "did not answer for 3 s")]


def test_only_the_client_that_ran_alone_is_blamed():
    pool = pool_of(1)
    for peer in (b"a", b"b"):
        lease(pool, peer)
    pool.handle(events.WorkerExited("gpu0", "crashed", b"token a"), 20)
    ready(pool, "gpu0", 21)
    assert [lease(pool, peer).blamed for peer in (b"a", b"b", b"a")] == [True, False, False]


def test_a_stop_drains_then_kills_and_admits_no_one():
    pool = pool_of(0)
    assert pool.handle(events.StopWanted(), 1) == [TellWorker("cpu0", control.Drain())]
    assert hello(pool, b"a") == [TellPeer(b"a", control.Exiting(1))]
    assert pool.handle(events.Tick(), 40) == [KillWorker("cpu0", "was stopped with the pool")]
    assert not pool.finished
    assert pool.handle(events.WorkerExited("cpu0", "killed"), 41) == []
    assert pool.finished


def test_a_default_pool_stops_once_its_last_client_has_been_gone_a_while():
    pool = pool_of(0, idle_exit=10)
    lease(pool, b"a", backend="cpu")
    pool.handle(events.PeerLeft(b"a"), 100)
    pool.handle(events.Tick(), 109)
    assert pool.stopping_since is None
    pool.handle(events.Tick(), 110)
    assert pool.stopping_since == 110
