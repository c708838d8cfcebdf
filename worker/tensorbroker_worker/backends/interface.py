"""All that the rest of the worker knows of a backend, and all that a backend knows of it.

An engine's folder has a module `backend`, with `survey() -> Survey` and `start(setup: Setup) -> Backend`.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeVar

from tensorbroker_protocol.messages.control import Capabilities, Obstacle
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_worker.backends.rows import Inputs
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.loop.tasks import Tasks
from tensorbroker_worker.loop.tracing import Trace

T = TypeVar("T")

# An idle worker gives its pooled buffers back to the driver, for the card's other users.
IDLE_SECONDS = 30
# The device could run the node, so this is no fallback.
BETTER_ON_HOST = Obstacle("", "")


class Setup(NamedTuple):
    tasks: Tasks
    adapter: str | None = None  # its identity, from the survey
    memory_limit: int | None = None
    checked: bool = False  # must kernels check their bounds? They must where users do not trust one another


class Lane(IntEnum):
    INLINE = 0  # tiny NumPy work, on the loop itself
    HOST = 1  # long NumPy work, one slice at a time on a thread
    DEVICE = 2
    MODELS = 3  # the streams on which a card runs models beside its other work
    ALONE = 4  # the whole worker, until `leave` is called
    LONG = 5  # one op that cannot be sliced, beside all else. A client has one at a time


class JobControl(Protocol):
    """One run's turns and accounts. `scheduling/lanes.py` says what each method does."""

    seconds: float
    dispatches: int
    compiles: int
    traces: Sequence[Trace]
    model: Hashable  # None for array work

    async def turn(self, lane: Lane) -> None: ...
    async def on_host(self, function: Callable[..., T], *arguments: Any) -> T: ...
    async def in_slices(self, advance: Callable[[], T | None]) -> T | None: ...
    async def at_length(
        self, name: str, function: Callable[[], T], stop: Callable[[], None] | None = None
    ) -> T: ...
    def least_served(self) -> float: ...
    def has_host_rivals(self) -> bool: ...
    def submitted(self) -> None: ...
    def charge(self, seconds: float) -> None: ...
    def check_op_time(self, name: str, seconds: float) -> None: ...
    def note(self, stage: str, name: str, start: float, end: float | None = None) -> None: ...
    def trial(self, trace: Trace) -> "JobControl": ...


class Buffer(Protocol):
    """One tensor's memory on a device."""

    size: int

    def release(self) -> None:
        """It may be called as soon as the last use is submitted."""


class Wanted(NamedTuple):
    """What becomes of a run's outputs, which are given by node."""

    fetch: Collection[int] = ()  # they are about to be read, so they may come back as arrays
    keep: Collection[int] | None = None  # if given, no other needs a buffer once it has an array
    into: Mapping[int, Array] = {}  # they may be put there


class Results(NamedTuple):
    """For each output, an array or a buffer or both. With a `release`, the arrays last until it is called."""

    arrays: Sequence[Array | None]
    buffers: Sequence[Buffer | None]
    release: Callable[[], None] | None = None


class Executable(ABC):
    """A subgraph, ready to run any number of times."""

    lane: Lane
    peak_bytes: int  # beside its inputs
    dispatches = 0
    code_bytes = 0  # of what was compiled for it, and lasts as long as it does

    @property
    def seconds(self) -> float | None:
        """What a run is expected to take, if earlier ones have told."""
        return None

    @abstractmethod
    async def run(self, job: JobControl, inputs: Inputs, scalars: bytes, wanted: Wanted) -> Results:
        """An input is an array on the host. On a device, it is a buffer or Rows. Raises NodeError.

        An output that was written in place has its input's memory. The run may change the list of inputs.
        """

    def resized(self, nodes: Sequence[Node]) -> "Executable":
        """On the host: for the same graph at nearby sizes, with the same axes of size 0 and 1."""
        raise NotImplementedError


class KVCache(ABC):
    """The pages of one `paged_attention`. It starts with none."""

    page_bytes: int
    most_pages: int = 2**31 // PAGE_TOKENS
    operand: Any  # for that op, as one of a run's steady inputs: an array on the host, and on a device a Buffer

    @abstractmethod
    async def resize(self, pages: int) -> None:
        """Keep the first pages. It follows the runs that have been submitted, and may change `operand`.

        A size of 0 frees all memory, without waiting. After OutOfMemory, the cache is as it was.
        """


