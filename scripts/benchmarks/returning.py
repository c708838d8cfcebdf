"""Ten models on a card that holds three, called in turn, beside PyTorch moving one from the host's memory."""

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, check, cuda_torch, interleaved

MODELS, HELD, LAYERS, WIDTH = 10, 3, 32, 2048
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 4
X = np.linspace(-1, 1, WIDTH, dtype="float32")


def _weights(number: int) -> dict[str, np.ndarray]:
    """Each starts at another place in the noise, or the store would keep one copy for many."""
    noise = np.random.default_rng(0).standard_normal((WIDTH + MODELS * LAYERS, WIDTH), "float32") / WIDTH**0.5
    return {f"w{layer}": noise[number * LAYERS + layer :][:WIDTH] for layer in range(LAYERS)}


def _forward(weights: dict[str, Any], x: Any) -> Any:
    for weight in weights.values():
        x = weight @ x
    return x


def run() -> Iterator[Row]:
    torch = cuda_torch()
    on_host = {name: torch.from_numpy(weight.copy()) for name, weight in _weights(0).items()}

    def peers_call() -> None:
        _forward({name: weight.cuda() for name, weight in on_host.items()}, torch.from_numpy(X).cuda()).cpu()

    with (
        tb.LocalPool(memory_limit=HELD * MODEL_BYTES + MODEL_BYTES // 2) as pool,
        tb.connect(pool.address, backend="gpu", op_fallback=False),
    ):
        models = cycle(list(map(_published, range(MODELS))))

        def our_call() -> None:
            call, expected = next(models)
            check(call(X).numpy(), expected, 1e-3)

        for call in [our_call] * MODELS + [peers_call]:
            call()
        ours, peer = (seconds * 1e3 for seconds in interleaved(our_call, peers_call, rounds=2 * MODELS))
    work = f"a return of {MODEL_BYTES >> 20} MiB"
    yield Row(work, "ms", ours, "PyTorch, from the host's memory", peer, ours / peer, at_most=2.5)


def _published(number: int) -> tuple[Callable[..., Any], np.ndarray]:
    held = tb.publish(f"model{number}", weights := _weights(number))
    return tb.compile(lambda x: _forward(held, x)), _forward(weights, X)
