"""Attention for one step of a decoder, which does not join the step's key and value to the earlier ones.

The order of the keys means nothing to one query. So the new one is put first, in the place of the spare row that a
cache begins with. That is a choice between elements, which fuses with whatever reads them.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorbroker._graph import ops
from tensorbroker._graph.layers import layer
from tensorbroker._graph.nodes import Node
from tensorbroker._graph.tracing import Trace
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.layers import Attention
from tensorbroker_protocol.ops.rules import Along
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import alike, present, terms_of


def attention(attrs: Attention, query: Node, key: Node, value: Node, *masks: Node) -> Node:
    is_step = isinstance(query.owner, Trace) and alike(query.spec.shape[-2:-1], (1,)) and not attrs.causal
    if is_step and (keys := _last_first(key)) and (values := _last_first(value)):
        return layer("attention", attrs, query, keys, values, *map(_rolled, masks))
    return layer("attention", attrs, query, key, value, *masks)


def _last_first(node: Node) -> Node | None:
    """Views of a past that is joined to one more row, with that row first. None for anything else."""
    trace, (outer, joined) = node.owner, _peeled(node, ("view", "cast"))
    if joined.op != "concat" or len(joined.operands) != 2:
        return None
    (past, new), axis, shape = joined.operands, joined.attrs.axis, joined.spec.shape
    casts, shown = _peeled(past, ("cast",))
    if shown.op != "view" or not alike([new.spec.shape[axis]], [1]) or not _is_along_keys(outer, shape, axis):
        return None
    view = View(shape, shown.attrs.strides, shown.attrs.offset - shown.attrs.strides[axis])
    if view.offset < 0 or any(stride < 0 for stride in view.strides):
        return None
    places = Spec("int32", (shape[axis], *(1,) * (len(shape) - axis - 1)))
    if (key := ("first", terms_of(shape[axis]), len(places.shape))) not in trace.made:
        count = ops.apply("iota", places, owner=trace)
        trace.made[key] = ops.apply("equal", (), count, ops.scalar(0, "int32"))
    longer = _again(casts, ops.apply("view", view, shown.operands[0]))
    return _again(outer, ops.apply("where", (), trace.made[key], new, longer))


def _peeled(node: Node, kinds: tuple[str, ...]) -> tuple[list[Node], Node]:
    """The ops of these kinds that end in a node, the first first, and what they start from."""
    chain: list[Node] = []
    while node.op in kinds:
        chain.insert(0, node)
        node = node.operands[0]
    return chain, node


def _again(chain: list[Node], node: Node) -> Node:
    for link in chain:
        node = ops.apply(link.op, link.attrs, node)
    return node


def _is_along_keys(chain: list[Node], shape: tuple[int, ...], axis: int) -> bool:
    """Do the views make this axis the last but one?"""
    sizes = list(map(present, shape))
    count = np.arange(sizes[axis], dtype="int32")
    places = np.broadcast_to(count.reshape(-1, *(1,) * (len(sizes) - axis - 1)), sizes)
    for view in [link.attrs for link in chain if link.op == "view"]:
        strides = [places.itemsize * present(stride) for stride in view.strides]
        places = as_strided(places.ravel()[present(view.offset) :], list(map(present, view.shape)), strides)
    return places.shape[-2] == count.size and bool((places == count[:, None]).all())


def identity(node: Node) -> tuple[object, ...]:
    """A key that equal views of one node share, as each of a model's layers may make its own."""
    if node.op != "view":
        return (node,)
    view = node.attrs
    return (identity(node.operands[0]), *map(terms_of, (*view.shape, *view.strides, view.offset)))


def _rolled(mask: Node) -> Node:
    """All layers share it."""
    if alike(mask.spec.shape[-1:], (1,)):
        return mask
    made, key = mask.owner.made, identity(mask)
    if key not in made:
        whole, axis, last = View.of(mask.spec.shape), len(mask.spec.shape) - 1, mask.spec.shape[-1] - 1
        pieces = [ops.apply("view", whole.sliced(axis, *span), mask) for span in ((last, 1), (0, last))]
        made[key] = ops.apply("concat", Along(axis), *pieces)
    result: Node = made[key]
    return result
