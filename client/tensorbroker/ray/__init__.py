"""Pools whose workers Ray places and restarts. Only `start_pool` loads Ray."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from tensorbroker import _client
from tensorbroker._transport.launch import engine_flags
from tensorbroker_protocol.errors import FallbackWarning
from tensorbroker_protocol.host.sizes import parse_size
from tensorbroker_protocol.host.values import named, parse_count, parse_positive

__all__ = ["RayPool", "start_pool"]


class RayPool:
    """What `start_pool` returns. Tasks and actors may be given it, and their copies connect but close nothing."""

    def __init__(self, address: str, key: str, server_key: str, stop: Callable[[], None] | None = None) -> None:
        self.address = address
        self._key = key
        self._server_key = server_key
        self._stop = stop

    def connect(self, **options: Any) -> _client.Client:
        """`tensorbroker.connect`, with this pool's address and keys."""
        return _client.connect(self.address, key=self._key, server_key=self._server_key, **options)

    @property
    def environment(self) -> dict[str, str]:
        """The variables that make this the default pool of a process or a command. They hold a secret key."""
        return {
            "TENSORBROKER_ADDRESS": self.address,
            "TENSORBROKER_KEY": self._key,
            "TENSORBROKER_SERVER_KEY": self._server_key,
        }

    def close(self) -> None:
        if self._stop is not None:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type, tuple[str, ...]]:
        return RayPool, (self.address, self._key, self._server_key)

    def __repr__(self) -> str:
        return f"<RayPool {self.address}>"


def start_pool(
    *,
    gpu_workers: int | None = None,
    cpu_workers: int = 1,
    memory_limit: int | str | None = None,
    store: str | os.PathLike[str] | None = None,
    timeout: float = 120,
    engine: str | None = None,
) -> RayPool:
    """Start a pool on this process's Ray cluster. It ends with `close()`, or with this process.

    gpu_workers=None: one for each NVIDIA GPU that the cluster has now. Each reserves its card.
    cpu_workers=1: each reserves one CPU.
    memory_limit=None: for each worker, in bytes or as "8GiB".
    store=None: a folder on this node that keeps published objects after the pool has ended.
    timeout=120: the seconds that all workers have to get ready, or else BackendUnavailable is raised.
    engine=None: "auto", "wgpu" or "torch"; by default, this process's TENSORBROKER_ENGINE.
    """
    cpu_workers = named("cpu_workers", parse_count, cpu_workers)
    if gpu_workers is not None:
        gpu_workers = named("gpu_workers", parse_count, gpu_workers)
    flags = engine_flags(engine) + (
        [] if memory_limit is None else ["--memory-limit", str(parse_size(memory_limit))]
    )
    folder = None if store is None else Path(store).expanduser().absolute()
    seconds = named("timeout", parse_positive, timeout)
    try:
        from tensorbroker.ray import _cluster
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: a pool on Ray needs `pip install tensorbroker[ray]`") from None
    gpus = _cluster.Gpus(0, {}) if gpu_workers == 0 else _cluster.find_gpus(seconds)
    if gpu_workers is None:
        gpu_workers = gpus.nvidia
        if gpus.others:
            remedy = "To use them, make a pool with `tensorbroker serve` and `tensorbroker worker`."
            warnings.warn(gpus.caveat + remedy, FallbackWarning, stacklevel=2)
    if not gpu_workers + cpu_workers:
        raise ValueError("the pool would have no worker: there are no GPU workers, and cpu_workers is 0")
    cluster = _cluster.Cluster(folder)
    try:
        cluster.lend(gpu_workers, cpu_workers, flags, seconds, gpus)
    except BaseException:
        cluster.stop()
        raise
    return RayPool(cluster.address, cluster.key, cluster.server_key, cluster.stop)
