"""What a request costs, on a CPU worker, where no device hides it."""

import subprocess
import sys
from collections.abc import Callable, Iterator

import numpy as np
import zmq

import tensorbroker as tb
from benchmarks.measure import Row, check, interleaved
from benchmarks.servers import Server

_SMALL = np.arange(16, dtype="float32")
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


def chain(ops: int, client: tb.Client) -> Callable[[], np.ndarray]:
    """It sends 16 floats, adds to them this many times, and reads them."""
    device = client.device

    def work() -> np.ndarray:
        x = tb.asarray(_SMALL, device=device)
        for _ in range(ops):
            x = x + 1.0
        return x.numpy()

    check(work(), _SMALL + ops)
    return work


def echo(socket: zmq.Socket) -> Callable[[], None]:
    """The same floats, to a server that sends them back."""
    message = [b"header", _SMALL.tobytes()]

    def work() -> None:
        socket.send_multipart(message)
        socket.recv_multipart()

    work()
    return work


def _beside_echo(client: tb.Client) -> Iterator[Row]:
    with Server(_echo) as server, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        server.ready()
        socket.connect(server.address)
        bare, one, chained = interleaved(echo(socket), chain(1, client), chain(100, client), rounds=15, repeats=200)
    yield Row("16 floats up, add, down, time", "us", one * 1e6, "ZeroMQ echo", bare * 1e6, one / bare, at_most=2)
    yield Row("100 chained ops, time", "us", chained * 1e6, "ZeroMQ echo", bare * 1e6, chained / bare, at_most=15)


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="cpu") as client:
        yield from _beside_echo(client)
        large = np.random.default_rng(0).random(2**24, "float32")
        check(tb.asarray(large) + 1, large + 1)
        seconds = interleaved(lambda: (tb.asarray(large) + 1).numpy(), lambda: large + 1)
        ours, peer = (x * 1e3 for x in seconds)
        yield Row("64 MiB up, add, down, time", "ms", ours, "NumPy x + 1", peer, ours / peer, at_most=6)
    resident = subprocess.check_output([sys.executable, "-W", "ignore", "-c", _LIGHT_CLIENT, address])
    mebibytes = int(resident) / 1024
    yield Row("a connected client's RAM", "MiB", mebibytes, None, None, mebibytes, at_most=45)
