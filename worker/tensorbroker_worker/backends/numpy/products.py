"""Matrix products, in blocks. A block bounds the time of a slice, and the memory that copies of operands take.

NumPy multiplies float16 and integers in plain loops, a hundred times slower than BLAS. Here they go through floats.
"""

from collections.abc import Callable, Iterator
from itertools import product
from math import prod
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import DTYPES, Array, Spec
from tensorbroker_protocol.ops.graph import Node
from tensorbroker_worker.backends.blocks import axis_to_cut, factor_sizes
from tensorbroker_worker.backends.numpy.pieces import InPieces, Pieces
from tensorbroker_worker.backends.numpy.special import widened
from tensorbroker_worker.backends.numpy.sums import LONGEST_RUN

# Of a block, in float32: its multiplications, and the elements of each of its three matrices.
_BLOCK_STEPS = 2**32
_BLOCK_ELEMENTS = 2**23
_CONVERTED_ELEMENTS = 2**20
# Below either of these, converting takes longer than NumPy's loop.
_LEAST_STEPS = 2**14
_LEAST_DEPTH = 4
# float64 holds a sum of 2**9 products of two 22-bit digits exactly.
_DIGIT_BITS = 22
_INTEGER_DEPTH = 2**9
_LEAST_FLOAT32_DEPTH = 128


def matmul(result: Spec, a: Spec, b: Spec) -> Callable[..., Any]:
    dtype, depth = DTYPES[result.dtype], a.shape[-1]
    sizes, converts = [*result.shape, depth], dtype.kind in "iu" or dtype == "float16"
    if converts and prod(sizes) >= _LEAST_STEPS and depth >= _LEAST_DEPTH:
        if dtype == "float16":
            return _Blocked(result, _halved(a, b, sizes, _BLOCK_STEPS, _CONVERTED_ELEMENTS), _of_halves)
        block = _halved(a, b, [*result.shape, min(depth, _INTEGER_DEPTH)], _BLOCK_STEPS // 8, _CONVERTED_ELEMENTS)
        return _Blocked(result, block, _of_integers)
    slowness = max(1, dtype.itemsize // 4) * (2 if dtype.kind == "c" else 1)
    if prod(sizes) * slowness > _BLOCK_STEPS or max(a.size, b.size) > _BLOCK_ELEMENTS:
        return _Blocked(result, _halved(a, b, sizes, _BLOCK_STEPS // slowness, _BLOCK_ELEMENTS), _of_floats)
    return _of_floats if len(a.shape) > 2 or depth > LONGEST_RUN else np.matmul


def _of_floats(a: Array, b: Array) -> Array:
    if a.ndim == 2 or b.ndim > a.ndim or prod(b.shape[:-2]) != 1:
        return np.matmul(_for_blas(a), _for_blas(b))  # type: ignore[no-any-return]
    # One BLAS call for the whole batch, where NumPy would make one for each matrix.
    flat: Array = _for_blas(a.reshape(prod(a.shape[:-1]), a.shape[-1])) @ _for_blas(b.reshape(b.shape[-2:]))
    return flat.reshape(*a.shape[:-1], b.shape[-1])


def _for_blas(x: Array) -> Array:
    """For other layouts NumPy has a plain loop, which is slow, and whose error grows with the depth."""
    if x.flags.forc:
        return x
    steps = sorted([(stride, size) for stride, size in zip(x.strides[-2:], x.shape[-2:]) if size > 1])
    is_dense = not steps or (steps[0][0] == x.itemsize and (len(steps) == 1 or steps[1][0] >= prod(steps[0])))
    return x if is_dense else np.ascontiguousarray(x)


def _of_halves(a: Array, b: Array) -> Array:
    return _of_floats(widened(a), widened(b))


def _of_integers(a: Array, b: Array) -> Array:
    """Exact, and wrapped as integers are."""
    most_a, most_b = (max(-int(x.min()), int(x.max()), 1) for x in (a, b))
    if (depth := 2**24 // (most_a * most_b)) >= min(_LEAST_FLOAT32_DEPTH, a.shape[-1]):
        left, right = a.astype("float32"), b.astype("float32")
        total = _of_floats(left[..., :depth], right[..., :depth, :]).astype("int32")
        for at in range(depth, a.shape[-1], depth):
            total += _of_floats(left[..., at : at + depth], right[..., at : at + depth, :]).astype("int32")
    else:
        terms = [
            _of_floats(left, right).astype("int64") << (low + high)
            for (low, left), (high, right) in product(_digits(a, most_a), _digits(b, most_b))
            if low + high < 8 * a.itemsize
        ]
        total = sum(terms[1:], terms[0])
    return total.astype(a.dtype, copy=False)


def _digits(x: Array, most: int) -> list[tuple[int, Array]]:
    """Each with its shift. The last keeps the sign."""
    *shifts, last = range(0, most.bit_length(), _DIGIT_BITS)
    digits = [(shift, (x >> shift) & (2**_DIGIT_BITS - 1)) for shift in shifts] + [(last, x >> last if last else x)]
    return [(shift, digit.astype("float64")) for shift, digit in digits]


def _halved(a: Spec, b: Spec, sizes: list[int], steps: int, elements: int) -> list[int]:
    """A block of a product's batch axes, rows, columns and depth."""
    block = [max(1, size) for size in sizes]
    while prod(block) > steps or max(prod(block[:-1]), *factor_sizes(block, a.shape, b.shape)) > elements:
        axis = axis_to_cut(block, a.shape, b.shape)
        block[axis] = -(-block[axis] // 2)
    return block


class _Blocked(InPieces):
    def __init__(self, result: Spec, block: list[int], multiply: Callable[[Array, Array], Array]) -> None:
        self._result, self._block, self._multiply = result, block, multiply

    def pieces(self, *operands: Array, out: Array | None = None) -> Pieces:
        result = np.empty(self._result.shape, self._result.dtype) if out is None else out
        a, b = (x[(None,) * (result.ndim - x.ndim)] for x in operands)
        (*steps, depth), multiply = self._block, self._multiply
        cuts = [[slice(at, at + step) for at in range(0, size, step)] for size, step in zip(result.shape, steps)]
        for *batch, rows, columns in product(*cuts):
            left, right = (x[(*(cut if n > 1 else slice(None) for cut, n in zip(batch, x.shape)),)] for x in (a, b))
            left, right = left[..., rows, :], right[..., columns]
            total = multiply(left[..., :depth], right[..., :depth, :])
            for at in range(depth, a.shape[-1], depth):
                yield
                total += multiply(left[..., at : at + depth], right[..., at : at + depth, :])
            if total.shape == result.shape and out is None:
                return total.astype(result.dtype, copy=False)
            result[(*batch, rows, columns)] = total
            yield
        return result


class ByPanels(InPieces):
    """It serves any number of rows."""

    def __init__(self, node: Node, factors: Callable[..., Iterator[tuple[Array, Array]]]) -> None:
        self._spec, self._by_depth, self._factors = node.spec, node.attrs.by_depth, factors

    def pieces(self, *operands: Array, out: Array | None = None) -> Pieces:
        (dtype, shape), end = self._spec, 0
        result = np.zeros((*operands[0].shape[:-1], shape[-1]), dtype)
        for a, b in self._factors(*operands):
            end = b.shape[1] + (0 if self._by_depth else end)
            multiply = matmul(Spec(dtype, (*a.shape[:-1], b.shape[1])), Spec(dtype, a.shape), Spec(dtype, b.shape))
            result[..., end - b.shape[1] : end] += multiply(a, b)
            yield
        return result[(None,) * (len(shape) - result.ndim)]
