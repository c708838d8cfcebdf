"""What the importer rewrites gives the results of the graph that it replaces, whatever the inputs hold."""

from itertools import product

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import tensorbroker as tb
from support.decoders import decoder, feed
from support.layers import images
from support.models import layers_of, nodes_of, parsed, reference

LEAST = float(np.finfo("float32").min)
NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "half": 0.5, "eps": 1e-3, "root": 2**0.5, "least": LEAST}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "never": -np.inf, "odd": 8.5}
# Sums of a few of these are exact, so they do not depend on the order of their terms. The last two have no square.
EXTREMES = [np.nan, np.inf, -np.inf, 2.0**60, -(2.0**60), 2.0**122, -(2.0**122)]
MEAN = "ReduceMean<axes=[-1]>"
VARIANCE = f"s = Pow(d, two) v = {MEAN}(s) e = Add(v, eps) r = Sqrt(e)"
ROWS = [
    (f"m = {MEAN}(x) d = Sub(x, m) {VARIANCE} y = Div(d, r)", "normalise"),
    (f"d = Identity(x) {VARIANCE} i = Div(one, r) y = Mul(d, i)", "normalise"),
    (f"m = ReduceMean<axes=[0]>(x) d = Sub(x, m) {VARIANCE} y = Div(d, r)", "normalise"),
    (f"m = {MEAN}(x) d = Sub(x, m) {VARIANCE} y = Div(x, r)", ""),
    ("s = Mul(x, x) t = ReduceSum(s, last) v = Div(t, odd) e = Add(v, eps) r = Sqrt(e) y = Div(x, r)", ""),
    ("a = Div(x, root) e = Erf(a) l = Add(e, one) p = Mul(x, l) y = Mul(p, half)", "gelu"),
    ("a = Div(x, root) e = Erf(a) l = Add(one, e) p = Mul(x, half) y = Mul(l, p)", "gelu"),
    ("a = Div(x, two) e = Erf(a) l = Add(e, one) p = Mul(x, l) y = Mul(p, half)", ""),
    (
        "c = Pow(x, three) k = Mul(cubic, c) s = Add(x, k) a = Mul(s, slope) t = Tanh(a) l = Add(t, one)"
        " p = Mul(half, x) y = Mul(p, l)",
        "gelu",
    ),
    ("y = BatchNormalization(x, scales, shifts, shifts, scales)", ""),
]
TURNED, PLAIN = "t = Transpose<perm=[0, 2, 1]>(k)", "w = Softmax<axis=-1>(s) y = MatMul(w, v)"
SAFE = "w = Softmax<axis=-1>(s) bad = IsNaN(w) z = Where(bad, zero, w) y = MatMul(z, v)"
# Each has its text, and whether it is one layer where queries, keys and values come from the same norm.
ATTENTIONS = {
    "no mask": (f"p = MatMul(q, t) s = Mul(p, half) {PLAIN}", True),
    "added": (f"p = MatMul(q, t) d = Div(p, three) s = Add(d, bias) {PLAIN}", True),
    "chosen -inf": (f"p = MatMul(q, t) s = Where(seen, p, never) {PLAIN}", True),
    "chosen and added": (f"p = MatMul(q, t) d = Where(seen, least, p) s = Add(bias, d) {PLAIN}", True),
    "added and chosen": (f"p = MatMul(q, t) d = Add(p, bias) s = Where(seen, d, least) {PLAIN}", True),
    "zeros for NaN": (f"a = Mul(q, half) b = Mul(t, root) p = MatMul(a, b) s = Add(p, bias) {SAFE}", True),
    "chosen 1": (f"p = MatMul(q, t) s = Where(seen, p, one) {PLAIN}", False),
    "over queries": ("p = MatMul(q, t) w = Softmax<axis=1>(p) y = MatMul(w, v)", False),
}
PROJECTED = "q = MatMul(n0, wq) k = MatMul(n1, wk) v = MatMul(n2, wv)"
SOURCES = {
    "one norm": f"n0 = LayerNormalization(x0, ones) n1 = Identity(n0) n2 = Identity(n0) {PROJECTED}",
    "three norms": " ".join(f"n{n} = LayerNormalization(x{n}, ones)" for n in range(3)) + f" {PROJECTED}",
    "inputs": "q = Identity(x0) k = Identity(x1) v = Identity(x2)",
}
WEIGHTS = {name: images(8, 8, seed=seed) / 2 for seed, name in enumerate(["wq", "wk", "wv"])}
WEIGHTS |= {"ones": np.ones(8), "scales": np.linspace(0.1, 3, 30), "shifts": np.linspace(-2, 2, 30)}


def assert_as_spelt_out(ports, body, feeds, may_be_nan=False):
    """Gives the model's layers. An element may have its true value where float32 overflows on the way."""

    def graph(kind, dtype):
        constants = {name: np.array(value, dtype) for name, value in (NUMBERS | WEIGHTS).items() if name in body}
        return parsed(
            f"g ({ports}) => (float[] y) {{ {body} }}".replace("float", kind), last=np.int64([-1]), **constants
        )

    model = tb.onnx.load(graph("float", "float32"))
    narrow, wide = ReferenceEvaluator(graph("float", "float32")), ReferenceEvaluator(graph("double", "float64"))
    for inputs in feeds:
        with np.errstate(all="ignore"):
            (expected,) = narrow.run(None, inputs)
            (true,) = wide.run(None, {k: x if x.dtype == bool else x.astype(float) for k, x in inputs.items()})
            actual = model(inputs).numpy()
            is_true = np.isclose(actual, true, 1e-4, 1e-4) & ~np.isclose(expected, true, 1e-4, 1e-4)
        expected = np.where(is_true | (may_be_nan & np.isnan(actual)), actual, expected)
        np.testing.assert_allclose(actual, expected, 1e-4, 1e-4, err_msg=body)
    return layers_of(model, inputs)


