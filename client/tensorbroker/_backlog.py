"""Finds the large results that a program has finished with for now, so the worker can start on them.

Otherwise a GPU would idle for as long as the program records. A node counts as finished when a tensor holds it,
no op reads it, and several more large ops have been recorded since. Sending a younger one would often store a
temporary that is about to be fused away.
"""

import weakref

from tensorbroker._graph import Node

_AGE = 12
_FIRST_LOOK = 20
_LAST_LOOK = 320


class Backlog:
    def __init__(self) -> None:
        self._nodes: list[weakref.ref[Node]] = []
        self._look_at = _FIRST_LOOK

    def add(self, node: Node) -> list[Node]:
        """Note a large op. Returns what is worth sending now."""
        nodes = self._nodes
        nodes.append(weakref.ref(node))
        if len(nodes) < self._look_at:
            return []
        self._nodes, self._look_at = nodes[-_AGE:], min(2 * self._look_at, _LAST_LOOK)
        return [old for ref in nodes[:-_AGE] if (old := ref()) and old.serial and old.holders and old.readers <= 0]

    def clear(self) -> None:
        """Counting from each read makes a loop send the same graphs every time round."""
        if self._nodes:
            self._nodes, self._look_at = [], _FIRST_LOOK
