"""Clients go on with the right values after their worker or broker dies."""

import os
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.crowd import is_waiting
from support.pools import frozen, kill, status, until, with_startup


class State:
    """Tensors of every provenance."""

    def __init__(self):
        self.small = tb.asarray([1.0, 2.0])
        self.large = tb.asarray(np.arange(2**17, dtype="float32"))
        self.weights = tb.publish("weights", np.float32([10, 20]))
        self.derived = tb.compile(lambda x: x * 2 + 1)(self.large + 1)
        self.view = self.derived[:2]
        self.view += self.weights
        tb.eval(self.small, self.derived)
        self.pending = self.small * self.view

    def check(self):
        same(self.pending + self.weights, np.float32([23, 70]))
        same((self.derived - self.large * 2)[:4], np.float32([13, 23, 3, 3]))


def test_a_killed_worker_costs_only_a_delay(serve, backend):
    with tb.connect(serve().address, backend=backend, host_threshold=0) as client:
        state = State()
        for deaths in (1, 2):
            kill(client.worker.pid)
            state.check()
            assert (client.backend, client.stats().recoveries) == (backend, deaths)


@pytest.mark.parametrize("size", [2, 50_000])
@pytest.mark.parametrize("recover", [True, False])
@pytest.mark.long_only("on_torch", "on_wgpu")
def test_a_read_that_is_pending_at_the_kill(serve, backend, recover, size):
    with tb.connect(serve().address, backend=backend, recover=recover) as client, ThreadPoolExecutor() as threads:
        pid, x = client.worker.pid, tb.ones(size) + 1
        with frozen(pid):
            read = threads.submit(x.numpy)
            until(lambda: is_waiting(client))
            kill(pid)
        if recover:
            assert (read.result() == 2).all()
        else:
            assert isinstance(read.exception(), tb.WorkerLost)
        same(tb.asarray([1, 2]) + 1, [2, 3])


def test_a_frozen_worker_is_replaced(serve):
    with tb.connect(serve("--stuck-timeout", "2").address, backend="cpu") as client:
        state, pid = State(), client.worker.pid
        os.kill(pid, signal.SIGSTOP)
        state.check()
        assert client.worker.pid != pid


def test_a_busy_worker_is_not_taken_for_a_frozen_one(serve):
    with tb.connect(serve("--stuck-timeout", "2").address, backend="cpu", recover=False):
        x = tb.ones((1200, 1200), dtype="int64") + 0  # NumPy has no fast kernel for integers
        assert int((x @ x @ x)[0, 0]) == 1200**2


def test_a_lost_device_is_replaced(serve, folder, wgsl_backend):
    lose = """
    import signal
    def lose(*_):
        import gc, wgpu
        next(x for x in gc.get_objects() if isinstance(x, wgpu.GPUDevice)).destroy()
        open(os.environ["LOST"], "w").close()
    signal.signal(signal.SIGUSR1, lose)
    import gc; gc.freeze = lambda: None
    """
    env = with_startup(folder, "--adapter", lose) | {"LOST": f"{folder}/lost"}
    with tb.connect(serve(env=env).address, backend=wgsl_backend, host_threshold=0) as client:
        state, pid = State(), client.worker.pid
        os.kill(pid, signal.SIGUSR1)
        until(Path(folder, "lost").exists)
        state.check()
        assert client.worker.pid != pid


def test_clients_move_to_the_cpu_if_the_gpu_stays_away(serve, folder):
    # The probe presents its adapter as a card, and no worker starts on it once the file exists.
    code = f"""
    if "probe" in sys.orig_argv:
        from tensorbroker_worker.backends.wgpu.runtime import native
        native.is_software = lambda adapter: False
    elif "--adapter" in sys.orig_argv and os.path.exists("{folder}/gone"):
        os._exit(1)
    """
    with tb.connect(serve(env=with_startup(folder, "tensorbroker_worker", code)).address) as client:
        state = State()
        assert client.backend == "gpu"
        Path(folder, "gone").touch()
        for worker in status(client._session.connection.leases.address).workers:
            if worker.backend == "gpu" and worker.pid:
                kill(worker.pid)
        with pytest.warns(tb.FallbackWarning, match="exited with code 1"):
            state.check()
        assert client.backend == "cpu"


