"""Pools start, stop and die without leaving a process or a file."""

import contextlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from support.pools import (
    COMMAND,
    command,
    command_json,
    end,
    frozen,
    is_gone,
    kill,
    output_of,
    run_python,
    start_python,
    status,
    until,
    usage,
)

WORKER_PID = """
client = tb.connect(backend="cpu")
assert float(tb.ones(3).sum()) == 3
print(client.worker.pid)
sys.stdin.readline()
"""


def family(pid):
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def files_in(folder):
    return sorted(str(path) for path in Path(folder).rglob("*") if not path.is_dir())


def test_processes_that_just_import_the_library_share_one_pool_which_then_ends(folder):
    env = {"TENSORBROKER_HOME": folder}
    clients = [start_python(WORKER_PID, env=env) for _ in range(6)]
    (worker,) = {int(client.stdout.readline()) for client in clients}
    processes = family(psutil.Process(worker).ppid())
    for client in clients:
        output_of(client)  # it would hang if the pool held the first client's pipe
    until(lambda: all(map(is_gone, processes)))
    assert files_in(folder) == []


@pytest.mark.parametrize("variable", ["TENSORBROKER_HOME", "TMPDIR"])
def test_a_folder_too_long_for_a_socket_serves_as_any_other(folder, monkeypatch, variable):
    monkeypatch.delenv("TENSORBROKER_HOME")
    (long := Path(folder, "é" * 65)).mkdir()
    env = {variable: str(long), "TENSORBROKER_BACKEND": "cpu", "XDG_DATA_HOME": f"{long}/data"}
    run_python("tb.publish('kept', tb.ones(3))", env=env)
    assert command("stop", env=env).returncode == 0
    assert any(long.rglob("names.msgpack"))
    program = "x = tb.lookup('kept').numpy(); tb.connect(tb.LocalPool().address); print(tb.sum(x))"
    assert run_python(program, env=env) == "3.0"
    sockets = Path(command("stop", env=env).stdout.partition("ipc://")[2]).parent
    # A graphics driver may complain of the long path, and a log that has content is kept.
    (sockets / "pool.log").unlink(missing_ok=True)
    sockets.rmdir()


def test_a_system_without_posix_is_told_what_it_can_do(tmp_path):
    program = """
    import types
    from tensorbroker_protocol.host import places
    places.os = types.SimpleNamespace(**{name: getattr(os, name) for name in dir(os) if name != "getuid"})
    places.os.name = "nt"
    tb.save(sys.argv[1], np.ones(2))
    for start in (tb.connect, tb.LocalPool):
        try:
            start()
        except tb.BackendUnavailable as error:
            print(error)
    """
    assert run_python(program, tmp_path / "f").count("connect to its tcp:// address") == 2


def test_a_client_that_finds_the_default_pool_gone_starts_another(folder):
    env = {"TENSORBROKER_HOME": folder, "TENSORBROKER_BACKEND": "cpu"}
    client = start_python("x = tb.ones(3) + 1; tb.eval(x); print(); input(); print(float(x.sum()))", env=env)
    client.stdout.readline()
    assert command("stop", env=env).returncode == 0
    client.stdin.write("\n")
    assert output_of(client) == "6.0"
    assert command("stop", env=env).returncode == 0


@pytest.fixture
def serve_by_default(folder, monkeypatch):
    """Starts `tensorbroker serve` at the default address, with a limit by which its workers are known."""
    monkeypatch.setenv("TENSORBROKER_HOME", folder)
    monkeypatch.setenv("TENSORBROKER_DEVICE", "cpu")
    with contextlib.ExitStack() as stack:

        def start():
            flags = ["serve", "--no-gpu", "--memory-limit", "77MiB"]
            process = stack.enter_context(subprocess.Popen([*COMMAND, *flags], stdout=subprocess.PIPE, text=True))
            stack.callback(end, process)
            assert process.stdout.readline().startswith("serving at")
            return process

        yield start
    command("stop")


def memory_limit(client):
    return dict(client._lease().capabilities.limits)["memory_bytes"]


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_a_client_waits_for_an_operators_pool_at_the_default_address(serve_by_default, how):
    first = serve_by_default()
    with tb.connect(backend="cpu") as client:
        tb.eval(x := tb.ones(3) + 1)
        getattr(first, how)()
        first.wait()
        with pytest.raises(tb.Timeout):
            (x + 1).numpy(timeout=1)
        assert "no pool answers" in command("status").stderr
        serve_by_default()
        assert (float(x.sum()), memory_limit(client)) == (6, 77 * 2**20)


def test_a_client_starts_a_pool_once_the_operators_has_stayed_away(serve_by_default, monkeypatch):
    monkeypatch.setattr("tensorbroker._transport.broker_link._OPERATOR_SECONDS", 0.2)
    served = serve_by_default()
    with tb.connect(backend="cpu") as client:
        end(served)
        assert float(tb.ones(3).sum()) == 3 and memory_limit(client) != 77 * 2**20


def test_serve_takes_the_place_of_a_pool_that_a_client_started_but_of_no_other(serve_by_default):
    with tb.connect(backend="cpu") as client, ThreadPoolExecutor(1) as thread:
        x = tb.publish("w", np.ones(3)) + 1
        starting = thread.submit(serve_by_default)
        until(lambda: float(x.sum()) == 6 and starting.done())
        assert status(None).pid == starting.result().pid
        assert (float((x + tb.lookup("w")).sum()), memory_limit(client)) == (9, 77 * 2**20)
        second = command("serve")
        assert (second.returncode, "already running" in second.stderr) == (1, True)


