"""Gathers, scatters and selections."""

import math
from typing import Any

import numpy as np

from tensorbroker._models.onnx.ops.table import Ints, Value, integers, op
from tensorbroker._models.shared.formulas import gathered_elements, scattered_elements, scattered_rows, taken
from tensorbroker._models.shared.values import number_of
from tensorbroker._tensor.storage import node_of
from tensorbroker.array_api._arguments import along
from tensorbroker.array_api._scattering import scatter
from tensorbroker.array_api.indexing import gather as gather_rows
from tensorbroker_protocol.ops.dtypes import Shape
from tensorbroker_protocol.symbolic.symbols import alike

_COMBINERS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}
_REDUCTIONS = ("none", *_COMBINERS)


@op("Gather", host=True, kept="indices")
def gather(xp: Any, x: Value, indices: Value, /, *, axis: int = 0) -> Value:
    if isinstance(indices, np.ndarray) and not indices.ndim:
        return x[along(axis, x.ndim, integers(indices)[0])]
    return taken(xp, x, indices, axis)


@op("GatherElements", host=True)
def gather_elements(xp: Any, x: Value, indices: Value, /, *, axis: int = 0) -> Value:
    return gathered_elements(xp, x, indices, axis)


def _joined(xp: Any, indices: Value, sizes: tuple[int, ...]) -> Value:
    """Coordinates along the last axis as one index. Looking each up in a range checks it."""
    total = xp.zeros(indices.shape[:-1], dtype="int64", device=indices.device)
    for axis, size in enumerate(sizes):
        total = total * size + xp.take(xp.arange(size, device=indices.device), indices[..., axis])
    return total


@op("GatherND")
def gather_nd(xp: Any, x: Value, indices: Value, /, *, batch_dims: int = 0) -> Value:
    end = batch_dims + indices.shape[-1]
    batch, sizes, rest = math.prod(x.shape[:batch_dims]), x.shape[batch_dims:end], x.shape[end:]
    picks = xp.reshape(_joined(xp, indices, sizes), (batch, math.prod(indices.shape[batch_dims:-1])))
    rows = xp.reshape(x, (batch, math.prod(sizes), math.prod(rest)))
    return xp.reshape(gather_rows(rows, picks), indices.shape[:-1] + rest)


def _names_all_in_order(indices: Value, sizes: Shape) -> bool:
    """PyTorch exports `mask[..., :n] = values` so, and transformers makes its causal masks in that way."""
    node = node_of(indices)
    if node.op != "concat" or len(node.operands) != len(sizes) or not alike(indices.shape[:-1], sizes):
        return False
    for axis, part in enumerate(node.operands):
        if not alike(part.spec.shape, (*sizes, 1)):
            return False
        if alike([sizes[axis]], [1]) and number_of(part) == 0:
            continue
        if part.op != "view" or part.operands[0].op != "iota" or not alike([part.attrs.offset], [0]):
            return False
        long = [n for n, size in enumerate(sizes) if not alike([size], [1])]
        if not alike([part.attrs.strides[n] for n in long], [int(n == axis) for n in long]):
            return False
    return True


@op("ScatterND", reduction=_REDUCTIONS)
def scatter_nd(xp: Any, x: Value, indices: Value, updates: Value, /, *, reduction: str = "none") -> Value:
    sizes, width = x.shape[: indices.shape[-1]], math.prod(x.shape[indices.shape[-1] :])
    if reduction == "none" and alike(updates.shape, x.shape) and _names_all_in_order(indices, sizes):
        return updates
    picks = xp.reshape(_joined(xp, indices, sizes), -1)
    rows = xp.reshape(x, (math.prod(sizes), width))
    updates = xp.reshape(updates, (picks.size, width))
    return xp.reshape(scattered_rows(xp, rows, picks, updates, _COMBINERS.get(reduction)), x.shape)


