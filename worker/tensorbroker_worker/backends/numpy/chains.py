"""Chains of large elementwise ops, computed a block at a time so that their temporaries stay in cache."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from math import prod
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array, Shape
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_worker.backends.numpy.kernels import kernel
from tensorbroker_worker.backends.numpy.pieces import InPieces, Pieces
from tensorbroker_worker.backends.numpy.threads import BLOCK_ELEMENTS, THREADS, for_each

_MIN_ELEMENTS = 2**18
_MAX_OPS = 32


class Chain(InPieces):
    """A function of `leaves` that gives the last of `members`. No other node reads the rest."""

    def __init__(self, nodes: Sequence[Node], members: Sequence[int]) -> None:
        self.members = members
        self.leaves = tuple(dict.fromkeys(x for m in members for x in nodes[m].operands if x not in members))
        self._spec = nodes[members[-1]].spec
        self._steps = [
            (
                index,
                kernel(nodes[index], [nodes[x].spec for x in nodes[index].operands], False),
                nodes[index].operands,
            )
            for index in members
        ]

    def pieces(self, *leaves: Array, out: Array | None = None) -> Pieces:
        result = np.empty(self._spec.shape, self._spec.dtype) if out is None else out
        # NumPy has faster loops for an operand that is one number, so those stay as they are.
        numbers: dict[int, Any] = {index: x.reshape(()) for index, x in zip(self.leaves, leaves) if x.size == 1}
        spread = [(i, np.broadcast_to(x, result.shape)) for i, x in zip(self.leaves, leaves) if x.size != 1]

        def compute(key: tuple[int | slice, ...]) -> None:
            values = numbers | {index: leaf[key] for index, leaf in spread}
            for index, function, operands in self._steps:
                values[index] = function(*[values[operand] for operand in operands])
            result[key] = values[self.members[-1]]

        blocks, block_bytes = _blocks(result.shape), BLOCK_ELEMENTS * result.itemsize * len(self._steps)
        while some := list(islice(blocks, 2 * THREADS)):
            for_each(compute, some, len(some) * block_bytes)
            yield
        return result


def find_chains(
    nodes: Sequence[Node], reads: Mapping[int, tuple[int, ...]], outputs: Sequence[int]
) -> dict[int, Chain]:
    """The chains, by their last nodes. `reads` has each node to compute, in order, with its operands."""
    uses = Counter([*outputs, *(operand for operands in reads.values() for operand in operands)])
    free = {
        index
        for index in reads
        if nodes[index].spec.size >= _MIN_ELEMENTS and (nodes[index].op in ELEMENTWISE or nodes[index].op == "cast")
    }
    chains = {}
    for root in sorted(free, reverse=True):
        members: list[int] = []
        inside: Counter[int] = Counter()
        ready = [root] if root in free else []
        while ready and len(members) < _MAX_OPS:
            members.append(ready.pop())
            for operand in reads[members[-1]]:
                inside[operand] += 1
                if (
                    operand in free
                    and inside[operand] == uses[operand]
                    and nodes[operand].spec.shape == nodes[root].spec.shape
                ):
                    ready.append(operand)
        free.difference_update(members)
        if len(members) > 1:
            chains[root] = Chain(nodes, sorted(members))
    return chains


def _blocks(shape: Shape) -> Iterator[tuple[int | slice, ...]]:
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= BLOCK_ELEMENTS)
    step = BLOCK_ELEMENTS // prod(shape[axis + 1 :])
    for outer in np.ndindex(shape[:axis]):
        for start in range(0, shape[axis], step):
            yield (*outer, slice(start, start + step))
