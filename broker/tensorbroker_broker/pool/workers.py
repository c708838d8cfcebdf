"""A place for one worker, through its starts and deaths."""

from dataclasses import dataclass, field
from typing import Literal

from tensorbroker_protocol.messages.control import Capabilities, Obstacle
from tensorbroker_protocol.messages.status import Usage

# A worker that lasted this long did not die of whatever killed the one before it.
_SETTLED_SECONDS = 10
_MAX_CRASH_DELAY = 2.0
_MAX_FAILED_START_DELAY = 60.0
# A worker that was held up answers several checks at once, which would make any rate wild.
_MIN_USAGE_SECONDS = 0.5


@dataclass
class Worker:
    name: str
    backend: str
    adapter: int | None = None
    adapter_name: str = "NumPy"
    fallback: int | None = None  # the adapter to take if its own has never started
    passed_over: Obstacle | None = None  # why a better engine does not serve
    host: bytes | None = None  # the peer that runs it, unless the broker does
    founding: bool = True  # it has been there since the pool's start
    # dormant: not wanted yet. waiting: dead, and due to start again.
    state: Literal["dormant", "starting", "ready", "waiting"] = "dormant"
    obstacle: Obstacle | None = None  # set while it cannot start
    capabilities: Capabilities | None = None
    pid: int | None = None
    address: str = ""
    key: bytes | None = None
    peers: set[bytes] = field(default_factory=set)  # of the clients that are placed on it
    usage: Usage = field(default_factory=Usage)
    earlier_usage: Usage = field(default_factory=Usage)
    usage_seconds: float = 0.0  # between those two
    heard_at: float = 0.0
    last_exit: str = ""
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
        return self.state in ("starting", "ready")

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

    def exited(self, how: str, now: float, hung: bool) -> None:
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
        self.pid, self.address, self.last_exit = None, "", how
        self.usage = self.earlier_usage = Usage()


def _doubling(failures: int) -> float:
    return 0.0 if failures < 2 else 0.125 * 2.0 ** min(failures - 2, 16)
