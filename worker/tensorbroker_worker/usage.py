"""A worker's report to its broker."""

from collections.abc import Collection

from tensorbroker_protocol.compute import Tally
from tensorbroker_protocol.status import LeaseUsage, Usage
from tensorbroker_worker.counters import Counters
from tensorbroker_worker.published import Published
from tensorbroker_worker.session import Session
from tensorbroker_worker.store import Store


def usage(store: Store, published: Published, counters: Counters, sessions: Collection[Session]) -> Usage:
    leases = tuple(
        [LeaseUsage(s.token, len(s.tensors), s.quota.used, s.requests, s.share.seconds) for s in sessions]
    )
    return Usage(
        tensors=sum(lease.tensors for lease in leases),
        bytes=store.quota.used,
        device_bytes=store.device.pool.used_bytes if store.device else 0,
        pooled_bytes=store.device.pool.free_bytes if store.device else 0,
        published_bytes=published.nbytes(),
        memory_limit=store.quota.limit or 0,
        requests=counters.requests + sum(lease.requests for lease in leases),
        busy_seconds=counters.busy_seconds + sum(lease.busy_seconds for lease in leases),
        queue_seconds=counters.queue_seconds,
        batches=tuple([counters.batches[size + 1] for size in range(max(counters.batches, default=0))]),
        fallbacks=tuple([Tally(*item) for item in counters.fallbacks.items()]),
        leases=leases,
    )
