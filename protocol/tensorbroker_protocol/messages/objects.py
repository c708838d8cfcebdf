"""What clients and workers say to the store of published objects. Each request gets one answer."""

import contextlib
import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from tensorbroker_protocol.codec import Codec, pack
from tensorbroker_protocol.errors import Error, Failure, ProtocolError, Timeout
from tensorbroker_protocol.host.keys import Keys
from tensorbroker_protocol.host.mapped import drop_pages
from tensorbroker_protocol.host.sockets import Link
from tensorbroker_protocol.messages.compute import CHUNK_BYTES
from tensorbroker_protocol.ops.dtypes import Array, Spec, raw_bytes
from tensorbroker_protocol.records import Record

MAX_NAMES = 10_000
MAX_NAME_LENGTH = 256
MAX_FULL_NAME_LENGTH = 64 + 1 + MAX_NAME_LENGTH  # an operator finds a key's private name as KEY:NAME
GRAPH_PATH = ("tensorbroker.onnx",)  # of a model's last entry: its graph, as JSON in a uint8 tensor
TOKENIZER_PATH = ("tensorbroker.tokenizer",)
CLAIM_BYTES = 16
MAX_UPLOADS = 16  # that one connection may have begun and not finished
# Tensors are hashed, sent and written in pieces that stay in a core's cache from one step to the next.
PIECE_BYTES = 2**21
_UNANSWERED = 16  # requests that are sent ahead, so that the store has work for each of its threads
_ANSWER_SECONDS = 120


class Entry(Record):
    """One tensor of an object. `path` holds the keys that lead to it, and is empty for a lone tensor."""

    path: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    digest: str


class Hold(Record):
    """Keep this content, in place of what was held under the claim. Answered by Missing.

    A `claim` is 16 random bytes, and its hold outlives the client's lease.
    """

    client: bytes
    digests: tuple[str, ...]
    claim: bytes


class Put(Record):
    """The raw frame is the next piece of a tensor."""

    digest: str
    dtype: str
    shape: tuple[int, ...]
    offset: int


class Get(Record):
    """The answer's raw frame is up to CHUNK_BYTES of a tensor."""

    digest: str
    offset: int


class Doubt(Record):
    """The store is to check this content, and delete what is damaged. Answered by Missing, with what it lacks."""

    digests: tuple[str, ...]


class Name(Record):
    """In a pool with keys, a client's name is private unless it is `shared`."""

    name: str
    entries: tuple[Entry, ...]
    shared: bool = False


class MayName(Record):
    """Fails as Name would, but for content that is missing. It spares an upload that would be in vain."""

    name: str
    entries: tuple[Entry, ...]
    shared: bool = False


class Unname(Record):
    name: str


class Lookup(Record):
    """Answered by Name, or by Outcome if the object's version is `known`. The client holds its content."""

    client: bytes
    name: str
    known: str
    claim: bytes


class MayRead(Record):
    """A worker asks this for a client's key. Answered by Missing, with the digests that the key has no right to."""

    key: bytes
    digests: tuple[str, ...]


class ListNames(Record):
    pass


class Missing(Record):
    digests: tuple[str, ...]


class Listed(Record):
    """`kind` is "model" or "tensors". `access` is "shared", "private", or "foreign": private to another key.

    `published` is when the name got this version, in seconds since 1970, or 0 if an earlier release stored it.
    """

    name: str
    kind: str
    version: str
    bytes: int
    access: str
    published: float = 0.0


class Names(Record):
    names: tuple[Listed, ...]


class Outcome(Record):
    failure: Failure | None = None


TO_STORE = Codec(
    {1: Hold, 2: Put, 3: Get, 4: Name, 5: Unname, 6: Lookup, 7: ListNames, 8: Doubt, 9: MayName, 10: MayRead}
)
FROM_STORE = Codec({1: Missing, 2: Names, 3: Outcome, 4: Name})


def check_name(name: str, longest: int = MAX_NAME_LENGTH) -> None:
    if not 0 < len(name) <= longest or not name.isprintable():
        raise ValueError(f"a published name is 1 to {MAX_NAME_LENGTH} printable characters, not {name!r:.80}")


def absent(digest: str) -> KeyError:
    """Content that is another key's gives this too, so that no one learns that it is there."""
    return KeyError(f"published tensor {digest[:12]} is no longer in the pool: look it up or publish it again")


def start_digest(spec: Spec) -> "hashlib._Hash":
    """It takes the tensor's bytes next."""
    return hashlib.sha256(pack(spec))


def digest_of(spec: Spec, array: Array) -> str:
    """The name of a contiguous array's content."""
    digest = start_digest(spec)
    for piece in _pieces(array):
        digest.update(piece.data)
    return digest.hexdigest()


def _pieces(array: Array) -> Iterator[Array]:
    """At least one. Of an array in a mapped file, only the present piece takes memory."""
    data = raw_bytes(array)
    for offset in range(0, max(1, data.size), PIECE_BYTES):
        yield (piece := data[offset : offset + PIECE_BYTES])
        drop_pages(piece)


