"""Each op as a NumPy function of its operands."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import COMPLEX, DTYPES, FLOATS, INTEGERS, ITEMSIZE, Array, Shape, Spec
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_protocol.ops.routines import ROUTINES
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.numpy import segments, sequences, special, sums
from tensorbroker_worker.backends.numpy.products import ByPanels, matmul
from tensorbroker_worker.backends.numpy.routines import routine
from tensorbroker_worker.backends.numpy.short_reductions import is_short, reducer
from tensorbroker_worker.backends.subgraph import index_error, negative_power_error

Function = Callable[..., Any]

# NumPy has the standard's name for every other elementwise op.
_ELEMENTWISE: dict[str, Function] = {name: getattr(np, name) for name in ELEMENTWISE if hasattr(np, name)} | {
    "erf": special.erf,
    "from_bfloat16": lambda bits: np.left_shift(bits, 16, dtype="uint32").view("float32"),
    "scramble": special.scramble,
    "real": lambda x: np.real(x).copy(),
    "imag": lambda x: np.imag(x).copy(),
}
_REDUCERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
# The functions of all other ops serve operands of any size but 0.
SIZED_OPS = frozenset({"assign", "gather", "iota", "matmul", "reduce", "view", *ROUTINES})


def kernel(node: Node, operands: Sequence[Spec], owns_first: bool) -> Function:
    """With `owns_first`, nothing reads the first operand afterwards."""
    dtype = node.spec.dtype
    if not node.spec.size:
        # NumPy would visit each of an empty tensor's matrices, and there may be 2**48 of them.
        return lambda *operands: np.empty(node.spec.shape, dtype)
    match node.op:
        case "iota":
            return lambda: np.arange(node.spec.size, dtype=dtype).reshape(node.spec.shape)
        case "cast" if (operands[0].dtype, dtype) == ("float16", "float32"):
            return special.widened
        case "cast":
            return partial(_cast, DTYPES[dtype], dtype == "bool" or dtype.startswith("complex"))
        case "view":
            return _viewer(node.attrs, dtype)
        case "assign":
            return partial(_assign, _viewer(node.attrs, dtype), owns_first)
        case "concat":
            return lambda *pieces: np.concatenate(pieces, node.attrs.axis)
        case "gather":
            return partial(_gather, node.spec)
        case "scatter" if node.attrs.combines:
            return partial(_combine_at, _REDUCERS[node.attrs.kind], owns_first)
        case "scatter":
            return partial(_scatter, owns_first)
        case "scan":
            return partial(_REDUCERS[node.attrs.kind].accumulate, axis=node.attrs.axis, dtype=dtype)
        case "sort":
            return np.sort
        case "argsort":
            return partial(np.argsort, kind="stable")
        case "searchsorted":
            return partial(_searchsorted, "right" if node.attrs.right else "left")
        case name if name in ROUTINES:
            return routine(node)
        case "reduce" if is_short(node, operands[0]):
            return short_reducer(node, operands[0])
        case "reduce" if node.attrs.kind == "sum" and dtype in FLOATS and _is_long(node, operands[0]):
            return partial(sums.total, node.attrs.axes)
        case "reduce" if node.attrs.kind == "prod" and dtype == "float16":
            # As NumPy does along a contiguous axis. Along others it would round after each factor.
            return lambda x: np.multiply.reduce(x, node.attrs.axes, "float32").astype(dtype)
        case "reduce" if node.attrs.kind in _REDUCERS:
            return partial(_REDUCERS[node.attrs.kind].reduce, axis=node.attrs.axes, dtype=dtype)
        case "reduce":
            return partial(_find, getattr(np, node.attrs.kind), node.attrs.axes, node.spec)
        case "matmul":
            return matmul(node.spec, *operands)
        case "packed_attention":
            return segments.Attention(node.attrs)
        case "paged_attention":
            return sequences.PagedAttention(node.attrs)
        case "store":
            return sequences.store
        case "sample":
            return sequences.Sample()
        case "reduce_segments":
            return partial(segments.reduce, node.attrs.kind, _REDUCERS[node.attrs.kind])
        case "panels":
            return ByPanels(node, node.attrs.factors(partial(kernel, owns_first=False)))
        case "round" if dtype in INTEGERS:
            return np.positive  # np.round may return its operand, which a later op would then overwrite
        case "expm1" if dtype in COMPLEX:
            return special.complex_expm1
        case "pow" if dtype == "float32" and not operands[1].shape:
            return _power_by_number
        case "pow" if dtype in INTEGERS:
            return _integer_power
    return _ELEMENTWISE[node.op]


def short_reducer(node: Node, operand: Spec) -> Function:
    return reducer(_REDUCERS[node.attrs.kind], node, operand)


def _is_long(node: Node, operand: Spec) -> bool:
    """NumPy adds float16 in float32 only along a contiguous axis, so for that any length is."""
    return operand.dtype == "float16" or operand.size > sums.LONGEST_RUN * node.spec.size


def _cast(dtype: np.dtype[Any], reads_imaginary: bool, x: Array) -> Array:
    return np.array(x if reads_imaginary else x.real, dtype)


def _viewer(view: View, dtype: str) -> Function:
    if not view.size:
        return lambda x: np.empty(view.shape, dtype)
    size = ITEMSIZE[dtype]
    strides = tuple(stride * size if length > 1 else 0 for length, stride in zip(view.shape, view.strides))
    return lambda x: np.ndarray(view.shape, x.dtype, np.ascontiguousarray(x), view.offset * size, strides)


def _assign(view: Function, in_place: bool, base: Array, value: Array) -> Array:
    result = np.array(base, order="C", copy=None if in_place else True)
    view(result)[...] = value
    return result


def _scatter(in_place: bool, base: Array, indices: Array, updates: Array) -> Array:
    result = np.array(base, order="C", copy=None if in_place else True)
    batch: Shape = base.shape[:-2]
    leading = (axis[..., None] for axis in np.indices(batch, sparse=True))
    try:
        # NumPy writes in the order of memory, so contiguous operands make the last of equal indices win.
        result[(*leading, np.ascontiguousarray(indices))] = np.ascontiguousarray(updates)
    except IndexError:
        raise index_error(base.shape[-2]) from None
    return result


def _combine_at(combine: np.ufunc, in_place: bool, base: Array, indices: Array, updates: Array) -> Array:
    result = np.array(base, order="C", copy=None if in_place else True)
    # NumPy's loop for vectors is many times faster than its loop for rows.
    rows, updates = (x[..., 0] if base.shape[-1] == 1 else x for x in (result, updates))
    try:
        for at in np.ndindex(base.shape[:-2]):
            combine.at(rows[at], indices[at], updates[at])
    except IndexError:
        raise index_error(base.shape[-2]) from None
    return result


def _searchsorted(side: Any, table: Array, values: Array) -> Array:
    result = np.empty(values.shape, "int64")
    for row in np.ndindex(values.shape[:-1]) if values.size else ():
        result[row] = np.searchsorted(table[row], values[row], side)
    return result


def _gather(result: Spec, x: Array, indices: Array) -> Array:
    batch = result.shape[:-2]
    try:
        if not any(stride for size, stride in zip(indices.shape[:-1], indices.strides) if size > 1):
            taken = x.take(indices[(0,) * (indices.ndim - 1)], axis=-2)
            return taken if taken.shape == result.shape else np.broadcast_to(taken, result.shape).copy()
        leading = (axis[..., None] for axis in np.indices(batch, sparse=True))
        gathered: Array = np.broadcast_to(x, batch + x.shape[-2:])[(*leading, indices)]
    except IndexError:
        raise index_error(x.shape[-2]) from None
    return gathered


def _find(search: Function, axes: tuple[int, ...], result: Spec, x: Array) -> Any:
    if len(axes) == 1:
        return search(x, axis=axes[0])
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    return search(moved.reshape(*result.shape, prod(x.shape[axis] for axis in axes)), axis=-1)


def _power_by_number(base: Array, exponent: Array) -> Any:
    """NumPy has a fast loop for squares but not for cubes. The GPU's kernels multiply these out too."""
    return base * base * base if exponent == 3 else np.power(base, exponent)


def _integer_power(base: Array, exponent: Array) -> Any:
    try:
        return np.power(base, exponent)
    except ValueError:
        raise negative_power_error() from None
