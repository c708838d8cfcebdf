"""Choosing, finding, sorting and writing elements, and sets."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensorbroker._graph import dtypes, ops
from tensorbroker._tensor.storage import cast
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import _namespace as tb
from tensorbroker.numpy._array import ndarray
from tensorbroker.numpy._dispatch import (
    Given,
    Several,
    composed,
    convert,
    mapped,
    name_of,
    on_tensors,
    reduced,
    require,
    xp,
)
from tensorbroker.numpy._located import SCALARS, on_host, scalar
from tensorbroker_protocol.ops.views import View

_MAX_KEYS = 64  # each takes a sort


def _broadcast(*operands: Any, **named: Any) -> int:
    return int(np.broadcast(*operands, *named.values()).size)


def _common(*values: Any) -> list[Any]:
    """In their common dtype, in which a Python number counts only by its kind."""
    given = [x if type(x) in SCALARS else convert(x) for x in values]
    dtype = np.result_type(*(getattr(x, "dtype", x) for x in given))
    return [np.asarray(x).astype(dtype)[()] if type(x) in SCALARS else x.astype(dtype, copy=False) for x in given]


@composed(np.where, here=_broadcast)
def where(condition: Given, /, *choices: Any) -> Any:
    require(len(choices) in (0, 2))
    if not choices:
        return nonzero(condition)
    nodes = [
        x._value() if type(x) is ndarray else ops.scalar(x.item(), name_of(x.dtype)) for x in _common(*choices)
    ]
    return ndarray._holding(ops.apply("where", (), cast(condition._value(), "bool"), *nodes))


@composed(np.clip, here=lambda a, *bounds, **named: max(map(np.size, (a, *bounds))))
def clip(
    a: Given, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    result = a.copy()
    for bound, limit, sign in (
        (min if a_min is None else a_min, xp.maximum, -1),
        (max if a_max is None else a_max, xp.minimum, 1),
    ):
        is_beyond = type(bound) is int and bound * sign > 0 and not dtypes.fits(bound, a.dtype.name)
        result = result if bound is None or is_beyond else limit(result, bound)
    return scalar(result)


@composed(np.select)
def select(condlist: Several, choicelist: Any, default: Any = 0) -> Any:
    require(0 < len(condlist) == len(choicelist) and all(x.dtype == bool for x in condlist))
    *choices, result = _common(*choicelist, default)
    for condition, choice in zip(condlist[::-1], choices[::-1]):
        result = where(condition, choice, result)
    return result


@composed(np.piecewise, here=False)
def piecewise(x: Given, condlist: Any, funclist: Any, *others: Any, **named: Any) -> Any:
    conditions = list(xp.array(condlist, bool, ndmin=x.ndim + 1))
    conditions += [~xp.any(conditions, 0)] if len(funclist) == len(conditions) + 1 else []
    require(len(conditions) == len(funclist))
    result = xp.zeros_like(x)
    for condition, function in zip(conditions, funclist):
        result[condition] = function(x[condition], *others, **named) if callable(function) else function
    return result


def _moved(indices: Any, size: int, mode: str) -> Any:
    require(mode in ("raise", "wrap", "clip") and size)
    indices = convert(indices)
    indices = (
        indices if indices.dtype.kind in "iu" else indices.astype(int, casting="safe" if indices.size else "unsafe")
    )
    return indices % size if mode == "wrap" else xp.clip(indices, 0, size - 1) if mode == "clip" else indices


@composed(
    np.take,
    here=lambda a, indices, axis=None, *others, **named: (
        np.size(indices) * (1 if axis is None else np.size(a) // max(1, np.size(a, axis)))
    ),
)
def take(a: Given, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    return a[(slice(None),) * axis + (xp.asarray(_moved(indices, a.shape[axis], mode)),)]


@composed(np.take_along_axis)
def take_along_axis(arr: Given, indices: Given, axis: Any = -1) -> Any:
    require(indices.dtype.kind in "iu")
    return on_tensors(tb.take_along_axis, arr.ravel() if axis is None else arr, indices, axis=axis or 0)


@composed(np.choose)
def choose(a: Given, choices: Any, out: Any = None, mode: str = "raise") -> Any:
    a, *choices = xp.broadcast_arrays(a, *_common(*choices))
    if mode == "raise" and a.size and not 0 <= a.min() <= a.max() < len(choices):
        raise ValueError("invalid entry in choice array")
    return scalar(take_along_axis(xp.stack(choices), xp.asarray(_moved(a, len(choices), mode))[None], 0)[0, ...])


@composed(np.compress)
def compress(condition: Given, a: Given, axis: Any = None, out: Any = None) -> Any:
    require(condition.ndim == 1)
    return take(a, flatnonzero(condition), axis)


@composed(np.nonzero)
def nonzero(a: Given) -> Any:
    return on_tensors(tb.nonzero, a)


@composed(np.flatnonzero)
def flatnonzero(a: Given) -> Any:
    return nonzero(a.ravel())[0]


composed(np.extract)(lambda condition, arr: take(arr, flatnonzero(condition)))
composed(np.argwhere)(lambda a: xp.stack(nonzero(xp.atleast_1d(a)), 1)[:, : xp.ndim(a)])


def _writing(real: Any) -> Callable[[Callable[..., None]], Callable[..., Any]]:
    """Of a function that writes to its first argument. A NumPy array there is NumPy's to write to."""

    def declare(body: Callable[..., None]) -> Callable[..., Any]:
        def function(target: Any, /, *others: Any, **named: Any) -> None:
            if not isinstance(target, Tensor):
                return real(target, *mapped(others, on_host), **{name: on_host(x) for name, x in named.items()})  # type: ignore[no-any-return]
            return body(convert(target), *others, **named)

        return composed(real, here=False)(function)

    return declare


