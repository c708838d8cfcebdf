"""Slices that move through an array, as a loop's do. They go by index, so that a new offset needs no new plan."""

from functools import cached_property, lru_cache, partial, reduce
from math import gcd, inf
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
_ANY = Scatter("any")


class _Rows:
    """A base as rows of one width, and a slice as some of them."""

    def __init__(self, base: Spec, view: View, width: int) -> None:
        runs = view.runs()
        self.width, self.count = width, view.size // width
        self._runs = [(size, stride // width) for size, stride in runs[: len(runs) - (width > 1)]] or [(1, 0)]
        self._table, self.base = View.of((base.size // width, width)), View.of(base.shape)
        self._table_spec = Spec(base.dtype, self._table.shape)
        self.picked, self.slice = View.of((self.count, width)), View.of(view.shape)
        self._pattern: ref[Node] | None = None

    def table_of(self, base: Node) -> Node:
        return base if base.spec == self._table_spec else ops.view(base, self._table, self._table_spec)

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
        self.spec = Spec(base.dtype, shape).checked()
        self.is_whole = shape == base.shape and View(shape, strides, 0).covers(base.size)
        self._base, self._strides = base, strides
        self._offsets: set[int] = set()
        self._rows: dict[bool, _Rows] = {}

    def rows(self, offset: int) -> _Rows | None:
        """None unless the slice moves."""
        if (seen := len(self._offsets)) <= _STILL_ROWS or seen <= self._most_still:
            if seen <= _STILL_OTHERS:
                self._offsets.add(offset)
            return None
        if (rows := self._rows.get(is_aligned := not offset % self._width)) is None:
            rows = self._rows[is_aligned] = _Rows(self._base, self._view, self._width if is_aligned else 1)
        return rows if rows.count <= _MAX_INDICES else None

    # A slice that shrinks has a new track at each step, so these wait until they are needed.

    @cached_property
    def _view(self) -> View:
        return View(self.spec.shape, self._strides, 0)

    @cached_property
    def _most_still(self) -> float:
        """How many offsets it may have, and still count as standing still."""
        if not 0 < 2 * self.spec.size <= self._base.size or self._view.repeats():
            return inf
        return _STILL_ROWS if self._width == self.spec.size else _STILL_OTHERS

    @cached_property
    def _width(self) -> int:
        """Of the rows that the slice is made of, at an offset that is a multiple of it."""
        *outer, (width, stride) = self._view.runs() or [(1, 1)]
        is_even = stride == 1 and gcd(self._base.size, *(step for _, step in outer)) % width == 0
        return width if is_even else 1


_track = lru_cache(1024)(_Track)


def read(base: Node, view: View) -> Node:
    if tracing.active or tape.active:
        return restrided(base, view)
    shape, strides, offset = view
    if (track := _track(base.spec, shape, strides)).is_whole:
        return base
    if (rows := track.rows(offset)) is None:
        return ops.view(base, view, track.spec)
    picked = ops.apply("gather", (), rows.table_of(base), rows.indices(offset, base.owner))
    return picked if picked.spec.shape == shape else ops.view(picked, rows.slice, track.spec)


def written(base: Node, view: View, value: Node) -> Node:
    """The base after a write of a value that broadcasts to the view's shape."""
    if tracing.active or tape.active or not (rows := _track(base.spec, view.shape, view.strides).rows(view.offset)):
        return storage.written(base, view, value)
    confirm(value)
    indices, updates = rows.indices(view.offset, base.owner), spread(value, view.shape, base.owner)
    if view.shape != rows.picked.shape:
        updates = ops.apply("view", rows.picked, updates)
    table = ops.apply("scatter", _ANY, rows.table_of(base), indices, updates)
    return table if table.spec == base.spec else ops.view(table, rows.base, base.spec)
