"""Host memory that NumPy's own arrays may refer to, and whether any still does."""

from sys import getrefcount
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorbroker_protocol.ops.dtypes import NAMES, Array, Shape


class _Window:
    """`np.asarray` of this shows the memory at an address, and keeps `kept` alive."""

    def __init__(self, address: int, shape: Shape, like: Array, kept: object) -> None:
        self._kept = kept
        data = (address, not like.flags.writeable)
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": like.dtype.str, "data": data}


class HostMemory:
    """`array` is all of it, in C order, for our own use.

    Every array outside refers to one anchor, so the anchor's reference count tells whether there is any. For memory
    that came from NumPy, the anchor is the array that owns it, to which each of its views refers. Our own arrays
    refer only to the box that holds the anchor.
    """

    def __init__(self, array: Array, box: list[Any] | None = None) -> None:
        self.array = array
        self._box = box or [object()]

    @staticmethod
    def under(outside: Array) -> "HostMemory":
        """The memory of one of NumPy's arrays, from its first element to its last."""
        box = [outside]
        while isinstance(box[0].base, np.ndarray):
            box[0] = box[0].base
        low, high = byte_bounds(outside)
        shape = outside.shape if outside.flags.c_contiguous else ((high - low) // outside.itemsize,)
        return HostMemory(np.asarray(_Window(low, shape, outside, box)), box)

    def lend(self) -> Array:
        """`array`, for code outside."""
        array = self.array
        return np.asarray(_Window(array.__array_interface__["data"][0], array.shape, array, (array, self._box[0])))

    def is_held(self) -> bool:
        """May anything outside still read it or write to it?"""
        return not has_one_reference(self._box, 0) or self._is_foreign()

    def is_constant(self) -> bool:
        """Is the array that owns it read-only?"""
        return isinstance(root := self._box[0], np.ndarray) and not (root.flags.writeable or self._is_foreign())

    def _is_foreign(self) -> bool:
        """A memory map or another library's buffer may have users that no count shows."""
        root = self._box[0]
        return isinstance(root, np.ndarray) and not (root.flags.owndata or isinstance(root.base, bytes))


def has_one_reference(container: Any, key: Any) -> bool:
    """Is this item of a list or a dict all that refers to its object?"""
    return _references(container, key) == _ONE_REFERENCE


def _references(container: Any, key: Any) -> int:
    return getrefcount(container[key])


_ONE_REFERENCE = _references([object()], 0)


def is_shareable(array: Array) -> bool:
    """Can an index map, which counts in whole elements, describe it?"""
    steps = [stride for size, stride in zip(array.shape, array.strides) if size > 1]
    return array.dtype in NAMES and array.flags.aligned and not any(stride % array.itemsize for stride in steps)
