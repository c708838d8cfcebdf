"""Resizing and sampling. A resize goes one axis at a time, with taps and weights worked out on the host."""

import math
from itertools import product
from typing import Any

import numpy as np

from tensorbroker._models.onnx.ops.table import Ints, Value, integers, op, widened
from tensorbroker._models.shared.formulas import cubic
from tensorbroker_protocol.ops.dtypes import Array

_NEAR_TIE = 1e-6  # onnxruntime takes this for a tie
_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at.astype("float64") - 0.5 - _NEAR_TIE),
    "round_prefer_ceil": lambda at: np.floor(at.astype("float64") + 0.5 + _NEAR_TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
_MAPPINGS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)


def _sources(mapping: str, size: int, count: int, scale: float, region: tuple[float, float], dtype: str) -> Array:
    """Where each of `count` results lies in an axis of `size`."""
    at: Array = np.arange(count, dtype=dtype)
    start, end = region
    match mapping:
        case "half_pixel_symmetric":
            offset = size / 2 * (1 - count / (size * at.dtype.type(scale)))
            exact: Array = offset + (at.astype("float64") + 0.5) / at.dtype.type(scale) - 0.5
            return exact.astype(dtype)
        case "pytorch_half_pixel" if count == 1:
            return at
        case "align_corners":
            corners: Array = at * (size - 1) / max(count - 1, 1)
            return corners
        case "asymmetric":
            return at / scale
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "tf_crop_and_resize" if count == 1:
            return at + 0.5 * (start + end) * (size - 1)
        case "tf_crop_and_resize":
            return at * (end - start) * (size - 1) / (count - 1) + start * (size - 1)
    return (at + 0.5) / scale - 0.5


@op("Upsample", static="scales", mode=("nearest", "linear"))
def upsample(xp: Any, x: Value, scales: Value, /, *, mode: str = "nearest") -> Value:
    return resize(
        xp,
        x,
        None,
        scales,
        mode=mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
        version=11,
    )


@op(
    "Resize",
    static="roi scales sizes",
    coordinate_transformation_mode=_MAPPINGS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
    mode=("nearest", "linear", "cubic"),
    nearest_mode=tuple(_ROUNDINGS),
)
def resize(
    xp: Any,
    x: Value,
    roi: Value = None,
    scales: Value = None,
    sizes: Ints = None,
    /,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    version: int,
) -> Value:
    mapping = coordinate_transformation_mode
    if version < 11:
        scales, mapping = roi, "asymmetric"
    chosen = [axis % x.ndim for axis in axes or range(x.ndim)]
    counts, factors = _targets(
        [x.shape[axis] for axis in chosen], scales, integers(sizes), keep_aspect_ratio_policy
    )
    is_crop = mapping == "tf_crop_and_resize"
    regions: list[Any] = list(np.reshape(roi, (2, -1)).T) if is_crop else [(0.0, 1.0)] * len(chosen)
    result = x if mode == "nearest" else widened(xp, x) if x.dtype.kind == "f" else xp.astype(x, "float32")
    outside = np.zeros((1,) * x.ndim, bool)
    for axis, count, scale, region in zip(chosen, counts, factors, regions, strict=True):
        size, shape = x.shape[axis], (-1, *(1,) * (x.ndim - 1 - axis))
        if scale == 1 and tuple(region) == (0, 1):
            continue
        # A file's scale of 1/3 is rounded. Only in its own precision does 3 / scale come out whole.
        at = _sources(mapping, size, count, scale, region, "float32" if mode == "nearest" or is_crop else "float64")
        outside = outside | (is_crop & ((at < 0) | (at > size - 1))).reshape(shape) if is_crop else outside
        if mode == "nearest":
            rounding = nearest_mode if version >= 11 else "floor" if scale > 1 else "ceil"
            result = xp.take(result, np.clip(_ROUNDINGS[rounding](at), 0, size - 1).astype("int32"), axis=axis)
            continue
        stretch = min(scale, 1) if antialias else 1
        reach = math.ceil((2 if mode == "cubic" else 1) / stretch)
        taps = np.floor(at) + np.arange(1 - reach, reach + 1)[:, None]
        distances = abs(taps - at) * stretch
        weights = cubic(np, distances, cubic_coeff_a) if mode == "cubic" else np.maximum(1 - distances, 0)
        weights = weights * ((taps >= 0) & (taps < size)) if exclude_outside else weights
        weights = (weights / weights.sum(0)).astype(result.dtype)
        picks = np.clip(taps, 0, size - 1).astype("int32")
        result = xp.sum(xp.take(result, picks, axis=axis) * weights.reshape(-1, count, *shape[1:]), axis=axis)
    result = xp.where(outside, extrapolation_value, result) if outside.any() else result
    if x.dtype.kind in "iu" and mode != "nearest":
        result = xp.clip(xp.round(result), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return result.astype(x.dtype, copy=False)


def _targets(old: list[int], scales: Value, sizes: list[int], policy: str) -> tuple[list[int], list[float]]:
    """Each axis's new size, and its scale."""
    if not sizes:
        return [int(np.float32(size) * scale) for size, scale in zip(old, scales, strict=True)], scales.tolist()
    factors = [new / size for new, size in zip(sizes, old, strict=True)]
    if policy == "stretch":
        return sizes, factors
    scale = min(factors) if policy == "not_larger" else max(factors)
    return [int(scale * size + 0.5) for size in old], [scale] * len(old)


@op("AffineGrid", static="size")
def affine_grid(xp: Any, theta: Value, size: Value, /, *, align_corners: int = 0) -> Value:
    counts = integers(size)[2:]
    lines = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in counts]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(counts)], axis=-1)
    wide = widened(xp, theta)
    grid = points.reshape(-1, len(counts) + 1).astype(wide.dtype) @ xp.matrix_transpose(wide)
    return xp.reshape(grid, (theta.shape[0], *counts, len(counts))).astype(theta.dtype, copy=False)


