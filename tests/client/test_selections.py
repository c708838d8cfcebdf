"""A model that reads one row of a product computes only that row."""

import numpy as np
import pytest

import tensorbroker as tb
from support.layers import images
from support.models import nodes_of, parsed, reference
from tensorbroker._models.shared.selections import selected_early
from tensorbroker._programs.compiled import Compiled
from tensorbroker._programs.traces import Traces

W = images(8, 8, seed=1)


def as_a_model(function):
    compiled = Compiled(Traces([("batch", "length", 8)]), True, "highest")
    return lambda x: compiled.call(lambda x: selected_early([function(x)])[0], [x], {})


def block(x):
    y = tb.nn.layer_norm(x + tb.nn.attention(x, x, x) @ W)
    return y + tb.nn.gelu(y @ W + W[0]) @ W


def twice(y, first, second):
    return y[:, first] + y[:, second]


# Each with the rows that its products must compute, of 5.
CASES = {
    "first": (lambda x: block(x)[:, 0], [1, 1, 1]),
    "last, with its axis": (lambda x: block(x)[:, -1:] @ W, [1, 1, 1, 1]),
    "of two layers": (lambda x: block(block(x))[:, 0], [5, 5, 5, 1, 1, 1]),
    "the same one twice": (lambda x: twice(x @ W, 0, 0), [1]),
    "two": (lambda x: twice(x @ W, 0, -1), [5]),
    "and all": (lambda x: (y := x @ W)[:, 0] + y.mean(1), [5]),
    "after a softmax over rows": (lambda x: tb.nn.softmax(x @ W, axis=1)[:, 0], [5]),
    "beside a row that is broadcast": (lambda x: (x @ W * (x.mean(1, keepdims=True) @ W))[:, -1], [1, 1]),
    "of both factors' source": (lambda x: ((y := x @ W) @ y.mT @ y)[:, -1], [5, 5, 5]),
    "a column": (lambda x: (x @ W)[..., 0], [5]),
    "a text": (lambda x: (x @ W)[0], [5]),
    "part of it": (lambda x: (x @ W)[:, 0, :4], [5]),
}


@pytest.mark.parametrize("case", CASES)
def test_only_rows_that_nothing_reads_are_left_out(cpu, case):
    function, rows = CASES[case]
    compiled = as_a_model(function)
    assert [x.spec.shape[-2] for x in nodes_of(compiled, images(3, 5, 8)) if x.op == "matmul"] == rows
    for shape in [(3, 5), (2, 7), (4, 6), (1, 1), (1, 9)]:
        x = images(*shape, 8)
        np.testing.assert_allclose(compiled(x).numpy(), function(tb.asarray(x)).numpy(), 1e-4, 1e-4, strict=True)


def test_an_onnx_model_that_takes_its_first_token_computes_only_that(cpu):
    source = parsed(
        "g (float[B, N, 8] x) => (float[] y) { p = MatMul(x, w) y = Gather<axis=1>(p, first) }",
        w=W,
        first=np.array(0),
    )
    model, inputs = tb.onnx.load(source), {"x": images(3, 5, 8)}
    assert [x.spec.shape for x in nodes_of(model, inputs) if x.op == "matmul"] == [(3, 1, 8)]
    np.testing.assert_allclose(model(inputs).numpy(), reference(source, inputs)[0], 1e-4, 1e-4)


def test_such_a_function_is_still_packed(client):
    def function(x):
        return block(x)[:, 0] + (tb.nn.softmax(x @ x.mT) @ x @ W)[:, -1]

    compiled = as_a_model(function)
    for shape in [(2, 5), (3, 7), (2, 9)]:
        x = images(*shape, 8)
        np.testing.assert_allclose(compiled(x).numpy(), function(tb.asarray(x)).numpy(), 1e-4, 1e-4)
    assert client.stats().packed_calls and not client.stats().unpacked
