"""A client's dealings with the pool's store, which keeps the published content that the client holds."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from tensorbroker._graph.origins import Blob
from tensorbroker._transport.deadline import Deadline
from tensorbroker._transport.locks import if_free, when_free
from tensorbroker_protocol.host import linux
from tensorbroker_protocol.host.keys import Keys
from tensorbroker_protocol.messages import objects

T = TypeVar("T")


class _Claim:
    """The name that content is held under, with a witness by which the pool sees that someone still has it.

    A fork copies the witness. Parent and child then leave this claim as it is, and each makes a new one.
    """

    def __init__(self) -> None:
        self.name = os.urandom(objects.CLAIM_BYTES)
        self.shared = False
        self._witness = None
        with contextlib.suppress(OSError):
            self._witness = linux.create_witness(self.name.hex())

    def close(self) -> None:
        witness, self._witness = self._witness, None
        if witness is not None:
            linux.close_witness(witness, self.name.hex())

    __del__ = close


class StoreClient:
    def __init__(self, keys: Keys | None, timeout: float | None, on_release: Callable[[], None]) -> None:
        self.address = ""
        self.released = False  # a blob has been dropped since the store was last told
        self._keys = keys
        self._timeout = timeout
        self._on_release = on_release
        self._client = b""
        self._blobs: weakref.WeakValueDictionary[str, Blob] = weakref.WeakValueDictionary()
        self._claim: _Claim | None = None
        self._lock = threading.Lock()
        self._link: objects.StoreLink | None = None  # while it is idle

    def connect(self, address: str, client: bytes) -> None:
        """With each new lease, since the pool may be a new one."""
        self.address, self._client = address, client
        if_free(self._lock, 1, self._close_link)
        if self._blobs:
            self.transact(self.hold)

    def transact(self, business: Callable[[objects.StoreLink], T]) -> T:
        """One thread at a time, so that a list of holds never overtakes a lookup."""

        def on_link() -> T:
            link, self._link = self._link, None
            link = link or objects.StoreLink(self.address, self._keys, self._timeout)
            try:
                result = business(link)
            except BaseException:
                link.close()  # an answer may yet come, and must not be taken for the next one's
                raise
            self._link = link
            return result

        return when_free(self._lock, Deadline(self._timeout), on_link)

    def blob(self, digest: str) -> Blob:
        blob = self._blobs.get(digest)
        if blob is None:
            blob = self._blobs[digest] = Blob(digest)
            weakref.finalize(blob, self._release).atexit = False
        return blob

    def hold(self, link: objects.StoreLink) -> tuple[str, ...]:
        """Tell the store what this client holds. Returns the digests that the store lacks."""
        self.released = False
        # They are listed first, so that a list from after a fork never goes under a claim from before it.
        digests, claim = tuple(self._blobs), self._claim
        if claim is None or claim.shared:
            claim = _Claim()
        earlier, self._claim = self._claim, claim
        try:
            missing: objects.Missing = link.ask(objects.Hold(self._client, digests, claim.name))
        except BaseException:
            self.released = True
            self._claim = earlier or claim
            raise
        return missing.digests

    def look_up(self, link: objects.StoreLink, name: str, known: str) -> Any:
        if self._claim is None or self._claim.shared:
            self.hold(link)
        assert self._claim is not None
        return link.ask(objects.Lookup(self._client, name, known, self._claim.name))

    def leave(self) -> None:
        """Give up what is held, unless a forked process shares it."""

        def let_go() -> None:
            claim, self._claim = self._claim, None
            if claim is not None and not claim.shared:
                # A request that failed or was interrupted has left no link.
                with contextlib.suppress(OSError):
                    self._link = self._link or objects.StoreLink(self.address, self._keys)
                    self._link.leave(objects.Hold(self._client, (), claim.name))
            self._close_link()

        if_free(self._lock, 1, let_go)

    def share_claim(self) -> None:
        """Note that a forked process has the claim too, so that neither changes it."""
        if (claim := self._claim) is not None:
            claim.shared = True

    def after_fork(self) -> None:
        self.share_claim()
        self._lock, self._link = threading.Lock(), None

    def _close_link(self) -> None:
        link, self._link = self._link, None
        if link is not None:
            link.close()

    def _release(self) -> None:
        self.released = True
        self._on_release()
