"""Serves published objects to clients and workers, on a thread of its own so that leases never wait."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Container, Iterator
from math import inf, prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zmq

from tensorbroker_broker.access import Access, Caller
from tensorbroker_broker.pool.members import Identity
from tensorbroker_broker.store.files import ObjectFiles
from tensorbroker_broker.store.holds import Holds
from tensorbroker_broker.store.limits import StoreLimits
from tensorbroker_protocol import objects, sockets
from tensorbroker_protocol.compute import CHUNK_BYTES
from tensorbroker_protocol.dtypes import ITEMSIZE, Spec
from tensorbroker_protocol.errors import AuthError, Error, Failure, ProtocolError
from tensorbroker_protocol.status import PublishedStatus

log = logging.getLogger(__name__)

# After a restart, clients whose holds are not on disk get this long to state them, before anything is deleted.
_GRACE_SECONDS = 30
_ABANDONED_SECONDS = 120
_POLL_MS = 500


class _Arriving(NamedTuple):
    heard: float
    data: bytearray
    size: int
    owner: str


class ObjectStore:
    def __init__(
        self,
        socket: sockets.Socket,
        folder: Path,
        clients: Container[Identity],
        access: Access | None,
        limits: StoreLimits,
        has_address: Callable[[], bool],
    ) -> None:
        """`clients` are those with a lease, which the broker's loop keeps up to date."""
        self.published: tuple[PublishedStatus, ...] = ()  # replaced whole, so any thread may read it
        self._access = access
        self._limits = limits
        self._has_address = has_address
        self._files = ObjectFiles(folder)
        self._socket = socket
        self._holds = Holds(folder / "holds", clients)
        self._arriving: dict[bytes, _Arriving] = {}
        self._sizes: dict[str, int] = {}
        self._sweep_due = True
        self._sweep_after = time.monotonic() + (_GRACE_SECONDS if folder.exists() else 0)
        self._next_review = 0.0
        self._stop, self._stopper = os.pipe()
        self._thread = threading.Thread(target=self._serve, name="store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.write(self._stopper, b"!")
        self._thread.join()

    def _serve(self) -> None:
        try:
            self._holds.load()
        except (Error, OSError) as error:
            log.warning("nothing will be deleted from the store: %s", error)
            self._sweep_after = inf
        # Whoever first needs a store that cannot be read is told why.
        with contextlib.suppress(Error, OSError):
            self._list_published()
        watched = [(self._socket, sockets.POLLIN), (self._stop, sockets.POLLIN)]
        while self._stop not in (ready := [item for item, _ in sockets.poll(watched, _POLL_MS)]):
            if ready:
                peer, header, piece, excess = sockets.request(self._socket)
                answer, frame = self._answer(peer, header, piece, excess)
                self._tidy()
                sockets.reply(self._socket, peer, objects.FROM_STORE.encode([answer]), frame)
            else:
                self._tidy()
        self._socket.close(0)
        self._files.close()

    def _answer(self, peer: bytes, header: zmq.Frame, frame: zmq.Frame | None, excess: bool) -> tuple[Any, Any]:
        try:
            if excess:
                raise ProtocolError(sockets.TOO_MANY_FRAMES)
            if self._is_displaced():
                raise Error("this pool's folder has been deleted, and its store with it: connect again")
            caller = Caller() if self._access is None else self._access.caller(header)
            match objects.TO_STORE.decode(header.bytes):
                case [objects.Get(digest, offset)] if offset >= 0:
                    return objects.Outcome(), self._files.read(digest, offset, CHUNK_BYTES)
                case [objects.Doubt(digest)]:
                    self._files.drop_if_damaged(digest)
                    return objects.Outcome(), None
                case [request]:
                    caller.require("client", "publish or look up")
                    if isinstance(request, objects.Put) and frame is not None:
                        self._put(caller.key + peer, request, frame.buffer, caller)
                        return objects.Outcome(), None
                    return self._manage(request, caller), None
            raise ProtocolError("the store takes one request at a time")
        except Error as error:
            return objects.Outcome(Failure.of(error)), None
        except OSError as error:
            return objects.Outcome(Failure("Error", f"the pool cannot use its store: {error}")), None
        except Exception as error:
            if not isinstance(error, KeyError | ValueError | TypeError):
                log.exception("the store failed")
            return objects.Outcome(Failure.of(error)), None

    def _manage(self, request: Any, caller: Caller) -> Any:
        files = self._files
        match request:
            case objects.ListNames():
                return objects.Names(tuple(sorted(files.names())))
            case objects.Lookup(client, name, known, claim):
                entries = self._entries(name)
                self._holds.add((caller.key, client), claim, caller.name, [entry.digest for entry in entries])
                if not known or known != objects.version_of(entries):
                    return objects.Name(name, entries)
            case objects.Hold(client, digests, claim):
                missing = tuple(digest for digest in digests if not files.has(digest))
                self._sweep_due |= self._holds.replace((caller.key, client), claim, caller.name, digests)
                return objects.Missing(missing)
            case objects.MayName(name, entries):
                self._check_naming(name, entries, caller)
            case objects.Name(name, entries):
                self._check_naming(name, entries, caller)
                for entry in entries:
                    Spec(entry.dtype, entry.shape).checked()
                    if not files.has(entry.digest):
                        raise ProtocolError(f"{name!r} names a tensor that the store does not have")
                if (replaced := files.names().get(name)) != entries:
                    files.set_name(name, entries, caller.name)
                    self._sweep_due |= replaced is not None
                    self._list_published()
            case objects.Unname(name):
                self._entries(name)
                self._check_owner(name, caller)
                files.set_name(name, None)
                self._list_published()
                self._sweep_due = True
            case _:
                raise ProtocolError(f"a malformed {type(request).__name__}")
        return objects.Outcome()

    def _list_published(self) -> None:
        # A damaged catalogue may hold any dtype and shape, which is for a lookup to report.
        self.published = tuple(
            PublishedStatus(name, min(2**63, abs(sum(prod(e.shape) * ITEMSIZE.get(e.dtype, 0) for e in entries))))
            for name, entries in sorted(self._files.names().items())
        )

    def _check_naming(self, name: str, entries: tuple[objects.Entry, ...], caller: Caller) -> None:
        objects.check_name(name)
        names = self._files.names()
        if name not in names and len(names) >= objects.MAX_NAMES:
            raise Error(f"the pool has reached its limit of {objects.MAX_NAMES} published names. Unpublish some.")
        # Publishing what is there already changes nothing, so anyone may.
        if names.get(name, entries) != entries:
            self._check_owner(name, caller)
        if any(self._limits) and names.get(name) != entries:
            sizes = {entry.digest: Spec(entry.dtype, entry.shape).checked().nbytes for entry in entries}
            self._check_room(sizes, caller.name)

    def _check_room(self, sizes: dict[str, int], owner: str) -> None:
        """For these tensors, some of which may be there already."""
        names = self._files.names()
        named = {entry.digest for entries in names.values() for entry in entries}
        own = {entry.digest for name in self._files.names_of(owner) for entry in names.get(name, ())}
        own |= self._holds.digests(owner) - named
        whole = [*self._sizes_of((named | self._holds.digests()) - sizes.keys())]
        whole += [item.size for item in self._arriving.values()]
        keys = [*self._sizes_of(own - sizes.keys())]
        keys += [item.size for item in self._arriving.values() if item.owner == owner]
        self._limits.check(sum(sizes.values()), owner, sum(whole), sum(keys))

    def _sizes_of(self, digests: Collection[str]) -> Iterator[int]:
        for digest in digests:
            self._sizes[digest] = self._sizes.get(digest) or self._files.size(digest)
            yield self._sizes[digest]

    def _check_owner(self, name: str, caller: Caller) -> None:
        owner = self._files.owner(name)
        if owner != caller.name and not caller.acts_as("operator"):
            raise AuthError(
                f"{name!r} was published by {owner or 'the pool'}, so only that key or an operator's can replace "
                "or remove it. Choose another name."
            )

    def _entries(self, name: str) -> tuple[objects.Entry, ...]:
        names = self._files.names()
        if name not in names:
            known = ", ".join(map(repr, sorted(names)[:20])) or "nothing"
            raise KeyError(f"nothing is published as {name!r}. The pool has {known}.")
        return names[name]

    def _put(self, peer: bytes, put: objects.Put, piece: memoryview, caller: Caller) -> None:
        data = self._arriving.pop(peer).data if peer in self._arriving else bytearray()
        if self._files.has(put.digest):
            return
        spec = Spec(put.dtype, put.shape).checked()
        if put.offset != len(data) or len(data) + len(piece) > spec.nbytes:
            raise ProtocolError("the pieces of a published tensor do not add up")
        if any(self._limits) and not data:
            self._check_room({put.digest: spec.nbytes}, caller.name)
        data += piece
        if len(data) < spec.nbytes:
            self._arriving[peer] = _Arriving(time.monotonic(), data, spec.nbytes, caller.name)
            return
        content = np.frombuffer(data, np.uint8)
        if objects.digest_of(spec, content) != put.digest:
            raise ValueError("the tensor changed while it was being published")
        self._files.write(put.digest, spec, content)

    def _is_displaced(self) -> bool:
        """Once its sockets are deleted, another pool may start at its address, and the store is then that one's."""
        return not (self._files.is_taken() or self._has_address())

    def _tidy(self) -> None:
        now = time.monotonic()
        try:
            if now >= self._next_review and not self._is_displaced():
                self._next_review = now + _POLL_MS / 1000
                self._arriving = {p: a for p, a in self._arriving.items() if now - a.heard < _ABANDONED_SECONDS}
                self._sweep_due |= self._holds.review()
            if self._sweep_due and now >= self._sweep_after and not self._is_displaced():
                self._sweep_due = False
                self._sizes.clear()
                self._list_published()  # at the start, the last pool may still have had the store
                if self._files.is_taken():
                    self._files.sweep(self._holds.digests())
        except (Error, OSError) as error:
            log.warning("%s", error)
