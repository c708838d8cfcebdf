"""`tb.profile` writes a trace of every stage that a request passes, and changes no result."""

import json
import os
import signal

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import sample


def spans(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def test_each_stage_of_a_request_is_in_the_trace(wgsl, tmp_path):
    a, b = sample((300, 211)), sample((211, 300), seed=1)
    before = wgsl.stats().dispatches
    with tb.profile(tmp_path / "trace.json") as seconds:
        result = tb.sort(tb.asarray(a) @ tb.asarray(b), axis=1).numpy()
    np.testing.assert_array_equal(result, np.sort(a @ b, axis=1))
    events = spans(tmp_path / "trace.json")
    assert {"client", "socket", "planner", "upload", "dispatch", "kernel", "read"} <= {e["cat"] for e in events}
    kernels = [event for event in events if event["cat"] == "kernel"]
    assert len(kernels) == wgsl.stats().dispatches - before
    assert any(event["name"].startswith("matmul 1x300x211x300") for event in kernels)
    assert seconds["kernel"] == pytest.approx(sum(event["dur"] for event in kernels) / 1e6, rel=0.01)
    # Every kernel ran between the request's leaving and its answer's arrival.
    there, back = (event for event in events if event["cat"] == "socket")
    assert all(
        there["ts"] <= event["ts"] <= back["ts"] - event["dur"] + 1 and event["dur"] > 0 for event in kernels
    )


def test_a_served_model_is_traced_on_its_short_path_too(client, tmp_path):
    weights, x = tb.publish("profiled", sample((40, 40))), sample((2, 40), seed=1)
    model = tb.compile(lambda x: x @ weights)
    for _ in range(5):
        model(x).numpy()
    with tb.profile(tmp_path / "trace.json"):
        for _ in range(7):
            np.testing.assert_array_equal(model(x).numpy(), x @ sample((40, 40)))
    names = [(event["cat"], event["name"]) for event in spans(tmp_path / "trace.json")]
    assert names.count(("worker", "Call")) == names.count(("socket", "from the worker")) == 7
    assert [stage for stage, _ in names].count("kernel") == 7


def test_only_this_clients_work_in_the_block_is_traced(pool, cpu, tmp_path):
    with tb.connect(pool.address, backend="cpu") as other:
        (tb.ones(3, device=cpu.device) + 1).numpy()
        with tb.profile(tmp_path / "trace.json", device=cpu.device):
            (tb.ones(3, device=other.device) + 1).numpy()
    assert spans(tmp_path / "trace.json") == []


def test_the_trace_is_written_when_the_block_raises_and_after_a_crash(serve, tmp_path):
    with tb.connect(serve().address, backend="cpu") as client, pytest.raises(IndexError):  # noqa: SIM117
        with tb.profile(tmp_path / "trace.json"):
            os.kill(client.worker.pid, signal.SIGKILL)
            tb.take(tb.arange(3), tb.asarray([7])).numpy()
    assert "worker" in {event["cat"] for event in spans(tmp_path / "trace.json")}


def test_a_bad_path_or_a_second_profile_is_refused_before_the_work(cpu, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"), tb.profile(tmp_path / "missing" / "trace.json"):
        pytest.fail("the block ran")
    with tb.profile(tmp_path / "outer.json"), pytest.raises(RuntimeError, match="already being profiled"):  # noqa: SIM117
        with tb.profile(tmp_path / "inner.json"):
            pytest.fail("the block ran")
