"""Ten models on a card that holds three, called in turn, beside PyTorch moving one from the host's memory."""

import statistics
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, check, cuda_torch, in_new_process

MODELS, HELD, LAYERS, WIDTH = 10, 3, 32, 2048
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4
X = np.linspace(-1, 1, WIDTH, dtype="float32")
_ROUNDS = 3


def _weights(number: int) -> dict[str, np.ndarray]:
    """Each starts at another place in the noise, or the store would keep one copy for many."""
    noise = np.random.default_rng(0).standard_normal((WIDTH + MODELS * LAYERS, WIDTH), "float32") / WIDTH**0.5
    return {f"w{layer}": noise[number * LAYERS + layer :][:WIDTH] for layer in range(LAYERS)}


def _forward(weights: dict[str, Any], x: Any) -> Any:
    for weight in weights.values():
        x = weight @ x
    return x


def run(address: str) -> Iterator[Row]:
    with (
        tb.LocalPool(memory_limit=HELD * MODEL_BYTES + MODEL_BYTES // 2) as pool,
        tb.connect(pool.address, backend="gpu", op_fallback=False) as client,
    ):
        models, seconds = list(map(_published, range(MODELS))), []
        for _ in range(1 + _ROUNDS):
            for call, expected in models:
                started = perf_counter()
                result = call(X).numpy()
                seconds.append(perf_counter() - started)
                check(result, expected, 1e-3)
        work = f"{client.engine}, a return of {MODEL_BYTES >> 20} MiB"
    ours, peer = statistics.median(seconds[MODELS:]) * 1e3, in_new_process(_to_the_card) * 1e3
    yield Row(work, "ms", ours, "PyTorch, from the host's memory", peer, ours / peer, at_most=2.5)


def _published(number: int) -> tuple[Callable[..., Any], np.ndarray]:
    held = tb.publish(f"model{number}", weights := _weights(number))
    return tb.compile(lambda x: _forward(held, x)), _forward(weights, X)


def _to_the_card() -> float:
    torch, seconds = cuda_torch(), []
    weights = {name: torch.from_numpy(weight.copy()) for name, weight in _weights(0).items()}
    for _ in range(1 + _ROUNDS):
        started = perf_counter()
        _forward({name: weight.cuda() for name, weight in weights.items()}, torch.from_numpy(X).cuda()).cpu()
        seconds.append(perf_counter() - started)
    return statistics.median(seconds[1:])
