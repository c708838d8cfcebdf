"""The file that lists a store's names, and the spare copy of it.

Format 3 is msgpack's [3, checksum, [[name, entries, owner, private, published], ...]]. Format 2 lacks `published`.
Format 1 also has neither the checksum nor `private`, so all of its names are shared.
"""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import TypeVar

from msgspec import Raw

from tensorbroker_broker.store.names import Names, Object
from tensorbroker_protocol import codec
from tensorbroker_protocol.errors import Error, ProtocolError
from tensorbroker_protocol.host import places
from tensorbroker_protocol.records import Record

T = TypeVar("T")
FORMAT = 3
_HEAD_BYTES = 64  # which hold the checksum


class _Header(Record):
    format: int


class _First(Record):
    format: int
    objects: tuple[Object, ...]


class _Checked(Record):
    format: int
    checksum: bytes
    objects: Raw


def read_versioned(path: Path, kinds: dict[int, type[T]]) -> T:
    """A record whose first field is its format. Raises ProtocolError if it is damaged."""
    content = path.read_bytes()
    if (found := codec.read(content, _Header).format) not in kinds:
        raise Error(
            f"{path} has format {found}, and this release reads up to format {max(kinds)}. "
            "Upgrade tensorbroker, or start the pool with another --store."
        )
    return codec.read(content, kinds[found])


def _read(path: Path) -> tuple[Names, bool]:
    """The names, and whether a checksum vouches for them."""
    kinds: dict[int, type[_First | _Checked]] = {1: _First, 2: _Checked, FORMAT: _Checked}
    if isinstance(stored := read_versioned(path, kinds), _First):
        return Names(stored.objects), False
    if stored.checksum != hashlib.sha256(listed := bytes(stored.objects)).digest():
        raise ProtocolError("it fails its checksum")
    return Names(codec.read(listed, tuple[Object, ...])), True


class Catalogue:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "names.msgpack"
        self.spare = folder / "names.spare"
        self.is_damaged = False  # the names are the spare's
        self._names = Names()
        self._stamp: tuple[int, bytes] | None = None

    def names(self) -> Names:
        """Another pool may have changed them since the last call."""
        if (stamp := self._current_stamp()) != self._stamp:
            self._names = Names() if stamp is None else self._load()
            self._stamp = stamp
        return self._names

    def write(self, names: Names) -> None:
        listed = codec.pack(tuple(names))
        # The spare has room for a shorter catalogue even on a full disk, which is when names are removed.
        with open(os.open(self.spare, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(codec.pack(_Checked(FORMAT, hashlib.sha256(listed).digest(), Raw(listed))))
            file.truncate()
        places.commit_file(self.spare, self.path)
        self._names, self._stamp = names, self._current_stamp()
        self._copy_to_spare()

    def mend(self) -> None:
        """Make the damaged or missing one of the two files from the other."""
        self.names()
        if self.is_damaged:
            places.commit_file(self.spare, self.path)
            self.is_damaged = False
        if not self.spare.exists():
            self._copy_to_spare()

    def _copy_to_spare(self) -> None:
        with contextlib.suppress(OSError):
            content = self.path.read_bytes()
            self.spare.touch(0o600)
            self.spare.write_bytes(content)

    def _current_stamp(self) -> tuple[int, bytes] | None:
        try:
            with open(self.path, "rb", buffering=0) as file:
                return os.fstat(file.fileno()).st_mtime_ns, file.read(_HEAD_BYTES)
        except FileNotFoundError:
            return None

    def _load(self) -> Names:
        self.is_damaged = False
        try:
            return _read(self.path)[0]
        except ProtocolError as error:
            with contextlib.suppress(OSError, Error):
                # Only a checksum shows that the spare is whole.
                spare, self.is_damaged = _read(self.spare)
                if self.is_damaged:
                    return spare
            raise Error(
                f"{self.path} is damaged ({error}). Restore it, or start the pool with another --store."
            ) from None
