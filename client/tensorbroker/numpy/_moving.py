"""Slices that move through an array, as a loop's do. They go by index, so that a new offset needs no new plan."""

from functools import partial, reduce
from weakref import WeakValueDictionary

from tensorbroker._graph import ops, tape, tracing
from tensorbroker._graph.nodes import Node, Owner
from tensorbroker._tensor.storage import restrided, spread
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.dtypes import Spec
from tensorbroker_protocol.views import View

# A stencil has several offsets, which come again and again. Whole rows lose little by their indices.
_STILL_ROWS, _STILL_OTHERS = 3, 27
_MAX_INDICES = 2**13
_offsets: Cache[object, set[int]] = Cache(1024)
_patterns: WeakValueDictionary[object, Node] = WeakValueDictionary()


def read(base: Node, view: View) -> Node:
    if (picks := _picks(base, view)) is None:
        return restrided(base, view)
    return restrided(ops.apply("gather", (), *picks), View.of(view.shape))


def written(base: Node, view: View, value: Node) -> Node | None:
    """The base after a write of a value that broadcasts to the view's shape. None unless the view moves."""
    if (picks := _picks(base, view)) is None:
        return None
    value = spread(value, view.shape, base.owner)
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
    first, outer = ops.scalar(view.offset // width, "int64"), runs[: len(runs) - (width > 1)]
    if outer:
        index = ops.apply("add", (), _pattern(base.owner, *[(n, stride // width) for n, stride in outer]), first)
    else:
        index = ops.apply("view", View.of((1,)), first, owner=base.owner)
    return restrided(base, View.of((size // width, width))), index


def _pattern(owner: Owner, *runs: tuple[int, int]) -> Node:
    """The indices of a slice at offset 0. All slices that are sent together share them."""
    if (known := _patterns.get((id(owner), runs))) is not None and known.serial:
        return known
    terms = []
    for axis, (count, stride) in enumerate(runs):
        steps = ops.apply("iota", Spec("int64", (count, *(1,) * (len(runs) - 1 - axis))), owner=owner)
        terms.append(ops.apply("multiply", (), steps, ops.scalar(stride, "int64")))
    total = reduce(partial(ops.apply, "add", ()), terms)
    _patterns[id(owner), runs] = pattern = restrided(total, View.of((total.spec.size,)))
    return pattern
