"""`precision=` lets an engine round the factors of products, and nothing else."""

import pickle

import numpy as np
import onnx
import pytest

import tensorbroker as tb
from support.arrays import same
from support.models import nodes_of, parsed
from tensorbroker_protocol.ops.rules import OPS, PRODUCTS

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


def precisions_of(model, x):
    entries = [entry for entry in nodes_of(model, x) if entry.op in PRODUCTS]
    return [(entry.op, OPS[entry.op].attrs(*entry.attrs).precision) for entry in entries]


def mixed_model():
    """The second product would overflow float16, so its author has kept it in float32."""
    text = """mixed (float16[256, 256] x) => (float[256, 256] y) {
        half = MatMul(x, narrow)
        wide = Cast<to = 1>(half)
        y = MatMul(wide, large)
    }"""
    return parsed(text, narrow=EYE.astype("float16"), large=EYE * 2**20)


def test_by_default_only_a_files_float16_products_may_be_rounded(client):
    model, x = tb.publish("mixed", tb.onnx.load(mixed_model())), X.astype("float16")
    for same_model in (model, tb.lookup("mixed"), pickle.loads(pickle.dumps(model))):
        assert precisions_of(same_model, x) == [("matmul", "float16"), ("matmul", "highest")]
        same(same_model(x), np.full_like(X, 2**20))
    tb.unpublish("mixed")


def test_a_precision_that_is_given_holds_for_float16_products_too(cpu):
    model, x = tb.onnx.load(mixed_model()), X.astype("float16")
    assert precisions_of(tb.onnx.load(mixed_model(), precision="highest"), x) == [("matmul", "highest")] * 2
    assert precisions_of(tb.compile(lambda x: model(x)), x) == [("matmul", "highest")] * 2


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("upcasts", [False, True])
def test_by_default_a_modules_products_have_the_precision_of_their_dtypes(cpu, dtype, upcasts):
    torch = pytest.importorskip("torch")
    from support.modules import Function, as_array

    def attend(linear, x):
        y = linear(torch.nn.functional.layer_norm(x, (8,)))
        keys = y.float() if upcasts else y
        return (keys @ keys.mT).softmax(-1).to(y.dtype) @ y

    x = torch.randn(4, 8).to(getattr(torch, dtype))
    found = precisions_of(tb.torch.load(Function(attend, linear=torch.nn.Linear(8, 8)).to(x.dtype), x), as_array(x))
    assert found == [("matmul", dtype), ("attention", "highest" if upcasts else dtype)]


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
    for attempt in (lambda: tb.compile(precision="half"), lambda: tb.onnx.load(b"", precision=16)):
        with pytest.raises(ValueError, match=r"precision: .* is not one of highest, tf32, float16, bfloat16"):
            attempt()
