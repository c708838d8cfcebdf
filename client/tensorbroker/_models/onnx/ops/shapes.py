"""Ops that make, measure and rearrange tensors."""

import math
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tensorbroker._models.onnx.ops.table import DTYPES, Ints, Value, integers, op
from tensorbroker._models.onnx.sizes import Sizes, from_items
from tensorbroker._models.shared.formulas import padded
from tensorbroker.array_api._arguments import along
from tensorbroker_protocol.ops.views import broadcast_shapes
from tensorbroker_protocol.symbolic.symbols import alike

_ZERO = np.zeros(1, "float32")


def _place(xp: Any, device: Any) -> dict[str, Any]:
    return {} if xp is np else {"device": device}


@op("Identity", host=True)
def identity(xp: Any, x: Value, /) -> Value:
    return x


@op("Shape", host=True, shape_only="x")
def shape_of(xp: Any, x: Value, /, *, start: int = 0, end: int | None = None) -> Value:
    return from_items(x.shape[start:end], (len(x.shape[start:end]),))


@op("Size", host=True, shape_only="x")
def size_of(xp: Any, x: Value, /) -> Value:
    return from_items([x.size], ())


@op("ConstantOfShape", host=True, static="shape", size=lambda shape: math.prod(integers(shape)))
def constant_of_shape(xp: Any, shape: Ints, /, *, value: Value = _ZERO, device: Any) -> Value:
    return xp.full(integers(shape), value.flat[0], **_place(xp, device))


def _range_length(start: Value, limit: Value, delta: Value) -> int:
    if not delta.item():
        raise ValueError("the step is 0")
    span, step = limit.item() - start.item(), delta.item()
    length: int = -(-span // step) if delta.dtype.kind != "f" else math.ceil(span / step)
    return max(length, 0)


@op("Range", host=True, static="start limit delta", size=_range_length)
def range_of(xp: Any, start: Value, limit: Value, delta: Value, /, *, stash_type: int = 1, device: Any) -> Value:
    dtype = start.kind if isinstance(start, Sizes) else start.dtype
    working = "float32" if dtype == "float16" else dtype
    steps = xp.astype(xp.arange(_range_length(start, limit, delta), **_place(xp, device)), working)
    is_count = steps.dtype.kind == "i" and alike([start.item(), delta.item()], [0, 1])
    return xp.astype(steps if is_count else steps * delta.item() + start.item(), dtype)


@op("EyeLike")
def eye_like(xp: Any, x: Value, /, *, dtype: int = 0, k: int = 0) -> Value:
    return xp.eye(*x.shape, k=k, dtype=DTYPES.get(dtype, x.dtype), device=x.device)


@op("Reshape", host=True, static="shape")
def reshape(xp: Any, x: Value, shape: Ints, /, *, allowzero: int = 0) -> Value:
    return xp.reshape(
        x, [size if size or allowzero else x.shape[axis] for axis, size in enumerate(integers(shape))]
    )


@op("Flatten", host=True)
def flatten(xp: Any, x: Value, /, *, axis: int = 1) -> Value:
    return xp.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@op("Squeeze", host=True, static="axes")
def squeeze(xp: Any, x: Value, /, axes: Ints = None) -> Value:
    return xp.squeeze(x, None if axes is None else tuple(integers(axes)))


@op("Unsqueeze", host=True, static="axes")
def unsqueeze(xp: Any, x: Value, /, axes: Ints) -> Value:
    return xp.expand_dims(x, tuple(integers(axes)))


@op("Transpose", host=True)
def transpose(xp: Any, x: Value, /, *, perm: Ints = None) -> Value:
    return x.T if perm is None else xp.permute_dims(x, perm)


@op("Concat", host=True)
def concat(xp: Any, *pieces: Value, axis: int) -> Value:
    # Exporters join an empty vector to tensors of any rank.
    return xp.concat([piece for piece in pieces if piece.size] or pieces, axis=axis)


@op("Split", host=True, static="split")
def split(xp: Any, x: Value, /, split: Ints = None, *, axis: int = 0, num_outputs: int = 0, outputs: int) -> Value:
    total, sizes = x.shape[axis], integers(split)
    if sizes and (sum(sizes) != total or len(sizes) != outputs):
        raise ValueError(f"cannot split an axis of size {total} into {outputs} parts of sizes {sizes}")
    edges = accumulate(sizes or [-(-total // outputs)] * outputs, initial=0)
    return tuple([x[along(axis, x.ndim, slice(start, end))] for start, end in pairwise(edges)])


@op("Slice", host=True, static="starts ends axes steps")
def slice_of(xp: Any, x: Value, /, starts: Ints, ends: Ints, axes: Ints = None, steps: Ints = None) -> Value:
    count = len(integers(starts))
    bounds = zip(
        integers(starts),
        integers(ends),
        integers(axes) or range(count),
        integers(steps) or [1] * count,
        strict=True,
    )
    for start, end, axis, step in bounds:
        # Going backwards from before the first element, ONNX starts at it, and Python takes nothing.
        x = x[along(axis, x.ndim, slice(max(start, -x.shape[axis]), end, step))]
    return x


def _expanded(x: Value, shape: Ints) -> tuple[int, ...]:
    return broadcast_shapes(x.shape, tuple(integers(shape)))


@op("Expand", host=True, static="shape", size=lambda x, shape: math.prod(_expanded(x, shape)))
def expand(xp: Any, x: Value, shape: Ints, /) -> Value:
    return xp.broadcast_to(x, _expanded(x, shape))


@op("Tile", host=True, static="repeats", size=lambda x, repeats: x.size * math.prod(integers(repeats)))
def tile(xp: Any, x: Value, repeats: Ints, /) -> Value:
    return xp.tile(x, integers(repeats))


@op("Pad", host=True, static="pads value axes", mode=("constant", "edge", "reflect", "wrap"))
def pad(
    xp: Any, x: Value, /, pads: Ints, value: Value = None, axes: Ints = None, *, mode: str = "constant"
) -> Value:
    chosen, amounts = integers(axes) if axes is not None else range(x.ndim), integers(pads)
    sides = list(zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True))
    fill = (
        {"constant_values": np.ravel(value)[0]}
        if mode == "constant" and value is not None and np.size(value)
        else {}
    )
    return padded(xp, x, sides, mode, **fill)


@op("Trilu", static="k")
def triangle(xp: Any, x: Value, k: Ints = None, /, *, upper: int = 1) -> Value:
    return (xp.triu if upper else xp.tril)(x, k=sum(integers(k)))


@op("DepthToSpace", mode=("DCR", "CRD"))
def depth_to_space(xp: Any, x: Value, /, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    blocks = xp.reshape(x, (batch, *((*block, depth) if mode == "DCR" else (depth, *block)), height, width))
    moved = xp.permute_dims(blocks, (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3))
    return xp.reshape(moved, (batch, depth, height * blocksize, width * blocksize))


@op("SpaceToDepth", mode=("DCR", "CRD"))
def space_to_depth(xp: Any, x: Value, /, *, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels), (height, width) = x.shape[:2], (size // blocksize for size in x.shape[2:])
    blocks = xp.reshape(x, (batch, channels, height, blocksize, width, blocksize))
    moved = xp.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return xp.reshape(moved, (batch, channels * blocksize**2, height, width))
