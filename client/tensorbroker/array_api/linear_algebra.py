"""Products of matrices."""

from collections.abc import Sequence
from math import prod
from typing import Any

from tensorbroker._graph import dtypes, ops
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor.storage import cast, node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api.manipulation import moveaxis, reshape
from tensorbroker_protocol.ops.views import View


def matmul(x1: Any, x2: Any, /) -> Tensor:
    """Leading axes broadcast. A vector counts as one row on the left, and as one column on the right."""
    a, b = (x1, x2) if type(x1) is Tensor and type(x2) is Tensor else arguments.tensors([x1, x2])
    return Tensor(product_of(node_of(a), node_of(b)))


def product_of(a: Node, b: Node) -> Node:
    (dtype, left), (other, right) = a.spec, b.spec
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ValueError(f"cannot multiply matrices of shapes {left} and {right}")
    dtype = dtype if dtype == other else dtypes.promote(dtype, other)
    working = "int32" if dtype == "bool" else dtype
    rows = a if len(left) > 1 else ops.apply("view", View((1, *left), (0, 1), 0), a)
    columns = b if len(right) > 1 else ops.apply("view", View((*right, 1), (1, 0), 0), b)
    product = cast(ops.apply("matmul", (), cast(rows, working), cast(columns, working)), dtype)
    if len(left) == 1 or len(right) == 1:
        *batch, height, width = product.spec.shape
        kept = [size for size, factor in ((height, left), (width, right)) if len(factor) > 1]
        return ops.apply("view", View.of((*batch, *kept)), product)
    return product


def matrix_transpose(x: Tensor, /) -> Tensor:
    x = arguments.tensor(x)
    if x.ndim < 2:
        raise ValueError(f"a matrix transpose needs two axes, and the shape is {x.shape}")
    return moveaxis(x, -1, -2)


def tensordot(x1: Any, x2: Any, /, *, axes: int | Sequence[Axes] = 2) -> Tensor:
    """Sum over the last `axes` axes of x1 and the first of x2, or over the two given lists of axes."""
    a, b = arguments.tensors([x1, x2])
    named = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(*arguments.shape(axes)))
    summed_a, summed_b = (arguments.axes(own, x.ndim) for own, x in zip(named, (a, b), strict=True))
    sizes = [a.shape[axis] for axis in summed_a]
    if sizes != [b.shape[axis] for axis in summed_b]:
        raise ValueError(f"axes {summed_a} of shape {a.shape} do not match axes {summed_b} of shape {b.shape}")
    left, right = moveaxis(a, summed_a, range(-len(sizes), 0)), moveaxis(b, summed_b, range(len(sizes)))
    rows, columns = left.shape[: a.ndim - len(sizes)], right.shape[len(sizes) :]
    product = matmul(reshape(left, (prod(rows), prod(sizes))), reshape(right, (prod(sizes), prod(columns))))
    return reshape(product, rows + columns)


def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """The sum of conj(x1) * x2 along an axis. The other axes broadcast."""
    a, b = (moveaxis(x, axis, -1) for x in arguments.tensors([x1, x2]))
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot needs vectors of one length, not {a.shape[-1]} and {b.shape[-1]}")
    products = (a.conj() if a.dtype.kind == "c" else a) * b
    return products.sum(axis=-1, dtype=products.dtype)
