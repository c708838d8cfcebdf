"""In a pool with keys, what a client publishes is its own unless it shares it."""

import json
import os
import tempfile
import urllib.request

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same
from support.decoders import decoder, greedy
from support.models import parsed
from support.network import Team
from support.pools import until
from tensorbroker._programs.publishing import entry, handles, with_store
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.ops.dtypes import Spec

SECRET, OTHER = np.int32([4, 8, 15, 16]), np.int32([23, 42])


@pytest.fixture(scope="module")
def served():
    with tempfile.TemporaryDirectory() as folder, Team(folder) as team:
        team.dashboard = team.serve("--http", "0").stdout.readline().split()[-1].rstrip("/")
        yield team


@pytest.fixture
def team(served):
    yield served
    with served.connect("root"):
        while names := tb.published():
            tb.unpublish(names[0])


@pytest.fixture
def alice(team):
    with team.connect("alice") as client:
        yield client.device


@pytest.fixture
def bob(team):
    with team.connect("bob") as client:
        yield client.device


@pytest.fixture
def root(team):
    with team.connect("root") as client:
        yield client.device


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def ask(device, request):
    return with_store(device._owner, lambda link: link.ask(request))


def failure(deed):
    with pytest.raises((KeyError, ValueError, tb.Error)) as caught:
        deed()
    return type(caught.value), str(caught.value)


def test_a_private_name_is_seen_by_its_key_and_by_operators_alone(team, alice, bob, root):
    before = failure(lambda: tb.lookup("plans", device=bob)), failure(lambda: tb.unpublish("plans", device=bob))
    tb.publish("plans", SECRET, device=alice)
    assert tb.published(device=bob) == []
    after = failure(lambda: tb.lookup("plans", device=bob)), failure(lambda: tb.unpublish("plans", device=bob))
    assert after == before
    assert failure(lambda: tb.lookup("alice:plans", device=bob))[0] is KeyError
    with team.connect("alice") as second:
        for device in (second.device, root):
            assert tb.published(device=device) == ["plans"]
            same(tb.lookup("plans", device=device), SECRET)
    tb.unpublish("plans", device=root)
    assert tb.published(device=alice) == []


def test_shared_names_and_an_operators_are_seen_by_all(alice, bob, root):
    model = parsed("g (float[4] x) => (float[4] y) { y = Mul(x, w) }", w=np.float32(SECRET))
    tb.publish("model", tb.onnx.load(model, device=alice), shared=True, device=alice)
    tb.publish("table", OTHER, device=root)
    assert tb.published(device=bob) == ["model", "table"]
    same(tb.lookup("model", device=bob)(np.ones(4, "float32")), np.float32(SECRET))
    same(tb.lookup("table", device=bob), OTHER)


def test_each_publishing_says_anew_whether_the_name_is_shared(alice, bob):
    for shared in (False, True, False):
        tb.publish("w", SECRET, shared=shared, device=alice)
        assert (tb.published(device=alice), tb.published(device=bob)) == (["w"], ["w"] * shared)
    with pytest.raises(TypeError, match="True or False"):
        tb.publish("w", SECRET, shared="no", device=alice)


def test_two_keys_can_use_one_name(alice, bob, root):
    tb.publish("w", SECRET, device=alice)
    tb.publish("w", OTHER, device=bob)
    assert tb.published(device=root) == ["alice:w", "bob:w"]
    with pytest.raises(KeyError, match="Ask for one of 'alice:w', 'bob:w'"):
        tb.lookup("w", device=root)
    same(tb.lookup("bob:w", device=root), OTHER)
    tb.publish("w", OTHER + 1, shared=True, device=bob)
    tb.publish("w", SECRET + 1, device=alice)
    assert tb.published(device=root) == ["alice:w", "w"]
    for device, value in ((alice, SECRET + 1), (bob, OTHER + 1), (root, OTHER + 1)):
        same(tb.lookup("w", device=device), value)
    with pytest.raises(tb.AuthError, match="published by bob"):
        tb.publish("w", SECRET, shared=True, device=alice)
    tb.unpublish("alice:w", device=root)
    same(tb.lookup("w", device=alice), OTHER + 1)


