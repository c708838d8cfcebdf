"""A real Ray cluster. Ray looks for outside addresses, so test_ray.py runs this file in a network namespace."""

import os
import socket
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

import tensorbroker as tb
from support.pages import ROOT, python_blocks
from support.pools import command_json, is_gone, kill, run_python, start_python, until
from tensorbroker.ray import start_pool
from tensorbroker_protocol.host import keys
from tensorbroker_protocol.host.cuda import uuid_of

# Ray's defaults take longer to give a node up.
QUICK = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}


@pytest.fixture(scope="module")
def cluster(private_home):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run test_ray.py, and not this file"
    made = Cluster(shutdown_at_exit=False)
    made.add_node(num_cpus=0, include_dashboard=False, node_ip_address="127.0.0.1", _system_config=QUICK)
    ray.init(address=made.address, _node_ip_address="127.0.0.1")
    yield made
    ray.shutdown()  # the nodes end with the namespace, which is quicker than asking each


def add_node(cluster, gpus="", **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", gpus)
        return cluster.add_node(node_ip_address="127.0.0.1", num_gpus=len(gpus.split()), **options)


def raylet_of(node):
    return node.all_processes["raylet"][0].process.pid


def destroy(cluster, node):
    doomed = [process.pid for process in psutil.Process(raylet_of(node)).children(recursive=True)]
    cluster.remove_node(node, allow_graceful=False)
    until(lambda: all(map(is_gone, doomed)))


def ancestors(pid):
    return [process.pid for process in psutil.Process(pid).parents()]


def status(pool):
    return command_json("status", env=pool.environment)


def leftovers():
    """The namespace shows only this test's processes."""
    commands = [" ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])]
    processes = [line for line in commands if "-m tensorbroker_" in line or line.startswith("ray::Lender")]
    return processes + list(Path(os.environ["TMPDIR"]).glob("tensorbroker-*"))


def test_values_stay_right_when_a_node_an_actor_or_the_broker_dies(cluster):
    nodes = {raylet_of(node): node for node in (add_node(cluster), add_node(cluster))}
    with start_pool() as pool, pool.connect(backend="cpu") as client:
        step = tb.publish("step", np.arange(1, 100_001))
        total = tb.asarray(np.full(100_000, 7))

        def add_and_check(times):
            nonlocal total
            total += step
            tb.eval(total)
            assert np.array_equal((total * 2).numpy(), 14 + 2 * times * np.arange(1, 100_001))
            assert client.stats().recoveries == times - 1

        add_and_check(1)
        (home,) = set(nodes).intersection(ancestors(client.worker.pid))
        destroy(cluster, nodes.pop(home))
        add_and_check(2)
        assert set(nodes) <= set(ancestors(client.worker.pid))

        worker = client.worker.pid
        kill(ancestors(worker)[0])
        until(lambda: is_gone(worker))
        add_and_check(3)

        worker = client.worker.pid
        kill(status(pool)["pid"])
        until(lambda: is_gone(worker))
        add_and_check(4)
    until(lambda: not leftovers() and ray.available_resources().get("CPU") == 1)


def test_tasks_and_actors_connect_and_strangers_do_not(cluster, folder):
    @ray.remote(num_cpus=0)
    def scale(pool, factor):
        with pool, pool.connect(backend="cpu"):
            return (tb.lookup("w") * factor).tolist()

    @ray.remote(num_cpus=0)
    class Summer:
        def total(self):
            return int(tb.sum(tb.lookup("w")))

    with start_pool(memory_limit="8MiB", store=folder) as pool, pool.connect(backend="cpu"):
        tb.publish("w", np.array([1, 2, 3]))
        summer = Summer.options(runtime_env={"env_vars": pool.environment}).remote()
        assert ray.get([scale.remote(pool, 5), summer.total.remote()]) == [[5, 10, 15], 6]
        ray.kill(summer)
        with pytest.raises(tb.OutOfMemory):
            tb.eval(tb.arange(2**22) + 1)
        secret, server_key = pool.environment["TENSORBROKER_KEY"], pool.environment["TENSORBROKER_SERVER_KEY"]
        with pytest.raises(tb.AuthError, match="refuses this key"):
            tb.connect(pool.address, key=keys.to_text(keys.SECRET, keys.new_secret()), server_key=server_key)
        shown = [repr(pool), *(str(process.info["cmdline"]) for process in psutil.process_iter(["cmdline"]))]
        assert secret.startswith(keys.SECRET) and keys.SECRET not in " ".join(shown)
    assert Path(folder, "names.msgpack").exists()


def test_a_pool_that_does_not_fit_says_so_and_leaves_nothing(cluster):
    with pytest.raises(tb.BackendUnavailable, match=r"not started 2 of 2 GPU and 0 CPU workers in 1 s.* 0 GPUs"):
        start_pool(gpu_workers=2, cpu_workers=0, timeout=1)
    with pytest.raises(ValueError, match="no worker"):
        start_pool(cpu_workers=0)
    until(lambda: not leftovers())


def test_a_driver_outside_the_cluster_is_refused(cluster, monkeypatch):
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: True)
    with pytest.raises(tb.BackendUnavailable, match="ray job submit"):
        start_pool()


def test_the_example_in_the_docs(cluster):
    program = "\n".join(block.code for block in python_blocks((ROOT / "docs" / "ray.md").read_text()))
    add_node(cluster)  # with a CPU for the tasks
    output = run_python(program, env={"RAY_ADDRESS": cluster.address})
    assert str([np.arange(3, dtype="float32") * factor for factor in range(4)]) in output
    until(lambda: not leftovers())


def test_another_makers_cards_are_left_out_and_never_taken_for_nvidias(cluster, folder, monkeypatch):
    # Ray finds Intel's cards through this package. Its GPU 1 is then not CUDA's, which this node has too.
    Path(folder, "dpctl.py").write_text("class SyclContext:\n device_count = 1\n def __init__(self, kind): pass")
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", folder, prepend=os.pathsep)
        intel = add_node(cluster, gpus="1", num_cpus=0)
    with pytest.warns(tb.FallbackWarning, match="leaves out the Intel GPUs on 127"), start_pool() as pool:
        assert [worker["backend"] for worker in status(pool)["workers"]] == ["cpu"]
    # No node can answer in so short a time, so this takes what the first pool found out.
    with pytest.raises(tb.BackendUnavailable, match=r"not started 1 of 1 GPU.* leaves out the Intel GPUs"):
        start_pool(gpu_workers=1, cpu_workers=0, timeout=0.001)
    with pytest.raises(tb.BackendUnavailable, match=r"not started 1 of 1 GPU.* leaves out the Intel GPUs"):
        start_pool(gpu_workers=1, cpu_workers=0, timeout=3)
    destroy(cluster, intel)
    until(lambda: not leftovers())


def test_a_worker_takes_the_card_that_ray_assigned_and_no_other(cluster):
    first = add_node(cluster, gpus="1", num_cpus=0)
    with start_pool(cpu_workers=0) as pool:
        (worker,) = status(pool)["workers"]
        with pool.connect(backend=worker["backend"], host_threshold=0) as client:
            tb.eval(tripled := tb.asarray([1.0, 2.0]) * 3)
            until(lambda: "GPU" not in ray.available_resources())
            second = add_node(cluster, gpus=f"GPU-{uuid_of(1)}", num_cpus=0)
            destroy(cluster, first)
            assert (tripled + 1).tolist() == [4, 7]
            assert client.stats().dispatches > 0 and raylet_of(second) in ancestors(client.worker.pid)
        # This node's Vulkan shows the same adapter, but Ray assigns another card there.
        add_node(cluster, gpus="0", num_cpus=0)
        with pytest.raises(tb.BackendUnavailable, match=r"^the worker on .* ffe1c2d3-.* names no adapter"):
            start_pool(gpu_workers=1, cpu_workers=0)
    until(lambda: not leftovers() and ray.available_resources().get("GPU") == 2)


def test_a_killed_driver_leaves_nothing(cluster):
    program = """
        import ray, tensorbroker.ray
        ray.init(address=sys.argv[1], _node_ip_address="127.0.0.1", log_to_driver=False)
        print(tensorbroker.ray.start_pool(gpu_workers=0).address)
        input()
    """
    with start_python(program, cluster.address) as driver:
        assert driver.stdout.readline().startswith("tcp://") and leftovers()
        driver.kill()
    until(lambda: not leftovers())


def test_one_clients_calls_use_the_workers_of_every_node(cluster):
    nodes = [add_node(cluster), add_node(cluster)]
    with start_pool(gpu_workers=0, cpu_workers=2) as pool, pool.connect(backend="cpu"):
        w = tb.publish("w", np.array([1, 2]))
        scale = tb.compile(lambda x: x * w)

        def workers():
            results = [scale(np.array(n)) for n in range(4)]
            assert [result.tolist() for result in results] == [[n, 2 * n] for n in range(4)]
            return {row["worker"] for row in status(pool)["clients"] if row["requests_per_second"]}

        until(lambda: len(workers()) == 2)
        assert {psutil.Process(row["pid"]).environ()["OMP_NUM_THREADS"] for row in status(pool)["workers"]} == {"1"}
    for node in nodes:
        cluster.remove_node(node, allow_graceful=False)
