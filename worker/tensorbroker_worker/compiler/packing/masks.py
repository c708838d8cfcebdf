"""Turns a mask for each pair of tokens into a window and a bias for each key.

Exports spell masks in many ways, so none is matched as a pattern. The mask is computed instead, with NumPy, for
every case that it can tell apart: each distance from query to key, each value of one flag of the key, and whether
the query is blind, which means that it sees no key. A mask that depends on anything else has no rule.
"""

import math
from functools import cached_property, reduce
from operator import and_
from typing import Any, NamedTuple

import numpy as np

from tensorbroker_protocol.messages.compute import MAX_CONTEXT
from tensorbroker_protocol.ops.dtypes import INTEGERS, Array
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.segments import UNLIMITED
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.compiler.packing.builder import INDEX, Builder, Level, Ref, Unpackable
from tensorbroker_worker.compiler.packing.pairs import Leaf, Pairs, Term
from tensorbroker_worker.compiler.packing.values import Role

LONGEST = 2**17  # tokens in a text. Masks are not examined beyond this, but for a decoder's
# A key with such a bias has no weight beside a visible one, if scores and visible keys' biases are `MODERATE`.
_HIDDEN = -1e9
MODERATE = 1e8
_MEANT_TO_HIDE = -1e4  # as in exports of float16, and in GPT-2's
# Such a bias swallows its score in rounding.
_SWALLOWING = -1e30
_FLAGS = np.array([False, True]).reshape(1, 2, 1)
_EXACT = frozenset({"int32", "int64", "float32", "float64"})  # these hold every position
_ORDERS = frozenset({"less", "less_equal", "greater", "greater_equal"})


class Mask(NamedTuple):
    before: int = UNLIMITED
    after: int = UNLIMITED
    bias: Ref | None = None
    # For the queries that see no key, where the op's zeros are not the program's result.
    blind: Ref | None = None
    gives_nan: bool = False  # or else the mean of all values
    needs_moderate_scores: bool = False


class _Linear(NamedTuple):
    """A sum of multiples of the query's position and the key's, and a constant."""

    query: int
    key: int
    constant: int
    dtype: str


def _unknown() -> Unpackable:
    return Unpackable(
        "has a mask that is neither causal, a window nor one flag for each key, or a bias such as ALiBi"
    )


def key_bias(builder: Builder, pairs: Pairs) -> Ref | None:
    """A mask that is the same for all queries. None for any other."""
    if type(pairs) is Leaf:
        return None if pairs.role == Role.ROW else pairs.ref
    if type(pairs) is not Term or pairs.op in ("softmax", "reduce"):
        return None
    operands = [ref for x in pairs.operands if (ref := key_bias(builder, x)) is not None]
    if len(operands) < len(pairs.operands):
        return None
    return builder.apply(pairs.op, *[_regrouped(x, pairs.groups) for x in operands], attrs=pairs.attrs)


