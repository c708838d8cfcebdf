"""Roughly what a call costs NumPy, in elements of plain arithmetic."""

from math import inf, prod
from typing import Any

import numpy as np

from tensorbroker._graph.local_work import LocalWork
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.numpy._located import SCALARS
from tensorbroker.numpy._selected import parts_of
from tensorbroker_protocol.ops.dtypes import Shape

# The elements of the result, which are counted when it is made, are all that these cost.
_PLAIN = """
    add subtract multiply divide negative positive absolute fabs square sqrt sign maximum minimum conjugate
    less less_equal greater greater_equal equal not_equal isnan isinf isfinite floor ceil trunc rint
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
    concatenate stack hstack vstack column_stack append roll pad tile where clip diff outer take
"""
_ONE_PASS = "reduce sum mean max min amax amin argmax argmin all any count_nonzero norm vector_norm vdot vecdot"
PLAIN, _READING = frozenset(_PLAIN.split()), frozenset(_ONE_PASS.split())
_PRODUCTS = frozenset({"dot", "inner", "matmul"})
_ALL_PAIRS = frozenset({"convolve", "correlate", "polyval"})
# The worker's sorts are stable and NumPy's are not, and the order of ties must not depend on earlier work.
_ORDERING = frozenset({"argsort", "argpartition", "partition"})
COSTLY = 16  # for each element of a sine, a sort, a transform and the like


def _shapes_in(values: Any) -> list[Shape]:
    """Of the arrays among some arguments. What a mask has picked counts as all of its array."""
    shapes = []
    for x in values:
        if type(x) in (list, tuple) and not SCALARS.issuperset(map(type, x)):
            shapes += _shapes_in(x)
        elif isinstance(x, Tensor | np.ndarray):
            shapes.append((parts_of(x) or (x,))[0].shape)
    return shapes


def charge(local: LocalWork, name: str, arguments: Any) -> float | None:
    """Spend what a function costs beside its result. None if that is nothing, or its arrays are small."""
    for x in arguments:  # small work pays for this loop, so it does not make a list
        if x.size >= local.small if type(x) is np.ndarray else type(x) not in SCALARS:
            break
    else:
        return None
    if name in PLAIN or max(map(prod, shapes := _shapes_in(arguments)), default=0) < local.small:
        return None
    local.spend(work := _cost(name, shapes))
    return work


def _cost(name: str, shapes: list[Shape]) -> float:
    if name in _ORDERING:
        return inf
    if name in _ALL_PAIRS:
        return prod(map(prod, shapes))
    is_one_pass = name in _READING or (name in _PRODUCTS and 1 in map(len, shapes))
    return max(map(prod, shapes)) * (1 if is_one_pass else COSTLY)
