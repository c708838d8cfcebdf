"""A published tensor on disk. The store writes these files, and workers on its host read them too.

`<digest>.safetensors` holds the tensor's bytes as the uint8 array `bytes`, with its dtype and shape as metadata.
The safetensors library can neither write a piece at a time nor read into given memory, so this does without it.
"""

import json
import os
import re
from pathlib import Path
from typing import Any, Self

from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.messages.objects import PIECE_BYTES, start_digest
from tensorbroker_protocol.ops.dtypes import Array, Spec, raw_bytes

_FORMAT = 1
_DIGEST = re.compile(r"[0-9a-f]{64}")
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 2**12


def path_of(folder: Path, digest: str) -> Path:
    if not _DIGEST.fullmatch(digest):
        raise ProtocolError(f"{digest!r:.80} is not a digest")
    return folder / f"{digest}.safetensors"


def header_for(spec: Spec) -> bytes:
    """All that comes before the tensor's bytes."""
    description = json.dumps({"format": _FORMAT, "dtype": spec.dtype, "shape": spec.shape})
    header = {"__metadata__": {"tensorbroker": description}, "bytes": _array_of(spec.nbytes)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _array_of(size: int) -> dict[str, Any]:
    return {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}


class TensorFile:
    """Opening one raises OSError, or ValueError if its header or its length is damaged."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        try:
            head = os.read(self._descriptor, _MAX_HEADER_BYTES)
            self._start = _LENGTH_BYTES + int.from_bytes(head[:_LENGTH_BYTES], "little")
            self.size = os.fstat(self._descriptor).st_size - self._start
            self._header = json.loads(head[_LENGTH_BYTES : self._start].decode())
            if not isinstance(self._header, dict) or self._header.get("bytes") != _array_of(self.size):
                raise ValueError("its header does not fit its length")
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self._descriptor, max(0, min(length, self.size - offset)), self._start + offset)

    def has(self, digest: str) -> bool:
        """Is this the digest of what the file holds?"""
        try:
            described = json.loads(self._header["__metadata__"]["tensorbroker"])
            found = start_digest(Spec(described["dtype"], tuple(described["shape"])))
        except (KeyError, TypeError, ValueError):
            return False
        for offset in range(0, self.size, PIECE_BYTES):
            found.update(self.read(offset, PIECE_BYTES))
        return found.hexdigest() == digest

    def fills(self, digest: str, spec: Spec, into: Array) -> bool:
        """Read all of it into a contiguous array. True if that then has this digest."""
        if self.size != spec.nbytes:
            return False
        found, data = start_digest(spec), raw_bytes(into).data
        for offset in range(0, self.size, PIECE_BYTES):
            os.preadv(self._descriptor, [piece := data[offset : offset + PIECE_BYTES]], self._start + offset)
            found.update(piece)
        return found.hexdigest() == digest
