"""Linear algebra over the last two axes. Decompositions run on the worker's CPU, and the rest on its GPU.

A singular or indefinite matrix raises numpy.linalg.LinAlgError when a result that depends on it is read.
"""

import math
import operator
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from tensorbroker._graph import dtypes, ops
from tensorbroker._tensor.storage import cast, dtype_of, node_of, view_of, viewed
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import creation, elementwise, statistical
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api.linear_algebra import matmul, matrix_transpose, tensordot, vecdot
from tensorbroker.array_api.manipulation import broadcast_to, reshape, stack, unstack
from tensorbroker.array_api.searching import count_nonzero, where
from tensorbroker_protocol.ops.dtypes import Shape
from tensorbroker_protocol.ops.routines import DECOMPOSITIONS
from tensorbroker_protocol.ops.views import View, broadcast_shapes

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: Tensor, /, *, upper: bool = False) -> Tensor:
    # Each form reads only its own triangle of x.
    return _decomposed("cholesky", matrix_transpose(x))[0].mT if upper else _decomposed("cholesky", x)[0]


def det(x: Tensor, /) -> Tensor:
    return _decomposed("det", x)[0]


def eigh(x: Tensor, /) -> Eigh:
    values, vectors = _decomposed("eigh", x)
    return Eigh(values.real, vectors)


def eigvalsh(x: Tensor, /) -> Tensor:
    return _decomposed("eigvalsh", x)[0].real


def inv(x: Tensor, /) -> Tensor:
    return _decomposed("inv", x)[0]


