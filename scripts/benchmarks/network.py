"""What the network costs, and how large a pool the broker's decisions keep up with."""

import contextlib
import itertools
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import zmq

import tensorbroker as tb
from benchmarks.measure import PROCESSES, Row, check, interleaved
from tensorbroker_broker.pool import events
from tensorbroker_broker.pool.policy import Policy
from tensorbroker_broker.pool.state import Pool
from tensorbroker_protocol.host import addresses, keys
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.version import VERSION

_ADDED_SECONDS = 0.005  # to a round trip, half in each direction
_SERVER_HOST, _PROXY_HOST = "127.0.0.1", "127.0.0.2"
_WORKERS, _CLIENTS = 200, 5000
_SMALL = np.arange(16, dtype="float32")


def _echo(secret: bytes, report) -> None:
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


def _proxy(port: int, report) -> None:
    listener = socket.create_server((_PROXY_HOST, port))
    report.send(port)
    while True:
        ends = listener.accept()[0], socket.create_connection((_SERVER_HOST, port))
        for direction in (ends, ends[::-1]):
            threading.Thread(target=_delay, args=direction, daemon=True).start()


class Rig(contextlib.ExitStack):
    """Keys, and the servers that have been started."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        public = {role: keys.write_pair(folder / role)[1].read_text() for role in ("client", "worker")}
        (folder / "allowed").write_text("".join(f"{role} {role} {key}" for role, key in public.items()))
        keys.write_pair(folder / "pool")
        keys.write_pair(folder / "stranger")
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
        message = [b"header", _SMALL.tobytes()]

        def echo() -> None:
            dealer.send_multipart(message)
            dealer.recv_multipart()

        return echo


def _chain(ops: int) -> Callable[[], np.ndarray]:
    def work() -> np.ndarray:
        x = tb.asarray(_SMALL)
        for _ in range(ops):
            x = x + 1.0
        return x.numpy()

    check(work(), _SMALL + ops)
    return work


def _direct() -> Iterator[Row]:
    with Rig() as rig, tb.connect(address := rig.pool(1), backend="cpu", **rig.client_keys):
        bare, ours = interleaved(rig.echo(delayed=False), _chain(1), rounds=15, repeats=200)
        yield Row("16 floats over CURVE, time", "us", ours * 1e6, "CURVE echo", bare * 1e6, ours / bare, at_most=2)

        def refused(**wrong: Path) -> None:
            with contextlib.suppress(tb.AuthError):
                tb.connect(address, **rig.client_keys | wrong)
                raise AssertionError("a wrong key was admitted")

        stranger = rig.folder / "stranger"
        slowest = max(
            interleaved(
                lambda: refused(key=stranger.with_suffix(".key")),
                lambda: refused(server_key=stranger.with_suffix(".pub")),
            )
        )
        yield Row("a wrong key to its AuthError, time", "s", slowest, None, None, slowest, at_most=1)


def _delayed() -> Row:
    with Rig() as rig:
        address = rig.pool(0)
        where = f"--listen {_SERVER_HOST} --advertise {_PROXY_HOST}"
        worker = rig.command(f"worker {address} --key worker.key --server-key pool.pub --device cpu {where}")
        rig.helper(_proxy, addresses.parse_tcp(worker).port)
        with tb.connect(address, backend="cpu", **rig.client_keys):
            bare, ours = interleaved(rig.echo(delayed=True), _chain(100), rounds=15, repeats=10)
    if min(bare, ours) < _ADDED_SECONDS:
        raise AssertionError("the proxy added no delay")
    # A second round trip would make this 2 or more.
    return Row(
        "100 chained ops, 5 ms away, time", "ms", ours * 1e3, "CURVE echo", bare * 1e3, ours / bare, at_most=1.5
    )


class _Cluster:
    """Hosts, workers and clients that answer the broker's state as real ones do."""

    def __init__(self) -> None:
        self.pool = Pool(Policy(cpu_workers=0), 1, "tcp://*:1", 0)
        self.leases: dict[bytes, str] = {}
        self._tokens = itertools.count(1)

    def feed(self, first: list[events.Event], now: float) -> None:
        waiting = deque(first)
        while waiting:
            for action in self.pool.handle(waiting.popleft(), now):
                match action:
                    case events.StartWorker(name):
                        card = control.Capabilities("card", ("float32",), (), "wgpu")
                        waiting.append(events.WorkerReady(name, 1, name, card))
                    case events.TellWorker(_, control.Grant(token)):
                        waiting.append(events.LeaseTaken(token))
                    case events.TellWorker(name, control.Check()):
                        waiting.append(events.WorkerHeard(name, control.Usage()))
                    case events.TellPeer(peer, control.Check()) if peer in self.pool.hosts:
                        waiting.append(events.HostHeard(peer))
                    case events.TellPeer(peer, control.Lease(_, worker)):
                        self.leases[peer] = worker

    def hello(self, peer: bytes) -> events.Event:
        self.leases.pop(peer, None)
        hello = control.Hello(VERSION, peer, 1, "", "auto", (), control.Terms())
        return events.LeaseWanted(peer, hello, b"%d" % next(self._tokens), control.Principal(peer[-2:], "key"))


def _simulated() -> Row:
    """All join in the first second, as after a restart. Then each second a worker dies and a tenth of the
    clients are replaced."""
    cluster, seconds = _Cluster(), []
    names = (b"client %d" % n for n in itertools.count())
    for now in range(30):
        started = time.perf_counter()
        if now == 0:
            card = (control.Adapter(0, "card", False),)
            joins = [events.HostJoined(b"%d" % n, control.Join(VERSION, f"h{n}", card, 0)) for n in range(_WORKERS)]
            cluster.feed([events.Surveyed(control.Survey((), None)), *joins], now)
            cluster.feed([cluster.hello(next(names)) for _ in range(_CLIENTS)], now)
        else:
            leaving = list(itertools.islice(cluster.leases, _CLIENTS // 10))
            for peer in leaving:
                del cluster.leases[peer]
                cluster.feed([events.PeerLeft(peer), cluster.hello(next(names))], now)
            dead = f"h{now}/gpu0"
            orphans = [peer for peer, worker in cluster.leases.items() if worker == dead]
            cluster.feed([events.WorkerExited(dead, "crashed"), *map(cluster.hello, orphans)], now)
        cluster.feed([events.Tick()], now)
        status = cluster.pool.status()
        seconds.append(time.perf_counter() - started)
        ready = sum(worker.state == "ready" for worker in status.workers)
        if (ready, len(status.clients), len(cluster.leases)) != (_WORKERS, _CLIENTS, _CLIENTS):
            raise AssertionError(f"{ready} workers and {len(cluster.leases)} leases in second {now}")
    work = f"{_WORKERS} workers, {_CLIENTS} clients, busiest second"
    return Row(work, "ms", max(seconds) * 1e3, "real time", 1e3, max(seconds), at_most=1)


def run(address: str) -> Iterator[Row]:
    """It starts pools of its own, on TCP."""
    yield from _direct()
    yield _delayed()
    yield _simulated()
