"""What a client holds is never lost, and what no one holds does not stay."""

import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from support.arrays import same
from support.pools import frozen, is_gone, kill, output_of, start_python, status, until, with_startup
from tensorbroker._programs import publishing
from tensorbroker._session import lease
from tensorbroker._tensor.storage import node_of


@pytest.fixture
def no_grace(folder):
    """An environment in which a restarted pool sweeps its store at once."""
    code = "import tensorbroker_broker.store.server as store; store._GRACE_SECONDS = 0"
    Path(folder, "sitecustomize.py").write_text(f"import sys\nif 'tensorbroker_broker' in sys.orig_argv: {code}\n")
    return {"PYTHONPATH": os.pathsep.join([folder, os.environ.get("PYTHONPATH", "")])}


def stored(folder):
    return len(list(Path(folder).glob("*objects/*.safetensors")))


def swept(address, folder, left):
    """Content that no one holds has come and gone."""
    with tb.connect(address, backend="cpu"):
        tb.publish("passing", np.arange(77))
        tb.unpublish("passing")
    until(lambda: stored(folder) == left)


def test_an_idle_client_keeps_its_version_through_a_restart(serve, folder, no_grace):
    pool = serve("--no-gpu", env=no_grace)
    with tb.connect(pool.address, backend="cpu") as idle:
        replaced_before, replaced_after = tb.publish("a", np.arange(3)), tb.publish("b", np.arange(4))
        tb.publish("a", np.arange(5))
        pool.kill()
        pool.start()
        with tb.connect(pool.address, backend="cpu"):
            tb.publish("b", np.arange(5))
        swept(pool.address, folder, left=3)
        same(replaced_before + 1, [1, 2, 3])
        same(replaced_after + 1, [1, 2, 3, 4])
        assert idle.stats().recoveries == 1
    until(lambda: stored(folder) == 1 and not list(Path(folder).glob("*objects/holds/*")))


@pytest.mark.parametrize("parent", ["sys.exit()", "os._exit(0)", "del held; os.wait()"])
def test_a_forked_child_keeps_what_its_parent_lets_go(serve, folder, parent):
    address = serve("--no-gpu").address
    code = f"""
    tb.connect(sys.argv[1], backend="cpu")
    held = tb.publish("w", np.arange(3))
    tb.unpublish("w")
    if os.fork():
        tb.publish("parent's", np.arange(9))
        print()
        {parent}
    else:
        input()
        print((held + 1).tolist())
    """
    process = start_python(code, address)
    process.stdout.readline()
    until(lambda: "wait" in parent or not status(address).clients)
    swept(address, folder, left=2)
    print(file=process.stdin, flush=True)
    assert output_of(process) == "[1, 2, 3]"
    until(lambda: stored(folder) == 1)


def test_a_killed_clients_hold_ends(serve, folder):
    address = serve("--no-gpu").address
    code = """
    tb.connect(sys.argv[1], backend="cpu")
    held = tb.publish("w", np.arange(3))
    tb.unpublish("w")
    print()
    input()
    """
    process = start_python(code, address)
    process.stdout.readline()
    assert stored(folder) == 1
    process.kill()
    process.communicate()
    until(lambda: stored(folder) == 0)


def test_a_pool_whose_home_was_deleted_leaves_its_successor_alone(folder, monkeypatch):
    monkeypatch.setenv("TENSORBROKER_HOME", home := f"{folder}/home")
    monkeypatch.setenv("TENSORBROKER_DEVICE", "cpu")
    with tb.connect(backend="cpu") as old:
        kept = tb.publish("old", np.arange(3))
        tb.eval(kept)
        shutil.rmtree(home)
        with tb.connect(backend="cpu") as new:
            brokers = [psutil.Process(client.worker.pid).ppid() for client in (old, new)]
            try:
                tb.publish("new", np.arange(4))
                same(kept + 1, [1, 2, 3])
                with pytest.raises(tb.Error, match="folder has been deleted"):
                    tb.unpublish("old", device=old.device)
                os.kill(brokers[0], signal.SIGTERM)
                until(lambda: is_gone(brokers[0]))
                with tb.connect(backend="cpu") as third:
                    assert third.worker.pid == new.worker.pid
                    same(tb.lookup("new"), np.arange(4))
            finally:
                for pid in [pid for pid in brokers if not is_gone(pid)]:
                    kill(pid)


def test_a_restarted_pool_deletes_unfinished_files_at_once_and_keeps_unnamed_content(serve, folder):
    pool, store = serve("--no-gpu"), Path(folder, "pool.objects")
    with tb.connect(pool.address, backend="cpu"):
        tb.publish("w", np.arange(4))
    pool.kill()
    (unfinished := store / f"{'a' * 64}.0123abcd.partial").touch()
    (unnamed := store / f"{'b' * 64}.safetensors").touch()  # a client may yet say that it holds this
    pool.start()
    pool.close()
    assert (unfinished.exists(), unnamed.exists()) == (False, True)


