"""One event loop offers five times the calls that the pool can answer, each with a timeout."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, check, start_measuring

_LOAD = 5
_TIMEOUT = 1.0
_SECONDS = 5.0
# The model grows until the pool answers no more calls a second than this. Each waiting call is a task for Python's
# garbage collector to visit, so at a higher rate its pauses are all that the stall would measure.
_CAPACITY = 400
_FIRST_ROWS = {"gpu": 2**15, "cpu": 32}
_IN_FLIGHT = 256
_WIDTH = 256

Model = Callable[[np.ndarray], tb.Tensor]


def _model(rows: int, row: np.ndarray) -> Model:
    """Its work grows with `rows`, and its input and output do not."""
    rng = np.random.default_rng(0)
    arrays = {
        "offsets": rng.standard_normal((rows, _WIDTH), "float32"),
        "layer": rng.standard_normal((_WIDTH, _WIDTH), "float32") * np.float32((2 / _WIDTH) ** 0.5),
    }

    def forward(xp: Any, weights: dict[str, Any], x: Any) -> Any:
        x = x + weights["offsets"]
        for _ in range(8):
            x = xp.maximum(x @ weights["layer"], 0)
        return xp.mean(x, axis=0)

    published = tb.publish("overload", arrays)
    model = tb.compile(lambda x: forward(tb, published, x))
    check(model(row), forward(np, arrays, row), 1e-3)
    return model


async def _capacity(model: Model, row: np.ndarray, seconds: float) -> float:
    """The answers in a second, while the worker always has calls waiting."""
    answered: list[float] = []

    async def call_on() -> None:
        while time.perf_counter() < end:
            await model(row).numpy_async()
            answered.append(time.perf_counter())

    end = (started := time.perf_counter()) + seconds
    await asyncio.gather(*[call_on() for _ in range(_IN_FLIGHT)])
    return len(answered) / (answered[-1] - started)


async def _overload(model: Model, row: np.ndarray, rate: float) -> tuple[float, float, float]:
    """The loop's longest stall, the slowest call, and the answers in a second that came in time."""
    stall, slowest, in_time, offered = 0.0, 0.0, 0, 0
    tasks: set[asyncio.Task[None]] = set()

    async def call(due: float) -> None:
        nonlocal slowest, in_time
        try:
            await model(row).numpy_async(timeout=_TIMEOUT)
            # Answers that come after the load has ended would count work that the period had no time for.
            in_time += (now := time.perf_counter()) - due <= _TIMEOUT and now < end
        except tb.Timeout:
            pass
        slowest = max(slowest, time.perf_counter() - due)

    end = (started := time.perf_counter()) + _SECONDS
    while (now := time.perf_counter()) < end or tasks:
        while (due := started + offered / rate) <= min(now, end):
            tasks.add(task := asyncio.create_task(call(due)))
            task.add_done_callback(lambda task: (tasks.discard(task), task.result()))
            offered += 1
        await asyncio.sleep(0.001)
        stall = max(stall, time.perf_counter() - now)
    return stall, slowest, in_time / _SECONDS


def run(address: str) -> Iterator[Row]:
    """On a GPU if there is one."""
    backend = "gpu" if tb.backends(address)[0].available else "cpu"
    row, rows = np.random.default_rng(1).standard_normal(_WIDTH, "float32"), _FIRST_ROWS[backend]
    with tb.connect(address, backend=backend):
        while True:
            model = _model(rows, row)
            asyncio.run(_capacity(model, row, 1))  # each size of batch is planned when first met
            start_measuring()
            if (capacity := asyncio.run(_capacity(model, row, 1))) <= _CAPACITY:
                break
            rows *= max(2, math.ceil(capacity / _CAPACITY))
        stall, slowest, in_time = asyncio.run(_overload(model, row, _LOAD * capacity))
    work = f"{backend}, {_LOAD} x {capacity:.0f} calls/s"
    yield Row(f"{work}, the loop's longest stall", "ms", stall * 1e3, None, None, stall * 1e3, at_most=50)
    yield Row(f"{work}, the slowest call", "s", slowest, "its timeout", _TIMEOUT, slowest, at_most=1.2)
    yield Row(f"{work}, answers in time", "calls/s", in_time, "capacity", capacity, in_time / capacity, 0.8)
