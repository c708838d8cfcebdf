"""Functions that NumPy has a loop of its own for, on a CPU worker and in NumPy."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import tensorbroker as tb
import tensorbroker.numpy as tnp
from benchmarks.measure import Row, check, interleaved

_LENGTH = 1_000_000


def _sliding(name: str, mode: str, xp: Any, signal: Any, taps: Any) -> Any:
    return getattr(xp, name)(signal, taps, mode)


def _added(xp: Any, totals: Any, places: Any, values: Any) -> Any:
    xp.add.at(totals, places, values)
    return totals


def _cases() -> Iterator[tuple[str, Callable[..., Any], list[np.ndarray]]]:
    rng = np.random.default_rng(0)
    for name, mode, length, taps in [
        ("convolve", "full", _LENGTH, 501),
        ("convolve", "same", _LENGTH, 31),
        ("convolve", "same", _LENGTH, 5),
        ("correlate", "valid", _LENGTH, 501),
        ("correlate", "full", 20_000, 20_000),
    ]:
        arrays = [rng.normal(size=length), rng.normal(size=taps)]
        yield f"{name} of {length:,} by {taps:,}, {mode}", partial(_sliding, name, mode), arrays
    for size in (1000, _LENGTH):
        arrays = [np.zeros(size), rng.integers(size, size=_LENGTH), rng.normal(size=_LENGTH)]
        yield f"add.at of {_LENGTH:,} into {size:,}", _added, arrays


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="cpu"):
        for work, function, arrays in _cases():
            ours, peer = partial(function, tnp, *map(tnp.array, arrays)), partial(function, np, *arrays)
            check(ours().numpy(), peer())
            seconds = interleaved(lambda ours=ours: tb.eval(ours()), peer)
            yield Row(work, "ms", seconds[0] * 1e3, "NumPy", seconds[1] * 1e3, seconds[0] / seconds[1], at_most=3)
