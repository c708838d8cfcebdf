"""A worker's report to its broker."""

from collections.abc import Collection

from tensorbroker_protocol.messages.compute import Tally
from tensorbroker_protocol.messages.status import LeaseUsage, Usage
from tensorbroker_worker.scheduling.counters import Counters
from tensorbroker_worker.scheduling.memory import Memory
from tensorbroker_worker.serving.published import Published
from tensorbroker_worker.serving.session import Session


def usage(memory: Memory, published: Published, counters: Counters, sessions: Collection[Session]) -> Usage:
    leases = tuple(
        [
            LeaseUsage(s.token, len(s.tensors.by_id), s.quota.used, s.replies.requests, s.share.seconds)
            for s in sessions
        ]
    )
    return Usage(
        tensors=sum(lease.tensors for lease in leases),
        bytes=memory.quota.used,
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
    )
