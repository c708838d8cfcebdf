"""Views, and joining, repeating and cutting arrays."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tensorbroker._graph import tracing
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import _namespace as tb
from tensorbroker.numpy._array import ndarray
from tensorbroker.numpy._cell import Cell
from tensorbroker.numpy._dispatch import (
    COMPOSED,
    Given,
    Several,
    composed,
    convert,
    mapped,
    named_as,
    on_tensors,
    require,
    xp,
)
from tensorbroker.numpy._host_views import part_of, view_within
from tensorbroker.numpy._located import SCALARS, is_recording, on_host, spec_of, stand_in
from tensorbroker_protocol.ops.dtypes import Shape
from tensorbroker_protocol.ops.views import View

_FACTS = """
    can_cast common_type diag_indices_from iscomplexobj isrealobj ndim result_type shape size tril_indices_from
    triu_indices_from
"""
_VIEWS = """
    array_split broadcast_to diagonal dsplit expand_dims flip fliplr flipud hsplit matrix_transpose moveaxis
    rollaxis rot90 split squeeze swapaxes transpose unstack vsplit
"""


def viewing(real: Any) -> Callable[..., Any]:
    """NumPy makes its views of the value if that is here, and else of a stand-in. Those say what ours are."""

    def function(x: Any, /, *others: Any, **named: Any) -> Any:
        x = x if type(x) is ndarray else convert(x)
        x._base  # noqa: B018
        data = x._here()
        is_own = data is not None and data.flags.writeable and not is_recording()
        shown, whole = (data, None) if is_own else stand_in(x)

        def ours(view: Any) -> Any:
            require(isinstance(view, np.ndarray))  # and no element
            result = x._part(view) if whole is None else x._shown(view_within(view, whole))
            result._frozen = x._frozen or (None if view.flags.writeable else "a read-only view")
            return result

        found = real(shown, *map(on_host, others), **{name: on_host(x) for name, x in named.items()})
        return ours(found) if type(found) is np.ndarray else mapped(found, ours)

    return function


def _add_rows() -> None:
    def each(view: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arys: view(*arys) if len(arys) == 1 else tuple(map(view, arys))

    for real in (*(getattr(np, name) for name in _VIEWS.split()), np.lib.stride_tricks.sliding_window_view):
        composed(real, here=False)(viewing(real))
    for real in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
        composed(real, here=False)(each(viewing(real)))
    for name in _FACTS.split():
        COMPOSED[getattr(np, name)] = _of_shapes_and_dtypes(getattr(np, name))


def _of_shapes_and_dtypes(real: Any) -> Callable[..., Any]:
    def blank(x: Any) -> Any:
        return np.broadcast_to(x.dtype.type(0), x.shape) if isinstance(x, Tensor) else x

    def function(*positional: Any, **named: Any) -> Any:
        arrays = len(positional) if real in (np.common_type, np.result_type) else 1
        result = real(
            *mapped(positional[:arrays], blank),
            *map(on_host, positional[arrays:]),
            **{name: on_host(x) if name in ("axis", "k") else blank(x) for name, x in named.items()},
        )
        return mapped(result, lambda x: convert(x) if type(x) is np.ndarray else x)

    return named_as(real, function)


_add_rows()
composed(np.real, here=False)(lambda val: (val if type(val) in SCALARS else convert(val)).real)
composed(np.imag, here=False)(lambda val: (val if type(val) in SCALARS else convert(val)).imag)
composed(np.isfortran, here=False)(lambda a: a.flags.fnc)


@composed(np.lib.stride_tricks.as_strided, here=False)
def as_strided(x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True) -> Any:
    require(type(x) is ndarray)
    sizes = x.shape if shape is None else arguments.shape(shape)
    if strides is None:
        strides = [step * x.itemsize for step in (View.of(sizes) if x.flags.c_contiguous else x._view).strides]
    steps = arguments.integers(strides)
    if len(steps) != len(sizes) or any(step % x.itemsize for step in steps):
        raise ValueError(f"shape {sizes} needs a stride for each axis, in whole elements, not {steps}")
    view = View(sizes, tuple([step // x.itemsize for step in steps]), x._view.offset)
    first, last = view.bounds()
    if view.size and (first < 0 or last >= spec_of(x._base).size):
        raise ValueError(f"shape {sizes} with strides {steps} reaches outside the array's memory")
    return x._shown(view, None if writeable else "a read-only view")


def _in_memory(x: Any) -> Any:
    """Where NumPy would find its elements. Those that nothing outside shares overlap no other array's."""
    if type(x) is not ndarray:
        return np.empty(0) if isinstance(x, Tensor) else x
    if type(base := x._base) is not Cell:
        return x._as_numpy()
    return part_of(base.loan.memory.array, x._view) if base.loan else np.empty(0)


