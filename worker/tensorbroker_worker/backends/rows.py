"""An input that is still in its callers' own memory."""

from typing import Any

from tensorbroker_protocol.ops.dtypes import Spec

# Bytes, or views of bytes. Each lies at the start of its equal part of a tensor, and the rest of that is padding.
Rows = list[Any]


def joined(spec: Spec, rows: Rows) -> Any:
    """The whole tensor's bytes. Padding is zeros, on which no arithmetic is slow."""
    size = spec.nbytes
    if sum(map(len, rows)) == size:
        return rows[0] if len(rows) == 1 else b"".join(rows)
    zeros = memoryview(bytes(size // len(rows)))
    return b"".join([piece for row in rows for piece in (row, zeros[len(row) :])])
