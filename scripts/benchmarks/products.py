"""Matrix products of many shapes, beside cuBLAS."""

import statistics
from collections.abc import Iterator

import numpy as np

import tensorbroker as tb
from benchmarks.kernels import compare
from benchmarks.measure import Row, cuda_torch

# Batch, rows, depth, columns, and which operands are stored transposed.
SHAPES = [
    (1, 1024, 1024, 1024, ""),
    (1, 1023, 1025, 1027, ""),
    (1, 3001, 2003, 1009, ""),
    (1, 1, 8192, 8192, ""),
    (1, 8192, 8192, 1, ""),
    (1, 16, 4096, 4096, ""),
    (1, 65536, 64, 64, ""),
    (1, 256, 65536, 256, ""),
    (1024, 64, 64, 64, ""),
    (64, 512, 64, 512, "B"),
    (1, 2048, 2048, 2048, "A"),
    (1, 2048, 2048, 2048, "B"),
]


def _product(client: tb.Client, batch: int, rows: int, depth: int, columns: int, transposed: str) -> Row:
    rng, lead = np.random.default_rng(0), (batch,) if batch > 1 else ()
    a = rng.standard_normal((*lead, depth, rows) if "A" in transposed else (*lead, rows, depth), "float32")
    b = rng.standard_normal((*lead, columns, depth) if "B" in transposed else (*lead, depth, columns), "float32")

    def work(xp, a, b):
        return (a.mT if "A" in transposed else a) @ (b.mT if "B" in transposed else b)

    name = "x".join(map(str, (*lead, rows, depth, columns))) + (f", {transposed} transposed" if transposed else "")
    return compare(client, f"matmul {name}, speed", work, [a, b], None)


def run(address: str) -> Iterator[Row]:
    cuda_torch()
    with tb.connect(address, backend="gpu") as client:
        squares = list(np.random.default_rng(0).standard_normal((2, 4096, 4096), "float32"))
        yield compare(client, "matmul 4096^3, speed", lambda xp, a, b: a @ b, squares, 0.85)
        rows = []
        for shape in SHAPES:
            rows.append(_product(client, *shape))
            yield rows[-1]
        ours, peer = (statistics.geometric_mean(x) for x in zip(*((row.ours, row.peer) for row in rows)))
        yield Row("matmul, geometric mean of 12 shapes, speed", "ms", ours, "PyTorch", peer, peer / ours, 0.70)
        halves = [square.astype("float16") for square in squares]
        yield compare(
            client, "matmul 4096^3 in float16, speed", lambda xp, a, b: a @ b, halves, None, tolerance=2e-3
        )
