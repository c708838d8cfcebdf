"""Many reductions of a few elements each, as in pools and depthwise convolutions.

NumPy would start its inner loop anew for every two or three elements. Here each of the few takes one long pass.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import REAL_FLOATS, Array, Spec
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_worker.backends.numpy import depthwise

_MAX_LENGTH = 49
_MIN_OUTPUTS = 2048


def is_short(node: Node, operand: Spec) -> bool:
    # float16 is summed in float32, which a pass at a time would not do.
    if node.op != "reduce" or node.attrs.kind.startswith("arg") or operand.dtype == "float16":
        return False
    return node.spec.size >= _MIN_OUTPUTS and 0 < operand.size <= _MAX_LENGTH * node.spec.size


def reducer(combine: np.ufunc, node: Node, operand: Spec) -> Callable[..., Array]:
    """A function of the operand, or of two factors whose product it is, which is then never stored."""
    axes = node.attrs.axes
    keys = [
        tuple([at[axes.index(axis)] if axis in axes else slice(None) for axis in range(len(operand.shape))])
        for at in np.ndindex(*(operand.shape[axis] for axis in axes))
    ]
    are_last = axes == tuple(range(len(node.spec.shape), len(operand.shape)))
    may_convolve = combine is np.add and node.spec.dtype in REAL_FLOATS and are_last and len(keys) > 1

    def reduce(*factors: Array) -> Array:
        whole = [np.broadcast_to(factor, operand.shape) for factor in factors]
        if (
            len(whole) == 2
            and may_convolve
            and (axis := depthwise.channel_axis(whole[0], whole[1], len(axes))) is not None
        ):
            return depthwise.convolve(whole[0], whole[1], len(axes), axis)
        total: Any = None
        spare = np.empty(node.spec.shape, node.spec.dtype) if len(whole) == 2 else None
        for key in keys:
            part = whole[0][key] if spare is None else np.multiply(whole[0][key], whole[1][key], out=spare)
            total = part.copy() if total is None else combine(total, part, out=total)
        result: Array = total
        return result

    return reduce
