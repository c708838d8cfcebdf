"""Rewrites a graph so that it runs at a bucket, and gives the results of any smaller sizes.

Padding may hold anything. Elementwise ops pass it through, and every other op has a rule that keeps it out of real
elements. Inputs and outputs have all of their real elements first, in C order, so only a prefix is ever copied.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import COMPLEX, INTEGERS, SIGNED, Spec, identity
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.expansions import expand
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_protocol.ops.routines import DECOMPOSITIONS, TRANSFORMS
from tensorbroker_protocol.ops.rules import Along, Scatter, infer
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import present
from tensorbroker_worker.compiler import layouts
from tensorbroker_worker.compiler.layouts import Factors, Layout, varies
from tensorbroker_worker.compiler.masks import Builder, Padded


class Unpaddable(Exception):
    pass


class Rewritten(NamedTuple):
    graph: Graph
    true_sizes: list[Any]  # the graph's last input
    numbers: list[tuple[str, Any]]  # its scalars after the program's own, with their dtypes
    factors: list[Any]  # none may be less at the bucket than it is for a caller


def pad(graph: Graph) -> Rewritten:
    """Rewrite a graph with symbols for sizes, so that padding reaches no result. Raises Unpaddable."""
    leaves = [index for index, node in enumerate(graph.nodes) if node.op in ("input", "scalar")]
    builder, places = Builder(graph.nodes[index] for index in leaves), {index: n for n, index in enumerate(leaves)}
    moved: list[Padded] = []
    for index, node in enumerate(graph.nodes):
        operands = [moved[operand] for operand in node.operands]
        if index in places:
            moved.append(_entering(builder, places[index]))
        elif node.spec.size:
            moved.append(RULES[node.op](builder, node, *operands))
        else:
            moved.append(Padded(_repeat(builder, node, *operands), layouts.plain(node.spec.shape)))
    outputs = [_leaving(builder, moved[index]) for index in graph.outputs]
    factors = [factor for x in moved for own in x.layout for factor in own]
    factors += [size for node in graph.nodes for size in node.spec.shape]
    distinct = {factor.terms: factor for factor in factors if varies(factor)}
    return Rewritten(Graph(builder.finish(), outputs), builder.true_sizes, builder.numbers, [*distinct.values()])


def _entering(builder: Builder, node: int) -> Padded:
    spec = builder.spec(node)
    layout = layouts.plain(spec.shape)
    if not spec.size or len(layouts.flattened(layout)) == 1:
        return Padded(node, layout)
    return builder.picked(Padded(node, ((spec.size,),)), View.of(spec.shape), layout)


def _leaving(builder: Builder, x: Padded) -> int:
    shape = builder.spec(x.node).shape
    if not math.prod(shape) or len(layouts.flattened(x.layout)) == 1:
        return x.node
    rank = 1 + max(axis for axis, size in enumerate(shape) if varies(size))
    rows = (math.prod(shape[:rank]), math.prod(shape[rank:]))
    return builder.picked(x, View.of(rows), layouts.plain(rows)).node


def _repeat(builder: Builder, node: Node, *operands: Padded | int) -> int:
    return builder.add(node.op, node.attrs, *[x if isinstance(x, int) else x.node for x in operands])


def _agreed(builder: Builder, operands: Sequence[Padded], own: Sequence[int]) -> tuple[Layout, list[Padded]]:
    """One layout for the axes that broadcast, which are all but each operand's `own` last."""
    leading = [x.layout[: len(x.layout) - count] for x, count in zip(operands, own)]
    common: list[Factors] = [(1,)] * max(map(len, leading))
    for number in sorted(range(len(operands)), key=lambda n: present(builder.spec(operands[n].node).size)):
        for axis, factors in enumerate(leading[number], len(common) - len(leading[number])):
            if math.prod(factors) != 1:
                common[axis] = factors
    conformed = []
    for x, axes in zip(operands, leading):
        shared = zip(axes, common[len(common) - len(axes) :])
        layout = [factors if math.prod(factors) == 1 else agreed for factors, agreed in shared]
        conformed.append(builder.conformed(x, (*layout, *x.layout[len(axes) :])))
    return tuple(common), conformed


def _with_axis(builder: Builder, x: Padded, axis: int, factors: Factors | None = None) -> Padded:
    """Without `factors`, the real elements come first along the axis."""
    layout = list(x.layout)
    layout[axis] = factors or (builder.spec(x.node).shape[axis],)
    return builder.conformed(x, tuple(layout))


