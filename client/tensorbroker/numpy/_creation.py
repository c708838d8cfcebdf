"""New arrays. A small one is made here, and a large one on the worker."""

import math
import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from tensorbroker._graph import ops
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import _namespace as tb
from tensorbroker.numpy._array import ndarray, outranks_arrays, watches_errors
from tensorbroker.numpy._dispatch import (
    NO_MEMORY,
    NO_VALUE,
    Given,
    composed,
    convert,
    from_host,
    has_own_meaning,
    holds_tensors,
    in_numpy,
    name_of,
    owner_of,
    require,
    run_here,
    sharing,
    taking,
    xp,
)
from tensorbroker.numpy._located import SCALARS
from tensorbroker_protocol.ops.dtypes import NAMES
from tensorbroker_protocol.ops.views import View


def _is_fortran(order: Any, like: Any = None) -> bool:
    if order not in (None, *"CFAKcfak"):
        raise ValueError(f"order must be one of 'C', 'F', 'A' or 'K', not {order!r}")
    if (order or "K") in "AKak" and isinstance(like, np.ndarray) and like.ndim > 1:
        steps = like._view.strides if type(like) is ndarray else like.strides
        return bool(steps[0] < steps[-1] and like.flags.fnc)  # our flags take microseconds
    return order in ("F", "f")


@composed(np.array, here=False, takes_any=True)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    like: Any = None,
) -> Any:
    is_fortran, x = _is_fortran(order, object), object
    is_new = type(x) in NO_MEMORY or (bool(copy) and not isinstance(x, Tensor))
    if type(x) in (list, tuple) and (small := run_here(np.array, (x, dtype), {})) is not NO_VALUE:
        if type(x := small) is not ndarray:
            return x
    elif isinstance(x, Tensor) or holds_tensors(x):
        x = convert(x)
    else:
        host = np.array(x, dtype, copy=False if copy is False else None, subok=subok)
        if type(x := (from_host if is_new else sharing)(host, owner_of(()))) is not ndarray:
            return np.array(host, copy=copy, order=order, subok=subok, ndmin=ndmin)
    x = x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x
    is_laid_out = order in (None, "K", "A") or (x.flags.f_contiguous if is_fortran else x.flags.c_contiguous)
    is_ready = is_laid_out and (dtype is None or x.dtype == dtype)
    if copy is False and (is_new or not is_ready):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if is_ready and (not copy or is_new) and not (is_fortran and is_new):
        return x
    x, name = x.T if is_fortran else x, name_of(x.dtype if dtype is None else dtype)
    data = x.numpy() if x.dtype != name and watches_errors() else x._small()
    x = (
        taking(x._tensor().astype(name))
        if data is None
        else ndarray._made(np.array(data, name, order="C"), x._owner)
    )
    return x.T if is_fortran else x


@composed(np.asarray, here=False, takes_any=True)
def asarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None, like: Any = None
) -> Any:
    return a if type(a) is ndarray and dtype is order is copy is None else array(a, dtype, copy=copy, order=order)


@composed(np.asanyarray, here=False, takes_any=True)
def asanyarray(
    a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None, like: Any = None
) -> Any:
    return array(a, dtype, copy=copy, order=order, subok=True)


composed(np.ascontiguousarray, here=False, takes_any=True)(
    lambda a, dtype=None: array(a, dtype, copy=None, order="C", ndmin=1)
)
composed(np.asfortranarray, here=False, takes_any=True)(
    lambda a, dtype=None: array(a, dtype, copy=None, order="F", ndmin=1)
)
composed(np.copy, here=False, takes_any=True)(lambda a, order="K", subok=False: array(a, order=order))
composed(np.astype, here=False)(lambda x, dtype, /, *, copy=True, device=None: array(x, dtype, copy=copy or None))
composed(np.from_dlpack, here=False)(
    lambda x, /, *, device=None, copy=None: array(x if isinstance(x, Tensor) else np.from_dlpack(x), copy=copy)
)


@composed(np.asarray_chkfinite, here=False, takes_any=True)
def checked(a: Any, dtype: Any = None, order: Any = None) -> Any:
    if not xp.all(xp.isfinite(x := asarray(a, dtype, order))):
        raise ValueError("array must not contain infs or NaNs")
    return x


