"""Recording a layer: as one op where it can be, and else as its expansion."""

from typing import Any

from tensorbroker._graph import ops, tape
from tensorbroker._graph.nodes import Node
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.expansions import expand
from tensorbroker_protocol.ops.layers import LAYERS
from tensorbroker_protocol.symbolic.symbols import VARYING


class _Recorder:
    number = staticmethod(ops.scalar)

    def __init__(self, owner: Any, layer: str) -> None:
        self._owner, self._has_softmax = owner, layer in ("attention", "softmax")

    def add(self, op: str, attrs: Any, *operands: Node) -> Node:
        # A softmax is the same whatever it subtracts from a row, so no gradient need pass through the row's top.
        is_top = self._has_softmax and op == "reduce" and attrs.kind == "max"
        return ops.apply(op, attrs, *operands, owner=self._owner, taped=not is_top)

    def spec(self, node: Node) -> Spec:
        return node.spec


def layer(op: str, attrs: Any, *operands: Node) -> Node:
    """Under `grad` it is expanded, so that its derivative is that of plain ops."""
    numbers = [number for field in attrs for number in (field if type(field) is tuple else (field,))]
    is_plain = VARYING.isdisjoint(map(type, numbers)) and not tape.is_recording()
    if is_plain and LAYERS[op].takes([operand.spec for operand in operands]):
        return ops.apply(op, attrs, *operands)
    return expand(_Recorder(operands[0].owner, op), op, attrs, *operands)
