"""Ops that read an image between its pixels, or add blocks up into one."""

import math
from itertools import product
from typing import Any

import numpy as np

from tensorbroker._models.onnx.ops.table import Ints, Value, integers, op
from tensorbroker._models.shared.values import on_host
from tensorbroker.nn._windows import per_axis
from tensorbroker_protocol.ops.layers import spans


def _corners(xp: Any, sizes: tuple[int, ...], coordinates: list[Value]) -> list[tuple[Value, Value]]:
    """The flat index and the weight of each pixel around the points. One outside the image weighs nothing."""
    corners = []
    for steps in product((0, 1), repeat=len(sizes)):
        place: Value = 0
        weight: Value = 1.0
        for size, at, step in zip(sizes, coordinates, steps):
            index = xp.floor(at) + step
            is_inside = (index >= 0) & (index < size)
            place = place * size + xp.where(is_inside, index, 0).astype("int32")
            weight = weight * xp.where(is_inside, 1 - abs(at - index), 0)
        corners.append((place, weight))
    return corners


def _windows(sizes: Ints, kernel: Ints, pads: Ints, strides: Ints, dilations: Ints) -> list[tuple[int, ...]]:
    """For each axis: the padding before it, its size with all padding, the step, the gap and the windows' count."""
    rank = len(sizes)
    pads, steps, gaps = (
        pads or (0,) * 2 * rank,
        per_axis("strides", strides, rank),
        per_axis("dilations", dilations, rank),
    )
    padded = [before + size + after for before, size, after in zip(pads, sizes, pads[rank:], strict=False)]
    counts = [(size - span) // step + 1 for size, span, step in zip(padded, spans(kernel, gaps), steps)]
    return list(zip(pads, padded, steps, gaps, counts))


@op("Col2Im", static="image block")
def add_blocks(
    xp: Any, x: Value, image: Ints, block: Ints, /, *, dilations: Ints = 1, pads: Ints = (), strides: Ints = 1
) -> Value:
    sizes, kernel = integers(image), integers(block)
    befores, padded, steps, gaps, counts = zip(*_windows(sizes, kernel, pads, strides, dilations))
    blocks = xp.reshape(x, (x.shape[0], -1, *kernel, *counts))
    result = xp.zeros((*blocks.shape[:2], *padded), dtype=x.dtype, device=x.device)
    for place in np.ndindex(*kernel):
        cuts = (
            slice(at * gap, at * gap + (n - 1) * step + 1, step)
            for at, gap, n, step in zip(place, gaps, counts, steps)
        )
        result[(..., *cuts)] += blocks[:, :, *place]
    return result[(..., *(slice(before, before + size) for before, size in zip(befores, sizes)))]


@op("DeformConv")
def deformed_conv(
    xp: Any,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value = None,
    mask: Value = None,
    /,
    *,
    dilations: Ints = 1,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = (),
    strides: Ints = 1,
) -> Value:
    (batch, channels, *sizes), kernel, rank = x.shape, w.shape[2:], x.ndim - 2
    axes, counts = _windows(sizes, kernel, pads, strides, dilations), offsets.shape[2:]
    moves = xp.reshape(offsets, (batch, offset_group, *kernel, rank, *counts))
    coordinates = []
    for axis, (before, _, step, gap, count) in enumerate(axes):
        taps = xp.reshape(xp.arange(kernel[axis], device=x.device) * gap, (-1, *(1,) * (2 * rank - 1 - axis)))
        starts = xp.reshape(xp.arange(count, device=x.device) * step - before, (-1, *(1,) * (rank - 1 - axis)))
        at = (taps + starts).astype(offsets.dtype) + moves[(..., axis, *(slice(None),) * rank)]
        coordinates.append(xp.reshape(at, (batch, offset_group, 1, -1)))
    planes = xp.reshape(x, (batch, offset_group, channels // offset_group, -1))
    columns = sum(xp.take_along_axis(planes, at) * weight for at, weight in _corners(xp, tuple(sizes), coordinates))
    columns = columns if mask is None else columns * xp.reshape(mask, (batch, offset_group, 1, -1))
    result = xp.reshape(w, (group, len(w) // group, -1)) @ xp.reshape(
        columns, (batch, group, -1, math.prod(counts))
    )
    result = xp.reshape(result, (batch, len(w), *counts))
    return result if bias is None else result + xp.reshape(bias, (-1, *(1,) * rank))


@op(
    "RoiAlign",
    kept="boxes",
    mode=("avg", "max"),
    coordinate_transformation_mode=("half_pixel", "output_half_pixel"),
)
def align_regions(
    xp: Any,
    x: Value,
    boxes: Value,
    images: Value,
    /,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    version: int,
) -> Value:
    """Without a sampling ratio, the largest box says how many samples there are, so the boxes are read."""
    is_centred = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else version >= 16
    cells, sizes, count = (output_height, output_width), x.shape[2:], len(boxes)
    if not count:
        return xp.zeros((0, x.shape[1], *cells), dtype=x.dtype, device=x.device)
    edges = xp.asarray(boxes, device=x.device) * spatial_scale - 0.5 * is_centred
    counted: Value = True
    inside: Value = True
    coordinates = []
    for axis, (size, bins) in enumerate(zip(sizes, cells)):
        start, length = edges[:, 1 - axis], edges[:, 3 - axis] - edges[:, 1 - axis]
        width = (length if is_centred else xp.maximum(length, 1)) / bins
        samples = xp.full_like(width, sampling_ratio) if sampling_ratio else xp.ceil(width)
        most = sampling_ratio or max(1, int(on_host(xp.max(samples))))
        # The axes are the box, and then the bin and the sample of each of the two directions.
        start, width, samples = (xp.reshape(t, (count, 1, 1, 1, 1)) for t in (start, width, samples))
        cell, sample = (
            xp.reshape(xp.arange(n, dtype=x.dtype, device=x.device), (n, *(1,) * after))
            for n, after in ((bins, 3 - axis), (most, 1 - axis))
        )
        at = start + cell * width + (sample + 0.5) * width / xp.maximum(samples, 1)
        counted, inside = (sample < samples) & counted, (at >= -1) & (at <= size) & inside
        coordinates.append(xp.clip(at, 0, size - 1))
    pixels = xp.reshape(xp.moveaxis(x, 1, -1), (-1, x.shape[1]))
    first = xp.reshape(xp.take(xp.arange(len(x), device=x.device), images), (count, 1, 1, 1, 1)) * math.prod(sizes)
    terms = [
        xp.take(pixels, first + place, axis=0) * xp.where(inside, weight, 0)[..., None]
        for place, weight in _corners(xp, sizes, coordinates)
    ]
    taken = xp.sum(counted, axis=(3, 4))[..., None].astype(x.dtype)
    if mode == "avg":
        result = xp.sum(xp.where(counted[..., None], sum(terms), 0), axis=(3, 4)) / xp.maximum(taken, 1)
    else:
        largest = xp.max(xp.where(counted[..., None], xp.max(xp.stack(terms), axis=0), -math.inf), axis=(3, 4))
        result = xp.where(taken > 0, largest, 0)
    return xp.moveaxis(result, -1, 1)
