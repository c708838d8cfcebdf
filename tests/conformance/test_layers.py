"""An engine's own kernel for a layer gives what the layer's expansion does."""

from functools import partial
from importlib import import_module
from itertools import product

import numpy as np
import pytest
import scipy.special

import tensorbroker as tb
from support.arrays import close
from support.layers import LAYERS, LINE, W, images
from support.rig import Rig
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker import selftest
from tensorbroker_worker.scheduling.memory import Value

X = images(2, 8, 6, 7)


@pytest.fixture(scope="module")
def expected(pools):
    """The NumPy engine has only the expansions."""
    with tb.connect(pools("numpy").address, backend="cpu"):
        wide = [tb.asarray(array, dtype="float64") for array in (X, W, LINE)]
        return {name: function(*wide).numpy() for name, function in LAYERS.items()}


def test_layers_among_other_ops(expected, client):
    weights = tb.publish("layers", {"w": W, "line": LINE})
    rounds = (client.engine, client.backend) == ("torch", "gpu")
    slacks = {"highest": 2e-5} | ({"tf32": 0.04, "float16": 0.04, "bfloat16": 0.3} if rounds else {})
    for (precision, slack), (name, function) in product(slacks.items(), LAYERS.items()):
        compiled = tb.compile(partial(function, **weights), precision=precision)
        for _ in range(4 if rounds else 1):  # the last replays a graph
            np.testing.assert_allclose(
                compiled(X).numpy(), expected[name], slack, slack, err_msg=f"{name}, {precision}"
            )
    tb.unpublish("layers")


@pytest.mark.parametrize(("precision", "slack"), [("highest", 2e-5), ("float16", 0.04)])
def test_a_cards_code_for_layers(expected, cpu, monkeypatch, precision, slack):
    pytest.importorskip("torch")
    import_module("support.card_on_cpu").install(monkeypatch)
    rig = Rig("torch", adapters=False)
    for name, function in LAYERS.items():
        call = tb.compile(function, precision=precision)(X, W, LINE)._node.payload
        arrays = [node.payload.array for node in call.inputs]
        values = [
            Value(Spec("float32", x.shape), x, digest=str(x.shape) if x.shape != X.shape else None) for x in arrays
        ]
        actual = rig.lanes.complete(
            selftest.Bench(rig.memory, rig.lanes).compute(
                call.program.structure, values, call.program.scalars + call.scalars
            )
        )
        np.testing.assert_allclose(actual, expected[name], slack, slack, err_msg=name)


def attended(query, key, value, bias):
    scores = query.astype("float64") @ key.mT / query.shape[-1] ** 0.5 + bias
    return np.nan_to_num(scipy.special.softmax(scores, -1)) @ value


@pytest.mark.parametrize(
    ("heads", "queries", "keys", "depth", "width"), [(3, 1, 700, 16, 16), (300, 70, 45, 8, 8), (2, 130, 3, 6, 70)]
)
def test_attention_of_each_proportion(client, heads, queries, keys, depth, width):
    query, key, value = (
        images(heads, queries, depth),
        images(heads, keys, depth, seed=1),
        images(keys, width, seed=2),
    )
    bias = np.where(images(heads, queries, keys) < 0.5, images(keys), -np.inf)
    bias[0, 0] = -np.inf
    bias[1, 0] = np.finfo("float32").min
    with np.errstate(invalid="ignore"):
        close(tb.nn.attention(query, key, value, bias), attended(query, key, value, bias), atol=2e-5)
    earlier = np.where(np.tri(queries, keys), 0, -np.inf)
    close(tb.nn.attention(query, key, value, causal=True), attended(query, key, value, earlier), atol=2e-5)


@pytest.mark.parametrize("engine", ["wgpu", "torch"], ids="on_{}".format, indirect=True)
def test_attention_takes_memory_by_the_length_and_not_its_square(pool, engine, backend):
    x = images(1, 1, 8192, 8)
    with tb.connect(pool.address, backend=backend, memory_limit="32MiB", op_fallback=False):
        actual = tb.nn.attention(x, x, x, causal=True)
        rows = [0, 1, 4095, 4096, 8191]
        close(
            actual[..., rows, :],
            attended(x[..., rows, :], x, x, np.where(np.arange(8192) <= np.c_[rows], 0, -np.inf)),
            atol=2e-5,
        )


@pytest.mark.parametrize("engine", ["torch"], ids=["on_torch"], indirect=True)
def test_a_long_convolution_runs_in_parts(client):
    scale = tb.arange(count := 4000 if client.backend == "gpu" else 60, dtype="float32").reshape(-1, 1, 1, 1)
    result = tb.nn.conv2d(scale * tb.ones((32, 34, 34)), tb.ones((128, 32, 3, 3)))
    close(result[:, -1, -1, -1], np.arange(count) * 288.0)


@pytest.mark.parametrize("causal", [False, True])
def test_a_nan_query_gives_nan_however_few_the_keys(client, causal):
    query, key = images(40, 5, 8), images(40, 5, 8, seed=1)
    query[:, 2] = np.nan
    assert np.isnan(tb.nn.attention(query, key, key, causal=causal).numpy()[:, 2]).all()


@pytest.mark.parametrize("keys", [5, 40])
@pytest.mark.parametrize("hiding", ["mask", "causal", "both"])
def test_a_hidden_key_does_no_harm(client, keys, hiding):
    query, key, value = (images(30, keys, 8, seed=seed) for seed in range(3))
    sees = np.arange(keys)[:, None] >= np.arange(keys)
    options = {"causal": hiding != "mask", "mask": {"mask": sees, "both": np.ones(keys, bool)}.get(hiding)}
    expected = tb.nn.attention(query, key, value, **options).numpy()
    key[:, 3], expected[:, 3:] = np.nan, np.nan
    np.testing.assert_allclose(tb.nn.attention(query, key, value, **options).numpy(), expected, 1e-5, 1e-6)
