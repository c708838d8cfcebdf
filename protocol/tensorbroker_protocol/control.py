"""What the broker says to clients, workers and the command line, and they to it. No tensor passes here."""

from typing import NamedTuple

from tensorbroker_protocol.codec import Codec
from tensorbroker_protocol.errors import Failure

BACKENDS = ("gpu", "software", "cpu")


class Limit(NamedTuple):
    name: str
    value: int


class Capabilities(NamedTuple):
    adapter: str
    features: tuple[str, ...]
    limits: tuple[Limit, ...]


class Obstacle(NamedTuple):
    """Why a backend cannot be used, and what to do about it."""

    reason: str
    remedy: str


class Adapter(NamedTuple):
    """`position` is the adapter's place in wgpu's list, which tells identical cards apart."""

    position: int
    name: str
    software: bool


class Survey(NamedTuple):
    """What the probe process prints."""

    adapters: tuple[Adapter, ...]
    obstacle: Obstacle | None


class Terms(NamedTuple):
    """How a worker treats one client."""

    op_fallback: bool = True
    host_threshold: int = 1000
    memory_limit: int | None = None
    weight: float = 1.0


class Usage(NamedTuple):
    """One worker's load."""

    tensors: int = 0
    bytes: int = 0
    device_bytes: int = 0
    pooled_bytes: int = 0
    published_bytes: int = 0
    memory_limit: int = 0


# From clients and the command line.


class Hello(NamedTuple):
    """`client` stays the same when a process asks for another lease. `process` is linux.process_key()."""

    version: int
    client: bytes
    pid: int
    process: str
    backend: str
    require: tuple[str, ...]
    terms: Terms


class Goodbye(NamedTuple):
    pass


class ListBackends(NamedTuple):
    pass


class GetStatus(NamedTuple):
    pass


class Stop(NamedTuple):
    pass


# To clients and the command line.


class Lease(NamedTuple):
    """`fallback` says why "auto" got no GPU. `blamed`: this client's isolated work killed its last worker."""

    token: bytes
    address: str
    pid: int
    backend: str
    capabilities: Capabilities
    store: str
    fallback: str | None
    blamed: bool


class Refused(NamedTuple):
    failure: Failure


class Exiting(NamedTuple):
    pid: int


class Availability(NamedTuple):
    name: str
    capabilities: Capabilities | None
    obstacle: Obstacle | None


class Backends(NamedTuple):
    backends: tuple[Availability, ...]


class WorkerStatus(NamedTuple):
    name: str
    backend: str
    adapter: str
    state: str
    pid: int | None
    clients: int
    restarts: int
    usage: Usage


class ClientStatus(NamedTuple):
    pid: int
    worker: str
    weight: float
    memory_limit: int | None


class Status(NamedTuple):
    pid: int
    workers: tuple[WorkerStatus, ...]
    clients: tuple[ClientStatus, ...]


# Between broker and worker. The broker also sends Check to a client whose connection is in doubt.


class Register(NamedTuple):
    """The worker has computed a known answer. `secret` is what the broker started it with."""

    secret: str
    address: str
    capabilities: Capabilities


class Grant(NamedTuple):
    token: bytes
    terms: Terms


class Granted(NamedTuple):
    token: bytes


class Revoke(NamedTuple):
    token: bytes


class Check(NamedTuple):
    pass


class Alive(NamedTuple):
    usage: Usage


class Drain(NamedTuple):
    """Finish the work already accepted, then exit."""


TO_BROKER = Codec({1: Hello, 2: Goodbye, 3: ListBackends, 4: GetStatus, 5: Stop, 6: Register, 7: Granted, 8: Alive})
FROM_BROKER = Codec(
    {1: Lease, 2: Refused, 3: Exiting, 4: Backends, 5: Status, 6: Grant, 7: Revoke, 8: Check, 9: Drain}
)
