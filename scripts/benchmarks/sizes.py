"""What sizes cost: new ones on a CPU worker, many at once on a GPU, and that of the base under a write."""

import io
import itertools
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import tensorbroker as tb
from benchmarks import networks, perceptron, sentences, traffic
from benchmarks.measure import Row, check, cuda_torch, interleaved
from benchmarks.senders import Script, Senders

_ROW = 1024
_WRITES = 20


def run_lengths(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="cpu"):
        model, length = tb.onnx.load(sentences.graph()), 33
        yield traffic.unseen_length(model, (11, 19, 27, 38, 45, 59), 1.5, "CPU worker, a length not seen, time")
        fixed = type(sentences.graph())()
        fixed.CopyFrom(sentences.graph())
        for port in fixed.graph.input:
            for axis, size in zip(port.type.tensor_type.shape.dim, (1, length)):
                axis.dim_value = size
        ids, expected = sentences.cases()[length]
        calls = [lambda one=one: one(**sentences.inputs(ids)).numpy() for one in (model, tb.onnx.load(fixed))]
        check(calls[0](), expected, 1e-4)
        ours, peer = interleaved(*calls, rounds=25)
        work = f"CPU worker, {length} tokens of any, time"
        yield Row(work, "ms", ours * 1e3, "a model of that length only", peer * 1e3, ours / peer, at_most=1.05)


def _writer(rows: int) -> Callable[[], None]:
    base, numbers = tb.zeros((rows, _ROW)), itertools.count(1)
    tb.eval(base)

    def write() -> None:
        for row in range(0, rows, rows // _WRITES)[:_WRITES]:
            base[row] = values = np.full(_ROW, next(numbers), "float32")
            if not np.array_equal(base[row].numpy(), values):
                raise AssertionError("a row is not what was written")

    return write


def run_writes(address: str) -> Iterator[Row]:
    with warnings.catch_warnings(action="ignore", category=tb.FallbackWarning), tb.connect(address) as client:
        large, small = interleaved(_writer(2**30 // (4 * _ROW)), _writer(2**20 // (4 * _ROW)))
        work = f"{_WRITES} row writes and reads in 1 GiB on the {client.backend}, time"
        yield Row(work, "ms", large * 1e3, "in 1 MiB", small * 1e3, large / small, at_most=2)


def _of_any_size(name: str) -> bytes:
    torch, file, axes = cuda_torch(), io.BytesIO(), {"x": {0: "batch", 2: "height", 3: "width"}}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.from_numpy(networks.request(name, 2)),)
        torch.onnx.export(networks.build(name), example, file, input_names=["x"], dynamic_axes=axes, dynamo=False)
    return file.getvalue()


def run_mixed(address: str) -> Iterator[Row]:
    cuda_torch()
    rng = np.random.default_rng(0)
    images = [rng.random((1, 3, *sides), "float32") for sides in rng.integers(160, 400, (20, 2))]
    pictures = {n: (image, networks.expected("ResNet-18", image)) for n, image in enumerate(images)}
    given, expected = (array[:, 0] for array in perceptron.rows(32))
    rows = {count: (given[:count], expected[:count]) for count in range(1, 33)}
    with tb.connect(address, backend="gpu"):
        tb.publish("sentences", tb.onnx.load(sentences.graph()))
        tb.publish("ResNet-18", tb.onnx.load(_of_any_size("ResNet-18")))
        perceptron.publish()
    scripts = traffic.scripts(partial(sentences.on_pool, address), 4)
    for make_model, cases in (
        (partial(networks.on_pool, address, "ResNet-18"), pictures),
        (partial(perceptron.on_pool, address), rows),
    ):
        scripts += [Script(make_model, cases, rng.choice(list(cases), 5000).tolist()) for _ in range(4)]
    with Senders(scripts) as crowd:
        crowd.run(25)
        rate, stats = crowd.rate(3), crowd.stats()
    if causes := {cause for one in stats for cause in one.exact_sizes}:
        raise AssertionError(f"calls ran at their exact sizes: {causes}")
    repeated, plans = sum(one.repeated_plans for one in stats), sum(one.plans for one in stats)
    yield Row("three models at once", "requests/s", rate, None, None, rate)
    yield Row("three models at once, plans made twice", "plans", repeated, "all plans", plans, repeated, at_most=0)
