"""Truth over many elements."""

from tensorbroker._tensor import Tensor
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api._reduce import reduce


def all(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduce("prod", x, axis, keepdims, "bool")


def any(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduce("sum", x, axis, keepdims, "bool")
