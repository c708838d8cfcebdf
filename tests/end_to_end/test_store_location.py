"""Published data lies where the system does not clear it, and a store of an earlier release moves there."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from support import stored_formats as pinned
from support.arrays import same
from support.network import ready_at
from support.pools import COMMAND, end, is_gone, kill, until
from tensorbroker_broker.store import moving
from tensorbroker_broker.store.files import ObjectFiles
from tensorbroker_broker.store.names import Names, Object
from tensorbroker_protocol.host import places

PINNED = Path(__file__).parents[1] / "releases" / "62aa4bd" / "store"


@pytest.fixture
def data():
    """On another file system than the temporary folder, where there is one."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else "/tmp") as made:
        yield Path(made)


@pytest.fixture
def temporary(folder, data, monkeypatch):
    """The temporary folder of a user who has set nothing."""
    (path := Path(folder, "tmp")).mkdir()
    monkeypatch.delenv("TENSORBROKER_HOME")
    monkeypatch.setenv("XDG_DATA_HOME", str(data))
    monkeypatch.setenv("XDG_CACHE_HOME", str(data))
    monkeypatch.setenv("TMPDIR", str(path))
    monkeypatch.setenv("TENSORBROKER_DEVICE", "cpu")
    monkeypatch.setattr(tempfile, "tempdir", str(path))
    return path


def clear(folder):
    shutil.rmtree(folder)
    folder.mkdir()


@contextlib.contextmanager
def serving(*flags):
    with subprocess.Popen([*COMMAND, "serve", "--no-gpu", *flags], stdout=subprocess.PIPE, text=True) as pool:
        try:
            with tb.connect(ready_at(pool), backend="cpu"):
                yield
        finally:
            end(pool)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def contents(store):
    kept = [*store.glob("*.safetensors"), *store.glob("holds/*.msgpack")]
    return {path.relative_to(store): path.read_bytes() for path in kept}


def copy_of_pinned(target):
    target.parent.mkdir(mode=0o700, exist_ok=True)
    return shutil.copytree(PINNED, target, copy_function=shutil.copy)


@pytest.mark.parametrize("kind", ["default", "tcp", "ipc"])
def test_an_earlier_store_moves_whole_and_outlives_the_temporary_folder(temporary, data, kind):
    port = free_port()
    flags, former = {
        "default": ([], places.home() / "objects"),
        "tcp": (["--insecure", "--address", f"tcp://127.0.0.1:{port}"], places.home() / f"objects-{port}"),
        "ipc": (["--address", f"ipc://{temporary}/pool"], temporary / "pool.objects"),
    }[kind]
    copy_of_pinned(former)
    with serving(*flags):
        tb.publish("new", np.arange(3))
    assert not former.exists()
    clear(temporary)
    with serving(*flags):
        assert tb.published() == ["by alice", "by bob", "by root", "graph 2", "graph 3", "graph 4", "new"]
        same(tb.lookup("new"), np.arange(3))
        same(tb.lookup("graph 3")(np.ones((1, 64), "float32")), pinned.WEIGHTS.sum(0, keepdims=True))
    (catalogue,) = data.rglob("names.msgpack")
    (unseen,) = [path for path in PINNED.glob("holds/*") if path.read_bytes()[2] == 0xC2]  # msgpack's false
    assert (catalogue.parent / "holds" / unseen.name).read_bytes() == unseen.read_bytes()
    assert not catalogue.parent.stat().st_mode & 0o077


def test_a_chosen_home_and_a_private_pool_keep_their_stores(temporary, data, folder, monkeypatch):
    with tb.LocalPool() as pool, tb.connect(pool.address, backend="cpu"):
        tb.publish("w", np.arange(3))
    monkeypatch.setenv("TENSORBROKER_HOME", f"{folder}/home")
    with serving():
        tb.publish("w", np.arange(3))
    assert Path(folder, "home/objects/names.msgpack").exists() and not list(data.rglob("names.msgpack"))


