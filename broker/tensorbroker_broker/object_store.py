"""Serves published objects to clients and workers, on a thread of its own so that leases never wait."""

import contextlib
import logging
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np

from tensorbroker_broker.shelf import Shelf
from tensorbroker_protocol import objects, sockets
from tensorbroker_protocol.compute import CHUNK_BYTES
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.errors import Error, Failure, ProtocolError

log = logging.getLogger(__name__)

# After a restart, clients get this long to say what they hold before older content can be deleted.
_GRACE_SECONDS = 30
_ABANDONED_SECONDS = 120
_POLL_MS = 500


class ObjectStore:
    def __init__(self, address: str, folder: Path) -> None:
        self.clients: frozenset[bytes] = frozenset()  # those with a lease; the broker's loop replaces this
        self._address = address
        self._shelf = Shelf(folder)
        self._socket = sockets.listen(address)
        self._holds: dict[bytes, set[str]] = {}
        self._arriving: dict[bytes, tuple[float, bytearray]] = {}
        self._sweep_due = True
        self._sweep_after = time.monotonic() + (_GRACE_SECONDS if folder.exists() else 0)
        self._stopping = False
        self._thread = threading.Thread(target=self._serve, name="store", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping = True
        waker = sockets.Link(self._address)
        with contextlib.suppress(ConnectionError):
            waker.send(objects.TO_STORE.encode([objects.ListNames()]))
        self._thread.join()
        waker.close()

    def _serve(self) -> None:
        while not self._stopping:
            if self._socket.poll(_POLL_MS):
                peer, header, *frames = self._socket.recv_multipart()
                answer, frame = self._answer(peer, header, frames)
                self._tidy()
                sockets.reply(self._socket, peer, objects.FROM_STORE.encode([answer]), frame)
            else:
                self._tidy()
        self._socket.close(0)
        self._shelf.close()

    def _answer(self, peer: bytes, header: bytes, frames: list[bytes]) -> tuple[Any, Any]:
        try:
            match objects.TO_STORE.decode(header):
                case [objects.Get(digest, offset)] if offset >= 0:
                    return objects.Outcome(), self._shelf.read(digest, offset, CHUNK_BYTES)
                case [objects.Put() as put] if len(frames) == 1:
                    self._put(peer, put, frames[0])
                    return objects.Outcome(), None
                case [request]:
                    return self._manage(request), None
            raise ProtocolError("the store takes one request at a time")
        except OSError as error:
            return objects.Outcome(Failure("Error", f"the pool cannot use its store: {error}")), None
        except Exception as error:
            if not isinstance(error, Error | KeyError | ValueError | TypeError):
                log.exception("the store failed")
            return objects.Outcome(Failure.of(error)), None

    def _manage(self, request: Any) -> Any:
        shelf = self._shelf
        match request:
            case objects.ListNames():
                return objects.Names(tuple(sorted(shelf.names())))
            case objects.Lookup(client, name):
                entries = self._entries(name)
                self._holds.setdefault(client, set()).update(entry.digest for entry in entries)
                return objects.Name(name, entries)
            case objects.Hold(client, digests):
                missing = tuple(digest for digest in digests if not shelf.has(digest))
                self._sweep_due |= not self._holds.get(client, set()).issubset(digests)
                self._holds[client] = set(digests)
                return objects.Missing(missing)
            case objects.Name(name, entries):
                for entry in entries:
                    Spec(entry.dtype, entry.shape).checked()
                    if not shelf.has(entry.digest):
                        raise ProtocolError(f"{name!r} names a tensor that the store does not have")
                if shelf.names().get(name) != entries:
                    shelf.set_name(name, entries)
            case objects.Doubt(digest):
                shelf.drop_if_damaged(digest)
            case objects.Unname(name):
                self._entries(name)
                shelf.set_name(name, None)
            case _:
                raise ProtocolError(f"a malformed {type(request).__name__}")
        self._sweep_due = True
        return objects.Outcome()

    def _entries(self, name: str) -> tuple[objects.Entry, ...]:
        names = self._shelf.names()
        if name not in names:
            known = ", ".join(map(repr, sorted(names)[:20])) or "nothing"
            raise KeyError(f"nothing is published as {name!r}. The pool has {known}.")
        return names[name]

    def _put(self, peer: bytes, put: objects.Put, piece: bytes) -> None:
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
        self._arriving = {p: item for p, item in self._arriving.items() if now - item[0] < _ABANDONED_SECONDS}
        for client in self._holds.keys() - self.clients:
            del self._holds[client]
            self._sweep_due = True
        if self._sweep_due and now >= self._sweep_after:
            self._sweep_due = False
            try:
                self._shelf.sweep(set().union(*self._holds.values()))
            except (Error, OSError) as error:
                log.warning("%s", error)
