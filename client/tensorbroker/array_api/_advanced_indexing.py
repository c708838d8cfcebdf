"""Indexing with masks and arrays of integers, by NumPy's rules.

The basic part of the key makes a view. The axes that arrays index are joined into one, and the arrays into one
index along it, so a read is a gather and a write a scatter.
"""

from math import prod
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np

from tensorbroker._graph import ops, tracing
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor import indexing, storage
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api._reduce import reduce
from tensorbroker.array_api.creation import arange
from tensorbroker.array_api.indexing import as_indices, check_range, take_at
from tensorbroker.array_api.manipulation import permute_dims, reshape, stack
from tensorbroker.array_api.searching import flat_nonzero, true_places, where
from tensorbroker_protocol.ops.dtypes import INTEGERS, Array, Shape, Spec
from tensorbroker_protocol.ops.rules import Scatter
from tensorbroker_protocol.ops.views import View, broadcast_shapes

_extremes: WeakKeyDictionary[Node, dict[View, Array]] = WeakKeyDictionary()
# What a mask picks lies between the extremes of what it was picked from. So a loop that keeps narrowing its indices
# has them checked only once. Until those extremes have been read, this has their node.
_enclosing: WeakKeyDictionary[Node, Array | ref[Node]] = WeakKeyDictionary()
# Unsent writes by such indices keep their masks and sources alive, and leave the worker idle between counts.
_MOST_UNSENT_DEPTH = 24


class _Selection(NamedTuple):
    """`target` is a view whose axes are `before`, then those that `arrays` index, then `after`."""

    target: Tensor
    before: Shape
    after: Shape
    arrays: list[tuple[Any, int]]  # each with the number of elements that it chooses among

    def is_unchecked(self) -> bool:
        """Has it integers that only the worker knows?"""
        return any(isinstance(array, Tensor) and array.dtype != bool for array, _ in self.arrays)

    def joined(self) -> Tensor:
        return reshape(self.target, (*self.before, prod(size for _, size in self.arrays), *self.after))

    def picks(self, may_fail: bool, least: int = -1) -> Any:
        """One index along the joined axis. It stays on the host if all the arrays are there.

        `least` is from `check_on_worker`, if the indices have been checked.
        """
        arrays = [(_positions(array), size) for array, size in self.arrays]
        if len(arrays) == 1:
            return arrays[0][0]
        try:
            broadcast_shapes(*(array.shape for array, _ in arrays))
        except ValueError as error:
            raise IndexError(f"the indices' {error}") from None
        total: Any = None
        for array, size in arrays:
            if not isinstance(array, Tensor):
                check_range(array, size)
                counted = array.astype("int64") % max(size, 1)
            elif least >= 0:
                counted = array if storage.dtype_of(array) == "int64" else array.astype("int64")
            else:
                counted = take_at(arange(size, device=array.device), array, 0, may_fail)  # which checks the range
            total = counted if total is None else total * size + counted
        return total if isinstance(total, Tensor) else np.asarray(total)


def read(x: Tensor, key: Any) -> Tensor:
    selection = _select(x, key)
    may_fail = selection.is_unchecked()
    return take_at(selection.joined(), selection.picks(may_fail), len(selection.before), may_fail)


def picked(x: Node, mask: Node) -> Node:
    """What a mask of x's shape picks, outside a trace."""
    places = true_places(mask, mask, View.of(mask.spec.shape))
    (count,), (dtype, shape) = places.spec.shape, x.spec
    column = ops.view(x, View((size := prod(shape), 1), (1, 1), 0), Spec(dtype, (size, 1)))
    result = ops.view(ops.apply("gather", (), column, places), View((count,), (1,), 0), Spec(dtype, (count,)))
    if dtype in INTEGERS:
        bounds = _enclosing.get(x)
        _enclosing[result] = bounds if isinstance(bounds, np.ndarray) else ref(x)
    return result


def write(x: Tensor, key: Any, value: Node) -> None:
    selection = target, before, after, arrays = _select(x, key)
    owner, mask = storage.writable(x).owner, arrays[0][0]
    storage.confirm(value)
    least = min([check_on_worker(array, size) for array, size in arrays])
    if len(arrays) == 1 and mask.dtype == bool and (value.spec.size == 1 or len(value.spec.shape) <= len(after)):
        # The same value goes everywhere, so there is no need to wait for a count.
        filler = Tensor(storage.spread(value, after, owner))
        storage.write(target, storage.node_of(where(mask.reshape(mask.shape + (1,) * len(after)), filler, target)))
        return
    size = prod([size for _, size in arrays])
    picks = as_indices(x, selection.picks(False, least), size)
    updates = storage.spread(value, (*before, *picks.shape, *after), owner)
    if not updates.spec.size:
        return
    rows = storage.node_in_shape(target, (*before, size, prod(after)))
    updates = storage.restrided(updates, View.of((*before, picks.size, prod(after))))
    places = storage.node_in_shape(picks, (picks.size,))
    if before:
        places = storage.restrided(places, View.of((picks.size,)).broadcast((*before, picks.size)))
    # Order matters only where one row gets different values.
    is_in_any_order = (len(arrays) == 1 and mask.dtype == bool) or value.op == "scalar"
    written = ops.apply("scatter", Scatter("any" if is_in_any_order else "last"), rows, places, updates)
    storage.write(target, storage.restrided(written, View.of(target.shape)))
    if written.depth > _MOST_UNSENT_DEPTH and any(_is_picked(array) for array, _ in arrays):
        owner.settle(storage.base_node(target))