@_writing(np.copyto)
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    np.copyto(np.empty((), dst.dtype), src if type(src) in SCALARS else np.zeros((), convert(src).dtype), casting)
    dst[...] = src if where is True else xp.where(where, xp.asarray(src).astype(dst.dtype), dst)


@_writing(np.put)
def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    if xp.size(v):
        a.flat[xp.ravel(_moved(ind, a.size, mode))] = xp.ravel(v)


@_writing(np.putmask)
def putmask(a: Any, mask: Any, values: Any) -> None:
    a[...] = where(xp.reshape(mask, a.shape), xp.resize(xp.asarray(values, a.dtype), a.shape), a)


@_writing(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    require(xp.size(mask) == arr.size and xp.size(vals))
    put(arr, flatnonzero(mask), vals)


@_writing(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    require(axis is not None and xp.ndim(indices) == arr.ndim)
    key = list(xp.indices(arr.shape, sparse=True))
    key[normalize_axis_index(axis, arr.ndim)] = indices
    arr[tuple(key)] = values


@_writing(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    require(not wrap and (a.ndim == 2 or (a.ndim > 2 and len(set(a.shape)) == 1)))
    diagonal = a._shown(View((min(a.shape),), (sum(a._view.strides),), a._view.offset))
    diagonal[...] = val if type(val) in SCALARS else xp.resize(val, diagonal.shape)


@composed(np.sort)
def sort(a: Given, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return on_tensors(tb.sort, a.ravel() if axis is None else a, axis=axis or 0)


@composed(np.argsort)
def argsort(a: Given, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    return on_tensors(tb.argsort, a.ravel() if axis is None or not a.ndim else a, axis=axis or 0)


def _add_partition(real: Any, ordered: Callable[..., Any]) -> None:
    def function(a: Given, kth: Any, axis: Any = -1, kind: Any = "introselect") -> Any:
        size, places = a.size if axis is None else a.shape[normalize_axis_index(axis, a.ndim)], np.asarray(kth)
        require(places.dtype.kind in "iu" and ((-size <= places) & (places < size)).all())
        return ordered(a, axis)

    composed(real)(function)


_add_partition(np.partition, sort)
_add_partition(np.argpartition, argsort)
composed(np.sort_complex)(lambda a: sort(a).astype(np.sort_complex(np.zeros(1, convert(a).dtype)).dtype))


@composed(np.lexsort)
def lexsort(keys: Several, axis: int = -1) -> Any:
    require(len({key.shape for key in keys}) == 1 and keys[0].ndim)
    order = argsort(keys[0], axis, stable=True)
    for key in keys[1:]:
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis, stable=True), axis)
    return order


@composed(np.searchsorted)
def searchsorted(a: Given, v: Given, side: Any = "left", sorter: Any = None) -> Any:
    return reduced(tb.searchsorted, a if sorter is None else a[sorter], v, side=side)


@composed(np.unique)
def unique(
    ar: Given,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    require(ar.size and ar.dtype.kind != "c")
    items = ar.ravel() if axis is None else xp.moveaxis(ar, axis, 0)
    rows = items.reshape(len(items), -1)
    require(rows.shape[1] <= _MAX_KEYS)
    order = lexsort(list(rows.T[::-1]))
    rows = rows[order]
    differs = rows[1:] != rows[:-1]
    is_first = xp.concatenate(
        [[True], (differs & ~xp.isnan(rows[:-1]) if equal_nan and items.ndim == 1 else differs).any(1)]
    )
    starts = flatnonzero(is_first)
    results = [take(ar, order[starts], axis), *([order[starts]] if return_index else [])]
    if return_inverse:
        (inverse := xp.empty_like(order))[order] = is_first.cumsum() - 1
        results.append(inverse.reshape(ar.shape) if axis is None else inverse)
    results += [xp.diff(starts, append=len(rows))] if return_counts else []
    return tuple(results) if len(results) > 1 else results[0]


def _add_unique(real: Any, *wanted: bool) -> None:
    kind = type(real([0]))
    composed(real)(lambda x: kind(*unique(x, *wanted, equal_nan=False)))


_add_unique(np.unique_all, True, True, True)
_add_unique(np.unique_counts, False, False, True)
_add_unique(np.unique_inverse, False, True)
composed(np.unique_values)(lambda x: unique(x, equal_nan=False))


@composed(np.isin)
def isin(
    element: Given, test_elements: Given, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Any:
    require(test_elements.size and element.ndim)
    pair = (element.dtype, test_elements.dtype)
    if {dtype.kind for dtype in pair} == {"i", "u"} and np.result_type(*pair).kind == "f":
        # Their common dtype would round them. Those that are equal have the same bits, with the highest one clear.
        element = element.astype(int)
        return (isin(element, test_elements.astype(int)) & (element >= 0)) != invert
    table = sort(test_elements, None)
    return (table[xp.minimum(searchsorted(table, element), table.size - 1)] == element) != invert


@composed(np.setdiff1d)
def setdiff1d(ar1: Given, ar2: Given, assume_unique: bool = False) -> Any:
    values = ar1.ravel() if assume_unique else unique(ar1)
    return values[isin(values, ar2, invert=True)]


@composed(np.intersect1d)
def intersect1d(ar1: Given, ar2: Given, assume_unique: bool = False) -> Any:
    values = unique(ar1).astype(np.result_type(ar1.dtype, ar2.dtype))
    return values[isin(values, ar2)]


composed(np.union1d)(lambda ar1, ar2: unique(xp.concatenate([ar1, ar2], None)))


@composed(np.setxor1d)
def setxor1d(ar1: Given, ar2: Given, assume_unique: bool = False) -> Any:
    ar1, ar2 = _common(ar1, ar2)
    return sort(xp.concatenate([setdiff1d(ar1, ar2), setdiff1d(ar2, ar1)]))


composed(np.diag_indices, here=False)(lambda n, ndim=2: (xp.arange(n),) * ndim)
composed(np.tril_indices, here=False)(lambda n, k=0, m=None: nonzero(xp.tri(n, m, k, bool)))
composed(np.triu_indices, here=False)(lambda n, k=0, m=None: nonzero(~xp.tri(n, m, k - 1, bool)))
composed(np.mask_indices, here=False)(lambda n, mask_func, k=0: nonzero(mask_func(xp.ones((n, n), int), k)))


@composed(np.ix_)
def ix(*args: Any) -> Any:
    arrays = list(map(convert, args))
    require(all(x.ndim == 1 and x.size for x in arrays))
    return xp.meshgrid(*(flatnonzero(x) if x.dtype == bool else x for x in arrays), sparse=True, indexing="ij")


@composed(np.unravel_index)
def unravel_index(indices: Given, shape: Any) -> Any:
    sizes = arguments.shape(shape)
    require(indices.size and indices.dtype.kind in "iu" and 0 <= indices.min() <= indices.max() < math.prod(sizes))
    return tuple([indices.astype(int) // step % size for size, step in zip(sizes, View.of(sizes).strides)])


@composed(np.ravel_multi_index)
def ravel_multi_index(multi_index: Several, dims: Any, mode: Any = "raise") -> Any:
    require(len(multi_index) == len(sizes := arguments.shape(dims)) and all(x.size for x in multi_index))
    require(mode != "raise" or all(0 <= x.min() <= x.max() < size for x, size in zip(multi_index, sizes)))
    return sum(
        _moved(x, size, mode).astype(int) * step
        for x, size, step in zip(multi_index, sizes, View.of(sizes).strides)
    )


@composed(np.packbits)
def packbits(a: Given, /, axis: Any = None, bitorder: str = "big") -> Any:
    require(a.dtype.kind in "biu" and a.size and bitorder in ("big", "little"))
    rows = (a.ravel() if axis is None else xp.moveaxis(a, axis, -1)).astype(bool)
    bits = xp.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % 8)]).reshape(*rows.shape[:-1], -1, 8)
    return xp.moveaxis((bits << _shifts(bitorder)).sum(-1, "uint8"), -1, axis or 0)


@composed(np.unpackbits)
def unpackbits(a: Given, /, axis: Any = None, *, bitorder: str = "big") -> Any:
    require(a.dtype == "uint8" and a.size and bitorder in ("big", "little"))
    rows = a.ravel() if axis is None else xp.moveaxis(a, axis, -1)
    return xp.moveaxis(((rows[..., None] >> _shifts(bitorder)) & 1).reshape(*rows.shape[:-1], -1), -1, axis or 0)


def _shifts(bitorder: str) -> Any:
    return xp.arange(8, dtype="uint8")[:: -1 if bitorder == "big" else 1]
