import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same, sample


def test_a_function_is_traced_once_for_each_signature(client):
    traces = []

    @tb.compile
    def scale(x, factor=2):
        traces.append((x.shape, factor))
        return x * factor

    for x, factor in [(sample(3), 2), (tb.asarray(sample(3, seed=1)), 2), (sample(4), 2), (sample(3), 3)]:
        same(scale(x, factor), np.asarray(x) * factor)
    assert traces == [((3,), 2), ((4,), 2), ((3,), 3)]


def test_arguments_and_results_nest(client):
    result = tb.compile(lambda tree, *, b: {"sum": tree["a"][0] + b, "rest": (b, "text")})(
        {"a": [sample(3)]}, b=sample(3)
    )
    same(result["sum"], sample(3) * 2)
    same(result["rest"][0], sample(3))
    assert result["rest"][1] == "text"


def test_a_captured_tensor_is_read_at_each_call(client):
    w = tb.ones(3)
    apply = tb.compile(lambda x: x * w[::-1] + np.float32([0, 1, 2]))
    before = apply(np.ones(3, "float32"))
    w -= 3
    same(apply(np.ones(3, "float32")), np.float32([-2, -1, 0]))
    same(before, np.float32([1, 2, 3]))


def test_compiled_functions_call_each_other_and_chain(client):
    double = tb.compile(lambda x: x * 2)
    step = tb.compile(lambda x: double(x) % 7 + 1)
    x, expected = tb.asarray(sample(5)), sample(5)
    for _ in range(300):
        x, expected = step(x), expected * 2 % 7 + 1
    same(x, expected)


def test_more_programs_than_a_worker_has_slots(cpu):
    add = tb.compile(lambda x: x + 1)
    for length in [*range(300), *range(10)]:
        same(add(sample(length)), sample(length) + 1)


def test_reading_or_writing_outside_raises_while_tracing(cpu):
    w = tb.ones(3)

    def write(x):
        w[0] = 2

    with pytest.raises(TypeError, match=r"no value while tb\.compile traces"):
        tb.compile(lambda x: x if x.sum() > 0 else -x)(w)
    with pytest.raises(ValueError, match="cannot write to a tensor from outside"):
        tb.compile(write)(w)
    same(w + 1, np.full(3, 2, "float32"))
