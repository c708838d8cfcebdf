"""Recording an op as a node."""

from functools import lru_cache
from itertools import count
from math import prod
from typing import Any

from tensorbroker._graph import tape
from tensorbroker._graph.nodes import Node, Owner
from tensorbroker_protocol.ops.dtypes import ITEMSIZE, SIGNED, Spec, scalar_bytes
from tensorbroker_protocol.ops.routines import DECOMPOSITIONS
from tensorbroker_protocol.ops.rules import infer as result_of
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import VARYING, live

_LARGE_BYTES = 2**25
_CHECKED_ON_WORKER = frozenset({"pow", "solve", *DECOMPOSITIONS})
_SCALARS = {dtype: (Spec(dtype, ()), ("scalar", (dtype,), ())) for dtype in ITEMSIZE}
_serials = count(1)


@lru_cache(4096)
def infer(op: str, attrs: Any, *operands: Spec) -> tuple[Spec, bool]:
    """For plain sizes only, since hashing a symbol would fix it."""
    result = result_of(op, attrs, *operands)
    for dtype, shape in () if op == "view" else (result, *operands):
        if prod(shape) * ITEMSIZE[dtype] >= _LARGE_BYTES:
            return result, True
    return result, False


def apply(op: str, attrs: Any, *operands: Node, owner: Any = None, taped: bool = True) -> Node:
    """Record an op. Raises at once if the operands do not fit it."""
    depth = 0
    may_fail = op in _CHECKED_ON_WORKER and (op != "pow" or _may_be_negative(operands[1]))
    specs = []
    for operand in operands:
        if operand.owner is not owner and operand.owner is not None:
            if owner is not None:
                raise mixed(owner, operand.owner)
            owner = operand.owner
        if operand.depth > depth:
            depth = operand.depth
        if operand.may_fail:
            may_fail = True
        operand.readers += 1
        specs.append(operand.spec)
    spec, large = owner.infer(op, attrs, *specs)
    node = Node(op, spec, owner, None, attrs, operands, next(_serials), depth + 1, 0, 0, may_fail)
    if tape.active and taped:
        tape.record(node)
    if depth >= owner.max_depth:
        owner.settle(node)
    elif large:
        owner.note_large(node)
    return node


def view(base: Node, shown: View, spec: Spec) -> Node:
    """`apply` for a view that is known to fit its base, outside traces and tapes. Loops make many."""
    base.readers += 1
    node = Node("view", spec, base.owner, None, shown, (base,), next(_serials), base.depth + 1, 0, 0, base.may_fail)
    if base.depth >= base.owner.max_depth:
        base.owner.settle(node)
    return node


def _may_be_negative(exponent: Node) -> bool:
    return exponent.spec.dtype in SIGNED and exponent.op != "scalar"


def mixed(first: Owner, second: Owner) -> ValueError:
    return ValueError(f"an op cannot mix tensors from {first} and from {second}")


def scalar(value: Any, dtype: str) -> Node:
    """A number as an operand. Unless it is a symbol, it has no owner, and takes a new place at each use."""
    if type(value) in VARYING and type(value := live(value)) in VARYING:
        node: Node = value.scope.owner.number(value, dtype)
        return node
    # 0.0 and -0.0 are equal, so they would share one entry of the cache.
    return _scalar(value, dtype) if value and type(value) is not complex else _scalar.__wrapped__(value, dtype)


@lru_cache(1024)
def _scalar(value: complex, dtype: str) -> Node:
    spec, entry = _SCALARS[dtype]
    return Node("scalar", spec, None, scalar_bytes(value, dtype), entry)
