"""What each path answers. The broker's loop leaves snapshots here, and the server's threads only read them."""

import json
from http import HTTPStatus
from importlib import resources
from typing import NamedTuple

from tensorbroker_broker.web import metrics
from tensorbroker_protocol.messages.status import Status, as_json

_HISTORY_POINTS = 300
_SILENCE_SECONDS = 10
_TEXT = "text/plain; charset=utf-8"
_FILES = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/dashboard.css": ("dashboard.css", "text/css; charset=utf-8"),
    "/dashboard.js": ("dashboard.js", "text/javascript; charset=utf-8"),
    "/plots.js": ("plots.js", "text/javascript; charset=utf-8"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}


class Response(NamedTuple):
    code: HTTPStatus
    body: bytes
    content_type: str = _TEXT


class Point(NamedTuple):
    """The whole pool at one moment of the plots."""

    seconds: float
    requests_per_second: float
    tokens_per_second: float
    busy: float
    bytes: int
    cache_bytes: int
    queue_seconds_per_request: float
    batch_size: float
    clients: int


class _Snapshot(NamedTuple):
    taken: float
    status: Status
    history: tuple[Point, ...]
    awaited: str | None


def _point(status: Status) -> Point:
    loads = [worker.load for worker in status.workers if worker.state == "ready"]
    requests = sum(load.requests_per_second for load in loads)
    runs = sum(load.batches_per_second for load in loads)
    waited = sum(load.queue_seconds_per_request * load.requests_per_second for load in loads)
    return Point(
        seconds=status.uptime_seconds,
        requests_per_second=requests,
        tokens_per_second=sum(load.tokens_per_second for load in loads),
        busy=sum(min(1, load.busy) for load in loads) / max(1, len(loads)),
        bytes=sum(worker.usage.bytes for worker in status.workers),
        cache_bytes=sum(worker.usage.cache_bytes for worker in status.workers),
        queue_seconds_per_request=waited / requests if requests else 0.0,
        batch_size=sum(load.batch_size * load.batches_per_second for load in loads) / runs if runs else 0.0,
        clients=sum(not client.further for client in status.clients),
    )


class Pages:
    def __init__(self, address: str, status: Status, now: float) -> None:
        self._address = address
        self._snapshot = _Snapshot(now, status, (), "the pool is starting")
        folder = resources.files(__package__) / "static"
        self._files = {
            path: Response(HTTPStatus.OK, (folder / name).read_bytes(), kind)
            for path, (name, kind) in _FILES.items()
        }

    def show(self, status: Status, now: float, awaited: str | None = None) -> None:
        """Take this second's status. `awaited` says what keeps a pool from being ready, beside its workers."""
        history = (*self._snapshot.history[1 - _HISTORY_POINTS :], _point(status))
        self._snapshot = _Snapshot(now, status, history, awaited)

    def answer(self, path: str, now: float) -> Response:
        snapshot = self._snapshot
        silent = f"the broker's loop has stood still for {now - snapshot.taken:.0f} s"
        trouble = silent if now - snapshot.taken > _SILENCE_SECONDS else None
        match path:
            case "/health/live":
                return _health(trouble)
            case "/health/ready":
                return _health(trouble or _unready(snapshot))
            case "/metrics" | "/status.json" if trouble:
                return _health(trouble)
            case "/metrics":
                return Response(HTTPStatus.OK, metrics.render(snapshot.status), metrics.CONTENT_TYPE)
            case "/status.json":
                history = dict(zip(Point._fields, zip(*snapshot.history)))
                fields = {"address": self._address, **as_json(snapshot.status), "history": history}
                fields["age_seconds"] = now - snapshot.taken
                return Response(HTTPStatus.OK, json.dumps(fields).encode(), "application/json")
        return self._files.get(path) or Response(HTTPStatus.NOT_FOUND, b"not found\n")


def _unready(snapshot: _Snapshot) -> str | None:
    if snapshot.status.stopping:
        return "the pool is stopping"
    if not any(worker.state == "ready" for worker in snapshot.status.workers):
        return "no worker is ready"
    return snapshot.awaited


def _health(trouble: str | None) -> Response:
    return Response(HTTPStatus.SERVICE_UNAVAILABLE if trouble else HTTPStatus.OK, f"{trouble or 'ok'}\n".encode())
