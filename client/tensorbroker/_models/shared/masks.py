"""The masks of a model's attention, as the one bias that the layer adds to its scores."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tensorbroker._graph import ops
from tensorbroker._graph.nodes import Node, Owner
from tensorbroker._graph.tracing import Trace
from tensorbroker._models.shared.values import identity, number_of
from tensorbroker_protocol.ops.rules import Reduction
from tensorbroker_protocol.ops.views import View

# Beside this, any moderate score is lost in rounding. So choosing it is the same as adding it.
HIDDEN = -1e30


class Mask(NamedTuple):
    """`value` is added to the scores, or takes their place where `condition` equals `hides`."""

    value: Node
    condition: Node | None = None
    hides: bool = False


def has_effect(mask: Mask) -> bool:
    """transformers exports a mask that hides nothing for a model that has none. Attention is faster without."""
    if mask.condition is None:
        return constant_of(mask.value) != 0
    return constant_of(mask.condition) != (not mask.hides)


def constant_of(node: Node) -> float | None:
    """The one value that all elements of a mask have, if that shows from how it is made."""
    if (number := number_of(node)) is not None:
        return number
    if node.op == "view":
        return constant_of(node.operands[0])
    if node.op == "where" and (condition := constant_of(node.operands[0])) is not None:
        return constant_of(node.operands[1 if condition else 2])
    if node.op == "bitwise_and" and node.spec.dtype == "bool":
        return True if all(map(constant_of, node.operands)) else None
    if node.op == "greater_equal" and _is_position(node.operands[0]):
        return True if number_of(node.operands[1]) == 0 else None
    return None


def _is_position(node: Node) -> bool:
    while node.op == "view":
        node = node.operands[0]
    return node.op == "iota" and node.spec.dtype == "int64"


def shared_bias(masks: Sequence[Mask], drops_nan: bool, trace: Trace) -> Node:
    """Of masks in the order in which they apply. It is made once for all of a model's layers."""
    key = (drops_nan, *[(identity(x), condition and identity(condition), hides) for x, condition, hides in masks])
    if key not in trace.made:
        apply, total = partial(_apply, trace, masks[0].value.spec.dtype), None
        for value, condition, hides in masks:
            if condition is None:
                total = value if total is None else apply("add", total, value)
            else:
                total = apply("where", condition, *((value, total or 0) if hides else (total or 0, value)))
        assert total is not None
        trace.made[key] = as_before_softmax(total, drops_nan, trace)
    return trace.made[key]


def as_before_softmax(bias: Node, drops_nan: bool, owner: Owner, drops_blind: bool = False) -> Node:
    """The bias with which the layer gives what a plain softmax does, with zeros in place of NaN if `drops_nan`.

    A row whose top is not finite has a softmax of NaN, and the layer would give zeros for a row of -inf. A row
    whose top is huge swallows its scores, and is moved to where no kernel overflows. With `drops_blind`, only a
    row of -inf gives zeros, as in PyTorch's attention.
    """
    apply = partial(_apply, owner, bias.spec.dtype)
    shape = (1, 1, *bias.spec.shape)[-max(2, len(bias.spec.shape)) :]
    bias = ops.apply("view", View.of(shape), bias, owner=owner)
    top = ops.apply(
        "view", View.of((*shape[:-1], 1)), ops.apply("reduce", Reduction("max", (len(shape) - 1,)), bias)
    )
    is_usual = apply("less", apply("abs", top), -HIDDEN)
    moved = apply(
        "add", apply("subtract", bias, apply("where", is_usual, 0, top)), apply("where", is_usual, 0, HIDDEN)
    )
    if drops_blind:
        return apply("where", apply("equal", top, -math.inf), -math.inf, moved)
    return apply("where", apply("isfinite", top), moved, -math.inf) if drops_nan else moved


def _apply(owner: Owner, dtype: str, op: str, *operands: Node | float) -> Node:
    return ops.apply(op, (), *[x if isinstance(x, Node) else ops.scalar(x, dtype) for x in operands], owner=owner)