def _full(
    shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", *, device: Any = None, like: Any = None
) -> Any:
    value = fill_value if isinstance(fill_value, Tensor) else np.asarray(fill_value)
    sizes, name, owner = (
        arguments.shape(shape),
        name_of(value.dtype if dtype is None else dtype),
        owner_of(() if like is None and type(fill_value) in SCALARS else (fill_value, like)),
    )
    if _is_fortran(order):
        return array(full(sizes, fill_value, name, like=like), order="F")
    if owner.local.limit and math.prod(sizes) < owner.local.limit and not isinstance(value, Tensor):
        return ndarray._made(np.full(sizes, fill_value, name), owner)
    if isinstance(value, Tensor) or value.ndim:
        return array(xp.broadcast_to(value, sizes), name, order="C")
    number = ops.scalar(np.full((), fill_value, name).item(), name)
    return ndarray._holding(ops.apply("view", View(sizes, (0,) * len(sizes), 0), number, owner=owner))


full = composed(np.full, here=False)(_full)


def _model(a: Any, dtype: Any) -> Any:
    """What a new array is to be like."""
    a = a if isinstance(a, Tensor | np.ndarray) else convert(a)
    require(not outranks_arrays(a) and (dtype is not None or a.dtype in NAMES))
    return a


@composed(np.full_like, here=False)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    a = _model(a, dtype)
    order = "F" if _is_fortran(order, a) else "C"
    return full(a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype, order, like=a)


def _add_filled(value: int, plain: Any, alike: Any) -> None:
    composed(plain, here=False)(
        lambda shape, dtype=None, order="C", *, device=None, like=None: _full(shape, value, np.dtype(dtype), order)
    )
    composed(alike, here=False)(
        lambda a, dtype=None, *others, **named: full_like(_model(a, dtype), value, dtype, *others, **named)
    )


_add_filled(0, np.zeros, np.zeros_like)
_add_filled(0, np.empty, np.empty_like)
_add_filled(1, np.ones, np.ones_like)


def _span(*positional: Any, **named: Any) -> tuple[Any, Any, Any]:
    given = dict(zip(("start", "stop", "step"), positional)) | named
    start, stop = (
        (0, given["start"])
        if given.get("stop") is None and "start" in given
        else (given.get("start", 0), given.get("stop"))
    )
    return start, stop, 1 if given.get("step") is None else given["step"]


def _length(*positional: Any, **named: Any) -> int:
    start, stop, step = _span(*positional, **named)
    return (
        max(0, math.ceil((stop - start) / step))
        if all(isinstance(x, Real) for x in (start, stop, step)) and step
        else 0
    )


@composed(np.arange, here=_length)
def arange(
    start: Any = 0, stop: Any = None, step: Any = None, dtype: Any = None, *, device: Any = None, like: Any = None
) -> Any:
    start, stop, step = (x.item() if isinstance(x, Tensor) else x for x in _span(start, stop, step))
    require(all(isinstance(x, Real) for x in (start, stop, step)) and step)
    if dtype is None and all(isinstance(x, int) for x in (start, stop, step)):
        return taking(tb.arange(start, stop, step))
    require(_length(start, stop, step) > 1)
    first = np.array([start, start + step]).astype(np.arange(start, stop * 0 + start, step, dtype=dtype).dtype)
    require(first.dtype.kind in "iuf")
    return taking(tb.arange(_length(start, stop, step))).astype(first.dtype) * np.diff(first)[0] + first[0]


def _samples(start: Any, stop: Any, num: int = 50, *others: Any, **named: Any) -> int:
    return int(num * np.broadcast(start, stop).size)


@composed(np.linspace, here=_samples)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
) -> Any:
    require(operator.index(num) > 1)
    working = np.result_type(*(x if type(x) in SCALARS else convert(x).dtype for x in (start, stop)), 1.0)
    start, stop = (working.type(x) if type(x) in SCALARS else asarray(x, working) for x in (start, stop))
    step = (stop - start) / (num - bool(endpoint))
    y = arange(num).astype(working).reshape(-1, *(1,) * step.ndim) * step + start
    if endpoint:
        y[-1] = stop
    y = xp.floor(y) if dtype is not None and np.dtype(dtype).kind in "iu" else y
    y = asarray(xp.moveaxis(y, 0, axis), dtype)
    return (y, step) if retstep else y


@composed(np.logspace, here=_samples)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Any:
    require(type(base) in SCALARS)
    return asarray(base ** linspace(start, stop, num, endpoint, axis=axis), dtype)


