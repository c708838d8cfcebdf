"""A server can look its model up for every request."""

import asyncio
import threading

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same, sample
from support.models import parsed
from support.pools import until, usage
from tensorbroker.onnx import Model
from tensorbroker_protocol.messages.objects import StoreLink


def scaling(factor):
    text = "following (float[rows, 16] x) => (float[rows, 16] y) { y = Mul(x, w) }"
    return parsed(text, w=np.full(16, factor, "float32"))


def noting(calls, name, method):
    def noted(*given):
        if threading.current_thread() is threading.main_thread():
            calls.append(name)
        return method(*given)

    return noted


def test_a_lookup_follows_new_versions_for_one_round_trip_and_no_new_trace(pool, client, monkeypatch):
    calls = []
    for kind, name in ((Model, "_run"), (StoreLink, "_exchange"), (StoreLink, "__init__")):
        monkeypatch.setattr(kind, name, noting(calls, name, getattr(kind, name)))
    versions = set()
    for factor in (2, 3):
        with tb.connect(pool.address, backend="cpu"):
            loaded = tb.onnx.load(scaling(factor))
            versions.add(version := tb.publish("following", loaded).version)
        same(tb.lookup("following")(sample((3, 16))), sample((3, 16)) * factor)
        assert factor == 2 or "_run" not in calls
        calls.clear()
        before = client.stats().round_trips
        for rows in (4, 5, 6):
            same(tb.lookup("following")(sample((rows, 16))), sample((rows, 16)) * factor)
        assert (calls, client.stats().round_trips - before) == (["_exchange"] * 3, 3)
        assert tb.lookup("following").version == version == loaded.version
    assert len(versions) == 2


def test_an_async_lookup_gives_the_same_and_raises_the_same(cpu):
    version = tb.publish("following", tb.onnx.load(scaling(5))).version
    assert asyncio.run(tb.lookup_async("following")).version == version
    with pytest.raises(KeyError, match="nothing is published as 'absent'"):
        asyncio.run(tb.lookup_async("absent"))


def test_a_name_that_another_client_removes_or_reuses_is_not_served_from_memory(pool, cpu):
    tb.publish("following", tb.onnx.load(scaling(2)))
    with tb.connect(pool.address, backend="cpu"):
        assert isinstance(tb.lookup("following", device=cpu.device), Model)
        tb.publish("following", sample(3))
        same(tb.lookup("following", device=cpu.device), sample(3))
        tb.unpublish("following")
        with pytest.raises(KeyError):
            tb.lookup("following", device=cpu.device)


def test_a_model_that_is_no_longer_looked_up_is_let_go(serve):
    address = serve().address
    with tb.connect(address, backend="cpu") as client:
        tb.publish("following", tb.onnx.load(scaling(2)))
        tb.lookup("following")(sample((3, 16))).numpy()
        until(lambda: usage(address, client.worker.pid).published_bytes)
        until(lambda: not client._session.connection.staging.live)
