"""Recording a layer: as one op where it can be, and else as its expansion."""

from typing import Any

from tensorbroker._graph import ops, tape
from tensorbroker._graph.nodes import Node
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.expansions import expand
from tensorbroker_protocol.ops.layers import LAYERS, Softmax
from tensorbroker_protocol.ops.rules import Product
from tensorbroker_protocol.symbolic.symbols import VARYING

_DIFFERENTIATED = ("gelu", "normalise", "softmax")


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
    """Under `grad`, one that has no derivative of its own is expanded."""
    numbers = [number for field in attrs for number in (field if type(field) is tuple else (field,))]
    is_plain = VARYING.isdisjoint(map(type, numbers)) and (op in _DIFFERENTIATED or not tape.is_recording())
    if is_plain and LAYERS[op].takes([operand.spec for operand in operands]):
        return ops.apply(op, attrs, *operands)
    recorder = _Recorder(operands[0].owner, op)
    # With no mask, every query sees a key.
    if op == "attention" and len(operands) == 3 and tape.is_recording():
        scores = expand(recorder, "scores", attrs, *operands[:2])
        weights = layer("softmax", Softmax((len(scores.spec.shape) - 1,), False), scores)
        return ops.apply("matmul", Product(attrs.precision), weights, operands[2])
    return expand(recorder, op, attrs, *operands)
