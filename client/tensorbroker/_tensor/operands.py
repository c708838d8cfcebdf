"""Tensors, host arrays and numbers, as the nodes that an op takes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbroker._client import Device, default_session
from tensorbroker._graph import dtypes, ops, tracing
from tensorbroker._graph.dtypes import NUMBER_TYPES, working_dtype
from tensorbroker._graph.nodes import Node, Owner
from tensorbroker._tensor import large_integers
from tensorbroker._tensor.storage import Storage, cast, node_of
from tensorbroker_protocol.ops.dtypes import SIGNED, Array, Spec
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import VARYING, live, present


def owner_for(device: Device | None) -> Owner:
    """Where a new tensor goes."""
    if device is not None and not isinstance(device, Device):
        raise ValueError(f"device must be a client's .device, not {device!r}. Choose a backend with tb.connect.")
    return (tracing.current() if tracing.active else None) or (
        default_session() if device is None else device._owner
    )


def derive(function: Callable[..., Array], operands: tuple[Any, ...], spec: Spec) -> Node:
    """In a trace, a host array that is a function of sizes."""
    trace = tracing.current()
    assert trace is not None
    return trace.derive(function, operands, spec)


def upload(value: Any, dtype: Any, owner: Owner) -> Node:
    if type(value) in VARYING and type(value := live(value)) in VARYING:
        return ops.scalar(value, dtypes.host_array(present(value), dtype)[1])
    array, name = dtypes.host_array(value, dtype)
    return owner.upload(array, Spec(name, array.shape))


def operand(value: Any, dtype: str, owner: Owner) -> Node:
    """A tensor, a number or a host array, as a node of this dtype."""
    if isinstance(value, Storage):
        return cast(node_of(value), dtype)
    return ops.scalar(value, dtype) if value.__class__ in NUMBER_TYPES else upload(value, dtype, owner)


def gathered(values: tuple[Any, ...]) -> tuple[list[Any], list[str | type], Owner]:
    """An op's operands as nodes and Python numbers, with the kind of each, and where the op belongs."""
    items = [node_of(value) if isinstance(value, Storage) else value for value in values]
    owner = next((item.owner for item in items if type(item) is Node), None) or owner_for(None)
    kinds: list[str | type] = []
    for position, item in enumerate(items):
        if isinstance(item, np.number | np.bool_):
            items[position] = item = item.item()
        if type(item) is not Node and item.__class__ not in NUMBER_TYPES:  # a symbol's class is its value's
            items[position] = item = upload(item, None, owner)
        kinds.append(item.spec.dtype if type(item) is Node else item.__class__)
    return items, kinds, owner


def elementwise(op: str, *values: Any) -> Node:
    """Promote the operands, and record a row of the elementwise table."""
    if len(values) == 1 and isinstance(values[0], Storage):
        node = node_of(values[0])
        return ops.apply(op, (), cast(node, working_dtype(op, node.spec.dtype)))
    items, kinds, owner = gathered(values)
    if float in kinds and len(kinds) == 2 and kinds[1 - (side := kinds.index(float))] in large_integers.WIDE:
        if type(number := items[side]) is float and ELEMENTWISE[op].gives == "bool":
            items[side], kinds[side] = large_integers.as_bound(op, number, not side), int
        elif type(number) is float and (exact := large_integers.arithmetic(op, items[1 - side], number, not side)):
            return exact
    if "uint64" in kinds and not SIGNED.isdisjoint(kinds) and ELEMENTWISE[op].gives == "bool":
        return large_integers.compared(op, *items)
    dtype = working_dtype(op, *kinds)
    if int in kinds and ELEMENTWISE[op].gives == "bool" and not all(dtypes.fits(item, dtype) for item in items):
        # Comparing uint8 with 300 is no overflow: every element compares as 0 does.
        holds = getattr(np, op)(*(0 if type(item) is Node else item for item in items))
        whole = View.of(()).broadcast(next((item.spec.shape for item in items if type(item) is Node), ()))
        return ops.apply("view", whole, ops.scalar(bool(holds), "bool"), owner=owner)
    if op == "pow" and dtype in SIGNED and kinds[1] is int and items[1] < 0:
        raise ValueError("integers cannot be raised to negative integer powers: cast the base to a float")
    nodes = [cast(item, dtype) if type(item) is Node else ops.scalar(item, dtype) for item in items]
    return ops.apply(op, (), *nodes, owner=owner)
