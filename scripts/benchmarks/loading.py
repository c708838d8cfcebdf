"""Publishing a checkpoint, and its first use, beside the safetensors library. Its file is in the page cache."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
import safetensors.numpy

import tensorbroker as tb
from benchmarks.measure import Row, check, cuda_torch, start_measuring

WIDTH = 4096
# The rows of each weight of a layer. With the embedding of 256 MiB, 16 layers make 4 GiB.
LAYER = (768, 768, 768, 768, 4096, 4096, 4096)
LAYERS, EMBEDDING = 16, 16384
X = np.linspace(-1, 1, WIDTH, dtype="float32")


def forward(weights: dict[str, Any], x: Any) -> Any:
    """It reads every weight, in any library."""
    return sum((w @ x)[: min(LAYER)] for w in weights.values())


def run(address: str) -> Iterator[Row]:
    on_card = cuda_torch().from_numpy(X).cuda()
    # CUDA and cuBLAS start before the clock does, as they have in a worker.
    forward({"w": on_card.expand(min(LAYER), WIDTH).contiguous()}, on_card).cpu()
    with tb.connect(address, backend="gpu") as client, tempfile.TemporaryDirectory() as folder:
        expected, writing = _write_checkpoint(path := Path(folder, "model.safetensors"))
        publishing, first_use = _ours(path, expected)
        work = f"{client.engine}, a 4 GiB checkpoint"
        yield Row(f"{work}: publishing", "s", publishing, "a plain save", writing, publishing, at_most=6)
        peer = _to_the_card(path, on_card, expected)
        yield Row(
            f"{work}: first use", "s", first_use, "safetensors to the card", peer, first_use / peer, at_most=2.5
        )


def _write_checkpoint(path: Path) -> tuple[np.ndarray, float]:
    """Returns what `forward` gives for it, and the seconds that it took to get it onto the disk."""
    noise = np.random.default_rng(0).standard_normal((EMBEDDING + LAYERS * len(LAYER), WIDTH), "float32")
    weights = {f"w{n}": noise[n : n + rows] for n, rows in enumerate((EMBEDDING, *LAYER * LAYERS))}
    expected = forward(weights, X)
    start_measuring()
    started = perf_counter()
    safetensors.numpy.save_file(weights, path)
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return expected, perf_counter() - started


def _ours(path: Path, expected: np.ndarray) -> tuple[float, float]:
    started = perf_counter()
    weights = tb.publish("checkpoint", tb.load(path))
    published = perf_counter()
    result = tb.compile(lambda x: forward(weights, x))(X).numpy()
    used = perf_counter()
    check(result, expected, 1e-4)
    return published - started, used - published


def _to_the_card(path: Path, x: Any, expected: np.ndarray) -> float:
    from safetensors.torch import load_file

    started = perf_counter()
    result = forward(load_file(path, "cuda"), x).cpu()
    seconds = perf_counter() - started
    check(result, expected, 1e-4)
    return seconds