@pytest.mark.parametrize(("body", "layer"), ROWS)
def test_a_norm_or_an_activation(client, body, layer):
    x = images(2, 30, 8)
    for row, value in enumerate(EXTREMES):
        x[0, row, row % 8] = x[0, 10 + row] = value
        x[0, 20 + row, :2] = value, -value
    x[0, 8, 0], x[0, 9, 1] = LEAST, -LEAST
    # Where its squares overflow, the graph's row is zeros, which is no norm of it. PyTorch's kernel gives NaN.
    may_be_nan = (client.engine, layer) == ("torch", "normalise") and (abs(x) > 2.0**64).any(-1, keepdims=True)
    assert set(assert_as_spelt_out("float[2, 30, 8] x", body, [{"x": x}], may_be_nan)) == {*layer.split()}


def attention_inputs(length, is_normalised):
    """Each sequence has one fault: in a key that is hidden, in one that is seen, in all rows, or in the mask."""
    rng, cases = np.random.default_rng(length), []
    for name, place, value in product(["x0", "x1", "x2", "bias"], [(-1, 0), (0, 1), (..., 1), 1], EXTREMES):
        if is_normalised and name != "bias" and value in EXTREMES[-2:]:
            continue  # the test of norms has these
        case = {f"x{n}": rng.standard_normal((length, 8), "float32") for n in range(3)}
        case["seen"] = np.tri(length, dtype=bool) & (np.arange(length) < length - 1)
        case["seen"][2] = False
        case["bias"] = np.where(np.tri(length), rng.standard_normal((length, length)), -np.inf).astype("float32")
        case["bias"][3], case["bias"][4] = -np.inf, rng.choice([LEAST, LEAST / 2], length)
        if place == (..., 1):  # so that all of a query's scores have one sign
            case["x0"], case["x1"] = abs(case["x0"]), abs(case["x1"])
        case[name][place] = value
        cases.append(case)
    return {name: np.stack([case[name] for case in cases]) for name in cases[0]}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("kind", ATTENTIONS)
def test_attention(client, kind, source):
    body, is_fused = ATTENTIONS[kind]
    ports = ", ".join([*(f"float[B, N, 8] x{n}" for n in range(3)), "float[B, N, N] bias, bool[B, N, N] seen"])
    feeds = [attention_inputs(length, source != "inputs") for length in (5, 19)]
    layers = assert_as_spelt_out(ports, f"{SOURCES[source]} {TURNED} {body}", feeds)
    fused = is_fused and source == "one norm"
    assert (layers["attention"], layers["softmax"]) == (fused, not fused)


def test_a_decoders_step_gives_nan_where_its_graph_does(client):
    model, prompts = tb.onnx.load(source := decoder()), [[5, 17, 3]] * 4
    ours, theirs = list(model(feed(prompts))[1:]), reference(source, feed(prompts))[1:]
    for past in (ours, theirs):
        past[0][0, 0, 1] = past[1][1, 0, 0] = np.nan
        past[0][2, :, 2] = 1e20
    inputs = [feed([[1]] * 4, past, [[0, 1, 1, 1]] * 4) for past in (ours, theirs)]
    expected = reference(source, inputs[1])[0]
    assert np.isnan(expected).all(axis=(1, 2)).tolist() == [True, True, False, False]
    np.testing.assert_allclose(model(inputs[0])[0].numpy(), expected, 1e-4, 1e-4)


@pytest.mark.network
def test_minilm_keeps_its_layers(cpu):
    model, ids = tb.onnx.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"), np.ones((2, 9), "int64")
    inputs = dict.fromkeys([port.name for port in model.inputs], ids)
    assert layers_of(model, inputs) == {"attention": 6, "gelu": 6, "normalise": 13}


@pytest.mark.parametrize("hidden", [0, 1])
def test_a_constant_mask_is_dropped_only_if_it_hides_nothing(cpu, hidden):
    seen = np.arange(20)[None] >= hidden
    mask = (
        "size = Shape<end=2>(x0) wide = Expand(seen, size) bias = Where(wide, zero, never) b = Unsqueeze(bias, at)"
    )
    body = f"{SOURCES['one norm']} {TURNED} {mask} p = MatMul(q, t) s = Add(p, b) {SAFE}"
    constants = {name: np.array(value, "float32") for name, value in (NUMBERS | WEIGHTS).items() if name in body}
    source = parsed(f"g (float[B, 20, 8] x0) => (float[] y) {{ {body} }}", seen=seen, at=np.int64([1]), **constants)
    model, inputs = tb.onnx.load(source), {"x0": images(3, 20, 8)}
    np.testing.assert_allclose(model(inputs).numpy(), reference(source, inputs)[0], 1e-4, 1e-4)
    assert [len(x.operands) for x in nodes_of(model, inputs) if x.op == "attention"] == [3 + hidden]


@pytest.mark.parametrize("first", [0, 1])
def test_a_modules_mask_of_positions_is_dropped_only_if_it_hides_nothing(cpu, first):
    torch = pytest.importorskip("torch")
    from support.modules import Function, agrees

    def attend(x):
        seen = x.new_ones((), dtype=torch.bool) & (torch.arange(x.shape[1]) >= first)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, seen.expand(len(x), 20, -1))

    model = tb.torch.load(Function(attend), x := torch.randn(3, 20, 8))
    agrees(model, Function(attend), x)
    assert [len(entry.operands) for entry in nodes_of(model, x.numpy()) if entry.op == "attention"] == [3 + first]
