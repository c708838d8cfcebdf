"""A padded graph gives the results of the true sizes, whatever its padding holds."""

import warnings

import numpy as np
import pytest

import tensorbroker as tb
from support.graphs import interpret, with_rubbish
from support.layers import LAYERS, LINE, W, images
from support.sized_programs import SizedProgram, inputs
from tensorbroker._session.sender import Sender
from tensorbroker_protocol.ops.graph import parse_template
from tensorbroker_protocol.ops.rules import OPS
from tensorbroker_worker.compiler import costs
from tensorbroker_worker.compiler.padding import RULES
from tensorbroker_worker.compiler.variants import Variant
from tensorbroker_worker.scheduling.programs import Program, next_power


def check_padded(result, rng):
    """Compares the call behind a result with its padded form. Returns the ops of that, or None if it has none."""
    call = result._node.payload
    if not call.sizes:
        return None
    arrays = [node.payload.array if node.op == "upload" else tb.Tensor(node).numpy() for node in call.inputs]
    template = parse_template(call.program.structure)
    program = Program(call.program.structure, template, costs.HOST)
    program.variants.append(variant := Variant(template, call.sizes))
    sized = program.at(call.sizes)
    if (bucket := sized.bucket) is None:
        return None
    # A larger plan may stand in, with far more padding.
    if (larger := program.at(tuple(map(next_power, call.sizes)))) and larger.covers(sized):
        bucket = larger
    graph = variant.padded.template.at(bucket.sizes)
    given = [with_rubbish(array, spec, rng) for array, spec in zip(arrays, bucket.inputs)]
    scalars = call.program.scalars + call.scalars + variant.padded.scalars(bucket.sizes)
    with np.errstate(all="ignore"):
        padded = interpret(graph, [*given, np.frombuffer(sized.true_sizes, "int32")], scalars)
        exact = interpret(template.at(call.sizes), arrays, call.program.scalars + call.scalars)
    for actual, expected in zip(padded, exact, strict=True):
        np.testing.assert_allclose(actual.ravel()[: expected.size], expected.ravel(), rtol=1e-5, atol=1e-5)
    return {node.op for node in template.entries}


@pytest.fixture(autouse=True)
def calls_stay_unsent(monkeypatch):
    """The tests read a call's inputs, which it lets go of when it is sent."""
    monkeypatch.setattr(Sender, "send_leftovers", lambda *_: False)


def test_every_op_has_a_rule():
    assert OPS.keys() - RULES.keys() == {"input", "scalar"}


def test_padding_reaches_no_result_of_a_random_program(cpu, long):
    count, rng, padded = 3000 if long else 250, np.random.default_rng(0), 0
    for seed in range(count):
        program = SizedProgram(seed)
        compiled = tb.compile(lambda *arrays, program=program: program(tb, *arrays))
        compiled(*inputs(7, 6, seed))
        result = compiled(*inputs(*rng.integers(9, 21, 2).tolist(), seed, spoiled=seed % 4 == 0))[0]
        try:
            padded += check_padded(result, rng) is not None
        except AssertionError as error:
            raise AssertionError(f"seed {seed}") from error
    assert padded > 0.9 * count


def matrices(n):
    return np.random.default_rng(n).standard_normal((n, 3, 3)).astype("float32") + 4 * np.eye(3, dtype="float32")


@pytest.mark.parametrize(
    "function",
    [
        tb.linalg.inv,
        lambda x: tb.linalg.solve(x, x.mT),
        lambda x: tb.linalg.svdvals(x),
        lambda x: tb.fft.rfft(x),
        lambda x: tb.fft.rfft(x, n=16, axis=0),
        lambda x: tb.sort(x > 0, axis=0),
        lambda x: tb.max(x.astype("int8"), axis=0),
        lambda x: tb.argmax(tb.zeros_like(x) - np.inf, axis=0),
        lambda x: tb.prod(x / 4, axis=0) + tb.cumulative_prod(x / 4, axis=0),
        lambda x: 2 ** (x * x).astype("int32").clip(None, 5),
        lambda x: tb.nn.softmax(x, 0) + tb.mean(x, axis=0) + tb.std(x, correction=1),
        lambda x: tb.random.uniform(size=x.mT.T.shape, seed=1),
        lambda x: tb.nn.attention(x[:, 0], x[:, 1], x[:, 2], causal=True),
        lambda x: tb.grad(lambda y: tb.nn.softmax(y[::-1], 0)[0].max())(x),
    ],
)
def test_padding_reaches_no_result_of_other_ops(cpu, function):
    compiled = tb.compile(function)
    with warnings.catch_warnings(action="ignore"):
        compiled(matrices(5))
        assert check_padded(compiled(matrices(11)), np.random.default_rng(0))


@pytest.mark.parametrize("name", LAYERS)
def test_padding_reaches_no_result_of_a_layer(cpu, name):
    compiled = tb.compile(lambda x: LAYERS[name](x, tb.asarray(W), tb.asarray(LINE)))
    compiled(images(2, 8, 6, 7))
    assert check_padded(compiled(images(3, 8, 9, 11)), np.random.default_rng(0))
