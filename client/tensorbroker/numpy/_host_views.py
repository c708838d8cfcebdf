"""Index maps as NumPy's views of a host array, and back."""

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.ops.views import View


def part_of(whole: Array, view: View) -> Array:
    """The inverse of `view_within`."""
    (shape, strides, offset), size = view, whole.itemsize
    if not all(shape):
        return np.empty(shape, whole.dtype)
    return np.ndarray(shape, whole.dtype, whole, offset * size, [stride * size for stride in strides])


def view_within(part: Array, whole: Array) -> View:
    start = part.__array_interface__["data"][0] - whole.__array_interface__["data"][0]
    size = part.itemsize
    return View(part.shape, tuple([stride // size for stride in part.strides]), start // size if part.size else 0)
