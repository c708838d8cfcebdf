"""Slices that move through an array, as a loop's do. They go by index, so that a new offset needs no new plan."""

from functools import cached_property, lru_cache, partial, reduce
from math import gcd, prod
from weakref import ref

from tensorbroker._graph import ops, tape, tracing
from tensorbroker._graph.nodes import Node, Owner
from tensorbroker._tensor import storage
from tensorbroker._tensor.storage import confirm, restrided, spread
from tensorbroker_protocol.ops.dtypes import Shape, Spec
from tensorbroker_protocol.ops.rules import Scatter
from tensorbroker_protocol.ops.views import View

# A stencil has several offsets, which come again and again. Whole rows lose little by their indices.
_STILL_ROWS, _STILL_OTHERS = 3, 27
_MAX_INDICES = 2**13


class _Rows:
    """A base as rows of one width, and a slice as some of them."""

    def __init__(self, base: Shape, view: View, width: int) -> None:
        runs = view.runs()
        self.width, self.count = width, view.size // width
        self._runs = [(size, stride // width) for size, stride in runs[: len(runs) - (width > 1)]] or [(1, 0)]
        self.table, self.base = View.of((prod(base) // width, width)), View.of(base)
        self.picked, self.slice = View.of((self.count, width)), View.of(view.shape)
        self._pattern: ref[Node] | None = None

    def indices(self, offset: int, owner: Owner) -> Node:
        """All slices that are sent together share those of offset 0."""
        pattern = self._pattern() if self._pattern else None
        if pattern is None or not pattern.serial or pattern.owner is not owner:
            terms = []
            for axis, (count, stride) in enumerate(self._runs):
                steps = ops.apply("iota", Spec("int64", (count, *(1,) * (len(self._runs) - 1 - axis))), owner=owner)
                terms.append(ops.apply("multiply", (), steps, ops.scalar(stride, "int64")))
            pattern = restrided(reduce(partial(ops.apply, "add", ()), terms), View.of((self.count,)))
            self._pattern = ref(pattern)
        return ops.apply("add", (), pattern, ops.scalar(offset // self.width, "int64"))


class _Track:
    """The slices of one shape and strides, in bases of one shape."""

    def __init__(self, base: Spec, shape: Shape, strides: tuple[int, ...]) -> None:
        self._base, self._view = base.shape, View(shape, strides, 0)
        self._offsets: set[int] = set()
        self._rows: dict[bool, _Rows] = {}

    def rows(self, offset: int) -> _Rows | None:
        """None unless the slice moves."""
        seen = len(self._offsets)
        if seen <= _STILL_ROWS or (seen <= _STILL_OTHERS and self._width != self._view.size):
            self._offsets.add(offset)
            return None
        if (rows := self._rows.get(is_aligned := not offset % self._width)) is None:
            rows = self._rows[is_aligned] = _Rows(self._base, self._view, self._width if is_aligned else 1)
        return rows if rows.count <= _MAX_INDICES else None

    @cached_property
    def _width(self) -> int:
        """Of the rows that the slice is made of, at an offset that is a multiple of it."""
        *outer, (width, stride) = self._view.runs() or [(1, 1)]
        is_even = stride == 1 and gcd(prod(self._base), *(step for _, step in outer)) % width == 0
        return width if is_even else 1


@lru_cache(1024)
def _track(base: Spec, shape: Shape, strides: tuple[int, ...]) -> _Track | None:
    is_part = 0 < 2 * prod(shape) <= base.size and not View(shape, strides, 0).repeats()
    return _Track(base, shape, strides) if is_part else None


def _rows(base: Node, view: View) -> _Rows | None:
    if tracing.active or tape.active or (track := _track(base.spec, view.shape, view.strides)) is None:
        return None
    return track.rows(view.offset)


def read(base: Node, view: View) -> Node:
    if (rows := _rows(base, view)) is None:
        return restrided(base, view)
    indices = rows.indices(view.offset, base.owner)
    return restrided(ops.apply("gather", (), restrided(base, rows.table), indices), rows.slice)


def written(base: Node, view: View, value: Node) -> Node:
    """The base after a write of a value that broadcasts to the view's shape."""
    if (rows := _rows(base, view)) is None:
        return storage.written(base, view, value)
    confirm(value)
    indices = rows.indices(view.offset, base.owner)
    updates = restrided(spread(value, view.shape, base.owner), rows.picked, base.owner)
    return restrided(ops.apply("scatter", Scatter(), restrided(base, rows.table), indices, updates), rows.base)
