"""A lone client of a whole model, host array in and out, beside a CUDA graph in the caller's own process."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks import networks
from benchmarks.measure import Row, check, cuda_torch, interleaved, start_measuring

_TOLERANCE, _PEER_TOLERANCE, _PEER_TOLERANCE_IN_FLOAT16 = 1e-4, 1e-3, 0.2
_WARM_UP_CALLS = 40  # sizes that keep coming get a plan of their own


class _Case(NamedTuple):
    name: str
    batch: int
    target: float
    precision: Literal["highest", "float16"] = "highest"


_LARGE = (_Case("ResNet-18", 32, 0.9), _Case("MiniLM", 32, 0.9))
_FLOAT32 = {"torch": (*_LARGE, _Case("MobileNetV2", 1, 0.75)), "wgpu": (*_LARGE, _Case("MobileNetV2", 1, 0.6))}
_FLOAT16 = (_Case("BERT-base", 32, 1, "float16"), _Case("ResNet-50", 32, 0.8, "float16"))


def _peer(case: _Case, x: np.ndarray, expected: np.ndarray) -> tuple[networks.Model, float]:
    """Its function, and the error that ours may have."""
    if case.precision == "highest":
        check((graphed := networks.as_cuda_graph(case.name, x))(x), expected, _PEER_TOLERANCE)
        return graphed, _TOLERANCE
    check((graphed := networks.in_float16(case.name, x))(x), expected, _PEER_TOLERANCE_IN_FLOAT16)
    # Rounding grows through layers of seeded weights, so the peer's own error is the measure.
    return graphed, 3 * np.abs(graphed(x) - expected).max() / np.abs(expected).max()


def _answer(model: tb.onnx.Model, x: np.ndarray) -> np.ndarray:
    return model(x).numpy()


def _rows(cases: Sequence[_Case]) -> Iterator[Row]:
    cuda_torch()
    requests = [networks.request(case.name, case.batch) for case in cases]
    answers = [networks.expected(case.name, x) for case, x in zip(cases, requests)]
    models = [tb.onnx.load(networks.exported(case.name), precision=case.precision) for case in cases]
    calls = [partial(_answer, model, x) for model, x in zip(models, requests)]
    for call in calls * _WARM_UP_CALLS:
        call()
    start_measuring()
    for case, call, x, expected in zip(cases, calls, requests, answers):
        graphed, tolerance = _peer(case, x, expected)
        ours, peer = (seconds * 1e3 for seconds in interleaved(call, partial(graphed, x), repeats=5, warm_up=2))
        check(call(), expected, tolerance)
        work = f"{case.name}, batch {case.batch}, {case.precision}, speed"
        yield Row(work, "ms", ours, "CUDA graph", peer, peer / ours, case.target)


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="gpu", op_fallback=False) as client:
        yield from _rows(_FLOAT32[client.engine])


def run_in_float16(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="gpu", op_fallback=False):
        yield from _rows(_FLOAT16)
