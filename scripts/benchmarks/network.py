"""What a request costs over TCP with keys: on the loopback, and through a proxy that adds a delay."""

import contextlib
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import zmq

import tensorbroker as tb
from benchmarks import transport
from benchmarks.measure import PROCESSES, Row, interleaved
from tensorbroker_protocol.host import addresses, keys

_ADDED_SECONDS = 0.005  # to a round trip, half in each direction
_SERVER_HOST, _PROXY_HOST = "127.0.0.1", "127.0.0.2"


def _echo(secret: bytes, report: Connection) -> None:
    router = zmq.Context().socket(zmq.ROUTER)
    router.curve_server, router.curve_secretkey = True, secret
    report.send(router.bind_to_random_port(f"tcp://{_SERVER_HOST}"))
    while True:
        router.send_multipart(router.recv_multipart())


def _delay(source: socket.socket, target: socket.socket) -> None:
    """Like a long wire, it holds back each piece by the same time, however many are under way."""
    wire = queue.SimpleQueue()

    def deliver() -> None:
        with contextlib.suppress(OSError):
            for due, piece in iter(wire.get, None):
                time.sleep(max(0, due - time.perf_counter()))
                target.sendall(piece)
            target.shutdown(socket.SHUT_WR)

    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    threading.Thread(target=deliver, daemon=True).start()
    with contextlib.suppress(OSError):
        while piece := source.recv(2**16):
            wire.put((time.perf_counter() + _ADDED_SECONDS / 2, piece))
    wire.put(None)


def _proxy(port: int, report: Connection) -> None:
    listener = socket.create_server((_PROXY_HOST, port))
    report.send(port)
    while True:
        ends = listener.accept()[0], socket.create_connection((_SERVER_HOST, port))
        for direction in (ends, ends[::-1]):
            threading.Thread(target=_delay, args=direction, daemon=True).start()


class _Rig(contextlib.ExitStack):
    """Keys, and the servers that have been started."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        public = {role: keys.write_pair(folder / role)[1].read_text() for role in ("client", "worker")}
        (folder / "allowed").write_text("".join(f"{role} {role} {key}" for role, key in public.items()))
        keys.write_pair(folder / "pool")
        self.client_keys = {"key": folder / "client.key", "server_key": folder / "pool.pub"}
        self._context = self.enter_context(zmq.Context())

    def command(self, line: str) -> str:
        """The address that it serves at."""
        command = [sys.executable, "-m", "tensorbroker", *line.split()]
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=self.folder))
        self.callback(process.terminate)
        return next(line for line in process.stdout if "serving at" in line).split()[-1]

    def pool(self, cpu_workers: int) -> str:
        where = f"--address tcp://{_SERVER_HOST}:* --store objects"
        return self.command(f"serve {where} --key pool.key --allow allowed --no-gpu --cpu-workers {cpu_workers}")

    def helper(self, target: Callable[..., None], argument: object) -> int:
        """The port that it listens on."""
        ours, theirs = PROCESSES.Pipe()
        process = PROCESSES.Process(target=target, args=(argument, theirs), daemon=True)
        process.start()
        theirs.close()
        self.callback(process.kill)
        return ours.recv()

    def echo(self, delayed: bool) -> Callable[[], None]:
        public, secret = zmq.curve_keypair()
        port = self.helper(_echo, secret)
        dealer = self.enter_context(self._context.socket(zmq.DEALER))
        dealer.curve_serverkey = public
        dealer.curve_publickey, dealer.curve_secretkey = zmq.curve_keypair()
        dealer.connect(
            f"tcp://{_PROXY_HOST}:{self.helper(_proxy, port)}" if delayed else f"tcp://{_SERVER_HOST}:{port}"
        )
        return transport.echo(dealer)


def _direct(rig: _Rig) -> list[Callable[[], object]]:
    client = rig.enter_context(tb.connect(rig.pool(1), backend="cpu", **rig.client_keys))
    return [transport.chain(1, client), rig.echo(delayed=False)]


def _delayed(rig: _Rig) -> list[Callable[[], object]]:
    address, where = rig.pool(0), f"--listen {_SERVER_HOST} --advertise {_PROXY_HOST}"
    worker = rig.command(f"worker {address} --key worker.key --server-key pool.pub --device cpu {where}")
    rig.helper(_proxy, addresses.parse_tcp(worker).port)
    client = rig.enter_context(tb.connect(address, backend="cpu", **rig.client_keys))
    return [transport.chain(100, client), rig.echo(delayed=True)]


def run() -> Iterator[Row]:
    with _Rig() as near, _Rig() as far:
        direct, delayed = _direct(near), _delayed(far)
        ours, bare = (seconds * 1e6 for seconds in interleaved(*direct, rounds=15, repeats=200))
        yield Row("16 floats over CURVE, time", "us", ours, "CURVE echo", bare, ours / bare, at_most=2)
        ours, bare = (seconds * 1e3 for seconds in interleaved(*delayed, repeats=10))
    if min(ours, bare) < _ADDED_SECONDS * 1e3:
        raise AssertionError("the proxy added no delay")
    # A second round trip would make this 2 or more.
    yield Row("100 chained ops, 5 ms away, time", "ms", ours, "CURVE echo", bare, ours / bare, at_most=1.5)
