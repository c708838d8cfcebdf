"""What a client and its worker say to each other.

A message is steps, one numbered request, and any number of further calls. Steps mean what they would if they were
carried out in order, but work waits only for the tensors that it reads, and answers come in any order. A request's
credit returns once all of it is done. Tensor ids and handles are the client's own.
"""

from typing import NamedTuple

from tensorbroker_protocol.codec import Codec
from tensorbroker_protocol.errors import Failure
from tensorbroker_protocol.host.shared_memory import SegmentRef as SegmentRef
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.records import Record
from tensorbroker_protocol.sampling import Sampling

INLINE_BYTES = 2**16  # smaller arrays travel inside the header
CHUNK_BYTES = 2**23  # the most that one raw frame of an upload holds
CREDIT_BYTES = 2**26  # what a client may have unacknowledged, plus one message
REQUEST_COST = 2**20  # the least credit that a request takes, which bounds queued work as well as bytes
CALL_COST = 2**18  # the same for a call, so that a client may have several batches of them in flight
PACKET_BYTES = 9 * 2**14  # the longest message on a shortcut
ANSWER_PACKET_BYTES = INLINE_BYTES + 2**10
MAX_HANDLES = 256
MAX_STREAMS = 4096  # that one client has open
MAX_CONTEXT = 2**20  # a stream's tokens, with its prompt
IDS = 0  # in place of a decoder's input of token ids
MAX_SPANS = 100_000
UNWANTED = 0  # in place of an output's id: do not compute it


class Open(Record):
    """First on each of a client's two sockets. Answers go to the one that `listens`."""

    token: bytes
    listens: bool
    probe: SegmentRef | None = None


class Upload(Record):
    """With neither `data` nor `segment`, chunks follow."""

    id: int
    dtype: str
    shape: tuple[int, ...]
    data: bytes | None
    segment: SegmentRef | None = None


class Chunk(Record):
    """The next piece of an upload is this message's raw frame."""

    id: int


class Attach(Record):
    """Give an id to a published tensor, in order to read it. A program takes one as a weight."""

    id: int
    dtype: str
    shape: tuple[int, ...]
    digest: str


class Weight(Record):
    """A published tensor, as the input at this position among a graph's."""

    position: int
    dtype: str
    shape: tuple[int, ...]
    digest: str


class Bind(Record):
    """Give a new handle to a graph and its weights, so that runs and calls need repeat neither.

    With `merge`, its runs and calls may share a batch with any client's, and all of its scalars are given here.
    """

    handle: int
    structure: bytes
    weights: tuple[Weight, ...] = ()
    scalars: bytes = b""
    merge: bool = False


class Unbind(Record):
    handles: tuple[int, ...]


class Run(Record):
    """Run a bound graph, and keep its outputs under these ids.

    Each input that is not a weight is given by an id or by its bytes. `scalars` follow those that were bound.
    """

    handle: int
    inputs: tuple[int | bytes, ...]
    outputs: tuple[int, ...]
    sizes: tuple[int, ...] = ()
    scalars: bytes = b""


class Free(Record):
    ids: tuple[int, ...]


class Unmap(Record):
    segment: str


class Generate(Record):
    """Open a stream of tokens from a decoder, under a new number. Tokens and then one Ended answer it.

    A decoder is a graph that was bound with `merge`. It has one size, the length of one text, and gives that text's
    logits. Its tokens meet only in causal attention. `sizes` has any length at which it is right. Each input that
    is not a weight is IDS, or a constant's bytes.

    `tokens` are int32: a prompt, and after `prompt_length` what an earlier stream has generated for it. The stream
    ends after one of `ends`, or once it has `most` tokens in all. It pauses while it has `allowed` in all.
    If it is `isolated`, the steps for its first two tokens have the worker to themselves, as with Isolate.
    """

    stream: int
    handle: int
    inputs: tuple[int | bytes, ...]
    sizes: tuple[int, ...]
    tokens: bytes
    prompt_length: int
    most: int
    allowed: int
    ends: tuple[int, ...] = ()
    sampling: Sampling = Sampling()
    logprobs: bool = False
    timeout: float | None = None
    isolated: bool = False


class Allow(Record):
    """Let a stream go on until it has so many tokens in all. One that has ended is passed over, as in Stop."""

    stream: int
    allowed: int


class Stop(Record):
    """End a stream, with no Ended. Tokens that are on their way still come."""

    stream: int


