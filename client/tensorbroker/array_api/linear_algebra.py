"""Products of matrices."""

from typing import Any

from tensorbroker import _dtypes as dtypes
from tensorbroker import _graph as graph
from tensorbroker._tensor import Tensor, cast, dtype_of, node_of
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.manipulation import moveaxis


def matmul(x1: Any, x2: Any, /) -> Tensor:
    """Leading axes broadcast. A vector counts as one row on the left, and as one column on the right."""
    a, b = (x1, x2) if type(x1) is Tensor and type(x2) is Tensor else arguments.tensors([x1, x2])
    left, right = a.shape, b.shape
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"cannot multiply matrices of shapes {left} and {right}")
    dtype = dtypes.promote(dtype_of(a), dtype_of(b))
    working = "int32" if dtype == "bool" else dtype
    rows, columns = a if len(left) > 1 else a[None, :], b if len(right) > 1 else b[:, None]
    product = graph.apply("matmul", (), cast(node_of(rows), working), cast(node_of(columns), working))
    result = Tensor(cast(product, dtype))
    if len(left) == 1:
        result = result[..., 0, :]
    return result[..., 0] if len(right) == 1 else result


def matrix_transpose(x: Tensor, /) -> Tensor:
    x = arguments.tensor(x)
    if x.ndim < 2:
        raise ValueError(f"a matrix transpose needs two axes, and the shape is {x.shape}")
    return moveaxis(x, -1, -2)