def _sorted_last(builder: Builder, x: Padded) -> Padded:
    """Sorts are stable, so padding that equals the last value stays behind every real one."""
    x, dtype = _with_axis(builder, x, -1), builder.spec(x.node).dtype
    last = identity("min", dtype) if dtype in INTEGERS or dtype == "bool" else math.nan
    return Padded(builder.masked(x, complex(last, last) if dtype in COMPLEX else last, [-1]), x.layout)


def _checked(builder: Builder, indices: int, factors: Factors) -> int:
    """Indices along a padded axis. One beyond the true size is put beyond the bucket too, where it fails."""
    dtype, size = builder.spec(indices).dtype, math.prod(factors)
    zero, true = builder.number(0, dtype), builder.true(size, dtype)
    counted = builder.apply(
        "where", builder.apply("less", indices, zero), builder.apply("add", indices, true), indices
    )
    inside = builder.apply(
        "bitwise_and", builder.apply("greater_equal", counted, zero), builder.apply("less", counted, true)
    )
    return builder.apply("where", inside, builder.to_padded(counted, factors), builder.number(size + 1, dtype))


def _scatter_real(builder: Builder, attrs: Scatter, base: int, indices: Padded, updates: int) -> int:
    """The updates in the padding go to a spare row."""
    shape = builder.spec(base).shape
    axis, rows = len(shape) - 2, shape[-2]
    roomy = builder.add("concat", Along(axis), base, builder.add("view", View.of(shape).sliced(axis, 0, 1), base))
    spared = indices.node
    if (mask := builder.valid(indices.layout)) is not None:
        spared = builder.apply("where", mask, spared, builder.number(rows, builder.spec(spared).dtype))
    scattered = builder.add("scatter", attrs, roomy, spared, updates)
    return builder.add("view", View.of(builder.spec(roomy).shape).sliced(axis, 0, rows), scattered)


def _elementwise(builder: Builder, node: Node, *operands: Padded) -> Padded:
    layout, conformed = _agreed(builder, operands, [0] * len(operands))
    if node.op == "pow" and node.spec.dtype in SIGNED:  # which fails on a negative exponent
        return Padded(_repeat(builder, node, conformed[0], builder.masked(conformed[1], 0)), layout)
    return Padded(_repeat(builder, node, *conformed), layout)


def _iota(builder: Builder, node: Node) -> Padded:
    layout = layouts.plain(node.spec.shape)
    if len(layouts.flattened(layout)) == 1:
        return Padded(_repeat(builder, node), layout)
    return Padded(builder.cast(builder.position(View.of(node.spec.shape), layout), node.spec.dtype), layout)


def _view(builder: Builder, node: Node, x: Padded) -> Padded:
    return builder.viewed(x, node.attrs)


