"""Values for each pair of a text's tokens. They are never stored: only attention can use one."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.rules import infer
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.compiler.packing.builder import Level, Ref, Unpackable
from tensorbroker_worker.compiler.packing.values import Axis, Role, Value, constant_shape, is_tokens

_MAX_TERMS = 2**12  # expressions are trees, which would grow without bound if each step used the last twice


class Leaf(NamedTuple):
    """Numbers for each query, for each key, or for all. A row has one for each equal group of the heads."""

    ref: Ref
    role: Role

    @property
    def dtype(self) -> str:
        return self.ref.spec.dtype

    @property
    def groups(self) -> int:
        return prod(self.ref.row_shape)


class Scores(NamedTuple):
    """Each query's product with each key. Both have rows of (heads, depth)."""

    query: Ref
    key: Ref
    precision: str

    @property
    def dtype(self) -> str:
        return self.query.spec.dtype

    @property
    def groups(self) -> int:
        return 1


class Term(NamedTuple):
    """An elementwise op, or a softmax or a reduction over the keys."""

    op: str
    attrs: Any
    operands: tuple["Pairs", ...]
    dtype: str
    groups: int  # of heads, that have a mask of their own
    heads: int  # or 0, if it has no scores in it
    size: int


Pairs = Leaf | Scores | Term


def heads_of(pairs: Pairs) -> int:
    return pairs.heads if type(pairs) is Term else pairs.query.row_shape[0] if type(pairs) is Scores else 0


def term(op: str, attrs: Any, *operands: Pairs) -> Term:
    size, groups = 1 + sum([x.size if type(x) is Term else 1 for x in operands]), {x.groups for x in operands}
    if size > _MAX_TERMS or any(max(groups) % count for count in groups):
        raise Unpackable("takes a value for each pair of tokens, outside attention")
    specs = [Spec(x.dtype, ()) for x in operands]
    dtype = specs[0].dtype if op in ("softmax", "reduce") else infer(op, attrs, *specs).dtype
    return Term(op, attrs, operands, dtype, max(groups), max(map(heads_of, operands)), size)


def as_value(pairs: Pairs, axes: tuple[Axis, ...]) -> Value:
    shape, count = constant_shape(axes), heads_of(pairs) or pairs.groups
    if (view := View((count, prod(shape) // count), (1, 0), 0).reshaped(shape)) is None:
        raise Unpackable("regroups attention's heads")
    return Value(pairs, view, axes)


def as_pairs(x: Value, axes: Sequence[Axis]) -> Pairs:
    """x among values with these axes, which have their roles."""
    roles = [
        (digit.role, common.role)
        for axis, whole in zip(reversed(x.axes), reversed(axes))
        for digit, common in zip(axis, whole)
        if digit.level == Level.TOKEN and digit.role
    ]
    runs = (view := x.view.broadcast(constant_shape(axes))).runs()
    if runs and not runs[-1][1]:
        del runs[-1]  # along which each group's heads are alike
    own = View(tuple([size for size, _ in runs]), tuple([stride for _, stride in runs]), view.offset)
    if type(x.source) is Ref:
        return Leaf(x.ref.builder.flat(x.ref.builder.viewed(x.ref, own)), roles[0][1] if roles else Role.BROADCAST)
    pairs: Pairs = x.source
    is_whole = own.covers(heads_of(pairs) or pairs.groups) and heads_of(pairs) in (0, view.size)
    if not is_whole or any(role != common for role, common in roles):
        raise Unpackable("transposes or repeats attention's scores")
    return pairs


def with_roles(axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """Of two digits that count tokens, the first stands for the queries and the second for the keys."""
    places = [
        (n, m) for n, axis in enumerate(axes) for m, x in enumerate(axis) if x.level == Level.TOKEN and x.role
    ]
    if len(places) > 2:
        raise Unpackable("gives a value for each three tokens")
    roles = dict(zip(places, (Role.ROW, Role.KEY))) if len(places) == 2 else {}
    return tuple(
        [
            tuple([x._replace(role=roles.get((n, m), x.role)) for m, x in enumerate(axis)])
            for n, axis in enumerate(axes)
        ]
    )


def over_keys(op: str, attrs: Any, x: Value, axes: Sequence[int]) -> Term:
    (axis, *others) = axes
    if others or not is_tokens(x.axes[axis]) or x.axes[axis][0].role != Role.KEY:
        raise Unpackable("takes a value for each pair of tokens, outside attention")
    return term(op, attrs, as_pairs(x, x.axes))
