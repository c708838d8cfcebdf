"""A run's inputs, some of which are still in its callers' own memory."""

from collections.abc import Iterable, Sequence
from itertools import count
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


def placed(spec: Spec, rows: Rows, start: int) -> Iterable[tuple[int, Any]]:
    """Each row with its offset from `start` on. A card is as quick on any padding, so that is left as it is."""
    return zip(count(start, spec.nbytes // len(rows)), rows)


class WeightsToken:
    """Stands for some weights where they now lie. Hold it weakly, since they may be evicted."""


class Inputs(list[Any]):
    """A run's inputs. While `weights` is the same object, only those at the `changing` positions differ."""

    changing: Sequence[int]
    weights: WeightsToken

    @classmethod
    def of(cls, *given: Any) -> "Inputs":
        """Inputs among which are no weights."""
        inputs = cls(given)
        inputs.changing, inputs.weights = range(len(given)), WeightsToken()
        return inputs