@composed(np.geomspace, here=_samples)
def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None, axis: int = 0) -> Any:
    require(all(isinstance(x, Real) and float(x) > 0 for x in (start, stop)) and num > 1)
    y = logspace(math.log10(start), math.log10(stop), num, endpoint, axis=axis)
    y[0], y[-1] = start, stop if endpoint else y[-1]
    return asarray(y, dtype)


def _area(N: int, M: int | None = None, *others: Any, **named: Any) -> int:
    return N * (N if M is None else M)


@composed(np.eye, here=False)
def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: Any = float,
    order: Any = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Any:
    rows, columns = arguments.shape((N, N if M is None else M))
    return array(arange(rows)[:, None] + k == arange(columns), np.dtype(dtype), order=order)


@composed(np.tri, here=_area)
def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = float, *, like: Any = None) -> Any:
    return (arange(N)[:, None] + k >= arange(N if M is None else M)).astype(np.dtype(dtype))


composed(np.identity, here=False)(lambda n, dtype=None: eye(n, dtype=dtype))


@composed(np.meshgrid, here=False)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    require(indexing in ("xy", "ij"))
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = [convert(x).reshape([-1 if n == axis else 1 for n in range(len(xi))]) for x, axis in zip(xi, axes)]
    return tuple([x.copy() if copy else x for x in (grids if sparse else xp.broadcast_arrays(*grids))])


@composed(np.indices, here=False)
def indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    require(dimensions := tuple(dimensions))
    grids = meshgrid(*(arange(size, dtype=dtype) for size in dimensions), sparse=sparse, indexing="ij")
    return grids if sparse else xp.stack(grids)


composed(np.fromfunction, here=False)(
    lambda function, shape, *, dtype=float, like=None, **named: function(*indices(shape, dtype), **named)
)


@composed(np.vander, here=lambda x, N=None, increasing=False: np.size(x) * (N or np.size(x)))
def vander(x: Given, N: int | None = None, increasing: bool = False) -> Any:
    require(x.ndim == 1 and N != 0 and x.size)
    powers = xp.cumprod(
        xp.where(arange(N or len(x)) > 0, x[:, None], True).astype(np.promote_types(x.dtype, int)), 1
    )
    return powers if increasing else powers[:, ::-1].copy()


def _add_window(real: Any, formula: Callable[[Any], Any]) -> None:
    def window(M: Any) -> Any:
        require((M := float(M)) > 1)
        return formula(arange(1 - M, M, 2) / (M - 1))

    composed(real, here=lambda M: M)(window)


_add_window(np.bartlett, lambda t: 1 - abs(t))
_add_window(np.blackman, lambda t: 0.42 + 0.5 * xp.cos(np.pi * t) + 0.08 * xp.cos(2 * np.pi * t))
_add_window(np.hamming, lambda t: 0.54 + 0.46 * xp.cos(np.pi * t))
_add_window(np.hanning, lambda t: 0.5 + 0.5 * xp.cos(np.pi * t))


class Grid:
    """`mgrid` or `ogrid`."""

    def __init__(self, sparse: bool) -> None:
        self.sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        if type(key) is not tuple:
            return _stepped(key)
        axes = list(map(_stepped, key))
        grids = meshgrid(
            *(x.astype(np.result_type(*(x.dtype for x in axes))) for x in axes), sparse=self.sparse, indexing="ij"
        )
        return grids if self.sparse else xp.stack(grids)


class Joiner:
    """`r_` or `c_`."""

    def __init__(self, real: Any, join: Callable[[Any], Any]) -> None:
        self._real, self._join = real, join

    def __getitem__(self, key: Any) -> Any:
        items = key if type(key) is tuple else (key,)
        if any(isinstance(item, str) for item in items) or has_own_meaning(items):
            return in_numpy(self._real.__getitem__)(key)
        parts = [_stepped(x) if type(x) is slice else x if type(x) in SCALARS else asarray(x) for x in items]
        dtype = np.result_type(*(getattr(x, "dtype", x) for x in parts))
        return self._join([array(x, dtype, ndmin=1) for x in parts])


def _stepped(span: slice) -> Any:
    if isinstance(span.step, complex):
        return linspace(span.start or 0, span.stop, int(abs(span.step)))
    return arange(span.start or 0, span.stop, span.step)
