"""No op can hold a worker. Each of these would take minutes."""

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from support.arrays import close, same
from support.pools import kill, start_python, status, until

ENDLESS = {
    "product": "tb.broadcast_to(tb.asarray(0.5), (2048, 2**22)) @ tb.broadcast_to(tb.asarray(0.5), (2**22, 2048))",
    "integers": "(x := tb.broadcast_to(tb.asarray(2**40), (256, 2**23))) @ x.T",
    "reduction": "tb.max(tb.broadcast_to(tb.arange(1000.0), (2**30, 1000)))",
    "routine": "tb.linalg.svdvals(tb.random.uniform(size=(9000, 9000)))",
}


def busy_seconds(address):
    return sum(worker.usage.busy_seconds for worker in status(address).workers if worker.usage)


def helpers_of(client):
    return psutil.Process(client.worker.pid).children()


def is_idle(client):
    processes = [psutil.Process(client.worker.pid), *helpers_of(client)]
    try:
        return all(process.cpu_percent(0.2) < 20 for process in processes)
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("op", ENDLESS)
def test_small_work_goes_on_beside_it_and_it_ends_with_its_owner(serve, op):
    address = serve("--no-gpu", "--stuck-timeout", "3").address
    hog = start_python(f"tb.connect(sys.argv[1], backend='cpu'); tb.eval({ENDLESS[op]})", address)
    try:
        with tb.connect(address, backend="cpu", timeout=20) as client:
            until(lambda: busy_seconds(address) > 3.5, 60)
            for size in (4, 600, 2000):
                same(tb.ones((size, size)) @ tb.ones((size, 300)), np.full((size, 300), size, "float32"))
            close(tb.linalg.det(tb.eye(700) * 1.001), np.float32(1.001**700), rtol=1e-4)
            assert hog.poll() is None
            assert "1" in [helper.environ().get("OPENBLAS_NUM_THREADS") for helper in helpers_of(client)]
            hog.kill()
            until(lambda: is_idle(client), 10)
            assert client.stats().recoveries == 0
    finally:
        hog.kill()
        hog.communicate()


@pytest.mark.parametrize("op", ENDLESS)
def test_it_stops_when_its_owner_gives_up_or_at_the_operators_limit(serve, op):
    with tb.connect(serve("--no-gpu", "--op-timeout", "2").address, backend="cpu") as client:
        endless, other = eval(ENDLESS[op]), tb.arange(3) + 1
        with pytest.raises(tb.Timeout, match=r"no result within 0\.5 s"):
            endless.numpy(timeout=0.5)
        until(lambda: is_idle(client), 10)
        with pytest.raises(tb.Timeout, match=r"was stopped, since the pool allows one op 2 s.*--op-timeout"):
            tb.eval(endless, other)
        until(lambda: is_idle(client), 10)
        same(other, [1, 2, 3])
        assert client.stats().recoveries == 0


def test_each_stops_at_the_operators_limit_on_pytorch_too(serve):
    pytest.importorskip("torch")
    with tb.connect(serve("--no-gpu", "--engine", "torch", "--op-timeout", "0.5").address, backend="cpu") as client:
        for text in (ENDLESS | {"routine": "tb.linalg.svdvals(tb.eye(6000) + 1)"}).values():
            with pytest.raises(
                tb.Timeout, match=r"(matmul|reduce|svdvals) was stopped, since the pool allows one op 0\.5 s"
            ):
                tb.eval(eval(text))
        until(lambda: is_idle(client), 10)
        assert (client.engine, client.stats().recoveries, client.stats().fallbacks) == ("torch", 0, {})


def test_a_batch_stops_once_all_of_its_callers_have_given_up(serve):
    with tb.connect(serve("--no-gpu").address, backend="cpu", timeout=1) as client:
        endless = tb.compile(lambda x: tb.max(tb.broadcast_to(x, (2**30, 1000))))
        with pytest.raises(tb.Timeout):
            tb.eval(*[endless(np.full(1000, n, "float32")) for n in range(4)])
        until(lambda: is_idle(client), 10)


def test_a_helper_gives_right_values_and_errors_and_may_be_killed(serve):
    with tb.connect(serve("--no-gpu").address, backend="cpu") as client:
        a = np.random.default_rng(0).normal(size=(600, 600))
        x = tb.asarray(a)
        close(tb.linalg.solve(x.T[::-1], x[:, :2]), np.linalg.solve(a.T[::-1], a[:, :2]), rtol=1e-6)
        (helper,) = helpers_of(client)
        kill(helper.pid)
        with pytest.raises(np.linalg.LinAlgError):
            tb.linalg.cholesky(x).numpy()
        row = tb.arange(1000, dtype="int32")[::-1]
        same(tb.sum(tb.broadcast_to(row, (2**20, 1000)), axis=0, dtype="int32"), row.numpy() * 2**20)


def test_a_long_kernel_runs_in_parts(wgsl):
    count = 2**14 if wgsl.backend == "gpu" else 2**10
    x = tb.asarray(values := np.random.default_rng(0).integers(-2, 3, (count, count // 2 + 1)).astype("float32"))
    tb.eval(x, y := x.T[:, : count // 2 + 3] + 0)
    before = wgsl.stats().dispatches
    tb.eval(product := x @ y)
    assert wgsl.stats().dispatches - before > 2
    rows = np.r_[:count:37, count - 1]
    same(product[rows], values[rows] @ values.T[:, : count // 2 + 3])


def test_a_long_kernel_stops_at_the_operators_limit(serve, wgsl_backend):
    with tb.connect(serve("--op-timeout", "0.2").address, backend=wgsl_backend) as client:
        size = 2**14 if wgsl_backend == "gpu" else 2**11
        x = tb.broadcast_to(tb.arange(4.0 * size), (size, 4 * size))
        with pytest.raises(tb.Timeout, match=r"matmul \S+ was stopped"):
            tb.eval(x @ x.T)
        assert float(tb.ones(5000).sum()) == 5000
        assert (client.stats().recoveries, client.stats().fallbacks) == (0, {})
