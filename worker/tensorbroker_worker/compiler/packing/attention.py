"""Attention over a text's tokens, as a layer or spelt out, becomes one op that takes the texts' boundaries."""

import math
from collections.abc import Callable
from math import prod
from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import REAL_FLOATS, Spec
from tensorbroker_protocol.ops.layers import Attention
from tensorbroker_protocol.ops.rules import Along, Reduction, Target
from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.compiler.packing import masks
from tensorbroker_worker.compiler.packing.builder import INDEX, Builder, Level, Ref, Unpackable
from tensorbroker_worker.compiler.packing.masks import Mask
from tensorbroker_worker.compiler.packing.pairs import (
    Leaf,
    Pairs,
    Scores,
    Term,
    as_pairs,
    as_value,
    heads_of,
    term,
)
from tensorbroker_worker.compiler.packing.values import (
    Axis,
    Digit,
    Role,
    Value,
    agreed,
    constant_shape,
    dense,
    is_constant,
    is_tokens,
    rows_of,
)

# Each plan says how long its texts may be. Until then, this serves for estimates of time.
_USUAL_LENGTH = 128
_WIDEST_HEAD = 256  # that the kernels for a GPU keep in registers
_QUERIES, _KEYS = (Digit(Level.TOKEN, 1, Role.ROW),), (Digit(Level.TOKEN, 1, Role.KEY),)


class _Biased(NamedTuple):
    """Scores, scaled and perhaps capped, plus a bias. Where `kept` is false, the bias takes the score's place."""

    scores: Scores
    scale: float = 1.0
    bias: Pairs | None = None
    kept: Pairs | None = None
    cap: float = 0.0


def is_over_tokens(*operands: Value) -> bool:
    """Is each a matrix with a row of constant size for each token?"""
    return all(is_tokens(x.axes[-2]) and is_constant(x.axes[-1]) and not rows_of(x.axes[:-2]) for x in operands)


def layer(attrs: Attention, query: Value, key: Value, value: Value, mask: Value | None = None) -> Value:
    builder, given = query.ref.builder, [x for x in (query, key, value, mask) if x is not None]
    batch, bias = agreed(given, [2] * len(given)), None
    if mask is not None:
        if rows_of(mask.axes[:-2]):
            raise Unpackable("gives a value for each three tokens")
        bias = as_pairs(mask, (*batch, _QUERIES, _KEYS))
    scores = Scores(_heads(query, batch), _heads(key, batch), attrs.precision)
    if bias is not None and bias.dtype == "bool":
        bias = term("where", (), bias, *[_number(builder, n, query.ref.spec.dtype) for n in (0, -math.inf)])
    return _attend(_Biased(scores, attrs.scale, bias), value, batch, attrs.causal, is_spelt_out=False)


def scores(query: Value, key: Value, precision: str) -> Value:
    batch = agreed([query, key], [2, 2])
    return as_value(Scores(_heads(query, batch), _heads(key, batch), precision), (*batch, _QUERIES, _KEYS))


def weighted(weights: Value, value: Value, precision: str) -> Value:
    """The product that ends an attention which is spelt out."""
    batch = agreed([weights, value], [2, 2])
    pairs, builder = as_pairs(weights, (*batch, _QUERIES, _KEYS)), value.ref.builder
    if weights.axes[-2:] != (_QUERIES, _KEYS) or heads_of(pairs) != prod(constant_shape(batch)):
        raise _not_attention()
    pairs, zeroed = _before_zeros(builder, _uncast(builder, pairs))
    biased = _biased(builder, _before_softmax(_uncast(builder, pairs)))
    if biased.scores.precision != precision:
        biased = biased._replace(scores=biased.scores._replace(precision="highest"))
    result = _attend(biased, value, batch, causal=False, is_spelt_out=True)
    return result if zeroed is None else result._replace(source=_by_group(zeroed(result.ref), 0, result.ref))


def _uncast(builder: Builder, pairs: Pairs) -> Pairs:
    """A decoder in float16 rounds its scores and weights, which a kernel has no need to."""
    while builder.decodes and type(pairs) is Term and pairs.op == "cast" and pairs.dtype in REAL_FLOATS:
        pairs = pairs.operands[0]
    return pairs


def _before_zeros(builder: Builder, weights: Pairs) -> tuple[Pairs, Callable[[Ref], Ref] | None]:
    """Weights that a program sets to zero for a query that sees no key, and where in their result it does so."""
    match weights:
        case Term("where", _, (Term("isnan", _, (tested,)), zero, own)) if tested == own and _is_zero(
            builder, zero
        ):
            # Checked operands are finite, so a result is NaN only where its weights are.
            # A decoder's query always sees itself.
            return own, None if builder.decodes else lambda result: builder.apply("isnan", builder.flat(result))
        case Term("where", _, (Leaf(sees, role), own, zero)) if role != Role.KEY and _is_zero(builder, zero):
            return own, lambda _: builder.apply("bitwise_invert", sees)
        case Term("where", _, (is_blind, _, own)) if builder.decodes and masks.is_only_for_blind(builder, is_blind):
            return own, None
    return weights, None


