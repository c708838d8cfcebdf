"""Rows of the table, and the timing that fills them."""

import multiprocessing
import statistics
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np

from tensorbroker_protocol.host.linux import usable_cores

T = TypeVar("T")

# A peer may use CUDA, which does not survive a fork.
PROCESSES = multiprocessing.get_context("spawn")
# Clients are many, so they are forked from one new process that has done their imports.
CLIENTS = multiprocessing.get_context("forkserver")
CLIENTS.set_forkserver_preload(["benchmarks.senders", "tensorbroker._models.model"])


class Rounds(float):
    """A median that remembers its rounds through products and quotients, so that a ratio has a spread."""

    each: np.ndarray

    def __new__(cls, value: float, each: np.ndarray) -> "Rounds":
        (made := super().__new__(cls, value)).each = each
        return made

    def __getnewargs__(self) -> tuple[float, np.ndarray]:
        return float(self), self.each

    def __mul__(self, other: float) -> "Rounds":
        return Rounds(float(self) * float(other), self.each * getattr(other, "each", other))

    def __truediv__(self, other: float) -> "Rounds":
        return Rounds(float(self) / float(other), self.each / getattr(other, "each", other))

    def __rtruediv__(self, other: float) -> "Rounds":
        return Rounds(other / float(self), other / self.each)


def median_of(rounds: list[float]) -> Rounds:
    return Rounds(statistics.median(rounds), np.array(rounds))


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
    spread: tuple[float, float] | None = None  # the figure's least and greatest in any round

    def __post_init__(self) -> None:
        if isinstance(self.figure, Rounds):
            self.spread = (float(self.figure.each.min()), float(self.figure.each.max()))
        self.figure = float(self.figure)  # comparing a NumPy number gives a bool that JSON does not take

    @property
    def met(self) -> bool:
        low = self.at_least is None or self.figure >= self.at_least
        return low and (self.at_most is None or self.figure <= self.at_most)


class Skipped(Exception):
    """This machine lacks something that a benchmark needs."""


def need(*modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise Skipped(f"not installed: {', '.join(missing)}")


@cache
def start_measuring() -> float:
    """When the group's preparation ended, which is at the first call."""
    return time.monotonic()


def in_turns(*sides: Callable[[], float], rounds: int, uncounted: int = 0) -> list[float]:
    """The median of what each measures. They take turns, so a change in the machine's load meets them all."""
    start_measuring()
    measured = [[side() for side in sides] for _ in range(uncounted + rounds)]
    return [median_of(list(column)) for column in zip(*measured[uncounted:])]


def interleaved(
    *works: Callable[[], object], rounds: int = 9, repeats: int = 1, pause: float = 0, warm_up: int = 0
) -> list[float]:
    """The median seconds of each, in turns. A turn starts with `warm_up` calls that do not count."""

    def seconds(work: Callable[[], object]) -> float:
        if pause:
            time.sleep(pause)
        for _ in range(warm_up):
            work()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - started) / repeats

    return in_turns(*[partial(seconds, work) for work in works], rounds=rounds, uncounted=2)


def settle(rate: Callable[[], float], limit: float = 10) -> None:
    """Measure until the rate has stopped rising and no recent round has stalled, or for at most `limit` seconds."""
    end, rates = time.monotonic() + limit, [rate() for _ in range(4)]
    while sum(rates[-2:]) > 1.05 * sum(rates[-4:-2]) or min(rates[-4:]) <= 0.5 * max(rates):
        if time.monotonic() > end:
            print(f"  not steady after {limit} s: {', '.join(f'{x:.4g}' for x in rates[-8:])}", flush=True)
            return
        rates.append(rate())


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, PROCESSES) as process:
        return process.submit(function, *arguments).result()


def check(actual: object, expected: object, tolerance: float = 1e-5) -> None:
    """Raise unless the error is within `tolerance` of the largest expected value."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if actual.shape != expected.shape or not error <= tolerance:
        raise AssertionError(f"a wrong result: relative error {error:.2g}, shape {actual.shape}")


def cpu_session(content: bytes) -> Any:
    """onnxruntime on every core that a CPU worker may use."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def gpu_mebibytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split()))


def cuda_torch() -> Any:
    need("torch")
    import torch

    if not torch.cuda.is_available():
        raise Skipped("PyTorch finds no CUDA device")
    torch.backends.cuda.matmul.allow_tf32 = False
    return torch
