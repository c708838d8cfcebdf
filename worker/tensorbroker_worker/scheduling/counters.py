"""What a worker has done since it started, for its reports to the broker."""

from collections import Counter

from tensorbroker_protocol.messages.figures import join_prefixes
from tensorbroker_worker.scheduling.meters import Meter


class Counters:
    def __init__(self) -> None:
        self.queue_seconds = 0.0
        self.generated_tokens = 0
        self.batches: Counter[int] = Counter()  # by the number of callers, or of a step's streams
        self.fallbacks: Counter[str] = Counter()
        self.meters: dict[bytes, Meter] = {}  # by their weights
        # Of the sessions that have ended. The open ones keep their own.
        self.requests = 0
        self.busy_seconds = 0.0

    def meter_for(self, model: object, sizes: dict[str, int]) -> Meter:
        """`sizes` are the bytes of the model's weights, by their digests. The meter lasts as long as the model."""
        if (weights := join_prefixes(sorted(sizes))) not in self.meters:
            self.meters[weights] = Meter(weights, min(2**63, sum(sizes.values())))
        self.meters[weights].models.add(model)
        return self.meters[weights]
