"""Slices that move through an array, as a loop's do. They go by index, so that a new offset needs no new plan."""

from tensorbroker._graph import ops, tape, tracing
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor.storage import restrided
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.views import View

# A stencil has several offsets, which come again and again. Whole rows lose little by their indices.
_STILL_ROWS, _STILL_OTHERS = 3, 27
_MAX_INDICES = 2**13
_offsets: Cache[object, set[int]] = Cache(1024)


def read(base: Node, view: View) -> Node:
    if (picks := _picks(base, view)) is None:
        return restrided(base, view)
    return restrided(ops.apply("gather", (), *picks), View.of(view.shape))


def written(base: Node, view: View, value: Node) -> Node | None:
    """The base after a write of a value of the view's shape. None unless the view moves."""
    if (picks := _picks(base, view)) is None:
        return None
    rows = restrided(value, View.of((picks[1].spec.size, picks[0].spec.shape[1])), base.owner)
    return restrided(ops.apply("scatter", (), *picks, rows), View.of(base.spec.shape))


def _picks(base: Node, view: View) -> tuple[Node, Node] | None:
    """The base as rows, and the indices of the view's."""
    size = base.spec.size
    if tracing.active or tape.active or not 0 < 2 * view.size <= size or view.repeats():
        return None
    seen = _offsets.get(key := (base.spec, view[:2])) or _offsets.put(key, set())
    if len(seen) <= _STILL_ROWS:
        seen.add(view.offset)
        return None
    runs = view.runs()
    width = runs[-1][0] if runs and runs[-1][1] == 1 else 1
    if any(number % width for number in (size, view.offset, *(stride for _, stride in runs[:-1]))):
        width = 1
    if len(seen) <= _STILL_OTHERS and width != view.size:
        seen.add(view.offset)
        return None
    if view.size // width > _MAX_INDICES:
        return None
    index, outer = (
        restrided(ops.scalar(view.offset // width, "int64"), View.of((1,)), base.owner),
        runs[: len(runs) - (width > 1)],
    )
    for axis, (count, stride) in enumerate(outer):
        steps = ops.apply("iota", Spec("int64", (count, *(1,) * (len(outer) - 1 - axis))), owner=base.owner)
        index = ops.apply("add", (), index, ops.apply("multiply", (), steps, ops.scalar(stride // width, "int64")))
    return restrided(base, View.of((size // width, width))), restrided(index, View.of((view.size // width,)))
