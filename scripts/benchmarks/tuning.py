"""What tuning costs the other clients, and the next start."""

import multiprocessing.synchronize
import os
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from unittest import mock

import numpy as np

import tensorbroker as tb
from benchmarks import networks, perceptron
from benchmarks.measure import PROCESSES, Row, check, cuda_torch


def _bystander(address: str, stop: multiprocessing.synchronize.Event, pipe: Connection) -> None:
    (x,), (expected,) = perceptron.rows(1)
    model, times = perceptron.on_pool(address), []
    for _ in range(100):
        check(model(x), expected)
    pipe.send("ready")
    while not stop.is_set():
        started = time.perf_counter()
        answer = model(x)
        times.append(time.perf_counter() - started)
    check(answer, expected)
    pipe.send(times)


def _first_call(name: str, beside: bool) -> tuple[float, int, list[float]]:
    """In a new pool: its seconds, the shaders that it compiled, and a bystander's latencies meanwhile."""
    x = networks.request(name, 32)
    with tb.LocalPool(cpu_workers=0) as pool, tb.connect(pool.address, backend="gpu") as client:
        model = tb.onnx.load(networks.exported(name))
        stop, (ours, theirs) = PROCESSES.Event(), PROCESSES.Pipe()
        if beside:
            perceptron.publish()
            PROCESSES.Process(target=_bystander, args=(pool.address, stop, theirs), daemon=True).start()
            theirs.close()
            ours.recv()
        started = time.perf_counter()
        answer = model(x).numpy()
        seconds = time.perf_counter() - started
        stop.set()
        check(answer, networks.expected(name, x), 1e-4)
        return seconds, client.stats().compiles, ours.recv() if beside else []


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, TENSORBROKER_HOME=home):
        cold, cold_compiles, latencies = _first_call("ResNet-18", beside=True)
        warm, warm_compiles, _ = _first_call("ResNet-18", beside=False)
    p99, worst = np.percentile(latencies, [99, 100]) * 1e3
    yield Row("a request while another client tunes, p99", "ms", p99, None, None, p99, at_most=10)
    yield Row("a request while another client tunes, worst", "ms", worst, None, None, worst)
    yield Row("first call after a restart, time", "s", warm, "the first start", cold, warm / cold)
    # As many shaders as at first would mean that nothing was tuned, or that none of it was remembered.
    work, share = "first call after a restart, compiles", warm_compiles / cold_compiles
    yield Row(work, "shaders", warm_compiles, "the first start", cold_compiles, share, at_most=0.9)
