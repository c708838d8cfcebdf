"""What a backend is given to compute, and how it says that one node failed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorbroker_protocol.ops.graph import Graph

SMALL_NODES = 64  # a larger graph is parsed and planned away from the loop


class Subgraph(NamedTuple):
    """Part of a graph. All numbers are positions in `graph.nodes`, and `members` is in order.

    A node in `reuses` is a write, or a reshape of one, that takes over another's memory. The `saved` nodes
    read that memory before it changes, so each needs memory of its own.
    """

    graph: Graph
    members: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    reuses: Mapping[int, int] = {}
    saved: frozenset[int] = frozenset()
    kinds: Sequence[int] | None = None  # a number for each node, the same for those that are alike at all sizes
    steady: frozenset[int] = frozenset()  # the inputs that every run is likely to share, as a model's weights

    def memory_of(self, index: int) -> int:
        while index in self.reuses:
            index = self.reuses[index]
        return index


class NodeError(Exception):
    """One node has failed. Only what depends on it is lost."""

    def __init__(self, node: int, error: Exception) -> None:
        super().__init__(node, error)
        self.node = node
        self.error = error


class OversizedView(Exception):
    """A view turned out to need a buffer of its own, and a larger one than the device has."""


def index_error(length: int) -> IndexError:
    return IndexError(f"an index is out of range for an axis of size {length}")


def negative_power_error() -> ValueError:
    return ValueError("integers cannot be raised to negative integer powers: cast the base to a float")
