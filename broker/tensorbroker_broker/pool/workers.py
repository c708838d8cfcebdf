"""A place for one worker, through its starts and deaths."""

from dataclasses import dataclass, field
from typing import Literal

from tensorbroker_broker.pool import rates
from tensorbroker_protocol.messages.control import Capabilities, Obstacle
from tensorbroker_protocol.messages.status import LeaseUsage, Usage

# A worker that lasted this long did not die of whatever killed the one before it.
_SETTLED_SECONDS = 10
_MAX_CRASH_DELAY = 2.0
_MAX_FAILED_START_DELAY = 60.0
# A worker that was held up answers several checks at once, which would make any rate wild.
_MIN_USAGE_SECONDS = 0.5
# A client at work counts for at least the first of these, and one that no report has shown yet for the second.
_LEAST_DEMAND = 1 / 64
_NEWCOMER_DEMAND = 1 / 16
_LOAD_STEP = 1 / 4  # smaller differences are noise, and the number of clients then decides
_UNUSED = LeaseUsage(b"")


@dataclass(eq=False)
class Worker:
    name: str
    backend: str
    adapter: int | None = None
    adapter_name: str = "NumPy"
    fallback: int | None = None  # the adapter to take if its own has never started
    passed_over: Obstacle | None = None  # why a better engine does not serve
    host: bytes | None = None  # the peer that runs it, unless the broker does
    founding: bool = True  # it has been there since the pool's start
    # dormant: not wanted yet. waiting: dead, and due to start again. retiring: on its way to dormant.
    state: Literal["dormant", "starting", "ready", "waiting", "retiring"] = "dormant"
    on_trial: bool = False  # it is started only to tell an inquirer what it can do
    obstacle: Obstacle | None = None  # set while it cannot start
    capabilities: Capabilities | None = None
    pid: int | None = None
    address: str = ""
    key: bytes | None = None
    peers: set[bytes] = field(default_factory=set)  # of the clients that are placed on it
    newcomers: set[bytes] = field(default_factory=set)  # those of them who came after its last report
    load: float = 0.0  # the mean number of clients that it computes for or keeps waiting
    demands: dict[bytes, float] = field(default_factory=dict)  # the part of that of each lease at work
    usage: Usage = field(default_factory=Usage)
    earlier_usage: Usage = field(default_factory=Usage)
    usage_seconds: float = 0.0  # between those two
    heard_at: float = 0.0
    past: Usage = field(default_factory=Usage)  # the counts of its earlier lives
    last_exit: str = ""
    exited_at: float | None = None
    ticks: int = 0  # since it was started or last heard; ticks, so that a suspended machine kills no one
    ready_at: float = 0.0
    due: float = 0.0
    restarts: int = 0
    crashes: int = 0
    failed_starts: int = 0

    @property
    def coming(self) -> bool:
        """Is it worth waiting for?"""
        return self.state != "ready" and self.obstacle is None

    @property
    def running(self) -> bool:
        return self.state in ("starting", "ready", "retiring")

    @property
    def rank(self) -> tuple[int, int, int]:
        """A new client goes where this is lowest."""
        load = self.load + len(self.newcomers) * _NEWCOMER_DEMAND
        return int(load / _LOAD_STEP), len(self.peers), self.usage.bytes

    def ready(self, pid: int, address: str, capabilities: Capabilities, key: bytes | None, now: float) -> None:
        self.state, self.obstacle, self.ticks, self.ready_at = "ready", None, 0, now
        self.pid, self.address, self.capabilities, self.key = pid, address, capabilities, key
        self.heard_at = now
        if self.adapter is None and capabilities.engine == "torch":
            self.adapter_name = "PyTorch"

    def heard(self, usage: Usage, now: float) -> None:
        if now - self.heard_at >= _MIN_USAGE_SECONDS:
            self.earlier_usage, self.usage_seconds = self.usage, 0.0
        self.usage_seconds += now - self.heard_at
        self.usage, self.heard_at, self.ticks = usage, now, 0
        self.demands = _demands(self.earlier_usage, usage, self.usage_seconds)
        self.load = sum(self.demands.values())
        self.newcomers.clear()

    def lose(self, peer: bytes, token: bytes) -> None:
        """A client has left."""
        self.peers.discard(peer)
        self.newcomers.discard(peer)
        self.load = max(0.0, self.load - self.demands.pop(token, 0.0))

    def exited(self, how: str, now: float, hung: bool) -> None:
        if self.state == "retiring":
            self.state, self.pid, self.address, self.due, self.restarts = "dormant", None, "", 0.0, 0
            return
        if self.state == "ready":
            self.crashes = 1 if now - self.ready_at > _SETTLED_SECONDS else self.crashes + 1
            self.failed_starts = 0
            delay = min(_MAX_CRASH_DELAY, _doubling(self.crashes))
        else:
            self.failed_starts += 1
            delay = min(_MAX_FAILED_START_DELAY, _doubling(self.failed_starts + 1) * 2)
            # It may have been killed, so it gets a second try before its clients are sent elsewhere.
            has_failed = self.failed_starts > 1 or (hung and self.capabilities is None)
            if has_failed and self.capabilities is None and self.fallback is not None:
                self.adapter, self.fallback, self.failed_starts, delay = self.fallback, None, 0, 0.0
                self.passed_over = Obstacle(
                    f"PyTorch failed its self-test on {self.adapter_name}, where its worker {how}",
                    "Mend that and start the pool again, or skip the attempt with --engine wgpu.",
                )
            elif has_failed:
                self.obstacle = Obstacle(
                    f"the worker for {self.adapter_name} {how}",
                    "Check the host's free memory, and that NumPy works in the pool's Python."
                    if self.adapter is None
                    else "Update the card's driver, and check that it has free memory.",
                )
        self.state, self.due = "waiting", now + delay
        self.pid, self.address, self.last_exit, self.exited_at = None, "", how, now
        self.past = rates.carried_over(self.past, self.usage)
        self.usage = self.earlier_usage = Usage()
        self.load, self.demands = 0.0, {}


def _demands(before: Usage, after: Usage, seconds: float) -> dict[bytes, float]:
    """The worker's load, divided among its leases by their time on it."""
    if seconds <= 0:
        return {}
    earlier = {lease.token: lease for lease in before.leases}
    times = {
        lease.token: lease.busy_seconds - old.busy_seconds
        for lease in after.leases
        for old in [earlier.get(lease.token, _UNUSED)]
        if lease.requests > old.requests or lease.busy_seconds > old.busy_seconds
    }
    # Shares are fair, so a client with a long queue of its own is no more in the way than one with a single call.
    waiting = min((after.queue_seconds - before.queue_seconds) / seconds, len(times) - 1)
    load, total = (after.busy_seconds - before.busy_seconds) / seconds + waiting, sum(times.values())
    return {token: max(_LEAST_DEMAND, load * time / total if total else 0) for token, time in times.items()}


def _doubling(failures: int) -> float:
    return 0.0 if failures < 2 else 0.125 * 2.0 ** min(failures - 2, 16)
