"""Whole models, host array in and out, beside PyTorch."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks import networks
from benchmarks.measure import Row, check, cuda_torch, interleaved
from benchmarks.serving import Crowd, rates

TARGETS = {"MobileNetV2": {1: 2, 32: 0.5}, "ResNet-18": {32: 0.5}, "MiniLM": {32: 0.5}}
_TOLERANCE = 1e-4
_PEER_TOLERANCE = 1e-3


def _published(name: str):
    module = networks.build(name)
    return module, tb.publish(name, tb.onnx.load(networks.exported(name, module)))


def _alone(name: str, module, model: tb.onnx.Model, batch: int) -> Iterator[Row]:
    x, eager = networks.request(name, batch), networks.on_torch(module)
    check(model(x), networks.expected(module, x), _TOLERANCE)
    check(eager(x), model(x), _PEER_TOLERANCE)
    graphed = networks.as_cuda_graph(module, x)
    ours, *peers = interleaved(lambda: model(x).numpy(), partial(eager, x), partial(graphed, x), repeats=3)
    for peer_name, peer, target in zip(("PyTorch", "CUDA graph"), peers, (TARGETS[name][batch], None)):
        yield Row(f"{name}, batch {batch}, speed", "ms", ours * 1e3, peer_name, peer * 1e3, peer / ours, target)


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


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu", op_fallback=False) as client:
        for name, targets in TARGETS.items():
            module, model = _published(name)
            for batch in targets:
                yield from _alone(name, module, model, batch)
            if name == "MobileNetV2":
                yield from _steady(client, model)


def run_shared(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu"):
        for name in ("MobileNetV2", "MiniLM"):
            x = networks.request(name, 12)
            requests = list(zip(x[:, None], networks.expected(_published(name)[0], x)[:, None]))
            with Crowd(partial(networks.on_pool, address, name), requests, _TOLERANCE) as ours:
                for clients in (4, 6, 8, 12, 12, 12):
                    ours.rate(clients, seconds=0.3)  # each size of batch is compiled and tuned when first met
                with Crowd(partial(networks.on_torch, name), requests, _PEER_TOLERANCE) as separate:
                    mine, peer = rates(12, ours, separate)
            yield Row(
                f"{name}, 12 clients", "requests/s", mine, "12 PyTorch processes", peer, mine / peer, at_least=2
            )
