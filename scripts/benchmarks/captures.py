"""What a compiled function pays, at each call, to check that what it read is still the same."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, check, interleaved
from tensorbroker._programs.captures.watch import Watching

WEIGHTS = 400
X = np.ones(4, "float32")


def microseconds(function: Callable, expected: np.ndarray, repeats: int) -> tuple[float, float]:
    """Of finding a trace with the check, less finding it without; and of a whole call with its answer."""
    compiled = Watching(True, "highest")
    check(compiled.call(function, (X,), {}), expected)
    traces = compiled._usual.state.traces
    [key] = traces.bound
    assert compiled._known(function, key)
    checked, unchecked = interleaved(
        partial(compiled._known, function, key), partial(traces.bound.get, key), repeats=repeats, rounds=21
    )
    [whole] = interleaved(lambda: compiled.call(function, (X,), {}).numpy(), repeats=5)
    return (checked - unchecked) * 1e6, whole * 1e6


def run(address: str) -> Iterator[Row]:
    def row(work: str, function: Callable, expected: np.ndarray, repeats: int, at_most: float | None = None) -> Row:
        added, whole = microseconds(function, expected, repeats)
        return Row(f"checking {work}", "µs", added, "the whole call", whole, added, at_most=at_most)

    def flat(weights: dict) -> Callable:
        def function(x):
            for w in weights.values():
                x = tb.maximum(x + w, 0)
            return x

        return function

    def nested(weights: dict) -> Callable:
        def function(x):
            for layer in weights.values():
                x = tb.maximum(x + layer["w"], 0) + layer["b"]
            return x

        return function

    with tb.connect(address, backend="cpu"):
        total = X * (1 + sum(range(WEIGHTS)))
        weights = tb.publish("flat", {f"w{n}": X * n for n in range(WEIGHTS)})
        layers = tb.publish("nested", {f"{n}": {"w": X * n, "b": X * (n + 1)} for n in range(0, WEIGHTS, 2)})
        yield row(f"{WEIGHTS} published weights", flat(weights), total, 1000, at_most=3)
        yield row(f"{WEIGHTS} published weights, nested", nested(layers), total, 1000, at_most=3)
        yield row("the same in a plain dict", flat(dict(weights)), total, 100)
        yield row("the same in plain dicts, nested", nested({k: dict(v) for k, v in layers.items()}), total, 100)
        for name, size, repeats in [("64 bytes", 2**4, 1000), ("1 MiB", 2**18, 20), ("64 MiB", 2**24, 1)]:
            host = np.ones(size, "float32")
            yield row(f"a host array of {name}", lambda x, host=host: x * host.max(), X, repeats)
