"""Which clients are asked to move when the pool is uneven."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

from tensorbroker_broker.pool.members import Member, Members, Wish
from tensorbroker_broker.pool.workers import Worker
from tensorbroker_protocol.messages.control import MOVABLE_BYTES

# A move must show in the workers' reports before the next is decided.
ROUND_SECONDS = 3.0
_REST_SECONDS = 15.0  # of a client that has been asked, whether it moved or not
_MOVES_PER_ROUND = 64
# A worker's load must pass another's by this factor, and by this many times the mover's own. Noise then moves no
# one, and a client that has a worker to itself stays there.
_MARGIN = 1.5


def moves(
    workers: Collection[Worker], members: Members, fitting: Callable[[Wish], Sequence[Worker]], now: float
) -> Iterator[tuple[Member, Worker]]:
    """Each client with its new worker. Only those at work are asked, since an idle one is in no one's way."""
    loads = {worker: worker.load for worker in workers}
    candidates = [
        (worker.demands[lease.token], worker, member)
        for worker in workers
        for lease in worker.usage.leases
        if lease.token in worker.demands and lease.bytes <= MOVABLE_BYTES
        if (member := members.by_token.get(lease.token)) is not None and member.worker is worker
        if member.takes_advice and member.told_workers and now >= member.asked_to_move + _REST_SECONDS
    ]

    @cache
    def by_load(wish: Wish) -> list[Worker]:
        return sorted(fitting(wish), key=loads.__getitem__)

    left = _MOVES_PER_ROUND
    for demand, source, member in sorted(candidates, key=lambda candidate: -candidate[0]):
        taken = members.workers_of(member)
        target = next((worker for worker in by_load(member.granted_wish) if worker not in taken), None)
        if target is not None and loads[source] > max(_MARGIN * loads[target], loads[target] + _MARGIN * demand):
            loads[source] -= demand
            loads[target] += demand
            by_load.cache_clear()
            yield member, target
            if not (left := left - 1):
                return
