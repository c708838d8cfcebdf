"""Element types, and the dtype and shape that together describe a tensor."""

from math import inf, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]

BOOL = frozenset({"bool"})
SIGNED = frozenset({"int8", "int16", "int32", "int64"})
UNSIGNED = frozenset({"uint8", "uint16", "uint32", "uint64"})
REAL_FLOATS = frozenset({"float16", "float32", "float64"})
COMPLEX = frozenset({"complex64", "complex128"})
INTEGERS = SIGNED | UNSIGNED
FLOATS = REAL_FLOATS | COMPLEX
REALS = INTEGERS | REAL_FLOATS
NUMBERS = REALS | COMPLEX
ALL = NUMBERS | BOOL
REAL_PART = {"complex64": "float32", "complex128": "float64"}

DTYPES: dict[str, np.dtype[Any]] = {name: np.dtype(name) for name in sorted(ALL)}
ITEMSIZE = {name: dtype.itemsize for name, dtype in DTYPES.items()}
NAMES = {dtype: name for name, dtype in DTYPES.items()}

# What the factors and the result of a product of float32 may be rounded to.
PRECISIONS = ("highest", "tf32", "float16", "bfloat16")

MAX_RANK = 32
MAX_ELEMENTS = 2**48


class Spec(NamedTuple):
    dtype: str
    shape: Shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]

    def checked(self) -> "Spec":
        if self.dtype not in ALL:
            raise TypeError(f"unknown dtype {self.dtype!r:.40}")
        if len(self.shape) > MAX_RANK:
            raise ValueError(f"a tensor has at most {MAX_RANK} axes, not {len(self.shape)}")
        for size in self.shape:  # not by `min`, whose comparisons would each guard a symbol
            if size < 0:
                raise ValueError(f"shape {self.shape} has a negative size")
        if prod(filter(None, self.shape)) > MAX_ELEMENTS:
            raise ValueError(f"shape {self.shape} is too large: a tensor has at most 2**48 elements")
        return self

    def over(self, buffer: Any) -> Array:
        """The array that the start of `buffer` holds, without a copy."""
        return np.ndarray(self.shape, DTYPES[self.dtype], buffer)


def check_precision(precision: str) -> None:
    if precision not in PRECISIONS:
        raise ValueError(f"unknown precision {precision!r:.40}")


def identity(kind: str, dtype: str) -> Any:
    """The value that changes no reduction of this kind."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    largest = kind.endswith("min")
    if dtype in INTEGERS:
        return np.iinfo(dtype).max if largest else np.iinfo(dtype).min
    return largest if dtype == "bool" else inf if largest else -inf


def scalar_bytes(value: Any, dtype: str) -> bytes:
    """A number as it stands in a run's list of scalars."""
    if dtype in ("float64", "complex128") or (dtype, type(value)) == ("int64", int):  # these cannot warn
        return np.array(value, dtype).tobytes()
    with np.errstate(over="ignore"):
        return np.array(value, dtype).tobytes().ljust(scalar_width(dtype), b"\0")


def scalar_width(dtype: str) -> int:
    """The bytes that a scalar takes in a run's list of scalars."""
    return max(8, ITEMSIZE[dtype])


def raw_bytes(array: Array) -> Array:
    """A contiguous array's memory, as flat bytes."""
    return array.reshape(-1).view(np.uint8)
