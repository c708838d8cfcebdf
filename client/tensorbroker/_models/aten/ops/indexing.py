"""Gathers, scatters, sorts and selections."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorbroker._models.aten.ops.arithmetic import scaled
from tensorbroker._models.aten.ops.creation import full
from tensorbroker._models.aten.table import Value, op, ranked
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.formulas import gathered_elements, scattered_elements, scattered_rows, taken
from tensorbroker._models.shared.values import on_host
from tensorbroker._tensor.storage import base_node, view_of
from tensorbroker_protocol.symbolic.symbols import alike

_COMBINERS = {"add": "add", "sum": "add", "mean": "add", "multiply": "multiply", "prod": "multiply"}
_COMBINERS |= {"amax": "maximum", "amin": "minimum"}


def _from_zero(indices: Value, size: int) -> Value:
    """Only brackets count from the end. Other ops refuse a negative index, so it is put out of range."""
    return indices if base_node(indices).op == "iota" else tb.where(indices < 0, -1 - size, indices)


@op("embedding", "moving")
def embedding(table: Value, ids: Value, padding: int, by_frequency: bool, sparse: bool) -> Value:
    return taken(tb, table, _from_zero(ids, table.shape[0]), 0)


@op("index_select", "moving", takes_complex=True)
def index_select(x: Value, dim: int, indices: Value) -> Value:
    picked = taken(tb, ranked(x), _from_zero(ranked(indices), ranked(x).shape[dim]), dim)
    return picked if x.ndim else tb.reshape(picked, ())


@op("gather", "moving", takes_complex=True)
def gather(x: Value, dim: int, indices: Value, *, sparse_grad: bool) -> Value:
    if not indices.size:
        return tb.zeros_like(indices, dtype=x.dtype)
    picks = _from_zero(ranked(indices), ranked(x).shape[dim])
    return tb.reshape(gathered_elements(tb, ranked(x), picks, dim), indices.shape)


def _is_mask(index: Value) -> bool:
    return index is not None and index.dtype in ("bool", "uint8")


def _key(indices: tuple[Value, ...]) -> tuple[Any, ...]:
    """How many elements a mask selects is known only from its values."""
    return tuple([slice(None) if x is None else on_host(x).astype(bool) if _is_mask(x) else x for x in indices])


def _spread_shape(x: Value, indices: tuple[Value, ...]) -> list[int] | None:
    """Of a result that is all of x with more axes of size 1, since each index counts along an axis of its own.

    transformers reads its masks so.
    """
    if len(indices) != x.ndim or any(item is None or item.ndim != indices[0].ndim for item in indices):
        return None
    shape, last = [1] * indices[0].ndim, -1
    for item, size in zip(indices, x.shape):
        counted, long = base_node(item), [axis for axis, own in enumerate(item.shape) if not alike([own], [1])]
        is_whole = alike(counted.spec.shape, [size]) and alike([item.size], [size]) and view_of(item).covers(size)
        if counted.op != "iota" or not is_whole or len(long) > 1 or (long and long[0] <= last):
            return None
        for last in long:
            shape[last] = size
    return shape


@op("index.Tensor _unsafe_index.Tensor", "moving", takes_complex=True)
def index(x: Value, indices: tuple[Value, ...]) -> Value:
    if (shape := _spread_shape(x, indices)) is not None:
        return tb.reshape(x, shape)
    return x[_key(indices)]


@op("index_put _unsafe_index_put", promoted="values")
def index_put(x: Value, indices: tuple[Value, ...], values: Value, accumulate: bool) -> Value:
    result, given = x.copy(), [item for item in indices if item is not None]
    if accumulate:
        places = index(tb.reshape(tb.arange(x.size, device=x.device), x.shape), indices)
        updates = tb.reshape(tb.broadcast_to(values, places.shape), (-1, 1))
        return tb.reshape(scattered_rows(tb, tb.reshape(x, (-1, 1)), places.ravel(), updates, "add"), x.shape)
    if len(given) == 1 and given[0].dtype == bool and values.size == 1:
        result[tuple([slice(None) if item is None else item for item in indices])] = tb.reshape(values, ())
    else:
        result[_key(indices)] = values
    return result


@op("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(x: Value, dim: int, indices: Value, source: Any, *, reduce: str | None = None) -> Value:
    if not indices.size:
        return x
    picks = _from_zero(ranked(indices), ranked(x).shape[dim])
    if isinstance(source, tb.Tensor):
        updates = ranked(source)[tuple(map(slice, picks.shape))]
    else:
        updates = full(picks.shape, source, dtype=x.dtype.name, device=x.device)
    return tb.reshape(
        scattered_elements(tb, ranked(x), picks, updates, dim, reduce and _COMBINERS[reduce]), x.shape
    )


op("scatter_add")(lambda x, dim, indices, source: scatter(x, dim, indices, source, reduce="add"))


@op("scatter_reduce.two")
def scatter_reduce(x: Value, dim: int, indices: Value, source: Value, reduce: str, *, include_self: bool) -> Value:
    if not include_self:
        # One of the updates is as neutral for an extreme as 0 is for a sum.
        x = scatter(x, dim, indices, source if reduce in ("amax", "amin") else int(reduce == "prod"))
    result = scatter(x, dim, indices, source, reduce=reduce)
    if reduce != "mean":
        return result
    counts = scatter(tb.full_like(x, int(include_self), dtype="int64"), dim, indices, 1, reduce="add")
    counts = tb.maximum(counts, 1).astype(x.dtype)
    return result / counts if x.dtype.kind == "f" else result // counts


def _write_rows(x: Value, dim: int, indices: Value, source: Value, combiner: str | None) -> Value:
    rows, updates = (tb.moveaxis(ranked(t), dim, 0) for t in (x, source))
    flat = [tb.reshape(t, (t.shape[0], math.prod(rows.shape[1:]))) for t in (rows, updates)]
    written = scattered_rows(tb, flat[0], _from_zero(ranked(indices), rows.shape[0]), flat[1], combiner)
    return tb.reshape(tb.moveaxis(tb.reshape(written, rows.shape), 0, dim), x.shape)


@op("index_add")
def index_add(x: Value, dim: int, indices: Value, source: Value, *, alpha: Any) -> Value:
    return _write_rows(x, dim, indices, scaled(source, alpha, x), "add")


op("index_copy", "moving")(lambda x, dim, indices, source: _write_rows(x, dim, indices, source, None))


@op("masked_scatter", "moving")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    x, mask = tb.broadcast_arrays(x, mask)
    # The nth chosen element takes the source's nth, and the others a spare one that is put first.
    places = tb.where(mask, tb.reshape(tb.cumulative_sum(mask.ravel()), mask.shape), 0)
    return tb.where(mask, tb.take(tb.pad(source.ravel(), [(1, 0)]), places), x)


def _counts_classes(arguments: Mapping[str, Any]) -> str | None:
    return "no num_classes" if arguments["classes"] == -1 else None


@op("one_hot", refuses=_counts_classes)
def one_hot(ids: Value, classes: int) -> Value:
    every = tb.arange(classes, device=ids.device)
    return tb.take(every, _from_zero(ids, classes))[..., None] == every


op("nonzero", "jumping")(lambda x: tb.asarray(np.argwhere(on_host(x)), device=x.device))
op("masked_select", "moving")(lambda x, mask: index((both := tb.broadcast_arrays(x, mask))[0], (both[1],)))


@op("sort sort.stable", "jumping")
def sort(x: Value, dim: int, descending: bool, *, stable: Any = True) -> tuple[Value, Value]:
    order = tb.argsort(ranked(x), axis=dim, descending=descending)
    return tb.reshape(tb.take_along_axis(ranked(x), order, axis=dim), x.shape), tb.reshape(order, x.shape)


op("argsort argsort.stable", "jumping")(lambda x, dim, descending, *, stable=True: sort(x, dim, descending)[1])


@op("topk", "jumping")
def top_k(x: Value, k: int, dim: int, largest: bool, is_sorted: bool) -> tuple[Value, ...]:
    return tuple(tb.topk(x, k, axis=dim, largest=largest)) if x.ndim else (x, tb.zeros_like(x, dtype="int64"))


@op("bucketize.Tensor", "jumping", promoted="x edges", compares=True)
def bucketize(x: Value, edges: Value, *, out_int32: bool, right: bool) -> Value:
    return tb.searchsorted(edges, x, side="right" if right else "left")


@op("searchsorted.Tensor searchsorted.Scalar", "jumping", promoted="edges x", compares=True)
def search(edges: Value, x: Any, *, out_int32: bool, right: bool, side: str | None, sorter: Value) -> Value:
    edges = edges if sorter is None else tb.take_along_axis(edges, sorter)
    if edges.ndim == 1:
        return bucketize(x, edges, out_int32=out_int32, right=right or side == "right")
    edges, x = edges[..., None, :], x[..., None]
    return tb.count_nonzero(~(edges > x if right or side == "right" else edges >= x), axis=-1)


@op("repeat_interleave.Tensor")
def repeated_places(counts: Value, *, output_size: Any) -> Value:
    total = int(on_host(counts).sum()) if output_size is None else output_size
    return tb.searchsorted(tb.cumulative_sum(counts), tb.arange(total, device=counts.device), side="right")


@op("embedding_bag embedding_bag.padding_idx")
def embedding_bag(
    table: Value,
    ids: Value,
    offsets: Value,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Value,
    has_end: bool,
    padding: int | None = None,
) -> Value:
    """Its other results serve only gradients. Ids that belong to no bag go to a spare one."""
    count, width = offsets.shape[0] - has_end, table.shape[1]
    bags = tb.searchsorted(offsets.astype("int64"), tb.arange(ids.shape[0], device=ids.device), side="right") - 1
    bags = bags if padding is None else tb.where(ids == padding % table.shape[0], count, bags)
    rows = embedding(table, ids, -1, False, False)
    rows = rows if weights is None else rows * weights[:, None]
    blank = tb.zeros((count + 1, width), dtype=table.dtype, device=table.device)
    places = tb.broadcast_to(bags[:, None], rows.shape)
    return scatter_reduce(blank, 0, places, rows, ("sum", "mean", "amax")[mode], include_self=False)[:count]
