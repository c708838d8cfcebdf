"""What a pool says about itself: each worker to the broker, and the broker to whoever watches."""

import builtins
from typing import Any

from tensorbroker_protocol.messages.compute import Tally
from tensorbroker_protocol.messages.figures import ModelStatus, ModelUsage
from tensorbroker_protocol.records import Record

_SHOWN_CHARACTERS = 260  # all of a published name
_INNER_FIELDS = ("usage", "load", "leases", "models", "resident")


class LeaseUsage(Record):
    """One client's part of a worker's Usage."""

    token: builtins.bytes  # since Python 3.14, a bare `bytes` here is the field below
    tensors: int = 0
    bytes: int = 0
    requests: int = 0
    busy_seconds: float = 0.0


class Usage(Record):
    """One worker's memory now, and what it has done since it started."""

    tensors: int = 0
    bytes: int = 0
    device_bytes: int = 0
    pooled_bytes: int = 0
    published_bytes: int = 0
    memory_limit: int = 0
    requests: int = 0
    busy_seconds: float = 0.0
    queue_seconds: float = 0.0  # that work waited for its turn
    batches: tuple[int, ...] = ()  # how many runs served one caller, how many two, and so on
    fallbacks: tuple[Tally, ...] = ()
    leases: tuple[LeaseUsage, ...] = ()  # these stay with the broker, since a token opens a session
    generated_tokens: int = 0
    cache_bytes: int = 0
    # The broker gives these their names, and passes on only the sums.
    models: tuple[ModelUsage, ...] = ()
    resident: builtins.bytes = b""  # the digests' prefixes of its copies of published tensors


class Load(Record):
    """Rates between a worker's last two reports, which are about a second apart."""

    requests_per_second: float = 0.0
    busy: float = 0.0  # seconds of computing for each second; host and device together can pass 1
    queue_seconds_per_request: float = 0.0
    batch_size: float = 0.0  # the mean, or 0 without a run
    fallbacks_per_second: float = 0.0
    batches_per_second: float = 0.0
    tokens_per_second: float = 0.0


class BackendStatus(Record):
    """`state` is "available", "starting", "on demand" or "unavailable". The last has a reason and a remedy."""

    name: str
    state: str
    adapter: str = ""
    reason: str = ""
    remedy: str = ""


class WorkerStatus(Record):
    """`state` is "starting", "ready", "silent" or "waiting". The counts in `usage` go on through restarts."""

    name: str
    backend: str
    adapter: str
    state: str
    pid: int | None
    clients: int
    restarts: int
    usage: Usage
    load: Load
    last_exit: str
    address: str
    seconds_since_exit: float | None = None


class ClientStatus(Record):
    """`key` is the name that the allow-list gives it. The client chose `program`, so that may hold anything.

    A client has a row for each worker that it uses, and all but one are `further`. One without a worker has "".
    """

    pid: int
    worker: str
    weight: float
    memory_limit: int | None
    key: str | None
    program: str
    tensors: int
    bytes: int
    requests_per_second: float
    busy: float
    host: str | None
    further: bool = False


class PublishedStatus(Record):
    """As in the store's `Listed`. What is not known, or is private, keeps its default."""

    name: str
    bytes: int
    kind: str = ""
    version: str = ""
    published: float = 0.0


class Status(Record):
    pid: int
    workers: tuple[WorkerStatus, ...]
    clients: tuple[ClientStatus, ...]
    backends: tuple[BackendStatus, ...]
    published: tuple[PublishedStatus, ...]
    uptime_seconds: float
    stopping: bool
    models: tuple[ModelStatus, ...] = ()
    time: float = 0.0  # by the broker's clock, in seconds since 1970


def as_json(status: Status) -> dict[str, Any]:
    """The one form that `status --json`, `top --json` and the dashboard share."""
    workers = []
    for worker in status.workers:
        fields = worker.as_dict() | worker.usage.as_dict() | worker.load.as_dict()
        fields["batches"] = {str(size): runs for size, runs in enumerate(worker.usage.batches, 1) if runs}
        fields["fallbacks"] = dict(worker.usage.fallbacks)
        workers.append({name: value for name, value in fields.items() if name not in _INNER_FIELDS})
    lists = {
        name: [row.as_dict() for row in getattr(status, name)] for name in ("clients", "backends", "published")
    }
    return status.as_dict() | lists | {"workers": workers, "models": [model.as_json() for model in status.models]}


def printable(text: str) -> str:
    """Someone else's text, unable to move a cursor, start a line of a log or reverse what follows it."""
    shown = text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS)
    return shown if shown.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in shown)
