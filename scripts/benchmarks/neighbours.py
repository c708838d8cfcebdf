"""A small model's worst latency while another client runs one long op after another."""

import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event

import numpy as np

import tensorbroker as tb
from benchmarks.measure import CLIENTS, Row, check, start_measuring

_SECONDS = 5
_LOADS: dict[str, Callable[[], tb.Tensor]] = {
    "matmul of 20000": lambda: (x := tb.ones((20000, 20000)) * 0.5) @ x,
    "float64 solve of 6000": lambda: tb.linalg.solve(x := tb.eye(6000, dtype=tb.float64) + 1, x),
    "svdvals of 400 x 100000": lambda: tb.linalg.svdvals(tb.random.uniform(size=(400, 100_000))),
}


def run(address: str) -> Iterator[Row]:
    return (_worst(address, load) for load in _LOADS)


def _hog(address: str, load: str, started: Event) -> None:
    warnings.simplefilter("ignore", tb.FallbackWarning)
    with tb.connect(address, backend="gpu"):
        started.set()
        while True:
            tb.eval(_LOADS[load]())


def _worst(address: str, load: str) -> Row:
    with tb.connect(address, backend="gpu") as client:
        weights, x = tb.publish("layer", tb.ones((2048, 2048))), np.ones((1, 2048), "float32")
        model = tb.compile(lambda v: tb.maximum(v @ weights, 0))
        check(model(x).numpy(), x * 2048)
        start_measuring()
        other = CLIENTS.Process(target=_hog, args=(address, load, started := CLIENTS.Event()))
        other.start()
        try:
            started.wait(60)
            times, end = [], time.monotonic() + _SECONDS
            while (now := time.monotonic()) < end:
                model(x).numpy()
                times.append(time.monotonic() - now)
                time.sleep(0.002)
            if not other.is_alive() or client.stats().recoveries:
                raise AssertionError(f"the {load} failed, or ended the worker")
        finally:
            other.kill()
            other.join()
    worst, median = max(times) * 1e3, float(np.median(times)) * 1e3
    return Row(f"the worst call beside {load}", "ms", worst, "its median", median, worst, at_most=50)
