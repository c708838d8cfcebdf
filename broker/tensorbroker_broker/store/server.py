"""Serves published objects to clients and workers, on a thread of its own so that leases never wait."""

import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Container, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from math import inf
from typing import Any, TypeVar

import zmq

from tensorbroker_broker.access import Access, Caller
from tensorbroker_broker.pool.directory import Directories, Listing
from tensorbroker_broker.pool.members import Identity
from tensorbroker_broker.store import moving
from tensorbroker_broker.store.files import ObjectFiles
from tensorbroker_broker.store.holds import Holds
from tensorbroker_broker.store.limits import StoreLimits
from tensorbroker_broker.store.location import Location
from tensorbroker_broker.store.names import SHARED, Names, Object
from tensorbroker_broker.store.uploads import Upload
from tensorbroker_protocol.errors import Error, Failure, ProtocolError
from tensorbroker_protocol.host import places, sockets
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.messages.compute import CHUNK_BYTES
from tensorbroker_protocol.messages.figures import join_prefixes
from tensorbroker_protocol.messages.status import PublishedStatus
from tensorbroker_protocol.ops.dtypes import Spec

log = logging.getLogger(__name__)

# After a restart, clients whose holds are not on disk get this long to state them, before anything is deleted.
_GRACE_SECONDS = 30
_ABANDONED_SECONDS = 120
_POLL_MS = 500
_THREADS = 16  # they hash, and they wait for the disk
_MOST_WAITING = 64  # while so many requests wait for those threads, no other is read
_BAD_PIECES = "the pieces of a published tensor do not add up"

T = TypeVar("T")
# The handling of a request. It runs on the store's loop, and yields whatever it must wait for.
_Handling = Generator[Future[Any], None, T]


