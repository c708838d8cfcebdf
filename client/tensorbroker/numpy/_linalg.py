"""numpy.linalg. As in NumPy, integers are taken as float64, and a LinAlgError is raised at the call."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorbroker import linalg
from tensorbroker._programs.compile import eval as evaluate
from tensorbroker._tensor.storage import base_node
from tensorbroker.numpy._dispatch import (
    COMPOSED,
    Given,
    composed,
    convert,
    inexact,
    mapped,
    on_tensors,
    reduced,
    require,
    xp,
)
from tensorbroker.numpy._located import is_recording, scalar

_ONE = np.eye(1)  # for the classes of NumPy's results


real = np.linalg


def _decomposable(x: Any) -> Any:
    require(x.dtype != "float16")
    return inexact(x)


def _decomposed(function: Callable[..., Any], *matrices: Any, is_square: bool = True, **named: Any) -> Any:
    shape = matrices[0].shape
    if len(shape) < 2:
        raise real.LinAlgError(f"{len(shape)}-dimensional array given. Array must be at least two-dimensional")
    if is_square and shape[-1] != shape[-2]:
        raise real.LinAlgError("Last 2 dimensions of the array must be square")
    require(math.prod(shape))
    result = on_tensors(function, *map(_decomposable, matrices), **named)
    if not is_recording():
        evaluate(result)
        mapped(result, _note_success)
    return mapped(result, scalar)


def _note_success(x: Any) -> Any:
    """So that a write of it need not wait again."""
    base_node(x).may_fail = False
    return x


def _add_rows() -> None:
    def plain(function: Callable[..., Any], kind: Any) -> Callable[..., Any]:
        def body(a: Given) -> Any:
            return kind(*_decomposed(function, a)) if kind else _decomposed(function, a)

        return body

    composed(real.det)(plain(linalg.det, None))
    composed(real.inv)(plain(linalg.inv, None))
    composed(real.slogdet)(plain(linalg.slogdet, type(real.slogdet(_ONE))))


_add_rows()
composed(real.cholesky)(lambda a, /, *, upper=False: _decomposed(linalg.cholesky, convert(a), upper=upper))
composed(real.solve)(lambda a, b: _decomposed(linalg.solve, convert(a), convert(b)))
composed(real.svdvals)(lambda x, /: svd(x, compute_uv=False))


def _lower(a: Any, UPLO: str) -> Any:
    require(UPLO in ("L", "U") and a.ndim > 1)
    return a if UPLO == "L" else a.mT.conj()


composed(real.eigh)(lambda a, UPLO="L": type(real.eigh(_ONE))(*_decomposed(linalg.eigh, _lower(convert(a), UPLO))))
composed(real.eigvalsh)(lambda a, UPLO="L": _decomposed(linalg.eigvalsh, _lower(convert(a), UPLO)))


@composed(real.qr)
def qr(a: Given, mode: str = "reduced") -> Any:
    require(mode in ("reduced", "complete", "r"))
    q, r = _decomposed(linalg.qr, a, is_square=False, mode="complete" if mode == "complete" else "reduced")
    return r if mode == "r" else type(real.qr(_ONE))(q, r)


@composed(real.svd)
def svd(a: Given, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    require(not hermitian)
    if not compute_uv:
        return _decomposed(linalg.svdvals, a, is_square=False)
    return type(real.svd(_ONE))(*_decomposed(linalg.svd, a, is_square=False, full_matrices=full_matrices))


@composed(real.pinv)
def pinv(a: Given, rcond: Any = None, *, rtol: Any = 1e-15) -> Any:
    return _decomposed(linalg.pinv, a, is_square=False, rtol=rtol if rcond is None else rcond)


@composed(real.matrix_rank)
def matrix_rank(A: Given, tol: Any = None, *, rtol: Any = None) -> Any:
    require(A.ndim > 1 and (tol is None or rtol is None))
    values = svd(A, compute_uv=False)
    rtol = max(A.shape[-2:]) * np.finfo(values.dtype).eps if rtol is None else xp.asarray(rtol)[..., None]
    return xp.count_nonzero(values > (values[..., :1] * rtol if tol is None else xp.asarray(tol)[..., None]), -1)


@composed(real.matrix_power)
def matrix_power(a: Given, n: int) -> Any:
    require(a.ndim > 1 and a.shape[-1] == a.shape[-2] and a.dtype != bool)
    return on_tensors(linalg.matrix_power, COMPOSED[real.inv](a) if n < 0 else a, abs(n))


@composed(real.lstsq)
def lstsq(a: Given, b: Given, rcond: Any = None) -> Any:
    require(a.ndim == 2 and b.ndim in (1, 2) and len(a) == len(b) and a.size and b.size)
    dtype = np.result_type(_decomposable(a).dtype, _decomposable(b).dtype)
    a, sides, epsilon = a.astype(dtype), b.reshape(len(b), -1).astype(dtype), np.finfo(dtype).eps
    left, values, right = svd(a, False)
    is_kept = values > values[:1] * (epsilon * max(a.shape) if rcond is None else epsilon if rcond < 0 else rcond)
    x = right.T.conj() @ (left.T.conj() @ sides / xp.where(is_kept, values, math.inf)[:, None])
    rank = np.int32(is_kept.sum())
    residuals = (abs(sides - a @ x) ** 2).sum(0)[: None if len(a) > a.shape[1] == rank else 0]
    return x.reshape(-1, *b.shape[1:]), residuals, rank, values


@composed(real.norm)
def norm(x: Given, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    require(x.size and (len(axes) in (1, 2) or ord is axis is None))
    x = inexact(x)
    if len(axes) != 2 or ord is None:
        require(not isinstance(ord, str))
        return reduced(linalg.vector_norm, x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    result = on_tensors(linalg.matrix_norm, xp.moveaxis(x, axes, (-2, -1)), ord=ord)
    return scalar(xp.expand_dims(result, axes) if keepdims else result)


@composed(real.vector_norm)
def vector_norm(x: Given, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return reduced(linalg.vector_norm, inexact(x), axis=axis, keepdims=keepdims, ord=ord)


@composed(real.cross)
def cross(x1: Given, x2: Given, /, *, axis: int = -1) -> Any:
    require(x1.shape[axis] == x2.shape[axis] == 3)
    return xp.cross(x1, x2, axis=axis)


@composed(real.outer, here=False)
def outer(x1: Given, x2: Given, /) -> Any:
    require(x1.ndim == x2.ndim == 1)
    return xp.outer(x1, x2)


@composed(real.cond)
def cond(x: Given, p: Any = None) -> Any:
    require(p in (None, 2))
    values = svd(x, compute_uv=False)
    return scalar(xp.where(values[..., -1] == 0, math.inf, values[..., 0] / values[..., -1]))


composed(real.matrix_norm)(lambda x, /, *, keepdims=False, ord="fro": norm(x, ord, (-2, -1), keepdims))
composed(real.multi_dot, here=False)(lambda arrays, *, out=None: reduce(xp.dot, arrays))
composed(real.diagonal, here=False)(lambda x, /, *, offset=0: xp.diagonal(x, offset, -2, -1))
composed(real.trace)(lambda x, /, *, offset=0, dtype=None: xp.trace(x, offset, -2, -1, dtype))
for _name in ("matmul", "matrix_transpose", "tensordot", "vecdot"):
    composed(getattr(real, _name), here=False)(
        lambda *given, _name=_name, **named: getattr(xp, _name)(*given, **named)
    )