@pytest.mark.parametrize("name", ["w", None], ids=["published", "only held"])
def test_a_digest_gives_no_right_to_content_and_does_not_show_that_it_is_there(alice, bob, name):
    item = entry((), value := np.frombuffer(os.urandom(32), "int32"))
    forged = objects.Content(item.digest, Spec("int32", (8,)), value + 1)

    def attempts():
        return [
            ask(bob, objects.Hold(b"bob", (item.digest,), os.urandom(16))),
            failure(lambda: ask(bob, objects.Get(item.digest, 0))),
            failure(lambda: ask(bob, objects.Name("taken", (item,)))),
            failure(lambda: with_store(bob._owner, lambda s: s.put([forged]))),
            ask(bob, objects.Doubt((item.digest,))),
            failure(lambda: ask(bob, objects.MayRead(bytes(32), (item.digest,)))),
            failure(lambda: handles(bob._owner, [item])[()].numpy()),
            failure(lambda: (handles(bob._owner, [item])[()] + 1).numpy()),
        ]

    while_absent = attempts()
    held = tb.publish("w", value, device=alice)
    same(held + 1, value + 1)  # so the worker has a copy
    if name is None:
        tb.unpublish("w", device=alice)
    assert attempts() == while_absent
    assert while_absent[0] == objects.Missing((item.digest,))


def test_the_same_content_from_two_keys_is_stored_once_and_serves_both(team, alice, bob):
    value = np.arange(3_000_000, dtype="int32")
    tb.publish("a", value, device=alice)
    tb.publish("b", value, device=bob)
    until(lambda: len(list(team.folder.glob("objects/*.safetensors"))) == 1)
    tb.unpublish("a", device=alice)
    same(tb.lookup("b", device=bob), value)


def test_a_version_that_was_looked_up_stays_readable_once_its_name_is_private(alice, bob):
    tb.publish("w", SECRET + 5, shared=True, device=alice)
    old = tb.lookup("w", device=bob)
    tb.publish("w", OTHER, device=alice)
    same(old, SECRET + 5)


def test_http_shows_no_private_name(team, alice, root):
    tb.publish("plans", SECRET, device=alice)
    tb.publish("table", OTHER, device=root)
    assert [(row.name, row.bytes) for row in team.status().published] == [("plans", 16), ("table", 8)]
    (tb.lookup("plans", device=alice) + 1).numpy()
    until(lambda: "alice:plans" in [model.name for model in team.status().models])
    taken = team.status().time
    shown = until(lambda: (fields := json.loads(fetch(f"{team.dashboard}/status.json")))["time"] > taken and fields)
    assert {model["name"]: model["calls"] for model in shown["models"]}["(private to alice)"] > 0
    assert shown["published"][0] == {
        "name": "(private to alice)",
        "bytes": 16,
        "kind": "",
        "version": "",
        "published": 0,
    }
    assert [row["name"] for row in shown["published"][1:]] == ["table"]
    assert "plans" not in fetch(f"{team.dashboard}/status.json") + fetch(f"{team.dashboard}/metrics")


def test_the_stores_limit_does_not_show_what_another_key_has(folder):
    first, second = (np.full(2**20, n, "float32") for n in range(2))
    with Team(folder) as team:
        team.serve("--store-limit", "6MiB")
        with team.connect("alice"):
            tb.publish("a", first)
        with team.connect("bob"):
            refusals = [failure(lambda guess=guess: tb.publish("b", guess)) for guess in (first, second)]
        assert refusals[0] == refusals[1] and refusals[0][0] is tb.OutOfMemory


def test_private_names_and_holds_outlive_the_pool(folder):
    with Team(folder) as team:
        broker = team.serve()
        with team.connect("alice"):
            tb.publish("kept", SECRET)
            held = tb.publish("gone", OTHER)
            tb.unpublish("gone")
            broker.kill()
            broker.wait()
            team.serve(address=team.address)
            same(held + 1, OTHER + 1)
            same(tb.lookup("kept"), SECRET)
        with team.connect("bob"):
            assert tb.published() == []


def test_one_keys_prompt_is_never_found_in_the_cache_by_another(team):
    def reused_by(name):
        with team.connect(name) as client:
            tokens = list(tb.generate(tb.onnx.load(decoder()), range(40), 3))
            return client.stats().reused_tokens, tokens

    expected = greedy(decoder(), range(40), 3)
    assert list(map(reused_by, ["alice", "bob", "alice"])) == [(0, expected), (0, expected), (32, expected)]
