"""Each op's rule. Most ops treat each token alone, and run on all rows as they would on one."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import COMPLEX, INTEGERS, SIGNED, Spec
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.expansions import expand
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.layers import Attention
from tensorbroker_protocol.ops.routines import TRANSFORMS
from tensorbroker_protocol.ops.rules import Along, Product, Reduction, infer
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import Size
from tensorbroker_worker.compiler.packing import attention, indexing, masks, pairs
from tensorbroker_worker.compiler.packing.builder import INDEX, Builder, Level, Ref, Unpackable
from tensorbroker_worker.compiler.packing.values import (
    Axis,
    Role,
    Sizes,
    Value,
    agreed,
    checked,
    constant_axes,
    constant_shape,
    dense,
    is_constant,
    is_tokens,
    path_of,
    rows_of,
)

# A product that sums over tokens stores its terms, which are this many times its larger factor at most.
_MOST_POOLS = 16


class Context(NamedTuple):
    builder: Builder
    sizes: Sizes


def _squeezed(x: Value, shape: Sequence[int]) -> Ref:
    """Without the axes at which the result, whose rows have this shape, has size 1."""
    own = x.widened(len(shape)).view
    kept = [axis for axis, size in enumerate(shape) if size > 1]
    while kept and not x.ref.level and own.shape[kept[0]] == 1:
        del kept[0]
    return x.ref.builder.viewed(x.ref, own.permuted(kept))


def _elementwise(context: Context, node: Node, *operands: Value) -> Value:
    builder, axes = context.builder, agreed(operands)
    if len(rows_of(axes)) > 1 or any(type(x.source) is not Ref for x in operands):
        axes = pairs.with_roles(axes)
        return pairs.as_value(pairs.term(node.op, node.attrs, *[pairs.as_pairs(x, axes) for x in operands]), axes)
    refs = [_squeezed(x, constant_shape(axes)) for x in operands]
    if node.op == "pow" and node.spec.dtype in SIGNED:  # which fails on a negative exponent
        refs[1] = _zero_in_padding(refs[1])
    return dense(builder.apply(node.op, *refs, attrs=node.attrs), axes)


def _zero_in_padding(x: Ref) -> Ref:
    builder = x.builder
    if x.level == Level.SHARED or builder.decodes:  # whose rows of padding are proper tokens
        return x
    return builder.apply("where", builder.reshaped(builder.is_real(x.level), (1,) * len(x.row_shape)), x, 0)


def _mapped(node: Node, operands: Sequence[Value], own: Sequence[int], axes: Sequence[Axis]) -> Value:
    """An op that repeats itself over leading axes. The result has those, and then `axes`."""
    batch, builder = agreed(operands, own), operands[0].ref.builder
    level = max(x.ref.level for x in operands)
    refs = [
        x.widened(len(batch) + count).stored(level) if x.ref.level or node.op == "searchsorted" else x.stored()
        for x, count in zip(operands, own)
    ]
    if node.op == "gather":
        refs[1] = _zero_in_padding(refs[1])
    return dense(builder.add(node.op, node.attrs, *refs), _one_row_each((*batch, *axes)))


def _one_row_each(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    if len(rows_of(axes)) > 1:
        raise Unpackable("gives a value for each pair of tokens")
    return checked(axes)


def _on_last_axes(context: Context, node: Node, *operands: Value) -> Value:
    rank = len(node.attrs.steps) if node.op in ("convolve", "pool") else 1
    own = [rank + 1, rank + 2] if node.op == "convolve" else [rank] * len(operands)
    if not all(is_constant(*x.axes[-count:]) for x, count in zip(operands, own)):
        raise _along_tokens()
    return _mapped(node, operands, own, constant_axes(node.spec.shape[-own[0] :]))


def _along_tokens() -> Unpackable:
    return Unpackable("runs along the tokens or the texts")


def _iota(context: Context, node: Node) -> Value:
    axes = context.sizes.axes(node.spec.shape, Role.ROW)
    digits = tuple([digit for axis in _one_row_each(axes) for digit in axis])
    return dense(context.builder.cast(indexing.raveled(context.builder, digits), node.spec.dtype), axes)


def _view(context: Context, node: Node, x: Value) -> Value:
    return indexing.viewed(context.sizes, node.attrs, x)


def _assign(context: Context, node: Node, base: Value, value: Value) -> Value:
    builder, base = context.builder, base.spread()
    axes, view, picks, reverses = path_of(context.sizes, node.attrs, base)
    if picks or reverses:
        raise Unpackable("writes to some of the tokens or texts, or to them in reverse")
    agreed([dense(base.ref, axes), value])
    level = max(base.ref.level, value.ref.level)
    target, written = base.stored(level), builder.reshaped(value.stored(level), view.shape)
    return dense(builder.add("assign", builder.of_each_row(target, view), target, written), base.axes)


def _concat(context: Context, node: Node, *operands: Value) -> Value:
    axis = node.attrs.axis
    if not is_constant(*[x.axes[axis] for x in operands]):
        raise _along_tokens()
    axes = list(
        agreed(
            [
                x._replace(axes=(*x.axes[:axis], (), *x.axes[axis + 1 :]), view=x.view.sliced(axis, 0, 1))
                for x in operands
            ]
        )
    )
    (axes[axis],) = constant_axes([node.spec.shape[axis]])
    level = max(x.ref.level for x in operands)
    joined = context.builder.add("concat", Along(axis + bool(level)), *[x.stored(level) for x in operands])
    return dense(joined, _one_row_each(axes))


def _gather(context: Context, node: Node, x: Value, indices: Value) -> Value:
    builder, (along, width) = context.builder, x.view.shape[-2:]
    batch = agreed([x, indices], [2, 1])
    axes = _one_row_each((*batch, indices.axes[-1], x.axes[-1]))
    if is_constant(x.axes[-2]) and (x.ref.level or x.view.size > along * width):
        return _mapped(node, [x, indices], [2, 1], axes[-2:])
    shape = constant_shape(axes[:-1])
    chosen = builder.flat(builder.viewed(indices.ref, indices.view.broadcast(shape)))
    if is_constant(x.axes[-2]):
        return dense(builder.gathered(builder.reshaped(x.stored(), (along, width)), _zero_in_padding(chosen)), axes)
    if len(rows_of(x.axes)) > len(rows_of(x.axes[-2:-1])):
        raise Unpackable("gives a value for each pair of tokens")
    size = builder.cast(indexing.size_of_all(builder, x.axes[-2]), chosen.spec.dtype)
    counted = builder.apply("where", chosen < 0, chosen + size, chosen)
    zeros = builder.failing_where(builder.apply("bitwise_invert", (counted >= 0) & (counted < size)))
    outer = None
    if (count := prod(x.view.shape[:-2])) > 1:
        numbers = View.of((*x.view.shape[:-2], 1)).broadcast(shape)
        outer = builder.flat(builder.viewed(builder.add("iota", Spec(INDEX, (count,))), numbers))
    return dense(indexing.taken(x.stored(), x.axes[-2], width, builder.cast(counted, INDEX) + zeros, outer), axes)


def _scan(context: Context, node: Node, x: Value) -> Value:
    builder, (kind, axis) = context.builder, node.attrs
    if is_constant(x.axes[axis]):
        return dense(builder.add("scan", node.attrs._replace(axis=axis + bool(x.ref.level)), x.stored()), x.axes)
    # The sums run through all texts, and each text takes off what came before it. Floats would lose bits by that.
    if kind != "sum" or node.spec.dtype not in INTEGERS or not is_tokens(x.axes[axis]):
        raise _along_tokens()
    x = x.spread()
    earlier = builder.sums_before(own := builder.flat(x.ref))
    first = builder.clipped(builder.start(Level.TEXT), builder.rows(Level.TOKEN))
    return dense(earlier + own - builder.gathered(earlier, first), x.axes)


def _reduce(context: Context, node: Node, x: Value) -> Value:
    builder, (kind, axes) = context.builder, node.attrs
    left = tuple([own for axis, own in enumerate(x.axes) if axis not in axes])
    if type(x.source) is not Ref:
        term = pairs.over_keys("reduce", kind, x, axes)
        if node.spec.dtype != "bool" or kind not in ("sum", "max") or term.heads:
            return pairs.as_value(term, left)
        return pairs.as_value(term, left)._replace(source=masks.sees_any(builder, term.operands[0]))
    levels = sorted([digit.level for axis in axes for digit in x.axes[axis] if digit.level], reverse=True)
    if levels and kind.startswith("arg"):
        return dense(_found(kind, x, axes), left)
    if levels and (rows_of(left) or levels.count(Level.TOKEN) > 1 or node.spec.dtype in COMPLEX):
        raise _along_tokens()
    result = x.stored()
    if not levels or any(x.view.shape[axis] > 1 for axis in axes):
        result = builder.add("reduce", Reduction(kind, tuple([axis + bool(result.level) for axis in axes])), result)
    # Two steps would round twice.
    result = builder.cast(result, "float32") if node.spec.dtype == "float16" and levels else result
    for level in levels:
        result = builder.reduced(kind, builder.lifted(result, level))
    return dense(builder.cast(result, node.spec.dtype), left)


def _found(kind: str, x: Value, axes: Sequence[int]) -> Ref:
    """The position of each text's first extreme, or of its first NaN."""
    if len(axes) > 1 or not is_tokens(x.axes[axes[0]]):
        raise _along_tokens()
    builder = x.ref.builder
    rows = builder.flat(x.spread().ref)
    is_extreme = builder.apply("equal", rows, builder.reduced(kind.removeprefix("arg"), rows))
    is_found = builder.apply("bitwise_or", is_extreme, builder.apply("isnan", rows))
    return builder.cast(builder.reduced("min", builder.apply("where", is_found, builder.positions, 2**30)), "int64")


