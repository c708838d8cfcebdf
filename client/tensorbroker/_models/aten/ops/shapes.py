"""Ops that rearrange tensors. The graph has no writes, so a view and a copy are the same."""

import math
from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import Any

from tensorbroker._models.aten.ops.casts import number
from tensorbroker._models.aten.table import F, Ints, Value, op, ranked
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.formulas import padded
from tensorbroker.array_api._arguments import along, axis
from tensorbroker.nn._windows import windows
from tensorbroker_protocol.symbolic.symbols import alike

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_LAST = 2**63 - 1


def moving(names: str, **options: Any) -> Callable[[F], F]:
    return op(names, "moving", takes_complex=True, **options)


def _drops(arguments: Mapping[str, Any]) -> str | None:
    return "train=True" if arguments["train"] is not False and arguments["p"] else None


moving("alias clone contiguous detach detach_ lift_fresh lift_fresh_copy positive resolve_conj resolve_neg")(
    lambda x: x
)
moving("dropout alpha_dropout feature_dropout feature_alpha_dropout", refuses=_drops)(lambda x, p, train: x)
moving("native_dropout", refuses=_drops)(lambda x, p, train: (x, tb.ones_like(x, dtype=bool)))
moving("view reshape _unsafe_view view_copy")(lambda x, shape: tb.reshape(x, shape))
moving("view_as reshape_as")(lambda x, other: tb.reshape(x, other.shape))
moving("expand_as")(lambda x, other: tb.broadcast_to(x, other.shape))
moving("unsqueeze")(lambda x, dim: tb.expand_dims(x, dim))
moving("permute")(lambda x, dims: tb.permute_dims(x, dims))
moving("t numpy_T")(lambda x: x.T)
moving("mT")(lambda x: x.mT if x.ndim else x)
moving("movedim.int movedim.intlist")(lambda x, source, to: tb.moveaxis(x, source, to) if x.ndim else x)
moving("flip")(lambda x, dims: tb.flip(x, axis=dims) if x.ndim else x)
moving("repeat")(lambda x, counts: tb.tile(x, counts))
moving("unbind.int")(lambda x, dim: tb.unstack(x, axis=dim))
moving("select.int")(lambda x, dim, index: x[(*along(dim, x.ndim, index), ...)])
moving("stack", promoted="pieces")(lambda pieces, dim: tb.stack(pieces, axis=dim))
moving("tril")(lambda x, diagonal: tb.tril(x, k=diagonal))
moving("triu")(lambda x, diagonal: tb.triu(x, k=diagonal))


@moving("transpose.int swapaxes swapdims")
def transpose(x: Value, first: int, second: int) -> Value:
    return x.swapaxes(first, second) if x.ndim else x


@moving("expand broadcast_to")
def expand(x: Value, shape: Ints) -> Value:
    own = (*shape[: len(shape) - x.ndim], *x.shape)
    return tb.broadcast_to(x, [old if type(new) is int and new == -1 else new for old, new in zip(own, shape)])


@moving("squeeze squeeze.dim squeeze.dims")
def squeeze(x: Value, dims: Ints = None) -> Value:
    chosen = range(x.ndim) if dims is None or not x.ndim else dims if type(dims) is tuple else [dims]
    return tb.squeeze(x, [dim for dim in chosen if x.shape[dim] == 1])


@moving("flatten.using_ints")
def flatten(x: Value, first: int, last: int) -> Value:
    shape = ranked(x).shape
    start, end = axis(first, len(shape)), axis(last, len(shape)) + 1
    return tb.reshape(x, (*shape[:start], math.prod(shape[start:end]), *shape[end:]))


