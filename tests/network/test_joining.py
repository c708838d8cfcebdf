"""Workers that join a pool on TCP."""

import socket

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from support.arrays import same
from support.network import Team, ready_at
from support.pools import command, frozen, is_gone, kill, until, with_startup
from tensorbroker_broker.pool.devices import choose
from tensorbroker_protocol.messages.control import Adapter, Survey
from tensorbroker_worker import probe


@pytest.fixture
def team(folder):
    with Team(folder) as made:
        yield made


def test_a_joined_worker_is_replaced_when_it_dies_sticks_or_loses_its_broker(team):
    broker = team.serve("--cpu-workers", "0", "--stuck-timeout", "3")
    host = team.join("--device", "cpu")
    address = ready_at(host)
    with team.connect("alice") as client:
        assert client.worker.address == address
        x = tb.arange(3) + tb.publish("w", np.int64([10, 20, 30]))
        tb.eval(x)
        kill(client.worker.pid)
        same(x + 1, [11, 22, 33])
        with frozen(client.worker.pid):
            same(x + 2, [12, 23, 34])
        assert [worker.restarts for worker in team.status().workers] == [2]
        broker.kill()
        broker.wait()
        team.serve("--cpu-workers", "0", address=team.address)
        same(x + 3, [13, 24, 35])
        assert client.stats().recoveries == 3
        worker = client.worker.pid
        assert psutil.Process(worker).ppid() == host.pid
    host.terminate()
    assert (host.wait(10), is_gone(worker)) == (0, True)
    until(lambda: not team.status().workers)


def test_a_card_is_chosen_by_its_uuid_and_runs_kernels(team, wgsl_backend):
    card = next(a for a in probe.survey("wgpu").adapters if a.software == (wgsl_backend == "software"))
    team.serve("--cpu-workers", "0")
    ready_at(team.join("--device", f"GPU-{card.uuid.upper()}"))
    with team.connect("alice", backend=wgsl_backend, host_threshold=0) as client:
        same(tb.asarray(np.float32([1, 2])) * 2, np.float32([2, 4]))
        assert (client.worker.adapter, client.stats().dispatches) == (card.name, 1)
    assert len(team.status().workers) == 1


def test_devices_are_told_apart_by_uuid():
    a, b, soft = Adapter(0, "card", False, "aa-01"), Adapter(1, "card", False, "bb-02"), Adapter(2, "soft", True)
    survey = Survey((a, b, soft), None)
    assert choose(None, survey) == ((a, b), 0)
    assert choose(None, Survey((soft,), None)) == ((), 1)
    assert choose(["GPU-BB-02", "bb02", "cpu", "CPU", "software"], survey) == ((b, soft), 2)
    for unknown in ("cc-03", "", "0"):
        with pytest.raises(tb.BackendUnavailable, match=r"This host has aa-01 \(card\), bb-02"):
            choose([unknown], survey)


def test_work_that_kills_a_joined_worker_twice_fails_for_its_owner(team, folder):
    poison = "import numpy as np; np.cosh = lambda *a, **k: os.abort()"
    team.serve("--cpu-workers", "0")
    ready_at(team.join("--device", "cpu", env=with_startup(folder, "serve", poison)))
    with team.connect("alice"):
        with pytest.raises(tb.WorkerLost, match="killed a worker"):
            tb.cosh(tb.ones(3)).numpy()
        assert float(tb.ones(3).sum()) == 3


def test_an_insecure_pool_takes_anyone_without_keys_and_no_one_with_them(team):
    broker = team.serve("--cpu-workers", "0", address="tcp://localhost:0", secure=False)
    host = team.join("--device", "cpu", "--listen", "127.0.0.2", secure=False)
    assert ready_at(host).startswith("tcp://127.0.0.2:")
    with tb.connect(team.address, backend="cpu"):
        same(tb.publish("w", np.int64([1])) + 1, [2])
    with pytest.raises(tb.AuthError, match="--insecure"):
        team.connect("alice")
    assert command("stop", "--address", team.address).returncode == 0
    assert (broker.wait(10), host.poll()) == (0, None)


def test_a_command_that_cannot_work_says_why_and_ends(team):
    team.serve("--cpu-workers", "0")
    worker = ["worker", team.address, "--device", "cpu"]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for arguments, cause in [
            (["serve", "--address", "tcp://127.0.0.1:*"], "needs --key and --allow"),
            (["serve", "--address", team.address, "--insecure"], "is in use"),
            (["serve", "--address", "tcp://127.0.0.1:*", "--insecure", "--ports", port], f"port {port} is in use"),
            (["serve", "--address", "tcp://127.0.0.1", "--insecure"], "is not an address"),
            (worker, "or --insecure"),
            ([*worker, "--insecure"], "needs keys"),
            ([*worker, *team.flags("stranger")], "refuses this key"),
            ([*worker, *team.flags("rack"), "--device", "cpu", "--advertise", "127.0.0.1:9"], "port of its own"),
        ]:
            done = command(*arguments)
            assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
