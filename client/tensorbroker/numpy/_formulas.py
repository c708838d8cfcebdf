"""Each ufunc, as a row of the protocol's table or as a formula."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _namespace as tb
from tensorbroker.numpy._dispatch import COMPOSED
from tensorbroker.numpy._ufunc import ufunc
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE

_EUCLID_STEPS_PER_BIT = 1.45


def _fmod(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind == "f":
        return tb.copysign(abs(a) % abs(b), a)
    rest = a % b
    return tb.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _gcd(a: Tensor, b: Tensor) -> Tensor:
    a, b = tb.broadcast_arrays(abs(a), abs(b))
    for _ in range(int(8 * a.itemsize * _EUCLID_STEPS_PER_BIT) + 1):
        a, b = tb.where(b == 0, a, b), a % b
    return abs(a)


def _bit_count(x: Tensor) -> Tensor:
    bits = abs(x).astype(f"uint{8 * x.itemsize}").astype("uint64")
    bits = bits - ((bits >> 1) & 0x5555555555555555)
    bits = (bits & 0x3333333333333333) + ((bits >> 2) & 0x3333333333333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56


def _cube_root(x: Tensor) -> Tensor:
    root = abs(x) ** (1 / 3)
    better = root - (root - abs(x) / (root * root)) / 3
    return tb.copysign(tb.where(tb.isfinite(better), better, root), x)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return a.astype("float32") @ b.astype("float32") > 0 if a.dtype == bool else a @ b


def _conjugate(x: Tensor) -> Tensor:
    return tb.conj(x) if x.dtype.kind == "c" else x


_FORMULAS: dict[str, str | Callable[..., Any]] = {
    **{name: name for name in ELEMENTWISE if isinstance(getattr(np, name, None), np.ufunc)},
    **{name: getattr(tb, name) for name in ("logical_and", "logical_not", "logical_or", "logical_xor")},
    **{
        name: lambda x, name=name: getattr(tb, name)(x) if x.dtype.kind == "f" else x
        for name in ("ceil", "floor", "trunc")
    },
    **dict.fromkeys(["deg2rad", "radians"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda x: x * (180 / math.pi)),
    **{"fabs": "abs", "float_power": "pow", "rint": "round"},
    "bitwise_count": _bit_count,
    "cbrt": _cube_root,
    "divmod": divmod,
    "exp2": lambda x: 2**x,
    "fmax": lambda a, b: tb.where((a >= b) | tb.isnan(b), a, b),
    "fmin": lambda a, b: tb.where((a <= b) | tb.isnan(b), a, b),
    "fmod": _fmod,
    "gcd": _gcd,
    "heaviside": lambda x, half: tb.where(x == 0, half, tb.maximum(tb.sign(x), 0)),
    "lcm": lambda a, b: abs(a) // _gcd(a, b) * abs(b),
    "logaddexp2": lambda a, b: tb.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    "matmul": _matmul,
    "matvec": lambda a, b: _matmul(a, b[..., None])[..., 0],
    "modf": lambda x: (tb.copysign(tb.where(tb.isinf(x), 0, x - tb.trunc(x)), x), tb.trunc(x)),
    "vecdot": lambda a, b: _matmul(_conjugate(a)[..., None, :], b[..., None])[..., 0, 0],
    "vecmat": lambda a, b: _matmul(_conjugate(a)[..., None, :], b)[..., 0, :],
}
_BY_UFUNC = {getattr(np, name): formula for name, formula in _FORMULAS.items() if hasattr(np, name)}
UFUNCS = {real: ufunc(real, _BY_UFUNC.get(real)) for real in vars(np).values() if isinstance(real, np.ufunc)}
COMPOSED.update({real: UFUNCS[real] for real in _BY_UFUNC})
