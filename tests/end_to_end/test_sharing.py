"""Quotas, shares and cancellation: no client can take another's memory or time."""

import os
import signal
import threading

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.crowd import at_once, is_waiting
from support.pools import frozen, start_python, until, usage
from tensorbroker_protocol.messages.compute import CREDIT_BYTES


def test_one_clients_greed_fails_that_client_only(serve, backend):
    address = serve("--memory-limit", "64MiB").address
    with tb.connect(address, backend=backend, host_threshold=0) as b, tb.connect(address, backend=backend):
        held = tb.asarray([1, 2, 3], device=b.device) + 0
        tb.eval(held)
        for greedy in (lambda: tb.ones(2**25) + 1, lambda: tb.asarray(np.ones(2**25, "float32"))):
            with pytest.raises(tb.OutOfMemory, match=r"needs 128 MiB.*memory_limit of 64 MiB"):
                tb.eval(greedy())
        assert int(held.sum()) == 6
        assert float((tb.ones(2**20) + 1).sum()) == 2**21


@pytest.mark.parametrize(("own", "operators"), [("4MiB", "1GiB"), ("1GiB", "4MiB")])
def test_the_lower_quota_holds_and_freeing_makes_room(serve, backend, own, operators):
    with tb.connect(serve("--client-memory-limit", operators).address, backend=backend, memory_limit=own):
        first = tb.ones(3 * 2**18) + 1
        tb.eval(first)
        second = tb.ones(3 * 2**18) + 2
        with pytest.raises(tb.OutOfMemory, match="this client has 3 MiB in use of a memory_limit of 4 MiB"):
            second.numpy()
        del first
        assert (second.numpy() == 3).all()


def test_pooled_buffers_and_unused_published_copies_go_before_anyone_fails(serve, wgsl_backend):
    address = serve("--memory-limit", "64MiB").address
    with tb.connect(address, backend=wgsl_backend) as client:
        pid = client.worker.pid
        tb.eval(tb.publish("idle", np.ones(6 * 2**20, "float32")) + 1)
        until(lambda: tuple(usage(address, pid))[2:5] == (24 * 2**20,) * 3)
        tb.eval(kept := tb.ones(14 * 2**20) + 1)
        until(lambda: tuple(usage(address, pid))[2:5] == (kept.nbytes, 0, 0))


def chain(client, steps):
    """Queued work of a millisecond or more for each step. Every element stays 1 / size."""
    size = {"cpu": 512, "software": 64, "gpu": 4096}[client.backend]
    x = mean = tb.full((size, size), 1 / size, device=client.device) + 0
    for _ in range(steps):
        x = x @ mean
    return x


def test_a_heavier_client_finishes_the_same_work_first(pool, backend):
    address, finished = pool.address, []
    with tb.connect(address, backend=backend, weight=10) as heavy, tb.connect(address, backend=backend) as light:
        tb.eval(chain(heavy, 200), chain(light, 100))  # so that neither is held up by planning
        # The light client has less to do, so it would win with an equal share.
        work = {"light": chain(light, 100), "heavy": chain(heavy, 200)}
        futures = at_once([light, heavy], lambda n, _: (tb.eval([*work.values()][n]), finished.append([*work][n])))
    assert [future.exception() for future in futures] == [None, None]
    assert finished == ["heavy", "light"]


def test_a_small_request_overtakes_a_long_one(pool, backend):
    address = pool.address
    with tb.connect(address, backend=backend) as flood, tb.connect(address, backend=backend, host_threshold=0):
        tb.eval(chain(flood, 2), tb.ones(5000) + 1)
        long, short, finished = chain(flood, 250), [tb.ones(5000) + n for n in range(10)], []
        thread = threading.Thread(target=lambda: (tb.eval(long), finished.append("long")))
        thread.start()
        until(lambda: is_waiting(flood) or finished)
        for tensor in short:
            tb.eval(tensor)
        finished.append("short")
        thread.join()
    assert finished == ["short", "long"]


def test_a_models_calls_go_between_the_slices_of_a_long_op(pool, wgsl_backend):
    options, size = {"backend": wgsl_backend, "host_threshold": 0}, 2048 if wgsl_backend == "software" else 20_000
    with tb.connect(pool.address, **options) as flood, tb.connect(pool.address, **options):
        weights, x = tb.publish("between slices", np.eye(64, dtype="float32") * 2), np.ones((1, 64), "float32")
        same((model := tb.compile(lambda x: x @ weights))(x), x * 2)
        tb.eval(large := tb.ones((size, size), device=flood.device) + 1)
        tb.eval(large @ large)  # so that it is not held up by planning
        answered, thread = 0, threading.Thread(target=tb.eval, args=(large @ large,))
        thread.start()
        while thread.is_alive():
            same(model(x), x * 2)
            answered += 1
    assert answered >= 10


@pytest.mark.parametrize("how", ["timeout", "Ctrl-C"])
def test_giving_up_drops_queued_work_and_leaves_the_client_usable(pool, wgsl_backend, how):
    with tb.connect(pool.address, backend=wgsl_backend, host_threshold=0) as client:
        x = chain(client, 200)
        with frozen(client.worker.pid), pytest.raises(tb.Timeout if how == "timeout" else KeyboardInterrupt):
            if how == "Ctrl-C":
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            x.numpy(timeout=0.2 if how == "timeout" else None)
        same(tb.asarray([1, 2]) + 1, [2, 3])
        assert client.stats().dispatches < 100
        assert float(x[0, 0]) == 1 / len(x)


def test_a_producer_that_never_reads_is_slowed(serve):
    with tb.connect(serve().address, backend="cpu") as client:
        sent = []

        def produce():
            for _ in range(200):
                tb.asarray(np.ones(2**18, "float32"))
                sent.append(2**20)

        producer = threading.Thread(target=produce)
        with frozen(client.worker.pid):
            producer.start()
            until(lambda: sum(sent) >= CREDIT_BYTES - 2**23)
            producer.join(0.5)
            assert sum(sent) <= CREDIT_BYTES + 2**23
        producer.join()
        assert len(sent) == 200


def test_a_client_that_stops_reading_harms_no_one(serve):
    address = serve().address
    code = """
    import signal
    from tensorbroker_protocol.host import linux
    def refuse(*_): raise OSError
    linux.create_sealed_memory = refuse
    tb.connect(sys.argv[1], backend="cpu")
    import threading
    def read():
        while True:
            (tb.ones(2**21) + 1).numpy()
    for _ in range(8):
        threading.Thread(target=read).start()
    (tb.ones(2**21) + 1).numpy()
    print()
    """
    stalled = start_python(code, address)
    stalled.stdout.readline()
    with tb.connect(address, backend="cpu", recover=False, timeout=20):
        with frozen(stalled.pid):
            for number in range(200):
                assert int(tb.asarray(number) + 1) == number + 1
            stalled.kill()
        stalled.communicate()
        assert float(tb.ones(2**20).sum()) == 2**20
