"""Time and memory for ten times the work. Growth in proportion is a ratio of 10, and the bound allows for noise."""

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks.measure import Row, check, in_new_process, interleaved

_AT_MOST = 12.5
_ROUNDS = 3


def _nodes(address: str, client: tb.Client, count: int) -> None:
    """A compiled chain that is new each time, so it is traced, checked and planned."""
    x, step = tb.asarray(np.zeros(4096, "float32"), device=client.device), time.perf_counter_ns() % 1000

    def chain(x):
        x = x[: 2048 + step]
        for _ in range(count // 2):
            x = tb.flip(x) + 1.0
        return x

    check(tb.compile(chain)(x), np.full(2048 + step, count // 2))


def _tensors(address: str, client: tb.Client, count: int) -> None:
    x = tb.asarray(np.ones(2048, "float32"), device=client.device)
    tensors = [x + float(number) for number in range(count)]
    tb.eval(tensors)
    check(tensors[-1], np.full(2048, count))


def _clients(address: str, client: tb.Client, count: int) -> None:
    with ExitStack() as stack:
        clients = [stack.enter_context(tb.connect(address)) for _ in range(count)]
        for number, other in enumerate(clients):
            check(tb.ones(2048, device=other.device) + number, np.full(2048, 1 + number))


def _bytes(address: str, client: tb.Client, mebibytes: int) -> None:
    result = (tb.asarray(np.ones(mebibytes * 2**18, "float32"), device=client.device) + 1).numpy()
    assert result.min() == result.max() == 2


_WORKS = {"nodes": (_nodes, 3000), "tensors": (_tensors, 4000), "clients": (_clients, 10), "MiB": (_bytes, 64)}


def _quietly(measure: Callable, *arguments: object):
    warnings.simplefilter("ignore", tb.FallbackWarning)
    return measure(*arguments)


def _mebibytes(name: str, amount: int) -> float:
    """The most RAM that the client and a new pool gain."""
    with tb.LocalPool() as pool, tb.connect(pool.address) as client:
        work = partial(_WORKS[name][0], pool.address, client)
        work(2)
        broker = psutil.Process(client.worker.pid).parent()
        processes, done = [psutil.Process(), broker, *broker.children()], threading.Event()
        sizes = [sum(process.memory_info().rss for process in processes)]

        def watch() -> None:
            while not done.wait(0.004):
                sizes.append(sum(process.memory_info().rss for process in processes))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        work(amount)
        done.set()
        watcher.join()
    return (max(sizes) - sizes[0]) / 2**20


def _seconds(name: str, amounts: tuple[int, int]) -> list[float]:
    """Each amount has a pool of its own, so what the larger leaves behind does not slow the smaller."""
    with ExitStack() as stack:
        works = []
        for amount in amounts:
            address = stack.enter_context(tb.LocalPool()).address
            works.append(partial(_WORKS[name][0], address, stack.enter_context(tb.connect(address)), amount))
        return interleaved(*works, rounds=_ROUNDS)


def run(address: str) -> Iterator[Row]:
    for name, (_, amount) in _WORKS.items():
        amounts = (amount, 10 * amount)
        times = in_new_process(_quietly, _seconds, name, amounts)
        sizes = [in_new_process(_quietly, _mebibytes, name, count) for count in amounts]
        for what, unit, (less, more) in (("time", "s", times), ("RAM", "MiB", sizes)):
            yield Row(
                f"{10 * amount} {name}, {what}", unit, more, f"{amount} {name}", less, more / less, None, _AT_MOST
            )
