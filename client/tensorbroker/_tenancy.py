"""A client's standing with its pool: its lease, and the published content that it holds."""

import os
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, TypeVar

from tensorbroker._broker_link import FIRST_CONTACT_SECONDS, BrokerLink
from tensorbroker._channel import Channel
from tensorbroker._lineage import Blob
from tensorbroker._options import Options
from tensorbroker._patience import Patience
from tensorbroker._session.claims import Claim
from tensorbroker._session.locks import if_free, when_free
from tensorbroker_protocol import addresses, control, linux, objects, places
from tensorbroker_protocol.errors import BackendUnavailable, FallbackWarning, WorkerLost
from tensorbroker_protocol.version import VERSION

T = TypeVar("T")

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
        self._claim: Claim | None = None
        self._store_lock = threading.Lock()
        self._store: objects.StoreLink | None = None  # while it is idle

    @property
    def memory_limit(self) -> int:
        assert self.lease is not None
        worker: int = dict(self.lease.capabilities.limits)["memory_bytes"]
        return min(worker, self.lease.memory_limit or worker)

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
                self.lease = lease = lease.replace(
                    address=addresses.reached_through(lease.address, self.broker.address),
                    store=addresses.reached_through(lease.store, self.broker.address),
                    blamed=blamed,
                )
                self.close_store()
                if self._blobs:
                    self.with_store(self.hold)
                if lease.fallback is not None and (previous is None or previous.fallback is None):
                    warn_of_fallback(f'using a CPU worker. {lease.fallback} Pass backend="cpu" to silence this.')
                return Channel(lease, self.broker.keys, patience)
            except (BackendUnavailable, ConnectionError) as error:
                if previous is None and isinstance(error, BackendUnavailable):
                    raise
                # Time spent in a live broker's queue is not time that the pool was away.
                give_up = max(give_up, self.broker.left_waiting + RETURN_SECONDS)
                if time.monotonic() > give_up or self._closed_for_good():
                    raise WorkerLost(f"the worker is gone, and no other can be had: {error}") from None
            time.sleep(patience.slice())

    def with_store(self, business: Callable[[objects.StoreLink], T]) -> T:
        """One thread at a time, so that a list of holds never overtakes a lookup."""

        def transact() -> T:
            assert self.lease is not None
            link, self._store = self._store, None
            link = link or objects.StoreLink(self.lease.store, self.broker.keys, self._options.timeout)
            try:
                result = business(link)
            except BaseException:
                link.close()  # an answer may yet come, and must not be taken for the next one's
                raise
            self._store = link
            return result

        return when_free(self._store_lock, Patience(self._options.timeout), transact)

    def close_store(self) -> None:
        def close() -> None:
            link, self._store = self._store, None
            if link is not None:
                link.close()

        if_free(self._store_lock, 1, close)

    def leave(self) -> None:
        """Give up the lease, and what is held."""

        def let_go() -> None:
            claim, self._claim, link, self._store = self._claim, None, self._store, None
            if link is not None and claim is not None and not claim.shared:
                link.leave(objects.Hold(self.identity, (), claim.name))
            elif link is not None:
                link.close()

        if_free(self._store_lock, 1, let_go)
        self.broker.leave()

    def blob(self, digest: str) -> Blob:
        blob = self._blobs.get(digest)
        if blob is None:
            blob = self._blobs[digest] = Blob(digest)
            weakref.finalize(blob, self._release).atexit = False
        return blob

    def hold(self, store: objects.StoreLink) -> tuple[str, ...]:
        """Tell the store what this client holds. Returns the digests that the store lacks."""
        self.released = False
        # They are listed first, so that a list from after a fork never goes under a claim from before it.
        digests, claim = tuple(self._blobs), self._claim
        if claim is None or claim.shared:
            claim = Claim()
        earlier, self._claim = self._claim, claim
        try:
            missing: objects.Missing = store.ask(objects.Hold(self.identity, digests, claim.name))
        except BaseException:
            self.released = True
            self._claim = earlier or claim
            raise
        return missing.digests

    def look_up(self, store: objects.StoreLink, name: str, known: str) -> Any:
        if self._claim is None or self._claim.shared:
            self.hold(store)
        assert self._claim is not None
        return store.ask(objects.Lookup(self.identity, name, known, self._claim.name))

    def share_claim(self) -> None:
        """Around a fork."""
        if (claim := self._claim) is not None:
            claim.shared = True

    def after_fork(self) -> None:
        self.share_claim()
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
