"""Handles, stateless calls and their timeouts."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same, sample
from support.crowd import clients
from support.pools import status, until, usage, with_startup
from support.raw_sessions import raw_session
from tensorbroker_protocol.host import sockets
from tensorbroker_protocol.messages import compute
from tensorbroker_protocol.messages.compute import Bind, Call, Done, Wait
from tensorbroker_protocol.ops.graph import pack_structure
from tensorbroker_worker.scheduling.deadlines import most_in_time, triage

NEGATE = Bind(1, pack_structure([("input", ("float32", (2,)), ()), ("negative", (), (0,))], [1]), merge=True)
encode = compute.TO_WORKER.encode


def pair(n):
    return np.float32([n, n + 1])


def test_the_calls_of_one_message_share_a_batch_and_their_answers_share_a_message(pool, backend, monkeypatch):
    messages, receive = [], sockets.Link.receive

    def noted(link, seconds):
        messages.append(frames := receive(link, seconds))
        return frames

    calls = [Call(n, 1, (pair(n).tobytes(),)) for n in range(1, 9)]
    with raw_session(pool, backend) as ask:
        ask(encode([NEGATE, Wait(1)]))
        monkeypatch.setattr(sockets.Link, "receive", noted)
        ask(encode(calls))
        assert compute.FROM_WORKER.decode(messages[0][0]) == [Done(n, (-pair(n)).tobytes()) for n in range(1, 9)]
        assert ask(encode([compute.Inspect(9)])).merged_calls == 8


def test_a_call_whose_time_has_run_out_is_refused_and_not_computed(pool, backend):
    with raw_session(pool, backend) as ask:
        assert ask(encode([NEGATE, Call(1, 1, (pair(1).tobytes(),), timeout=60)])).data == (-pair(1)).tobytes()
        before = ask(encode([compute.Inspect(2)]))
        assert ask(encode([Call(3, 1, (pair(1).tobytes(),), timeout=0)])).failure.kind == "Timeout"
        assert ask(encode([compute.Inspect(4)])).ready_calls == before.ready_calls


def waiting(**calls):
    return [SimpleNamespace(name=name, arrival=times[0], deadline=times[1]) for name, times in calls.items()]


def names(calls):
    return " ".join(call.name for call in calls)


def test_under_overload_calls_with_time_left_go_first_and_hopeless_ones_are_refused():
    calls = waiting(over=(8, 9), short=(9.05, 10.05), old=(9.2, 10.2), newer=(9.4, 10.4), new=(9.9, 10.9))
    served, refused = triage([*calls, *waiting(patient=(9.95, float("inf")))], now=10, least_seconds=0.1)
    assert (names(served), names(refused)) == ("new patient newer old", "over short")


def test_a_call_is_tried_against_the_estimate_when_no_other_needs_the_device():
    served, refused = triage(waiting(only=(10, 11)), now=10, least_seconds=30)
    assert (names(served), refused) == ("only", [])


@pytest.mark.parametrize(("left", "count"), [(0.01, 1), (0.3, 2), (0.75, 6), (1.3, 12), (9, 20)])
def test_a_batch_takes_no_more_calls_than_can_end_in_time(left, count):
    calls = waiting(**{str(n): (0, 10 + left + n) for n in range(20)})
    assert most_in_time(calls, now=10, seconds=lambda size: size / 10) == count


def test_a_call_is_as_long_with_many_weights_as_with_one(client, monkeypatch):
    def sent(count):
        weights = tb.publish("many", {str(n): np.full(8, n, "float32") for n in range(count)})
        model, sizes = tb.compile(lambda x: sum(weights.values(), x)), []
        for _ in range(3):
            model(np.ones(8, "float32")).numpy()
        with monkeypatch.context() as patch:
            patch.setattr(compute.TO_WORKER, "encode", lambda records: sizes.append(x := encode(records)) or x)
            same(model(np.ones(8, "float32")), np.full(8, 1 + sum(range(count)), "float32"))
        return [len(m) for m in sizes if isinstance(compute.TO_WORKER.decode(m)[0], Call)]

    assert sent(100) == sent(1) != []


def test_more_programs_than_handles_each_give_their_own_result(client):
    x = tb.asarray(np.arange(2000, dtype="float32"))
    for _ in range(2):
        for n in range(1, compute.MAX_HANDLES + 20):
            assert float(x[n]) == n


def test_a_handle_does_not_keep_weights_that_the_client_has_dropped(serve, backend, folder):
    code = "from tensorbroker_worker.serving import published; published._IDLE_TICKS = 1"
    pool = serve(env=with_startup(folder, "tensorbroker_worker", code))
    with tb.connect(pool.address, backend=backend) as client:
        weights, model = tb.publish("dropped", sample((512, 512))), tb.compile(tb.matmul)
        same(model(sample((1, 512)), weights), sample((1, 512)) @ sample((512, 512)))
        until(lambda: usage(pool.address, client.worker.pid).published_bytes == 2**20)
        tb.unpublish("dropped")
        del weights
        until(lambda: not status(pool.address).published)
        until(lambda: usage(pool.address, client.worker.pid).published_bytes == 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_work_that_fits_alone_waits_for_the_temporaries_of_others(serve, backend, compiled):
    def through_8_mib(x):
        return (x @ x.T) @ x

    def call(client):
        x, function = np.ones((1425, 8), "float32"), tb.compile(through_8_mib) if compiled else through_8_mib
        for _ in range(4):
            same(function(tb.asarray(x, device=client.device)), x * 1425 * 8)

    pool = serve("--memory-limit", "16MiB")
    with clients(pool.address, 4, backend=backend, recover=False) as crowd, ThreadPoolExecutor(4) as threads:
        list(threads.map(call, crowd))


def test_weights_that_fit_alone_wait_for_the_temporaries_of_others(serve, backend):
    def keep_busy(client):
        x = tb.asarray(np.ones((2850, 8), "float32"), device=client.device)
        while not done.is_set():
            tb.eval((x @ x.T) @ x)

    pool, done = serve("--memory-limit", "64MiB"), threading.Event()
    with clients(pool.address, 4, backend=backend, recover=False) as crowd, ThreadPoolExecutor(3) as threads:
        busy = [threads.submit(keep_busy, client) for client in crowd[1:]]
        try:
            for n in range(2):
                weights = tb.publish("late", np.full((6000, 1024), n, "float32"), device=crowd[0].device)
                same(weights[0, :2] + 1, np.float32([n + 1] * 2))
        finally:
            done.set()
    assert [future.exception() for future in busy] == [None] * 3


def test_sizes_that_overflow_a_known_programs_formulas_still_give_the_result(pool, backend):
    nodes = [("input", ("float32", ((3,), (3,))), ()), ("matmul", (), (0, 0))]
    formulas = [("size", 0, 0), ("size", 1, 0), ("multiply", (1,), -1), ("add", (0,), (2,))]
    x = np.float32([[1, 2, 3], [4, 5, 6], [7, 8, 9]])
    with raw_session(pool, backend) as ask:
        ask(encode([Bind(1, pack_structure(nodes, [1], formulas), merge=True), Wait(1)]))
        for base in (4, 2**47):
            assert ask(encode([Call(2, 1, (x.tobytes(),), (base + 3, base))])).data == (x @ x).tobytes()


def test_a_client_that_cancels_and_is_gone_before_the_answer_harms_no_other(serve, folder, monkeypatch):
    # A peer's departure races with its last messages. Here no batch starts, and a Cancelled finds its peer gone.
    code = (
        "from tensorbroker_protocol.host import sockets as s; "
        "s.reply = lambda r, p, h, f=None, reply=s.reply: b'Cancelled' not in h and reply(r, p, h, f); "
        "from tensorbroker_worker.scheduling.batcher import Batcher; Batcher.step = lambda self: self.due.clear()"
    )
    pool = serve("--no-gpu", env=with_startup(folder, "tensorbroker_worker", code))
    with raw_session(pool, "cpu") as other, raw_session(pool, "cpu") as ask:
        (worker,) = status(pool.address).workers
        other(encode([compute.Upload(1, "uint8", (2,), b"ok"), Wait(1)]))
        ask(encode([compute.Upload(1, "uint8", (4096,), bytes(4096)), Wait(1)]))
        until(lambda: usage(pool.address, worker.pid).bytes == 4098)
        with monkeypatch.context() as patch:
            patch.setattr(sockets.Link, "receive", lambda *_: [compute.FROM_WORKER.encode([compute.Pong()])])
            ask(encode([NEGATE, compute.Run(1, (pair(1).tobytes(),), (7,)), Call(2, 1, (7,))]))
            ask(encode([compute.Cancel(2)]))
        until(lambda: usage(pool.address, worker.pid).bytes == 2)
        assert other(encode([compute.Read(2, 1)])).data == b"ok"
