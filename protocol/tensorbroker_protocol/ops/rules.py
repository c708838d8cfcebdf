"""Every op's attributes, and its rule for shape and dtype. Client and worker both check with these."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from tensorbroker_protocol.ops import layers, routines, segments, sequences
from tensorbroker_protocol.ops.dtypes import ALL, BOOL, MAX_RANK, NUMBERS, REALS, Shape, Spec, check_precision
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.views import View, broadcast_shapes


class Nothing(NamedTuple):
    pass


class Target(NamedTuple):
    dtype: str


class Along(NamedTuple):
    axis: int


class Reduction(NamedTuple):
    kind: str
    axes: tuple[int, ...]


class Scatter(NamedTuple):
    """Of updates with one index, the "last" wins, or "any" may. A reduction combines the row with all of them."""

    kind: str = "last"

    @property
    def combines(self) -> bool:
        return self.kind not in ("last", "any")


class Scan(NamedTuple):
    kind: str
    axis: int


class Side(NamedTuple):
    right: bool


class Product(NamedTuple):
    precision: str = "highest"


# On bool, sum means "any" and prod means "all".
REDUCTIONS = {
    "sum": ALL,
    "prod": ALL,
    "max": REALS | BOOL,
    "min": REALS | BOOL,
    "argmax": REALS | BOOL,
    "argmin": REALS | BOOL,
}


def _input(spec: Spec) -> Spec:
    """A tensor that the run names."""
    return spec


def _scalar(attrs: Target) -> Spec:
    """A number that travels beside the graph, so that changing it changes no plan."""
    return Spec(attrs.dtype, ())


def _iota(spec: Spec) -> Spec:
    """0, 1, 2, ... in C order."""
    if spec.dtype not in ("int32", "int64"):
        raise TypeError(f"iota gives int32 or int64, not {spec.dtype:.40}")
    return spec


def _cast(attrs: Target, x: Spec) -> Spec:
    return Spec(attrs.dtype, x.shape)


def _view(view: View, x: Spec) -> Spec:
    if len(view.shape) != len(view.strides):
        raise ValueError("a view needs one stride for each axis")
    result = Spec(x.dtype, view.shape).checked()
    if result.size:
        low, high = view.bounds()
        if low < 0 or high >= x.size:
            raise IndexError(f"the view reaches outside its base of {x.size} elements")
    return result


def _assign(view: View, base: Spec, value: Spec) -> Spec:
    """A copy of `base` in which the elements that `view` shows are `value`."""
    if _view(view, base) != value:
        raise ValueError(f"cannot assign {value} to a view of {base.dtype} with shape {view.shape}")
    if view.overlaps():
        raise ValueError("cannot assign to a view whose elements overlap")
    return base


def _concat(attrs: Along, first: Spec, *others: Spec) -> Spec:
    """`grows` says that more will be appended. A program that only joins two inputs so on axis 0 leaves room."""
    axis = attrs.axis
    if not 0 <= axis < len(first.shape):
        raise ValueError(f"cannot concatenate shape {first.shape} along axis {axis}")
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for other in others:
        if other.dtype != first.dtype:
            raise TypeError(f"cannot concatenate {first.dtype} and {other.dtype}")
        rest = (len(other.shape), other.shape[:axis], other.shape[axis + 1 :])
        if rest != (len(first.shape), before, after):
            raise ValueError(f"cannot concatenate shapes {first.shape} and {other.shape} along axis {axis}")
    return Spec(first.dtype, (*before, sum(piece.shape[axis] for piece in (first, *others)), *after))


def _gather(attrs: Nothing, x: Spec, indices: Spec) -> Spec:
    """Rows of x (..., n, c) at indices (..., i) give (..., i, c). Leading axes broadcast."""
    if indices.dtype not in ("int32", "int64"):
        raise TypeError(f"indices must be int32 or int64, not {indices.dtype}")
    if len(x.shape) < 2 or not indices.shape:
        raise ValueError(f"cannot gather from shape {x.shape} at indices of shape {indices.shape}")
    batch = broadcast_shapes(x.shape[:-2], indices.shape[:-1])
    result = Spec(x.dtype, (*batch, indices.shape[-1], x.shape[-1]))
    if result.size and not x.shape[-2]:
        raise IndexError("cannot take from an axis of size 0")
    return result


def _scatter(attrs: Scatter, base: Spec, indices: Spec, updates: Spec) -> Spec:
    """A copy of base (..., n, c) whose rows at indices (..., i) are updates (..., i, c)."""
    if attrs.combines and (attrs.kind.startswith("arg") or base.dtype not in REDUCTIONS.get(attrs.kind, ())):
        raise TypeError(f"cannot combine rows of {base.dtype} by {attrs.kind!r:.40}")
    if _gather(Nothing(), base, indices) != updates or base.shape[:-2] != indices.shape[:-1] or not updates.size:
        raise ValueError(f"cannot scatter {updates} into {base} at indices of shape {indices.shape}")
    return base


def _scan(attrs: Scan, x: Spec) -> Spec:
    if attrs.kind not in ("sum", "prod"):
        raise TypeError(f"there is no running {attrs.kind:.40}")
    if not 0 <= attrs.axis < len(x.shape):
        raise ValueError(f"shape {x.shape} has no axis {attrs.axis}")
    return x


def _sort(attrs: Nothing, x: Spec) -> Spec:
    """Along the last axis: stable, ascending, and with NaN last."""
    if not x.shape:
        raise ValueError("cannot sort a tensor that has no axis")
    return x


def _argsort(attrs: Nothing, x: Spec) -> Spec:
    return Spec("int64", _sort(attrs, x).shape)


def _searchsorted(attrs: Side, table: Spec, values: Spec) -> Spec:
    """Where each of values (..., m) belongs in a sorted table (..., n)."""
    if table.dtype != values.dtype or not (table.shape and values.shape) or table.shape[:-1] != values.shape[:-1]:
        raise ValueError(f"cannot search {table} for {values}")
    return Spec("int64", values.shape)


def _reduce(attrs: Reduction, x: Spec) -> Spec:
    kind, axes = attrs
    if x.dtype not in REDUCTIONS.get(kind, ()):
        raise TypeError(f"{kind:.40} is not defined for {x.dtype}")
    if list(axes) != sorted(set(axes) & set(range(len(x.shape)))):
        raise ValueError(f"cannot reduce shape {x.shape} over axes {axes[: MAX_RANK + 1]}")
    if kind not in ("sum", "prod") and any(x.shape[axis] == 0 for axis in axes):
        raise ValueError(f"{kind} of no elements is undefined: shape {x.shape}, axes {axes}")
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return Spec("int64" if kind.startswith("arg") else x.dtype, shape)


def _matmul(attrs: Product, a: Spec, b: Spec) -> Spec:
    """(..., m, k) times (..., k, n). Leading axes broadcast. Factors of float32 may be rounded to the precision."""
    check_precision(Product(*attrs).precision)
    if a.dtype != b.dtype or a.dtype not in NUMBERS:
        raise TypeError(f"matmul is not defined for {a.dtype} and {b.dtype}")
    if len(a.shape) < 2 or len(b.shape) < 2 or a.shape[-1] != b.shape[-2]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    return Spec(a.dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))


class Op(NamedTuple):
    attrs: type
    rule: Callable[..., Spec]


OPS = {
    "input": Op(Spec, _input),
    "scalar": Op(Target, _scalar),
    "iota": Op(Spec, _iota),
    "cast": Op(Target, _cast),
    "view": Op(View, _view),
    "assign": Op(View, _assign),
    "concat": Op(Along, _concat),
    "gather": Op(Nothing, _gather),
    "scatter": Op(Scatter, _scatter),
    "scan": Op(Scan, _scan),
    "sort": Op(Nothing, _sort),
    "argsort": Op(Nothing, _argsort),
    "searchsorted": Op(Side, _searchsorted),
    "reduce": Op(Reduction, _reduce),
    "matmul": Op(Product, _matmul),
    "solve": Op(Nothing, routines.solve),
    **{name: Op(row.attrs, row.infer) for name, row in layers.LAYERS.items()},
    **{name: Op(Nothing, row.infer) for name, row in routines.DECOMPOSITIONS.items()},
    **{name: Op(routines.Length, row.infer) for name, row in routines.TRANSFORMS.items()},
    **{name: Op(Nothing, row.infer) for name, row in ELEMENTWISE.items()},
}
# With those that only a worker's compiler makes.
ALL_OPS = OPS | {
    "packed_attention": Op(segments.PackedAttention, segments.packed_attention),
    "reduce_segments": Op(segments.SegmentReduction, segments.reduce_segments),
    "paged_attention": Op(segments.PackedAttention, sequences.paged_attention),
    "store": Op(Nothing, sequences.store),
    "sample": Op(Nothing, sequences.sample),
}

# The ops that have a precision, and how many of their operands are factors.
PRODUCTS = {"attention": 3, "convolve": 2, "matmul": 2, "packed_attention": 3, "paged_attention": 3}


def operations(op: str, attrs: Any, result: Spec, operands: Sequence[Shape]) -> int:
    """The multiplications and additions of one of the products."""
    if op in ("packed_attention", "paged_attention"):  # roughly, since it depends on the texts' lengths
        keys: int = min(attrs.longest, attrs.before + attrs.after + 1)
        keys = min(keys, operands[1][0]) if op == "packed_attention" else keys
        return 2 * prod(result.shape[:-1]) * keys * (operands[1][-1] + result.shape[-1])
    if op == "attention":
        return 2 * prod(result.shape[:-1]) * operands[1][-2] * (operands[1][-1] + result.shape[-1])
    return 2 * result.size * (operands[0][-1] if op == "matmul" else prod(operands[1][-len(attrs.steps) - 1 :]))


def infer(op: str, attrs: Any, *operands: Spec) -> Spec:
    """The result of an op. Raises ValueError, TypeError or IndexError if the operands do not fit it."""
    return ALL_OPS[op].rule(attrs, *operands).checked()
