"""What a worker has done since it started, for its reports to the broker."""

from collections import Counter


class Counters:
    def __init__(self) -> None:
        self.queue_seconds = 0.0
        self.batches: Counter[int] = Counter()  # by the number of callers
        self.fallbacks: Counter[str] = Counter()
        # Of the sessions that have ended. The open ones keep their own.
        self.requests = 0
        self.busy_seconds = 0.0
