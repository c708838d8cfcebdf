"""A pool's processes: a broker beside the driver, and an actor for each worker, wherever Ray puts it."""

import os
import shutil
import socket
import tempfile
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import ray

from tensorbroker._transport.local_pool import Keeper
from tensorbroker.ray._lender import Lender, other_makers_gpus
from tensorbroker_protocol.errors import BackendUnavailable
from tensorbroker_protocol.host import keys
from tensorbroker_protocol.host.addresses import Tcp

_REPLY_SECONDS = 10
_NODE_ID = "ray.io/node-id"
# By node. Asking takes a new process there, for which a busy node may be too slow the next time.
_other_makers: dict[str, str] = {}
# Ray ends an actor with its last handle, but a pool runs until it is closed.
_running: set["Cluster"] = set()


class Gpus(NamedTuple):
    nvidia: int
    others: dict[str, str]  # by each node's id, what it has instead

    @property
    def caveat(self) -> str:
        left = ", ".join(self.others.values())
        return f"Only NVIDIA's cards can be lent through Ray, so the pool leaves out {left}. " if left else ""


def find_gpus(seconds: float) -> Gpus:
    """Ray counts the cards of AMD, Apple, Intel and others as GPUs too, and only a node knows whose it has."""
    _attach()
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")}

    @ray.remote(num_cpus=0)  # type: ignore[untyped-decorator]
    def ask() -> str | None:
        return other_makers_gpus()

    calls = {ask.options(label_selector={_NODE_ID: node}).remote(): node for node in nodes}
    for call in ray.wait(list(calls), num_returns=len(calls), timeout=seconds)[0] if calls else ():
        try:
            if (gpus := ray.get(call)) is not None:
                _other_makers[calls[call]] = gpus
        except ray.exceptions.RayError:
            del nodes[calls[call]]  # Ray lists a node as alive for some time after it has died
    known = [(node, gpus) for node, gpus in _other_makers.items() if node in nodes]
    others = {node: f"the {gpus} on {nodes[node]['NodeManagerAddress']}" for node, gpus in known}
    return Gpus(sum(int(nodes[node]["Resources"]["GPU"]) for node in nodes.keys() - others), others)


def _attach() -> None:
    if ray.util.client.ray.is_connected():
        raise BackendUnavailable(
            "the broker runs beside the driver, which a ray:// address leaves outside the cluster. "
            "Run this program on one of its nodes, or through `ray job submit`."
        )
    if not ray.is_initialized():
        ray.init()


def _free_port(host: str) -> Tcp:
    """Chosen here and not by the broker, which must come back at the same one after a crash."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        try:
            probe.bind((host, 0))
        except OSError as error:
            raise BackendUnavailable(f"cannot listen at Ray's address for this node, {host}: {error}") from None
        return Tcp(host, probe.getsockname()[1])


def _new_pair() -> tuple[str, str]:
    secret = keys.new_secret()
    return keys.to_text(keys.SECRET, secret), keys.to_text(keys.PUBLIC, keys.public_of(secret))


class Cluster:
    def __init__(self, store: Path | None) -> None:
        """Starts the broker. It needs no other node, since Ray ends the actors with the driver anyway."""
        _attach()
        self.address = str(_free_port(ray.util.get_node_ip_address()))
        (self.key, users), (self._workers_key, workers) = _new_pair(), _new_pair()
        folder = Path(tempfile.mkdtemp(prefix="tensorbroker-"))
        try:
            secret, public = keys.write_pair(folder / "pool")
            self.server_key = public.read_text().strip()
            # Whoever can run a task can already end the pool, so a lesser role would guard nothing.
            (folder / "allowed").write_text(f"operator ray {users}\nworker ray-workers {workers}\n")
            flags = {
                "--address": self.address,
                "--key": secret,
                "--allow": folder / "allowed",
                "--store": store or folder / "objects",
                "--scratch": folder,
                "--cpu-workers": 0,
            }
            broker = Keeper(["--no-gpu", *(f"{flag}={value}" for flag, value in flags.items())], folder)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._stop_broker = weakref.finalize(broker, broker.stop)
        self._owner = os.getpid(), _job()
        self._actors: list[Any] = []
        _running.add(self)

    def lend(self, gpu_workers: int, cpu_workers: int, flags: list[str], seconds: float, gpus: Gpus) -> None:
        """Return once every worker serves."""
        deadline = time.monotonic() + seconds
        arguments = [self.address, "--server-key", self.server_key, *flags]
        lender = ray.remote(max_restarts=-1, max_task_retries=-1, scheduling_strategy="SPREAD")(Lender)
        nvidia = {_NODE_ID: f"!in({','.join(gpus.others)})"} if gpus.others else None
        for on_gpu in [True] * gpu_workers + [False] * cpu_workers:
            # A GPU worker reserves no CPU, so that a node whose cores are taken still lends its cards.
            placed = lender.options(
                num_gpus=int(on_gpu), num_cpus=int(not on_gpu), label_selector=nvidia if on_gpu else None
            )
            self._actors.append(placed.remote(arguments, self._workers_key, on_gpu))
        _, late = _gather([actor.obstacle.remote(0) for actor in self._actors], seconds)
        if late:
            free = ray.available_resources()
            raise BackendUnavailable(
                f"Ray has not started {late} of {gpu_workers} GPU and {cpu_workers} CPU workers in {seconds:g} s, "
                f"and has {free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs free. "
                f"{gpus.caveat}"
                "Ask for fewer with gpu_workers and cpu_workers, or give a longer timeout. "
                f"Each node must also reach the broker at {self.address}."
            )
        left = max(0.0, deadline - time.monotonic())
        obstacles, late = _gather([actor.obstacle.remote(left) for actor in self._actors], left + _REPLY_SECONDS)
        if late or any(obstacles):
            reason = next(filter(None, obstacles), "a worker's node has gone")
            raise BackendUnavailable(f"after {seconds:g} s, {reason}")

    def stop(self) -> None:
        if os.getpid() != self._owner[0]:
            return
        # After ray.shutdown() the actors are gone, and calling one would start a new cluster.
        actors, self._actors = self._actors if _job() == self._owner[1] else [], []
        for actor in actors:
            actor.hush.remote()
        # The broker goes first, so that the workers finish what they have accepted.
        self._stop_broker()
        for actor in actors:
            ray.kill(actor)
        _running.discard(self)


def _job() -> tuple[str, str] | None:
    """Job ids start afresh in each cluster, and node ids do not."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _gather(calls: list[Any], seconds: float) -> tuple[list[Any], int]:
    """The answers that come in time, and how many do not. The first actor that fails to start ends the wait."""
    deadline = time.monotonic() + seconds
    answers = []
    while calls:
        done, calls = ray.wait(calls, timeout=max(0.0, deadline - time.monotonic()))
        if not done:
            break
        try:
            answers += ray.get(done)
        except ray.exceptions.RayError as error:
            # Ray gives a constructor's error only as the text of its traceback.
            reason = str(error).rpartition(f"{BackendUnavailable.__name__}: ")[2]
            raise BackendUnavailable(reason.strip()) from None
    return answers, len(calls)
