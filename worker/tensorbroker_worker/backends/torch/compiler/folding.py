"""Sums and thin products, in forms that fuse on a card with the steps that make their operands.

A fold multiplies its operands, and sums over their first axis. That is a short part of a sum's depth, so that there
are threads enough. What is left of the depth is a plain sum. So a narrow weight is decoded as it is read, and the
terms of `sum(x * y)` are never stored.
"""

from math import prod

from tensorbroker_protocol.ops.dtypes import COMPLEX, Spec
from tensorbroker_protocol.ops.rules import Reduction
from tensorbroker_worker.backends.torch.compiler.draft import Draft, turned
from tensorbroker_worker.backends.torch.compiler.source import LONGEST_ROW
from tensorbroker_worker.backends.torch.compiler.steps import Operand

# Each row decodes the weight afresh. For more, it is cheaper to do that once, and to call cuBLAS.
MOST_ROWS = 4
_SHORTEST, _LONGEST = 4, 64
_LEAST_RESULTS = 2**16
_LEAST_TERMS = 2**20  # fewer are stored in less time than it takes to start a second kernel
_MOST_AXES = 6
_SHALLOW = 4  # cuBLAS pads a product's depth to several times this


def folded(draft: Draft, index: int, a: Operand | None, b: Operand, depth_axes: int, spec: Spec) -> Operand | None:
    """Rows of a times b, or without a, the sums of b. The first so many axes of b are the depth.

    None if the depth cannot be cut.
    """
    shape = b.view.shape
    most = min(_LONGEST, max(2 * _SHORTEST, b.view.size // _LEAST_RESULTS))
    cuts = [(count, n) for n in range(depth_axes) for count in range(_SHORTEST, most + 1) if not shape[n] % count]
    if not cuts:
        return None
    # The axis of the longest stride leaves neighbouring threads their neighbouring elements.
    count, axis = max(cuts, key=lambda cut: (b.view.strides[cut[1]], cut[0]))
    sizes = (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])
    depths, rows = sizes[: depth_axes + 1], 1 if a is None else a.view.size // prod(shape[:depth_axes])
    given = [] if a is None else [draft.reshaped(a, (rows, *depths, *(1,) * (len(sizes) - len(depths))))]
    given.append(b := draft.reshaped(b, (1, *sizes)))
    stored = sorted(set(range(1, len(sizes) + 1)) - {axis + 1}, key=lambda n: (-b.view.strides[n], n))
    factors = [turned(x._replace(view=x.view.broadcast((rows, *sizes))), [axis + 1, 0, *stored]) for x in given]
    parts = draft.add(None, "fold", (), factors, Spec(spec.dtype, factors[0].view.shape[1:]))
    rest = tuple([place for place, n in enumerate(stored, 1) if n <= len(depths)])
    return draft.add(index, "reduce", Reduction("sum", rest), [parts], spec)


def total(draft: Draft, index: int, x: Operand, axes: tuple[int, ...], spec: Spec) -> Operand | None:
    """Of terms that an elementwise step makes. A short row is left to `row_totals`."""
    shape, strides, _ = x.view
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    steps = [strides[axis] for axis in kept if shape[axis] > 1]
    is_short_row = axes == (len(shape) - 1,) and shape[-1] <= LONGEST_ROW and strides[-1] == 1
    if not _is_worth_folding(x) or is_short_row or steps != sorted(steps, reverse=True):
        return None
    return folded(draft, index, None, turned(x, [*axes, *kept]), len(axes), spec)


def with_vector(draft: Draft, index: int, vector: Operand, matrix: Operand, spec: Spec) -> Operand | None:
    """A vector times a matrix that an elementwise step makes."""
    return folded(draft, index, vector, matrix, 1, spec) if _is_worth_folding(matrix) else None


def _is_worth_folding(x: Operand) -> bool:
    is_plain = x.dtype in ("float32", "float64", "int64") and len(x.view.shape) <= _MOST_AXES
    return is_plain and x.view.size >= _LEAST_TERMS and not x.view.overlaps()


def term_by_term(draft: Draft, index: int, a: Operand, b: Operand, spec: Spec) -> Operand | None:
    """A large product of very little depth, such as many points times a rotation, as elementwise steps."""
    depth, is_float = a.view.shape[-1], spec.dtype in ("float32", "float64", *COMPLEX)
    if not (is_float and 1 < depth <= _SHALLOW and spec.size >= _LEAST_RESULTS):
        return None

    def term(at: int) -> Operand:
        factors = [a._replace(view=a.view.sliced(-1, at, 1)), b._replace(view=b.view.sliced(-2, at, 1))]
        return draft.add(None, "multiply", (), factors, spec)

    result = term(0)
    for at in range(1, depth):
        result = draft.add(index if at == depth - 1 else None, "add", (), [result, term(at)], spec)
    return result
