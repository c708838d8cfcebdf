"""What the broker says to clients, workers and the command line, and they to it. No tensor passes here."""

from typing import Any, NamedTuple

from tensorbroker_protocol.codec import Codec, unpack
from tensorbroker_protocol.errors import BackendUnavailable, Failure, ProtocolError
from tensorbroker_protocol.messages.status import Status
from tensorbroker_protocol.messages.status import Usage as Usage
from tensorbroker_protocol.records import Record
from tensorbroker_protocol.version import VERSION, mismatch, reworded

BACKENDS = ("gpu", "software", "cpu")
ENGINE_CHOICES = ("auto", "wgpu", "torch")
OR_TORCH = 'For an NVIDIA card, PyTorch can serve instead: pip install "tensorbroker[torch]".'
TOKEN_BYTES = 16
MAX_REQUEST_BYTES = 2**14
MAX_REPORT_BYTES = 2**23  # from a registered worker, whose Usage lists its clients
MAX_LEASES = 32  # that a client is advised to take
MOVABLE_BYTES = 2**20  # a client that holds more stays on its worker


class Limit(NamedTuple):
    name: str
    value: int


class Capabilities(Record):
    adapter: str
    features: tuple[str, ...]
    limits: tuple[Limit, ...]
    engine: str


class Obstacle(Record):
    """Why a backend cannot be used, and what to do about it."""

    reason: str
    remedy: str


class Adapter(Record):
    """`position` is its place in the probe's list. `hidden` says why it is used only if it is asked for.

    `fallback` is the position of the same card under another engine, which serves if this one cannot start.
    `passed_over` says why a better engine that is installed does not have it.
    """

    position: int
    name: str
    software: bool
    uuid: str = ""
    hidden: str = ""
    engine: str = "wgpu"
    vendor: int = 0
    integrated: bool = False
    fallback: int | None = None
    passed_over: Obstacle | None = None

    @property
    def identity(self) -> str:
        """What a worker finds it by, however the list has changed. Metal tells no UUIDs."""
        return self.uuid or f"{self.name} at {self.position}"


class Survey(Record):
    """What the probe process prints."""

    adapters: tuple[Adapter, ...]
    obstacle: Obstacle | None


class Terms(Record):
    """How a worker treats one client."""

    op_fallback: bool = True
    host_threshold: int = 1000
    memory_limit: int | None = None
    weight: float = 1.0


class Principal(Record):
    """A public key, and what all of its clients together get of one worker."""

    key: bytes
    name: str
    memory_limit: int | None = None
    weight: float = 1.0


# From clients and the command line. Whatever can open a conversation has the version as its first field.


class Hello(Record):
    """`client` stays the same when a process asks for another lease. `process` is linux.process_key().

    `program` is only shown to whoever watches the pool. One that `takes_advice` is sent Advice, unasked.
    For a further lease, `beside` is the `client` of the first, and the broker prefers a worker that has neither.
    It passes over the addresses that are `unreachable`, unless no other worker fits.
    """

    version: int
    client: bytes
    pid: int
    process: str
    backend: str
    require: tuple[str, ...]
    terms: Terms
    program: str = ""
    takes_advice: bool = False
    beside: bytes | None = None
    unreachable: tuple[str, ...] = ()


class Goodbye(Record):
    pass


class ListBackends(Record):
    version: int = VERSION


class GetStatus(Record):
    version: int = VERSION


class Stop(Record):
    version: int = VERSION


class GiveWay(Record):
    """Stop, if a client started this pool on demand. An operator's pool wants its address."""


# To clients and the command line.


class Lease(Record):
    """`fallback` says why "auto" got no GPU. `blamed`: this client's isolated work killed its last worker.

    `key` is the worker's public key; the store has the broker's. The host "*" in an address is the broker's.
    `memory_limit` is the lower of the client's and its key's. `by_operator`: no client started this pool on demand.
    `workers` is how many of this backend fit the client, up to MAX_LEASES. `blamed_stream` is the number of its
    last isolated stream that killed a worker.
    """

    token: bytes
    address: str
    pid: int
    backend: str
    capabilities: Capabilities
    store: str
    fallback: str | None
    blamed: bool
    key: bytes | None
    memory_limit: int | None
    by_operator: bool
    workers: int = 1
    blamed_stream: int | None = None


