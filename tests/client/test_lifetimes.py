"""A tensor goes when it is told to, and at no other time."""

import asyncio
import copy
import pickle
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same, sample
from support.pools import frozen, run_python


def test_tidy_frees_all_but_what_is_kept(client):
    before = tb.ones(2000) + 0
    with tb.tidy() as outer:
        with tb.tidy() as inner:
            lost = before + 1
            passed = inner.keep({"a": [lost * 2, lost * 3]})["a"]
            before += 1
            assert client.memory().tensors == 4
        assert client.memory().tensors == 3
        kept = outer.keep(passed[0])
    assert client.memory().tensors == 2
    same(kept + before, np.full(2000, 6, "float32"))
    for gone in (lost, passed[1]):
        with pytest.raises(tb.Disposed, match="tidy"):
            gone + 1


def test_tidy_frees_after_an_error_and_leaves_other_threads_alone(cpu):
    theirs = []
    with pytest.raises(ZeroDivisionError), tb.tidy():
        ours = tb.ones(3)
        thread = threading.Thread(target=lambda: theirs.append(tb.ones(3)))
        thread.start()
        thread.join()
        raise ZeroDivisionError
    assert (repr(ours), theirs[0].tolist()) == ("Tensor(shape=(3,), dtype=float32, disposed)", [1, 1, 1])


USES = [
    *("x + 1", "x.numpy()", "x.T", "x[0]", "x[[0]]", "x[0] = 1", "x += 1", "tb.sum(x)", "tb.eval(x)", "str(x)"),
    *(
        "x.copy()",
        "tb.asarray(x)",
        "tb.concat([x])",
        "tb.ones(3)[x]",
        "double(x)",
        "x.numpy_async()",
        "x.astype(int)",
    ),
]


@pytest.mark.parametrize("use", USES)
def test_using_a_disposed_tensor_raises(cpu, use):
    double, base = tb.compile(lambda x: x * 2), tb.arange(3)
    double(base)
    view = base[:]
    for x in (tb.arange(3), base[::-1], base):
        x.dispose()
        x.dispose()
        with pytest.raises(tb.Disposed):
            exec(use, {"tb": tb, "x": x, "double": double})
        assert x.shape == (3,)
    same(view, [0, 1, 2])


def test_a_compiled_function_raises_once_what_it_captured_is_disposed(cpu):
    w = tb.ones(2)
    scale = tb.compile(lambda x: x * w)
    scale(sample(2))
    w.dispose()
    with pytest.raises(tb.Disposed):
        scale(sample(2))


def test_views_outlive_their_disposed_base_and_then_free_it(client):
    x = tb.zeros(2000) + 0
    first, second = x[:3], x[1:4]
    x.dispose()
    first += 1
    same(second, np.float32([1, 1, 0]))
    first.dispose()
    assert client.memory().bytes >= 8000
    del second
    assert client.memory().bytes == 0


def test_a_copy_costs_nothing_until_it_is_written(client):
    x = tb.zeros(2000) + 1
    copies = [x.copy(), copy.copy(x), tb.asarray(x, copy=True)]
    assert client.memory().bytes == 8000
    copies[0][0] = 5
    assert client.memory().bytes == 16_000
    assert [float(tensor[0]) for tensor in (x, *copies)] == [1, 5, 1, 1]


def test_a_deep_copy_is_independent_and_outlives_the_original(client):
    w = tb.arange(4) * 2
    model = SimpleNamespace(layers=[w, w], row=w[1:], device=w.device)
    twin = copy.deepcopy(model)
    w += 1
    w.dispose()
    del model
    assert (twin.layers[0] is twin.layers[1], twin.device) == (True, client.device)
    same(twin.layers[0][1:] + twin.row, [4, 8, 12])


def test_pickle_carries_values_to_another_process(client, pool):
    data = pickle.dumps({"x": (tb.arange(6, dtype="int16") * 2).reshape(2, 3).T})
    code = "import pickle; print(repr(pickle.loads(bytes.fromhex(sys.argv[1]))['x'][2] + 1))"
    env = {"TENSORBROKER_ADDRESS": pool.address, "TENSORBROKER_BACKEND": "cpu"}
    assert run_python(code, data.hex(), env=env) == "Tensor([ 5, 11], dtype=int16)"


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_read_in_flight_survives_disposal_and_overwriting(client, size):
    x = tb.ones(size) + 1
    with frozen(client.worker.pid):
        whole, part = x.numpy_async(), x[1:].numpy_async()
        x[...] = 0
        x.dispose()
    assert [set(asyncio.run(read)) for read in (whole, part)] == [{2}, {2}]


def test_a_tensor_moves_between_backends(cpu, wgsl):
    a = sample((1, 65, 65, 256))
    made = tb.asarray(a, device=cpu.device) * 2
    moved = made.to_device(wgsl.device)
    assert made.to_device(cpu.device) is made
    made.dispose()
    same((moved + moved).to_device(cpu.device), a * 4)
    assert (moved.device, wgsl.stats().dispatches, wgsl.stats().fallbacks) == (wgsl.device, 1, {})
