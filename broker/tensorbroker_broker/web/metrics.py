"""A status in Prometheus's text format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorbroker_protocol.messages.figures import BATCH_BOUNDS, SECONDS_BOUNDS, Histogram, ModelStatus
from tensorbroker_protocol.messages.status import ClientStatus, Status, WorkerStatus, printable

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# A name that ends in _total is a counter.
_OF_WORKERS: tuple[tuple[str, str, Callable[[WorkerStatus], float]], ...] = (
    ("up", "1 if the worker takes work.", lambda w: w.state == "ready"),
    ("restarts_total", "Times that the worker was started again.", lambda w: w.restarts),
    ("tensors", "Tensors that its clients hold.", lambda w: w.usage.tensors),
    ("memory_bytes", "Bytes that count against its limit.", lambda w: w.usage.bytes),
    ("memory_limit_bytes", "Its memory limit.", lambda w: w.usage.memory_limit),
    ("device_bytes", "Bytes of GPU buffers in use.", lambda w: w.usage.device_bytes),
    ("pooled_bytes", "Bytes of GPU buffers kept for reuse.", lambda w: w.usage.pooled_bytes),
    ("published_bytes", "Bytes of its copies of published tensors.", lambda w: w.usage.published_bytes),
    ("kv_cache_bytes", "Bytes of its decoders' KV caches.", lambda w: w.usage.cache_bytes),
    ("generated_tokens_total", "Tokens generated.", lambda w: w.usage.generated_tokens),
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
_OF_MODELS: tuple[tuple[str, str, Callable[[ModelStatus], float]], ...] = (
    (
        "calls_total",
        "Calls and streams that have ended, with or without an error.",
        lambda m: m.counts.latency.count,
    ),
    ("queue_seconds_total", "Time that they waited for their turn.", lambda m: m.counts.queue_seconds),
    ("prompt_tokens_total", "Tokens of streams' prompts.", lambda m: m.counts.prompt_tokens),
    ("generated_tokens_total", "Tokens generated.", lambda m: m.counts.generated_tokens),
    ("streams", "Open streams.", lambda m: m.streams),
    ("weight_bytes", "Bytes of its weights on workers.", lambda m: m.weight_bytes),
    ("kv_cache_bytes", "Bytes of its KV caches.", lambda m: m.cache_bytes),
)
_MODEL_HISTOGRAMS: tuple[tuple[str, str, Sequence[float], Callable[[ModelStatus], Histogram]], ...] = (
    (
        "latency_seconds",
        "From a call's arrival at a worker to its end.",
        SECONDS_BOUNDS,
        lambda m: m.counts.latency,
    ),
    ("time_to_first_token_seconds", "From a stream's arrival.", SECONDS_BOUNDS, lambda m: m.counts.first_token),
    ("batch_size", "Calls in one run, or streams in one step.", BATCH_BOUNDS, lambda m: m.counts.batch_size),
)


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
        sizes = [(worker.name, Histogram.of_batches(enumerate(worker.usage.batches, 1))) for worker in workers]
        yield _histograms("worker_batch_size", "Callers that one run served.", "worker", BATCH_BOUNDS, sizes)
        yield from _of_models(status)
        for name, meaning, of_client in _OF_CLIENTS:
            samples = [([c.worker, c.key or "", c.program], of_client(c)) for c in status.clients]
            yield _family(name, meaning, "worker key program", samples)


def _of_models(status: Status) -> Iterator[Metric]:
    models, names = status.models, {model.name for model in status.models}
    rows = [row for row in status.published if row.name in names and row.version]
    versions = [([row.name, row.kind, row.version], 1) for row in rows]
    yield _family("model_info", "What each name holds now.", "model kind version", versions)
    times = [([row.name], row.published) for row in rows if row.published]
    yield _family("model_published_timestamp_seconds", "When it got that version.", "model", times)
    for name, meaning, of_model in _OF_MODELS:
        yield _family(f"model_{name}", meaning, "model", [([m.name], of_model(m)) for m in models])
    errors = [([m.name, reason], n) for m in models for reason, n in m.counts.errors_by_reason().items()]
    yield _family("model_errors_total", "Calls and streams that have failed.", "model reason", errors)
    for name, meaning, bounds, histogram in _MODEL_HISTOGRAMS:
        yield _histograms(f"model_{name}", meaning, "model", bounds, [(m.name, histogram(m)) for m in models])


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


def _histograms(
    name: str, meaning: str, label: str, bounds: Sequence[float], samples: Iterable[tuple[str, Histogram]]
) -> Metric:
    family = HistogramMetricFamily(f"tensorbroker_{name}", meaning, labels=[label])
    for text, histogram in samples:
        family.add_metric([printable(text)], list(histogram.cumulative(bounds).items()), histogram.total)
    return family
