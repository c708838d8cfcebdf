"""A CPU worker, beside a Ray actor and a Dask actor that hold the same arrays.

Both peers look for outside addresses, so this group runs in a network namespace with only a loopback.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import tensorbroker as tb
from benchmarks.measure import Row, Skipped, check, interleaved

_CHAIN = 100
_ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
# Each work, the speed that it must reach, and the calls in one timing.
_WORKS = {"small request": (5, 50), f"{_CHAIN} chained ops": (30, 2), "64 MiB there and back": (1, 1)}


class Adder:
    def add(self, x: np.ndarray) -> np.ndarray:
        return x + 1

    def load(self, x: np.ndarray) -> None:
        self.held = x

    def step(self) -> None:
        self.held = self.held + 1

    def read(self) -> np.ndarray:
        return self.held


def _ours() -> tuple[Callable, Callable]:
    def chain(x: np.ndarray) -> np.ndarray:
        held = tb.asarray(x)
        for _ in range(_CHAIN):
            held = held + 1
        return held.numpy()

    return lambda x: (tb.asarray(x) + 1).numpy(), chain


def _on_ray(ray) -> tuple[Callable, Callable]:
    actor = ray.remote(Adder).remote()

    def chain(x: np.ndarray) -> np.ndarray:
        actor.load.remote(x)
        for _ in range(_CHAIN):
            actor.step.remote()  # calls run in order, so only the last is waited for
        return ray.get(actor.read.remote())

    return lambda x: ray.get(actor.add.remote(x)), chain


def _on_dask(dask) -> tuple[Callable, Callable]:
    actor = dask.submit(Adder, actor=True).result()

    def chain(x: np.ndarray) -> np.ndarray:
        actor.load(x).result()
        for _ in range(_CHAIN):
            actor.step().result()  # calls that are in flight together may run in any order
        return actor.read().result()

    return lambda x: actor.add(x).result(), chain


def _measure() -> list[list[float]]:
    import distributed
    import ray

    small, large = np.arange(16, dtype="float32"), np.random.default_rng(0).random(2**24, "float32")
    with (
        tb.LocalPool() as pool,
        tb.connect(pool.address, backend="cpu"),
        ray.init(num_cpus=1, include_dashboard=False, object_store_memory=2**30, _node_ip_address="127.0.0.1"),
        distributed.Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as dask,
    ):
        adds, chains = zip(_ours(), _on_ray(ray), _on_dask(dask))
        times = []
        for (_, repeats), functions, x, added in zip(
            _WORKS.values(), (adds, chains, adds), (small, small, large), (1, _CHAIN, 1)
        ):
            for function in functions:
                check(function(x), x + added)
            times.append(interleaved(*(lambda f=f, x=x: f(x) for f in functions), repeats=repeats))
        return times


def run(address: str) -> Iterator[Row]:
    if missing := [name for name in ("ray", "distributed") if importlib.util.find_spec(name) is None]:
        raise Skipped(f"{' and '.join(missing)} must be installed")
    if subprocess.run([*_ISOLATED, "true"], capture_output=True).returncode:
        raise Skipped("no network namespace can be made")
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "times.json"
        environment = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "HOME": folder}
        subprocess.run([*_ISOLATED, sys.executable, "-m", __name__, result], env=environment, check=True)
        measured = json.loads(result.read_text())
    for (work, (target, _)), (ours, *peers) in zip(_WORKS.items(), measured):
        for name, peer in zip(("a Ray actor", "a Dask actor"), peers):
            yield Row(f"{work}, speed", "ms", ours * 1e3, name, peer * 1e3, peer / ours, at_least=target)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_measure()))
