"""The pool's decisions. It takes an event and the time, returns actions, and does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from math import inf

from tensorbroker_broker.pool import balance, devices, events, placement, report
from tensorbroker_broker.pool.events import Action, DropHost, Event, KillWorker, StartWorker, TellPeer, TellWorker
from tensorbroker_broker.pool.members import Member, Members, Wish
from tensorbroker_broker.pool.policy import Policy
from tensorbroker_broker.pool.workers import Worker
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.messages import control
from tensorbroker_protocol.messages.status import Status

_REMEMBERED_WISHES = 256
_PROGRAM_CHARACTERS = 128
_ADVICE_SECONDS = 0.25  # advice looks at every client, and many workers may start or die at once
_TRIAL_SECONDS = 5  # in which whoever asked for the backends may come to use one


@dataclass
class Host:
    """A `tensorbroker worker` command that has joined."""

    name: str
    workers: list[Worker]
    ticks: int = 0  # since it was last heard


class Pool:
    def __init__(self, policy: Policy, pid: int, store_address: str, now: float) -> None:
        self.policy = policy
        self.workers: dict[str, Worker] = {}
        self.hosts: dict[bytes, Host] = {}
        self.members = Members()
        self.stopping_since: float | None = None
        self._pid = pid
        self._store_address = store_address
        self._survey: control.Survey | None = None
        self._inquirers: set[bytes] = set()
        self._software_wanted = False
        self._busy_at = self._now = now
        self._gathered_at = now + policy.join_grace
        self._next_start = inf
        self._advised_at = self._balanced_at = -inf
        # What each wish can have. It holds until a worker changes its state, or the next tick.
        self._offers: Cache[Wish, placement.Offer | placement.Rejected | None] = Cache(_REMEMBERED_WISHES)
        for _ in range(policy.cpu_workers):
            self._add_worker("", None)

    @property
    def finished(self) -> bool:
        return self.stopping_since is not None and not self._running()

    def handle(self, event: Event, now: float) -> list[Action]:
        self._now = now
        if self.members.by_peer or self._inquirers:
            self._busy_at = now
        actions = self._react(event, now)
        if self.stopping_since is None:
            actions += self.start_due(now)
            if not isinstance(event, events.WorkerHeard | events.HostHeard):
                actions += self._answer_waiting(now)
            if isinstance(event, events.Tick | events.WorkerReady | events.WorkerExited):
                actions += self._advise(now)
            if isinstance(event, events.Tick):
                actions += self._balance(now)
        return actions

    def start_due(self, now: float) -> list[Action]:
        if now < self.next_start():
            return []
        actions: list[Action] = []
        self._next_start = inf
        for worker in self.workers.values():
            if worker.state == "waiting" and worker.due <= now:
                worker.restarts += worker.due > 0
                worker.state, worker.ticks = "starting", 0
                actions.append(StartWorker(worker.name, worker.adapter))
            elif worker.state == "waiting":
                self._next_start = min(self._next_start, worker.due)
        self._offers.clear()
        return actions

    def next_start(self) -> float:
        return self._next_start if self.stopping_since is None else inf

    def status(self) -> Status:
        workers = self.workers.values()
        return Status(
            pid=self._pid,
            workers=tuple(report.workers(workers, self._now)),
            clients=tuple(report.clients(workers, self.members.by_peer.values())),
            backends=tuple(report.backends(workers, self._survey)),
            published=(),  # the server knows these two
            uptime_seconds=0.0,
            stopping=self.stopping_since is not None,
        )

    def _react(self, event: Event, now: float) -> list[Action]:
        match event:
            case events.WorkerHeard(name, usage):
                self.workers[name].heard(usage, now)
                self._relieved(self.workers[name])
            case events.HostHeard(peer):
                if peer not in self.hosts:
                    return [TellPeer(peer, control.Exiting(self._pid))]
                self.hosts[peer].ticks = 0
            case events.LeaseWanted():
                return self._admit(event, now)
            case events.LeaseTaken(token):
                member = self.members.by_token.get(token)
                if member is not None and member.grant.token == token and member.worker is not None:
                    return [self._lease(member, member.worker)]
            case events.PeerLeft(peer):
                self._inquirers.discard(peer)
                return self._drop_host(peer, "has left") + self._dismiss(self.members.by_peer.get(peer))
            case events.Surveyed(survey):
                self._survey = devices.narrowed(self.policy.devices, survey)
                self._offers.clear()
                for adapter in self._survey.adapters:
                    self._add_worker("", adapter)
            case events.HostJoined(peer, join):
                return self._join(peer, join, now)
            case events.WorkerReady(name, pid, address, capabilities, key):
                worker = self.workers[name]
                worker.ready(pid, address, capabilities, key, now)
                self._offers.clear()
                told = [] if worker.host is None else [TellPeer(worker.host, control.Started(name, address))]
                return [TellWorker(name, control.Check()), *told]
            case events.WorkerExited(name, how, running):
                self.workers[name].exited(how, now, hung=self.workers[name].ticks > self.policy.start_timeout)
                self._wake_or_rest(self.workers[name])
                self.members.vacate(self.workers[name])
                token, stream = control.split_running(running or b"")
                if (culprit := self.members.by_token.get(token)) is not None:
                    culprit.blamed, culprit.blamed_stream = stream is None, stream
            case events.BackendsWanted(peer):
                if self.stopping_since is not None:
                    return [TellPeer(peer, control.Exiting(self._pid))]
                self._inquirers.add(peer)
                self._wake_software()
            case events.StopWanted():
                return self._stop(now)
            case events.Tick():
                self._offers.clear()
                return self._tick(now)
        return []

    # Workers.

    def _add_worker(self, prefix: str, adapter: control.Adapter | None, host: bytes | None = None) -> Worker:
        backend = "cpu" if adapter is None else "software" if adapter.software else "gpu"
        name = next(name for n in count() if (name := f"{prefix}{backend}{n}") not in self.workers)
        worker = self.workers[name] = Worker(name, backend, host=host)
        if adapter is not None:
            worker.adapter, worker.adapter_name = adapter.position, adapter.name
            worker.fallback, worker.passed_over = adapter.fallback, adapter.passed_over
        worker.on_trial = backend == "software" and host is None and not self._software_wanted
        self._wake_or_rest(worker)
        return worker

    def _schedule(self, worker: Worker) -> None:
        worker.state = "waiting"
        self._next_start = min(self._next_start, worker.due)
        self._offers.clear()

    def _wake_or_rest(self, worker: Worker) -> None:
        if worker.state != "dormant" or not worker.on_trial or self._inquirers:
            self._schedule(worker)

    def _wake_software(self) -> None:
        for worker in [worker for worker in self.workers.values() if worker.on_trial]:
            worker.on_trial = not self._software_wanted
            if worker.state == "dormant":
                self._schedule(worker)

    def _join(self, peer: bytes, join: control.Join, now: float) -> list[Action]:
        if self.stopping_since is not None:
            return [TellPeer(peer, control.Exiting(self._pid))]
        if peer in self.hosts:
            return self._drop_host(peer, "joined twice on one connection")
        if (failure := self.policy.join_flaw(join, len(self.workers))) is not None:
            return [TellPeer(peer, control.Refused(failure))]
        adapters = [*join.adapters, *[None] * join.cpu_workers]
        self.hosts[peer] = host = Host(join.host, [self._add_worker(f"{join.host}/", a, peer) for a in adapters])
        for worker in host.workers:
            worker.founding = now < self._gathered_at
        return [TellPeer(peer, control.Joined(self._store_address, self.policy.stuck_timeout))]

    def _drop_host(self, peer: bytes, why: str) -> list[Action]:
        if (host := self.hosts.pop(peer, None)) is None:
            return []
        for worker in host.workers:
            self.members.vacate(self.workers.pop(worker.name))
        self._offers.clear()
        names = tuple(worker.name for worker in host.workers)
        return [DropHost(names, f"host {host.name} {why}"), TellPeer(peer, control.Exiting(self._pid))]

    # Clients.

    def _admit(self, wanted: events.LeaseWanted, now: float) -> list[Action]:
        peer, hello, token, principal, host = wanted
        if self.stopping_since is not None:
            return [TellPeer(peer, control.Exiting(self._pid))]
        members = self.members
        key = b"" if principal is None else principal.key
        identity, family = (key, hello.client), (key, hello.client if hello.beside is None else hello.beside)
        # After a cut link a client comes back on a new connection, while its old one still seems open.
        previous = members.by_identity.get(identity) or members.by_peer.get(peer)
        further = members.further - (previous is not None and previous.is_further)
        clients = len(members.by_peer) - (previous is not None) - further
        if (failure := self.policy.hello_flaw(hello, clients, further)) is not None:
            return [TellPeer(peer, control.Refused(failure))]
        grant = self.policy.grant(token, hello.terms, principal)
        wish = Wish(hello.backend, hello.require)
        member = Member(peer, identity, hello.pid, host, wish, grant, hello.program[:_PROGRAM_CHARACTERS], family)
        member.takes_advice, member.unreachable = hello.takes_advice, hello.unreachable
        if previous is not None:
            member.blamed, member.last_token = previous.blamed, previous.grant.token
            member.blamed_stream, member.asked_to_move = previous.blamed_stream, previous.asked_to_move
            # Only the first hello goes there, since a second may mean that the client could not reach it.
            if previous.worker is not previous.destination and now < member.asked_to_move + balance.ROUND_SECONDS:
                member.destination = previous.destination
        actions = self._dismiss(previous) + self._dismiss(members.by_peer.get(peer))
        members.add(member)
        if hello.backend == "software" and not self._software_wanted:
            self._software_wanted = True
            self._wake_software()
        return actions

    def _answer_waiting(self, now: float) -> list[Action]:
        actions: list[Action] = []
        gathered = now >= self._gathered_at
        if self._inquirers and gathered and (rows := placement.availability(self.workers.values(), self._survey)):
            actions += [TellPeer(peer, control.Backends(rows)) for peer in self._inquirers]
            self._inquirers.clear()
        members = self.members
        for wish in list(members.unplaced):
            match self._offer(wish):
                case placement.Offer() as offer if gathered or offer.fallback is None:
                    for member in members.unplaced.pop(wish).values():
                        worker = offer.choose(member, members.workers_of(member))
                        members.place(member, worker, offer.fallback)
                        # The client hears only once the worker knows its token, so it never arrives too early.
                        actions.append(TellWorker(worker.name, member.grant))
                case placement.Rejected(message) if gathered:
                    for peer in members.unplaced.pop(wish):
                        del members.waiting[peer]
                        actions.append(TellPeer(peer, control.Refused(Failure("BackendUnavailable", message))))
        return actions

    def _offer(self, wish: Wish) -> placement.Offer | placement.Rejected | None:
        if wish not in self._offers:
            self._offers.put(wish, placement.offer(*wish, self.workers.values(), self._survey))
        return self._offers.get(wish)

    def _fitting(self, wish: Wish) -> Sequence[Worker]:
        return offer.workers if isinstance(offer := self._offer(wish), placement.Offer) else ()

    def _count_fitting(self, member: Member) -> int:
        return min(max(1, len(self._fitting(member.granted_wish))), control.MAX_LEASES)

    def _advise(self, now: float) -> list[Action]:
        """Tell the clients for whom the number of fitting workers has changed."""
        actions: list[Action] = []
        if now >= self._advised_at + _ADVICE_SECONDS:
            self._advised_at = now
            for member in self.members.by_peer.values():
                is_listening = member.takes_advice and member.told_workers and member.worker is not None
                if is_listening and (workers := self._count_fitting(member)) != member.told_workers:
                    member.told_workers = workers
                    actions.append(TellPeer(member.peer, control.Advice(workers)))
        return actions

    def _balance(self, now: float) -> list[Action]:
        actions: list[Action] = []
        if now >= self._balanced_at + balance.ROUND_SECONDS:
            self._balanced_at = now
            for member, worker in balance.moves(self.workers.values(), self.members, self._fitting, now):
                member.asked_to_move, member.destination = now, worker
                actions.append(TellPeer(member.peer, control.Advice(member.told_workers, move=True)))
        return actions

    def _lease(self, member: Member, worker: Worker) -> Action:
        assert worker.pid is not None and worker.capabilities is not None
        _, terms, principal = member.grant
        limits = (terms.memory_limit, principal.memory_limit if principal else None)
        member.told_workers = self._count_fitting(member)
        lease = control.Lease(
            token=member.grant.token,
            address=worker.address,
            pid=worker.pid,
            backend=worker.backend,
            capabilities=worker.capabilities,
            store=self._store_address,
            fallback=member.fallback,
            blamed=member.blamed,
            key=worker.key,
            memory_limit=min(filter(None, limits), default=None),
            by_operator=not self.policy.on_demand,
            workers=member.told_workers,
            blamed_stream=member.blamed_stream,
        )
        member.blamed = False
        self.members.waiting.pop(member.peer, None)
        return TellPeer(member.peer, lease)

    def _dismiss(self, member: Member | None) -> list[Action]:
        if member is None:
            return []
        self.members.remove(member)
        if member.worker is None:
            return []
        self._relieved(member.worker)
        return [TellWorker(member.worker.name, control.Revoke(member.grant.token))]

    def _relieved(self, worker: Worker) -> None:
        for offer in self._offers.values():
            if isinstance(offer, placement.Offer):
                offer.relieved(worker)

    # Time.

    def _stop(self, now: float) -> list[Action]:
        """The first request lets workers finish what they have accepted. A second does not."""
        gently = self.stopping_since is None
        self.stopping_since = now if self.stopping_since is None else self.stopping_since
        actions: list[Action] = [TellPeer(peer, control.Exiting(self._pid)) for peer in self._waiting_peers()]
        # A host kills its workers when the broker is gone, so there is no need to wait for one.
        for peer in [] if gently else list(self.hosts):
            actions += self._drop_host(peer, "was left behind")
        for worker in self._running():
            if gently and worker.state == "ready":
                actions.append(TellWorker(worker.name, control.Drain()))
            else:
                actions.append(KillWorker(worker.name, "was stopped with the pool"))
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
        silent = f"did not answer for {policy.stuck_timeout:g} s"
        for peer, host in list(self.hosts.items()):
            host.ticks += 1
            actions.append(TellPeer(peer, control.Check()))
            if host.ticks > policy.stuck_timeout:
                actions += self._drop_host(peer, silent)
        for worker in self._running():
            worker.ticks += 1
            if worker.state == "starting" and worker.ticks > policy.start_timeout:
                actions.append(KillWorker(worker.name, f"did not start within {policy.start_timeout:g} s"))
            elif worker.state == "ready" and worker.ticks > policy.stuck_timeout:
                actions.append(KillWorker(worker.name, silent))
            elif (
                worker.state == "ready"
                and worker.on_trial
                and now > worker.ready_at + _TRIAL_SECONDS
                and not self._inquirers
            ):
                worker.state = "retiring"
                actions.append(KillWorker(worker.name, "was not needed"))
            elif worker.state == "ready":
                actions.append(TellWorker(worker.name, control.Check()))
        return actions

    def _waiting_peers(self) -> list[bytes]:
        return [*self._inquirers, *self.members.waiting]

    def _running(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.running]
