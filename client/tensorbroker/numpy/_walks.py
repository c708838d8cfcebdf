"""Reading single elements of a value that is on the worker, as a loop does down a column or a diagonal."""

from typing import Any

from tensorbroker._graph.nodes import Node
from tensorbroker._tensor.storage import restrided, session_of
from tensorbroker_protocol.ops.views import View

_GROWTH, _MOST_AHEAD = 16, 2**16


class Walk:
    """Once two steps in a row have been equal, one round trip brings the elements of many more."""

    def __init__(self) -> None:
        self._last = self._step = 0
        self.ahead: dict[int, Any] = {}  # the elements that have been read, by offset

    def read(self, node: Node, offset: int) -> Any:
        """None unless this step repeats the last one."""
        step, is_steady = offset - self._last, offset - self._last == self._step != 0
        self._last, self._step = offset, step
        if not is_steady:
            return None
        places = range(offset, node.spec.size if step > 0 else -1, step)
        places = places[: min(_MOST_AHEAD, _GROWTH * max(1, len(self.ahead)))]
        session, part = session_of(node), restrided(node, View((len(places),), (step,), offset))
        self.ahead = dict(zip(places, session.read(part, None, False)))
        self._last = places[-1]
        return self.ahead[offset]
