"""Serves published objects to clients and workers, on a thread of its own so that leases never wait."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Container
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from tensorbroker_broker.access import Access, Caller
from tensorbroker_broker.members import Identity
from tensorbroker_broker.shelf import Shelf
from tensorbroker_protocol import objects, sockets
from tensorbroker_protocol.compute import CHUNK_BYTES
from tensorbroker_protocol.dtypes import ITEMSIZE, Spec
from tensorbroker_protocol.errors import AuthError, Error, Failure, ProtocolError
from tensorbroker_protocol.status import PublishedStatus

log = logging.getLogger(__name__)

# After a restart, clients get this long to say what they hold before older content can be deleted.
_GRACE_SECONDS = 30
_ABANDONED_SECONDS = 120
_POLL_MS = 500


class ObjectStore:
    def __init__(
        self, socket: sockets.Socket, folder: Path, clients: Container[Identity], access: Access | None
    ) -> None:
        """`clients` are those with a lease, which the broker's loop keeps up to date."""
        self.published: tuple[PublishedStatus, ...] = ()  # replaced whole, so any thread may read it
        self._clients = clients
        self._access = access
        self._shelf = Shelf(folder)
        self._socket = socket
        self._holds: dict[Identity, set[str]] = {}
        self._arriving: dict[bytes, tuple[float, bytearray]] = {}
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
        # Whoever first needs a store that cannot be read is told why.
        with contextlib.suppress(Error, OSError):
            self._list_published()
        watched = [(self._socket, sockets.POLLIN), (self._stop, sockets.POLLIN)]
        while self._stop not in (ready := [item for item, _ in sockets.poll(watched, _POLL_MS)]):
            if ready:
                peer, header, *frames = self._socket.recv_multipart(copy=False)
                answer, frame = self._answer(peer.bytes, header, frames)
                self._tidy()
                sockets.reply(self._socket, peer.bytes, objects.FROM_STORE.encode([answer]), frame)
            else:
                self._tidy()
        self._socket.close(0)
        self._shelf.close()

    def _answer(self, peer: bytes, header: zmq.Frame, frames: list[zmq.Frame]) -> tuple[Any, Any]:
        try:
            caller = Caller() if self._access is None else self._access.caller(header)
            match objects.TO_STORE.decode(header.bytes):
                case [objects.Get(digest, offset)] if offset >= 0:
                    return objects.Outcome(), self._shelf.read(digest, offset, CHUNK_BYTES)
                case [objects.Doubt(digest)]:
                    self._shelf.drop_if_damaged(digest)
                    return objects.Outcome(), None
                case [request]:
                    caller.require("client", "publish or look up")
                    if isinstance(request, objects.Put) and len(frames) == 1:
                        self._put(caller.key + peer, request, frames[0].buffer)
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
        shelf = self._shelf
        match request:
            case objects.ListNames():
                return objects.Names(tuple(sorted(shelf.names())))
            case objects.Lookup(client, name, known):
                entries = self._entries(name)
                self._holds.setdefault((caller.key, client), set()).update(entry.digest for entry in entries)
                if not known or known != objects.version_of(entries):
                    return objects.Name(name, entries)
            case objects.Hold(client, digests):
                missing = tuple(digest for digest in digests if not shelf.has(digest))
                self._sweep_due |= not self._holds.get((caller.key, client), set()).issubset(digests)
                self._holds[caller.key, client] = set(digests)
                return objects.Missing(missing)
            case objects.MayName(name, entries):
                self._check_naming(name, entries, caller)
            case objects.Name(name, entries):
                self._check_naming(name, entries, caller)
                for entry in entries:
                    Spec(entry.dtype, entry.shape).checked()
                    if not shelf.has(entry.digest):
                        raise ProtocolError(f"{name!r} names a tensor that the store does not have")
                if (replaced := shelf.names().get(name)) != entries:
                    shelf.set_name(name, entries, caller.name)
                    self._sweep_due |= replaced is not None
                    self._list_published()
            case objects.Unname(name):
                self._entries(name)
                self._check_owner(name, caller)
                shelf.set_name(name, None)
                self._list_published()
                self._sweep_due = True
            case _:
                raise ProtocolError(f"a malformed {type(request).__name__}")
        return objects.Outcome()

    def _list_published(self) -> None:
        # A damaged catalogue may hold any dtype and shape, which is for a lookup to report.
        self.published = tuple(
            PublishedStatus(name, min(2**63, abs(sum(prod(e.shape) * ITEMSIZE.get(e.dtype, 0) for e in entries))))
            for name, entries in sorted(self._shelf.names().items())
        )

    def _check_naming(self, name: str, entries: tuple[objects.Entry, ...], caller: Caller) -> None:
        objects.check_name(name)
        names = self._shelf.names()
        if name not in names and len(names) >= objects.MAX_NAMES:
            raise Error(f"the pool has reached its limit of {objects.MAX_NAMES} published names. Unpublish some.")
        # Publishing what is there already changes nothing, so anyone may.
        if names.get(name, entries) != entries:
            self._check_owner(name, caller)

    def _check_owner(self, name: str, caller: Caller) -> None:
        owner = self._shelf.owner(name)
        if owner != caller.name and not caller.acts_as("operator"):
            raise AuthError(
                f"{name!r} was published by {owner or 'the pool'}, so only that key or an operator's can replace "
                "or remove it. Choose another name."
            )

    def _entries(self, name: str) -> tuple[objects.Entry, ...]:
        names = self._shelf.names()
        if name not in names:
            known = ", ".join(map(repr, sorted(names)[:20])) or "nothing"
            raise KeyError(f"nothing is published as {name!r}. The pool has {known}.")
        return names[name]

    def _put(self, peer: bytes, put: objects.Put, piece: memoryview) -> None:
        data = self._arriving.pop(peer, (0.0, bytearray()))[1]
        if self._shelf.has(put.digest):
            return
        spec = Spec(put.dtype, put.shape).checked()
        if put.offset != len(data) or len(data) + len(piece) > spec.nbytes:
            raise ProtocolError("the pieces of a published tensor do not add up")
        data += piece
        if len(data) < spec.nbytes:
            self._arriving[peer] = (time.monotonic(), data)
            return
        content = np.frombuffer(data, np.uint8)
        if objects.digest_of(spec, content) != put.digest:
            raise ValueError("the tensor changed while it was being published")
        self._shelf.write(put.digest, spec, content)

    def _tidy(self) -> None:
        now = time.monotonic()
        if now >= self._next_review:
            self._next_review = now + _POLL_MS / 1000
            self._arriving = {p: item for p, item in self._arriving.items() if now - item[0] < _ABANDONED_SECONDS}
            for client in [client for client in self._holds if client not in self._clients]:
                del self._holds[client]
                self._sweep_due = True
        if self._sweep_due and now >= self._sweep_after:
            self._sweep_due = False
            try:
                self._shelf.sweep(set().union(*self._holds.values()))
                self._list_published()  # at the start, the last pool may still have had the store
            except (Error, OSError) as error:
                log.warning("%s", error)
