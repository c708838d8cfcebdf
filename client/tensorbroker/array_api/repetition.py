"""Repeating, shifting and padding. Each gives a new tensor."""

from typing import Any, Literal

import numpy as np

from tensorbroker._tensor.operands import derive
from tensorbroker._tensor.storage import base_node, restrided, view_of, viewed
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api.creation import arange, full
from tensorbroker.array_api.indexing import take
from tensorbroker.array_api.manipulation import broadcast_to, concat, reshape, stack
from tensorbroker.array_api.searching import searchsorted
from tensorbroker.array_api.statistical import cumulative_sum, min, sum
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import Size


def repeat(x: Tensor, repeats: Any, /, *, axis: int | None = None) -> Tensor:
    """`repeats` is one count, or one for each element along the axis. A tensor of counts takes a read."""
    x = reshape(x, -1) if axis is None else arguments.tensor(x)
    axis = arguments.axis(axis or 0, x.ndim)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if isinstance(repeats, int | np.integer):
        (count,) = arguments.shape(repeats)
        _, strides, offset = view_of(x)
        spread = View((*before, size, count, *after), (*strides[: axis + 1], 0, *strides[axis + 1 :]), offset)
        return viewed(Tensor(restrided(base_node(x), spread)), View.of((*before, size * count, *after)))
    counts = broadcast_to(arguments.tensors([x, repeats])[1], (size,))
    if not size:
        return x.copy()
    if counts.dtype.kind not in "iu":
        raise TypeError(f"repeats must be integers, not {counts.dtype}")
    counts = counts.astype("int64")
    least, total = stack([min(counts), sum(counts)]).tolist()
    if least < 0:
        raise ValueError(f"cannot repeat an element {least} times")
    return take(x, searchsorted(cumulative_sum(counts), arange(total, device=x.device), side="right"), axis=axis)


def tile(x: Tensor, repetitions: Any, /) -> Tensor:
    x, counts = arguments.tensor(x), arguments.shape(repetitions)
    sizes = (1,) * (len(counts) - x.ndim) + x.shape
    pairs = list(zip((1,) * (x.ndim - len(counts)) + counts, sizes))
    spaced = reshape(x, [n for _, size in pairs for n in (1, size)])
    return reshape(
        broadcast_to(spaced, [n for pair in pairs for n in pair]).copy(), [c * size for c, size in pairs]
    )


def roll(x: Tensor, /, shift: Axes, *, axis: Axes | None = None) -> Tensor:
    x = arguments.tensor(x)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, axis=0), x.shape)
    result = x.copy()
    for steps, position in np.broadcast(np.array(arguments.integers(shift), object), arguments.integers(axis)):
        along = arguments.axis(position, x.ndim)
        cut = -steps % (x.shape[along] or 1)
        parts = [result[arguments.along(along, x.ndim, part)] for part in (slice(cut, None), slice(cut))]
        result = concat(parts, axis=along)
    return result


def pad(
    x: Tensor,
    pad_width: Any,
    mode: Literal["constant", "edge", "reflect", "symmetric", "wrap"] = "constant",
    *,
    constant_values: complex = 0,
) -> Tensor:
    """As numpy.pad. `pad_width` is one number, one (before, after) pair, or a pair for each axis."""
    x = arguments.tensor(x)
    # NumPy would turn symbols into numbers, so a pair for each axis is taken as it is.
    whole = isinstance(pad_width, list | tuple) and [type(p) is tuple and len(p) for p in pad_width] == [2] * x.ndim
    pairs = pad_width if whole and x.ndim else np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    widths = [arguments.shape(pair) for pair in pairs]
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"mode must be constant, edge, reflect, symmetric or wrap, not {mode!r}")
    result = x.copy()
    if mode != "constant":
        for axis, (before, after) in enumerate(widths):
            if before or after:
                result = take(result, _sources(mode, x.shape[axis], before, after), axis=axis)
    elif any(map(any, widths)):
        shape = [before + size + after for size, (before, after) in zip(x.shape, widths)]
        result = full(shape, constant_values, dtype=x.dtype, device=x.device)
        result[tuple([slice(before, before + size) for size, (before, _) in zip(x.shape, widths)])] = x
    return result


def _sources(mode: Any, *sizes: int) -> Any:
    """Where each element of a padded axis comes from, given its size and the two widths."""

    def positions(size: int, before: int, after: int) -> Array:
        padded: Array = np.pad(np.arange(size), (before, after), mode)
        return padded

    if Size not in map(type, sizes):
        return positions(*sizes)
    return Tensor(derive(positions, sizes, Spec("int64", (sizes[0] + sizes[1] + sizes[2],))))