class Advice(Record):
    """The number of `workers`, as in Lease. With `move`, another Hello would get a worker with less load."""

    workers: int
    move: bool = False


class Refused(Record):
    failure: Failure

    def exception(self) -> Exception:
        return reworded(self.failure).exception()


class Exiting(Record):
    pid: int


class Availability(Record):
    name: str
    capabilities: Capabilities | None
    obstacle: Obstacle | None


class Backends(Record):
    backends: tuple[Availability, ...]


# Between broker and worker. The broker also sends Check to a client whose connection is in doubt.


class Register(Record):
    """The worker has computed a known answer. `secret` is what the broker started it with."""

    secret: str
    address: str
    capabilities: Capabilities
    pid: int
    key: bytes | None


class Grant(Record):
    token: bytes
    terms: Terms
    principal: Principal | None = None


class Granted(Record):
    token: bytes


class Revoke(Record):
    token: bytes


class Check(Record):
    pass


class Alive(Record):
    usage: Usage


class Drain(Record):
    """Finish the work already accepted, then exit."""


# Between the broker and `tensorbroker worker`, which starts and kills workers for it on another host.


class Join(Record):
    """It offers a worker on each of these adapters, and `cpu_workers` more."""

    version: int
    host: str
    adapters: tuple[Adapter, ...]
    cpu_workers: int


class Joined(Record):
    """After `timeout` seconds of silence, each end gives the other up."""

    store: str
    timeout: float


class Start(Record):
    worker: str
    adapter: int | None
    secret: str


class Started(Record):
    """The worker has registered."""

    worker: str
    address: str


class Kill(Record):
    worker: str
    why: str


class Exited(Record):
    """`running` is the token of the client whose work had the worker to itself, if that may have killed it.

    If that work was a stream, its number follows in 8 bytes, little-endian.
    """

    worker: str
    how: str
    running: bytes | None


def running_stream(token: bytes, stream: int) -> bytes:
    return token + (stream % 2**64).to_bytes(8, "little")


def split_running(running: bytes) -> tuple[bytes, int | None]:
    """The token, and the stream's number."""
    token, number = running[:TOKEN_BYTES], running[TOKEN_BYTES:][:8]
    return token, int.from_bytes(number, "little") if number else None


class Present(Record):
    """The answer to Check."""


_REQUESTS: dict[int, type] = {
    1: Hello,
    2: Goodbye,
    3: ListBackends,
    4: GetStatus,
    5: Stop,
    6: Register,
    7: Granted,
    8: Alive,
    9: Join,
    10: Exited,
    11: Present,
    12: GiveWay,
}
_OPENING_TAGS = [tag for tag, record in _REQUESTS.items() if record in (Hello, ListBackends, GetStatus, Stop, Join)]
TO_BROKER = Codec(_REQUESTS)
FROM_BROKER = Codec(
    {
        1: Lease,
        2: Refused,
        3: Exiting,
        4: Backends,
        5: Status,
        6: Grant,
        7: Revoke,
        8: Check,
        9: Drain,
        10: Joined,
        11: Start,
        12: Started,
        13: Kill,
        14: Advice,
    }
)


def read_request(data: bytes, limit: int = MAX_REQUEST_BYTES) -> Any:
    """The one record of a message to the broker."""
    if len(data) > limit:
        raise ProtocolError(f"a message to the broker holds at most {limit} bytes, not {len(data)}")
    # The version is read first, since the rest of another version's record may have any form.
    match unpack(data):
        case [[tag, [int(version), *_]], *_] if tag in _OPENING_TAGS and version != VERSION:
            raise BackendUnavailable(mismatch(version, VERSION))
    records = TO_BROKER.decode(data)
    if len(records) != 1:
        raise ProtocolError("the broker takes one record at a time")
    return records[0]
