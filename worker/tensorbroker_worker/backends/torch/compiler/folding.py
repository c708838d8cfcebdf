"""A product of a few rows with a narrow weight, as a fold: on a card, one kernel with the weight's decoders.

A fold multiplies its two operands, and sums over their first axis. That is a short part of the product's depth, so
that there are threads enough. What is left of the depth is a plain sum.
"""

from math import prod

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.rules import Reduction
from tensorbroker_worker.backends.torch.compiler.draft import Draft, turned
from tensorbroker_worker.backends.torch.compiler.steps import Operand

# Each row decodes the weight afresh. For more, it is cheaper to do that once, and to call cuBLAS.
MOST_ROWS = 4
_SHORTEST, _LONGEST = 4, 64
_LEAST_RESULTS = 2**16


def folded(draft: Draft, index: int, a: Operand, b: Operand, depth_axes: int, spec: Spec) -> Operand | None:
    """The first so many axes of b are the depth, and the others the columns. None if the depth cannot be cut."""
    shape = b.view.shape
    most = min(_LONGEST, max(2 * _SHORTEST, b.view.size // _LEAST_RESULTS))
    cuts = [(count, n) for n in range(depth_axes) for count in range(_SHORTEST, most + 1) if not shape[n] % count]
    if not cuts:
        return None
    # The axis of the longest stride leaves neighbouring threads their neighbouring elements.
    count, axis = max(cuts, key=lambda cut: (b.view.strides[cut[1]], cut[0]))
    sizes = (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])
    depths, rows = sizes[: depth_axes + 1], a.view.size // prod(shape[:depth_axes])
    a = draft.reshaped(a, (rows, *depths, *(1,) * (len(sizes) - len(depths))))
    b = draft.reshaped(b, (1, *sizes))
    stored = sorted(set(range(1, len(sizes) + 1)) - {axis + 1}, key=lambda n: (-b.view.strides[n], n))
    factors = [turned(x._replace(view=x.view.broadcast((rows, *sizes))), [axis + 1, 0, *stored]) for x in (a, b)]
    parts = draft.add(None, "fold", (), factors, Spec(spec.dtype, factors[0].view.shape[1:]))
    rest = tuple([place for place, n in enumerate(stored, 1) if n <= len(depths)])
    return draft.add(index, "reduce", Reduction("sum", rest), [parts], spec)
