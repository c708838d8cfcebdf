"""Many clients, one model: throughput and GPU memory, beside the two ways to do it with PyTorch."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import tensorbroker as tb
from benchmarks import perceptron
from benchmarks.measure import PROCESSES, Row, cuda_torch
from benchmarks.senders import CLIENTS, Senders, curve, rates, repeating


def gpu_mebibytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def _crowd(make_model: Callable[[], perceptron.Model], count: int) -> Senders:
    return Senders(repeating(make_model, zip(*perceptron.rows(count))))


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    before = gpu_mebibytes()
    # A pool of its own, so that its whole footprint is counted, the device's context included.
    with tb.LocalPool(cpu_workers=0) as pool, tb.connect(pool.address, backend="gpu"):
        perceptron.publish()
        with _crowd(partial(perceptron.on_pool, pool.address), 48) as ours:
            for clients in (12, 12, 4, 2):
                ours.run(1, clients)  # each size of batch is compiled and tuned when first met
            our_memory = gpu_mebibytes() - before
            if our_memory < perceptron.weights().nbytes / 2**20:
                raise AssertionError(f"{our_memory} MiB cannot hold the weights: another process has left the GPU")
            with _crowd(perceptron.on_torch, 12) as separate:
                separate.run(1)
                their_memory = gpu_mebibytes() - before - our_memory
                yield from curve("perceptron", ours, separate, "a PyTorch process each", 12, {12: 4})
            share = our_memory / their_memory
            yield Row(
                "GPU memory, 12 clients", "MiB", our_memory, "12 PyTorch processes", their_memory, share, None, 0.1
            )
            yield from _beside_server(ours)
            with _crowd(partial(perceptron.on_pool, pool.address, recover=False), 12) as careless:
                mine, peer = rates(ours, careless, seconds=0.6, clients=12, rounds=9)
            yield Row(
                "recover=True, perceptron, time", "requests/s", mine, "recover=False", peer, peer / mine, None, 1.05
            )


def _beside_server(ours: Senders) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/server"
        server = PROCESSES.Process(target=perceptron.batching_server, args=(address,), daemon=True)
        server.start()
        try:
            with _crowd(partial(perceptron.on_server, address), 48) as theirs:
                for clients in CLIENTS[-2:]:
                    ours.run(2, clients)
                theirs.run(1)
                yield from curve(
                    "perceptron", ours, theirs, "a bare batching PyTorch server", 48, {12: 1.3, 48: 1.3}
                )
        finally:
            server.kill()
