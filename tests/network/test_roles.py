"""Who gets into a pool on TCP, and what each role may do there."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import msgpack
import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.network import ROLES, Team
from support.pools import command, until
from tensorbroker_protocol.host import keys, sockets
from tensorbroker_protocol.host.shared_memory import Segment
from tensorbroker_protocol.messages import compute, control, objects
from tensorbroker_protocol.version import VERSION


@pytest.fixture(scope="module")
def team():
    with tempfile.TemporaryDirectory() as folder, Team(folder) as made:
        made.allow(alice="memory_limit=8 MiB")
        made.serve()
        yield made


def link_to(team, address, name, server=None):
    pair = keys.load_pair(**team.keys(name))
    return contextlib.closing(sockets.Link(address, keys=keys.Keys(pair.secret, server or pair.server)))


def ask(link, codec, *records):
    link.send((control.TO_BROKER if codec is control.FROM_BROKER else compute.TO_WORKER).encode(records))
    while isinstance(answer := codec.decode(link.receive(30)[0])[0], control.Check):
        pass
    return answer


@contextlib.contextmanager
def raw_lease(team, name):
    with link_to(team, team.address, name) as link:
        hello = control.Hello(VERSION, os.urandom(16), 1, "", "cpu", (), control.Terms())
        lease = ask(link, control.FROM_BROKER, hello)
        yield lease.replace(**{f: getattr(lease, f).replace("*", "127.0.0.1") for f in ("address", "store")})


def test_a_client_computes_and_publishes_large_arrays(team):
    values = np.arange(3_000_000, dtype="int32")
    with team.connect("bob") as client:
        same(tb.asarray(values) + 1, values + 1)
        same(tb.publish("large", values) * 2, values * 2)
        assert client.worker.address.startswith("tcp://127.0.0.1:")
        assert ("bob", "127.0.0.1") in [(row.key, row.host) for row in team.status().clients]
        assert [row.available for row in tb.backends()] == [False, False, True]


def test_keys_come_from_variables_as_files_or_text(team, pool, monkeypatch):
    monkeypatch.setenv("TENSORBROKER_KEY", team.keys("bob")["key"])
    monkeypatch.setenv("TENSORBROKER_SERVER_KEY", team.public("pool"))
    for address in (team.address, pool.address):
        with tb.connect(address, backend="cpu"):
            assert float(tb.ones(3).sum()) == 3


def test_wrong_keys_are_named_without_waiting_for_a_pool_to_appear(team, monkeypatch):
    # If a refusal were taken for an absent pool, this would outlast the test's own time limit.
    monkeypatch.setattr("tensorbroker._session.lease.FIRST_CONTACT_SECONDS", 3600)
    for given, cause in [
        (team.keys("stranger"), f"must add {team.public('stranger')} to the allow-list"),
        (team.keys("bob") | {"server_key": team.public("stranger")}, "server_key is not this pool's"),
        ({}, "needs keys"),
        ({"key": team.keys("bob")["key"]}, "server_key, the file of the pool's public key, is not"),
    ]:
        with pytest.raises(tb.AuthError, match=cause):
            tb.connect(team.address, **given)


def test_each_role_is_kept_to_its_own_commands(team):
    for name, arguments, deed in [
        ("alice", ["stop", "--address", team.address], "operator to stop the pool"),
        ("alice", ["status", "--address", team.address], "operator to see the pool's status"),
        ("alice", ["worker", team.address, "--device", "cpu"], "worker to join"),
        ("rack", ["stop", "--address", team.address], "operator to stop the pool"),
    ]:
        done = command(*arguments, *team.flags(name))
        assert done.returncode == 1
        assert f"the key {name} has the role {ROLES[name]}, and it takes the role {deed}" in done.stderr
    with pytest.raises(tb.AuthError, match="role client to use a worker"):
        team.connect("rack")
    assert "cpu0" in command("status", "--address", team.address, *team.flags("root")).stdout


def test_only_a_worker_that_the_broker_asked_for_can_register(team):
    register = control.Register(
        "guess", "tcp://127.0.0.1:1", control.Capabilities("", (), (), "wgpu"), 1, bytes(32)
    )
    for name, cause in (("alice", "role worker"), ("rack", "did not start this worker")):
        with link_to(team, team.address, name) as link:
            assert cause in ask(link, control.FROM_BROKER, register).failure.message
    assert [worker.name for worker in team.status().workers] == ["cpu0"]


def test_a_shared_name_belongs_to_the_key_that_published_it(team):
    with team.connect("alice"):
        tb.publish("mine", np.int32([1]), shared=True)
    with team.connect("bob"):
        stored = set(team.folder.glob("objects/*"))
        for deed in (lambda: tb.publish("mine", np.int32([2])), lambda: tb.unpublish("mine")):
            with pytest.raises(tb.AuthError, match="'mine' was published by alice"):
                deed()
        assert set(team.folder.glob("objects/*")) <= stored
        same(tb.publish("mine", np.int32([1])), np.int32([1]))
        with pytest.raises(tb.AuthError, match="published by alice"):
            tb.publish("mine", {})
    with team.connect("alice"):
        same(tb.publish("mine", np.int32([3]), shared=True), np.int32([3]))
    with team.connect("root"):
        tb.unpublish("mine")


def test_the_store_and_the_worker_are_guarded_too(team):
    with raw_lease(team, "bob") as lease:
        # The second key is on the allow-list, but holds no lease on this worker.
        for address, name, server in ((lease.store, "stranger", None), (lease.address, "rack", lease.key)):
            with link_to(team, address, name, server) as link:
                until(link.broken)
                assert link.key_refused
        store = objects.StoreLink(lease.store, keys.load_pair(**team.keys("rack")))
        with store, pytest.raises(tb.AuthError, match="role client to publish"):
            store.ask(objects.Name("by a worker", ()))
        with team.connect("alice"), link_to(team, lease.address, "alice", lease.key) as link:
            assert "another key" in ask(link, compute.FROM_WORKER, compute.Open(lease.token, True)).failure.message


def test_shared_memory_is_refused_even_where_the_worker_could_map_it(team):
    segment = Segment(4096)
    with raw_lease(team, "bob") as lease, link_to(team, lease.address, "bob", lease.key) as link:
        opened = ask(link, compute.FROM_WORKER, compute.Open(lease.token, True, segment.ref()))
        assert opened == compute.Opened(shared_memory=False, shortcut=None)
        upload = compute.Upload(1, "uint8", (4,), None, segment.ref())
        assert "over the network" in ask(link, compute.FROM_WORKER, upload, compute.Read(1, 1)).failure.message
        upload = compute.Upload(2, "uint8", (4,), b"data")
        assert ask(link, compute.FROM_WORKER, upload, compute.Read(2, 2, segment.ref())).failure
    assert segment.memory[:4] == bytes(4)
    segment.close()


def test_a_keys_clients_share_one_quota(team):
    def five_mebibytes(client):
        tb.eval(held := tb.asarray(np.ones(5 * 2**20, "uint8"), device=client.device))
        return held

    with team.connect("alice") as first, team.connect("alice") as second, team.connect("bob") as other:
        held = five_mebibytes(first)
        with pytest.raises(tb.OutOfMemory, match="the key alice has 5 MiB in use of a memory_limit of 8 MiB"):
            five_mebibytes(second)
        five_mebibytes(other)
        del held
        assert first.memory().bytes == 0
        five_mebibytes(second)


@pytest.mark.parametrize("tag", [1, 3, 4, 5, 9], ids=["hello", "backends", "status", "stop", "join"])
@pytest.mark.parametrize(
    ("version", "remedy"), [(1, "Upgrade tensorbroker on this side"), (99, "Upgrade the pool")]
)
def test_a_version_mismatch_says_which_side_to_upgrade_whatever_else_has_changed(team, tag, version, remedy):
    with link_to(team, team.address, "root") as link:
        link.send(msgpack.packb([[tag, [version, "fields", ["of another", "form"]]]]))
        (refused,) = control.FROM_BROKER.decode(link.receive(30)[0])
    assert f"version {version}, and the pool speaks version {VERSION}. {remedy}" in refused.failure.message


def test_edits_to_the_allow_list_take_hold_while_the_pool_runs(folder, capfd):
    with Team(folder) as team:
        broker = team.serve()
        with team.connect("alice") as alice, team.connect("bob") as bob:
            tb.publish("kept", np.int32([1]), shared=True, device=bob.device)
            Path(folder, "allowed").write_text("klient alice\n")
            until(lambda: "the last good allow-list stays in force" in capfd.readouterr().err or time.sleep(0.2))
            team.allow({"bob": "client", "stranger": "client", "root": "operator"})
            until(lambda: [row.key for row in team.status().clients] == ["bob"])
            with pytest.raises(tb.AuthError, match="allow-list"):
                until(lambda: float(tb.ones(3, device=alice.device).sum()) != 3)
            assert (float(tb.ones(3).sum()), bob.stats().recoveries) == (3, 0)
        assert command("stop", "--address", team.address, *team.flags("pool")).returncode == 0
        assert broker.wait(10) == 0
        team.serve()
        with team.connect("stranger"), pytest.raises(tb.AuthError, match="published by bob"):
            tb.unpublish("kept")
