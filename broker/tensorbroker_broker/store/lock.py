"""The lock by which pools agree on the use of a store.

The first byte of its file is locked for as long as a pool uses the store, and the second while one changes the
catalogue.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

_USE, _CATALOGUE = 0, 1
# Long enough for a pool that is ending, or that is deleting content.
_WAIT_SECONDS = 3.0
_RETRY_SECONDS = 0.01


class StoreLock:
    def __init__(self, path: Path, shareable: bool) -> None:
        self._path = path
        self._mode = fcntl.LOCK_SH if shareable else fcntl.LOCK_EX
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """False if another pool keeps the store to itself, or if this one must."""
        give_up = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < give_up:
            self._close()
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            # The last holder may have removed the file between our open and our lock.
            if self._try(self._mode) and self.held():
                return True
            time.sleep(_RETRY_SECONDS)
        self._close()
        return False

    def held(self) -> bool:
        """False too once its file has been deleted, since another process can then take the lock."""
        try:
            return self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self._path.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    @contextlib.contextmanager
    def alone(self) -> Iterator[bool]:
        """True if no other pool uses the store, and then none can begin to before the block ends."""
        is_alone = self.held() and self._try(fcntl.LOCK_EX)
        try:
            yield is_alone
        finally:
            if is_alone:
                self._try(self._mode)

    @contextlib.contextmanager
    def changing_catalogue(self) -> Iterator[None]:
        assert self._descriptor is not None
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX, 1, _CATALOGUE)
        try:
            yield
        finally:
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, _CATALOGUE)

    def release(self) -> None:
        with contextlib.suppress(OSError), self.alone() as is_last:  # the folder may have become read-only
            if is_last:
                self._path.unlink()
        self._close()

    def _try(self, mode: int) -> bool:
        assert self._descriptor is not None
        try:
            fcntl.lockf(self._descriptor, mode | fcntl.LOCK_NB, 1, _USE)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
