"""Finding and choosing elements."""

import math
import operator
from typing import Any, Literal
from weakref import WeakKeyDictionary, ref

from tensorbroker._graph import dtypes, ops, tracing
from tensorbroker._graph.nodes import Node
from tensorbroker._tensor import large_integers
from tensorbroker._tensor.operands import gathered
from tensorbroker._tensor.storage import base_node, cast, node_of, restrided, view_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api._reduce import reduce
from tensorbroker.array_api.creation import full
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.rules import Scan, Side
from tensorbroker_protocol.ops.views import View

# A mask often serves several times, as in `z[mask] = z[mask] + c[mask]`, and each count is a round trip. Uses that
# are sent together share the positions too, and `~mask` needs no count of its own.
_found: WeakKeyDictionary[Node, dict[View | None, tuple[int, ref[Node]]]] = WeakKeyDictionary()


def argmax(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first of equal values wins, and NaN beats every number. Without an axis, the index is flat."""
    return reduce("argmax", x, None if axis is None else operator.index(axis), keepdims)


def argmin(x: Tensor, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The first of equal values wins, and NaN beats every number. Without an axis, the index is flat."""
    return reduce("argmin", x, None if axis is None else operator.index(axis), keepdims)


def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    items, kinds, owner = gathered((condition, x1, x2))
    common = dtypes.promote(*kinds[1:])
    nodes = (
        cast(item, dtype) if type(item) is Node else ops.scalar(item, dtype)
        for item, dtype in zip(items, ("bool", common, common))
    )
    return Tensor(ops.apply("where", (), *nodes, owner=owner))


def count_nonzero(x: Tensor, /, *, axis: Axes | None = None, keepdims: bool = False) -> Tensor:
    return reduce("sum", arguments.tensor(x).astype(bool, copy=False), axis, keepdims, "int64")


def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """The coordinates of the elements that are not zero. Their count takes one read from the worker."""
    x = arguments.tensor(x)
    if not x.ndim:
        raise ValueError("nonzero needs a tensor with at least one axis")
    flat = flat_nonzero(x)
    return (
        (flat,)
        if x.ndim == 1
        else tuple([flat // step % size for size, step in zip(x.shape, View.of(x.shape).strides)])
    )


def flat_nonzero(x: Tensor) -> Tensor:
    return Tensor(true_places(node_of(x), base_node(x), None if tracing.active else view_of(x)))


def is_counted(mask: Node) -> bool:
    """Do its true places take no round trip?"""
    return mask in _found or (mask.op == "bitwise_invert" and mask.operands[0] in _found)


def true_places(x: Node, base: Node, view: View | None) -> Node:
    """The flat positions of the elements that are not zero. x is that view of that base, outside a trace.

    The nth such element is where the running count reaches n.
    """
    size = x.spec.size
    known = _found.setdefault(base, {}) if view is not None and size else {}
    total, earlier = known.get(view, (None, None))
    if earlier and (node := earlier()) and node.serial:
        return node
    if total is None and view is not None and base.op == "bitwise_invert" and x.spec.dtype == "bool":
        others = _found.get(base.operands[0], {}).get(view)
        total = None if others is None else size - others[0]
    ones = cast(cast(x, "bool"), "int32" if size < 2**31 else "int64")
    counts = ops.apply("scan", Scan("sum", 0), restrided(ones, View.of((size,))))
    if total is None:
        running = Tensor(counts)  # which keeps them on the worker
        total = int(running[-1]) if size else 0
    ranks = ops.apply("iota", Spec(counts.spec.dtype, (total,)), owner=counts.owner)
    node = ops.apply("searchsorted", Side(True), counts, ranks)
    known[view] = (total, ref(node))
    return node


def searchsorted(x1: Tensor, x2: Any, /, *, side: Literal["left", "right"] = "left", sorter: Any = None) -> Tensor:
    """Where each of x2 would go in the sorted vector x1, or in x1[sorter]."""
    if side not in ("left", "right"):
        raise ValueError(f'side must be "left" or "right", not {side!r}')
    x1 = arguments.tensors([x1, x2])[0] if isinstance(x2, Tensor) else arguments.tensor(x1)
    if x1.ndim != 1:
        raise ValueError(f"searchsorted looks in a vector, not in shape {x1.shape}")
    (table, values), kinds, owner = gathered((x1 if sorter is None else x1[sorter], x2))
    if type(values) is float and kinds[0] in large_integers.WIDE:
        # NaN sorts last.
        bound = math.inf if math.isnan(values) else values
        values, kinds[1] = large_integers.as_bound("less" if side == "left" else "less_equal", bound, False), int
    common = dtypes.promote(*kinds)
    if type(values) is not Node:
        if not dtypes.fits(values, common):
            return full((), x1.size if values > 0 else 0, device=x1.device)
        values = ops.scalar(values, common)
    flat = restrided(cast(values, common), View.of((values.spec.size,)), owner)
    return Tensor(ops.apply("searchsorted", Side(side == "right"), cast(table, common), flat)).reshape(
        values.spec.shape
    )