def _reflected(xp: Any, at: Value, low: float, high: float) -> Value:
    return high - abs((at - low) % (2 * (high - low)) - (high - low)) if high > low else at * 0


@op(
    "GridSample",
    mode=("linear", "bilinear", "nearest", "cubic", "bicubic"),
    padding_mode=("zeros", "border", "reflection"),
)
def grid_sample(
    xp: Any, x: Value, grid: Value, /, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    taps = []  # for each axis, a list of (index, weight)
    for axis, size in enumerate(x.shape[2:]):
        unit = (widened(xp, grid[..., -1 - axis]) + 1) / 2
        low, high = (0.0, size - 1.0) if align_corners else (-0.5, size - 0.5)
        at = unit * (high - low) + low
        if mode == "nearest":
            own = [(xp.round(at), 1.0)]
        else:
            near = [xp.floor(at) + step for step in (range(-1, 3) if "cubic" in mode else range(2))]
            own = [(i, cubic(xp, abs(at - i), -0.75) if "cubic" in mode else 1 - abs(at - i)) for i in near]
        if padding_mode == "reflection":
            own = [(_reflected(xp, index, low, high), weight) for index, weight in own]
        elif padding_mode == "zeros":
            own = [(index, xp.where((index >= 0) & (index < size), weight, 0.0)) for index, weight in own]
        taps.append([(xp.clip(index, 0, size - 1).astype("int32"), weight) for index, weight in own])
    planes, total = xp.reshape(x, (*x.shape[:2], -1)), 0.0
    for corner in product(*taps):
        place, weight = 0, xp.ones_like(grid[..., 0])
        for size, (index, part) in zip(x.shape[2:], corner):
            place, weight = place * size + index, weight * part
        values = xp.take_along_axis(planes, xp.reshape(place, (x.shape[0], 1, -1)))
        total = total + values * xp.reshape(weight, (x.shape[0], 1, -1))
    return xp.reshape(total, (*x.shape[:2], *grid.shape[1:-1])).astype(x.dtype, copy=False)
