"""Rows of the table, and the timing that fills them."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# A peer may use CUDA, which does not survive a fork.
PROCESSES = multiprocessing.get_context("spawn")


@dataclass
class Row:
    """`figure` is what the target bounds: a ratio to the peer, or without a peer, our own value."""

    work: str
    unit: str
    ours: float
    peer_name: str | None
    peer: float | None
    figure: float
    at_least: float | None = None
    at_most: float | None = None

    def __post_init__(self) -> None:
        self.figure = float(self.figure)  # comparing a NumPy number gives a bool that JSON does not take

    @property
    def met(self) -> bool:
        low = self.at_least is None or self.figure >= self.at_least
        return low and (self.at_most is None or self.figure <= self.at_most)


class Skipped(Exception):
    """This machine lacks something that a benchmark needs."""


def interleaved(*works: Callable[[], object], rounds: int = 9, repeats: int = 1) -> list[float]:
    """The median seconds of each. They take turns, so a change in the machine's load meets them all."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(2 + rounds):
        for work, own in zip(works, times):
            started = time.perf_counter()
            for _ in range(repeats):
                work()
            own.append((time.perf_counter() - started) / repeats)
    return [statistics.median(own[2:]) for own in times]


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(function, *arguments).result()


def check(actual: object, expected: object, tolerance: float = 1e-5) -> None:
    """Raise unless the error is within `tolerance` of the largest expected value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if actual.shape != expected.shape or not error <= tolerance:
        raise AssertionError(f"a wrong result: relative error {error:.2g}, shape {actual.shape}")


def cuda_torch():
    try:
        import torch
    except ImportError:
        raise Skipped("PyTorch is not installed") from None
    if not torch.cuda.is_available():
        raise Skipped("PyTorch finds no CUDA device")
    torch.backends.cuda.matmul.allow_tf32 = False
    return torch
