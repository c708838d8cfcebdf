"""Limits hold for what processes really take."""

import re
from pathlib import Path

import numpy as np
import pytest
import zmq

import tensorbroker as tb
from support.arrays import same
from support.pools import run_python, until, usage
from tensorbroker_protocol.messages import compute, control, objects

MIB = 2**20
PEAK = "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) // 1024)"


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) // 1024


@pytest.mark.parametrize("flag", ["--client-memory-limit", "--memory-limit"])
def test_a_read_past_the_limit_reserves_nothing(serve, backend, flag):
    code = """
    from tensorbroker_protocol.host import linux
    create, sizes = linux.create_sealed_memory, []
    linux.create_sealed_memory = lambda name, size: sizes.append(size) or create(name, min(size, 2**24))
    tb.connect(sys.argv[1], backend=sys.argv[2])
    x = np.arange(12_000, dtype="float32")
    for differences in (lambda x: tb.asarray(x)[:, None] - x, tb.compile(lambda x: x[:, None] - x)):
        try:
            differences(x).numpy()
        except tb.OutOfMemory:
            print(max(sizes) <= 2**24)
    """
    assert run_python(code, serve(flag, "16MiB").address, backend).split() == ["True", "True"]


def test_a_stream_of_host_arrays_does_not_pile_up(pool, backend):
    code = f"""
    tb.connect(sys.argv[1], backend=sys.argv[2])
    total = tb.zeros(10**6)
    for number in range(300):
        total += np.full(10**6, number, "float32")
    assert (total.numpy() == 299 * 150).all()
    {PEAK}
    """
    assert int(run_python(code, pool.address, backend)) <= 350


@pytest.mark.parametrize(
    "work",
    [
        lambda: tb.fft.rfft(tb.ones(8), n=3_000_017),
        lambda: tb.argmax(tb.broadcast_to(tb.arange(10_000.0), (15_000, 10_000))),
        lambda: tb.linalg.qr(tb.ones((2000, 2000))),
        lambda: tb.searchsorted(tb.broadcast_to(tb.ones(1), (10**8,)), tb.ones(2)),
        lambda: (x := tb.broadcast_to(tb.ones(1, dtype="float16"), (8, 10**7))) @ x.T,
        lambda: (x := tb.broadcast_to(tb.ones(1), (2, 4, 10**7))) @ x[0].T,
    ],
    ids=["fft", "argmax", "qr", "searchsorted", "float16 product", "product"],
)
def test_scratch_memory_is_within_twice_the_limit_or_refused(serve, work):
    with tb.connect(serve("--no-gpu", "--memory-limit", "64MiB").address, backend="cpu") as client:
        before = peak_mib(client.worker.pid)
        try:
            tb.eval(work())
        except tb.OutOfMemory as error:
            assert "memory_limit of 64 MiB" in str(error)
        assert peak_mib(client.worker.pid) - before <= 128


@pytest.mark.long_only
def test_programs_that_are_no_longer_kept_still_run(serve):
    def adding(count):
        def add(x):
            for _ in range(count):
                x = x + 1
            return x

        return tb.compile(add)

    with tb.connect(serve("--no-gpu", "--memory-limit", "128MiB").address, backend="cpu") as client:
        before, functions = peak_mib(client.worker.pid), {n: adding(n) for n in range(7500, 7520)}
        for count in (*functions, 7500):
            same(functions[count](np.zeros(2, "int32")), np.full(2, count, "int32"))
        assert peak_mib(client.worker.pid) - before <= 192
        assert client.stats().repeated_plans == 1


def test_published_copies_give_way_and_come_back(serve, backend):
    address = serve("--memory-limit", "128MiB").address
    with tb.connect(address, backend=backend, memory_limit="16MiB") as publisher:
        held = [tb.publish(f"w{n}", np.full(MIB, n, "float32")) for n in range(31)]
        total = tb.compile(lambda x: x + held[0][:2000] + held[1][:2000])
        for _ in range(2):
            assert [float(w.max()) for w in held] == list(range(31))
            with tb.connect(address, backend=backend):
                tb.eval(own := tb.ones(24 * MIB) + 1)
                until(lambda: usage(address, publisher.worker.pid).published_bytes <= 32 * MIB)
                same(held[2], np.full(MIB, 2, "float32"))
                del own
            same(total(np.ones(2000, "float32")), np.full(2000, 2, "float32"))


def test_a_hopeless_request_evicts_nothing(serve):
    address = serve("--no-gpu", "--memory-limit", "64MiB").address
    with tb.connect(address, backend="cpu") as client:
        tb.eval(_held := tb.publish("w", np.ones(MIB, "float32")))
        with pytest.raises(tb.OutOfMemory):
            tb.eval(tb.ones(32 * MIB) + 1)
        tb.eval(_marker := tb.ones(MIB) + 1)
        until(lambda: usage(address, client.worker.pid).bytes == 8 * MIB)


@pytest.mark.parametrize("flag", ["--store-limit", "--key-store-limit"])
def test_publishing_stops_at_the_operators_limit(serve, folder, flag):
    with tb.connect(serve("--no-gpu", flag, "10MiB").address, backend="cpu"):
        first, second, third = (np.full(MIB, n, "float32") for n in range(3))
        tb.publish("first", first)
        tb.publish("again", {"first": first, "second": second})
        with pytest.raises(tb.OutOfMemory, match=f"needs 4 MiB, but the store has 8 MiB in use of a {flag} of 10"):
            tb.publish("third", third)
        assert len(list(Path(folder).glob("pool.objects/*.safetensors"))) == 2
        assert tb.published() == ["again", "first"]
        tb.unpublish("again")
        same(tb.publish("third", third), third)


@pytest.mark.long_only
def test_a_very_wide_op_works(cpu):
    count = 140_000
    makers = (tb.asarray, tb.arange(count).__getitem__, tb.asarray(1).__mul__)
    same(tb.stack([makers[n % 3](n) for n in range(count)]), np.arange(count))


def test_a_message_of_many_frames_is_refused(serve):
    with tb.connect(address := serve("--no-gpu").address, backend="cpu") as client:
        for target, codec in (
            (address, control.FROM_BROKER),
            (f"{address}.store", objects.FROM_STORE),
            (client.worker.address, compute.FROM_WORKER),
        ):
            with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
                socket.connect(target)
                socket.send_multipart([b"\x90"] * 1000)
                assert socket.poll(30_000)
                assert "at most one raw frame" in codec.decode(socket.recv())[0].failure.message
        assert int(tb.asarray(1) + 1) == 2
