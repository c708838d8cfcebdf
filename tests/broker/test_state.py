"""The pool's decisions, without sockets or processes."""

import random

import pytest

from tensorbroker_broker.pool import events
from tensorbroker_broker.pool.events import KillWorker, StartWorker, TellPeer, TellWorker
from tensorbroker_broker.pool.policy import Policy
from tensorbroker_broker.pool.state import Pool
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.status import LeaseUsage
from tensorbroker_protocol.version import VERSION

CARD = control.Capabilities("card", ("float32",), (), "wgpu")
NUMPY = control.Capabilities("NumPy", ("float32", "float64"), (), "numpy")


def pool_of(cards, **policy):
    pool = Pool(Policy(**policy), 1, "store", 0)
    pool.handle(
        events.Surveyed(control.Survey(tuple(control.Adapter(n, "card", False) for n in range(cards)), None)), 0
    )
    for name in pool.workers:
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


def test_the_least_loaded_worker_is_found_however_clients_come_and_go():
    pool, rng, placed = pool_of(5), random.Random(0), {}
    for number in range(500):
        for peer in rng.sample(list(placed), min(len(placed), rng.choice([0, 0, 0, 1, 2]))):
            pool.handle(events.PeerLeft(peer), 0)
            del placed[peer]
        loads = {f"gpu{n}": list(placed.values()).count(f"gpu{n}") for n in range(5)}
        placed[b"%d" % number] = chosen = lease(pool, b"%d" % number, backend=rng.choice(["auto", "gpu"])).address
        assert loads[chosen] == min(loads.values())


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
        delays.append(pool.workers["gpu0"].due - now)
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


def join(pool, peer, cards=1, now=0, host="rack"):
    adapters = tuple(control.Adapter(n, "card", False) for n in range(cards))
    return pool.handle(events.HostJoined(peer, control.Join(VERSION, host, adapters, 0)), now)


def test_two_commands_on_one_host_get_a_name_each_and_leave_apart():
    pool = pool_of(0)
    assert join(pool, b"first", cards=2)[1:] == [StartWorker("rack/gpu0", 0), StartWorker("rack/gpu1", 1)]
    assert join(pool, b"second")[1:] == [StartWorker("rack/gpu2", 0)]
    pool.handle(events.PeerLeft(b"first"), 1)
    assert list(pool.workers) == ["cpu0", "rack/gpu2"]


def test_a_client_whose_host_falls_silent_during_its_hello_is_placed_elsewhere():
    pool = pool_of(0, stuck_timeout=2)
    join(pool, b"host")
    ready(pool, "rack/gpu0")
    assert hello(pool, b"a")[0].worker == "rack/gpu0"
    for second in (1, 2, 3):
        pool.handle(events.WorkerHeard("cpu0", control.Usage()), second)
        actions = pool.handle(events.Tick(), second)
    assert events.DropHost(("rack/gpu0",), "host rack did not answer for 2 s") in actions
    assert actions[-1] == TellWorker("cpu0", control.Grant(b"token a", control.Terms()))
    assert pool.handle(events.HostHeard(b"host"), 4) == [TellPeer(b"host", control.Exiting(1))]


def test_after_a_restart_clients_wait_for_the_gpus_to_join_again():
    pool = pool_of(0, join_grace=2)
    assert hello(pool, b"a", now=1) == []
    for peer in (b"first", b"second"):
        join(pool, peer, now=1)
    assert not any(isinstance(action.record, control.Grant) for action in ready(pool, "rack/gpu0", 3))
    assert ready(pool, "rack/gpu1", 3)[-1] == TellWorker("rack/gpu0", control.Grant(b"token a", control.Terms()))
    # One that joins later holds no one up.
    join(pool, b"third", now=9)
    assert hello(pool, b"b", now=9)[0].worker == "rack/gpu1"


def test_a_client_that_comes_back_on_a_new_connection_ends_its_old_lease_and_no_other_key_can():
    pool, message = pool_of(0), control.Hello(VERSION, b"id", 1, "", "cpu", (), control.Terms())
    alice, bob = control.Principal(b"a", "alice"), control.Principal(b"b", "bob")
    pool.handle(events.LeaseWanted(b"old", message, b"1", alice), 0)
    assert len(pool.handle(events.LeaseWanted(b"other", message, b"2", bob), 0)) == 1
    assert pool.handle(events.LeaseWanted(b"new", message, b"3", alice), 0)[0].record == control.Revoke(b"1")
    assert list(pool.members.by_peer) == [b"other", b"new"]


def test_a_keys_own_limit_replaces_the_general_one():
    policy, asked = Policy(client_memory_limit=100), control.Terms()
    grants = [policy.grant(b"", asked, control.Principal(b"a", "alice", own)) for own in (None, 500)]
    assert [(g.terms.memory_limit, g.principal.memory_limit) for g in grants] == [(None, 100), (None, 500)]


