"""The pool's state as those who watch it see it. Asking starts nothing, and no lease's token leaves here."""

from collections.abc import Collection, Iterable, Iterator
from math import inf

from tensorbroker_broker.pool import placement, rates
from tensorbroker_broker.pool.members import Member
from tensorbroker_broker.pool.workers import Worker
from tensorbroker_protocol.messages.control import BACKENDS, Survey
from tensorbroker_protocol.messages.status import BackendStatus, ClientStatus, LeaseUsage, WorkerStatus

_UNUSED = LeaseUsage(b"")
_SILENT_TICKS = 3  # checks in a row that a worker has left unanswered


def backends(workers: Collection[Worker], survey: Survey | None) -> Iterator[BackendStatus]:
    for backend in BACKENDS:
        own = [worker for worker in workers if worker.backend == backend]
        ready = [worker.adapter_name for worker in own if worker.state == "ready" and not worker.on_trial]
        coming = [worker for worker in own if worker.coming or (worker.on_trial and worker.obstacle is None)]
        if ready:
            yield BackendStatus(backend, "available", ", ".join(dict.fromkeys(ready)))
        elif coming:
            dormant = all(worker.on_trial for worker in coming)
            yield BackendStatus(backend, "on demand" if dormant else "starting", coming[0].adapter_name)
        elif survey is None and backend != "cpu":
            yield BackendStatus(backend, "starting")
        else:
            obstacle = next((worker.obstacle for worker in own if worker.obstacle), None)
            yield BackendStatus(backend, "unavailable", "", *(obstacle or placement.absence(backend, survey)))


def workers(workers: Iterable[Worker], now: float) -> Iterator[WorkerStatus]:
    for worker in workers:
        if not worker.on_trial:
            yield WorkerStatus(
                name=worker.name,
                backend=worker.backend,
                adapter=worker.adapter_name,
                state="silent"
                if _is_silent(worker)
                else "starting"
                if worker.state == "retiring"
                else worker.state,
                pid=worker.pid,
                clients=len(worker.peers),
                restarts=worker.restarts,
                usage=rates.carried_over(worker.past, worker.usage),
                load=rates.load(worker.earlier_usage, worker.usage, _rate_seconds(worker)),
                last_exit=worker.last_exit,
                address=worker.address,
                seconds_since_exit=None if worker.exited_at is None else now - worker.exited_at,
            )


def clients(workers: Collection[Worker], members: Iterable[Member]) -> Iterator[ClientStatus]:
    earlier = {(worker.name, lease.token): lease for worker in workers for lease in worker.earlier_usage.leases}
    latest = {(worker.name, lease.token): lease for worker in workers for lease in worker.usage.leases}
    for member in members:
        if member.worker is None and member.is_further:
            continue
        # An idle client whose worker has died asks for another only when it next has work.
        name, seconds = ("", inf) if (worker := member.worker) is None else (worker.name, _rate_seconds(worker))
        token, terms, principal = member.grant
        after = latest.get((name, token), _UNUSED)
        before = earlier.get((name, after.token), _UNUSED)
        yield ClientStatus(
            pid=member.pid,
            worker=name,
            weight=terms.weight,
            memory_limit=terms.memory_limit,
            key=None if principal is None else principal.name,
            program=member.program,
            tensors=after.tensors,
            bytes=after.bytes,
            requests_per_second=(after.requests - before.requests) / seconds,
            busy=(after.busy_seconds - before.busy_seconds) / seconds,
            host=member.host,
            further=member.is_further,
        )


def _is_silent(worker: Worker) -> bool:
    return worker.state == "ready" and worker.ticks > _SILENT_TICKS


def _rate_seconds(worker: Worker) -> float:
    """A silent worker's last rates are stale, so they count as 0."""
    return inf if _is_silent(worker) else worker.usage_seconds or inf
