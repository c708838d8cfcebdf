"""A model's shape arithmetic, where some of the numbers are symbols."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tensorbroker._tensor.operands import derive
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.dtypes import Array, Shape, Spec
from tensorbroker_protocol.symbolic.symbols import Size

# The ops whose rows also work on NumPy arrays of objects. Any other takes such an array as a tensor.
EXACT_OPS = frozenset(
    [
        "Abs",
        "Add",
        "Cast",
        "CastLike",
        "Concat",
        "Div",
        "Equal",
        "Flatten",
        "Gather",
        "Greater",
        "GreaterOrEqual",
        "Identity",
        "Less",
        "LessOrEqual",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Neg",
        "ReduceMax",
        "ReduceMin",
        "ReduceProd",
        "ReduceSum",
        "Reshape",
        "Shape",
        "Size",
        "Slice",
        "Split",
        "Squeeze",
        "Sub",
        "Sum",
        "Transpose",
        "Unsqueeze",
        "Where",
    ]
)


class Sizes(np.ndarray[Any, Any]):
    """A host array of objects, with a symbol among them. To the model, it holds integers of dtype `kind`."""

    kind = "int64"


def from_items(items: Iterable[Any], shape: Shape, kind: str = "int64") -> Array:
    """Sizes if any is a symbol, and else an ordinary array."""
    objects = np.fromiter(items, object).reshape(shape)
    if Size not in map(type, objects.flat):
        return objects.astype(kind)
    sizes = objects.view(Sizes)
    sizes.kind = kind
    return sizes


def restored(result: Any, kind: str) -> Any:
    """What a row has made of arrays of objects."""
    if type(result) in (int, Size):
        return from_items([result], (), kind)
    if type(result) is np.ndarray and result.dtype == object:
        return from_items(result.flat, result.shape, kind)
    return np.asarray(result) if type(result) is bool else result


def as_operand(sizes: Sizes) -> Tensor:
    shape, kind = sizes.shape, sizes.kind
    return Tensor(derive(lambda *items: np.array(items, kind).reshape(shape), tuple(sizes.flat), Spec(kind, shape)))
