"""Layers that an export spells out reach the worker as layers, and what only looks like one does not."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close
from support.layers import images
from support.models import parsed, reference
from tensorbroker._session.sender import Sender
from tensorbroker_protocol.graph import parse_template
from tensorbroker_protocol.layers import LAYERS

NUMBERS = {"zero": 0, "one": 1, "two": 2, "three": 3, "half": 0.5, "eps": 1e-3, "root": 2**0.5, "least": -3.4e38}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
MEAN = "ReduceMean<axes=[-1]>"
VARIANCE = f"s = Pow(d, two) v = {MEAN}(s) e = Add(v, eps) r = Sqrt(e)"
SCORES = "t = Transpose<perm=[0, 2, 1]>(x) p = MatMul(x, t) seen = Less(t, one) m = Gather<axis=1>(seen, first)"
MIXED = "w = Softmax<axis=-1>(s) y = MatMul(w, x)"
CASES = [
    (f"m = {MEAN}(x) d = Sub(x, m) {VARIANCE} y = Div(d, r)", "normalise"),
    (f"d = Identity(x) {VARIANCE} i = Div(one, r) y = Mul(d, i)", "normalise"),
    (f"m = ReduceMean<axes=[0]>(x) d = Sub(x, m) {VARIANCE} y = Div(d, r)", "normalise"),
    (f"m = {MEAN}(x) d = Sub(x, m) {VARIANCE} y = Div(x, r)", ""),
    ("a = Div(x, root) e = Erf(a) l = Add(e, one) p = Mul(x, l) y = Mul(p, half)", "gelu"),
    ("a = Div(x, root) e = Erf(a) l = Add(one, e) p = Mul(x, half) y = Mul(l, p)", "gelu"),
    ("a = Div(x, two) e = Erf(a) l = Add(e, one) p = Mul(x, l) y = Mul(p, half)", ""),
    (
        "c = Pow(x, three) k = Mul(cubic, c) s = Add(x, k) a = Mul(s, slope) t = Tanh(a) l = Add(t, one)"
        " p = Mul(half, x) y = Mul(p, l)",
        "gelu",
    ),
    (f"{SCORES} b = Cast<to=1>(m) d = Div(p, three) s = Add(d, b) {MIXED}", "attention"),
    (f"{SCORES} d = Mul(p, half) s = Where(m, d, least) {MIXED}", "attention"),
    (f"{SCORES} b = Cast<to=1>(m) d = Where(m, least, p) s = Add(b, d) {MIXED}", "attention"),
    (f"{SCORES} s = Where(m, p, one) {MIXED}", "softmax"),
    (f"{SCORES} w = Softmax<axis=1>(p) y = MatMul(w, x)", "softmax"),
    (
        "q = Mul(x, half) t = Transpose<perm=[0, 2, 1]>(x) k = Mul(t, root) s = MatMul(q, k)"
        " w = Softmax<axis=-1>(s) n = IsNaN(w) z = Where(n, zero, w) y = MatMul(z, x)",
        "attention",
    ),
]


@pytest.mark.parametrize(("body", "layer"), CASES)
def test_a_spelt_out_layer(cpu, monkeypatch, body, layer):
    monkeypatch.setattr(Sender, "send_leftovers", lambda *_: False)
    constants = {name: np.array(value, "float32") for name, value in NUMBERS.items()}
    graph = parsed(f"g (float[2, N, 8] x) => (float[2, N, 8] y) {{ {body} }}", first=np.int64([0]), **constants)
    model = tb.onnx.load(graph)
    for x in (images(2, 5, 8), images(2, 9, 8)):
        result = model(x)
        assert {entry.op for entry in parse_template(result._node.payload.structure).entries} & LAYERS.keys() == {
            *layer.split()
        }
        close(result, reference(graph, {"x": x})[0], atol=1e-5)
