"""What neighbours and crashes cost a client on the GPU."""

import os
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.sharedctypes import Synchronized

import numpy as np

import tensorbroker as tb
from benchmarks import perceptron
from benchmarks.measure import PROCESSES, Row, check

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
    counts = [PROCESSES.Value("q", 0) for _ in weights]
    floods = [PROCESSES.Process(target=_flood, args=(address, *pair)) for pair in zip(weights, counts)]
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
        time.sleep(5)
        heavy, light = (count.value - start for count, start in zip(counts, before))
    return Row("work done at weight 3", "matmuls", heavy, "weight 1", light, heavy / light, 2.4, 3.6)


def _iteration(address: str, seconds: float) -> Row:
    """The two clients take turns of a few seconds, until each has iterated for `seconds`."""
    start = np.random.default_rng(0).random(2**22, "float32")
    step = tb.compile(lambda x: 0.5 * (x + 2 / (x + 1)))  # its fixed point is 1
    with (
        tb.connect(address, backend="gpu") as careful,
        tb.connect(address, backend="gpu", recover=False) as careless,
    ):
        states = [tb.asarray(start, device=client.device) for client in (careful, careless)]
        steps, spent = [0, 0], [0.0, 0.0]
        while min(spent) < seconds:
            for which in (0, 1):
                started = time.perf_counter()
                while time.perf_counter() - started < seconds / 20:
                    states[which] = step(states[which])
                    steps[which] += 1
                tb.eval(states[which])
                spent[which] += time.perf_counter() - started
        for state in states:
            check(state, np.ones_like(start))
    ours, peer = (1e6 * total / count for total, count in zip(spent, steps))
    work = f"recover=True, {seconds:g} s over 16 MiB, time"
    return Row(work, "us/step", ours, "recover=False", peer, ours / peer, at_most=1.05)


def _seconds_after_a_kill(until_answered: bool) -> float:
    """To the next right answer, or else to a new worker. In a pool of its own, since restarts back off."""
    (x,), (expected,) = perceptron.rows(1)
    with tb.LocalPool(cpu_workers=0) as pool, tb.connect(pool.address, backend="gpu") as witness:
        perceptron.publish()
        model = perceptron.on_pool(pool.address)
        check(model(x), expected)
        victim, killed = witness.worker.pid, time.perf_counter()
        os.kill(victim, signal.SIGKILL)
        if until_answered:
            check(model(x), expected)
        while witness.worker.pid == victim:
            time.sleep(0.001)
        return time.perf_counter() - killed


def _recovery() -> Row:
    rounds = [(_seconds_after_a_kill(True), _seconds_after_a_kill(False)) for _ in range(3)]
    ours, peer = map(statistics.median, zip(*rounds))
    return Row(
        "kill to next right answer, extra seconds", "s", ours, "a worker's start", peer, ours - peer, None, 1
    )


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="gpu"):
        perceptron.publish()
        yield _latency_beside_flood(address)
        yield _weights(address)


def run_recovery(address: str) -> Iterator[Row]:
    yield _iteration(address, seconds=60)
    yield _recovery()