@pytest.mark.long_only("on_torch", "on_wgpu")
def test_a_killed_broker_costs_only_a_delay(serve, backend):
    pool = serve()
    with tb.connect(pool.address, backend=backend, host_threshold=0):
        state = State()
        pool.kill()
        pool.start()
        state.check()


def test_a_local_pool_restarts_its_broker():
    with tb.LocalPool() as pool, tb.connect(pool.address, backend="cpu"):
        state = State()
        kill(status(pool.address).pid)
        state.check()


def test_work_that_kills_workers_fails_for_its_owner_only(serve, folder):
    poison = "import numpy; numpy.atanh = lambda x: os._exit(1)"
    address = serve(env=with_startup(folder, "serve", poison)).address
    with tb.connect(address, backend="cpu") as owner, tb.connect(address, backend="cpu"):
        bystander = State()
        healthy = tb.ones(3, device=owner.device) + 1
        tb.eval(healthy)
        fatal = tb.atanh(healthy)
        for _ in range(2):
            with pytest.raises(tb.WorkerLost, match="killed a worker while it ran alone"):
                fatal.numpy()
        bystander.check()
        same(healthy + 1, np.full(3, 3, "float32"))
    assert max(worker.restarts for worker in status(address).workers) == 2


def harmed_thrice(serve, folder, harm, prelude=""):
    """A pool whose first three workers meet this harm in the middle of an atanh."""
    code = f"""
    import numpy, signal
    def atanh(x, usual=numpy.atanh):
        if len([name for name in os.listdir("{folder}") if name.startswith("harmed")]) < 3:
            open(f"{folder}/harmed{{os.getpid()}}", "w").close()
            {harm}
        return usual(x)
    numpy.atanh = atanh
{prelude}"""
    return serve("--stuck-timeout", "2", "--no-gpu", env=with_startup(folder, "serve", code))


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM", "SIGINT", "SIGSTOP"])
def test_a_signal_from_outside_during_a_replay_condemns_no_one(serve, folder, name):
    pool = harmed_thrice(serve, folder, f"os.kill(os.getpid(), signal.{name}); time.sleep(60)")
    with tb.connect(pool.address, backend="cpu") as client:
        same(tb.atanh(tb.zeros(3)), np.zeros(3, "float32"))
        assert client.stats().recoveries == 3


KERNEL_COUNTS_KILLS = """
if "tensorbroker_broker" in sys.orig_argv:
    import glob, tensorbroker_protocol.host.linux as linux
    linux.out_of_memory_kills = lambda: len(glob.glob(os.path.dirname(__file__) + "/harmed*"))
"""


@pytest.mark.parametrize(
    ("harm", "prelude"),
    [("time.sleep(60)", ""), ("os.kill(os.getpid(), signal.SIGKILL)", KERNEL_COUNTS_KILLS)],
    ids=["a hang", "no memory"],
)
def test_work_is_blamed_for_a_hang_and_for_the_kernels_kill(serve, folder, harm, prelude):
    pool = harmed_thrice(serve, folder, harm, prelude)
    with tb.connect(pool.address, backend="cpu"), pytest.raises(tb.WorkerLost, match="killed a worker"):
        tb.atanh(tb.zeros(3)).numpy()


def test_lineage_stays_bounded_however_long_a_program_runs(serve):
    step = tb.compile(lambda x, batch: x + batch)
    with tb.connect(serve().address, backend="cpu") as client:
        x = tb.zeros(20_000)
        tracemalloc.start()
        for _ in range(8000):  # 640 MB of inputs
            x = step(x, np.ones(20_000, "float32"))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 200e6
        tb.eval(x)
        kill(client.worker.pid)
        same(x, np.full(20_000, 8000, "float32"))