def test_a_local_pool_leaves_nothing(wgsl_backend):
    with tb.LocalPool(cpu_workers=2) as pool, tb.connect(pool.address, backend=wgsl_backend):
        tb.publish("left", np.ones(3))
        processes = family(broker := status(pool.address).pid)
        workers = [child.pid for child in psutil.Process(broker).children()]
    assert all(map(is_gone, [broker, *workers]))
    until(lambda: all(map(is_gone, processes)))  # the kernel ends a worker's helpers a moment after the worker
    assert not Path(pool.address.removeprefix("ipc://")).parent.exists()


def test_a_local_pool_ends_with_its_killed_owner():
    owner = start_python("pool = tb.LocalPool(); tb.backends(pool.address); print(pool.address); input()")
    folder = Path(owner.stdout.readline().strip().removeprefix("ipc://")).parent
    processes = family(owner.pid)
    kill(owner.pid)
    owner.communicate()
    until(lambda: all(map(is_gone, processes)))
    assert not folder.exists()


def test_status_and_stop(serve, folder):
    pool = serve("--memory-limit", "64MiB")
    with tb.connect(pool.address, backend="cpu", weight=2) as client:
        report = command_json("status", "--address", pool.address)
        (worker,) = (row for row in report["workers"] if row["backend"] == "cpu")
        assert (worker["pid"], worker["clients"], worker["memory_limit"]) == (client.worker.pid, 1, 2**26)
        unset = dict.fromkeys(["memory_limit", "key", "host"])
        (row,) = report["clients"]
        assert row.items() >= {"pid": os.getpid(), "worker": "cpu0", "weight": 2, **unset}.items()
        assert "of 64 MiB" in command("status", "--address", pool.address).stdout
    processes = family(pool.process.pid)
    assert command("stop", "--address", pool.address).returncode == 0
    assert all(map(is_gone, processes))
    assert (pool.process.wait(), files_in(folder)) == (0, [])
    failed = command("status", "--address", pool.address)
    assert (failed.returncode, failed.stderr[:30]) == (1, "tensorbroker: no pool answers ")


def test_a_graceful_stop_finishes_accepted_work(serve):
    pool = serve()
    code = """
    client = tb.connect(sys.argv[1], backend="cpu", recover=False)
    x = tb.ones((1000, 1000), dtype="int64") + 0  # NumPy has no fast kernel for integers
    print(client.worker.pid)
    print(int((x @ x @ x)[0, 0]))
    sys.stdin.readline()
    """
    client = start_python(code, pool.address)
    worker = int(client.stdout.readline())
    until(lambda: usage(pool.address, worker).bytes > 0)
    # The answer and the end of the connection are then both waiting when the client next looks.
    with frozen(client.pid):
        pool.process.terminate()
        until(lambda: is_gone(worker), seconds=60)
    assert output_of(client) == str(1000**2)
    assert pool.process.wait(30) == 0


def test_a_second_broker_is_refused_and_a_restart_after_a_kill_works(serve):
    pool = serve()
    second = command("serve", "--address", pool.address)
    assert (second.returncode, "already running" in second.stderr) == (1, True)
    assert status(pool.address).pid == pool.process.pid
    pool.kill()
    pool.start()
    with tb.connect(pool.address, backend="cpu"):
        assert float(tb.ones(3).sum()) == 3


def test_serve_never_replaces_a_users_file(folder):
    Path(folder, "notes").write_text("kept")
    refused = command("serve", "--address", f"ipc://{folder}/notes")
    assert "is not a socket" in refused.stderr
    assert Path(folder, "notes").read_text() == "kept"


def test_workers_die_with_their_broker(serve):
    pool = serve()
    tb.backends(pool.address)
    workers = family(pool.process.pid)[1:]
    assert len(workers) >= 2
    with frozen(workers[0]):
        pool.kill()
        until(lambda: all(map(is_gone, workers)), seconds=10)


@pytest.mark.parametrize("forked", [False, True], ids=["alone", "survived by a forked child"])
@pytest.mark.long_only("on_torch")
def test_a_dead_clients_memory_is_freed(serve, backend, forked):
    pool = serve()
    code = """
    client = tb.connect(sys.argv[1], backend=sys.argv[2])
    x = tb.asarray(np.ones(2**22, "float32"))
    tb.eval(x.sum())
    if sys.argv[3] == "False" or os.fork():
        print(client.worker.pid)
    sys.stdin.readline()
    """
    client = start_python(code, pool.address, backend, forked)
    worker = int(client.stdout.readline())
    until(lambda: usage(pool.address, worker).bytes >= 2**24)
    kill(client.pid)
    until(lambda: tuple(usage(pool.address, worker))[:3] == (0, 0, 0))
    client.communicate()


def test_a_process_with_work_queued_for_a_dead_pool_exits(serve):
    pool = serve()
    code = """
    client = tb.connect(sys.argv[1], backend="cpu")
    print(client.worker.pid)
    input()
    queued = [tb.asarray(np.ones(2**20)) + 1 for _ in range(4)]
    print()
    input()
    """
    client = start_python(code, pool.address)
    with frozen(int(client.stdout.readline())):
        print(file=client.stdin, flush=True)
        client.stdout.readline()
        pool.kill()
    client.stdin.write("\n")
    assert output_of(client, seconds=10) == ""