class Backend(ABC):
    """By itself, one that computes on host arrays and takes any subgraph as its code."""

    capabilities: Capabilities
    memory_limit: int

    @abstractmethod
    async def build(self, job: JobControl, code: Any) -> Executable: ...

    @abstractmethod
    def kv_cache(self, page: Spec, precision: str) -> KVCache:
        """For an op with that operand and precision. It may hold its numbers rounded to the precision."""


class Compiler(Protocol):
    """A device's half of planning. It and its code are pickled, since it may work in another process."""

    def has_kernel(self, graph: Graph, index: int) -> bool:
        """For a layer. One that has none is expanded."""

    def obstacle(self, graph: Graph, index: int, views_stored: bool) -> Obstacle | None:
        """Why a node must fall back to the host. A view is taken to need no buffer, unless `views_stored`."""

    def generate(self, subgraph: Subgraph) -> Any:
        """Code for `build`. Raises OversizedView."""


class DeviceUsage(NamedTuple):
    used_bytes: int = 0
    free_bytes: int = 0  # kept for reuse
    free_buffers: int = 0


class Device(Backend):
    """A backend with memory of its own."""

    is_gpu: bool
    has_host_speed = False  # so that padding costs what it does in NumPy
    has_tensor_cores = False  # so that a product of lower precision is many times as fast
    tuned_work = float("inf")  # a product of this many operations is tuned, which is slow
    relieve: Callable[[int], None]  # asks the worker to release this many bytes of buffers

    @abstractmethod
    def compiler(self) -> Compiler: ...

    async def tune(self, job: JobControl, codes: Sequence[Any]) -> bool:
        """True if the compiler would now make better code."""
        return False

    async def warm_up(self, job: JobControl) -> None:
        """Once, before any other work."""

    @abstractmethod
    async def upload(self, spec: Spec, array: Array) -> Buffer: ...

    async def upload_published(self, spec: Spec, array: Array) -> Buffer:
        """It may be held in a form that only serves as one of a subgraph's steady inputs, or to be downloaded."""
        return await self.upload(spec, array)

    async def as_unpublished(self, job: JobControl, buffer: Any, spec: Spec) -> Buffer | None:
        """A copy for any other use, if it takes one."""
        return None

    @abstractmethod
    async def download(self, buffer: Any, into: Array, first: int) -> None:
        """Fill a contiguous array of the buffer's dtype, from element number `first` on."""

    @abstractmethod
    def stack(self, spec: Spec, rows: Sequence[tuple[Any, Spec]]) -> Buffer:
        """Copy buffers into one. Each lies at the start of its equal part of the whole."""

    @abstractmethod
    def split(self, whole: Any, rows: Sequence[tuple[int, Spec]]) -> Sequence[Buffer]:
        """Copy parts of a buffer, each given by the number of its first element and its spec."""

    def holds(self, spec: Spec) -> bool:
        """Can such a tensor have a buffer?"""
        return True

    @abstractmethod
    def usage(self) -> DeviceUsage: ...

    # The rest is for a device with a queue, which works while the loop goes on.

    def trim(self) -> None:
        """Give the buffers that are kept for reuse back to the driver."""

    def tick(self, now: float) -> None:
        """Once a second, for upkeep."""

    def poll(self) -> None:
        """Note what has ended, without blocking."""

    def sleep_ms(self) -> int:
        """How long the loop may wait before it polls; -1 is for ever."""
        return -1

    def has_room(self, lane: Lane) -> bool:
        """May another slice of work be submitted?"""
        return True

    def rivals(self) -> Sequence[JobControl]:
        """The jobs in flight that a new slice would take time from, if it would overtake any."""
        return ()

    def last_batch_time(self) -> float:
        """When a batch last began or ended on a model's own stream."""
        return 0.0

    def short_batches(self, seconds: float) -> Sequence[Awaitable[None]]:
        """The ends of the batches on models' own streams that are expected to take less than this."""
        return ()

    def idle(self) -> bool:
        return True

    async def fence(self) -> None:
        """Wait for all computing that has been submitted."""


def cache_budget(memory_limit: int, on_gpu: bool) -> int:
    """The bytes that a worker's plans may take, and its kernels too. A GPU needs a plan for every bucket."""
    return min(2**29 if on_gpu else 2**28, max(2**25, memory_limit // 4))
