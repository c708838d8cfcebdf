"""What the pool's state is told, and what it asks to have done. A peer is one connection to the broker."""

from typing import Any, NamedTuple

from tensorbroker_protocol.messages.control import Capabilities, Hello, Join, Principal, Survey, Usage


class Surveyed(NamedTuple):
    survey: Survey


class WorkerReady(NamedTuple):
    worker: str
    pid: int
    address: str
    capabilities: Capabilities
    key: bytes | None = None


class WorkerHeard(NamedTuple):
    worker: str
    usage: Usage


class WorkerExited(NamedTuple):
    """`running` is the token of the client whose work had the worker to itself, if that may have killed it."""

    worker: str
    how: str
    running: bytes | None = None


class LeaseTaken(NamedTuple):
    token: bytes


class LeaseWanted(NamedTuple):
    """`token` is fresh, and is the lease's if one is given."""

    peer: bytes
    hello: Hello
    token: bytes
    principal: Principal | None = None
    host: str | None = None


class HostJoined(NamedTuple):
    peer: bytes
    join: Join


class HostHeard(NamedTuple):
    peer: bytes


class BackendsWanted(NamedTuple):
    peer: bytes


class PeerLeft(NamedTuple):
    peer: bytes


class StopWanted(NamedTuple):
    pass


class Tick(NamedTuple):
    """Comes once a second."""


Event = (
    Surveyed
    | WorkerReady
    | WorkerHeard
    | WorkerExited
    | LeaseTaken
    | LeaseWanted
    | HostJoined
    | HostHeard
    | BackendsWanted
    | PeerLeft
    | StopWanted
    | Tick
)


class StartWorker(NamedTuple):
    worker: str
    adapter: int | None


class KillWorker(NamedTuple):
    worker: str
    why: str


class DropHost(NamedTuple):
    """Forget a host's workers."""

    workers: tuple[str, ...]
    why: str


class TellWorker(NamedTuple):
    worker: str
    record: Any


class TellPeer(NamedTuple):
    peer: bytes
    record: Any


Action = StartWorker | KillWorker | DropHost | TellWorker | TellPeer