@moving("unflatten.int")
def unflatten(x: Value, dim: int, sizes: Ints) -> Value:
    dim, known = axis(dim, x.ndim), math.prod(size for size in sizes if size != -1)
    sizes = [x.shape[dim] // known if size == -1 else size for size in sizes]
    return tb.reshape(x, (*x.shape[:dim], *sizes, *x.shape[dim + 1 :]))


def _span(x: Value, dim: int, start: Any, end: Any, step: int) -> tuple[Any, ...]:
    return along(dim, x.ndim, slice(start, None if type(end) is int and end == _LAST else end, step))


@moving("slice.Tensor")
def sliced(x: Value, dim: int, start: Any, end: Any, step: int = 1) -> Value:
    return x[_span(x, dim, start, end, step)]


@moving("narrow")
def narrow(x: Value, dim: int, start: int, length: int) -> Value:
    first = start + x.shape[dim] if start < 0 else start
    if not 0 <= first <= first + length <= x.shape[dim]:
        raise ValueError(f"cannot take {length} elements from {start} on, of {x.shape[dim]}")
    return sliced(x, dim, first, first + length)


@moving("slice_scatter", promoted="source")
def slice_scatter(x: Value, source: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    result = x.copy()
    result[_span(x, dim, start, end, step)] = source
    return result


@moving("select_scatter", promoted="source")
def select_scatter(x: Value, source: Value, dim: int, index: int) -> Value:
    result = x.copy()
    result[along(dim, x.ndim, index)] = source
    return result


@moving("split_with_sizes split.sizes unsafe_split_with_sizes")
def split_with_sizes(x: Value, sizes: Ints, dim: int) -> list[Value]:
    if sum(sizes) != x.shape[dim]:
        raise ValueError(f"cannot split an axis of size {x.shape[dim]} into parts of sizes {sizes}")
    return [sliced(x, dim, start, end) for start, end in pairwise(accumulate(sizes, initial=0))]


@moving("split.Tensor unsafe_split.Tensor")
def split(x: Value, size: int, dim: int, *, outputs: int) -> list[Value]:
    if x.shape[dim] and -(-x.shape[dim] // size) != outputs:
        raise ValueError(f"an axis of size {x.shape[dim]} does not split into the example's {outputs} parts")
    return [sliced(x, dim, n * size, (n + 1) * size) for n in range(outputs)]


@moving("chunk unsafe_chunk")
def chunk(x: Value, chunks: int, dim: int, *, outputs: int) -> list[Value]:
    return split(x, -(-x.shape[dim] // chunks), dim, outputs=outputs)


@moving("cat concat concatenate", promoted="pieces")
def concat(pieces: tuple[Value, ...], dim: int) -> Value:
    """An empty vector may be joined to tensors of any rank."""
    kept = [piece for piece in pieces if piece.shape != (0,)]
    # A piece that is always empty, as partial rotary positions may leave, would keep the model from being packed.
    kept = [piece for piece in kept if not alike([piece.shape[dim]], [0])] or kept
    return tb.concat(kept, axis=dim) if kept else pieces[0]


@moving("roll")
def roll(x: Value, shifts: Ints, dims: Ints) -> Value:
    return tb.roll(x, shifts, axis=dims or None) if x.ndim else x


@moving("repeat_interleave.self_int")
def repeat_each(x: Value, count: int, dim: int | None, *, output_size: Any) -> Value:
    return tb.repeat(ranked(x), count, axis=dim)


@moving("diagonal")
def diagonal(x: Value, offset: int, first: int, second: int) -> Value:
    return tb.linalg.diagonal(tb.moveaxis(x, (first, second), (-2, -1)), offset=offset)


@moving("diagonal_scatter", promoted="source")
def diagonal_scatter(x: Value, source: Value, offset: int, first: int, second: int) -> Value:
    result, steps = x.copy(), tb.arange(source.shape[-1], device=x.device)
    tb.moveaxis(result, (first, second), (-2, -1))[..., steps + max(-offset, 0), steps + max(offset, 0)] = source
    return result


@moving("unfold")
def unfold(x: Value, dim: int, size: int, step: int) -> Value:
    if not x.ndim:
        return x[None][:size]
    dim, rows = axis(dim, x.ndim), tb.moveaxis(x, dim, -1)
    if not size:
        empty = tb.zeros((*rows.shape[:-1], rows.shape[-1] // step + 1, 0), dtype=x.dtype, device=x.device)
        return tb.moveaxis(empty, -2, dim)
    return tb.moveaxis(windows(rows, [size], [step], [(0, 0)], [1], 0), -2, dim)


@moving("pad")
def pad(x: Value, amounts: Ints, mode: str, filling: Any = None) -> Value:
    sides = [(-1 - n, before, after) for n, (before, after) in enumerate(zip(amounts[::2], amounts[1::2]))]
    if mode == "constant":
        return padded(tb, x, sides, mode, constant_values=number(filling or 0, x.dtype.name))
    cuts = [(dim, min(before, 0), min(after, 0)) for dim, before, after in sides]
    if mode == "circular":
        x = padded(tb, x, cuts, "constant")
    for dim, before, after in sides:
        if mode != "replicate" and max(before, after) > x.shape[dim] - (mode == "reflect"):
            raise ValueError(f"an axis of size {x.shape[dim]} is too short for {mode} padding of {before, after}")
    # The other modes take their padding from the whole axis, even where its other end is cut off.
    x = padded(tb, x, [(dim, max(before, 0), max(after, 0)) for dim, before, after in sides], _PAD_MODES[mode])
    return x if mode == "circular" else padded(tb, x, cuts, "constant")


moving("constant_pad_nd")(lambda x, amounts, filling: pad(x, amounts, "constant", filling))
moving("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, amounts: pad(x, amounts, "reflect"))
moving("replication_pad1d replication_pad2d replication_pad3d")(lambda x, amounts: pad(x, amounts, "replicate"))
