"""Truth over many elements, and differences between them."""

from typing import Any

import numpy as np

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api._reduce import reduce
from tensorbroker.array_api.creation import zeros
from tensorbroker.array_api.manipulation import concat


def all(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduce("prod", x, axis, keepdims, "bool")


def any(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduce("sum", x, axis, keepdims, "bool")


def diff(x: Tensor, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None) -> Tensor:
    """The nth difference of neighbours. Of bools, whether they differ."""
    x = arguments.tensor(x)
    axis = arguments.axis(axis, x.ndim)
    if n < 0:
        raise ValueError(f"cannot take a difference {n} times")
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    pieces = [
        piece if np.ndim(piece) else zeros(edge, dtype=x.dtype, device=x.device) + piece
        for piece in (prepend, x, append)
        if piece is not None
    ]
    result = concat(pieces, axis=axis)
    for _ in range(n):
        later, earlier = (result[arguments.along(axis, x.ndim, part)] for part in (slice(1, None), slice(-1)))
        result = later != earlier if result.dtype == bool else later - earlier
    return result
