"""200 connected client processes, idle and then all at work."""

import multiprocessing
import time
import warnings
from collections.abc import Iterator
from multiprocessing.synchronize import Barrier

import numpy as np
import psutil

import tensorbroker as tb
from benchmarks.measure import Row, check

_CLIENTS = 200
_IDLE_SECONDS = 10


def _client(address: str, number: int, gate: Barrier) -> None:
    warnings.simplefilter("ignore", tb.FallbackWarning)
    with tb.connect(address):
        x = tb.asarray(np.full(4096, number, "float32"))
        tb.eval(x)
        gate.wait()
        gate.wait()
        for step in range(1, 50):
            check(x + step, np.full(4096, number + step))


def run(address: str) -> Iterator[Row]:
    warnings.simplefilter("ignore", tb.FallbackWarning)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    gate = context.Barrier(_CLIENTS + 1, timeout=120)
    with tb.connect(address) as client:
        broker = psutil.Process(client.worker.pid).parent()
    clients = [context.Process(target=_client, args=(address, n, gate), daemon=True) for n in range(_CLIENTS)]
    for process in clients:
        process.start()
    gate.wait()
    time.sleep(1)
    watched = [broker, *broker.children(), *(psutil.Process(process.pid) for process in clients)]
    before = sum(sum(process.cpu_times()[:2]) for process in watched)
    time.sleep(_IDLE_SECONDS)
    percent = (sum(sum(process.cpu_times()[:2]) for process in watched) - before) / _IDLE_SECONDS * 100
    gate.wait()
    for process in clients:
        process.join()
    failed = sum(process.exitcode != 0 for process in clients)
    yield Row("200 idle clients and their pool, CPU", "% of a core", percent, None, None, percent, at_most=2)
    yield Row("200 active clients, failures", "clients", failed, None, None, failed, at_most=0)
