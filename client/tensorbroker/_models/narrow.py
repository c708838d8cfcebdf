"""ONNX's types that a tensor lacks. A value of one is held in a wider dtype, and a weight stays as its bits."""

from math import inf, nan
from typing import NamedTuple


class Narrow(NamedTuple):
    name: str
    held_as: str
    bits: int
    largest: float
    digits: int = 0  # of a float, after the point
    least_exponent: int = 0
    beyond: float = nan  # what a larger number becomes
    has_negative_zero: bool = True

    @property
    def least(self) -> float:
        """Of an integer."""
        return self.largest + 1 - (1 << self.bits)


NARROW = {
    16: Narrow("bfloat16", "float32", 16, (2 - 2**-7) * 2.0**127, 7, -126, inf),
    17: Narrow("float8_e4m3fn", "float32", 8, 448, 3, -6),
    18: Narrow("float8_e4m3fnuz", "float32", 8, 240, 3, -7, nan, False),
    19: Narrow("float8_e5m2", "float32", 8, 57344, 2, -14, inf),
    20: Narrow("float8_e5m2fnuz", "float32", 8, 57344, 2, -15, nan, False),
    21: Narrow("uint4", "uint8", 4, 15),
    22: Narrow("int4", "int8", 4, 7),
    23: Narrow("float4_e2m1fn", "float32", 4, 6, 1, 0, 6),
    25: Narrow("uint2", "uint8", 2, 3),
    26: Narrow("int2", "int8", 2, 1),
}
BY_NAME = {kind.name: number for number, kind in NARROW.items()}


def held_as(dtype: str) -> str:
    return NARROW[BY_NAME[dtype]].held_as if dtype in BY_NAME else dtype
