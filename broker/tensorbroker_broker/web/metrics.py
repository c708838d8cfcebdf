"""A status in Prometheus's text format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping

from tensorbroker_broker import rates
from tensorbroker_protocol.status import ClientStatus, Status, WorkerStatus, printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Sample = tuple[Mapping[str, str], float]

# A name that ends in _total is a counter. A worker's own start again from 0 when it restarts.
_OF_WORKERS: tuple[tuple[str, str, Callable[[WorkerStatus], float]], ...] = (
    ("up", "1 if the worker takes work.", lambda w: w.state == "ready"),
    ("restarts_total", "Times that the worker was started again.", lambda w: w.restarts),
    ("tensors", "Tensors that its clients hold.", lambda w: w.usage.tensors),
    ("memory_bytes", "Bytes that count against its limit.", lambda w: w.usage.bytes),
    ("memory_limit_bytes", "Its memory limit.", lambda w: w.usage.memory_limit),
    ("device_bytes", "Bytes of GPU buffers in use.", lambda w: w.usage.device_bytes),
    ("pooled_bytes", "Bytes of GPU buffers kept for reuse.", lambda w: w.usage.pooled_bytes),
    ("published_bytes", "Bytes of its copies of published tensors.", lambda w: w.usage.published_bytes),
    ("requests_total", "Requests answered.", lambda w: w.usage.requests),
    ("busy_seconds_total", "Time spent computing.", lambda w: w.usage.busy_seconds),
    ("queue_seconds_total", "Time that work waited for its turn.", lambda w: w.usage.queue_seconds),
)
# Summed by key and program, since a series for each process would grow without end.
_OF_CLIENTS: tuple[tuple[str, str, Callable[[ClientStatus], float]], ...] = (
    ("clients", "Connected clients.", lambda c: 1),
    ("client_memory_bytes", "Bytes that these clients hold.", lambda c: c.bytes),
    ("client_busy_ratio", "Their seconds of computing in the last second.", lambda c: c.busy),
)
_BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64)


def render(status: Status) -> str:
    return "".join(f"{line}\n" for line in _lines(status))


def _lines(status: Status) -> Iterator[str]:
    yield from _family("uptime_seconds", "Since the broker started.", [({}, status.uptime_seconds)])
    yield from _family("published_objects", "Published names.", [({}, len(status.published))])
    yield from _family(
        "backend_available",
        "0 if a client that asks for the backend is refused.",
        [({"backend": row.name}, row.state != "unavailable") for row in status.backends],
    )
    yield from _family(
        "worker_info",
        "What each worker computes on.",
        [({"worker": w.name, "backend": w.backend, "adapter": w.adapter}, 1) for w in status.workers],
    )
    for name, meaning, of_worker in _OF_WORKERS:
        yield from _family(f"worker_{name}", meaning, [({"worker": w.name}, of_worker(w)) for w in status.workers])
    yield from _family(
        "worker_fallbacks_total",
        "Ops that ran on the host because the adapter could not run them.",
        [({"worker": w.name, "reason": why}, times) for w in status.workers for why, times in w.usage.fallbacks],
    )
    yield from _heading("worker_batch_size", "Callers that one run served.", "histogram")
    for worker in status.workers:
        labels, batches = {"worker": worker.name}, worker.usage.batches
        buckets = [*((str(bound), sum(batches[:bound])) for bound in _BATCH_BOUNDS), ("+Inf", sum(batches))]
        yield from _samples("worker_batch_size_bucket", [(labels | {"le": le}, runs) for le, runs in buckets])
        yield from _samples("worker_batch_size_sum", [(labels, rates.callers(worker.usage))])
        yield from _samples("worker_batch_size_count", [(labels, sum(batches))])
    for name, meaning, of_client in _OF_CLIENTS:
        samples = [
            ({"worker": c.worker, "key": c.key or "", "program": c.program}, of_client(c)) for c in status.clients
        ]
        yield from _family(name, meaning, samples)


def _family(name: str, meaning: str, samples: Iterable[_Sample]) -> list[str]:
    return [*_heading(name, meaning, "counter" if name.endswith("_total") else "gauge"), *_samples(name, samples)]


def _heading(name: str, meaning: str, kind: str) -> list[str]:
    return [f"# HELP tensorbroker_{name} {meaning}", f"# TYPE tensorbroker_{name} {kind}"]


def _samples(name: str, samples: Iterable[_Sample]) -> list[str]:
    """Samples whose labels read the same are added up, since Prometheus refuses a repeated series."""
    totals: defaultdict[str, float] = defaultdict(int)
    for labels, value in samples:
        pairs = ",".join(f'{label}="{_escaped(text)}"' for label, text in labels.items())
        totals[f"{{{pairs}}}" if pairs else ""] += value
    return [f"tensorbroker_{name}{labels} {value}" for labels, value in totals.items()]


def _escaped(text: str) -> str:
    return printable(text).replace("\\", "\\\\").replace('"', '\\"')
