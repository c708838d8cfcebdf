"""A program is bound to its published weights once, and a call then does no work for them."""

import sys
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same, sample
from support.models import parsed
from support.pools import kill, until
from tensorbroker_protocol.messages import compute


def function_of(count):
    weights = tb.publish(f"bound{count}", {str(n): np.full(2, n, "float32") for n in range(count)})
    return tb.compile(lambda x: sum(weights.values(), x))


def model_of(count):
    nodes = " ".join(f"x{n + 1} = Add(x{n}, w{n})" for n in range(count))
    weights = {f"w{n}": np.full(16, n, "float32") for n in range(count)}
    return tb.onnx.load(parsed(f"bound (float[16] x0) => (float[16] x{count}) {{ {nodes} }}", **weights))


@pytest.fixture
def with_weights(monkeypatch):
    """For each handle that a Bind with weights has gone out for, whether it is still bound."""
    handles, encode = {}, compute.TO_WORKER.encode

    def noting(records):
        for record in records:
            if type(record) is compute.Bind and record.weights:
                handles[record.handle] = True
            elif type(record) is compute.Unbind:
                handles.update({handle: False for handle in record.handles if handle in handles})
        return encode(records)

    monkeypatch.setattr(compute.TO_WORKER, "encode", noting)
    return handles


def lines_run(work):
    """In the package. The wait for an answer takes any number, so the channel's do not count."""
    lines = []

    def note(frame, event, _):
        if "/client/tensorbroker/" in (path := frame.f_code.co_filename) and "_transport" not in path:
            lines.append(event)
            return note

    sys.settrace(note)
    try:
        work()
    finally:
        sys.settrace(None)
    return len(lines)


@pytest.mark.parametrize(("make", "size"), [(function_of, 2), (model_of, 16)])
@pytest.mark.parametrize("finish", [tb.eval, tb.Tensor.numpy])
def test_a_call_takes_the_same_steps_and_bytes_for_any_number_of_weights(cpu, monkeypatch, make, size, finish):
    costs, sizes, encode = [], [], compute.TO_WORKER.encode
    monkeypatch.setattr(compute.TO_WORKER, "encode", lambda records: sizes.append(len(x := encode(records))) or x)
    functions = {count: make(count) for count in (1, 200)}
    for count, function in functions.items():
        same(function(np.zeros(size, "float32")), np.full(size, count * (count - 1) / 2, "float32"))
        sizes.clear()
        costs.append(min(lines_run(lambda f=function: finish(f(sample(size)))) for _ in range(9)))
        assert max(sizes) < 150
    assert costs[1] <= 1.1 * costs[0]


@pytest.mark.parametrize("how", ["drop", "dispose"])
def test_weights_are_unbound_and_leave_the_store_without_another_call(serve, folder, with_weights, how):
    with tb.connect(serve("--no-gpu").address, backend="cpu"):
        held = {"w": tb.publish("w", np.ones(5000, "float32"))}
        scale = tb.compile(lambda x: x * held["w"])
        same(scale(sample(5000)), sample(5000))
        same(held["w"] * sample(5000), sample(5000))
        tb.unpublish("w")
        assert list(with_weights.values()) == [True, True]
        held.clear() if how == "drop" else held["w"].dispose()
        until(lambda: not any(with_weights.values()))
        until(lambda: not list(Path(folder).glob("pool.objects/*.safetensors")))


def test_a_disposed_weight_raises_though_a_copy_keeps_its_value(cpu):
    weights = tb.publish("bound", {"w": np.float32([2, 3])})
    scale, copy = tb.compile(lambda x: x * weights["w"]), weights["w"].copy()
    same(scale(np.ones(2, "float32")), np.float32([2, 3]))
    weights["w"].dispose()
    with pytest.raises(tb.Disposed):
        scale(np.ones(2, "float32"))
    same(copy, np.float32([2, 3]))


def test_a_write_to_a_copy_of_a_weight_is_seen(cpu):
    published = tb.publish("bound", np.float32([2, 3]))
    w = published.copy()
    scale = tb.compile(lambda x: x * w)
    for expected in ([2, 3], [3, 4], [4, 5]):
        same(scale(np.ones(2, "float32")), np.float32(expected))
        w += 1
    w[...] = published
    same(scale(np.ones(2, "float32")), np.float32([2, 3]))


def test_published_arguments_join_the_captured_weights_in_their_places(client):
    weights = tb.publish("bound", {name: np.array([n]) for n, name in enumerate("abcd", 1)})
    digits = tb.compile(lambda x, y: x * 1000 + weights["a"] * 100 + y * 10 + weights["b"])
    five, own = np.array([5]), tb.asarray([6])
    pairs = [(five, weights["c"]), (weights["c"], five), (weights["d"], weights["d"]), (own, weights["a"])]
    assert [digits(*pair).item() for pair in pairs] == [5132, 3152, 4142, 6112]


def test_more_programs_than_there_are_handles_all_run(cpu):
    w = tb.publish("bound", np.arange(compute.MAX_HANDLES + 20))
    for _ in range(2):
        assert [int(w[n] + 1) for n in range(w.size)] == list(range(1, w.size + 1))
    assert cpu.stats().recoveries == 0


def test_a_replay_binds_dropped_weights_again_and_then_lets_them_go(serve, folder, with_weights):
    with tb.connect(serve("--no-gpu").address, backend="cpu") as client:
        held = [tb.publish("w", np.full(5000, 3, "float32"))]
        tb.eval(y := tb.compile(lambda x: x * held[0])(sample(5000)))
        held.clear()
        tb.unpublish("w")
        client.stats()
        with_weights.clear()
        kill(client.worker.pid)
        same(y, sample(5000) * 3)
        until(lambda: list(with_weights.values()) == [False])
        until(lambda: not list(Path(folder).glob("pool.objects/*.safetensors")))


@pytest.mark.parametrize("size", [2**11, 2**14, 2**16])
def test_a_captured_host_array_is_sent_once_to_each_worker(serve, monkeypatch, size):
    table, sizes, encode = np.arange(size, dtype="float32"), [], compute.TO_WORKER.encode
    largest = tb.compile(lambda x: (x + table).max())
    monkeypatch.setattr(compute.TO_WORKER, "encode", lambda records: sizes.append(len(x := encode(records))) or x)
    with tb.connect(serve("--no-gpu").address, backend="cpu", recover=False) as client:
        assert largest(np.ones(1, "float32")).item() == size
        sizes.clear()
        assert largest(np.zeros(1, "float32")).item() == size - 1
        assert max(sizes) < 150
        kill(client.worker.pid)
        client._session.connection.worker.channel.broken = True
        assert largest(np.ones(1, "float32")).item() == size
