"""Elementwise ops that NumPy lacks or is slow at. Those of many passes work on blocks that stay in cache."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev

from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_worker.backends.numpy.threads import BLOCK_ELEMENTS

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_SINGLE_ERF_IS_ONE, _DOUBLE_ERF_IS_ONE = 4.0, 6.0
_HALF_INFINITY = 0x7C00
_LEAST_WIDENED = 2**13


def _in_blocks(function: Callable[..., Array], *operands: Array) -> Array:
    flat = [np.ravel(x) for x in np.broadcast_arrays(*operands)]
    result = np.empty_like(flat[0])
    for start in range(0, result.size, BLOCK_ELEMENTS):
        result[start : start + BLOCK_ELEMENTS] = function(*(x[start : start + BLOCK_ELEMENTS] for x in flat))
    return result.reshape(np.broadcast_shapes(*map(np.shape, operands)))


def widened(x: Array) -> Array:
    """float16 as float32. Moving the bits is several times as fast as NumPy's cast, and exact for finite values."""
    if x.size < _LEAST_WIDENED or x.view("int16").max() >= _HALF_INFINITY:
        return np.array(x, "float32")
    if x.view("uint16").max() >= 0x8000 | _HALF_INFINITY:
        return np.array(x, "float32")
    bits = x.view("int16").astype("int32")
    bits <<= 13
    bits &= ~0x70000000  # the copies of the sign
    result = bits.view("float32")
    result *= np.float32(2**112)  # the difference of the exponents' biases
    return result


def scramble(key: Array, counter: Array) -> Array:
    return _in_blocks(_threefry, key, counter)


def _threefry(key: Array, counter: Array) -> Array:
    keys = [key.astype("uint32"), (key >> 32).astype("uint32")]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    low, high = counter.astype("uint32") + keys[0], (counter >> 32).astype("uint32") + keys[1]
    for number in range(1, 6):
        for rotation in _ROTATIONS[:4] if number % 2 else _ROTATIONS[4:]:
            low += high
            high = ((high << rotation) | (high >> (32 - rotation))) ^ low
        low += keys[number % 3]
        high += keys[(number + 1) % 3] + number
    joined: Array = low | (high.astype("uint64") << 32)
    return joined


def complex_expm1(x: Array) -> Array:
    """NumPy's gives NaN in several cases where the standard has a value. Those are the cases of exp."""
    return np.where(np.isfinite(x), np.expm1(np.where(x == 0, x - x.real, x)), np.exp(x) - 1)


def erf(x: Array) -> Array:
    if x.dtype == "float64":
        return _in_blocks(_double_erf, x)
    return _single_erf(x) if x.ndim and x.size <= BLOCK_ELEMENTS else _in_blocks(_single_erf, x)


def _single_erf(x: Array) -> Array:
    """tanh of an odd polynomial, within 5 units in the last place. It takes a fifth of the time of two series."""
    bounded = x.astype("float32", copy=False).clip(-_SINGLE_ERF_IS_ONE, _SINGLE_ERF_IS_ONE)
    square, (highest, *middle, lowest) = bounded * bounded, _single_erf_series()
    total: Array = square * highest
    for coefficient in middle:
        total += coefficient
        total *= square
    total += lowest
    total *= bounded
    return np.tanh(total, out=total).astype(x.dtype, copy=False)


@cache
def _single_erf_series() -> list[Array]:
    """A polynomial for artanh(erf(x)) / x in x^2. The weights make erf's relative error least."""
    x = np.linspace(0, _SINGLE_ERF_IS_ONE, 257)[1:]
    y = np.vectorize(math.erf)(x)
    return [np.array(c, "float32") for c in np.polyfit(x * x, np.arctanh(y) / x, 7, w=x * (1 - y * y) / y)]


def _double_erf(x: Array) -> Array:
    near, far = _double_erf_series()
    size = np.minimum(np.abs(x), _DOUBLE_ERF_IS_ONE)
    inner = size * near(np.minimum(size * size, 1))
    outer = 1 - np.exp(-size * size) * far(1 / np.maximum(size, 1))
    result: Array = np.copysign(np.where(size < 1, inner, outer), x)
    return result


@cache
def _double_erf_series() -> tuple[Callable[[Array], Any], ...]:
    """Polynomials for erf(x) / x in x^2 up to 1, and from there on for erfc(x) exp(x^2) in 1 / x."""

    def fit(function: Callable[[float], float], degree: int, low: float) -> Callable[[Array], Any]:
        series = Chebyshev.interpolate(np.vectorize(function), degree, (low, 1))
        powers = np.polynomial.chebyshev.cheb2poly(series.coef)[::-1]
        return lambda t: np.polyval(powers, (2 * t - (1 + low)) / (1 - low))

    return (
        fit(lambda z: math.erf(z**0.5) / z**0.5, 12, 0.0),
        fit(lambda t: math.erfc(1 / t) * math.exp(t**-2), 22, 1 / _DOUBLE_ERF_IS_ONE),
    )
