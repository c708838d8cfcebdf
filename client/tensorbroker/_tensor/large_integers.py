"""Integers with more digits than the float in which they are combined. Only the result is rounded."""

import math
from typing import Any

import numpy as np

from tensorbroker._graph import dtypes, ops
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor.storage import cast

WIDE = frozenset({"int32", "uint32", "int64", "uint64"})  # have more digits than float32
_BITS = 24  # that float32 has
# Whether a number is rounded up, to compare an integer on its left with it.
_ROUNDS_UP = {"less": True, "greater_equal": True, "greater": False, "less_equal": False}


def as_bound(op: str, number: float, is_left: bool) -> int:
    """An integer that every tensor's integers compare with as they do with this number."""
    beyond = 2**65
    if op not in _ROUNDS_UP:
        return int(number) if number.is_integer() else beyond
    if math.isnan(number):
        return -beyond if op.startswith("less") != is_left else beyond
    number = min(max(number, -beyond), beyond)
    return math.ceil(number) if _ROUNDS_UP[op] != is_left else math.floor(number)


def compared(op: str, a: Node, b: Node) -> Node:
    """Of uint64 and signed integers, in either order. Their common dtype is a float, which would round them."""
    is_left = a.spec.dtype != "uint64"
    as_unsigned = _apply(op, cast(a, "uint64"), cast(b, "uint64"))
    if_negative = bool(getattr(np, op)(*((-1, 0) if is_left else (0, -1))))
    is_negative = _apply("less", a if is_left else b, 0)
    return ops.apply("where", (), is_negative, ops.scalar(if_negative, "bool"), as_unsigned)


def arithmetic(op: str, x: Node, number: float, is_left: bool) -> Node | None:
    """None where rounding the integers first does no more harm than rounding the result."""
    dtype = x.spec.dtype
    if op in ("add", "subtract") and 2 ** (_BITS - 2) <= abs(number) < 2**53:
        whole = round(offset := -number if op == "add" else number)
        result = _apply("subtract", difference(x, whole), offset - whole)
        return _apply("negative", result) if is_left and op == "subtract" else result
    if op == "remainder" and not is_left and number and number.is_integer() and dtypes.fits(int(number), dtype):
        return cast(_apply(op, x, int(number)), "float32")
    return None


def difference(a: Node, b: Node | int) -> Node:
    """a - b as float32. It is taken in two parts, so that it cannot overflow."""
    (a_high, a_low), (b_high, b_low) = split(a), split(b) if isinstance(b, Node) else divmod(b, 2**_BITS)
    return joined(_apply("subtract", a_high, b_high), _apply("subtract", a_low, b_low))


def split(x: Node) -> tuple[Node, Node]:
    """The bits that float32 holds and those above them, each signed."""
    signed = x.spec.dtype.lstrip("u")
    high, low = _apply("bitwise_right_shift", x, _BITS), _apply("bitwise_and", x, 2**_BITS - 1)
    return cast(high, signed), cast(low, signed)


def joined(high: Node, low: Node) -> Node:
    return _apply("add", _apply("multiply", cast(high, "float32"), 2.0**_BITS), cast(low, "float32"))


def _apply(op: str, x: Node, *others: Any) -> Node:
    return ops.apply(op, (), x, *(y if type(y) is Node else ops.scalar(y, x.spec.dtype) for y in others))
