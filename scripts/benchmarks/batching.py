"""What batching gains on a CPU worker, for a layer whose time is all in reading its weight."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, check, interleaved

_CLIENTS, _CALLS, _SIDE = 16, 8, 3072


def run(address: str) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    weight, inputs = (
        rng.standard_normal((_SIDE, _SIDE), "float32"),
        rng.standard_normal((_CLIENTS, 2, _SIDE), "float32"),
    )
    with ExitStack() as stack:
        layers = []
        for _ in inputs:
            client = stack.enter_context(tb.connect(address, backend="cpu"))
            w = tb.lookup("layer") if layers else tb.publish("layer", weight)
            layers.append((client, tb.compile(lambda x, w=w: x @ w)))

        def start(number: int) -> tb.Tensor:
            client, layer = layers[number]
            return layer(tb.asarray(inputs[number], device=client.device))

        threads = stack.enter_context(ThreadPoolExecutor(_CLIENTS))

        def together() -> list[np.ndarray]:
            def calls(number: int) -> np.ndarray:
                return [start(number).numpy() for _ in range(_CALLS)][-1]

            return list(threads.map(calls, range(_CLIENTS)))

        def in_turn() -> list[np.ndarray]:
            return [start(number).numpy() for number in range(_CLIENTS) for _ in range(_CALLS)]

        check(in_turn()[::_CALLS], expected := inputs @ weight)
        check(together(), expected)
        ours, alone = (_CLIENTS * _CALLS / seconds for seconds in interleaved(together, in_turn, rounds=5))
        work = f"{_CLIENTS} clients of a {_SIDE} x {_SIDE} layer, on {client.engine}"
        yield Row(work, "requests/s", ours, "one at a time", alone, ours / alone, at_least=3)
