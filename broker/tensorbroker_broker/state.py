"""The pool's decisions. It takes an event and the time, returns actions, and does no I/O."""

from collections import Counter
from dataclasses import dataclass
from math import isfinite

from tensorbroker_broker import events, placement
from tensorbroker_broker.events import Action, Event, KillWorker, StartWorker, TellPeer, TellWorker
from tensorbroker_broker.slots import Slot
from tensorbroker_protocol import VERSION, control
from tensorbroker_protocol.errors import Failure

_MIN_WEIGHT = 1e-3


@dataclass(frozen=True)
class Policy:
    cpu_workers: int = 1
    client_memory_limit: int | None = None
    max_weight: float = 100.0
    start_timeout: float = 60.0
    stuck_timeout: float = 8.0
    stop_timeout: float = 30.0
    idle_exit: float | None = None


@dataclass
class Member:
    """A client, from its hello until it leaves. It outlasts the workers that it is placed on."""

    hello: control.Hello
    token: bytes
    waiting: bool = True  # for an answer to its hello
    slot: Slot | None = None
    fallback: str | None = None
    blamed: bool = False
    last_token: bytes | None = None  # a client may ask again before the broker sees its worker die


class Pool:
    def __init__(self, policy: Policy, pid: int, store_address: str, now: float) -> None:
        self.policy = policy
        self.slots = {f"cpu{n}": Slot(f"cpu{n}", "cpu", state="waiting") for n in range(policy.cpu_workers)}
        self.members: dict[bytes, Member] = {}
        self.stopping_since: float | None = None
        self._pid = pid
        self._store_address = store_address
        self._survey: control.Survey | None = None
        self._inquirers: set[bytes] = set()
        self._software_wanted = False
        self._busy_at = now

    @property
    def finished(self) -> bool:
        return self.stopping_since is not None and not self._running()

    def handle(self, event: Event, now: float) -> list[Action]:
        if self.members or self._inquirers:
            self._busy_at = now
        actions = self._react(event, now)
        if self.stopping_since is None:
            actions += self.start_due(now)
            if not isinstance(event, events.WorkerHeard):
                actions += self._answer_waiting()
        return actions

    def start_due(self, now: float) -> list[Action]:
        actions: list[Action] = []
        for slot in self.slots.values():
            due = slot.state == "waiting" and slot.due <= now
            if self.stopping_since is None and (due or (slot.state == "dormant" and self._software_wanted)):
                slot.restarts += slot.due > 0
                slot.state, slot.ticks = "starting", 0
                actions.append(StartWorker(slot.name, slot.adapter))
        return actions

    def next_start(self) -> float:
        waiting = [slot.due for slot in self.slots.values() if slot.state == "waiting"]
        return min(waiting) if waiting and self.stopping_since is None else float("inf")

    def status(self) -> control.Status:
        load = self._load()
        workers = (
            control.WorkerStatus(
                s.name, s.backend, s.adapter_name, s.state, s.pid, load[s.name], s.restarts, s.usage
            )
            for s in self.slots.values()
            if s.state != "dormant"
        )
        clients = (
            control.ClientStatus(m.hello.pid, m.slot.name, m.hello.terms.weight, m.hello.terms.memory_limit)
            for m in self.members.values()
            if m.slot is not None
        )
        return control.Status(self._pid, tuple(workers), tuple(clients))

    def _react(self, event: Event, now: float) -> list[Action]:
        match event:
            case events.Surveyed(survey):
                self._add_adapters(survey)
            case events.WorkerReady(name, pid, address, capabilities):
                slot = self.slots[name]
                slot.state, slot.obstacle, slot.ticks, slot.ready_at = "ready", None, 0, now
                slot.pid, slot.address, slot.capabilities = pid, address, capabilities
                return [TellWorker(name, control.Check())]
            case events.WorkerHeard(name, usage):
                self.slots[name].usage, self.slots[name].ticks = usage, 0
            case events.WorkerExited(name, how, running):
                self.slots[name].exited(how, now)
                for member in self.members.values():
                    if member.slot is self.slots[name]:
                        member.slot = None
                    member.blamed |= running is not None and running in (member.token, member.last_token)
            case events.LeaseWanted(peer, hello, token):
                return self._admit(peer, hello, token)
            case events.LeaseTaken(token):
                return [self._lease(p, m) for p, m in self.members.items() if m.token == token and m.slot]
            case events.BackendsWanted(peer):
                if self.stopping_since is not None:
                    return [TellPeer(peer, control.Exiting(self._pid))]
                self._inquirers.add(peer)
                self._software_wanted = True
            case events.PeerLeft(peer):
                self._inquirers.discard(peer)
                return self._revoke(self.members.pop(peer, None))
            case events.StopWanted():
                return self._stop(now)
            case events.Tick():
                return self._tick(now)
        return []

    def _add_adapters(self, survey: control.Survey) -> None:
        self._survey = survey
        numbers: Counter[str] = Counter()
        for position, name, software in survey.adapters:
            backend = "software" if software else "gpu"
            slot = Slot(
                f"{backend}{numbers[backend]}", backend, position, name, "dormant" if software else "waiting"
            )
            self.slots[slot.name] = slot
            numbers[backend] += 1

    def _admit(self, peer: bytes, hello: control.Hello, token: bytes) -> list[Action]:
        if self.stopping_since is not None:
            return [TellPeer(peer, control.Exiting(self._pid))]
        if (failure := _flaw(hello)) is not None:
            return [TellPeer(peer, control.Refused(failure))]
        limits = (hello.terms.memory_limit, self.policy.client_memory_limit)
        terms = hello.terms._replace(
            memory_limit=min((limit for limit in limits if limit is not None), default=None),
            weight=min(max(hello.terms.weight, _MIN_WEIGHT), self.policy.max_weight),
        )
        member = Member(hello._replace(terms=terms), token)
        previous = self.members.get(peer)
        if previous is not None:
            member.blamed, member.last_token = previous.blamed, previous.token
        self.members[peer] = member
        self._software_wanted |= hello.backend == "software"
        return self._revoke(previous)

    def _answer_waiting(self) -> list[Action]:
        actions: list[Action] = []
        slots = list(self.slots.values())
        if self._inquirers and (rows := placement.availability(slots, self._survey)) is not None:
            actions += [TellPeer(peer, control.Backends(rows)) for peer in self._inquirers]
            self._inquirers.clear()
        for peer, member in [(p, m) for p, m in self.members.items() if m.waiting and m.slot is None]:
            match placement.place(member.hello.backend, member.hello.require, slots, self._survey, self._load()):
                case placement.Placed(slot, fallback):
                    # The client hears only once the worker knows its token, so it never arrives too early.
                    member.slot, member.fallback = slot, fallback
                    actions.append(TellWorker(slot.name, control.Grant(member.token, member.hello.terms)))
                case placement.Rejected(message):
                    member.waiting = False
                    actions.append(TellPeer(peer, control.Refused(Failure("BackendUnavailable", message))))
        return actions

    def _lease(self, peer: bytes, member: Member) -> Action:
        slot = member.slot
        assert slot is not None and slot.pid is not None and slot.capabilities is not None
        lease = control.Lease(
            token=member.token,
            address=slot.address,
            pid=slot.pid,
            backend=slot.backend,
            capabilities=slot.capabilities,
            store=self._store_address,
            fallback=member.fallback,
            blamed=member.blamed,
        )
        member.waiting = member.blamed = False
        return TellPeer(peer, lease)

    def _revoke(self, member: Member | None) -> list[Action]:
        if member is None or member.slot is None:
            return []
        return [TellWorker(member.slot.name, control.Revoke(member.token))]

    def _stop(self, now: float) -> list[Action]:
        """The first request lets workers finish what they have accepted. A second does not."""
        patient = self.stopping_since is None
        self.stopping_since = now if self.stopping_since is None else self.stopping_since
        actions: list[Action] = [TellPeer(peer, control.Exiting(self._pid)) for peer in self._waiting_peers()]
        for slot in self._running():
            if patient and slot.state == "ready":
                actions.append(TellWorker(slot.name, control.Drain()))
            else:
                actions.append(KillWorker(slot.name, "was stopped with the pool"))
        return actions

    def _tick(self, now: float) -> list[Action]:
        policy = self.policy
        if self.stopping_since is None:
            if policy.idle_exit is not None and now - self._busy_at >= policy.idle_exit:
                return self._stop(now)
        elif now - self.stopping_since >= policy.stop_timeout:
            return self._stop(now)
        # Those who wait for a worker to start can then tell a slow pool from a frozen one.
        actions: list[Action] = [TellPeer(peer, control.Check()) for peer in self._waiting_peers()]
        for slot in self._running():
            slot.ticks += 1
            if slot.state == "starting" and slot.ticks > policy.start_timeout:
                actions.append(KillWorker(slot.name, f"did not start within {policy.start_timeout:g} s"))
            elif slot.state == "ready" and slot.ticks > policy.stuck_timeout:
                actions.append(KillWorker(slot.name, f"did not answer for {policy.stuck_timeout:g} s"))
            elif slot.state == "ready":
                actions.append(TellWorker(slot.name, control.Check()))
        return actions

    def _waiting_peers(self) -> list[bytes]:
        return [*self._inquirers, *(peer for peer, member in self.members.items() if member.waiting)]

    def _running(self) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.state in ("starting", "ready")]

    def _load(self) -> Counter[str]:
        return Counter(member.slot.name for member in self.members.values() if member.slot is not None)


def _flaw(hello: control.Hello) -> Failure | None:
    if hello.version != VERSION:
        return Failure(
            "BackendUnavailable",
            f"the client speaks protocol version {hello.version}, and the pool speaks version {VERSION}. "
            "Install the same release of tensorbroker for both.",
        )
    terms = hello.terms
    if hello.backend not in ("auto", *control.BACKENDS):
        return Failure("ValueError", f"unknown backend {hello.backend!r:.40}")
    if not (isfinite(terms.weight) and terms.weight > 0):
        return Failure("ValueError", f"weight must be a positive number, not {terms.weight}")
    return None