def test_clearing_the_temporary_folder_under_a_running_pool_loses_nothing(temporary, data):
    brokers = []
    try:
        with tb.connect(backend="cpu") as old:
            brokers.append(psutil.Process(old.worker.pid).ppid())
            tb.publish("before", np.arange(3))
            held = tb.publish("replaced", np.arange(4))
            clear(temporary)
            with tb.connect(backend="cpu") as new:
                brokers.append(psutil.Process(new.worker.pid).ppid())
                assert brokers[0] != brokers[1]
                same(tb.lookup("before"), np.arange(3))
                tb.publish("replaced", np.arange(5))
                tb.publish("by the old pool", np.arange(6), device=old.device)
                assert (
                    tb.published() == tb.published(device=old.device) == ["before", "by the old pool", "replaced"]
                )
                kill(brokers[0])
                same(held + 1, np.arange(4) + 1)
    finally:
        for pid in [pid for pid in brokers if not is_gone(pid)]:
            kill(pid)


def test_a_pool_deletes_nothing_that_the_clients_of_another_may_hold(temporary, data, monkeypatch):
    def stored():
        return len(list(data.rglob("*.safetensors")))

    with serving():
        tb.publish("w", np.arange(3))
        first = tb.ones(1).device
        (other := temporary / "other").mkdir()
        monkeypatch.setenv("TMPDIR", str(other))
        with serving():
            held = tb.lookup("w")
            tb.unpublish("w", device=first)
            same(held, np.arange(3))
        until(lambda: stored() == 0)


def test_a_pool_that_ends_soon_after_its_start_leaves_only_what_is_named(temporary, data):
    for size in (3, 4):
        with serving():
            tb.publish("w", np.arange(size))
    assert len(list(data.rglob("*.safetensors"))) == 1


def test_a_move_that_is_cut_short_at_any_step_is_finished_by_the_next(tmp_path, data, monkeypatch):
    class Crash(BaseException):
        pass

    def crashing(usual):
        def step(*arguments, **options):
            if not next(steps_left):
                raise Crash
            return usual(*arguments, **options)

        return step

    expected = list(ObjectFiles(copy_of_pinned(tmp_path / "reference")).names())
    for number in range(1000):
        former, target = copy_of_pinned(tmp_path / str(number)), ObjectFiles(data / str(number))
        # Once the process has died, no clean-up runs either.
        steps_left = (step < number for step in range(10**6))
        with monkeypatch.context() as patch, contextlib.suppress(Crash):
            for name in ("replace", "unlink", "rmdir"):
                patch.setattr(os, name, crashing(getattr(os, name)))
            moving.move(former, target)
            break
        target.close()
        moving.move(former, target)
        assert list(target.names()) == expected and contents(target.folder) == contents(PINNED)
        assert not former.exists()
        target.close()
    assert 30 < number < 999


def test_a_store_that_a_pool_is_using_stays_until_it_has_ended(temporary):
    with serving("--address", f"ipc://{temporary}/old", "--store", copy_of_pinned(places.home() / "objects")):
        tb.publish("late", np.arange(3))
        new = subprocess.Popen([*COMMAND, "serve", "--no-gpu"], stdout=subprocess.PIPE, text=True)
        try:
            with tb.connect(ready_at(new), backend="cpu"), pytest.raises(tb.Error, match="another pool is using"):
                tb.published()
        finally:
            end(new)
            new.stdout.close()
    with serving():
        same(tb.lookup("late"), np.arange(3))


def test_where_both_stores_have_a_name_the_later_one_keeps_it_and_the_other_is_renamed(tmp_path):
    with contextlib.closing(ObjectFiles(tmp_path / "new")) as target:
        target.change(lambda _: Names([Object("by bob", ()), Object("only here", ())]))
        os.utime(target.folder / "names.msgpack", (1, 1))
        moving.move(copy_of_pinned(tmp_path / "old"), target)
        lengths = {item.name: len(item.entries) for item in target.names()}
    assert lengths.items() >= {"by bob": 1, "by bob~1": 0, "only here": 0, "by alice": 1}.items()


def test_a_store_that_cannot_move_is_left_whole_and_says_why(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(tb.Error, match="cannot be moved"):
        moving.move(former := copy_of_pinned(tmp_path / "old"), ObjectFiles(tmp_path / "file" / "new"))
    assert contents(former) == contents(PINNED) and (former / "names.msgpack").exists()


def test_a_store_that_is_linked_to_another_disk_stays_there(tmp_path):
    (link := tmp_path / "old").symlink_to(real := copy_of_pinned(tmp_path / "disk"))
    for _ in range(2):
        moving.move(link, ObjectFiles(tmp_path / "new"))
    assert (tmp_path / "new").resolve() == real and contents(real) == contents(PINNED)