def _regrouped(x: Ref, groups: int) -> Ref:
    count = math.prod(x.row_shape)
    return x if count == 1 else x.builder.flat(x.builder.viewed(x, View((count, groups // count), (1, 0), 0)))


def sees_any(builder: Builder, pairs: Pairs) -> Ref:
    """For each query, is this true of any key? It must be a window and conditions on the key."""
    unread, conditions, band = [pairs], [builder.number(True, "bool")], np.array(True)
    cases = _Cases(builder)
    while unread:
        if (of_keys := key_bias(builder, part := unread.pop())) is not None:
            conditions.append(_regrouped(of_keys, pairs.groups))
        elif type(part) is Term and part.op == "bitwise_and":
            unread += part.operands
        else:
            band = band & cases.table(part)
    table = np.broadcast_to(np.where(band, 0, -np.inf), (len(cases.distances), 2, 1))[..., 0]
    window, values = cases.window(table)
    if values[0] != values[1]:
        raise _unknown()
    blind = _blind(builder, reduce(and_, conditions), *cases.reach(window))
    return builder.apply("bitwise_invert", _regrouped(blind, pairs.groups))


def constant(builder: Builder, pairs: Pairs) -> float:
    try:
        table = _Cases(builder).table(pairs)
    except Unpackable:
        table = None
    if table is None or table.size > 1:
        raise Unpackable("scales attention's scores by a value that is not a constant")
    return float(table.item())


def is_floor(builder: Builder, pairs: Pairs) -> bool:
    """Is this a number that only a hidden key's score can fall to? Models keep a sum of masks finite with one."""
    return constant(builder, pairs) <= (_MEANT_TO_HIDE if builder.decodes else _SWALLOWING)


def is_only_for_blind(builder: Builder, condition: Pairs) -> bool:
    """Is it false for each query that sees a key?"""
    if (key := ("blind", condition)) not in builder.masks:
        builder.masks[key] = not np.atleast_1d(_Cases(builder).table(condition))[..., 0].any()
    return bool(builder.masks[key])


def windowed(builder: Builder, bias: Pairs, kept: Pairs | None, dtype: str, causal: bool, gives_nan: bool) -> Mask:
    """`kept` says where the bias is added to the score, and elsewhere it takes the score's place.

    With `gives_nan`, a row of -inf gives NaN, as in a softmax.
    """
    if (key := (bias, kept, dtype, causal, gives_nan)) not in builder.masks:
        builder.masks[key] = _windowed(builder, *key)
    mask: Mask = builder.masks[key]
    return mask


def _windowed(builder: Builder, bias: Pairs, kept: Pairs | None, dtype: str, causal: bool, gives_nan: bool) -> Mask:
    try:
        (cases := _Cases(builder)).table(bias)
    except Unpackable:  # a mask may read its integers both as numbers and through a bool
        cases = _Cases(builder, flags_integers=True)
    table, replaces = cases.table(bias), np.array(False) if kept is None else ~cases.table(kept)
    table = np.where(cases.distances > 0, -np.inf, table) if causal else table
    table, replaces = (np.broadcast_to(x, (len(cases.distances), 2, 2)) for x in (table, replaces))
    window, values = cases.window(table[..., 0])
    if np.any(replaces[..., 0] & (table[..., 0] > cases.hidden)):
        raise Unpackable("replaces scores by a number that does not hide them")
    before, after = cases.reach(window)
    if builder.decodes and cases.flag is None:
        return Mask(before, after)  # a bias that all keys share changes no weight
    mask = Mask(before, after, needs_moderate_scores=bool(np.any((table > _SWALLOWING) & (table <= _HIDDEN))))
    if cases.flag is None or values[0] == values[1]:
        return mask._replace(bias=builder.number(values[0], dtype) if values[0] else None)
    flag = builder.cast(cases.flag, "bool")
    bias_of_keys = builder.apply("where", flag, builder.number(values[1], dtype), values[0])
    unserved = []  # the conditions under which the tables do not say what the program gives
    if flag is not cases.flag:
        unserved.append(builder.apply("not_equal", builder.cast(flag, cases.flag.spec.dtype), cases.flag))
    if np.isneginf(values).any():
        visible = flag if values[1] > values[0] else builder.apply("bitwise_invert", flag)
        blind = _blind(builder, visible, before, after)
        # A blind query's row has only these cases. If they all give one score, its weights are all equal.
        hidden = ~(window[:, None] & np.isfinite(values))
        row, is_replaced = table[..., 1][hidden], replaces[..., 1][hidden]
        is_even = row.min() == row.max() and (is_replaced.all() or row[0] <= _SWALLOWING)
        if cases.is_blind_unknown or not (is_even or np.isnan(row).all()):
            unserved.append(blind)
        elif gives_nan or not np.isneginf(row[0]):
            mask = mask._replace(blind=blind, gives_nan=not np.isfinite(row[0]))
    for condition in unserved:
        bias_of_keys = bias_of_keys + builder.cast(builder.failing_where(condition), dtype)
    if mask.blind is not None and before == after == UNLIMITED:
        # All of a text's queries are blind or none is, so the bias can say it once for all layers.
        bias_of_keys = builder.apply("where", mask.blind, math.nan if mask.gives_nan else _SWALLOWING, bias_of_keys)
        mask = mask._replace(blind=None)
    return mask._replace(bias=bias_of_keys)


def _blind(builder: Builder, visible: Ref, before: int, after: int) -> Ref:
    """Does a query have no visible key in its window?"""
    visible = builder.lifted(builder.flat(visible), Level.TOKEN)
    if before == after == UNLIMITED:
        return builder.apply("bitwise_invert", builder.reduced("max", visible))
    counts, tokens = builder.cast(visible, INDEX), builder.counted(Level.TOKEN)
    earlier, rows = builder.sums_before(counts), builder.rows(Level.TOKEN)
    first = builder.clipped(builder.apply("maximum", tokens - before, builder.start(Level.TEXT)), rows)
    last = builder.clipped(builder.apply("minimum", tokens + after, builder.stop(Level.TEXT) - 1), rows)
    return builder.apply("equal", builder.gathered(earlier, first), builder.gathered(earlier + counts, last))


class _Cases:
    """Tables have the axes (distance, flag, is blind), each of which may have size 1."""

    def __init__(self, builder: Builder, flags_integers: bool = False) -> None:
        """With `flags_integers`, a bool that is made from integers is not itself the flag."""
        self.longest = MAX_CONTEXT if builder.decodes else LONGEST
        self.hidden = _MEANT_TO_HIDE if builder.decodes else _HIDDEN
        self.flag: Ref | None = None
        self.is_blind_unknown = False  # does a blind query's row depend on more than the tables tell?
        self._builder = builder
        self._flags_integers = flags_integers
        self._visible: Array | None = None
        self._known: dict[tuple[Any, ...], Array | _Linear] = {}

    @cached_property
    def distances(self) -> Array:
        return np.arange(-self.longest, self.longest + 1, dtype=INDEX).reshape(-1, 1, 1)

    def table(self, pairs: Pairs) -> Array:
        return self._tabulated(self._of(pairs))

    def reach(self, window: Array) -> tuple[int, int]:
        """How many keys a query sees before its own place, and after it."""
        first, last = map(int, self.distances.ravel()[window][[0, -1]])
        return UNLIMITED if first == -self.longest else -first, UNLIMITED if last == self.longest else last

    def window(self, bias: Array) -> tuple[Array, Array]:
        """Of a table (distance, flag): the distances that are seen, and each flag's bias there or -inf."""
        visible = bias > self.hidden
        window, own = np.asarray(visible.any(1)), np.where(visible, bias, -np.inf)
        seen = np.flatnonzero(window)
        is_band = (
            window[self.longest]
            and len(seen) == seen[-1] - seen[0] + 1
            and (own[window] == own[self.longest]).all()
        )
        # Blindness must mean the same wherever the mask asks about it.
        is_alike = self._visible is None or np.array_equal(visible, self._visible)
        is_clear = np.all((bias <= self.hidden) | (abs(bias) < MODERATE))
        if not (is_band and is_alike and is_clear):
            raise Unpackable("has a mask or a bias of positions that is neither causal nor a window")
        self._visible = visible
        return window, own[self.longest]

    def _of(self, pairs: Pairs) -> Array | _Linear:
        if type(pairs) is Leaf:
            return self._leaf(pairs.ref, pairs.role, True)
        if type(pairs) is not Term or pairs.op == "softmax":
            raise _unknown()
        if (key := (id(pairs),)) not in self._known:
            operands = list(map(self._of, pairs.operands))
            self._known[key] = (
                self._top(pairs, operands[0]) if pairs.op == "reduce" else self._computed(pairs, operands)
            )
        return self._known[key]

    def _top(self, pairs: Term, operand: Array | _Linear) -> Array:
        """The greatest of a query's row."""
        table = self._tabulated(operand)
        if pairs.attrs != "max" or table.dtype.kind != "f" or table.shape[-1:] == (2,):
            raise _unknown()
        bias = np.broadcast_to(table, (len(self.distances), 2, 1))[..., 0]
        _, values = self.window(bias)
        if values.min() not in (values.max(), -np.inf):
            raise _unknown()
        hidden = bias[bias <= self.hidden]
        self.is_blind_unknown |= len(np.unique(hidden)) > 1
        return np.array([[[values.max(), hidden.max(initial=-np.inf)]]], table.dtype)

    def _leaf(self, ref: Ref, role: Role, may_flag: bool) -> Array | _Linear:
        if (key := (ref, role, may_flag)) not in self._known:
            self._known[key] = self._derived(ref, role, may_flag)
        return self._known[key]

    def _derived(self, ref: Ref, role: Role, may_flag: bool) -> Array | _Linear:
        """The flag is the last bool that the key's data is made into, or else integers that must be 0 or 1."""
        builder, dtype = self._builder, ref.spec.dtype
        if ref is builder.positions:
            return _Linear(int(role == Role.ROW), int(role == Role.KEY), 0, INDEX)
        if ref.op == "scalar" and (value := builder.value_of(ref)) is not None:
            return value
        # Below a broadcast, a flag with several elements would no longer line up with the mask's own.
        size = math.prod(ref.row_shape)
        sizes = {math.prod(x.row_shape) for x in ref.operands}
        if ref.op == "view" and (
            ref.operands[0].op == "scalar" or (ref.row_view and (sizes == {1} or ref.row_view.covers(*sizes)))
        ):
            return self._leaf(ref.operands[0], role, may_flag)
        try:
            if (ref.op in ELEMENTWISE or ref.op == "cast") and sizes <= {1, size}:
                goes_on = may_flag and (dtype != "bool" or self._flags_integers)
                return self._computed(ref, [self._leaf(x, role, goes_on) for x in ref.operands])
        except Unpackable:
            if dtype != "bool":
                raise
        flag = builder.flat(ref)
        if not may_flag or role != Role.KEY or dtype not in {"bool", *INTEGERS} or self.flag not in (None, flag):
            raise _unknown()
        self.flag = flag
        return _FLAGS.astype(dtype)

    def _computed(self, node: Term | Ref, operands: list[Array | _Linear]) -> Array | _Linear:
        op = node.op
        if _Linear in map(type, operands) and (result := self._on_positions(op, node.attrs, operands)) is not None:
            return result
        tables = list(map(self._tabulated, operands))
        try:
            with np.errstate(all="ignore"):
                return np.asarray(tables[0].astype(node.attrs.dtype) if op == "cast" else getattr(np, op)(*tables))
        except (AttributeError, ValueError):  # an op that NumPy lacks, or a negative power of an integer
            raise _unknown() from None

    def _on_positions(self, op: str, attrs: Any, operands: list[Array | _Linear]) -> Array | _Linear | None:
        """Arithmetic on positions, until their difference is all that is left."""
        terms = list(map(self._as_linear, operands))
        if None in terms or (a := terms[0]) is None or (b := terms[-1]) is None:
            return None
        if op == "cast" and attrs.dtype in _EXACT:
            return a._replace(dtype=attrs.dtype)
        if op == "negative":
            op, a = "subtract", _Linear(0, 0, 0, a.dtype)
        if op == "multiply" and _Linear(0, 0, 1, a.dtype) in (a, b):
            return b if a[:3] == (0, 0, 1) else a
        if op not in ("add", "subtract", "equal", "not_equal", *_ORDERS):
            return None
        sign = 1 if op == "add" else -1
        total = _Linear(a.query + sign * b.query, a.key + sign * b.key, a.constant + sign * b.constant, a.dtype)
        if max(abs(total.query), abs(total.key)) > 1 or abs(total.constant) > 2 * self.longest:
            return None
        if op in ("add", "subtract"):
            return total
        if total.query == -total.key:
            return np.asarray(getattr(np, op)(self._tabulated(total), 0))
        # A test such as `position >= 0` may come out alike for all positions.
        ends = [
            total.constant + total.query * q + total.key * k for q in (0, self.longest) for k in (0, self.longest)
        ]
        answers = getattr(np, op)(ends, 0)
        return np.array(answers[0]) if op in _ORDERS and answers.min() == answers.max() else None

    def _as_linear(self, x: Array | _Linear) -> _Linear | None:
        if isinstance(x, _Linear):
            return x
        is_whole = (
            x.size == 1 and x.dtype.name in _EXACT and abs(float(x.item())) <= self.longest and x.item() % 1 == 0
        )
        return _Linear(0, 0, int(x.item()), x.dtype.name) if is_whole else None

    def _tabulated(self, x: Array | _Linear) -> Array:
        if not isinstance(x, _Linear):
            return x
        if x.query != -x.key:
            raise _unknown()
        return np.asarray(x.key * self.distances + x.constant if x.key else x.constant).astype(x.dtype)