def version_of(entries: Iterable[Entry]) -> str:
    """The name of an object's content."""
    return hashlib.sha256(pack([(entry.path, entry.digest) for entry in entries])).hexdigest()[:32]


class Content(NamedTuple):
    digest: str
    spec: Spec
    array: Array  # contiguous


def _puts(content: Content) -> Iterator[tuple[Put, Array]]:
    for number, piece in enumerate(_pieces(content.array)):
        yield Put(content.digest, *content.spec, number * PIECE_BYTES), piece


def _puts_in_turns(contents: Iterator[Content]) -> Iterator[tuple[Put, Array]]:
    """Only one thread at a time can hash a tensor, so the pieces of several take turns."""
    begun = deque(map(_puts, islice(contents, MAX_UPLOADS // 2)))
    while begun:
        if (put := next(begun[0], None)) is not None:
            yield put
            begun.rotate(-1)
        else:
            begun.popleft()
            begun.extend(map(_puts, islice(contents, 1)))


def _doubts(sizes: Mapping[str, int]) -> Iterator[tuple[Doubt, None]]:
    """Small tensors share a request, and each large one has its own."""
    digests, total = [], 0
    for number, (digest, size) in enumerate(sizes.items(), 1):
        digests.append(digest)
        if (total := total + size) >= PIECE_BYTES or number == len(sizes):
            yield Doubt(tuple(digests)), None
            digests, total = [], 0


class StoreLink:
    """A blocking connection to the store, for one thread at a time."""

    def __init__(self, address: str, keys: Keys | None, timeout: float | None = None) -> None:
        self._link = Link(address, keys=keys)
        self._timeout = timeout  # for each answer

    def __enter__(self) -> "StoreLink":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._link.close()

    def leave(self, request: Any) -> None:
        """Send a last request, and wait for no answer."""
        with contextlib.suppress(ConnectionError):
            self._link.send(TO_STORE.encode([request]))
        self._link.close(linger_ms=100)

    def ask(self, request: Any) -> Any:
        return self._exchange(request)[0]

    def put(self, contents: Iterable[Content], advance: Callable[[int], None] = lambda nbytes: None) -> None:
        """`advance` is told of the bytes as they are sent. After an error, this link must be closed."""

        def counted() -> Iterator[tuple[Put, Array]]:
            for put, piece in _puts_in_turns(iter(contents)):
                yield put, piece
                advance(piece.size)

        self._ask_all(counted())

    def doubt(self, sizes: Mapping[str, int]) -> set[str]:
        """Have these digests' content checked, and return those that the store then lacks. It is like `put`."""
        return {digest for missing in self._ask_all(_doubts(sizes)) for digest in missing.digests}

    def get(self, digest: str, spec: Spec, into: Array) -> None:
        try:
            self._fill(digest, spec, into)
        except ValueError:
            with contextlib.suppress(Error):  # as from a store that is read-only
                self.ask(Doubt((digest,)))
            raise

    def _fill(self, digest: str, spec: Spec, into: Array) -> None:
        data = raw_bytes(into).data
        for offset in range(0, len(data), CHUNK_BYTES):
            (piece,) = self._exchange(Get(digest, offset))[1]
            if len(piece) != min(CHUNK_BYTES, len(data) - offset):
                raise ProtocolError(f"published tensor {digest[:12]} does not have shape {spec.shape}")
            data[offset : offset + len(piece)] = piece
        if digest_of(spec, into) != digest:
            raise ValueError(f"published tensor {digest[:12]} is damaged in the store: publish it again")

    def _ask_all(self, requests: Iterable[tuple[Any, Array | None]]) -> list[Any]:
        """Their answers, in any order."""
        answers: list[Any] = []
        sent = 0
        for sent, (request, frame) in enumerate(requests, 1):
            self._send(request, frame)
            if sent - len(answers) == _UNANSWERED:
                answers.append(self._receive()[0])
        return answers + [self._receive()[0] for _ in range(sent - len(answers))]

    def _exchange(self, request: Any) -> tuple[Any, list[bytes]]:
        self._send(request, None)
        return self._receive()

    def _send(self, request: Any, frame: Array | None) -> None:
        self._link.send(TO_STORE.encode([request]), frame)

    def _receive(self) -> tuple[Any, list[bytes]]:
        frames = self._link.receive(_ANSWER_SECONDS if self._timeout is None else self._timeout)
        if frames is None and self._timeout is not None:
            raise Timeout(f"the pool's store has not answered within {self._timeout:g} s. Allow a longer timeout.")
        if frames is None:
            raise ConnectionError("the pool's store does not answer")
        (answer,) = FROM_STORE.decode(frames[0])
        if isinstance(answer, Outcome) and answer.failure:
            raise answer.failure.exception()
        return answer, frames[1:]
