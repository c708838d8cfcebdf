"""The pool's state as those who watch it see it. Asking starts nothing, and no lease's token leaves here."""

from collections.abc import Collection, Iterable, Iterator

from tensorbroker_broker.pool import placement, rates
from tensorbroker_broker.pool.members import Member
from tensorbroker_broker.pool.workers import Worker
from tensorbroker_protocol.messages.control import BACKENDS, Survey
from tensorbroker_protocol.messages.status import BackendStatus, ClientStatus, LeaseUsage, WorkerStatus

_UNUSED = LeaseUsage(b"")


def backends(workers: Collection[Worker], survey: Survey | None) -> Iterator[BackendStatus]:
    for backend in BACKENDS:
        own = [worker for worker in workers if worker.backend == backend]
        ready = [worker.adapter_name for worker in own if worker.state == "ready"]
        coming = [worker for worker in own if worker.coming]
        if ready:
            yield BackendStatus(backend, "available", ", ".join(dict.fromkeys(ready)))
        elif coming:
            dormant = all(worker.state == "dormant" for worker in coming)
            yield BackendStatus(backend, "on demand" if dormant else "starting", coming[0].adapter_name)
        elif survey is None and backend != "cpu":
            yield BackendStatus(backend, "starting")
        else:
            obstacle = next((worker.obstacle for worker in own if worker.obstacle), None)
            yield BackendStatus(backend, "unavailable", "", *(obstacle or placement.absence(backend, survey)))


def workers(workers: Iterable[Worker]) -> Iterator[WorkerStatus]:
    for worker in workers:
        if worker.state != "dormant":
            yield WorkerStatus(
                name=worker.name,
                backend=worker.backend,
                adapter=worker.adapter_name,
                state=worker.state,
                pid=worker.pid,
                clients=len(worker.peers),
                restarts=worker.restarts,
                usage=worker.usage.replace(leases=()),
                load=rates.load(worker.earlier_usage, worker.usage, worker.usage_seconds),
                last_exit=worker.last_exit,
                address=worker.address,
            )


def clients(workers: Collection[Worker], members: Iterable[Member]) -> Iterator[ClientStatus]:
    earlier = {(worker.name, lease.token): lease for worker in workers for lease in worker.earlier_usage.leases}
    latest = {(worker.name, lease.token): lease for worker in workers for lease in worker.usage.leases}
    for member in members:
        if (worker := member.worker) is not None:
            token, terms, principal = member.grant
            after = latest.get((worker.name, token), _UNUSED)
            before = earlier.get((worker.name, after.token), _UNUSED)
            seconds = worker.usage_seconds or float("inf")
            yield ClientStatus(
                pid=member.pid,
                worker=worker.name,
                weight=terms.weight,
                memory_limit=terms.memory_limit,
                key=None if principal is None else principal.name,
                program=member.program,
                tensors=after.tensors,
                bytes=after.bytes,
                requests_per_second=(after.requests - before.requests) / seconds,
                busy=(after.busy_seconds - before.busy_seconds) / seconds,
                host=member.host,
            )
