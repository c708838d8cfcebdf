"""A status in Prometheus's text format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorbroker_broker.pool import rates
from tensorbroker_protocol.messages.status import ClientStatus, Status, WorkerStatus, printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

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


def render(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(status))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status, workers = self._status, self._status.workers
        yield _family("uptime_seconds", "Since the broker started.", "", [((), status.uptime_seconds)])
        yield _family("published_objects", "Published names.", "", [((), len(status.published))])
        yield _family(
            "backend_available",
            "0 if a client that asks for the backend is refused.",
            "backend",
            [([row.name], row.state != "unavailable") for row in status.backends],
        )
        adapters = [([w.name, w.backend, w.adapter], 1) for w in workers]
        yield _family("worker_info", "What each worker computes on.", "worker backend adapter", adapters)
        for name, meaning, of_worker in _OF_WORKERS:
            yield _family(f"worker_{name}", meaning, "worker", [([w.name], of_worker(w)) for w in workers])
        yield _family(
            "worker_fallbacks_total",
            "Ops that ran on the host because the adapter could not run them.",
            "worker reason",
            [([w.name, reason], times) for w in workers for reason, times in w.usage.fallbacks],
        )
        yield _batch_sizes(workers)
        for name, meaning, of_client in _OF_CLIENTS:
            samples = [([c.worker, c.key or "", c.program], of_client(c)) for c in status.clients]
            yield _family(name, meaning, "worker key program", samples)


def _family(name: str, meaning: str, labels: str, samples: Iterable[tuple[Sequence[str], float]]) -> Metric:
    """Samples whose labels read the same are added up, since Prometheus refuses a repeated series."""
    totals: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for texts, value in samples:
        totals[tuple(map(printable, texts))] += value
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"tensorbroker_{name}", meaning, labels=labels.split())
    for texts, value in totals.items():
        family.add_metric(texts, value)
    return family


def _batch_sizes(workers: Iterable[WorkerStatus]) -> Metric:
    family = HistogramMetricFamily(
        "tensorbroker_worker_batch_size", "Callers that one run served.", labels=["worker"]
    )
    for worker in workers:
        runs = worker.usage.batches
        buckets = [*((str(bound), sum(runs[:bound])) for bound in _BATCH_BOUNDS), ("+Inf", sum(runs))]
        family.add_metric([printable(worker.name)], buckets, rates.callers(worker.usage))
    return family