def _matmul(context: Context, node: Node, a: Value, b: Value) -> Value:
    builder, precision = context.builder, Product(*node.attrs).precision
    if type(a.source) is not Ref and attention.is_over_tokens(b):
        return attention.weighted(a, b, precision)
    if not is_constant(a.axes[-1]):
        if min(a.view.shape[-2], b.view.shape[-1]) > _MOST_POOLS or rows_of([a.axes[-2], b.axes[-1]]):
            raise _along_tokens()
        rank = len(node.spec.shape) + 1
        a, b = a.widened(len(a.axes) + 1, len(a.axes)), b.widened(len(b.axes) + 1, len(b.axes) - 2)
        if node.spec.dtype == "float16":  # whose products are summed in float32
            a, b = (x._replace(source=builder.cast(x.ref, "float32")) for x in (a, b))
        terms = _elementwise(context, node._replace(op="multiply", attrs=()), a, b)
        return _reduce(context, node._replace(attrs=Reduction("sum", (rank - 2,))), terms)
    if rows_of(a.axes[-2:]) and rows_of(b.axes[-1:]) and attention.is_over_tokens(a, _turned(b)):
        return attention.scores(a, _turned(b), precision)
    if b.ref.level and not a.ref.level and a.view.size == prod(a.view.shape[-2:]):
        return _turned(_matmul(context, node, _turned(b), _turned(a)))
    axes = (a.axes[-2], b.axes[-1])
    if b.ref.level or b.view.size > prod(b.view.shape[-2:]):
        return _mapped(node, [a, b], [2, 2], axes)
    # A weight's product with all rows is one product of matrices.
    depth, width = b.view.shape[-2:]
    count = a.view.size // depth
    rows = builder.reshaped(a.stored(), (depth,) if count == 1 and a.ref.level else (count, depth))
    product = builder.add("matmul", node.attrs, rows, builder.reshaped(b.stored(), (depth, width)))
    return dense(product, _one_row_each((*agreed([a, b], [2, 2]), *axes)))