class Isolate(Record):
    """While on, this client's runs have the worker to themselves, so that a crash names its cause."""

    on: bool


class Trace(Record):
    """While on, the worker notes where this client's time goes, and hands that over with each `Inspected`."""

    on: bool


class Read(Record):
    """With `may_stay`, the client leaves the segment alone until the tensor is freed, so it can live there."""

    request: int
    id: int
    segment: SegmentRef | None = None
    may_stay: bool = False


class Call(Record):
    """Run a bound graph and read it at once, keeping nothing. With no id among its inputs, it waits for nothing.

    The answer holds every output, in less than INLINE_BYTES. Or else the only output is written to `target`. The
    worker does not start it if it cannot end within `timeout` seconds.
    """

    request: int
    handle: int
    inputs: tuple[int | bytes | SegmentRef, ...]
    sizes: tuple[int, ...] = ()
    target: SegmentRef | None = None
    timeout: float | None = None
    scalars: bytes = b""


class Wait(Record):
    """Answered once these tensors are computed. With no ids it only returns credit."""

    request: int
    ids: tuple[int, ...] = ()


class Purge(Record):
    """Forget the tensors whose failure is passing, and list them."""

    request: int


class Inspect(Record):
    request: int


class Cancel(Record):
    """Skips the queue, and drops the runs that this request waits for."""

    request: int


class Ping(Record):
    """Skips the queue."""


class Opened(Record):
    """`shortcut` names a local socket that takes the lease's token, answers with a Pong, and then takes messages.

    A client may send any message there while none that it sent by ZeroMQ is unanswered. Answers come by either way.
    """

    shared_memory: bool
    shortcut: str | None = None


class Done(Record):
    """A large read without a segment has its data in this message's raw frame.

    With `unsettled`, other work of the request's message goes on, and Settled will tell of its end.
    """

    request: int
    data: bytes | None = None
    failure: Failure | None = None
    unsettled: bool = False


class Settled(Record):
    request: int


class Tokens(Record):
    """The next token of each of these streams. If any of them asked, `logprobs` has one for each."""

    streams: tuple[int, ...]
    ids: tuple[int, ...]
    logprobs: tuple[float, ...] = ()


class Ended(Record):
    """A graph that is no decoder fails with Unsupported, before any token."""

    stream: int
    failure: Failure | None = None


class Purged(Record):
    request: int
    ids: tuple[int, ...]


class Memory(Record):
    """One client's memory on its worker. `free_buffers` is the worker's pool, which all clients draw on."""

    tensors: int
    bytes: int
    device_bytes: int
    used_buffers: int
    free_buffers: int


class Tally(NamedTuple):
    reason: str
    times: int


class Span(Record):
    """A stretch of the worker's clock, in seconds. That of a whole step has the step's `request`, if any."""

    stage: str
    name: str
    start: float
    end: float
    request: int = 0


def label(spec: Spec) -> str:
    """A tensor, in a span's name."""
    return f"{spec.dtype}{list(spec.shape)}"


class Inspected(Record):
    request: int
    memory: Memory
    dispatches: int
    compiles: int
    merged_calls: int
    device_seconds: float
    fallbacks: tuple[Tally, ...]
    spans: tuple[Span, ...] = ()
    clock: float = 0.0
    plans: int = 0
    repeated_plans: int = 0
    ready_calls: int = 0
    exact_sizes: tuple[Tally, ...] = ()
    packed_calls: int = 0
    unpacked: tuple[Tally, ...] = ()
    generated_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0
    cache_bytes: int = 0


class FellBack(Record):
    """Sent the first time that one of this client's ops falls back for this reason."""

    reason: str
    remedy: str = ""


class Pong(Record):
    pass


class Closed(Record):
    """The worker has ended this session, or never had it."""

    failure: Failure


TO_WORKER = Codec(
    {
        1: Open,
        2: Upload,
        3: Chunk,
        4: Attach,
        5: Bind,
        6: Run,
        7: Free,
        8: Unmap,
        9: Isolate,
        10: Read,
        11: Wait,
        12: Purge,
        13: Inspect,
        14: Cancel,
        15: Ping,
        16: Call,
        17: Trace,
        18: Unbind,
        19: Generate,
        20: Allow,
        21: Stop,
    }
)
FROM_WORKER = Codec(
    {1: Opened, 2: Done, 3: Purged, 4: Inspected, 5: FellBack, 6: Pong, 7: Closed, 8: Settled, 9: Tokens, 10: Ended}
)
