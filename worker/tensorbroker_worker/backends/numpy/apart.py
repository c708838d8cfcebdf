"""One long op in a helper process, where it can be stopped and cannot keep the loop's interpreter."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tensorbroker_protocol.errors import Cancelled, Error
from tensorbroker_protocol.host.copying import copy_into, copy_of
from tensorbroker_protocol.host.shared_memory import Segment, SegmentRef, map_segment
from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_worker.backends.numpy.kernels import kernel
from tensorbroker_worker.loop.helpers import Helper

_ALIGNMENT = 64
_idle: dict[bool, list[Helper]] = {True: [], False: []}  # by whether they have one thread


class _Place(NamedTuple):
    spec: Spec
    offset: int
    strides: tuple[int, ...] | None

    def over(self, memory: Any) -> Array:
        return np.ndarray(self.spec.shape, self.spec.dtype, memory, self.offset, self.strides)


class Apart:
    """`compute` blocks, and any other thread may `stop` it."""

    def __init__(self, node: Node, crowded: bool) -> None:
        """LAPACK's threads spin while they wait for one another, so on `crowded` cores one is far faster."""
        self._node = node
        self._crowded = crowded
        self._stopped = False
        self._helper: Helper | None = None

    def compute(self, *operands: Array) -> Array:
        spec = self._node.spec
        packed = [_packed(np.asarray(x)) for x in operands]
        starts = [*accumulate([spec.nbytes, *(stored.nbytes for stored, _ in packed)], _aligned_sum)]
        try:
            segment = Segment(starts[-1] + _ALIGNMENT)
        except OSError:  # as on a system that has no such memory
            return _compute(self._node, operands)
        try:
            places = []
            for start, (stored, place) in zip(starts, packed):
                start = _aligned_sum(start, 0)
                copy_into(np.ndarray(stored.shape, stored.dtype, segment.memory, start), stored)
                places.append(place._replace(offset=start + place.offset))
            try:
                self._call(segment.ref(), places)
            except Cancelled:
                self._retry(segment.ref(), places)
            return copy_of(spec.over(segment.memory))
        finally:
            segment.close()

    def stop(self) -> None:
        self._stopped = True
        if (helper := self._helper) is not None:
            helper.kill()

    def _retry(self, segment: SegmentRef | None, places: Sequence[_Place]) -> None:
        """The helper's first death may be no fault of this op's."""
        try:
            self._call(segment, places)
        except Cancelled as death:
            if self._stopped:
                raise
            raise Error(f"{self._node.op} failed twice, perhaps for lack of memory: {death}") from None

    def _call(self, segment: SegmentRef | None, places: Sequence[_Place]) -> None:
        if self._stopped:
            raise Cancelled("the work was cancelled")
        idle = _idle[self._crowded]
        try:
            helper = idle.pop()
        except IndexError:
            helper = Helper(gives_way=True, one_thread=self._crowded)
        self._helper = helper
        try:
            if self._stopped:
                helper.kill()
            helper.call(_in_helper, self._node, segment, places)
        finally:
            self._helper = None
            if idle or self._stopped or not helper.is_alive():
                helper.close()
            else:
                idle.append(helper)


def _aligned_sum(start: int, size: int) -> int:
    return -(-start // _ALIGNMENT) * _ALIGNMENT + size


def _packed(x: Array) -> tuple[Array, _Place]:
    """What to copy, and where x lies in that copy. A broadcast, or a view of windows, is not spelt out."""
    spec, (low, high) = Spec(x.dtype.name, x.shape), byte_bounds(x)
    if high - low >= x.nbytes:
        return x, _Place(spec, 0, None)
    lowest = x[tuple([slice(None, None, -1 if stride < 0 else 1) for stride in x.strides])]
    span = as_strided(lowest, ((high - low) // x.itemsize,), (x.itemsize,))
    return span, _Place(spec, x.__array_interface__["data"][0] - low, x.strides)


def _compute(node: Node, operands: Sequence[Array]) -> Array:
    result: Array = kernel(node, [Spec(x.dtype.name, x.shape) for x in operands], False)(*operands)
    return result


def _in_helper(node: Node, segment: SegmentRef, places: Sequence[_Place]) -> None:
    memory = map_segment(segment)
    with np.errstate(all="ignore"):
        node.spec.over(memory)[...] = _compute(node, [place.over(memory) for place in places])