def _turned(x: Value) -> Value:
    return x.permuted((*range(len(x.axes) - 2), -1, -2))


class _Expanding:
    """Builds a layer's expansion through the rules of its ops."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def add(self, op: str, attrs: Any, *operands: tuple[Value, Spec]) -> tuple[Value, Spec]:
        spec = infer(op, attrs, *[spec for _, spec in operands])
        return rewritten(self._context, Node(op, attrs, (), spec), [x for x, _ in operands]), spec

    def number(self, value: Any, dtype: str) -> tuple[Value, Spec]:
        builder = self._context.builder
        if type(value) is not Size:
            return dense(builder.number(value, dtype), ()), Spec(dtype, ())
        count = indexing.size_of_all(builder, self._context.sizes.counted(value).axis(Role.ROW))
        return dense(builder.cast(count, dtype), ()), Spec(dtype, ())

    def spec(self, node: tuple[Value, Spec]) -> Spec:
        return node[1]


def _expansion(context: Context, node: Node, *operands: Value) -> Value:
    specs = [Spec(x.ref.spec.dtype, context.sizes.shape(x.axes)) for x in operands]
    return expand(_Expanding(context), node.op, node.attrs, *zip(operands, specs))[0]


def _over_axes(context: Context, node: Node, x: Value) -> Value:
    axes = node.attrs.axes
    if node.op == "softmax" and type(x.source) is not Ref:
        return pairs.as_value(pairs.over_keys("softmax", node.attrs.log, x, axes), x.axes)
    if not is_constant(*[x.axes[axis] for axis in axes]):
        return _expansion(context, node, x)
    kept = [axis for axis, size in enumerate(x.view.shape) if size > 1 or axis in axes]
    rows = context.builder.viewed(x.ref, x.view.permuted(kept))
    moved = tuple([kept.index(axis) + bool(rows.level) for axis in axes])
    return dense(context.builder.add(node.op, node.attrs._replace(axes=moved), rows), x.axes)


def _attention(context: Context, node: Node, *operands: Value) -> Value:
    if attention.is_over_tokens(*operands[:3]):
        return attention.layer(Attention(*node.attrs), *operands)
    if all(is_constant(*x.axes[-2:]) for x in operands):
        return _mapped(node, operands, [2] * len(operands), constant_axes(node.spec.shape[-2:]))
    return _expansion(context, node, *operands)


# For ops of which an operand or the result has a size that varies, or differs between calls.
RULES: dict[str, Callable[..., Value]] = {
    "assign": _assign,
    "attention": _attention,
    "concat": _concat,
    "gather": _gather,
    "iota": _iota,
    "matmul": _matmul,
    "reduce": _reduce,
    "scan": _scan,
    "view": _view,
    **dict.fromkeys(["argsort", "convolve", "pool", "searchsorted", "sort", *TRANSFORMS], _on_last_axes),
    **dict.fromkeys(["normalise", "softmax"], _over_axes),
    **dict.fromkeys(["cast", "gelu", *ELEMENTWISE], _elementwise),
}


def rewritten(context: Context, node: Node, operands: Sequence[Value]) -> Value:
    is_shared = all(type(x.source) is Ref and not x.source.level and is_constant(*x.axes) for x in operands)
    sizes = (*node.spec.shape, *((*node.attrs.strides, node.attrs.offset) if node.op in ("view", "assign") else ()))
    if is_shared and Size not in map(type, sizes):
        # Engines know a weight by the ops that it passes through, so those stay as they are.
        refs = [x.stored() for x in operands]
        return dense(context.builder.add(node.op, node.attrs, *refs), constant_axes(node.spec.shape))
    if not node.spec.size:
        raise Unpackable("gives an empty value")
    if node.op not in RULES:
        raise Unpackable("has no rule for packed tokens")
    return RULES[node.op](context, node, *operands)
