"""The pool's state as those who watch it see it. Asking starts nothing, and no lease's token leaves here."""

from collections.abc import Collection, Iterable, Iterator

from tensorbroker_broker import placement, rates
from tensorbroker_broker.members import Member
from tensorbroker_broker.slots import Slot
from tensorbroker_protocol.control import BACKENDS, Survey
from tensorbroker_protocol.status import BackendStatus, ClientStatus, LeaseUsage, WorkerStatus

_UNUSED = LeaseUsage(b"")


def backends(slots: Collection[Slot], survey: Survey | None) -> Iterator[BackendStatus]:
    for backend in BACKENDS:
        own = [slot for slot in slots if slot.backend == backend]
        ready = [slot.adapter_name for slot in own if slot.state == "ready"]
        coming = [slot for slot in own if slot.coming]
        if ready:
            yield BackendStatus(backend, "available", ", ".join(dict.fromkeys(ready)))
        elif coming:
            dormant = all(slot.state == "dormant" for slot in coming)
            yield BackendStatus(backend, "on demand" if dormant else "starting", coming[0].adapter_name)
        elif survey is None and backend != "cpu":
            yield BackendStatus(backend, "starting")
        else:
            obstacle = next((slot.obstacle for slot in own if slot.obstacle), None)
            yield BackendStatus(backend, "unavailable", "", *(obstacle or placement.absence(backend, survey)))


def workers(slots: Iterable[Slot]) -> Iterator[WorkerStatus]:
    for slot in slots:
        if slot.state != "dormant":
            yield WorkerStatus(
                name=slot.name,
                backend=slot.backend,
                adapter=slot.adapter_name,
                state=slot.state,
                pid=slot.pid,
                clients=len(slot.peers),
                restarts=slot.restarts,
                usage=slot.usage._replace(leases=()),
                load=rates.load(slot.earlier_usage, slot.usage, slot.usage_seconds),
                last_exit=slot.last_exit,
                address=slot.address,
            )


def clients(slots: Collection[Slot], members: Iterable[Member]) -> Iterator[ClientStatus]:
    earlier = {(slot.name, lease.token): lease for slot in slots for lease in slot.earlier_usage.leases}
    latest = {(slot.name, lease.token): lease for slot in slots for lease in slot.usage.leases}
    for member in members:
        if (slot := member.slot) is not None:
            token, terms, principal = member.grant
            after = latest.get((slot.name, token), _UNUSED)
            before = earlier.get((slot.name, after.token), _UNUSED)
            seconds = slot.usage_seconds or float("inf")
            yield ClientStatus(
                pid=member.pid,
                worker=slot.name,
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
