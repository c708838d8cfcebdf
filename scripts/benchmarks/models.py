"""Whole models, host array in and out, beside PyTorch."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks import networks
from benchmarks.measure import Row, check, cuda_torch, interleaved, median_of
from benchmarks.senders import Senders, rates, repeating

# For each batch, the speed to reach beside eager PyTorch, and beside CUDA graphs.
TARGETS = {
    "MobileNetV2": {1: (2, 0.6), 32: (0.5, 0.75)},
    "ResNet-18": {32: (0.5, 0.9)},
    "MiniLM": {32: (0.5, 0.8)},
}
_ON_TORCH = {("MobileNetV2", 1): 0.75, ("MiniLM", 32): 0.9}  # where that engine must do better beside CUDA graphs
_TOLERANCE = 1e-4
_PEER_TOLERANCE = 1e-3
_NEW_CLIENT = """
import sys, numpy, tensorbroker as tb
tb.connect(sys.argv[1], backend="gpu")
answer = tb.lookup("MobileNetV2")(numpy.load(sys.argv[2] + "/x.npy")).numpy()
print(*answer[0], flush=True)
"""


def _published(name: str) -> tb.onnx.Model:
    return tb.publish(name, tb.onnx.load(networks.exported(name)))


def _alone(name: str, model: tb.onnx.Model, batch: int, engine: str) -> Iterator[Row]:
    eager = networks.eagerly(name, x := networks.request(name, batch))
    check(model(x), networks.expected(name, x), _TOLERANCE)
    check(eager(x), model(x), _PEER_TOLERANCE)
    graphed = networks.as_cuda_graph(name, x)
    works = (lambda: model(x).numpy(), partial(eager, x), partial(graphed, x))
    ours, *peers = interleaved(*works, repeats=5, warm_up=2)
    least, closest = TARGETS[name][batch]
    targets = (least, _ON_TORCH.get((name, batch), closest) if engine == "torch" else closest)
    for peer_name, peer, target in zip(("PyTorch", "CUDA graph"), peers, targets):
        yield Row(f"{name}, batch {batch}, speed", "ms", ours * 1e3, peer_name, peer * 1e3, peer / ours, target)
    if batch == 1:
        ours, peer = interleaved(*works[::2], rounds=25, pause=0.02)
        yield Row(f"{name}, after a pause, speed", "ms", ours * 1e3, "CUDA graph", peer * 1e3, peer / ours)


def _steady(client: tb.Client, model: tb.onnx.Model) -> Iterator[Row]:
    x, times, held = networks.request("MobileNetV2", 1), [], []
    processes = [psutil.Process(), psutil.Process(client.worker.pid)]
    for number in range(1, 1001):
        started = time.perf_counter()
        model(x).numpy()
        times.append(time.perf_counter() - started)
        if number in (10, 1000):
            memory = client.memory()
            held.append(
                (memory.bytes + sum(process.memory_info().rss for process in processes), memory.free_buffers)
            )
    median, p99 = np.percentile(times[10:], [50, 99]) * 1e3
    yield Row("MobileNetV2, 1,000 calls, p99", "ms", p99, "the median", median, p99 / median, at_most=2)
    growth, buffers = (held[1][0] - held[0][0]) / 2**20, held[1][1] - held[0][1]
    yield Row("MobileNetV2, 1,000 calls, growth in RAM", "MiB", growth, None, None, growth, at_most=2)
    yield Row("MobileNetV2, 1,000 calls, new GPU buffers", "buffers", buffers, None, None, buffers, at_most=0)


def _first_answer(address: str) -> Row:
    """From starting Python to the printed answer."""
    x, times = networks.request("MobileNetV2", 1), []
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", x)
        for _ in range(5):
            started = time.perf_counter()
            with subprocess.Popen(
                [sys.executable, "-c", _NEW_CLIENT, address, folder], stdout=subprocess.PIPE
            ) as process:
                answer = process.stdout.readline()
                times.append(time.perf_counter() - started)
                process.kill()
            check([[*map(float, answer.split())]], networks.expected("MobileNetV2", x), _PEER_TOLERANCE)
    return Row("first MobileNetV2 answer of a new process", "s", seconds := median_of(times), None, None, seconds)


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu", op_fallback=False) as client:
        for name, targets in TARGETS.items():
            model = _published(name)
            for batch in targets:
                yield from _alone(name, model, batch, client.engine)
            if name == "MobileNetV2":
                yield from _steady(client, model)
                yield _first_answer(address)


def run_shared(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu"):
        for name in ("MobileNetV2", "MiniLM"):
            _published(name)
            x = networks.request(name, 12)
            requests = list(zip(x[:, None], networks.expected(name, x)[:, None]))
            with (
                Senders(repeating(partial(networks.on_pool, address, name), requests, _TOLERANCE)) as ours,
                Senders(repeating(partial(networks.on_torch, name), requests, _PEER_TOLERANCE)) as separate,
            ):
                ours.run(10)
                separate.run(1)
                mine, peer = rates(ours, separate, seconds=0.6)
            yield Row(
                f"{name}, 12 clients", "requests/s", mine, "12 PyTorch processes", peer, mine / peer, at_least=3
            )
