"""Time and memory for ten times the work. Growth in proportion is a ratio of 10, and the bound allows for noise."""

import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks.measure import Row, check, in_new_process

_AT_MOST = 12.5
_ROUNDS = 3


def _nodes(address: str, count: int) -> None:
    """A compiled chain that is new each time, so it is traced, checked and planned."""
    x, step = tb.asarray(np.zeros(4096, "float32")), time.perf_counter_ns() % 1000

    def chain(x):
        x = x[: 2048 + step]
        for _ in range(count // 2):
            x = tb.flip(x) + 1.0
        return x

    check(tb.compile(chain)(x), np.full(2048 + step, count // 2))


def _tensors(address: str, count: int) -> None:
    x = tb.asarray(np.ones(2048, "float32"))
    tensors = [x + float(number) for number in range(count)]
    tb.eval(tensors)
    check(tensors[-1], np.full(2048, count))


def _clients(address: str, count: int) -> None:
    with ExitStack() as stack:
        clients = [stack.enter_context(tb.connect(address)) for _ in range(count)]
        for number, client in enumerate(clients):
            check(tb.ones(2048, device=client.device) + number, np.full(2048, 1 + number))


def _bytes(address: str, mebibytes: int) -> None:
    result = (tb.asarray(np.ones(mebibytes * 2**18, "float32")) + 1).numpy()
    assert result.min() == result.max() == 2


def _measured(work: Callable[[str, int], None], amount: int) -> tuple[float, float]:
    """Median seconds, and the most RAM that the client and the pool have gained, in a pool of its own."""
    with tb.LocalPool() as pool, tb.connect(pool.address) as client:
        work(pool.address, 2)
        broker = psutil.Process(client.worker.pid).parent()
        processes, done = [psutil.Process(), broker, *broker.children()], threading.Event()
        sizes = [sum(process.memory_info().rss for process in processes)]

        def watch() -> None:
            while not done.wait(0.004):
                sizes.append(sum(process.memory_info().rss for process in processes))

        watcher = threading.Thread(target=watch)
        watcher.start()
        work(pool.address, amount)
        done.set()
        watcher.join()
        times = []
        for _ in range(_ROUNDS):
            started = time.perf_counter()
            work(pool.address, amount)
            times.append(time.perf_counter() - started)
    return statistics.median(times), (max(sizes) - sizes[0]) / 2**20


def _alone(name: str, amount: int) -> tuple[float, float]:
    warnings.simplefilter("ignore", tb.FallbackWarning)
    return _measured(_WORKS[name][0], amount)


_WORKS = {"nodes": (_nodes, 3000), "tensors": (_tensors, 4000), "clients": (_clients, 10), "MiB": (_bytes, 64)}


def run(address: str) -> Iterator[Row]:
    for name, (_, amount) in _WORKS.items():
        small, large = (in_new_process(_alone, name, count) for count in (amount, 10 * amount))
        for what, unit, less, more in zip(("time", "RAM"), ("s", "MiB"), small, large):
            yield Row(
                f"{10 * amount} {name}, {what}", unit, more, f"{amount} {name}", less, more / less, None, _AT_MOST
            )
