"""Reads of a padded tensor, as reads of the tensor inside the padding."""

import numpy as np

from tensorbroker_protocol.ops.dtypes import Shape
from tensorbroker_protocol.ops.views import View


def within_padding(shape: Shape, box: View, use: View) -> tuple[View, tuple[tuple[View, int], ...]] | None:
    """A tensor of `shape` has its inner one at `box`, and is read through `use`.

    The result is where each read falls in the inner tensor, and for each padded axis, its coordinate there and
    the bound on that. None if `box` is no plain block, or those are not strided views.
    """
    whole = View.of(shape)
    if len(box.shape) != len(shape) or not box.size or box.shape == shape:
        return None
    if any(size > 1 and stride != own for size, stride, own in zip(box.shape, box.strides, whole.strides)):
        return None
    corner = [int(at) for at in np.unravel_index(box.offset, shape)]
    if any(at + size > room for at, size, room in zip(corner, box.shape, shape)):
        return None

    def counted(strides: tuple[int, ...]) -> View | None:
        return use.through(View(shape, strides, -sum(at * stride for at, stride in zip(corner, strides))))

    coordinates = []
    for axis, size in enumerate(box.shape):
        if size != shape[axis]:
            if (view := counted(tuple([int(other == axis) for other in range(len(shape))]))) is None:
                return None
            coordinates.append((view, size))
    elements = counted(View.of(box.shape).strides)
    return None if elements is None else (elements, tuple(coordinates))
