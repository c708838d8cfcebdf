"""One trace serves all sizes, and never changes what a function means."""

import math
import tracemalloc
from typing import NamedTuple

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from support.arrays import close, same, sample
from support.models import parsed, reference
from support.pools import kill
from tensorbroker.onnx import Model


def counted(function):
    """The compiled function, and a list that grows with each trace."""
    traces = []
    return tb.compile(lambda *arguments: (traces.append(1), function(*arguments))[1]), traces


def test_a_function_is_traced_once_more_at_its_second_size(client):
    centred, traces = counted(lambda x, w: (x - x.mean(axis=0))[::-1] @ w)
    for n in (5, 9, 3, 4, 12, 2, 40):
        x, w = sample((n, 4)), sample((4, 3))
        close(centred(x, w), (x - x.mean(axis=0))[::-1] @ w, atol=1e-5)
    assert len(traces) == 2
    assert client.stats().exact_sizes == {}


def test_numbers_that_depend_on_sizes_are_right_when_the_sizes_come_again(cpu):
    scaled, traces = counted(lambda x, y: (x.mean() * y.shape[0], x / x.shape[0]))
    for n, m in [(2, 3), (4, 5), (4, 6), (7, 5)] * 3:
        x, y = sample(n), sample(m)
        for finish in (tb.eval, lambda _: None):  # as a run, and as a call that keeps nothing
            finish(results := scaled(x, y))
            close(results[0], x.mean() * m)
            close(results[1], x / n)
    assert len(traces) == 2


def test_small_ops_beside_a_layer_on_the_device_keep_their_own_functions(pool, backend):
    def small(xp, s):
        return -xp.cos(xp.sin(xp.sin(xp.tanh(abs(xp.sin(s))))))

    with tb.connect(pool.address, backend=backend):
        both = tb.compile(lambda x, s: (tb.nn.attention(x, x, x), small(tb, s)))
        for n in (40, 41, 42):
            tb.eval(results := both(sample((n, 64)), sample(n)))
            close(results[1], small(np, sample(n)))


def test_several_axes_vary(cpu):
    outer, traces = counted(lambda x, y: x.sum(axis=1)[:, None] * y.T[-1])
    for n, m, k in [(3, 4, 5), (6, 7, 8), (9, 2, 4), (5, 5, 5), (2, 30, 3)]:
        x, y = sample((n, m)), sample((k, m))
        same(outer(x, y), x.sum(axis=1)[:, None] * y.T[-1])
    assert len(traces) == 2


def remembers_the_type(xp, x):
    return x * (2 if type(x.shape[0]) is int else 3)


