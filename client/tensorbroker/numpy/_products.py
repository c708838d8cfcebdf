"""Products of vectors, matrices and tensors."""

import math
import operator
from functools import partial
from typing import Any

import numpy as np

from tensorbroker.array_api import _namespace as tb
from tensorbroker.nn import conv1d
from tensorbroker.numpy._dispatch import (
    Given,
    composed,
    convert,
    on_tensors,
    require,
    xp,
)
from tensorbroker.numpy._located import is_recording, scalar
from tensorbroker.numpy._shapes import viewing

_MOST_MASKED_TERMS = 2**25  # past this their memory matters, and NumPy needs none


def _outer_size(a: Any, b: Any, *others: Any, **named: Any) -> int:
    return int(np.size(a) * np.size(b))


def _dot_size(a: Any, b: Any, *others: Any, **named: Any) -> int:
    return 1 if getattr(a, "ndim", 2) == 1 else _outer_size(a, b) // max((1, *np.shape(a)[-1:])) ** 2


@composed(np.dot, here=_dot_size)
def dot(a: Given, b: Given, out: Any = None) -> Any:
    return a * b if not (a.ndim and b.ndim) else a @ b if b.ndim < 3 else tensordot(a, b, (-1, -2))


@composed(np.inner, here=_dot_size)
def inner(a: Given, b: Given, /) -> Any:
    return scalar(tensordot(a, b, (-1, -1))) if a.ndim and b.ndim else a * b


@composed(np.tensordot, here=_outer_size)
def tensordot(a: Given, b: Given, axes: Any = 2) -> Any:
    if a.dtype.kind == b.dtype.kind == "b":
        return xp.asarray(tensordot(a.astype("float32"), b.astype("float32"), axes) > 0)
    return on_tensors(tb.tensordot, a, b, axes=axes)


composed(np.vdot)(lambda a, b, /: xp.vecdot(xp.ravel(a), xp.ravel(b)))
composed(np.outer, here=_outer_size)(lambda a, b, out=None: xp.ravel(a)[:, None] * xp.ravel(b))


@composed(np.kron, here=_outer_size)
def kron(a: Given, b: Given) -> Any:
    a, b = (x[(None,) * (max(a.ndim, b.ndim) - x.ndim) + (...,)] for x in (a, b))
    product = a[(slice(None), None) * a.ndim + (...,)] * b[(None, slice(None)) * b.ndim + (...,)]
    return product.reshape(list(map(operator.mul, a.shape, b.shape)))


def _adds_nothing(subscripts: Any) -> bool:
    """Of one operand's. Its result is then a view."""
    given, arrow, kept = str(subscripts).replace(" ", "").replace("...", ".").partition("->")
    return set(given) == set(kept) if arrow else len(set(given)) == len(given)


def _einsum_size(subscripts: Any, *operands: Any, **named: Any) -> float:
    return math.inf if len(operands) == 1 and _adds_nothing(subscripts) else math.prod(map(np.size, operands))


@composed(np.einsum, here=_einsum_size)
def einsum(subscripts: Any, /, *operands: Any, optimize: Any = False, dtype: Any = None) -> Any:
    arrays = [xp.asarray(convert(x), dtype) for x in operands] if isinstance(subscripts, str) else []
    if len(arrays) == 1 and arrays[0].ndim and _adds_nothing(subscripts):
        return viewing(partial(np.einsum, subscripts))(*arrays)
    require(any(x.dtype != bool for x in arrays))
    return scalar(
        xp.asarray(on_tensors(tb.einsum, subscripts, *arrays), np.result_type(*(x.dtype for x in arrays)))
    )


@composed(np.cross)
def cross(a: Given, b: Given, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: Any = None) -> Any:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = xp.moveaxis(a, axisa, -1), xp.moveaxis(b, axisb, -1)
    require(a.shape[-1] == b.shape[-1] == 3)
    parts = [a[..., n - 2] * b[..., n - 1] - a[..., n - 1] * b[..., n - 2] for n in range(3)]
    return xp.stack(parts, axisc)


@composed(np.trace)
def trace(a: Given, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Any:
    return a.diagonal(offset, axis1, axis2).sum(-1, dtype)


@composed(np.correlate)
def correlate(a: Given, v: Given, mode: str = "valid") -> Any:
    dtype = np.result_type(a.dtype, v.dtype)
    require(a.ndim == v.ndim == 1 and a.size and v.size and dtype.kind != "b" and mode in ("valid", "same", "full"))
    if v.size > a.size:
        return correlate(v, a, mode)[::-1].conj()
    a, v = a.astype(dtype, copy=False), v.astype(dtype, copy=False)
    v = v.conj() if dtype.kind == "c" else v
    before, after = {"valid": (0, 0), "same": (v.size // 2, (v.size - 1) // 2), "full": (v.size - 1,) * 2}[mode]
    if not before or dtype.kind in "iu" or (not is_recording() and xp.all(xp.isfinite(v))):
        return _correlated(a, v, (before, after))
    reach = v.size - 1
    ends = [(a[:reach], (before, 0)), (a[a.size - reach :], (0, after))]
    first, *last = [_past_an_end(part, v, margins) for part, margins in ends if any(margins)]
    return xp.concatenate([first, _correlated(a, v, (0, 0)), *last])


def _correlated(a: Any, v: Any, margins: tuple[int, int]) -> Any:
    return on_tensors(conv1d, a[None, None], v[None, None], padding=[margins]).reshape(-1)


def _past_an_end(part: Any, v: Any, margins: tuple[int, int]) -> Any:
    """The sums whose windows reach into the margins. A zero there, times NaN or an infinity, would be NaN."""
    require(is_recording() or v.size**2 < _MOST_MASKED_TERMS)
    places = xp.arange(sum(margins))[:, None] + xp.arange(v.size)
    is_inside = (places >= margins[0]) & (places < margins[0] + part.size)
    return xp.where(is_inside, xp.pad(part, margins)[places] * v, 0).sum(1, v.dtype)


@composed(np.convolve)
def convolve(a: Given, v: Given, mode: str = "full") -> Any:
    a, v = map(xp.atleast_1d, (v, a) if v.size > a.size else (a, v))
    return correlate(a, v[::-1].conj() if v.dtype.kind == "c" else v[::-1], mode)
