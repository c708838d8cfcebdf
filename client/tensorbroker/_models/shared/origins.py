"""Which of a trace's values are of moderate size, whatever the model's inputs hold.

A norm's result is, unless its row is NaN, and so is what a model's weights make of that by products and sums.
"""

from collections.abc import Iterable

import numpy as np

from tensorbroker._graph.nodes import Captured, Derived, Node
from tensorbroker._graph.origins import HostData
from tensorbroker._tensor.storage import base_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.dtypes import REAL_FLOATS
from tensorbroker_protocol.symbolic.symbols import alike

MODERATE = 1e8
# These make moderate results of moderate operands.
_MILD_NAMES = """
    abs add assign cast concat convolve cos gather gelu iota matmul maximum minimum multiply negative pool reduce
    scatter sin subtract tanh view where
"""
_MILD = frozenset(_MILD_NAMES.split())


class Origins:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = {id(base_of(weight)) for weight in weights}
        self._found: dict[Node, frozenset[Node] | None] = {}

    def of(self, node: Node) -> frozenset[Node] | None:
        """The norms that a value is made from, or None if it may be huge or infinite."""
        # A model's chains of sums are longer than Python's stack is deep.
        unread = [node]
        while unread:
            last = unread[-1]
            operands = last.operands if last.op != "attention" and last.spec.dtype in REAL_FLOATS else ()
            if unknown := [operand for operand in operands if operand not in self._found]:
                unread += unknown
            else:
                self._found[unread.pop()] = self._derived(last, [self._found[operand] for operand in operands])
        return self._found[node]

    def _derived(self, node: Node, operands: list[frozenset[Node] | None]) -> frozenset[Node] | None:
        if node.spec.dtype not in REAL_FLOATS or alike([node.spec.size], [0]) or self._is_constant(node):
            return frozenset()
        if node.op == "normalise":
            # Some models normalise queries and keys again, which leaves NaN in the same rows.
            return operands[0] or frozenset([node])
        known = [origins for origins in operands if origins is not None]
        is_mild = node.op in _MILD or (node.op == "divide" and not operands[1])
        # Rotary tables are worked out from positions and weights, by any op.
        if len(known) == len(node.operands) and (is_mild or (known and not any(known))):
            return frozenset().union(*known)
        return None

    def _is_constant(self, node: Node) -> bool:
        payload = node.payload
        if type(payload) is bytes:
            return bool(abs(float(np.ndarray((), node.spec.dtype, payload))) < MODERATE)
        if isinstance(payload, HostData):
            return bool(float(np.abs(payload.array).max()) < MODERATE)
        return type(payload) is Derived or (type(payload) is Captured and id(payload.tensor) in self._weights)
