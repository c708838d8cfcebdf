"""Each model's figures. A worker counts by the weights that programs read, and the broker finds their names."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, zip_longest
from typing import Any

from tensorbroker_protocol.records import Record

# The upper ends of a histogram's buckets. One more bucket has all that is larger.
SECONDS_BOUNDS = (
    0.00025,
    0.0005,
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    25,
    60,
    120,
)
BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
ERROR_REASONS = ("timeout", "cancelled", "memory", "other")
_PREFIX_DIGITS = 16


def join_prefixes(digests: Iterable[str]) -> bytes:
    """The starts of the digests, which tell tensors apart well enough for counting."""
    return "".join([digest[:_PREFIX_DIGITS] for digest in digests]).encode("ascii", "replace")


def split_prefixes(joined: bytes) -> list[bytes]:
    return [joined[start : start + _PREFIX_DIGITS] for start in range(0, len(joined), _PREFIX_DIGITS)]


def add_counts(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(sum, zip_longest(first, second, fillvalue=0)))


class Histogram(Record):
    """`counts` are of each bucket alone, and missing ones are 0. `total` is the sum of the values."""

    counts: tuple[int, ...] = ()
    total: float = 0.0

    @staticmethod
    def of_batches(runs_by_size: Iterable[tuple[int, int]]) -> "Histogram":
        counts, total = [0] * (len(BATCH_BOUNDS) + 1), 0
        for size, runs in runs_by_size:
            counts[bisect_left(BATCH_BOUNDS, size)] += runs
            total += size * runs
        return Histogram(tuple(counts), total)

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(add_counts(self.counts, other.counts), self.total + other.total)

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None

    def cumulative(self, bounds: Sequence[float]) -> dict[str, int]:
        """How many values are at most each bound, by Prometheus's names for those."""
        return {f"{bound:g}": sum(self.counts[: n + 1]) for n, bound in enumerate(bounds)} | {"+Inf": self.count}

    def quantile(self, fraction: float, bounds: Sequence[float]) -> float | None:
        """Estimated as Prometheus does, with values spread evenly over their bucket."""
        if not self.count:
            return None
        rank, reached = fraction * self.count, list(accumulate(self.counts))
        if (bucket := bisect_left(reached, rank)) >= len(bounds):
            return bounds[-1]
        low = bounds[bucket - 1] if bucket else 0
        return bounds[bucket] - (bounds[bucket] - low) * (reached[bucket] - rank) / self.counts[bucket]


class Counts(Record):
    """A stream is one call. `latency` has every call that has ended, and `errors` are by reason."""

    latency: Histogram = Histogram()
    errors: tuple[int, ...] = ()
    started: int = 0  # calls that have left the queue to run
    queue_seconds: float = 0.0  # that those had waited
    batch_size: Histogram = Histogram()
    first_token: Histogram = Histogram()
    prompt_tokens: int = 0
    generated_tokens: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        sums: list[Any] = [add_counts(a, b) if isinstance(a, tuple) else a + b for a, b in zip(self, other)]
        return Counts(*sums)

    def errors_by_reason(self) -> dict[str, int]:
        return dict.fromkeys(ERROR_REASONS, 0) | dict(zip(ERROR_REASONS, self.errors))


class ModelUsage(Record):
    """Of a worker's programs that read these weights. `counts` are new since its last report."""

    weights: bytes  # their digests' prefixes
    weight_bytes: int
    counts: Counts
    streams: int = 0
    cache_bytes: int = 0


class ModelLoad(Record):
    """Over the last ten seconds. What nothing was counted for is nil."""

    calls_per_second: float = 0.0
    errors_per_second: float = 0.0
    tokens_per_second: float = 0.0
    latency_p50_seconds: float | None = None
    latency_p99_seconds: float | None = None
    first_token_p50_seconds: float | None = None
    queue_seconds_per_call: float | None = None
    batch_size: float | None = None


class ModelStatus(Record):
    """Summed over workers. The names in `same_as` have the same weights, and so count the same calls."""

    name: str
    counts: Counts = Counts()
    load: ModelLoad = ModelLoad()
    streams: int = 0
    weight_bytes: int = 0
    cache_bytes: int = 0
    same_as: tuple[str, ...] = ()

    def as_json(self) -> dict[str, Any]:
        counts = self.counts
        histograms = {
            "latency_seconds": (counts.latency, SECONDS_BOUNDS),
            "first_token_seconds": (counts.first_token, SECONDS_BOUNDS),
            "batch_sizes": (counts.batch_size, BATCH_BOUNDS),
        }
        return {
            **{name: value for name, value in self.as_dict().items() if name not in ("counts", "load")},
            "calls": counts.latency.count,
            "errors": sum(counts.errors),
            "errors_by_reason": counts.errors_by_reason(),
            "queue_seconds": counts.queue_seconds,
            "prompt_tokens": counts.prompt_tokens,
            "generated_tokens": counts.generated_tokens,
            **self.load.as_dict(),
            **{name: {"sum": x.total, "buckets": x.cumulative(bounds)} for name, (x, bounds) in histograms.items()},
        }