def _is_zero(builder: Builder, pairs: Pairs) -> bool:
    return not heads_of(pairs) and masks.constant(builder, pairs) == 0


def _before_softmax(weights: Pairs) -> Pairs:
    """The scores of a softmax that is a layer, or that is written as exp(s - max(s)) over its sum."""
    match weights:
        case Term("softmax", False, (scores,)):
            return scores
        case Term("divide", _, (powers, Term("reduce", "sum", (added,)))) | Term(
            "multiply", _, (powers, Term("reciprocal", _, (Term("reduce", "sum", (added,)),)))
        ) if powers == added:
            match powers:
                case Term("exp", _, (Term("subtract", _, (scores, Term("reduce", "max", (topped,)))),)):
                    if scores == topped:
                        return scores
    raise _not_attention()


def _biased(builder: Builder, pairs: Pairs) -> _Biased:
    """Separate the products from what is done to them. The bias is the same expression with zeros for products."""
    if type(pairs := _uncast(builder, pairs)) is Scores:
        return _Biased(pairs)
    places = [n for n, x in enumerate(pairs.operands) if heads_of(x)] if type(pairs) is Term else []
    if type(pairs) is not Term or len(places) != 1:
        raise _not_attention()
    op, (place,), operands = pairs.op, places, list(pairs.operands)
    inner = _biased(builder, operands[place])
    if op == "tanh" and inner.bias is None and not inner.cap:
        return inner._replace(cap=1.0)
    operands[place] = (
        _as_dtype(inner.bias, operands[place].dtype) if inner.bias else _number(builder, 0, pairs.dtype)
    )
    if op == "multiply" or (op, place) == ("divide", 0):
        factor = masks.constant(builder, operands[1 - place])
        if not 0 < factor < math.inf:
            raise _not_attention()
        scale, cap = (x * factor if op == "multiply" else x / factor for x in (inner.scale, inner.cap))
        return inner._replace(scale=scale, cap=cap, bias=inner.bias and term(op, (), *operands))
    is_floor = op == "maximum" and masks.is_floor(builder, operands[1 - place])
    if op == "add" or (op, place) == ("subtract", 0) or is_floor:
        return inner._replace(bias=term(op, (), *operands))
    if op == "where" and place:
        own = operands[0] if place == 1 else term("bitwise_invert", (), operands[0])
        kept = own if inner.kept is None else term("bitwise_and", (), inner.kept, own)
        return inner._replace(bias=term(op, (), *operands), kept=kept)
    raise _not_attention()


def _as_dtype(pairs: Pairs, dtype: str) -> Pairs:
    return pairs if pairs.dtype == dtype else term("cast", Target(dtype), pairs)


def _attend(biased: _Biased, value: Value, batch: tuple[Axis, ...], causal: bool, is_spelt_out: bool) -> Value:
    (query, key, precision), scale, bias, kept, cap = biased
    builder, dtype, values = query.builder, query.spec.dtype, _heads(value, batch)
    if dtype not in ("float32", "float64"):
        raise Unpackable(f"is part of an attention in {dtype}")
    if max(query.row_shape[1], values.row_shape[1]) > _WIDEST_HEAD:
        raise Unpackable(f"is part of an attention whose heads are wider than {_WIDEST_HEAD}")
    mask = Mask(after=0) if causal else Mask()
    of_keys = None if bias is None or builder.decodes else masks.key_bias(builder, bias)
    if bias is not None and of_keys is None:
        mask = masks.windowed(builder, bias, kept, dtype, causal, gives_nan=is_spelt_out)
    elif of_keys is not None:
        of_keys = builder.lifted(builder.flat(of_keys), Level.TOKEN)
        if kept is not None and (is_kept := masks.key_bias(builder, kept)) is not None:
            key = _by_group(builder.apply("bitwise_invert", is_kept), 0, key)
        if is_spelt_out:
            is_blind = builder.apply("equal", builder.reduced("max", of_keys), -math.inf)
            of_keys = builder.apply("where", is_blind, math.nan, of_keys)
        mask = mask._replace(bias=of_keys)
    if (is_spelt_out or mask.needs_moderate_scores) and not builder.decodes:
        zeros = builder.cast(builder.failing_where(_is_extreme(query, key, values, scale)), dtype)
        mask = mask._replace(bias=zeros if mask.bias is None else mask.bias + zeros)
    biases = [] if mask.bias is None else [builder.flat(builder.lifted(mask.bias, Level.TOKEN))]
    attrs = PackedAttention(scale, _USUAL_LENGTH, mask.before, mask.after, precision, cap)
    if biases and biases[0].row_shape != (1,):
        result = _group_by_group(attrs, query, key, values, *biases)
    else:
        starts, biases = builder.boundaries(Level.TEXT), [builder.reshaped(x, ()) for x in biases]
        shared = [_unrepeated(x) for x in (key, values)]
        shared = shared if shared[0].row_shape[0] == shared[1].row_shape[0] else [key, values]
        result = builder.add("packed_attention", attrs, query, *shared, starts, starts, *biases)
    if mask.blind is not None:
        mean = builder.apply(
            "divide", builder.flat(builder.reduced("sum", values)), builder.cast(builder.size(Level.TEXT), dtype)
        )
        result = _by_group(mask.blind, math.nan if mask.gives_nan else mean, result)
    axes = [tuple([digit._replace(role=Role.ROW) if digit.level else digit for digit in axis]) for axis in batch]
    return dense(result, (*axes, _QUERIES, value.axes[-1]))


