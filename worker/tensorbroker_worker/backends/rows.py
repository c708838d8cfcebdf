"""A run's inputs, some of which are still in its callers' own memory."""

from collections.abc import Sequence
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


class WeightsToken:
    """Stands for some weights where they now lie. Hold it weakly, since they may be evicted."""


class Inputs(list[Any]):
    """A run's inputs. While `weights` is the same object, only those at the `changing` positions differ."""

    changing: Sequence[int]
    weights: WeightsToken
