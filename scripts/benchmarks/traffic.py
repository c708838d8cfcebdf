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
from benchmarks.senders import Script, Senders

_CLIENTS, _IN_FLIGHT = 12, 32
_COLD_SECONDS, _RESTART_SECONDS = 20, 8
_ROUNDS, _SECONDS = 3, 1.5
# The traffic leaves these lengths out, and has one token fewer in their place.
_UNSEEN = (11, 19, 27, 38, 45, 59, 75, 91, 110)


def scripts(make_model: Callable, count: int = _CLIENTS, **options: float) -> list[Script]:
    orders = [sentences.lengths(20_000, seed) for seed in range(count)]
    return [Script(make_model, sentences.cases(), (n - np.isin(n, _UNSEEN)).tolist(), **options) for n in orders]


def _awaited(address: str) -> Callable:
    model = tb.lookup("sentences", device=tb.connect(address, backend="gpu").device)
    return lambda ids: model(**sentences.inputs(ids)).numpy_async()


@contextlib.contextmanager
def _new_pool() -> Iterator[tuple[str, tb.onnx.Model, Senders]]:
    with tb.LocalPool(cpu_workers=0) as pool, tb.connect(pool.address, backend="gpu"):
        model = tb.publish("sentences", tb.onnx.load(sentences.graph()))
        with Senders(scripts(partial(sentences.on_pool, pool.address))) as ours:
            yield pool.address, model, ours


def _seconds_to_reach(rate: float, times: np.ndarray) -> float:
    """The end of the first second, to a tenth, in which this many requests were answered."""
    answered = np.sort(times[:, 1])
    ends = np.arange(1, answered[-1], 0.1)
    enough = np.searchsorted(answered, ends) - np.searchsorted(answered, ends - 1) >= rate
    return float(ends[enough.argmax()]) if enough.any() else float("inf")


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


def _medians(*crowds: Senders) -> list[float]:
    measured = [[crowd.rate(_SECONDS) for crowd in crowds] for _ in range(_ROUNDS)]
    return [statistics.median(column) for column in zip(*measured)]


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
            Senders(scripts(partial(sentences.on_server, address), tolerance=tolerance)) as served,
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
        with Senders(scripts(partial(sentences.on_pool, address), tolerance=1e-2)) as ours:
            ours.run(_COLD_SECONDS)
            with _peers(folder, "float16", 2e-2) as peers:
                mine, processes, padded = _medians(ours, *peers)
    work = f"sentences in float16, {_CLIENTS} clients"
    yield Row(work, "requests/s", mine, f"{_CLIENTS} PyTorch processes", processes, mine / processes, 6)
    yield Row(work, "requests/s", mine, "a padding server", padded, mine / padded, 0.7)


def _beside_peers(address: str, ours: Senders, folder: str) -> Iterator[Row]:
    with (
        _peers(folder, "float32", 1e-3) as peers,
        Senders(scripts(partial(_awaited, address), 1, in_flight=_IN_FLIGHT)) as awaiting,
    ):
        awaiting.run(8)
        mine, one, processes, padded = _medians(ours, awaiting, *peers)
    work, peer = f"sentences, {_CLIENTS} clients", f"{_CLIENTS} PyTorch processes"
    yield Row(work, "requests/s", mine, peer, processes, mine / processes, 3)
    yield Row(work, "requests/s", mine, "a padding server", padded, mine / padded, 0.8)
    yield Row(
        f"sentences, one process with {_IN_FLIGHT} in flight",
        "requests/s",
        one,
        peer,
        processes,
        one / processes,
        2,
    )


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    # Neither the pool's tuning nor NVIDIA's driver has seen these kernels.
    with (
        tempfile.TemporaryDirectory() as home,
        mock.patch.dict(os.environ, TENSORBROKER_HOME=home, __GL_SHADER_DISK_CACHE_PATH=home),
    ):
        with _new_pool() as (address, model, ours):
            cold = ours.run(_COLD_SECONDS)
            steady = ours.run(5)
            median, p99 = np.percentile(steady[:, 1] - steady[:, 0], [50, 99]) * 1e3
            yield Row("sentences, p99", "ms", p99, "the median", median, p99 / median, at_most=4)
            rows = list(_beside_peers(address, ours, home))
            yield from rows
            yield unseen_length(model, _UNSEEN, 2, "sentences, a length not seen, time")
        with _new_pool() as (_, _, ours):
            restarted = ours.run(_RESTART_SECONDS)
    rate = 0.8 * max(len(steady) / 5, rows[0].ours)
    for name, times, target in (("from a cold pool", cold, 15), ("after a restart", restarted, 5)):
        seconds = _seconds_to_reach(rate, times)
        yield Row(f"sentences, 80% of the rate {name}", "s", seconds, None, None, seconds, at_most=target)
