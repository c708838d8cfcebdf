"""Connecting, the process's default client, and what a pool says of its backends."""

import atexit
import os
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from tensorbroker._session.options import resolve
from tensorbroker._session.session import Session
from tensorbroker._transport.broker_link import FIRST_CONTACT_SECONDS
from tensorbroker_protocol.messages import control

_KeySource = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Backend:
    """`reason` says why it is not available, and `passed_over` why a better engine does not serve it.

    `remedy` goes with either. `features` are the dtypes that it runs natively.
    """

    name: str
    available: bool
    reason: str | None
    remedy: str | None
    adapter: str | None
    features: tuple[str, ...]
    limits: dict[str, int]
    engine: str | None = None
    passed_over: str | None = None


@dataclass(frozen=True)
class Worker:
    pid: int
    address: str
    adapter: str


@dataclass(frozen=True)
class Memory:
    """One client's tensors on its worker. `free_buffers` is the worker's pool, which all clients share."""

    tensors: int
    bytes: int
    device_bytes: int
    used_buffers: int
    free_buffers: int


@dataclass(frozen=True)
class Stats:
    """`round_trips` and `recoveries` count from the connection, and the rest from the start of each worker.

    `plans` were made for this client's calls, and `repeated_plans` of them had been made before and forgotten.
    `ready_calls` found their plan ready. `exact_sizes` counts, by cause, the calls that could not be padded.
    `packed_calls` ran on tokens that lay end to end, and `unpacked` counts, by cause, those whose program cannot.
    `reused_tokens` of prompts were found in the KV cache, and `preemptions` counts the times that a stream was set
    aside for want of pages. `cache_bytes` is what the pages of this client's streams take now.
    """

    dispatches: int
    compiles: int
    round_trips: int
    merged_calls: int
    recoveries: int
    device_seconds: float
    fallbacks: dict[str, int]
    plans: int = 0
    repeated_plans: int = 0
    ready_calls: int = 0
    exact_sizes: dict[str, int] = field(default_factory=dict)
    packed_calls: int = 0
    unpacked: dict[str, int] = field(default_factory=dict)
    generated_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0
    cache_bytes: int = 0


@dataclass(frozen=True, repr=False)
class Device:
    """Names a client where a function takes `device=`."""

    _owner: Any

    def __repr__(self) -> str:
        return f"<Device: {self._owner}>"

    def __deepcopy__(self, memo: object) -> "Device":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _default_device, ()  # which is where pickled tensors go


class Client:
    """`connect` makes one. Its tensors are on one worker, and its stateless calls and streams use all that fit."""

    def __init__(self, runtime: Session) -> None:
        self._session = runtime
        self.device = Device(runtime)

    @property
    def backend(self) -> str:
        """ "gpu", "software" or "cpu". It can change when a dead worker is replaced."""
        return self._lease().backend

    @property
    def engine(self) -> str:
        """What computes on its worker: "wgpu", "torch" or "numpy"."""
        return self._lease().capabilities.engine

    @property
    def fallback_reason(self) -> str | None:
        """Why backend="auto" did not get a GPU; None if it did, or if another backend was asked for."""
        return self._lease().fallback

    @property
    def worker(self) -> Worker:
        lease = self._lease()
        return Worker(lease.pid, lease.address, lease.capabilities.adapter)

    def memory(self) -> Memory:
        """Compute every tensor that the program holds, and count them."""
        return Memory(*self._session.reader.inspect(self._session.held).memory)

    def stats(self) -> Stats:
        session = self._session
        report, round_trips, recoveries = session.routes.report()
        return Stats(
            dispatches=report.dispatches,
            compiles=report.compiles,
            round_trips=round_trips,
            merged_calls=report.merged_calls,
            recoveries=recoveries,
            device_seconds=report.device_seconds,
            fallbacks=dict(report.fallbacks),
            plans=report.plans,
            repeated_plans=report.repeated_plans,
            ready_calls=report.ready_calls,
            exact_sizes=dict(session.exact_sizes) | dict(report.exact_sizes),
            packed_calls=report.packed_calls,
            unpacked=dict(report.unpacked),
            generated_tokens=report.generated_tokens,
            reused_tokens=report.reused_tokens,
            preemptions=report.preemptions,
            cache_bytes=report.cache_bytes,
        )

    def close(self) -> None:
        """Give up the lease and its tensors. The client before this one becomes the default again."""
        if self._session in _open:
            _open.remove(self._session)
            self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client: {self._session}{', closed' if self._session.connection.closed else ''}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a client cannot be pickled: call tb.connect in each process")

    def _lease(self) -> control.Lease:
        if not (connection := self._session.connection).closed:
            connection.check()
        return connection.leases.current