def test_past_the_limit_on_clients_only_newcomers_are_refused():
    pool = pool_of(0, max_clients=2)
    for peer in (b"a", b"b", b"a"):
        assert lease(pool, peer, backend="cpu").address == "cpu0"
    assert "limit of 2 clients" in hello(pool, b"c")[0].record.failure.message
    pool.handle(events.PeerLeft(b"b"), 0)
    assert lease(pool, b"c").address == "cpu0"


def test_a_host_with_too_many_workers_or_an_unprintable_name_is_refused():
    pool = pool_of(0)
    assert "at most 2000 workers" in join(pool, b"a", cards=2000)[0].record.failure.message
    assert "printable" in join(pool, b"a", host="\x1b[2J")[0].record.failure.message
    assert (pool.hosts, list(pool.workers)) == ({}, ["cpu0"])


def advised(pool, peer, beside=None, backend="auto", unreachable=(), now=0):
    """The lease of a client that takes advice, or the refusal."""
    terms, token = control.Terms(), b"token " + peer
    message = control.Hello(VERSION, peer, 1, "", backend, (), terms, "", beside is None, beside, unreachable)
    told = pool.handle(events.LeaseWanted(peer, message, token), now)
    return (pool.handle(events.LeaseTaken(token), now) or told)[-1].record


def report(pool, now, busy, held=0):
    """Each of these clients has taken so much of each second on its worker, and all but one were waiting."""
    for worker in pool.workers.values():
        own = {peer: busy.get(peer, 0) for peer in worker.peers}
        leases = [LeaseUsage(b"token " + peer, 0, held, now * bool(t), now * t) for peer, t in own.items()]
        total = now * sum(own.values())
        waiting = total * max(0, sum(map(bool, own.values())) - 1)
        usage = control.Usage(busy_seconds=total, queue_seconds=waiting, leases=tuple(leases))
        pool.handle(events.WorkerHeard(worker.name, usage), now)


def advice(actions):
    return {action[0]: action.record for action in actions if isinstance(action[-1], control.Advice)}


def test_newcomers_go_by_load_before_the_number_of_clients():
    pool = pool_of(2)
    lease(pool, b"busy")
    report(pool, 1, {b"busy": 1})
    assert {lease(pool, b"idle %d" % n).address for n in range(10)} == {"gpu1"}
    report(pool, 2, {b"busy": 1})
    assert lease(pool, b"new").address == "gpu1"
    # A crowd that no report has shown yet does not all land on one worker.
    assert {lease(pool, b"crowd %d" % n).address for n in range(40)} == {"gpu0", "gpu1"}


def test_further_leases_are_on_other_workers_of_the_same_backend():
    pool = pool_of(3)
    for peer in (b"x", b"y"):
        lease(pool, peer)
    first = advised(pool, b"a")
    assert (first.address, first.workers) == ("gpu2", 3)
    assert advised(pool, b"a2", beside=b"a", unreachable=("gpu0",)).address == "gpu1"
    assert advised(pool, b"a3", beside=b"a").address == "gpu0"
    assert advised(pool, b"a4", beside=b"a").backend == "gpu"
    assert advised(pool, b"c", backend="cpu").workers == 1


def test_further_leases_take_no_clients_place():
    pool = pool_of(3, max_clients=2)
    given = [advised(pool, b"a"), *[advised(pool, b"%d" % n, beside=b"a") for n in range(3)], advised(pool, b"b")]
    assert [isinstance(record, control.Lease) for record in given] == [True, True, True, False, True]


def test_those_who_take_advice_hear_when_their_workers_change():
    pool = pool_of(2)
    for peer, backend in ((b"gpu", "auto"), (b"cpu", "cpu")):
        advised(pool, peer, backend=backend)
    lease(pool, b"plain")
    assert advice(pool.handle(events.WorkerExited("gpu1", "crashed"), 20)) == {b"gpu": control.Advice(1)}
    assert advice(pool.handle(events.Tick(), 21)) == {}
    assert advice(ready(pool, "gpu1", 22)) == {b"gpu": control.Advice(2)}


@pytest.mark.parametrize(
    ("clients", "share", "held", "movers"),
    [(8, 1 / 8, 0, 4), (8, 0.001, 0, 4), (2, 0.5, 0, 1), (1, 1, 0, 0), (8, 0, 0, 0), (8, 1 / 8, 2**21, 0)],
    ids=["saturated", "light", "two", "alone", "idle", "holding"],
)
def test_clients_at_work_that_hold_little_move_until_the_pool_is_even(clients, share, held, movers):
    pool, busy = pool_of(1), {b"%d" % n: share for n in range(clients)}
    for peer in busy:
        advised(pool, peer)
    join(pool, b"host", now=1)
    ready(pool, "rack/gpu0", 1)
    moved = []
    for now in range(2, 60):
        report(pool, now, busy, held)
        for peer, told in advice(pool.handle(events.Tick(), now)).items():
            assert told.move
            moved.append(advised(pool, peer, now=now).address)
        pool.handle(events.HostHeard(b"host"), now)
    assert moved == ["rack/gpu0"] * movers
