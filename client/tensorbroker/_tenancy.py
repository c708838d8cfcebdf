"""A client's standing with its pool: its lease, and the published content that it holds."""

import contextlib
import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import PurePath

from tensorbroker._broker_link import FIRST_CONTACT_SECONDS, BrokerLink
from tensorbroker._channel import Channel
from tensorbroker._lineage import Blob
from tensorbroker._options import Options
from tensorbroker._patience import Patience
from tensorbroker_protocol import VERSION, addresses, control, linux, objects, places
from tensorbroker_protocol.errors import BackendUnavailable, FallbackWarning, WorkerLost

# How long a pool that has gone gets to come back.
RETURN_SECONDS = 15.0
_PACKAGE = os.path.dirname(__file__) + os.sep


def warn_of_fallback(message: str) -> None:
    """Warn at the caller's line, however deep in the package this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FallbackWarning, stacklevel=level)


class Tenancy:
    def __init__(self, address: str | None, options: Options, on_release: Callable[[], None]) -> None:
        self.address = address
        self.broker = BrokerLink(address, options=options)
        self.identity = os.urandom(16)
        self.lease: control.Lease | None = None
        self.released = False  # a blob has been dropped since the store was last told
        self._options = options
        self._on_release = on_release
        self._blobs: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._store_lock = threading.Lock()
        self._store: objects.StoreLink | None = None  # while it is idle

    def connect(self, patience: Patience) -> Channel:
        """Take a lease, in place of the last one if there was one."""
        options, previous, pid = self._options, self.lease, os.getpid()
        hello = control.Hello(
            VERSION,
            self.identity,
            pid,
            linux.process_key(pid),
            options.backend,
            options.require,
            options.terms,
            _program(),
        )
        give_up = time.monotonic() + RETURN_SECONDS
        blamed = False
        while True:
            try:
                lease: control.Lease = self.broker.ask(hello, 0 if previous else FIRST_CONTACT_SECONDS, patience)
                blamed |= lease.blamed
                self.lease = lease = lease._replace(
                    address=addresses.reached_through(lease.address, self.broker.address),
                    store=addresses.reached_through(lease.store, self.broker.address),
                    blamed=blamed,
                )
                self.close_store()
                if self._blobs:
                    with self.store() as store:
                        self.hold(store)
                if lease.fallback is not None and (previous is None or previous.fallback is None):
                    warn_of_fallback(f'using a CPU worker. {lease.fallback} Pass backend="cpu" to silence this.')
                return Channel(lease, self.broker.keys, patience)
            except (BackendUnavailable, ConnectionError) as error:
                if previous is None and isinstance(error, BackendUnavailable):
                    raise
                if time.monotonic() > give_up or self._closed_for_good():
                    raise WorkerLost(f"the worker is gone, and no other can be had: {error}") from None
            time.sleep(patience.slice())

    @contextlib.contextmanager
    def store(self) -> Iterator[objects.StoreLink]:
        """One thread at a time, so that a list of holds never overtakes a lookup."""
        assert self.lease is not None
        with self._store_lock:
            link, self._store = self._store or objects.StoreLink(self.lease.store, self.broker.keys), None
            try:
                yield link
            except BaseException:
                link.close()  # an answer may yet come, and must not be taken for the next one's
                raise
            self._store = link

    def close_store(self) -> None:
        if self._store_lock.acquire(timeout=1):
            link, self._store = self._store, None
            self._store_lock.release()
            if link is not None:
                link.close()

    def blob(self, digest: str) -> Blob:
        blob = self._blobs.get(digest)
        if blob is None:
            blob = self._blobs[digest] = Blob(digest)
            weakref.finalize(blob, self._release).atexit = False
        return blob

    def hold(self, store: objects.StoreLink) -> tuple[str, ...]:
        """Tell the store what this client holds. Returns the digests that the store lacks."""
        self.released = False
        missing: objects.Missing = store.ask(objects.Hold(self.identity, tuple(self._blobs)))
        return missing.digests

    def after_fork(self) -> None:
        self.broker.abandon()
        self.identity = os.urandom(16)
        self._store_lock = threading.Lock()
        self._store = None

    def _closed_for_good(self) -> bool:
        """A private pool removes its folder."""
        return not (self.broker.remote or places.socket_path(self.broker.address).parent.exists())

    def _release(self) -> None:
        self.released = True
        self._on_release()


def _program() -> str:
    """The script's or the module's name, for whoever watches the pool."""
    path = PurePath(sys.argv[0] if sys.argv and sys.argv[0] not in ("", "-", "-c") else "python")
    name = path.parent.name if path.name == "__main__.py" else path.name
    return name[:64].encode(errors="replace").decode()  # it may hold lone surrogates, which msgpack refuses
