"""Finds the large results that a program has finished with for now, so the worker can start on them.

Otherwise a GPU would idle for as long as the program records. A node counts as finished when a tensor holds it,
no op reads it, and several more large ops have been recorded since. Sending a younger one would often store a
temporary that is about to be fused away.
"""

import weakref
from collections.abc import Iterable

from tensorbroker._graph.nodes import Node, pending
from tensorbroker._graph.origins import HostData

_AGE = 12
_FIRST_LOOK = 20
_LAST_LOOK = 320
_UPLOADED_BYTES = 2**25  # between looks


class Backlog:
    def __init__(self) -> None:
        self._nodes: list[weakref.ref[Node]] = []
        self._look_at = _FIRST_LOOK
        self._uploaded = 0

    def add(self, node: Node) -> list[Node]:
        """Note a large op. Returns what is worth sending now."""
        nodes = self._nodes
        nodes.append(weakref.ref(node))
        if len(nodes) < self._look_at:
            return []
        self._nodes, self._look_at = nodes[-_AGE:], min(2 * self._look_at, _LAST_LOOK)
        return [old for ref in nodes[:-_AGE] if (old := ref()) and old.serial and old.tensors and old.readers <= 0]

    def uploaded(self, count: int, held: Iterable[Node]) -> list[Node]:
        """Note a host array's bytes. Returns the results that would set free more such arrays than they take."""
        self._uploaded += count
        if self._uploaded < _UPLOADED_BYTES:
            return []
        self._uploaded = 0
        consumed: set[Node] = set()
        keeping: set[Node] = set()
        for node in pending(list(held)):
            arrays = [x for x in node.operands if not x.tensors and _is_upload(x)]
            consumed.update(arrays)
            if arrays or not keeping.isdisjoint(node.operands):
                keeping.add(node)
        results = [node for node in keeping if node.tensors]
        freed, taken = (sum([node.spec.nbytes for node in nodes]) for nodes in (consumed, results))
        return results if freed >= max(_UPLOADED_BYTES // 2, 2 * taken) else []

    def clear(self) -> None:
        """Counting from each read makes a loop send the same graphs every time round."""
        self._uploaded = 0
        if self._nodes:
            self._nodes, self._look_at = [], _FIRST_LOOK


def _is_upload(node: Node) -> bool:
    return isinstance(node.payload if (origin := node.origin) is None else origin.data, HostData)
