"""Fetches reach a local worker by a plain socket, in order with all that ZeroMQ carries."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import sample
from support.crowd import is_waiting
from support.pools import frozen, until
from tensorbroker_protocol.host import linux

double = tb.compile(lambda x: x * 2)


def channel(client):
    return client._session.connection.worker.channel


def warm(client):
    until(lambda: double(sample(4)).numpy().size and channel(client)._shortcut.greeted)


def test_a_fetch_passes_no_zeromq_socket(client, monkeypatch):
    warm(client)
    with monkeypatch.context() as patch:
        patch.setattr(channel(client)._requests, "send", lambda *_: pytest.fail("it went by ZeroMQ"))
        patch.setattr(type(channel(client)._replies.socket), "recv", lambda *_: pytest.fail("it came by ZeroMQ"))
        for size in (1, 4, 16_000):
            np.testing.assert_array_equal(double(sample(size)).numpy(), sample(size) * 2)


def test_a_later_message_does_not_overtake_it(cpu):
    warm(cpu)
    x = tb.asarray(sample(4))
    tb.eval(x)
    with ThreadPoolExecutor(2) as threads:
        with frozen(cpu.worker.pid):
            answer = threads.submit(double(x).numpy)
            until(lambda: is_waiting(cpu))
            number = channel(cpu).sent
            x.dispose()
            later = threads.submit(cpu.stats)
            until(lambda: channel(cpu).sent > number)
        np.testing.assert_array_equal(answer.result(), sample(4) * 2)
        assert later.result().recoveries == 0


def test_a_client_that_cannot_reach_it_does_without(pool):
    with tb.connect(pool.address, backend="cpu") as client:
        channel(client)._shortcut_name = "tensorbroker-in-another-container"
        for _ in range(3):
            np.testing.assert_array_equal(double(sample(4)).numpy(), sample(4) * 2)
        assert channel(client)._shortcut is None


def test_a_stranger_is_turned_away(cpu):
    with linux.connect_for_packets(channel(cpu)._shortcut_name) as stranger:
        stranger.settimeout(30)
        stranger.send(b"not a token")
        assert stranger.recv(100) == b""


def test_a_call_that_its_worker_dies_under_is_replayed(serve):
    with tb.connect(serve().address, backend="cpu") as client, ThreadPoolExecutor(1) as thread:
        warm(client)
        os.kill(victim := client.worker.pid, signal.SIGSTOP)
        answer = thread.submit(double(sample(4)).numpy)
        until(lambda: is_waiting(client))
        os.kill(victim, signal.SIGKILL)
        np.testing.assert_array_equal(answer.result(), sample(4) * 2)
        assert client.stats().recoveries == 1


def test_spinning_can_be_switched_off(serve, wgsl_backend, monkeypatch):
    yields = []
    monkeypatch.setattr(os, "sched_yield", lambda: yields.append(1))
    monkeypatch.setattr("tensorbroker._transport.channel._FORESEEN_SECONDS", 60)
    address = serve(env={"TENSORBROKER_SPIN": "off"}).address
    for setting in ("0", "1"):
        monkeypatch.setenv("TENSORBROKER_SPIN", setting)
        assert not yields
        with tb.connect(address, backend=wgsl_backend, host_threshold=0):
            assert [float(tb.ones(n).sum()) for n in range(1, 9)] == list(range(1, 9))
    assert yields
    monkeypatch.setenv("TENSORBROKER_SPIN", "sometimes")
    with pytest.raises(ValueError, match="TENSORBROKER_SPIN"):
        tb.connect(address)