def test_a_kill_while_publishing_leaves_nothing(serve, folder, no_grace):
    pool, store = serve("--no-gpu", env=no_grace), Path(folder, "pool.objects")
    code = "tb.connect(sys.argv[1], backend='cpu')\nfor n in range(99): tb.publish('w', np.full(2**23, n))"
    publisher = start_python(code, pool.address)
    try:
        until(lambda: stored(folder) and [*store.glob(".tmp*"), *store.glob("*.partial")], 60)
        pool.kill()
    finally:
        publisher.kill()
        publisher.communicate()
    (store / ".tmpA1b2C3").touch()
    pool.start()
    with tb.connect(pool.address, backend="cpu"):
        assert len(set(tb.lookup("w").numpy())) == 1
    until(lambda: {path.suffix for path in store.iterdir()} == {"", ".msgpack", ".spare", ".safetensors"})
    assert stored(folder) == 1 and not list(store.glob(".tmp*"))


@pytest.fixture
def small_disk(folder):
    (disk := Path(folder, "disk")).mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1M", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("mounting a small file system is not allowed here")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_store_can_be_emptied_and_a_read_only_one_read(small_disk, serve):
    pool = serve("--no-gpu", "--store", small_disk)
    with tb.connect(pool.address, backend="cpu"):
        held = [tb.publish(name, np.arange(n)) for n, name in enumerate("abc", 1)]
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(2**20))
        with pytest.raises(tb.Error, match="No space"):
            tb.publish("d", np.arange(9))
        tb.unpublish("a")
        tb.unpublish("b")
        same(tb.lookup("c"), held[2].numpy())
    pool.close()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    pool.start()
    with tb.connect(pool.address, backend="cpu"):
        same(tb.lookup("c"), np.arange(3))
        with pytest.raises(tb.Error, match="Read-only"):
            tb.unpublish("c")
        assert tb.published() == ["c"]


def test_calls_to_a_frozen_broker_obey_the_timeout(serve):
    pool = serve("--no-gpu")
    with tb.connect(pool.address, backend="cpu", timeout=0.5):
        tb.publish("w", np.arange(3))
        with frozen(pool.process.pid):
            for call in (
                lambda: tb.lookup("w"),
                tb.published,
                lambda: tb.publish("v", np.arange(4)),
                lambda: tb.unpublish("v"),
                lambda: tb.connect(pool.address, timeout=0.5),
            ):
                with pytest.raises(tb.Timeout):
                    call()
        same(tb.lookup("w"), np.arange(3))


def test_sending_to_a_frozen_worker_obeys_the_timeout(serve):
    with tb.connect(serve("--no-gpu").address, backend="cpu", timeout=0.5) as client:
        total, added = tb.zeros(2**20), 0
        with frozen(client.worker.pid), pytest.raises(tb.Timeout):
            while added < 1000:
                total += np.ones(2**20, "float32")
                added += 1
        assert (total.numpy(timeout=60) == added).all()


def test_a_long_wait_for_a_worker_leaves_the_pool_its_time_to_return(serve, folder, monkeypatch):
    monkeypatch.setattr("tensorbroker._session.lease.RETURN_SECONDS", 6)
    slow = Path(folder, "slow")
    pool = serve("--no-gpu", env=with_startup(folder, "serve", f"time.sleep(99 * os.path.exists('{slow}'))"))
    with tb.connect(pool.address, backend="cpu") as client, ThreadPoolExecutor(1) as thread:
        tb.eval(x := tb.arange(3) + 1)
        slow.touch()
        kill(client.worker.pid)
        reading = thread.submit((x + 1).tolist)
        assert not wait([reading], timeout=7).done
        pool.kill()
        slow.unlink()
        pool.start()
        assert reading.result() == [2, 3, 4]


def test_a_slow_workers_start_does_not_use_up_the_patience_for_a_second_fault(serve, folder, monkeypatch):
    slow, faults = Path(folder, "slow"), []
    pool = serve("--no-gpu", env=with_startup(folder, "serve", f"time.sleep(2.5 * os.path.exists('{slow}'))"))

    def open_channel(given, *rest, usual=lease.Channel):
        if slow.exists():
            slow.unlink()
            kill(given.pid)
        return usual(given, *rest)

    def business(link):
        faults.append(link)
        if len(faults) == 1:
            slow.touch()
            kill(client.worker.pid)
        if len(faults) < 3:
            raise ConnectionError
        return "done"

    with tb.connect(pool.address, backend="cpu") as client:
        for module in (lease, publishing):
            monkeypatch.setattr(module, "RETURN_SECONDS", 2)
        monkeypatch.setattr(lease, "Channel", open_channel)
        assert publishing.with_store(node_of(tb.arange(3)).owner, business) == "done"
        assert not slow.exists()
