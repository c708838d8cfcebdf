"""A CPU worker, beside a Ray actor and a Dask actor that do the same work.

Both peers look for outside addresses, so this group runs in a network namespace with only a loopback.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import tensorbroker as tb
from benchmarks.measure import PROCESSES, Row, Skipped, check

_ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_ROUNDS = 11
_TURN_SECONDS = 0.25
_WORKS = {"small request": 5, "64 MiB there and back": 1}  # the speed to reach


class Adder:
    def add(self, x: np.ndarray) -> np.ndarray:
        return x + 1


@contextmanager
def _ours() -> Iterator[Callable]:
    with tb.LocalPool() as pool, tb.connect(pool.address, backend="cpu"):
        yield lambda x: (tb.asarray(x) + 1).numpy()


@contextmanager
def _on_ray() -> Iterator[Callable]:
    import ray

    with ray.init(num_cpus=1, include_dashboard=False, object_store_memory=2**30, _node_ip_address="127.0.0.1"):
        actor = ray.remote(Adder).remote()
        yield lambda x: ray.get(actor.add.remote(x))


@contextmanager
def _on_dask() -> Iterator[Callable]:
    import distributed

    with distributed.Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as dask:
        actor = dask.submit(Adder, actor=True).result()
        yield lambda x: actor.add(x).result()


def _contend(start: Callable, pipe: Connection) -> None:
    """In a process of its own, since Dask's scheduler is a thread that would take turns from the others."""
    small, large = np.arange(16, dtype="float32"), np.random.default_rng(0).random(2**24, "float32")
    with start() as add:
        for x in (small, large):
            check(add(x), x + 1)
        pipe.send("ready")
        while (number := pipe.recv()) is not None:
            x, calls, started = (small, large)[number], 0, time.perf_counter()
            while (seconds := time.perf_counter() - started) < _TURN_SECONDS:
                add(x)
                calls += 1
            pipe.send(seconds / calls)


def _measure() -> list[list[float]]:
    """For each work, the median seconds of each contender. They take turns."""

    def turn(pipe: Connection, number: int) -> float:
        pipe.send(number)
        return pipe.recv()

    with ExitStack() as stack:
        pipes = []
        for start in (_ours, _on_ray, _on_dask):
            ours, theirs = PROCESSES.Pipe()
            PROCESSES.Process(target=_contend, args=(start, theirs)).start()
            theirs.close()
            ours.recv()
            stack.callback(ours.send, None)
            pipes.append(ours)
        rounds = [[[turn(pipe, number) for pipe in pipes] for _ in range(_ROUNDS)] for number in range(len(_WORKS))]
    return np.median(rounds, axis=1).tolist()


def run(address: str) -> Iterator[Row]:
    if missing := [name for name in ("ray", "distributed") if importlib.util.find_spec(name) is None]:
        raise Skipped(f"{' and '.join(missing)} must be installed")
    if subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode:
        raise Skipped("no network namespace can be made")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "times.json"
        environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "HOME": folder}
        script = f"import json, sys, {__name__} as own; json.dump(own._measure(), open(sys.argv[1], 'w'))"
        subprocess.run([*_ISOLATED, sys.executable, "-c", script, result], env=environment, check=True)
        measured = json.loads(result.read_text())
    for (work, target), (ours, *peers) in zip(_WORKS.items(), measured):
        for name, peer in zip(("a Ray actor", "a Dask actor"), peers):
            yield Row(f"{work}, speed", "ms", ours * 1e3, name, peer * 1e3, peer / ours, at_least=target)