def _add_sharing(real: Any) -> None:
    def shares(a: Any, b: Any, /, *others: Any, **named: Any) -> Any:
        if not (type(a) is type(b) is ndarray and a._base is b._base):
            return real(_in_memory(a), _in_memory(b), *others, **named)
        first, whole = stand_in(a)
        return all(b.shape) and real(first, part_of(whole, b._view))

    composed(real, here=False)(shares)


_add_sharing(np.shares_memory)
_add_sharing(np.may_share_memory)


@composed(np.reshape, here=False)
def reshape(a: Given, /, shape: Any, order: Any = "C", *, copy: Any = None) -> Any:
    require(order in ("C", "F", "A", None))
    sizes = arguments.integers(shape)
    if order == "F" or (order == "A" and a.flags.fnc):
        return reshape(a.T, sizes[::-1], copy=copy).T
    resolved, view = (_reshaped.__wrapped__ if tracing.active else _reshaped)(a._view, sizes)
    if view is not None and not copy:
        return a._shown(view)
    if copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return a.copy()._shown(View.of(resolved))


@lru_cache(1024)
def _reshaped(view: View, sizes: Shape) -> tuple[Shape, View | None]:
    """The sizes without -1, and the view in that shape, unless it needs a copy."""
    known = math.prod(size for size in sizes if size >= 0)
    resolved = tuple([view.size // known if size < 0 and known else size for size in sizes])
    if (
        sum(size < 0 for size in sizes) > 1
        or math.prod(resolved) != view.size
        or any(size < 0 for size in resolved)
    ):
        raise ValueError(f"cannot reshape array of size {view.size} into shape {sizes}")
    return resolved, view.reshaped(resolved)


@composed(np.ravel, here=False)
def ravel(a: Given, order: Any = "C") -> Any:
    if order == "K":
        a, order = a.transpose(sorted(range(a.ndim), key=lambda axis: -abs(a._view.strides[axis]))), "C"
    flat = reshape(a, -1, order)
    return flat if flat.size < 2 or flat._view.strides == (1,) else flat.copy()


@composed(np.broadcast_arrays, here=False)
def broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    arrays = list(map(convert, args))
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple([x if x.shape == shape else xp.broadcast_to(x, shape) for x in arrays])


@composed(np.concatenate)
def concatenate(
    arrays: Several, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    require(arrays and all(np.can_cast(x.dtype, x.dtype if dtype is None else dtype, casting) for x in arrays))
    require(axis is None or arrays[0].ndim)
    return on_tensors(tb.concat, [xp.asarray(x, dtype) for x in arrays], axis=axis)


@composed(np.stack)
def stack(arrays: Several, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    if len({x.shape for x in arrays}) != 1:
        raise ValueError("need at least one array to stack, and all must have the same shape")
    place = normalize_axis_index(axis, arrays[0].ndim + 1)
    return concatenate([x[(slice(None),) * place + (None,)] for x in arrays], place, dtype=dtype, casting=casting)


@composed(np.hstack)
def hstack(tup: Several, **named: Any) -> Any:
    return concatenate(arrays := list(map(xp.atleast_1d, tup)), int(bool(arrays) and arrays[0].ndim > 1), **named)


composed(np.vstack)(lambda tup, **named: concatenate(list(map(xp.atleast_2d, tup)), **named))
composed(np.dstack)(lambda tup: concatenate(list(map(xp.atleast_3d, tup)), 2))
composed(np.column_stack)(
    lambda tup: concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(convert, tup)], 1)
)
composed(np.append)(lambda arr, values, axis=None: concatenate([arr, values], axis))


@composed(np.block)
def block(arrays: Any) -> Any:
    def depth(item: Any) -> int:
        require(type(item) is not tuple and (type(item) is not list or len(set(map(depth, item))) == 1))
        return 1 + depth(item[0]) if type(item) is list else 0

    def rank(item: Any) -> int:
        return max(map(rank, item)) if type(item) is list else int(xp.ndim(item))

    def joined(item: Any, levels: int) -> Any:
        return concatenate([joined(x, levels - 1) for x in item], -levels) if levels else xp.array(item, ndmin=axes)

    axes = max(depth(arrays), rank(arrays))
    return joined(arrays, depth(arrays))


@composed(np.tile, here=lambda A, reps: np.size(A) * np.prod(reps))
def tile(A: Given, reps: Any) -> Any:
    return on_tensors(tb.tile, A, arguments.integers(reps))


@composed(np.repeat, here=lambda a, repeats, axis=None: np.size(a) * np.asarray(repeats).max(initial=0))
def repeat(a: Given, repeats: Any, axis: Any = None) -> Any:
    return on_tensors(tb.repeat, a, repeats, axis=axis if a.ndim else None)


@composed(np.resize, here=lambda a, new_shape: np.prod(new_shape))
def resize(a: Given, new_shape: Any) -> Any:
    count = math.prod(arguments.shape(new_shape))
    return (
        tile(a.ravel(), -(-count // a.size))[:count].reshape(new_shape) if a.size else xp.zeros(new_shape, a.dtype)
    )


@composed(np.roll)
def roll(a: Given, shift: Any, axis: Any = None) -> Any:
    return on_tensors(tb.roll, a, shift, axis=axis)


def _padded_size(array: Any, pad_width: Any, *others: Any, **named: Any) -> int:
    widths = pad_width.values() if type(pad_width) is dict else [pad_width]
    return math.prod(size + 2 * max(map(np.max, widths), default=0) for size in np.shape(array))


@composed(np.pad, here=_padded_size)
def pad(array: Given, pad_width: Any, mode: Any = "constant", **named: Any) -> Any:
    require(type(pad_width) is not dict and array.ndim and array.size and np.asarray(pad_width).dtype.kind == "i")
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    if (
        mode == "constant"
        and named.keys() <= {"constant_values"}
        and type(value := named.get("constant_values", 0)) in SCALARS
    ):
        return on_tensors(tb.pad, array, widths, constant_values=np.asarray(value).astype(array.dtype).item())
    require(mode in ("edge", "reflect", "symmetric", "wrap") and not named)
    for axis, (size, pair) in enumerate(zip(array.shape, widths)):
        array = xp.take(array, np.pad(np.arange(size), pair, mode), axis)
    return array


@composed(np.delete)
def delete(arr: Given, obj: Any, axis: Any = None) -> Any:
    count = arr.size if axis is None else arr.shape[normalize_axis_index(axis, arr.ndim)]
    return xp.take(
        arr,
        np.delete(
            np.arange(count), obj if type(obj) is slice else np.asarray(obj) if isinstance(obj, Tensor) else obj
        ),
        axis,
    )


@composed(np.insert)
def insert(arr: Given, obj: Any, values: Any, axis: Any = None) -> Any:
    arr, axis = (arr.ravel(), 0) if axis is None else (arr, normalize_axis_index(axis, arr.ndim))
    require(type(obj) is not slice and (places := np.asarray(obj)).dtype.kind in "iu" and places.ndim < 2)
    values, size = xp.array(values, arr.dtype, ndmin=arr.ndim), arr.shape[axis]
    values = values if places.ndim else xp.moveaxis(values, 0, axis)
    count = values.shape[axis] if places.size == 1 else places.size
    values = xp.broadcast_to(values, (*arr.shape[:axis], count, *arr.shape[axis + 1 :]))
    return xp.take(
        concatenate([arr, values], axis), np.insert(np.arange(size), places, np.arange(size, size + count)), axis
    )


@composed(np.tril)
def tril(m: Given, k: int = 0) -> Any:
    return xp.where(xp.tri(*m.shape[-2:], k=k, dtype=bool), m, m.dtype.type(0))


@composed(np.triu)
def triu(m: Given, k: int = 0) -> Any:
    return xp.where(xp.tri(*m.shape[-2:], k=k - 1, dtype=bool), m.dtype.type(0), m)


@composed(np.diag, here=False)
def diag(v: Given, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError("Input must be 1- or 2-d.")
    if v.ndim == 2:
        return v.diagonal(k)
    result = xp.zeros((side := len(v) + abs(k), side), v.dtype)
    result.ravel()[k if k >= 0 else -k * side :: side + 1][: len(v)] = v
    return result


composed(np.diagflat, here=False)(lambda v, k=0: diag(ravel(v), k))


@composed(np.trim_zeros, here=False)
def trim_zeros(filt: Given, trim: str = "fb") -> Any:
    require(filt.ndim == 1 and trim in ("f", "b", "fb", "bf"))
    if not (places := xp.flatnonzero(filt)).size:
        return filt[:0]
    return filt[places[0] if "f" in trim else None : places[-1] + 1 if "b" in trim else None]


@composed(np.apply_along_axis, here=False)
def apply_along_axis(func1d: Any, axis: int, arr: Given, *others: Any, **named: Any) -> Any:
    rows, axis = xp.moveaxis(arr, axis, -1), normalize_axis_index(axis, arr.ndim)
    results = stack([func1d(rows[place], *others, **named) for place in np.ndindex(rows.shape[:-1])])
    own = range(arr.ndim - 1, arr.ndim + results.ndim - 2)
    return xp.moveaxis(results.reshape(rows.shape[:-1] + results.shape[1:]), own, range(axis, axis + len(own)))


@composed(np.apply_over_axes, here=False)
def apply_over_axes(func: Any, a: Given, axes: Any) -> Any:
    for axis in normalize_axis_tuple(axes, a.ndim, allow_duplicate=True):
        result = func(a, axis)
        a = result if result.ndim == a.ndim else xp.expand_dims(result, axis)
    return a