def _is_picked(indices: Any) -> bool:
    return isinstance(indices, Tensor) and storage.base_node(indices) in _enclosing


def check_on_worker(indices: Any, size: int) -> int:
    """Before a write, which would otherwise spoil its target. It takes a round trip for each new value of them.

    Gives a negative number if they are on the worker, and any of them may be negative.
    """
    if not isinstance(indices, Tensor):
        return 0
    if tracing.current() or not indices.size:
        return -1
    node = storage.base_node(indices)
    if node.spec.dtype == "bool":
        storage.confirm(node)
        return 0
    if isinstance(bounds := _enclosing.get(node), ref) and (source := bounds()) is not None:
        bounds = _enclosing[node] = _enclosing[source] = _extremes_of(Tensor(source))
    if isinstance(bounds, np.ndarray) and -size <= int(bounds[0]) <= int(bounds[1]) < size:
        storage.confirm(node)
    else:
        check_range(bounds := _extremes_of(indices), size)
    return int(bounds[0])


def _extremes_of(indices: Tensor) -> Array:
    known = _extremes.setdefault(storage.base_node(indices), {})
    if (view := storage.view_of(indices)) not in known:
        known[view] = stack([reduce(kind, indices, None, False) for kind in ("min", "max")]).numpy()
        storage.base_node(indices).may_fail = False
    return known[view]


def _positions(array: Any) -> Any:
    if array.dtype != bool:
        return array
    return flat_nonzero(array) if isinstance(array, Tensor) else np.flatnonzero(array)


def _as_array(item: Any) -> Any:
    array = item if isinstance(item, Tensor) else np.asarray(item)
    if not array.size and isinstance(item, list | tuple | range):
        return array.astype("int64")
    if array.dtype.kind not in "biu":
        raise IndexError(f"an array that is an index must hold integers or bools, not {array.dtype}")
    return array


def _is_of_integers(item: Any) -> bool:
    return indexing.is_array(item) and item.dtype.kind != "b"


def _select(x: Tensor, key: Any) -> _Selection:
    items = [_as_array(i) if indexing.is_array(i) else i for i in (key if isinstance(key, tuple) else (key,))]
    if len(items) == 1 and indexing.is_array(only := items[0]) and not tracing.active:
        shape = only.shape if only.dtype == bool else x.shape[:1]
        if shape and shape == x.shape[: len(shape)]:
            return _Selection(x, (), x.shape[len(shape) :], [(only, prod(shape))])
    if 1 < len(items) <= x.ndim and not tracing.active and all(map(_is_of_integers, items)):
        return _Selection(x, (), x.shape[len(items) :], list(zip(items, x.shape)))
    basic: list[Any] = []
    spans = []  # each array, with its first place and its count of places in `basic`
    for item in items:
        if indexing.is_array(item):
            count = item.ndim if item.dtype == bool else 1
            spans.append((item, len(basic), max(count, 1)))
            basic += [slice(None)] * count or [None]  # a lone bool indexes a new axis
        else:
            basic.append(item)
    view = storage.viewed(x, indexing.indexed(storage.view_of(x), tuple(basic)))
    made = [item is None or isinstance(item, slice) for item in basic]  # how many of the view's axes
    widths = [view.ndim - sum(made) if item is Ellipsis else int(one) for item, one in zip(basic, made)]

    arrays = []
    indexed: list[int] = []
    for array, place, count in spans:
        axes = range(sum(widths[:place]), sum(widths[:place]) + count)
        sizes = view.shape[axes.start : axes.stop]
        if array.dtype == bool and array.shape and array.shape != sizes:
            raise IndexError(f"a mask of shape {array.shape} does not match axes of sizes {sizes}")
        arrays.append((array, prod(sizes)))
        indexed += axes
    # Beside an array, an integer counts as one. If any other item parts them, the picked axes go first.
    places = [n for n, i in enumerate(items) if not (i is None or i is Ellipsis or isinstance(i, slice))]
    first = indexed[0] if places[-1] - places[0] < len(places) else 0
    others = [axis for axis in range(view.ndim) if axis not in indexed]
    rest = tuple([view.shape[axis] for axis in others])
    return _Selection(
        permute_dims(view, [*others[:first], *indexed, *others[first:]]), rest[:first], rest[first:], arrays
    )
