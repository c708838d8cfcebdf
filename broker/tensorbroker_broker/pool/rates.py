"""Rates from two reports of a worker's counters."""

from tensorbroker_protocol.messages.status import Load, Usage


def load(before: Usage, after: Usage, seconds: float) -> Load:
    if seconds <= 0:
        return Load()
    requests = after.requests - before.requests
    runs = sum(after.batches) - sum(before.batches)
    return Load(
        requests_per_second=requests / seconds,
        busy=(after.busy_seconds - before.busy_seconds) / seconds,
        queue_seconds_per_request=(after.queue_seconds - before.queue_seconds) / max(1, requests),
        batch_size=(callers(after) - callers(before)) / runs if runs else 0.0,
        fallbacks_per_second=(_fallbacks(after) - _fallbacks(before)) / seconds,
    )


def callers(usage: Usage) -> int:
    return sum(size * runs for size, runs in enumerate(usage.batches, 1))


def _fallbacks(usage: Usage) -> int:
    return sum(times for _, times in usage.fallbacks)