def qr(x: Tensor, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    if mode not in ("reduced", "complete"):
        raise ValueError(f'mode must be "reduced" or "complete", not {mode!r}')
    return QR(*_decomposed("qr" if mode == "reduced" else "qr_complete", x))


def slogdet(x: Tensor, /) -> Slogdet:
    sign, logarithm = _decomposed("slogdet", x)
    return Slogdet(sign, logarithm.real)


def svd(x: Tensor, /, *, full_matrices: bool = True) -> SVD:
    left, values, right = _decomposed("svd_complete" if full_matrices else "svd", x)
    return SVD(left, values.real, right)


def svdvals(x: Tensor, /) -> Tensor:
    return _decomposed("svdvals", x)[0].real


def solve(x1: Tensor, x2: Tensor, /) -> Tensor:
    """x2 is a vector if it has one axis, and otherwise a stack of matrices."""
    a, b = arguments.tensors([x1, x2])
    if b.ndim == 1:
        return solve(a, b[:, None])[..., 0]
    dtype = dtypes.precise(dtypes.promote(dtype_of(a), dtype_of(b)))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return Tensor(
        ops.apply("solve", (), *(cast(node_of(broadcast_to(x, batch + x.shape[-2:])), dtype) for x in (a, b)))
    )


def pinv(x: Tensor, /, *, rtol: Any = None) -> Tensor:
    left, values, right = svd(x, full_matrices=False)
    inverses = where(_significant(values, left.shape[-2], right.shape[-1], rtol), 1 / values, 0)
    return matmul(right.mT.conj() * inverses[..., None, :], left.mT.conj())


def matrix_rank(x: Tensor, /, *, rtol: Any = None) -> Tensor:
    x = arguments.tensor(x)
    return count_nonzero(_significant(svdvals(x), x.shape[-2], x.shape[-1], rtol), axis=-1)


def matrix_power(x: Tensor, n: int, /) -> Tensor:
    x, n = _matrices(x), operator.index(n)
    if x.shape[-1] != x.shape[-2]:
        raise ValueError(f"matrix_power needs square matrices, not shape {x.shape}")
    if n == 0:
        return broadcast_to(creation.eye(x.shape[-1], dtype=x.dtype, device=x.device), x.shape).copy()
    result = factor = inv(x) if n < 0 else x.copy()
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ factor if bit == "1" else result @ result
    return result


def cross(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    pair = arguments.tensors([x1, x2])
    axis = axis if axis < 0 else axis - max(x.ndim for x in pair)
    if any(x.shape[arguments.axis(axis, x.ndim)] != 3 for x in pair):
        raise ValueError(
            f"cross needs size 3 along axis {axis}, and the shapes are {pair[0].shape} and {pair[1].shape}"
        )
    a, b = (unstack(x, axis=axis) for x in pair)
    return stack([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], axis=axis)


def diagonal(x: Tensor, /, *, offset: int = 0) -> Tensor:
    """A read-only view, as in NumPy."""
    x, offset = _matrices(x), operator.index(offset)
    shape, strides, start = view_of(x[..., max(-offset, 0) :, max(offset, 0) :])
    return viewed(x, View((*shape[:-2], min(shape[-2:])), (*strides[:-2], sum(strides[-2:])), start), "a diagonal")


def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    a, b = arguments.tensors([x1, x2])
    if (a.ndim, b.ndim) != (1, 1):
        raise ValueError(f"outer needs two vectors, not shapes {a.shape} and {b.shape}")
    return a[:, None] * b


def trace(x: Tensor, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return statistical.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def vector_norm(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    x = arguments.tensor(x)
    sizes = elementwise.abs(widened(x))
    if ord in (math.inf, -math.inf):
        result = (_largest if ord > 0 else statistical.min)(sizes, axis=axis, keepdims=keepdims)
    else:
        powers = (sizes != 0).astype(sizes.dtype) if ord == 0 else sizes if ord == 1 else sizes**ord
        result = statistical.sum(powers, axis=axis, keepdims=keepdims)
        if ord not in (0, 1):
            # The root's slope at 0 is infinite, and that of the norm of zeros is taken as 0.
            safe = where(result == 0, 1, result) if ord > 0 else result
            root = elementwise.sqrt(safe) if ord == 2 else safe ** (1 / ord)
            result = where(result == 0, 0, root) if ord > 0 else root
    return narrowed(result, x)


def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] = "fro") -> Tensor:
    x = _matrices(x)
    if ord == "fro":
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = statistical.sum(svdvals(x), axis=-1)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        values = svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=-2 if abs(ord) == 1 else -1, ord=1)
        result = (_largest if ord > 0 else statistical.min)(values, axis=-1)
    else:
        raise ValueError(f'ord must be "fro", "nuc", or plus or minus 1, 2 or inf, not {ord!r}')
    return result[..., None, None] if keepdims else result


def _matrices(x: Tensor) -> Tensor:
    x = arguments.tensor(x)
    if x.ndim < 2:
        raise ValueError(f"a matrix needs two axes, and the shape is {x.shape}")
    return x


def _largest(sizes: Tensor, /, *, axis: int | Iterable[int] | None, keepdims: bool = False) -> Tensor:
    """Of values that are not negative, so that of none is 0."""
    return (statistical.max if sizes.size else statistical.sum)(sizes, axis=axis, keepdims=keepdims)


def _significant(values: Tensor, rows: int, columns: int, rtol: Any) -> Tensor:
    rtol = max(rows, columns) * float(np.finfo(values.dtype).eps) if rtol is None else rtol
    return elementwise.greater(values, (_largest(values, axis=-1) * rtol)[..., None])


def _decomposed(name: str, x: Tensor) -> list[Tensor]:
    x = arguments.tensor(x)
    joined = Tensor(ops.apply(name, (), cast(node_of(x), dtypes.precise(dtype_of(x)))))
    return split(name, x.shape, joined)


def split(name: str, operand: Shape, joined: Tensor) -> list[Tensor]:
    """A decomposition's results, from the one tensor that its op gives."""
    parts, start = [], 0
    for shape in DECOMPOSITIONS[name].parts(operand[-2], operand[-1], min(operand[-2:])):
        parts.append(reshape(joined[..., start : start + math.prod(shape)], operand[:-2] + shape).copy())
        start += math.prod(shape)
    return parts
