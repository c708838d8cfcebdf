"""What a request costs, on a CPU worker, where no device hides it."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from unittest import mock

import numpy as np
import psutil
import zmq

import tensorbroker as tb
from benchmarks.kernels import gelu
from benchmarks.measure import PROCESSES, Row, check, interleaved, median_of

_LIGHT_CLIENT = """
import sys, tensorbroker as tb
tb.connect(sys.argv[1], backend="auto")
assert (tb.asarray([1.0, 2.0]) + 1).numpy().tolist() == [2, 3] and "wgpu" not in sys.modules
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmRSS")))
"""


def _echo(address: str) -> None:
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(address)
    while True:
        socket.send_multipart(socket.recv_multipart())


def _beside_echo(small: np.ndarray) -> Iterator[Row]:
    def one_op() -> np.ndarray:
        return (tb.asarray(small) + 1.0).numpy()

    def chain() -> np.ndarray:
        x = tb.asarray(small)
        for _ in range(100):
            x = x + 1.0
        return x.numpy()

    check(one_op(), small + 1)
    check(chain(), small + 100)
    with tempfile.TemporaryDirectory() as folder, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        server = PROCESSES.Process(target=_echo, args=(f"ipc://{folder}/echo",), daemon=True)
        server.start()
        socket.connect(f"ipc://{folder}/echo")
        message = [b"header", small.tobytes()]

        def echo() -> None:
            socket.send_multipart(message)
            socket.recv_multipart()

        bare, one, chained = interleaved(echo, one_op, chain, rounds=15, repeats=200)
        server.kill()
    yield Row("16 floats up, add, down, time", "us", one * 1e6, "ZeroMQ echo", bare * 1e6, one / bare, at_most=2)
    yield Row("100 chained ops, time", "us", chained * 1e6, "ZeroMQ echo", bare * 1e6, chained / bare, at_most=15)


def _gelu(values: np.ndarray) -> Row:
    x = tb.asarray(values)
    check(gelu(tb, x), gelu(np, values))
    ours, peer = interleaved(lambda: tb.eval(gelu(tb, x)), lambda: gelu(np, values), rounds=5)
    return Row("GELU as plain ops 2^24, speed", "ms", ours * 1e3, "NumPy", peer * 1e3, peer / ours, at_least=1.5)


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="cpu"):
        yield from _beside_echo(np.arange(16, dtype="float32"))
        large = np.random.default_rng(0).random(2**24, "float32")
        check(tb.asarray(large) + 1, large + 1)
        reads = [lambda flag=flag: (tb.asarray(large) + 1).numpy(writeable=flag) for flag in (True, False)]
        *times, peer = (seconds * 1e3 for seconds in interleaved(*reads, lambda: large + 1))
        for name, ours in zip(("64 MiB up, add, down, time", "the same, not writeable"), times):
            yield Row(name, "ms", ours, "NumPy x + 1", peer, ours / peer, at_most=6)
        yield _gelu(8 * large - 4)
    resident = subprocess.check_output([sys.executable, "-W", "ignore", "-c", _LIGHT_CLIENT, address])
    mebibytes = int(resident) / 1024
    yield Row("a connected client's RAM", "MiB", mebibytes, None, None, mebibytes, at_most=45)


def _timed(client: tb.Client, pause: float) -> tuple[float, float]:
    """For each request: the microseconds that it took, and those of the client's and the worker's processors."""
    x, times, processes = np.ones(2**12, "float32"), [], (psutil.Process(), psutil.Process(client.worker.pid))
    before, end = sum(sum(process.cpu_times()[:2]) for process in processes), time.perf_counter() + 2
    while (started := time.perf_counter()) < end:
        answer = (tb.asarray(x, device=client.device) + 1).numpy()
        times.append(time.perf_counter() - started)
        time.sleep(pause)
    used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    check(answer, x + 1)
    return float(np.median(times)) * 1e6, used / len(times) * 1e6


def run_spinning(address: str) -> Iterator[Row]:
    """On a GPU if there is one."""
    with ExitStack() as stack:
        clients = []
        for setting in ("on", "off"):
            with mock.patch.dict(os.environ, TENSORBROKER_SPIN=setting):
                pool = stack.enter_context(tb.LocalPool())
                clients.append(stack.enter_context(tb.connect(pool.address, backend="auto")))
        for name, pause in (("back to back", 0), ("2 ms apart", 0.002)):
            measured = np.array([[_timed(client, pause) for client in clients] for _ in range(6)])[1:]
            for column, what in enumerate(("time", "processor time")):
                on, off = (median_of(measured[:, side, column].tolist()) for side in (0, 1))
                yield Row(f"{clients[0].backend}, requests {name}, {what}", "us", on, "no spinning", off, on / off)
