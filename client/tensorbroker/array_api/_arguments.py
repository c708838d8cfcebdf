"""Checks and conversions of the arguments that many functions take."""

import operator
from collections.abc import Iterable
from typing import Any

from numpy.exceptions import AxisError

from tensorbroker._tensor.operands import owner_for, upload
from tensorbroker._tensor.storage import base_node
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.dtypes import Shape
from tensorbroker_protocol.symbolic.symbols import index

Axes = int | Iterable[int]
_INT = frozenset({int})


def tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(upload(value, None, owner_for(None)))


def tensors(values: Iterable[Any]) -> list[Tensor]:
    """Host arrays among them go where the tensors are."""
    items = list(values)
    first = next((item for item in items if isinstance(item, Tensor)), None)
    owner = owner_for(None) if first is None else base_node(first).owner
    return [item if isinstance(item, Tensor) else Tensor(upload(item, None, owner)) for item in items]


def integers(value: Any) -> tuple[int, ...]:
    if type(value) is int:
        return (value,)
    if type(value) is tuple and _INT.issuperset(map(type, value)):
        return value
    many = hasattr(value, "__iter__") and getattr(value, "ndim", 1) != 0
    return tuple(map(index, value)) if many else (index(value),)


def shape(value: Any) -> Shape:
    sizes = integers(value)
    for size in sizes:
        if size < 0:
            raise ValueError(f"shape {sizes} has a negative size")
    return sizes


def axis(value: int, rank: int) -> int:
    position = operator.index(value)
    if not -rank <= position < rank:
        raise AxisError(position, rank)
    return position % rank


def axes(value: Axes | None, rank: int) -> tuple[int, ...]:
    """None means all of them."""
    if value is None:
        return tuple(range(rank))
    positions = tuple([item if 0 <= item < rank else axis(item, rank) for item in integers(value)])
    if len(set(positions)) != len(positions):
        raise ValueError(f"an axis is repeated in {value}")
    return positions


def along(position: int, rank: int, key: Any) -> tuple[Any, ...]:
    """A key that indexes one axis."""
    return (slice(None),) * axis(position, rank) + (key,)