@op("ScatterElements", "Scatter", reduction=_REDUCTIONS)
def scatter_elements(
    xp: Any, x: Value, indices: Value, updates: Value, /, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return scattered_elements(xp, x, indices, updates, axis, _COMBINERS.get(reduction))


@op("TensorScatter", mode=("linear", "circular"))
def scatter_run(
    xp: Any, x: Value, updates: Value, starts: Value = None, /, *, axis: int = -2, mode: str = "linear"
) -> Value:
    rows, added = (xp.moveaxis(t, axis, 1) for t in (x, updates))
    places = xp.arange(added.shape[1], device=x.device) + (0 if starts is None else starts[:, None])
    flat = [xp.reshape(t, (*t.shape[:2], math.prod(t.shape[2:]))) for t in (rows, added)]
    written = scatter(flat[0], places % rows.shape[1] if mode == "circular" else places, flat[1])
    return xp.moveaxis(xp.reshape(written, rows.shape), 1, axis)


@op("OneHot", static="depth")
def one_hot(xp: Any, indices: Value, depth: Ints, values: Value, /, *, axis: int = -1) -> Value:
    (count,), picks = integers(depth), xp.astype(indices, "int64")
    hot = xp.where(picks < 0, picks + count, picks)[..., None] == xp.arange(count, device=picks.device)
    return xp.moveaxis(xp.where(hot, values[1], values[0]), -1, axis)


@op("TopK", static="k")
def top_k(xp: Any, x: Value, /, k: Ints, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Value:
    return tuple(xp.topk(x, integers(k)[0], axis=axis, largest=bool(largest)))


@op("ReverseSequence")
def reverse_sequence(xp: Any, x: Value, lengths: Value, /, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    return xp.moveaxis(
        reversed_in_time(xp, xp.moveaxis(x, (time_axis, batch_axis), (0, 1)), lengths),
        (0, 1),
        (time_axis, batch_axis),
    )


def reversed_in_time(xp: Any, x: Value, lengths: Value) -> Value:
    """Reverse the first `lengths` steps of x (time, batch, ...)."""
    steps, items = (xp.arange(size, device=x.device) for size in x.shape[:2])
    return x[xp.where(steps[:, None] < lengths, lengths - 1 - steps[:, None], steps[:, None]), items]


@op("NonZero", host=True, static="x")
def nonzero(xp: Any, x: Value, /) -> Value:
    return np.argwhere(x).T.astype("int64")


@op("Compress", static="condition")
def compress(xp: Any, x: Value, condition: Value, /, *, axis: int | None = None) -> Value:
    return xp.take(x, np.flatnonzero(condition), axis=axis)


@op("Unique", host=True, static="x")
def unique(xp: Any, x: Value, /, *, axis: int | None = None, sorted: int = 1) -> Value:
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(firsts.size) if sorted else np.argsort(firsts)
    return np.take(values, order, axis or 0), firsts[order], np.argsort(order)[inverse.ravel()], counts[order]


@op("NonMaxSuppression", host=True, static="boxes scores most overlap least")
def suppress(
    xp: Any,
    boxes: Value,
    scores: Value,
    most: Ints = None,
    overlap: Value = None,
    least: Value = None,
    /,
    *,
    center_point_box: int = 0,
) -> Value:
    """It is sequential and its result's size depends on data, so it runs in the client."""
    first, second = boxes[..., :2], boxes[..., 2:]
    low, high = (
        (first - second / 2, first + second / 2)
        if center_point_box
        else (np.minimum(first, second), np.maximum(first, second))
    )
    areas, chosen = (high - low).prod(-1), []
    for item, label in np.ndindex(scores.shape[:2]):
        left = np.argsort(-scores[item, label], stable=True)
        left = left if least is None else left[scores[item, label, left] > least.item()]
        for _ in range(min(sum(integers(most)), left.size)):
            if not left.size:
                break
            best, left = left[0], left[1:]
            chosen.append((item, label, best))
            sides = np.minimum(high[item, best], high[item, left]) - np.maximum(low[item, best], low[item, left])
            shared = np.maximum(sides, 0).prod(-1)
            left = left[
                ~(
                    shared / (areas[item, best] + areas[item, left] - shared)
                    > (0 if overlap is None else overlap.item())
                )
            ]
    return np.array(chosen, "int64").reshape(-1, 3)