class ObjectStore:
    def __init__(
        self,
        socket: sockets.Socket,
        location: Location,
        clients: Container[Identity],
        access: Access | None,
        limits: StoreLimits,
        has_address: Callable[[], bool],
    ) -> None:
        """`clients` are those with a lease, which the broker's loop keeps up to date."""
        self.directories = Directories()  # replaced whole, so any thread may read it
        self._listed: Names | None = None
        self._listings: dict[tuple[str, Object], Listing] = {}
        self._access = access
        self._limits = limits
        self._has_address = has_address
        self._location = location
        self._files = ObjectFiles(location.folder, location.shareable)
        self._socket = socket
        self._holds = Holds(location.folder / "holds", clients)
        self._uploads: dict[tuple[bytes, str], Upload] = {}  # by sender and digest
        self._threads = ThreadPoolExecutor(_THREADS, "store")
        self._waiting = 0
        self._resumable: deque[tuple[bytes, _Handling[tuple[Any, Any]]]] = deque()
        self._wake, self._waker = os.pipe()
        self._sizes: dict[str, int] = {}
        self._is_open = False
        self._sweep_due = True
        self._sweep_after = inf
        self._next_review = 0.0
        self._stop, self._stopper = os.pipe()
        self._thread = threading.Thread(target=self._serve, name="store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.write(self._stopper, b"!")
        self._thread.join()

    def _serve(self) -> None:
        # Whoever first needs a store that cannot be moved or read is told why.
        with contextlib.suppress(Error, OSError):
            self._open()
            self._list_published()
            self._drop_unfinished()
        while True:
            watched = [self._stop, self._wake, *([self._socket] if self._waiting < _MOST_WAITING else [])]
            ready = [item for item, _ in sockets.poll([(item, sockets.POLLIN) for item in watched], _POLL_MS)]
            if self._stop in ready:
                break
            if self._wake in ready:
                for _ in os.read(self._wake, _MOST_WAITING):
                    self._waiting -= 1
                    self._advance(*self._resumable.popleft())
            if self._socket in ready:
                peer, header, piece, excess = sockets.request(self._socket)
                self._advance(peer, self._answer(peer, header, piece, excess))
            self._tidy()
        self._threads.shutdown(cancel_futures=True)
        while self._uploads:
            self._uploads.popitem()[1].discard()
        self._socket.close(0)
        # A default pool often ends within its time of grace, and nothing else clears the user's data folder.
        if self._location.shareable and self._sweep_after < inf:
            self._sweep_due, self._sweep_after = True, 0.0
            self._tidy()
        self._files.close()

    def _open(self) -> None:
        if self._location.former is not None:
            moving.move(self._location.former, self._files)
        self._sweep_after = time.monotonic() + (_GRACE_SECONDS if self._files.folder.exists() else 0)
        self._is_open = True
        try:
            self._holds.load()
        except (Error, OSError) as error:
            log.warning("nothing will be deleted from the store: %s", error)
            self._sweep_after = inf

    def _advance(self, peer: bytes, handling: _Handling[tuple[Any, Any]]) -> None:
        def resume(done: Future[Any]) -> None:
            self._resumable.append((peer, handling))
            os.write(self._waker, b"!")

        try:
            next(handling).add_done_callback(resume)
            self._waiting += 1
        except StopIteration as end:
            answer, frame = end.value
            self._tidy()
            sockets.reply(self._socket, peer, objects.FROM_STORE.encode([answer]), frame)

    def _answer(
        self, peer: bytes, header: zmq.Frame, frame: zmq.Frame | None, excess: bool
    ) -> _Handling[tuple[Any, Any]]:
        try:
            if excess:
                raise ProtocolError(sockets.TOO_MANY_FRAMES)
            if self._is_displaced():
                raise Error("this pool's folder has been deleted, and it has no store now: connect again")
            caller = Caller() if self._access is None else self._access.caller(header)
            if not self._is_open:
                self._open()
            match objects.TO_STORE.decode(header.bytes):
                case [objects.Get(digest, offset)] if offset >= 0:
                    if self._withheld([digest], caller):
                        raise objects.absent(digest)
                    return objects.Outcome(), self._files.read(digest, offset, CHUNK_BYTES)
                case [objects.Doubt(digests)]:
                    return (yield from self._doubt(digests, caller)), None
                case [objects.MayRead(key, digests)]:
                    caller.require("worker", "ask what another key may read")
                    reader = Caller() if self._access is None else self._access.owner_of(key)
                    return objects.Missing(tuple(self._withheld(digests, reader))), None
                case [request]:
                    caller.require("client", "publish or look up")
                    if isinstance(request, objects.Put) and frame is not None:
                        yield from self._put(caller.key + peer, request, frame.buffer, caller)
                        return objects.Outcome(), None
                    return self._manage(request, caller), None
            raise ProtocolError("the store takes one request at a time")
        except Error as error:
            return objects.Outcome(Failure.of(error)), None
        except OSError as error:
            remedy = "Mend that, or give the pool another folder with --store or TENSORBROKER_HOME."
            return objects.Outcome(Failure("Error", f"the pool cannot use its store: {error}. {remedy}")), None
        except Exception as error:
            if not isinstance(error, KeyError | ValueError | TypeError):
                log.exception("the store failed")
            return objects.Outcome(Failure.of(error)), None

    def _manage(self, request: Any, caller: Caller) -> Any:
        files = self._files
        match request:
            case objects.ListNames():
                return objects.Names(files.names().listed_for(caller))
            case objects.Lookup(client, name, known, claim):
                found = files.names().find(name, caller)
                self._holds.add((caller.key, client), claim, caller.name, [entry.digest for entry in found.entries])
                if not known or known != objects.version_of(found.entries):
                    return objects.Name(name, found.entries, not found.private)
            case objects.Hold(client, digests, claim):
                if digests and not files.is_taken():
                    files.names()  # from now on, no other pool deletes content
                withheld = self._withheld(digests, caller)
                missing = tuple(digest for digest in digests if not files.has(digest) or digest in withheld)
                held = set(digests) - withheld
                self._sweep_due |= self._holds.replace((caller.key, client), claim, caller.name, held, withheld)
                return objects.Missing(missing)
            case objects.MayName():
                self._check_naming(request, caller)
            case objects.Name(name, entries):
                self._check_naming(request, caller)
                withheld = self._withheld([entry.digest for entry in entries], caller)
                for entry in entries:
                    Spec(entry.dtype, entry.shape).checked()
                    if not files.has(entry.digest) or entry.digest in withheld:
                        raise ProtocolError(f"{name!r} names a tensor that the store does not have")
                self._change(lambda names: names.with_name(request, caller, time.time()))
            case objects.Unname(name):
                self._change(lambda names: names.without_name(name, caller))
            case _:
                raise ProtocolError(f"a malformed {type(request).__name__}")
        return objects.Outcome()

    def _withheld(self, digests: Iterable[str], caller: Caller) -> set[str]:
        """Knowing a digest gives no right to its content. A name that the key sees does, and so does its hold."""
        if caller.acts_as("operator") or caller.acts_as("worker"):
            return set()
        named = self._files.names().digests
        unnamed = set(digests) - named[SHARED] - named.get(caller.name, set())
        return unnamed and unnamed - self._holds.digests(caller.name)

    def _change(self, changed: Callable[[Names], Names]) -> None:
        self._sweep_due |= self._files.change(changed)
        self._list_published()

    def _list_published(self) -> None:
        if (names := self._files.names()) is not self._listed:
            seen = names.seen_by(Caller()).items()
            self._listings = {pair: self._listings.get(pair) or _listing(*pair) for pair in seen}
            self._listed, self.directories = names, self.directories.after(self._listings.values())

    def _check_naming(self, request: objects.Name | objects.MayName, caller: Caller) -> None:
        names = self._files.names()
        if names.with_name(request, caller, time.time()) is not names:
            self._check_room({e.digest: Spec(e.dtype, e.shape).checked().nbytes for e in request.entries}, caller)

    def _check_room(self, sizes: dict[str, int], caller: Caller) -> None:
        if any(self._limits):
            self._limits.check(sizes, caller, self._files.names(), self._holds, self._size_of)

    def _size_of(self, digest: str) -> int:
        self._sizes[digest] = self._sizes.get(digest) or self._files.size(digest)
        return self._sizes[digest]

    def _doubt(self, digests: tuple[str, ...], caller: Caller) -> _Handling[objects.Missing]:
        files, withheld = self._files, self._withheld(digests, caller)
        readable = set(digests) - withheld
        yield (
            suspect := self._threads.submit(lambda: [digest for digest in readable if not files.is_whole(digest)])
        )
        for digest in suspect.result():
            files.drop_if_damaged(digest)  # which checks again, since another client may have mended it meanwhile
        lacking = withheld.union(digest for digest in suspect.result() if not files.has(digest))
        return objects.Missing(tuple(digest for digest in digests if digest in lacking))

    def _put(self, sender: bytes, put: objects.Put, piece: memoryview, caller: Caller) -> _Handling[None]:
        key = (sender, put.digest)
        # It is written even if another key has stored it, which a quicker answer would give away.
        if key not in self._uploads and self._files.has(put.digest) and not self._withheld([put.digest], caller):
            return
        upload = self._uploads.get(key) or self._begin_upload(sender, put, caller)
        is_over = True
        try:
            if put.offset != upload.received or put.offset + len(piece) > upload.spec.nbytes:
                raise ProtocolError(_BAD_PIECES)
            if put.offset + len(piece) < upload.spec.nbytes and not self._holds.awaits(caller.name, put.digest):
                raise ProtocolError("a tensor that comes in several pieces must be held first")
            yield (written := upload.add(piece))
            written.result()
            if not (is_over := put.offset + len(piece) == upload.spec.nbytes):
                return
            # An upload reserves no room, since it may be given up. So the room is checked again at its end.
            self._check_room({put.digest: upload.spec.nbytes}, caller)
            upload.partial.replace(self._files.path(put.digest))
        finally:
            if is_over and self._uploads.get(key) is upload:
                self._uploads.pop(key).discard()
        self._holds.received(caller.name, put.digest)
        self._sweep_due |= not self._holds.has(put.digest)
        yield (synced := self._threads.submit(places.sync_folder, self._files.folder))
        synced.result()

    def _begin_upload(self, sender: bytes, put: objects.Put, caller: Caller) -> Upload:
        spec = Spec(put.dtype, put.shape).checked()
        if put.offset:
            raise ProtocolError(_BAD_PIECES)
        unfinished = [u for (own, _), u in self._uploads.items() if own == sender and u.received < u.spec.nbytes]
        if len(unfinished) >= objects.MAX_UPLOADS:
            raise ProtocolError(f"a connection sends at most {objects.MAX_UPLOADS} tensors at a time")
        # What a key has begun to send is on the disk too, so it counts against what that key begins next.
        own = [u for u in self._uploads.values() if u.owner == caller.name and any(self._limits)]
        arriving = {u.digest: u.spec.nbytes for u in own if self._holds.awaits(u.owner, u.digest)}
        self._check_room(arriving | {put.digest: spec.nbytes}, caller)
        upload = Upload(caller.name, put.digest, spec, self._files.partial_path(put.digest), self._threads)
        self._uploads[sender, put.digest] = upload
        return upload

    def _drop_unfinished(self) -> None:
        """What a killed pool was writing needs no time of grace, since no client can hold it."""
        with self._files.alone() as alone:
            if alone and self._sweep_after < inf:
                self._files.sweep(held=self._files.digests())

    def _drop_abandoned(self, now: float) -> None:
        for key, upload in list(self._uploads.items()):
            is_awaited = now - upload.heard < _ABANDONED_SECONDS and self._holds.awaits(upload.owner, upload.digest)
            if not is_awaited and upload.received < upload.spec.nbytes and upload.is_idle():
                self._uploads.pop(key).discard()

    def _is_displaced(self) -> bool:
        """Once its sockets are deleted, another pool may start at its address, and the store is then that one's."""
        return not (self._files.is_taken() or self._has_address())

    def _tidy(self) -> None:
        now = time.monotonic()
        try:
            if now >= self._next_review and not self._is_displaced():
                self._next_review = now + _POLL_MS / 1000
                self._drop_abandoned(now)
                self._sweep_due |= self._holds.review(deletes=not self._location.shareable)
                if self._files.is_taken():
                    with contextlib.suppress(Error):  # which each request reports
                        self._list_published()
            if self._sweep_due and now >= self._sweep_after and not self._is_displaced():
                self._sweep(now)
        except (Error, OSError) as error:
            log.warning("%s", error)

    def _sweep(self, now: float) -> None:
        self._sweep_due = False
        self._sizes.clear()
        self._list_published()  # at the start, the last pool may still have had the store
        with self._files.alone() as alone:
            if alone:
                if self._location.shareable:
                    self._holds.load()
                    self._holds.review()
                self._files.sweep(self._holds.digests(), [upload.partial for upload in self._uploads.values()])
            elif self._files.is_taken():
                self._sweep_due, self._sweep_after = True, now + _POLL_MS / 1000


def _listing(name: str, item: Object) -> Listing:
    row = PublishedStatus(name, item.nbytes, item.kind, objects.version_of(item.entries), item.published)
    weights = {join_prefixes([digest]): size for digest, size in item.weights.items()}
    return Listing(row, item.full_name, item.scope, weights)
