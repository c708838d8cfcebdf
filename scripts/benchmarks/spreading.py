"""One process on four CPU workers, beside the same on one. Each is bound to a core of its own.

A limit of one thread is not enough for that, since a busy worker runs its loop and its long ops beside its slices.
"""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks.measure import Row, Skipped, check, in_turns
from tensorbroker._transport.broker_link import BrokerLink
from tensorbroker_protocol.host.linux import thread_limits, usable_cores
from tensorbroker_protocol.messages import control

_WORKERS = 4
_IN_FLIGHT = 16
_CALLS = 128  # in a round
_WIDTHS = (128, 1024, 1024, 1024, 64)
_ROWS = 128


def _perceptron(weights, x, xp=tb):
    for weight in weights:
        x = xp.tanh(x @ weight)
    return x


def _threads(model: Callable, inputs: list[np.ndarray]) -> list[np.ndarray]:
    with ThreadPoolExecutor(_IN_FLIGHT) as threads:
        return list(threads.map(lambda x: model(x).numpy(), inputs))


def _loop(model: Callable, inputs: list[np.ndarray]) -> list[np.ndarray]:
    async def call(x: np.ndarray, room: asyncio.Semaphore) -> np.ndarray:
        async with room:
            return await model(x).numpy_async()

    async def calls() -> None:
        room = asyncio.Semaphore(_IN_FLIGHT)
        results.extend(await asyncio.gather(*[call(x, room) for x in inputs]))

    results: list[np.ndarray] = []  # asyncio.run would format a value that is returned
    asyncio.run(calls())
    return results


def _list(model: Callable, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """As `tb.text.embed` makes its calls."""
    return [result.numpy() for result in [model(x) for x in inputs]]


def _cores() -> list[int]:
    """One processor of each core that this process may use, since hyperthreads share their core.

    A virtual machine may show those as neighbouring cores, so every other one comes first.
    """
    by_siblings = {
        Path(f"/sys/devices/system/cpu/cpu{number}/topology/thread_siblings_list").read_text(): number
        for number in sorted(os.sched_getaffinity(0))
    }
    cores = list(by_siblings.values())
    return cores[::-2] + cores[-2::-2]


def _bind_workers(address: str, cores: list[int]) -> None:
    with closing(BrokerLink(address, may_start=False)) as link:
        while {worker.state for worker in link.ask(control.GetStatus(), 10).workers} != {"ready"}:
            time.sleep(0.05)
        workers = link.ask(control.GetStatus(), 10).workers
    for worker, core in zip(workers, cores):
        for thread in psutil.Process(worker.pid).threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, {core})


def run() -> Iterator[Row]:
    if min(usable_cores(), len(cores := _cores())) <= _WORKERS:
        raise Skipped(f"{_WORKERS} workers and their client need {_WORKERS + 1} cores")
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, "float32") / shape[0] ** 0.5 for shape in pairwise(_WIDTHS)]
    inputs = list(rng.standard_normal((_CALLS, _ROWS, _WIDTHS[0]), "float32"))
    expected = _perceptron(weights, np.stack(inputs), np)

    def rate(calls: Callable, model: Callable) -> float:
        started = time.perf_counter()
        results = calls(model, inputs)
        seconds = time.perf_counter() - started
        check(results, expected, 1e-4)
        return _CALLS / seconds

    with ExitStack() as stack, mock.patch.dict(os.environ, thread_limits(1)):
        models = []
        for workers in (_WORKERS, 1):
            pool = stack.enter_context(tb.LocalPool(cpu_workers=workers, devices=["cpu"]))
            stack.enter_context(tb.connect(pool.address, backend="cpu"))
            _bind_workers(pool.address, cores)
            published = [tb.publish(f"layer {n}", weight) for n, weight in enumerate(weights)]
            models.append(tb.compile(partial(_perceptron, published)))
        for name, calls in (("threads", _threads), ("an event loop", _loop), ("a list of calls", _list)):
            four, one = in_turns(*[partial(rate, calls, model) for model in models], rounds=5, uncounted=1)
            yield Row(f"{_WORKERS} CPU workers, {name}", "calls/s", four, "one worker", one, four / one, 3.2)
