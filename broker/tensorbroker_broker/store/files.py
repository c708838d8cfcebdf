"""Published objects on disk.

Format 1 is a folder with `names.msgpack`, which holds [1, [[name, entries, owner], ...]], and one
`<digest>.safetensors` for each distinct tensor. That file holds the tensor's bytes as one uint8 array.
"""

import contextlib
import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

import safetensors
import safetensors.numpy

from tensorbroker_protocol import codec, places
from tensorbroker_protocol.dtypes import Array, Spec
from tensorbroker_protocol.errors import Error, ProtocolError
from tensorbroker_protocol.objects import Entry, digest_of
from tensorbroker_protocol.records import Record

T = TypeVar("T")
FORMAT = 1
_DIGEST = re.compile(r"[0-9a-f]{64}")
_OWN_FILE = re.compile(r"([0-9a-f]{64})\.safetensors")
# What a kill leaves in the middle of a write. The first is safetensors' own.
_UNFINISHED = re.compile(r"\.tmp[0-9A-Za-z]{6}|[0-9a-f]{64}\.partial|names\.msgpack\.\d+\.partial")


class _Header(Record):
    format: int


class _Object(Record):
    name: str
    entries: tuple[Entry, ...]
    owner: str = ""


class _Catalogue(Record):
    format: int
    objects: tuple[_Object, ...]


def read_versioned(path: Path, version: int, kind: type[T]) -> T:
    """A record whose first field is its format. Raises ProtocolError if it is damaged."""
    content = path.read_bytes()
    if (found := codec.read(content, _Header).format) != version:
        raise Error(
            f"{path} has format {found}, and this release reads format {version}. "
            "Upgrade tensorbroker, or start the pool with another --store."
        )
    return codec.read(content, kind)


class ObjectFiles:
    """The folder is made at the first write. One that cannot be read is refused, and left as it is."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._catalogue = folder / "names.msgpack"
        self._spare = folder / "names.spare"
        self._lock = places.FileLock(folder / "lock")
        self._names: dict[str, tuple[Entry, ...]] = {}
        self._loaded = 0  # the time of the catalogue that was read
        self._owners: dict[str, str] = {}

    def names(self) -> dict[str, tuple[Entry, ...]]:
        if self._lock.held():
            return self._names
        if not self._folder.exists():
            return {}
        try:
            self.take()
        except OSError:
            # A store that is read-only takes no lock.
            if not self._catalogue.exists() or self._catalogue.stat().st_mtime_ns != self._loaded:
                self._names = self._load()
        return self._names

    def is_taken(self) -> bool:
        return self._lock.held()

    def owner(self, name: str) -> str:
        """The name of the key that published it. Empty if there was none."""
        return self._owners[name] if name in self.names() else ""

    def names_of(self, owner: str) -> list[str]:
        return [name for name in self.names() if self._owners[name] == owner]

    def set_name(self, name: str, entries: tuple[Entry, ...] | None, owner: str = "") -> None:
        names = {key: value for key, value in (self.take() | {name: entries}).items() if value is not None}
        owners = {key: owner if key == name else self._owners[key] for key in names}
        catalogue = _Catalogue(FORMAT, tuple(_Object(key, value, owners[key]) for key, value in names.items()))
        # The spare has room for a shorter catalogue even on a full disk, which is when names are removed.
        with open(os.open(self._spare, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.write(codec.pack(catalogue))
            file.truncate()
        places.commit_file(self._spare, self._catalogue)
        self._names, self._owners = names, owners
        self._reserve()

    def has(self, digest: str) -> bool:
        return self._path(digest).exists()

    def size(self, digest: str) -> int:
        """The bytes of a stored tensor, or 0 if it is missing or damaged."""
        try:
            with safetensors.safe_open(self._path(digest), "numpy") as file:
                size: int = file.get_slice("bytes").get_shape()[0]
        except (FileNotFoundError, safetensors.SafetensorError):
            return 0
        return size

    def write(self, digest: str, spec: Spec, data: Array) -> None:
        self.take()
        partial = self._path(digest).with_suffix(".partial")
        description = json.dumps({"format": FORMAT, "dtype": spec.dtype, "shape": spec.shape})
        try:
            safetensors.numpy.save_file({"bytes": data}, partial, {"tensorbroker": description})
            places.commit_file(partial, self._path(digest))
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        finally:
            partial.unlink(missing_ok=True)

    def read(self, digest: str, offset: int, length: int) -> Array:
        if not self.has(digest):
            raise KeyError(
                f"published tensor {digest[:12]} is no longer in the pool: look it up or publish it again"
            )
        try:
            with safetensors.safe_open(self._path(digest), "numpy") as file:
                stored = file.get_slice("bytes")
                piece: Array = stored[offset : min(offset + length, stored.get_shape()[0])]
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self._path(digest)} is damaged ({error}): publish it again") from None
        return piece

    def drop_if_damaged(self, digest: str) -> None:
        path = self._path(digest)
        damage = (FileNotFoundError, safetensors.SafetensorError, KeyError, TypeError, ValueError)
        with contextlib.suppress(*damage), safetensors.safe_open(path, "numpy") as file:
            described = json.loads(file.metadata()["tensorbroker"])
            if digest_of(Spec(described["dtype"], tuple(described["shape"])), file.get_tensor("bytes")) == digest:
                return
        with contextlib.suppress(OSError):
            self.take()
            path.unlink()

    def sweep(self, held: Collection[str]) -> None:
        """Delete the content that no name points to and no client holds."""
        if not self._folder.exists():
            return
        kept = {entry.digest for entries in self.take().values() for entry in entries}.union(held)
        for path in self._folder.iterdir():
            if (match := _OWN_FILE.fullmatch(path.name)) and match[1] not in kept:
                path.unlink()

    def take(self) -> dict[str, tuple[Entry, ...]]:
        """Have the store to ourselves, so that it can be written to. Returns its names."""
        if not self._lock.held():
            self._lock.release()
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._lock.acquire():
                raise Error(f"another pool is using the store {self._folder}: give each its own --store")
            try:
                self._names = self._load()
                for path in self._folder.iterdir():
                    if _UNFINISHED.fullmatch(path.name):
                        path.unlink()
            except BaseException:
                self._lock.release()
                raise
            if not self._spare.exists():
                self._reserve()
        return self._names

    def close(self) -> None:
        self._lock.release()

    def _path(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise ProtocolError(f"{digest!r:.80} is not a digest")
        return self._folder / f"{digest}.safetensors"

    def _reserve(self) -> None:
        with contextlib.suppress(OSError):
            self._spare.write_bytes(self._catalogue.read_bytes())

    def _load(self) -> dict[str, tuple[Entry, ...]]:
        if not self._catalogue.exists():
            return {}
        try:
            changed = self._catalogue.stat().st_mtime_ns
            stored = read_versioned(self._catalogue, FORMAT, _Catalogue).objects
            self._loaded = changed
            self._owners = {item.name: item.owner for item in stored}
            return {item.name: item.entries for item in stored}
        except ProtocolError as error:
            raise Error(
                f"{self._catalogue} is damaged ({error}). Restore it, or start the pool with another --store."
            ) from None
