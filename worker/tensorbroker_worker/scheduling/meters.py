"""Counts what the programs that read one set of published weights have done since the last report."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Hashable
from time import perf_counter
from weakref import WeakSet

from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.messages.figures import ERROR_REASONS, SECONDS_BOUNDS, Counts, Histogram

_REASONS = {"Timeout": "timeout", "Cancelled": "cancelled", "OutOfMemory": "memory"}


class Meter:
    """It is told once for each batch or step, since a call of Python for each request would show in their rate."""

    def __init__(self, weights: bytes, weight_bytes: int) -> None:
        self.weights, self.weight_bytes = weights, weight_bytes
        self.models: WeakSet[object] = WeakSet()
        # The open streams with their arrivals, and those that have yet to get a step, and a token.
        self.streams: dict[Hashable, float] = {}
        self._unstarted: set[Hashable] = set()
        self._unanswered: set[Hashable] = set()
        self._reset()

    def _reset(self) -> None:
        self._latencies, self._first_tokens = [0] * (len(SECONDS_BOUNDS) + 1), [0] * (len(SECONDS_BOUNDS) + 1)
        self._latency_seconds = self._first_token_seconds = self._queue_seconds = 0.0
        self._errors = dict.fromkeys(ERROR_REASONS, 0)
        self._batches: defaultdict[int, int] = defaultdict(int)  # by size
        self._started = self._prompt_tokens = self._generated_tokens = 0

    @property
    def has_news(self) -> bool:
        return bool(self._batches or self._latency_seconds or self._generated_tokens or any(self._errors.values()))

    def take(self) -> Counts:
        counts = Counts(
            latency=Histogram(tuple(self._latencies), self._latency_seconds),
            errors=tuple(self._errors.values()),
            started=self._started,
            queue_seconds=self._queue_seconds,
            batch_size=Histogram.of_batches(self._batches.items()),
            first_token=Histogram(tuple(self._first_tokens), self._first_token_seconds),
            prompt_tokens=self._prompt_tokens,
            generated_tokens=self._generated_tokens,
        )
        self._reset()
        return counts

    def count_batch(self, arrivals: list[float], started: float) -> None:
        """A batch has just ended. Only the buckets between its newest and its oldest call are looked at."""
        now, left, total = perf_counter(), len(arrivals), sum(arrivals)
        self._batches[left] += 1
        self._started += left
        self._queue_seconds += started * left - total
        self._latency_seconds += now * left - total
        arrivals.sort()
        bucket = bisect_left(SECONDS_BOUNDS, now - arrivals[-1])
        while bucket < len(SECONDS_BOUNDS) and arrivals[0] < (earliest := now - SECONDS_BOUNDS[bucket]):
            slower = bisect_left(arrivals, earliest)
            self._latencies[bucket] += left - slower
            bucket, left = bucket + 1, slower
        self._latencies[bucket] += left

    def count_end(self, arrival: float, failure: Failure | None) -> None:
        """Of a call that was in no batch."""
        seconds = perf_counter() - arrival
        self._latencies[bisect_left(SECONDS_BOUNDS, seconds)] += 1
        self._latency_seconds += seconds
        if failure is not None:
            self.count_error(failure)

    def count_error(self, failure: Failure) -> None:
        self._errors[_REASONS.get(failure.kind, "other")] += 1

    def open_stream(self, stream: Hashable, prompt_tokens: int, is_resumed: bool) -> None:
        """One that is resumed has had its first token from another worker."""
        self.streams[stream] = perf_counter()
        self._unstarted.add(stream)
        if not is_resumed:
            self._unanswered.add(stream)
            self._prompt_tokens += prompt_tokens

    def end_stream(self, stream: Hashable, failure: Failure | None) -> None:
        self._unstarted.discard(stream)
        self._unanswered.discard(stream)
        self.count_end(self.streams.pop(stream), failure)

    def count_step(self, streams: Collection[Hashable]) -> None:
        """A step of these streams is starting."""
        self._batches[len(streams)] += 1
        for stream in self._unstarted.intersection(streams) if self._unstarted else ():
            self._unstarted.remove(stream)
            self._started += 1
            self._queue_seconds += perf_counter() - self.streams[stream]

    def count_tokens(self, streams: Collection[Hashable], tokens: int) -> None:
        """A step has drawn for these streams, and so many of them were still open to be told."""
        self._generated_tokens += tokens
        for stream in self._unanswered.intersection(streams) if self._unanswered else ():
            self._unanswered.remove(stream)
            seconds = perf_counter() - self.streams[stream]
            self._first_tokens[bisect_left(SECONDS_BOUNDS, seconds)] += 1
            self._first_token_seconds += seconds
