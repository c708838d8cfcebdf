"""A small model's worst latency while another client runs one long op after another, and what slicing costs."""

import time
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Event

import numpy as np

import tensorbroker as tb
from benchmarks.measure import PROCESSES, Row, check, interleaved

_SECONDS = 10
_LOADS: dict[str, Callable[[], tb.Tensor]] = {
    "matmul of 20000": lambda: (x := tb.ones((20000, 20000)) * 0.5) @ x,
    "matmul of 6000": lambda: (x := tb.ones((6000, 6000)) * 0.5) @ x,
    "int32 matmul of 3000": lambda: (x := tb.ones((3000, 3000), dtype=tb.int32) * 2**30) @ x,
    "float64 solve of 6000": lambda: tb.linalg.solve(x := tb.eye(6000, dtype=tb.float64) + 1, x),
    "svdvals of 400 x 100000": lambda: tb.linalg.svdvals(tb.random.uniform(size=(400, 100_000))),
}


def run_on_gpu(address: str) -> Iterator[Row]:
    for load in ("matmul of 20000", "float64 solve of 6000", "svdvals of 400 x 100000"):
        yield _worst(address, "gpu", load, rows=1, at_most=50)
    with tb.connect(address, backend="gpu"):
        # The smaller product is too short to be cut, and long enough to fill the card.
        tb.eval(large := tb.ones((20000, 20000)) * 0.5, small := tb.ones((4096, 4096)) * 0.5)
        seconds = interleaved(
            lambda: tb.eval(large @ large), lambda: tb.eval([small @ small for _ in range(20)]), rounds=3
        )
        ours, peer = 2 * 20000**3 / seconds[0] / 1e12, 20 * 2 * 4096**3 / seconds[1] / 1e12
        yield Row("gpu, matmul of 20000, in parts", "TFLOP/s", ours, "of 4096, whole", peer, ours / peer, 0.95)


def run_on_cpu(address: str) -> Iterator[Row]:
    for load in list(_LOADS)[1:]:
        yield _worst(address, "cpu", load, rows=64, at_most=500)
    with tb.connect(address, backend="cpu"):
        x = tb.asarray(array := np.full((4000, 4000), 0.5, "float32"))
        ours, peer = interleaved(lambda: tb.eval(x @ x), lambda: array @ array, rounds=5)
        yield Row("cpu, matmul of 4000 in blocks, time", "ms", ours * 1e3, "NumPy", peer * 1e3, ours / peer)


def _hog(address: str, backend: str, load: str, started: Event) -> None:
    warnings.simplefilter("ignore", tb.FallbackWarning)
    with tb.connect(address, backend=backend):
        started.set()
        while True:
            tb.eval(_LOADS[load]())


def _worst(address: str, backend: str, load: str, rows: int, at_most: float) -> Row:
    with tb.connect(address, backend=backend) as client:
        weights, x = tb.publish("layer", tb.ones((2048, 2048))), np.ones((rows, 2048), "float32")
        model = tb.compile(lambda v: tb.maximum(v @ weights, 0))
        check(model(x).numpy(), x * 2048)
        other = PROCESSES.Process(target=_hog, args=(address, backend, load, started := PROCESSES.Event()))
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
    return Row(f"{backend}, worst beside {load}", "ms", worst, "its median", median, worst, at_most=at_most)