def _assign(builder: Builder, node: Node, base: Padded, value: Padded) -> Padded:
    view: View = node.attrs
    if not view.size:
        return Padded(_repeat(builder, node, base, value), base.layout)
    if (layout := layouts.aligned(view, base.layout)) is not None:
        new = builder.conformed(value, layout).node
        if (mask := builder.valid(layout)) is not None:
            new = builder.apply("where", mask, new, builder.add("view", view, base.node))
        return Padded(_repeat(builder, node, base, new), base.layout)
    places, width = builder.places(view, value.layout, base.layout)
    *outer, inner = layouts.flattened(value.layout)
    written = _scatter_real(
        builder,
        Scatter(),
        builder.reshaped(base.node, (node.spec.size // width, width)),
        Padded(places, ((*outer, inner // width),)),
        builder.reshaped(value.node, (view.size // width, width)),
    )
    return Padded(builder.reshaped(written, node.spec.shape), base.layout)


def _concat(builder: Builder, node: Node, *operands: Padded) -> Padded:
    axis, shape = node.attrs.axis, node.spec.shape
    pieces = [x for x in operands if builder.spec(x.node).size]
    lengths = [builder.spec(x.node).shape[axis] for x in pieces]
    before, along, after = pieces[0].layout[:axis], pieces[0].layout[axis], pieces[0].layout[axis + 1 :]
    if all(length is lengths[0] for length in lengths):
        joined = _repeat(builder, node, *[builder.conformed(x, pieces[0].layout) for x in pieces])
        return Padded(joined, (*before, layouts.grouped((len(pieces), *along)), *after))
    joined = _repeat(
        builder, node, *[builder.conformed(x, (*before, (n,), *after)) for x, n in zip(pieces, lengths)]
    )
    if any(map(varies, lengths[:-1])):
        # Past the true end of each piece, its padding is skipped.
        source = position = builder.count(shape[axis])
        for length, end in zip(lengths[:-1], accumulate(lengths)):
            gap = builder.apply("subtract", builder.number(length), builder.true(length))
            past = builder.apply("greater_equal", position, builder.true(end))
            source = builder.apply("add", source, builder.apply("where", past, gap, builder.number(0)))
        rows = builder.reshaped(joined, (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])))
        joined = builder.reshaped(builder.apply("gather", rows, builder.clipped(source, shape[axis])), shape)
    return Padded(joined, (*before, (shape[axis],), *after))


def _gather(builder: Builder, node: Node, x: Padded, indices: Padded) -> Padded:
    batch, (x, indices) = _agreed(builder, [x, indices], [2, 1])
    picks = builder.masked(indices, 0)
    if any(map(varies, x.layout[-2])):
        picks = _checked(builder, picks, x.layout[-2])
    return Padded(_repeat(builder, node, x, picks), (*batch, indices.layout[-1], x.layout[-1]))


def _scatter(builder: Builder, node: Node, base: Padded, indices: Padded, updates: Padded) -> Padded:
    indices = builder.conformed(indices, (*base.layout[:-2], indices.layout[-1]))
    updates = builder.conformed(updates, (*indices.layout, base.layout[-1]))
    if not any(map(varies, (*builder.spec(indices.node).shape, node.spec.shape[-2]))):
        return Padded(_repeat(builder, node, base, indices, updates), base.layout)
    checked = Padded(_checked(builder, indices.node, base.layout[-2]), indices.layout)
    return Padded(_scatter_real(builder, node.attrs, base.node, checked, updates.node), base.layout)


def _scan(builder: Builder, node: Node, x: Padded) -> Padded:
    masked = builder.masked(x, identity(node.attrs.kind, node.spec.dtype), [node.attrs.axis])
    return Padded(_repeat(builder, node, masked), x.layout)


def _sort(builder: Builder, node: Node, x: Padded) -> Padded:
    x = _sorted_last(builder, x)
    return Padded(_repeat(builder, node, x), x.layout)


def _searchsorted(builder: Builder, node: Node, table: Padded, values: Padded) -> Padded:
    table = _sorted_last(builder, builder.conformed(table, (*values.layout[:-1], table.layout[-1])))
    found = _repeat(builder, node, table, values)
    return Padded(builder.apply("minimum", found, builder.true(table.layout[-1][0], "int64")), values.layout)


def _reduce(builder: Builder, node: Node, x: Padded) -> Padded:
    kind, axes = node.attrs
    result = _repeat(builder, node, builder.masked(x, identity(kind, builder.spec(x.node).dtype), axes))
    if kind.startswith("arg"):
        result = builder.to_true(result, layouts.flattened(x.layout[axis] for axis in axes))
    return Padded(result, tuple([own for axis, own in enumerate(x.layout) if axis not in axes]))


def _matmul(builder: Builder, node: Node, a: Padded, b: Padded) -> Padded:
    batch, (a, b) = _agreed(builder, [a, b], [2, 2])
    b = _with_axis(builder, b, -2, a.layout[-1])
    layout = (*batch, a.layout[-2], b.layout[-1])
    if not any(map(varies, a.layout[-1])):
        return Padded(_repeat(builder, node, a, b), layout)
    return Padded(_repeat(builder, node, builder.zeroed(a, [-1]), builder.zeroed(b, [-2])), layout)


def _on_matrices(builder: Builder, node: Node, x: Padded, *others: Padded) -> Padded:
    """A matrix in the padding might be singular, so it becomes a copy of the first real one."""
    shape, batch = builder.spec(x.node).shape, x.layout[:-2]
    if any(map(varies, shape[-2:])):
        raise Unpaddable(f"{node.op.removesuffix('_complete')} of a matrix whose size varies cannot be padded")
    matrices = x.node
    if (mask := builder.valid(x.layout)) is not None:
        matrices = builder.apply("where", mask, x.node, builder.add("view", View.of(shape[-2:]), x.node))
    sides = [builder.conformed(side, (*batch, *side.layout[-2:])) for side in others]
    layout = sides[0].layout if sides else (*batch, (node.spec.shape[-1],))
    return Padded(_repeat(builder, node, matrices, *sides), layout)


def _transform(builder: Builder, node: Node, x: Padded) -> Padded:
    if varies(node.attrs.n):
        raise Unpaddable(f"{node.op} along an axis whose size varies cannot be padded")
    x = _with_axis(builder, x, -1)
    return Padded(_repeat(builder, node, builder.masked(x, 0, [-1])), (*x.layout[:-1], (node.spec.shape[-1],)))


class _Expanding:
    """Builds a layer's expansion through the rules of its ops."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def add(self, op: str, attrs: Any, *operands: Padded) -> Padded:
        return RULES[op](self._builder, Node(op, attrs, (), infer(op, attrs, *map(self.spec, operands))), *operands)

    def number(self, value: Any, dtype: str) -> Padded:
        return Padded(self._builder.true(value, dtype), ())

    def spec(self, node: Padded) -> Spec:
        return self._builder.spec(node.node)


def _expansion(builder: Builder, node: Node, *operands: Padded) -> Padded:
    return expand(_Expanding(builder), node.op, node.attrs, *operands)


def _over_axes(builder: Builder, node: Node, x: Padded) -> Padded:
    if any(varies(node.spec.shape[axis]) for axis in node.attrs.axes):
        return _expansion(builder, node, x)
    return Padded(_repeat(builder, node, x), x.layout)


def _windows(builder: Builder, node: Node, x: Padded, *weights: Padded) -> Padded:
    """Once it is masked, the padding beyond an image is the same as the layer's own."""
    if any(varies(size) for w in weights for size in builder.spec(w.node).shape):
        return _expansion(builder, node, x, *weights)
    rank, shape = len(node.attrs.steps), builder.spec(x.node).shape
    x = builder.conformed(x, (*x.layout[:-rank], *layouts.plain(shape[-rank:])))
    masked = builder.masked(x, identity(getattr(node.attrs, "kind", "sum"), node.spec.dtype), range(-rank, 0))
    layout = list(layouts.plain(node.spec.shape))
    for axis in range(-len(shape), -rank):
        layout[axis] = x.layout[axis] if varies(shape[axis]) else layout[axis]
    return Padded(_repeat(builder, node, masked, *weights), tuple(layout))


def _attention(builder: Builder, node: Node, *operands: Padded) -> Padded:
    """The keys in the padding are hidden, and they and their values are zeros."""
    if varies(builder.spec(operands[0].node).shape[-1]):
        return _expansion(builder, node, *operands)
    batch, (query, key, value, *masks) = _agreed(builder, operands, [2] * len(operands))
    if node.attrs.causal:
        query, key = _with_axis(builder, query, -2), _with_axis(builder, key, -2)
    scores = (query.layout[-2], key.layout[-2])
    value = _with_axis(builder, value, -2, scores[1])
    for number, mask in enumerate(masks):
        own = [theirs if math.prod(factors) != 1 else factors for factors, theirs in zip(mask.layout[-2:], scores)]
        masks[number] = builder.conformed(mask, (*mask.layout[:-2], *own))
    layout = (*batch, scores[0], value.layout[-1])
    if (real := builder.valid(scores, [-1])) is None:
        return Padded(_repeat(builder, node, query, key, value, *masks), layout)
    for mask in masks:
        dtype = builder.spec(mask.node).dtype
        real = builder.once("where", real, mask.node, builder.number(identity("max", dtype), dtype))
    return Padded(
        _repeat(builder, node, query, builder.zeroed(key, [-2]), builder.zeroed(value, [-2]), real), layout
    )


# For every op but the inputs and scalars, where its result is not empty.
RULES: dict[str, Callable[..., Padded]] = {
    "argsort": _sort,
    "assign": _assign,
    "attention": _attention,
    "concat": _concat,
    "gather": _gather,
    "iota": _iota,
    "matmul": _matmul,
    "reduce": _reduce,
    "scan": _scan,
    "scatter": _scatter,
    "searchsorted": _searchsorted,
    "sort": _sort,
    "view": _view,
    **dict.fromkeys(["solve", *DECOMPOSITIONS], _on_matrices),
    **dict.fromkeys(TRANSFORMS, _transform),
    **dict.fromkeys(["convolve", "pool"], _windows),
    **dict.fromkeys(["normalise", "softmax"], _over_axes),
    **dict.fromkeys(["cast", "gelu", *ELEMENTWISE], _elementwise),
}
