"""A worker's report to its broker."""

from collections import Counter
from collections.abc import Collection, Iterator

from tensorbroker_protocol.messages.compute import Tally
from tensorbroker_protocol.messages.figures import ModelUsage, join_prefixes
from tensorbroker_protocol.messages.status import LeaseUsage, Usage
from tensorbroker_worker.scheduling.counters import Counters
from tensorbroker_worker.scheduling.memory import Memory
from tensorbroker_worker.scheduling.meters import Meter
from tensorbroker_worker.scheduling.sequences.decoder import Decoder
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.session import Session

# These keep a report within the broker's limit on a message, whatever clients have bound.
_MOST_RESIDENT = 2**17
_MODEL_BYTES = 2**21
_COUNTS_BYTES = 2**10


def usage(
    memory: Memory,
    published: Published,
    counters: Counters,
    sessions: Collection[Session],
    decoders: Collection[Decoder],
) -> Usage:
    leases = tuple(
        [
            LeaseUsage(s.token, len(s.tensors.by_id), s.quota.used, s.replies.requests, s.share.seconds)
            for s in sessions
        ]
    )
    # An idle decoder keeps its cache only for the prefixes in it, and gives it up for any other use.
    idle_bytes = sum([decoder.cache.nbytes for decoder in decoders if not decoder.is_busy])
    return Usage(
        tensors=sum(lease.tensors for lease in leases),
        bytes=memory.quota.used - idle_bytes,
        device_bytes=memory.device_usage().used_bytes,
        pooled_bytes=memory.device_usage().free_bytes,
        published_bytes=published.nbytes(),
        memory_limit=memory.quota.limit or 0,
        requests=counters.requests + sum(lease.requests for lease in leases),
        busy_seconds=counters.busy_seconds + sum(lease.busy_seconds for lease in leases),
        queue_seconds=counters.queue_seconds,
        batches=tuple([counters.batches[size + 1] for size in range(max(counters.batches, default=0))]),
        fallbacks=tuple([Tally(*item) for item in counters.fallbacks.items()]),
        leases=leases,
        generated_tokens=counters.generated_tokens,
        cache_bytes=sum([decoder.cache.nbytes for decoder in decoders]),
        models=tuple(model_usages(counters.meters, decoders)),
        resident=join_prefixes(published.resident()[:_MOST_RESIDENT]),
    )


def model_usages(meters: dict[bytes, Meter], decoders: Collection[Decoder]) -> Iterator[ModelUsage]:
    """Those that are at work or have a cache. What has no room keeps its counts, and comes first next time."""
    caches: Counter[Meter | None] = Counter()
    for decoder in decoders:
        caches[decoder.model.meter] += decoder.cache.nbytes
    room = _MODEL_BYTES
    for weights, meter in list(meters.items()):
        if meter.has_news or meter.streams or caches[meter]:
            yield ModelUsage(weights, meter.weight_bytes, meter.take(), len(meter.streams), caches[meter])
            meters[weights] = meters.pop(weights)
            if (room := room - len(weights) - _COUNTS_BYTES) < 0:
                return
        elif not meter.models:
            del meters[weights]