FUNCTIONS = {
    "a branch": lambda xp, x: x + 1 if x.shape[0] > 6 else x[:2] * 2,
    "parity": lambda xp, x: x.reshape(-1, 2).sum(axis=1) if x.shape[0] % 2 == 0 else -x,
    "a loop": lambda xp, x: sum((x[i] * i for i in range(x.shape[0])), xp.zeros((), dtype="float32")),
    "len": lambda xp, x: x * len(x),
    "a table": lambda xp, x: x + {3: 1, 8: 2}.get(x.shape[0], 0),
    "a text": lambda xp, x: x + len(f"{x.shape[0]}"),
    "math": lambda xp, x: x * math.floor(math.sqrt(x.shape[0])),
    "a float": lambda xp, x: xp.floor(x * (x.shape[0] + 1) ** 0.5 / 2),
    "NumPy": lambda xp, x: x + np.arange(x.shape[0], dtype="float32"),
    "a clamped slice": lambda xp, x: xp.concat([x[:5], x[-3:], x[x.shape[0] // 2 :: 3]]),
    "a filled tensor": lambda xp, x: xp.full((2, x.shape[0]), x.shape[0], dtype="int32"),
    "a range": lambda xp, x: xp.arange(x.shape[0] - 1, -4, -2),
    "the type": remembers_the_type,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_python_that_looks_at_a_size_means_what_it_did(cpu, name):
    function = FUNCTIONS[name]
    compiled = tb.compile(lambda x: function(tb, x))
    for n in (3, 4, 8, 9, 0, 1, 2, 5, 6, 7, 12, 4, 3):
        same(compiled(sample(n)), function(np, sample(n)))


def test_sizes_among_the_results_are_each_calls_own(cpu):
    class Report(NamedTuple):
        rows: int
        share: float

    class Box:
        def __init__(self, rows):
            self.rows = rows

    nested = tb.compile(lambda x: (x + 1, Report(x.shape[0], 1 / x.size), x.shape))
    boxed = tb.compile(lambda x: (x + 1, Box(x.shape[0])))
    for n in (3, 4, 5, 8):
        _, report, shape = nested(sample(n))
        assert (report, shape, type(report.rows)) == ((n, 1 / n), (n,), int)
        assert boxed(sample(n))[1].rows == n


def test_a_mistake_at_one_size_raises_on_its_line_and_harms_no_other(cpu):
    pick, narrow = tb.compile(lambda x, y: x[4] + x @ y), tb.compile(lambda x: x + x.shape[0])
    for n in (5, 6, 7):
        same(pick(sample(n), sample(n)), sample(n)[4] + sample(n) @ sample(n))
        same(narrow(sample(n, "int8")), sample(n, "int8") + n)
    with pytest.raises(IndexError, match="index 4 is out of range for axis 0, which has size 3"):
        pick(sample(3), sample(3))
    with pytest.raises(ValueError, match=r"shapes \(8,\) and \(9,\)"):
        pick(sample(8), sample(9))
    with pytest.raises(OverflowError, match="200"):
        narrow(sample(200, "int8"))
    same(pick(sample(9), sample(9)), sample(9)[4] + sample(9) @ sample(9))


def test_stats_name_what_keeps_a_call_at_its_exact_sizes(cpu):
    spectrum, rows = tb.compile(tb.fft.rfft), tb.compile(lambda x: tb.stack([2 * row for row in x]))
    for n in (5, 6, 7):
        close(spectrum(sample(n)), np.fft.rfft(sample(n)), atol=1e-5)
        same(rows(sample((n, 2))), 2 * sample((n, 2)))
    first, second = cpu.stats().exact_sizes.items()
    assert first[0].startswith("a size is needed as a plain number in test_varying_sizes.py:")
    assert (first[1], second) == (2, ("rfft along an axis whose size varies cannot be padded", 2))


SHAPE_ARITHMETIC = """
model (float[batch, length, 6] x, int64[batch, length] ids)
    => (float[batch, ?, ?] y, float[batch, 6] z, int64[?] s) {
    zero = Constant<value = int64 {0}>()
    one = Constant<value = int64 {1}>()
    axes = Constant<value = int64[1] {0}>()
    ones = Constant<value = int64[1] {1}>()
    halves = Constant<value = int64[3] {1, 1, 2}>()
    shape = Shape(x)
    length = Gather(shape, one)
    narrow = Cast<to = 6>(shape)
    wide = Cast<to = 7>(narrow)
    s = Div(wide, halves)
    doubled = Mul(s, halves)
    back = Reshape(x, doubled)
    ends = Unsqueeze(length, axes)
    places = Slice(table, axes, ends, axes)
    counts = Range(zero, length, one)
    steps = Add(ids, counts)
    marks = Cast<to = 1>(steps)
    last = Constant<value = int64[1] {2}>()
    column = Unsqueeze(marks, last)
    spread = Expand(column, shape)
    placed = Add(back, places)
    total = Add(placed, spread)
    scale = Cast<to = 1>(length)
    scaled = Div(total, scale)
    y = Softmax<axis = 1>(scaled)
    before = Sub(length, one)
    z = Gather<axis = 1>(total, before)
}"""
IMAGES = """
model (float[batch, 2, height, width] x) => (float[batch, 3] y, float[batch, 3, ?, ?] pooled) {
    convolved = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, first)
    positive = Relu(convolved)
    deep = Conv<auto_pad = "SAME_UPPER", group = 3>(positive, second)
    pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(deep)
    mean = GlobalAveragePool(pooled)
    y = Flatten(mean)
}"""


@pytest.fixture
def model_traces(monkeypatch):
    traces = []
    monkeypatch.setattr(Model, "_run", lambda *given, usual=Model._run: (traces.append(1), usual(*given))[1])
    return traces


def test_a_models_named_dimensions_are_traced_once(client, model_traces):
    source = parsed(SHAPE_ARITHMETIC, table=sample((40, 6)))
    model = tb.onnx.load(source)
    for batch, length in [(3, 7), (2, 9), (5, 5), (4, 6), (2, 33)]:
        given = {"x": sample((batch, length, 6)), "ids": sample((batch, length), "int64")}
        for actual, expected in zip(model(**given), reference(source, given), strict=True):
            close(actual, expected)
    assert (len(model_traces), client.stats().exact_sizes) == (1, {})


def test_images_of_any_size_are_traced_once(client, model_traces):
    source = parsed(IMAGES, first=sample((3, 2, 3, 3)), second=sample((3, 1, 3, 3), seed=1))
    model = tb.onnx.load(source)
    for sides in [(18, 18), (17, 23), (30, 11), (21, 21)]:
        given = {"x": sample((1, 2, *sides))}
        for actual, expected in zip(model(**given), reference(source, given), strict=True):
            close(actual, expected)
    assert (len(model_traces), client.stats().exact_sizes) == (1, {})


def test_calls_at_many_sizes_are_replayed_after_a_crash(serve, backend):
    with tb.connect(serve().address, backend=backend, host_threshold=0) as client:
        grow, x = tb.compile(lambda x: tb.concat([x, x[-2:].sum(keepdims=True)])), tb.ones(2, dtype="int32")
        for _ in range(10):
            tb.eval(x := grow(x))
        kill(client.worker.pid)
        assert x.tolist() == [1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144]


@pytest.mark.long_only("on_torch")
def test_ever_new_sizes_take_few_plans_and_bounded_memory(serve, backend):
    with tb.connect(serve().address, backend=backend, host_threshold=0) as client:
        top, worker = tb.compile(lambda x: (x * 2).max()), psutil.Process(client.worker.pid)

        def stream(sizes):
            for n in sizes:
                assert float(top(np.arange(n, dtype="float32"))) == 2 * n - 2
            return worker.memory_info().rss, tracemalloc.get_traced_memory()[0]

        tracemalloc.start()
        try:
            start, end = stream(range(8200, 16_000, 3)), stream([n for n in range(8200, 16_000) if n % 3 != 1])
        finally:
            tracemalloc.stop()
        assert client.stats().plans <= 8
    assert end[0] - start[0] < 2**22
    assert end[1] - start[1] < 2**18
