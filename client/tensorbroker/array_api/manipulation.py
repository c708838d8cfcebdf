"""Rearranging. As in NumPy, all but concat and stack give views, which write through to their base."""

from collections.abc import Sequence
from math import prod
from typing import Any

from tensorbroker._graph import dtypes, ops, tracing
from tensorbroker._tensor.storage import cast, dtype_of, node_of, view_of, viewed
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._arguments import Axes
from tensorbroker_protocol.ops.rules import Along
from tensorbroker_protocol.ops.views import View, broadcast_shapes

_PIECES_PER_NODE = 1024


def reshape(x: Tensor, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    x, sizes = arguments.tensor(x), arguments.integers(shape)
    if not (copy or tracing.active) and (sizes == x.shape or (sizes == (-1,) and x.ndim == 1)):
        return viewed(x, view_of(x))
    known = prod(size for size in sizes if size != -1)
    resolved = tuple([x.size // known if size == -1 and known else size for size in sizes])
    if sizes.count(-1) > 1 or any(size < 0 for size in resolved) or prod(resolved) != x.size:
        raise ValueError(f"cannot reshape a tensor of shape {x.shape} to {sizes}")
    view = None if copy else view_of(x).reshaped(resolved)
    if view is not None:
        return viewed(x, view)
    if copy is False:
        raise ValueError(f"this view of shape {x.shape} cannot become {resolved} without a copy")
    return viewed(x.copy(), View.of(resolved))


def permute_dims(x: Tensor, /, axes: Axes) -> Tensor:
    x = arguments.tensor(x)
    order = arguments.axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"{axes} is not an order for the {x.ndim} axes of shape {x.shape}")
    return viewed(x, view_of(x).permuted(order))


def moveaxis(x: Tensor, source: Axes, destination: Axes, /) -> Tensor:
    x = arguments.tensor(x)
    sources, destinations = arguments.axes(source, x.ndim), arguments.axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"cannot move axes {source} to {destination}: they differ in number")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources)):
        order.insert(place, axis)
    return permute_dims(x, order)


def expand_dims(x: Tensor, /, axis: Axes = 0) -> Tensor:
    x = arguments.tensor(x)
    rank = x.ndim + len(arguments.integers(axis))
    added = arguments.axes(axis, rank)
    sizes = iter(x.shape)
    return reshape(x, [1 if position in added else next(sizes) for position in range(rank)])


def squeeze(x: Tensor, /, axis: Axes | None = None) -> Tensor:
    x = arguments.tensor(x)
    removed = [a for a in arguments.axes(axis, x.ndim) if axis is not None or x.shape[a] == 1]
    if any(x.shape[position] != 1 for position in removed):
        raise ValueError(f"cannot squeeze axis {axis} of shape {x.shape}: its size is not 1")
    return reshape(x, [size for position, size in enumerate(x.shape) if position not in removed])


def flip(x: Tensor, /, *, axis: Axes | None = None) -> Tensor:
    x = arguments.tensor(x)
    view = view_of(x)
    for position in arguments.axes(axis, x.ndim):
        view = view.sliced(position, x.shape[position] - 1, x.shape[position], -1)
    return viewed(x, view)


def broadcast_to(x: Tensor, /, shape: Any) -> Tensor:
    x = arguments.tensor(x)
    return viewed(x, view_of(x).broadcast(arguments.shape(shape)), "a broadcast tensor")


def broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    tensors = arguments.tensors(arrays) if arrays else []
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return [x if x.shape == shape else broadcast_to(x, shape) for x in tensors]


def concat(arrays: Sequence[Tensor], /, *, axis: int | None = 0) -> Tensor:
    pieces = arguments.tensors(arrays)
    if not pieces:
        raise ValueError("concat needs at least one tensor")
    if axis is None:
        pieces, axis = [reshape(piece, -1) for piece in pieces], 0
    along = Along(arguments.axis(axis, pieces[0].ndim))
    dtype = dtypes.promote(*sorted({dtype_of(piece) for piece in pieces}))
    nodes = [cast(node_of(piece), dtype) for piece in pieces]
    while len(nodes) > 1:
        starts = range(0, len(nodes), _PIECES_PER_NODE)
        nodes = [ops.apply("concat", along, *nodes[start : start + _PIECES_PER_NODE]) for start in starts]
    return Tensor(nodes[0])


def stack(arrays: Sequence[Tensor], /, *, axis: int = 0) -> Tensor:
    pieces = arguments.tensors(arrays)
    if not pieces or any(piece.shape != pieces[0].shape for piece in pieces):
        shapes = {piece.shape for piece in pieces}
        raise ValueError(f"stack needs one or more tensors of one shape, not of shapes {sorted(shapes)}")
    return concat([expand_dims(piece, axis) for piece in pieces], axis=axis)


def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    moved = moveaxis(x, axis, 0)
    return tuple(moved[row, ...] for row in range(len(moved)))
