"""Published objects on disk.

A store is a folder with a catalogue, and a file for each distinct tensor, as in the protocol's `tensor_files`.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from tensorbroker_broker.store.catalogue import Catalogue
from tensorbroker_broker.store.lock import StoreLock
from tensorbroker_broker.store.names import Names
from tensorbroker_protocol import tensor_files
from tensorbroker_protocol.errors import Error
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.tensor_files import TensorFile

_OWN_FILE = re.compile(r"([0-9a-f]{64})\.safetensors")
# What a kill leaves in the middle of a write. The first is in stores that the safetensors library wrote.
_UNFINISHED = re.compile(r"\.tmp[0-9A-Za-z]{6}|([0-9a-f]{64}|names\.msgpack)(\.[0-9a-f]+)?\.partial")


class ObjectFiles:
    """The folder is made at the first write. One that cannot be read is refused, and left as it is."""

    def __init__(self, folder: Path, shareable: bool = False) -> None:
        self.folder = folder
        self._catalogue = Catalogue(folder)
        self._lock = StoreLock(folder / "lock", shareable)

    def names(self) -> Names:
        if not self._lock.held() and self.folder.exists():
            with contextlib.suppress(OSError):  # a store that is read-only takes no lock
                self.take()
        return self._catalogue.names()

    def is_taken(self) -> bool:
        return self._lock.held()

    def alone(self) -> contextlib.AbstractContextManager[bool]:
        """True if no other pool uses the store. Only then is it known what all clients hold."""
        return self._lock.alone()

    def change(self, changed: Callable[[Names], Names]) -> bool:
        """`changed` takes the names as they are now. False if it returns the same."""
        if changed(before := self.names()) is before:
            return False  # which a read-only store allows too
        self.take()
        with self._lock.changing_catalogue():
            self._catalogue.mend()
            self._catalogue.write(changed(self._catalogue.names()))
        return True

    def changed_at(self) -> int:
        return self._catalogue.path.stat().st_mtime_ns if self._catalogue.path.exists() else 0

    def digests(self) -> list[str]:
        return [match[1] for name in os.listdir(self.folder) if (match := _OWN_FILE.fullmatch(name))]

    def has(self, digest: str) -> bool:
        return self.path(digest).exists()

    def size(self, digest: str) -> int:
        """The bytes of a stored tensor, or 0 if it is missing or damaged."""
        try:
            with TensorFile(self.path(digest)) as file:
                return file.size
        except (FileNotFoundError, ValueError):
            return 0

    def partial_path(self, digest: str) -> Path:
        """A new name under which to write this tensor, until it is whole."""
        self.take()
        return self.path(digest).with_suffix(f".{os.urandom(8).hex()}.partial")

    def read(self, digest: str, offset: int, length: int) -> bytes:
        try:
            with TensorFile(self.path(digest)) as file:
                return file.read(offset, length)
        except FileNotFoundError:
            raise objects.absent(digest) from None
        except ValueError as error:
            raise ValueError(f"{self.path(digest)} is damaged ({error}): publish it again") from None

    def is_whole(self, digest: str) -> bool:
        """It reads all of the tensor. Any thread may call it."""
        try:
            with TensorFile(self.path(digest)) as file:
                return file.has(digest)
        except (FileNotFoundError, ValueError):
            return False

    def drop_if_damaged(self, digest: str) -> None:
        if self.has(digest) and not self.is_whole(digest):
            self.take()
            self.path(digest).unlink(missing_ok=True)

    def sweep(self, held: Collection[str], arriving: Collection[Path] = ()) -> None:
        """Delete the content that no name points to and no client holds. The store must be this pool's alone."""
        if not self.folder.exists():
            return
        kept = set(held).union(*self.take().digests.values())
        for path in self.folder.iterdir():
            match = _OWN_FILE.fullmatch(path.name)
            if (_UNFINISHED.fullmatch(path.name) and path not in arriving) or (match and match[1] not in kept):
                path.unlink(missing_ok=True)

    def erase(self) -> None:
        """The names go first, so that none is ever without its content."""
        self._catalogue.path.unlink(missing_ok=True)
        self._catalogue.spare.unlink(missing_ok=True)
        self.sweep(())

    def take(self) -> Names:
        """Begin to use the store, so that it can be written to. Returns its names."""
        if not self._lock.held():
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._lock.acquire():
                raise Error(f"another pool is using the store {self.folder}: stop it, or give each its own --store")
            try:
                with self._lock.changing_catalogue():
                    self._catalogue.mend()
            except BaseException:
                self._lock.release()
                raise
        return self._catalogue.names()

    def close(self) -> None:
        self._lock.release()

    def path(self, digest: str) -> Path:
        return tensor_files.path_of(self.folder, digest)
