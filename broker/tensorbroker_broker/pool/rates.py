"""Sums and rates of counters."""

from collections import Counter
from math import inf

from tensorbroker_protocol.messages.compute import Tally
from tensorbroker_protocol.messages.figures import SECONDS_BOUNDS, Counts, ModelLoad, add_counts
from tensorbroker_protocol.messages.status import Load, Usage


def load(before: Usage, after: Usage, seconds: float) -> Load:
    if not 0 < seconds < inf:
        return Load()
    requests = after.requests - before.requests
    runs = sum(after.batches) - sum(before.batches)
    return Load(
        requests_per_second=requests / seconds,
        busy=(after.busy_seconds - before.busy_seconds) / seconds,
        queue_seconds_per_request=(after.queue_seconds - before.queue_seconds) / max(1, requests),
        batch_size=(_callers(after) - _callers(before)) / runs if runs else 0.0,
        fallbacks_per_second=(_fallbacks(after) - _fallbacks(before)) / seconds,
        batches_per_second=runs / seconds,
        tokens_per_second=(after.generated_tokens - before.generated_tokens) / seconds,
    )


def model_load(counts: Counts, seconds: float) -> ModelLoad:
    return ModelLoad(
        calls_per_second=counts.latency.count / seconds,
        errors_per_second=sum(counts.errors) / seconds,
        tokens_per_second=counts.generated_tokens / seconds,
        latency_p50_seconds=counts.latency.quantile(0.5, SECONDS_BOUNDS),
        latency_p99_seconds=counts.latency.quantile(0.99, SECONDS_BOUNDS),
        first_token_p50_seconds=counts.first_token.quantile(0.5, SECONDS_BOUNDS),
        queue_seconds_per_call=counts.queue_seconds / counts.started if counts.started else None,
        batch_size=counts.batch_size.mean,
    )


def carried_over(past: Usage, usage: Usage) -> Usage:
    """A worker's usage as others see it: with the counts of its earlier lives, and without the broker's parts."""
    fallbacks = Counter(dict(past.fallbacks)) + Counter(dict(usage.fallbacks))
    return usage.replace(
        requests=past.requests + usage.requests,
        busy_seconds=past.busy_seconds + usage.busy_seconds,
        queue_seconds=past.queue_seconds + usage.queue_seconds,
        generated_tokens=past.generated_tokens + usage.generated_tokens,
        batches=add_counts(past.batches, usage.batches),
        fallbacks=tuple(map(Tally._make, fallbacks.items())),
        leases=(),
        models=(),
        resident=b"",
    )


def _callers(usage: Usage) -> int:
    return sum(size * runs for size, runs in enumerate(usage.batches, 1))


def _fallbacks(usage: Usage) -> int:
    return sum(times for _, times in usage.fallbacks)
