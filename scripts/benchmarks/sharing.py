"""What neighbours and crashes cost a client on the GPU."""

import os
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.sharedctypes import Synchronized

import numpy as np

import tensorbroker as tb
from benchmarks import perceptron
from benchmarks.measure import CLIENTS, Row, check, start_measuring

_MATMULS_PER_EVAL = 100


def _flood(address: str, weight: float, done: Synchronized) -> None:
    tb.connect(address, backend="gpu", weight=weight)
    x = mean = tb.full((2048, 2048), 1 / 2048)
    while True:
        for _ in range(_MATMULS_PER_EVAL):
            x = x @ mean
        check(x[:1, :1], [[1 / 2048]])
        done.value += _MATMULS_PER_EVAL


@contextmanager
def _flooding(address: str, *weights: float) -> Iterator[list[Synchronized]]:
    """Clients that keep the GPU full of 2048^3 matmuls, and the count that each has finished."""
    counts = [CLIENTS.Value("q", 0) for _ in weights]
    floods = [CLIENTS.Process(target=_flood, args=(address, *pair)) for pair in zip(weights, counts)]
    try:
        for flood in floods:
            flood.start()
        while not all(count.value > _MATMULS_PER_EVAL for count in counts):
            assert all(flood.is_alive() for flood in floods)
            time.sleep(0.05)
        yield counts
    finally:
        for flood in floods:
            flood.kill()
            flood.join()


def _latency_beside_flood(address: str) -> Row:
    (x,), (expected,) = perceptron.rows(1)
    model = perceptron.on_pool(address)
    check(model(x), expected)
    times = []
    start_measuring()
    with _flooding(address, 1):
        for _ in range(1500):
            started = time.perf_counter()
            answer = model(x)
            times.append(time.perf_counter() - started)
    check(answer, expected)
    p99 = float(np.percentile(times, 99)) * 1e3
    return Row("p99 of a perceptron request beside a flood", "ms", p99, None, None, p99, at_most=10)


def _weights(address: str) -> Row:
    with _flooding(address, 3, 1) as counts:
        before = [count.value for count in counts]
        time.sleep(3)
        heavy, light = (count.value - start for count, start in zip(counts, before))
    return Row("work done at weight 3", "matmuls", heavy, "weight 1", light, heavy / light, 2.4, 3.6)


def _recovery(address: str, witness: tb.Client) -> Row:
    """Once only, since restarts back off."""
    (x,), (expected,) = perceptron.rows(1)
    model = perceptron.on_pool(address)
    check(model(x), expected)
    victim, killed = witness.worker.pid, time.perf_counter()
    os.kill(victim, signal.SIGKILL)
    with ThreadPoolExecutor(1) as thread:
        answered = thread.submit(lambda: (model(x), time.perf_counter()))
        while witness.worker.pid == victim:
            time.sleep(0.001)
        restart = time.perf_counter() - killed
    answer, at = answered.result()
    check(answer, expected)
    work, ours = "a kill to the next right answer, extra seconds", at - killed
    return Row(work, "s", ours, "a worker's start", restart, ours - restart, at_most=1)


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="gpu") as client:
        perceptron.publish()
        yield _latency_beside_flood(address)
        yield _weights(address)
        yield _recovery(address, client)
