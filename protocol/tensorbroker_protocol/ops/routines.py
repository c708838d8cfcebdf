"""Decompositions and Fourier transforms: ops that work on the last one or two axes, and repeat over the rest.

A node has one value. So a routine with several results gives them flattened and joined along its last axis,
in its operand's dtype, and `parts` says what they are.
"""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import COMPLEX, REAL_PART, Shape, Spec

_PRECISE = COMPLEX | {"float32", "float64"}
_COMPLEX_OF = {real: whole for whole, real in REAL_PART.items()}


class Length(NamedTuple):
    """The length of a transform's signal. The operand is cut or padded with zeros to fit."""

    n: int


class Decomposition(NamedTuple):
    name: str
    square: bool
    parts: Callable[[int, int, int], list[Shape]]  # of the rows, the columns and the lesser of the two

    def infer(self, attrs: tuple[()], x: Spec) -> Spec:
        _check_matrix(self.name, x, self.square)
        parts = self.parts(x.shape[-2], x.shape[-1], min(x.shape[-2:]))
        return Spec(x.dtype, (*x.shape[:-2], sum([prod(shape) for shape in parts])))


_ROWS = (
    Decomposition("cholesky", True, lambda m, n, k: [(n, n)]),
    Decomposition("det", True, lambda m, n, k: [()]),
    Decomposition("eigh", True, lambda m, n, k: [(n,), (n, n)]),
    Decomposition("eigvalsh", True, lambda m, n, k: [(n,)]),
    Decomposition("inv", True, lambda m, n, k: [(n, n)]),
    Decomposition("qr", False, lambda m, n, k: [(m, k), (k, n)]),
    Decomposition("qr_complete", False, lambda m, n, k: [(m, m), (m, n)]),
    Decomposition("slogdet", True, lambda m, n, k: [(), ()]),
    Decomposition("svd", False, lambda m, n, k: [(m, k), (k,), (k, n)]),
    Decomposition("svd_complete", False, lambda m, n, k: [(m, m), (k,), (n, n)]),
    Decomposition("svdvals", False, lambda m, n, k: [(k,)]),
)
DECOMPOSITIONS = {row.name: row for row in _ROWS}


def _check_matrix(name: str, x: Spec, square: bool) -> None:
    if x.dtype not in _PRECISE:
        raise TypeError(f"{name} is not defined for {x.dtype}")
    if len(x.shape) < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise ValueError(f"{name} needs {'square ' if square else ''}matrices, not shape {x.shape}")


def solve(attrs: tuple[()], a: Spec, b: Spec) -> Spec:
    """x such that a (..., n, n) times x is b (..., n, k)."""
    _check_matrix("solve", a, square=True)
    if a.dtype != b.dtype or a.shape[:-1] != b.shape[:-1]:
        raise ValueError(f"cannot solve a system of {a} for {b}")
    return b


class Transform(NamedTuple):
    """None of these scales its result."""

    name: str
    real_signal: bool
    inverse: bool

    def infer(self, attrs: Length, x: Spec) -> Spec:
        results = REAL_PART if self.inverse else _COMPLEX_OF
        dtype = results.get(x.dtype) if self.real_signal else x.dtype if x.dtype in COMPLEX else None
        if dtype is None:
            raise TypeError(f"{self.name} is not defined for {x.dtype}")
        if not x.shape or attrs.n < 1:
            raise ValueError(f"cannot take {self.name} of {attrs.n} points over shape {x.shape}")
        return Spec(dtype, (*x.shape[:-1], attrs.n // 2 + 1 if self.real_signal and not self.inverse else attrs.n))


TRANSFORMS = {
    name: Transform(name, real_signal="r" in name, inverse=name.startswith("i"))
    for name in ("fft", "ifft", "rfft", "irfft")
}
ROUTINES = frozenset({*DECOMPOSITIONS, *TRANSFORMS, "solve"})
