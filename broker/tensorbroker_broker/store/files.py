"""Published objects on disk.

A store is a folder with a catalogue, and one `<digest>.safetensors` for each distinct tensor. That file holds the
tensor's bytes as one uint8 array.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

import safetensors
import safetensors.numpy

from tensorbroker_broker.store.catalogue import Catalogue
from tensorbroker_broker.store.lock import StoreLock
from tensorbroker_broker.store.names import Names
from tensorbroker_protocol.errors import Error, ProtocolError
from tensorbroker_protocol.host import places
from tensorbroker_protocol.messages import objects
from tensorbroker_protocol.ops.dtypes import Array, Spec

_TENSOR_FORMAT = 1
_DIGEST = re.compile(r"[0-9a-f]{64}")
_OWN_FILE = re.compile(r"([0-9a-f]{64})\.safetensors")
# What a kill leaves in the middle of a write. The first is safetensors' own.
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
            with safetensors.safe_open(self.path(digest), "numpy") as file:
                size: int = file.get_slice("bytes").get_shape()[0]
        except (FileNotFoundError, safetensors.SafetensorError):
            return 0
        return size

    def write(self, digest: str, spec: Spec, data: Array) -> None:
        self.take()
        partial = self.path(digest).with_suffix(f".{os.urandom(8).hex()}.partial")
        description = json.dumps({"format": _TENSOR_FORMAT, "dtype": spec.dtype, "shape": spec.shape})
        try:
            safetensors.numpy.save_file({"bytes": data}, partial, {"tensorbroker": description})
            places.commit_file(partial, self.path(digest))
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        finally:
            partial.unlink(missing_ok=True)

    def read(self, digest: str, offset: int, length: int) -> Array:
        if not self.has(digest):
            raise objects.absent(digest)
        try:
            with safetensors.safe_open(self.path(digest), "numpy") as file:
                stored = file.get_slice("bytes")
                piece: Array = stored[offset : min(offset + length, stored.get_shape()[0])]
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self.path(digest)} is damaged ({error}): publish it again") from None
        return piece

    def drop_if_damaged(self, digest: str) -> None:
        if not self.has(digest):
            return
        damage = (safetensors.SafetensorError, KeyError, TypeError, ValueError)
        with contextlib.suppress(*damage), safetensors.safe_open(self.path(digest), "numpy") as file:
            described = json.loads(file.metadata()["tensorbroker"])
            spec = Spec(described["dtype"], tuple(described["shape"]))
            if objects.digest_of(spec, file.get_tensor("bytes")) == digest:
                return
        self.take()
        self.path(digest).unlink(missing_ok=True)

    def sweep(self, held: Collection[str]) -> None:
        """Delete the content that no name points to and no client holds. The store must be this pool's alone."""
        if not self.folder.exists():
            return
        kept = set(held).union(*self.take().digests.values())
        for path in self.folder.iterdir():
            match = _OWN_FILE.fullmatch(path.name)
            if _UNFINISHED.fullmatch(path.name) or (match and match[1] not in kept):
                path.unlink()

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
        if not _DIGEST.fullmatch(digest):
            raise ProtocolError(f"{digest!r:.80} is not a digest")
        return self.folder / f"{digest}.safetensors"
