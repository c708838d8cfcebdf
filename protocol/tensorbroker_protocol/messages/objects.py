"""What clients and workers say to the store of published objects. Each request gets one answer."""

import contextlib
import hashlib
from collections.abc import Iterable
from typing import Any

from tensorbroker_protocol.codec import Codec, pack
from tensorbroker_protocol.errors import Error, Failure, ProtocolError, Timeout
from tensorbroker_protocol.host.keys import Keys
from tensorbroker_protocol.host.sockets import Link
from tensorbroker_protocol.messages.compute import CHUNK_BYTES
from tensorbroker_protocol.ops.dtypes import Array, Spec, raw_bytes
from tensorbroker_protocol.records import Record

MAX_NAMES = 10_000
MAX_NAME_LENGTH = 256
MAX_FULL_NAME_LENGTH = 64 + 1 + MAX_NAME_LENGTH  # an operator finds a key's private name as KEY:NAME
CLAIM_BYTES = 16
_ANSWER_SECONDS = 120


class Entry(Record):
    """One tensor of an object. `path` holds the keys that lead to it, and is empty for a lone tensor."""

    path: tuple[str, ...]
    dtype: str
    shape: tuple[int, ...]
    digest: str


class Hold(Record):
    """Keep this content, in place of what was held under the claim. Answered by Missing.

    A `claim` is 16 random bytes, and its hold outlives the client's lease. Without one, the hold ends with that.
    """

    client: bytes
    digests: tuple[str, ...]
    claim: bytes = b""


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
    """The store is to check this content, and delete it if it is damaged, so that publishing can replace it."""

    digest: str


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
    known: str = ""
    claim: bytes = b""


class MayRead(Record):
    """A worker asks this for a client's key. Answered by Missing, with the digests that the key has no right to."""

    key: bytes
    digests: tuple[str, ...]


class ListNames(Record):
    pass


class Missing(Record):
    digests: tuple[str, ...]


class Names(Record):
    names: tuple[str, ...]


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


def digest_of(spec: Spec, array: Array) -> str:
    """The name of a contiguous array's content."""
    digest = hashlib.sha256(pack(spec))
    digest.update(raw_bytes(array).data)
    return digest.hexdigest()


def version_of(entries: Iterable[Entry]) -> str:
    """The name of an object's content."""
    return hashlib.sha256(pack([(entry.path, entry.digest) for entry in entries])).hexdigest()[:32]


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

    def put(self, digest: str, spec: Spec, array: Array) -> None:
        data = raw_bytes(array)
        for offset in range(0, max(1, data.size), CHUNK_BYTES):
            self._exchange(Put(digest, *spec, offset), data[offset : offset + CHUNK_BYTES])

    def get(self, digest: str, spec: Spec, into: Array) -> None:
        try:
            self._fill(digest, spec, into)
        except ValueError:
            with contextlib.suppress(Error):  # as from a store that is read-only
                self.ask(Doubt(digest))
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

    def _exchange(self, request: Any, frame: Array | None = None) -> tuple[Any, list[bytes]]:
        self._link.send(TO_STORE.encode([request]), frame)
        frames = self._link.receive(_ANSWER_SECONDS if self._timeout is None else self._timeout)
        if frames is None and self._timeout is not None:
            raise Timeout(f"the pool's store has not answered within {self._timeout:g} s. Allow a longer timeout.")
        if frames is None:
            raise ConnectionError("the pool's store does not answer")
        (answer,) = FROM_STORE.decode(frames[0])
        if isinstance(answer, Outcome) and answer.failure:
            raise answer.failure.exception()
        return answer, frames[1:]
