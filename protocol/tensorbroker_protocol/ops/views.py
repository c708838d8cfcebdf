"""Index maps. One strided view covers reshape, transpose, slice, flip and broadcast."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import Shape


class View(NamedTuple):
    """Element `i` of the view is element `offset + sum(i * strides)` of the base, counted in C order."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(shape: Shape) -> "View":
        """The view that shows a base of this shape as it is."""
        strides: tuple[int, ...] = (1,) if shape else ()
        for size in shape[:0:-1]:
            strides = (strides[0] * size, *strides)
        return View(shape, strides, 0)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def covers(self, base_size: int) -> bool:
        """Does the view show the whole base in order, as a reshape does?"""
        if prod(self.shape) != base_size:
            return False
        return base_size == 0 or (self.offset == 0 and self.runs() in ([], [(base_size, 1)]))

    def repeats(self) -> bool:
        """Is any axis broadcast?"""
        return any(size > 1 and stride == 0 for size, stride in zip(self.shape, self.strides))

    def overlaps(self) -> bool:
        """Might two elements of the view be one element of the base?"""
        reach = 0
        for stride, size in sorted([(abs(stride), size) for size, stride in self.runs()]):
            if stride <= reach:
                return self.size > 0
            reach += stride * (size - 1)
        return False

    def bounds(self) -> tuple[int, int]:
        """The first and last element of the base that a non-empty view touches."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides):
            if (span := (size - 1) * stride) < 0:
                low += span
            elif span > 0:
                high += span
        return low, high

    def runs(self) -> list[tuple[int, int]]:
        """(size, stride) of each axis, with neighbours merged where they step evenly."""
        runs: list[tuple[int, int]] = []
        for size, stride in zip(self.shape, self.strides):
            if size == 1:
                continue
            if runs and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            else:
                runs.append((size, stride))
        return runs

    def permuted(self, axes: Sequence[int]) -> "View":
        return View(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes), self.offset)

    def broadcast(self, shape: Shape) -> "View":
        extra = len(shape) - len(self.shape)
        if extra < 0 or any(old not in (1, new) for old, new in zip(self.shape, shape[extra:])):
            raise ValueError(f"cannot broadcast shape {self.shape} to {shape}")
        kept = (stride if size != 1 else 0 for size, stride in zip(self.shape, self.strides))
        return View(shape, (0,) * extra + tuple(kept), self.offset)

    def sliced(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = count
        strides[axis] *= step if count > 1 else 1
        return View(tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements under another shape, or None where that needs a copy."""
        if self.size == 0:
            return View.of(shape)
        runs = self.runs()
        strides = []
        left, step = 1, 1
        for size in reversed(shape):
            if left == 1 and size != 1:
                left, step = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return View(shape, tuple(reversed(strides)), self.offset)

    def refined(self, shape: Shape) -> "tuple[View, list[int]] | None":
        """Like `reshaped`, but an axis that needs several strides becomes several. The list has their counts."""
        runs = self.runs()
        axes: list[tuple[int, int]] = []
        counts = []
        for size in reversed(shape):
            before = len(axes)
            while size > 1:
                length, stride = runs.pop()
                part = min(size, length)
                if size % part or length % part:
                    return None
                if length > part:
                    runs.append((length // part, stride * part))
                axes.append((part, stride))
                size //= part
            if len(axes) == before:
                axes.append((1, 0))
            counts.append(len(axes) - before)
        sizes, strides = zip(*reversed(axes))
        return View(sizes, strides, self.offset), counts[::-1]

    def through(self, inner: "View") -> "View | None":
        """This view of a tensor that is itself the view `inner`, as one view of inner's base.

        None if no single view does that, which happens when a step along one of our axes would carry
        from one of inner's axes into the next.
        """
        runs = inner.runs()
        sizes = [size for size, _ in runs]
        origin = _unravel(self.offset, sizes)
        low, high = list(origin), list(origin)
        strides = []
        for size, stride in zip(self.shape, self.strides):
            moved = _unravel(self.offset + stride, sizes) if size > 1 else origin
            steps = [after - before for before, after in zip(origin, moved)]
            for axis, step in enumerate(steps):
                (high if step > 0 else low)[axis] += step * (size - 1)
            strides.append(sum(step * run[1] for step, run in zip(steps, runs)))
        if any(lo < 0 or hi >= size for lo, hi, size in zip(low, high, sizes)):
            return None
        offset = inner.offset + sum(at * run[1] for at, run in zip(origin, runs))
        return View(self.shape, tuple(strides), offset)


def _unravel(index: int, sizes: list[int]) -> list[int]:
    coordinates = []
    for size in reversed(sizes):
        index, at = divmod(index, size)
        coordinates.append(at)
    return coordinates[::-1]


def broadcast_shapes(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(f"shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
    return tuple(result)
