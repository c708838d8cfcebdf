"""Requests of natural length: MiniLM from a cold pool to its steady rate, beside its peers in PyTorch."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np

import tensorbroker as tb
from benchmarks import sentences
from benchmarks.measure import PROCESSES, Row, check, cuda_torch
from benchmarks.senders import Script, Senders, curve, rates, seconds_to_reach

_CLIENTS, _MOST, _IN_FLIGHT = 12, 48, 32
_COLD_SECONDS, _RESTART_SECONDS, _WARM_UP_SECONDS = 20, 8, 4
# The traffic leaves these lengths out, and has one token fewer in their place.
_UNSEEN = (11, 19, 27, 38, 45, 59, 75, 91, 110)


def scripts(make_model: Callable, count: int = _CLIENTS, **options: float) -> list[Script]:
    orders = [sentences.lengths(20_000, seed) for seed in range(count)]
    return [Script(make_model, sentences.cases(), (n - np.isin(n, _UNSEEN)).tolist(), **options) for n in orders]


def _awaited(address: str) -> Callable:
    model = tb.lookup("sentences", device=tb.connect(address, backend="gpu").device)
    return lambda ids: model(**sentences.inputs(ids)).numpy_async()


@contextlib.contextmanager
def _new_pool(clients: int) -> Iterator[tuple[str, tb.onnx.Model, Senders]]:
    with tb.LocalPool(cpu_workers=0) as pool, tb.connect(pool.address, backend="gpu"):
        model = tb.publish("sentences", tb.onnx.load(sentences.graph()))
        with Senders(scripts(partial(sentences.on_pool, pool.address), clients)) as ours:
            yield pool.address, model, ours


def unseen_length(model: tb.onnx.Model, unseen: tuple[int, ...], target: float, name: str) -> Row:
    """Each length's first call, beside the median of its next five. The caller has sent other lengths before."""
    firsts, repeats = [], []
    for length in unseen:
        times = []
        for size in [length - 1] * 3 + [length] * 6:
            ids, expected = sentences.cases()[size]
            started = time.perf_counter()
            answer = model(**sentences.inputs(ids)).numpy()
            times.append(time.perf_counter() - started)
        check(answer, expected, 1e-4)
        firsts.append(times[3] * 1e3)
        repeats.append(statistics.median(times[4:]) * 1e3)
    ratio = statistics.median(np.divide(firsts, repeats))
    return Row(
        name, "ms", statistics.median(firsts), "that length again", statistics.median(repeats), ratio, None, target
    )


@contextlib.contextmanager
def _peers(folder: str, dtype: str, tolerance: float) -> Iterator[tuple[Senders, Senders]]:
    """Processes of PyTorch, and the padding server's clients."""
    sentences.save_weights(weights := f"{folder}/weights.npz")
    address = f"ipc://{folder}/server"
    server = PROCESSES.Process(target=sentences.padding_server, args=(address, weights, dtype), daemon=True)
    server.start()
    try:
        with (
            Senders(scripts(partial(sentences.on_torch, weights, dtype), tolerance=tolerance)) as separate,
            Senders(scripts(partial(sentences.on_server, address), _MOST, tolerance=tolerance)) as served,
        ):
            separate.run(2)
            served.run(1)
            yield separate, served
    finally:
        server.kill()


def run_in_float16(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu"), tempfile.TemporaryDirectory() as folder:
        tb.publish("sentences", tb.onnx.load(sentences.graph(), precision="float16"))
        with (
            Senders(scripts(partial(sentences.on_pool, address), _MOST, tolerance=1e-2)) as ours,
            _peers(folder, "float16", 2e-2) as peers,
        ):
            ours.run(_RESTART_SECONDS, _CLIENTS)
            yield from _curves("sentences in float16", ours, *peers, 6, {_CLIENTS: 0.7, _MOST: 2})


def _curves(
    name: str, ours: Senders, separate: Senders, served: Senders, times: float, targets: dict[int, float]
) -> Iterator[Row]:
    yield from curve(name, ours, separate, "a PyTorch process each", _CLIENTS, {_CLIENTS: times})
    for clients in (_MOST // 2, _MOST):
        ours.run(_WARM_UP_SECONDS, clients)  # larger batches have plans of their own
    yield from curve(name, ours, served, "a padding server", _MOST, targets)


def _beside_peers(address: str, ours: Senders, folder: str) -> Iterator[Row]:
    with (
        _peers(folder, "float32", 1e-3) as (separate, served),
        Senders(scripts(partial(_awaited, address), 1, in_flight=_IN_FLIGHT)) as awaiting,
    ):
        yield from _curves("sentences", ours, separate, served, 3, {_CLIENTS: 0.8, _MOST: 1.8})
        awaiting.run(4)
        one, processes = rates(awaiting, separate, seconds=1)
    work = f"sentences, one process with {_IN_FLIGHT} in flight"
    yield Row(work, "requests/s", one, f"{_CLIENTS} PyTorch processes", processes, one / processes, 2)


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    # Neither the pool's tuning nor NVIDIA's driver has seen these kernels.
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, TENSORBROKER_HOME=home, __GL_SHADER_DISK_CACHE_PATH=home),
    ):
        with _new_pool(_MOST) as (address, model, ours):
            cold = ours.run(_COLD_SECONDS, _CLIENTS)
            steady = ours.run(5, _CLIENTS)
            median, p99 = np.percentile(steady[:, 1] - steady[:, 0], [50, 99]) * 1e3
            yield Row("sentences, p99", "ms", p99, "the median", median, p99 / median, at_most=4)
            rows = list(_beside_peers(address, ours, home))
            yield from rows
            yield unseen_length(model, _UNSEEN, 2, "sentences, a length not seen, time")
        with _new_pool(_CLIENTS) as (_, _, ours):
            restarted = ours.run(_RESTART_SECONDS)
    rate = 0.8 * max(len(steady) / 5, *(row.ours for row in rows if row.work == f"sentences, {_CLIENTS} clients"))
    for name, times, target in (("from a cold pool", cold, 15), ("after a restart", restarted, 5)):
        seconds, p99 = seconds_to_reach(rate, times), np.percentile(times[:, 1] - times[:, 0], 99) * 1e3
        yield Row(f"sentences, p99 {name}", "ms", p99, None, None, p99)
        yield Row(f"sentences, 80% of the rate {name}", "s", seconds, None, None, seconds, at_most=target)
