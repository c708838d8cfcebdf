"""Many clients, one model: throughput and GPU memory, beside the two ways to do it with PyTorch."""

import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from multiprocessing.connection import Connection
from typing import Self

import numpy as np

import tensorbroker as tb
from benchmarks import perceptron
from benchmarks.measure import PROCESSES, Row, check, cuda_torch, median_of

_ROUNDS = 5
_SECONDS = 0.6
_CLIENTS = (1, 2, 4, 8, 12, 24, 48)


def _client(
    make_model: Callable[[], perceptron.Model],
    x: np.ndarray,
    expected: np.ndarray,
    tolerance: float,
    pipe: Connection,
) -> None:
    model = make_model()
    check(model(x), expected, tolerance)
    pipe.send("ready")
    while span := pipe.recv():
        start, end = span
        time.sleep(max(0, start - time.monotonic()))
        count = 0
        while time.monotonic() < end:
            answer = model(x)
            count += 1
        if count:
            check(answer, expected, tolerance)
        pipe.send(count)


class Crowd:
    """Processes that each send one request after another, when told to."""

    def __init__(
        self,
        make_model: Callable[[], perceptron.Model],
        requests: Iterable[tuple[np.ndarray, np.ndarray]],
        tolerance: float = 1e-5,
        meanwhile: "Crowd | None" = None,
    ) -> None:
        """One process for each request, which comes with its right answer. Another crowd can warm up meanwhile."""
        self._pipes, self._processes = [], []
        for x, expected in requests:
            ours, theirs = PROCESSES.Pipe()
            self._pipes.append(ours)
            self._processes.append(
                PROCESSES.Process(target=_client, args=(make_model, x, expected, tolerance, theirs))
            )
            self._processes[-1].start()
            theirs.close()
        for pipe in self._pipes:
            while meanwhile is not None and not pipe.poll():
                meanwhile.rate(len(meanwhile._pipes))
            pipe.recv()

    def rate(self, clients: int, seconds: float = _SECONDS) -> float:
        start = time.monotonic() + 0.05
        for pipe in self._pipes[:clients]:
            pipe.send((start, start + seconds))
        return sum(pipe.recv() for pipe in self._pipes[:clients]) / seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def rates(clients: int, *crowds: Crowd, rounds: int = _ROUNDS) -> list[float]:
    measured = [[crowd.rate(clients) for crowd in crowds] for _ in range(rounds)]
    return [median_of(list(column)) for column in zip(*measured)]


def gpu_mebibytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def _curve(ours: Crowd, theirs: Crowd, peer_name: str, most: int, targets: dict[int, float]) -> Iterator[Row]:
    for clients in _CLIENTS[: _CLIENTS.index(most) + 1]:
        mine, peer = rates(clients, ours, theirs, rounds=_ROUNDS if clients in targets else 1)
        work = f"perceptron, {clients} client{'s' * (clients > 1)}"
        yield Row(work, "requests/s", mine, peer_name, peer, mine / peer, at_least=targets.get(clients))


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    before = gpu_mebibytes()
    # A pool of its own, so that its whole footprint is counted, the device's context included.
    with tb.LocalPool(cpu_workers=0) as pool, tb.connect(pool.address, backend="gpu"):
        perceptron.publish()
        with Crowd(partial(perceptron.on_pool, pool.address), zip(*perceptron.rows(48))) as ours:
            for clients in (12, 12, 4, 2):
                ours.rate(clients, seconds=1)  # each size of batch is compiled and tuned when first met
            our_memory = gpu_mebibytes() - before
            if our_memory < perceptron.weights().nbytes / 2**20:
                raise AssertionError(f"{our_memory} MiB cannot hold the weights: another process has left the GPU")
            with Crowd(perceptron.on_torch, zip(*perceptron.rows(12))) as separate:
                their_memory = gpu_mebibytes() - before - our_memory
                yield from _curve(ours, separate, "a PyTorch process each", 12, {12: 4})
            share = our_memory / their_memory
            yield Row(
                "GPU memory, 12 clients", "MiB", our_memory, "12 PyTorch processes", their_memory, share, None, 0.1
            )
            yield from _beside_server(ours)
            with Crowd(
                partial(perceptron.on_pool, pool.address, recover=False), zip(*perceptron.rows(12))
            ) as careless:
                mine, peer = rates(12, ours, careless, rounds=9)
            yield Row(
                "recover=True, perceptron, time", "requests/s", mine, "recover=False", peer, peer / mine, None, 1.05
            )


def _beside_server(ours: Crowd) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        address = f"ipc://{folder}/server"
        server = PROCESSES.Process(target=perceptron.batching_server, args=(address,), daemon=True)
        server.start()
        try:
            with Crowd(partial(perceptron.on_server, address), zip(*perceptron.rows(48)), meanwhile=ours) as theirs:
                yield from _curve(ours, theirs, "a bare batching PyTorch server", 48, {12: 1, 48: 0.9})
        finally:
            server.kill()
