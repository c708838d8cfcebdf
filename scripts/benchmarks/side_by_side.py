"""Work that leaves most of a card idle, alone and then beside other such work.

A row adds up the part of its own rate that each side keeps. Taking turns would give 1, and a full overlap 2.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, in_turns
from benchmarks.senders import Senders, repeating

# Many small kernels in a row, as in a text encoder. With four clients, one batch is always waiting for the card.
_WIDTH, _DEPTH, _ROWS, _CLIENTS = 256, 192, 16, 4
_SECONDS = 0.2


def _weight(seed: int) -> np.ndarray:
    """Orthogonal, so that values keep their size through every layer."""
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((_WIDTH, _WIDTH)))[0].astype("float32")


def _forward(xp: Any, x: Any, weight: Any) -> Any:
    for _ in range(_DEPTH):
        x = xp.abs(x @ weight)
    return x


def _on_pool(address: str, seed: int, is_published: bool) -> Callable[[np.ndarray], np.ndarray]:
    tb.connect(address, backend="gpu", op_fallback=False)
    weight = tb.lookup(f"model {seed}") if is_published else tb.asarray(_weight(seed))
    tb.eval(weight)
    forward = tb.compile(partial(_forward, tb))
    return lambda x: forward(x, weight).numpy()


def _senders(address: str, seed: int, is_published: bool) -> Senders:
    inputs = np.random.default_rng(seed).random((_CLIENTS, _ROWS, _WIDTH), "float32")
    requests = zip(inputs, _forward(np, inputs.astype("float64"), _weight(seed)))
    return Senders(repeating(partial(_on_pool, address, seed, is_published), requests, 1e-3))


def _row(work: str, first: Senders, second: Senders) -> Row:
    def kept() -> float:
        alone = [side.rate(_SECONDS) for side in (first, second)]
        with ThreadPoolExecutor(2) as threads:
            together = list(threads.map(lambda side: side.rate(_SECONDS), (first, second)))
        return float(np.divide(together, alone).sum())

    (figure,) = in_turns(kept, rounds=5)
    return Row(work, "x alone", figure, "taking turns", 1, figure, at_least=1.4)


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="gpu"):
        for seed in (0, 1):
            tb.publish(f"model {seed}", _weight(seed))
        with (
            _senders(address, 0, True) as model,
            _senders(address, 1, True) as other,
            _senders(address, 2, False) as arrays,
        ):
            for side in (model, other, arrays):
                side.run(2)  # each size of batch is planned when first met
            yield _row("two models at once", model, other)
            yield _row("a model beside array work", model, arrays)
