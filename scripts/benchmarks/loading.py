"""Publishing a checkpoint, and its first use, beside the safetensors library. Its file is in the page cache."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter

import numpy as np
import safetensors.numpy

import tensorbroker as tb
from benchmarks.measure import Row, check, cuda_torch, in_new_process, interleaved

WIDTH = 4096
# The rows of each weight of a layer. With the embedding of 256 MiB, 16 layers make 4 GiB.
LAYER = (768, 768, 768, 768, 4096, 4096, 4096)
EMBEDDING = 16384
X = np.linspace(-1, 1, WIDTH, dtype="float32")


def forward(weights: dict, x):
    """It reads every weight, in any library."""
    return sum((w @ x)[: min(LAYER)] for w in weights.values())


def run_on_gpu(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="gpu") as client, tempfile.TemporaryDirectory() as folder:
        expected, writing = _write_checkpoint(path := Path(folder, "model.safetensors"), layers=16)
        publishing, first_use = _ours(path, expected)
        work = f"{client.engine}, a 4 GiB checkpoint"
        yield Row(f"{work}: publishing", "s", publishing, "a plain save", writing, publishing, at_most=6)
        peer = in_new_process(_to_the_card, path, expected)
        yield Row(
            f"{work}: first use", "s", first_use, "safetensors to the card", peer, first_use / peer, at_most=2.5
        )


def run_on_cpu(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="cpu"), tempfile.TemporaryDirectory() as folder:
        expected, writing = _write_checkpoint(path := Path(folder, "model.safetensors"), layers=3)
        publishing, first_use = _ours(path, expected)
        work = "CPU worker, a 976 MiB checkpoint"
        yield Row(f"{work}: publishing", "s", publishing, "a plain save", writing, publishing / writing)
        started = perf_counter()
        check(forward(safetensors.numpy.load_file(path), X), expected, 1e-4)
        peer = perf_counter() - started
        yield Row(f"{work}: first use", "s", first_use, "safetensors to NumPy", peer, first_use / peer)
        small = {f"w{number}": X + number for number in range(400)}
        (again,) = interleaved(lambda: tb.publish("small", small))
        yield Row("publishing 400 small tensors again", "ms", again * 1e3, None, None, again * 1e3)


def _write_checkpoint(path: Path, layers: int) -> tuple[np.ndarray, float]:
    """Returns what `forward` gives for it, and the seconds that it took to get it onto the disk."""
    noise = np.random.default_rng(0).standard_normal((EMBEDDING + layers * len(LAYER), WIDTH), "float32")
    weights = {f"w{n}": noise[n : n + rows] for n, rows in enumerate((EMBEDDING, *LAYER * layers))}
    started = perf_counter()
    safetensors.numpy.save_file(weights, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    seconds = perf_counter() - started
    return forward(weights, X), seconds


def _ours(path: Path, expected: np.ndarray) -> tuple[float, float]:
    started = perf_counter()
    weights = tb.publish("checkpoint", tb.load(path))
    published = perf_counter()
    result = tb.compile(lambda x: forward(weights, x))(X).numpy()
    used = perf_counter()
    check(result, expected, 1e-4)
    return published - started, used - published


def _to_the_card(path: Path, expected: np.ndarray) -> float:
    """CUDA and cuBLAS have started before the clock does, as they have in a worker."""
    torch = cuda_torch()
    from safetensors.torch import load_file

    x = torch.from_numpy(X).cuda()
    forward({"w": x.expand(min(LAYER), WIDTH).contiguous()}, x).cpu()
    started = perf_counter()
    result = forward(load_file(path, "cuda"), x).cpu()
    seconds = perf_counter() - started
    check(result, expected, 1e-4)
    return seconds