def _is_extreme(query: Ref, key: Ref, value: Ref, scale: float) -> Ref:
    """Has a token NaN, or numbers whose scores may be huge? Only then can the op differ from plain ops."""
    builder, bound = query.builder, math.sqrt(masks.MODERATE / (abs(scale) or 1) / query.row_shape[1])
    fits = [builder.apply("abs", builder.flat(x)) < bound for x in (query, key)]
    fits.append(builder.apply("isfinite", builder.flat(value)))
    queries, keys, values = (builder.add("reduce", Reduction("min", (1,)), x) for x in fits)
    return builder.apply("bitwise_invert", builder.flat(queries & keys & values))


def _by_group(condition: Ref, chosen: Ref | float, x: Ref) -> Ref:
    """x, but for the groups of heads in which a condition holds."""
    builder, groups = x.builder, prod(condition.row_shape)
    shape = (groups, prod(x.row_shape) // groups)
    operands = [builder.reshaped(y, shape) if isinstance(y, Ref) else y for y in (chosen, x)]
    return builder.reshaped(
        builder.apply("where", builder.reshaped(condition, (groups, 1)), *operands), x.row_shape
    )


def _group_by_group(attrs: PackedAttention, query: Ref, key: Ref, value: Ref, bias: Ref) -> Ref:
    """Each group of heads has a mask of its own, as in a batch of fixed size. So each is made a segment.

    A text's rows go from the order (token, group) to (group, token), and the result's go back.
    """
    builder, (groups,) = bias.builder, bias.row_shape
    rows, numbers = builder.rows(Level.TOKEN) * groups, builder.add("iota", Spec(INDEX, (groups,)))
    first, length = builder.start(Level.TEXT) * groups, builder.size(Level.TEXT)
    place = builder.positions * groups + numbers
    sources = builder.clipped(first + place % length * groups + place // length, rows)

    def regrouped(x: Ref, indices: Ref) -> Ref:
        return builder.gathered(builder.add("view", View.of((rows, x.spec.size // rows)), x), indices)

    def as_segments(x: Ref, *shape: int) -> Ref:
        return builder.add("view", View.of((rows, *shape)), regrouped(x, sources))

    starts = builder.apply("minimum", first + numbers * length, builder.stop(Level.TEXT) * groups)
    last = builder.add("view", View((1,), (1,), builder.rows(Level.TEXT)), builder.boundaries(Level.TEXT)) * groups
    flat = builder.add("view", View.of((starts.spec.size,)), starts, level=Level.SHARED)
    boundaries = builder.add("concat", Along(0), flat, last)
    operands = [as_segments(x, x.row_shape[0] // groups, x.row_shape[1]) for x in (query, key, value)]
    result = builder.add("packed_attention", attrs, *operands, boundaries, boundaries, as_segments(bias))
    targets = builder.clipped(first + numbers * length + builder.positions, rows)
    return builder.reshaped(regrouped(result, targets), value.row_shape)


def _unrepeated(x: Ref) -> Ref:
    """Keys or values that a program repeats for each head of a group, with one row for each group."""
    builder, (heads, width), whole = x.builder, x.row_shape, x
    if x.row_view is not None and x.row_view.covers(prod(x.operands[0].row_shape)):
        whole = x.operands[0]
    if whole.op in ("cast", "multiply") and len(rows := [y for y in whole.operands if y.spec.shape]) == 1:
        inner = _unrepeated(repeated := builder.reshaped(rows[0], x.row_shape))
        operands = [inner if y.spec.shape else y for y in whole.operands]
        return x if inner is repeated else builder.add(whole.op, whole.attrs, *operands)
    view = whole.row_view or View.of(whole.row_shape)
    for axis, (size, stride) in enumerate(zip(view.shape, view.strides)):
        if size > 1 and not stride and prod(view.shape[axis + 1 :]) == width:
            return builder.reshaped(
                builder.viewed(whole.operands[0], view.sliced(axis, 0, 1)), (heads // size, width)
            )
    return x


def _heads(x: Value, batch: tuple[Axis, ...]) -> Ref:
    """Rows of (heads, width). All constant axes of the batch count as heads."""
    builder, shape = x.ref.builder, constant_shape(batch)
    spread = builder.viewed(x.ref, x.view.broadcast((*shape, 1, x.view.shape[-1])))
    return builder.lifted(builder.reshaped(spread, (prod(shape), x.view.shape[-1])), Level.TOKEN)


def _number(builder: Builder, value: float, dtype: str) -> Leaf:
    return Leaf(builder.number(value, dtype), Role.BROADCAST)


def _not_attention() -> Unpackable:
    return Unpackable("mixes tokens by weights that are not a softmax of scaled and masked products")