_open: list[Session] = []  # the last is the default
_first_use = threading.Lock()


def connect(
    address: str | None = None,
    *,
    backend: str | None = None,
    require: Iterable[str] | None = None,
    op_fallback: bool | None = None,
    host_threshold: int | None = None,
    eager: bool | None = None,
    memory_limit: int | str | None = None,
    weight: float | None = None,
    timeout: float | None = None,
    recover: bool | None = None,
    key: _KeySource = None,
    server_key: _KeySource = None,
) -> Client:
    """Lease a worker, and make it this process's default until the client is closed.

    Without an address, this uses TENSORBROKER_ADDRESS, and else the user's default pool, which starts
    itself. An option that is left out takes its variable, such as TENSORBROKER_BACKEND, and else:

    backend="auto": a GPU, else a CPU worker. "gpu", "software" or "cpu": that one, else an error.
    require=(): dtypes that the worker must run natively, such as "float64".
    op_fallback=True: may an op that the adapter lacks run on the worker's CPU?
    host_threshold=1000: ops on fewer elements stay on the worker's CPU; 0 sends all to the device.
    eager=False: run each op at once, for debugging.
    memory_limit=None: this client's quota, in bytes or as "512MiB".
    weight=1: its share of the worker's time.
    timeout=None: the seconds that a read, or any other wait for the pool, may take.
    recover=True: keep what is needed to rebuild tensors after a crash or a fork.
    key, server_key: for a tcp:// pool, your secret key and the pool's public one, each as a file or as text.
    """
    options = resolve(**{name: value for name, value in locals().items() if name != "address"})
    session = Session(address, options)
    try:
        session.connection.check()
    except BaseException:
        session.close()
        raise
    _open.append(session)
    return Client(session)


def default_session() -> Session:
    if not _open:
        with _first_use:
            if not _open:
                connect()
    return _open[-1]


def is_connected() -> bool:
    """Is there a default client? If not, asking for it connects, which may take seconds."""
    return bool(_open)


def session_for(device: Device | None) -> Session:
    owner = default_session() if device is None else getattr(device, "_owner", None)
    if not isinstance(owner, Session):
        raise ValueError(f"device must be a client's .device, not {device!r}")
    return owner


def _default_device() -> Device:
    return Device(default_session())


def open_devices() -> list[Device]:
    default_session()
    return [Device(session) for session in _open]


def backends(address: str | None = None, *, key: _KeySource = None, server_key: _KeySource = None) -> list[Backend]:
    """Each backend of a pool, with what it offers or why it cannot be used.

    Without an address, this asks the default client's pool, or the one that `connect()` would use.
    """
    if address is None and _open:
        address, options = _open[-1].connection.leases.address, _open[-1].connection.options
        key, server_key = key or options.key, server_key or options.server_key
    link = resolve(key=key, server_key=server_key).broker_link(address)
    try:
        rows = link.ask(control.ListBackends(), FIRST_CONTACT_SECONDS).backends
    finally:
        link.close()
    return [_backend(*row) for row in rows]


def _backend(name: str, offer: control.Capabilities | None, obstacle: control.Obstacle | None) -> Backend:
    reason, remedy = obstacle or (None, None)
    if offer is None:
        return Backend(name, False, reason, remedy, None, (), {})
    limits = dict(offer.limits)
    return Backend(name, True, None, remedy, offer.adapter, offer.features, limits, offer.engine, reason)


@atexit.register
def _close_all() -> None:
    while _open:
        _open.pop().close()


def _share_with_child() -> None:
    for session in _open:
        session.connection.before_fork()


def _start_afresh() -> None:
    global _first_use
    _first_use = threading.Lock()
    _share_with_child()
    for session in _open:
        session.after_fork()


if hasattr(os, "register_at_fork"):
    # Before and after, since another thread can take a segment in between.
    os.register_at_fork(before=_share_with_child, after_in_parent=_share_with_child, after_in_child=_start_afresh)
