"""`precision=` lets an engine round the factors of products, and nothing else."""

import pickle

import numpy as np
import onnx
import pytest

import tensorbroker as tb
from support.arrays import same

# The last bit is one that no lower precision holds.
X = np.full((256, 256), 1 + 2**-13, "float32")
EYE = np.eye(256, dtype="float32")


def product_model():
    ports = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, X.shape)] for name in "xy"]
    node, weights = onnx.helper.make_node("MatMul", ["x", "w"], ["y"]), onnx.numpy_helper.from_array(EYE, "w")
    return onnx.helper.make_model(onnx.helper.make_graph([node], "product", *ports, [weights]))


def rounded(client):
    return np.ones_like(X) if (client.engine, client.backend) == ("torch", "gpu") else X


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
def test_only_the_calls_that_ask_for_it_are_rounded(client, precision):
    weights = tb.publish("eye", EYE)
    exact, loose = (tb.compile(lambda x: (x @ weights, x + x), precision=p) for p in ("highest", precision))
    for _ in range(4):
        results = [function(X) for function in (exact, loose) * 3]
        for (product, total), expected in zip(results, (X, rounded(client)) * 3):
            same(product, expected)
            same(total, X + X)
    if client.engine != "wgpu":
        same(loose(X.astype("float64"))[0], X.astype("float64"))
    tb.unpublish("eye")


def test_a_model_keeps_its_precision_when_published_or_pickled(client):
    exact, loose = tb.onnx.load(product_model()), tb.onnx.load(product_model(), precision="float16")
    tb.publish("loose", loose)
    assert tb.lookup("loose").version == pickle.loads(pickle.dumps(loose)).version == loose.version != exact.version
    same(tb.lookup("loose")(X), rounded(client))
    same(exact(X), X)
    tb.unpublish("loose")


def test_calls_of_different_precision_never_share_a_batch(cpu):
    weights = tb.publish("shared eye", EYE)
    functions = [tb.compile(lambda x: x @ weights, precision=p) for p in ("highest", "tf32", "float16", "bfloat16")]
    for _ in range(3):
        tb.eval([function(X) for function in functions])
    assert cpu.stats().merged_calls == 0
    tb.eval([functions[1](X) for _ in range(8)])
    assert cpu.stats().merged_calls > 0
    tb.unpublish("shared eye")


def test_an_unknown_precision_is_refused_at_once():
    for attempt in (lambda: tb.compile(precision="half"), lambda: tb.onnx.load(b"", precision=None)):
        with pytest.raises(ValueError, match=r"precision: .* is not one of highest, tf32, float16, bfloat16"):
            attempt()
