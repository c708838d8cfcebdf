"""The table of elementwise ops. Operands broadcast, and share one dtype: the client casts them first."""

from typing import Literal, NamedTuple

from tensorbroker_protocol.ops.dtypes import (
    ALL,
    BOOL,
    COMPLEX,
    FLOATS,
    INTEGERS,
    NUMBERS,
    REAL_FLOATS,
    REAL_PART,
    REALS,
    Spec,
)
from tensorbroker_protocol.ops.views import broadcast_shapes


class Elementwise(NamedTuple):
    name: str
    arity: int
    accepts: frozenset[str]
    gives: Literal["same", "bool", "real", "float32"] = "same"

    def infer(self, attrs: tuple[()], *operands: Spec) -> Spec:
        if len(operands) != self.arity:
            raise TypeError(f"{self.name} takes {self.arity} operands, not {len(operands)}")
        dtypes = [operand.dtype for operand in operands]
        if self.name == "where" and dtypes.pop(0) != "bool":
            raise TypeError("the condition of where must be bool")
        dtype = dtypes[0]
        if dtype not in self.accepts or dtypes[-1] != dtype:
            raise TypeError(f"{self.name} is not defined for {' and '.join(dict.fromkeys(dtypes))}")
        result = {"same": dtype, "real": REAL_PART.get(dtype, dtype)}.get(self.gives, self.gives)
        return Spec(result, broadcast_shapes(*[operand.shape for operand in operands]))


_ROWS = (
    Elementwise("abs", 1, ALL, "real"),
    Elementwise("acos", 1, FLOATS),
    Elementwise("acosh", 1, FLOATS),
    Elementwise("add", 2, ALL),
    Elementwise("asin", 1, FLOATS),
    Elementwise("asinh", 1, FLOATS),
    Elementwise("atan", 1, FLOATS),
    Elementwise("atan2", 2, REAL_FLOATS),
    Elementwise("atanh", 1, FLOATS),
    Elementwise("bitwise_and", 2, INTEGERS | BOOL),
    Elementwise("bitwise_invert", 1, INTEGERS | BOOL),
    Elementwise("bitwise_left_shift", 2, INTEGERS),
    Elementwise("bitwise_or", 2, INTEGERS | BOOL),
    Elementwise("bitwise_right_shift", 2, INTEGERS),
    Elementwise("bitwise_xor", 2, INTEGERS | BOOL),
    Elementwise("ceil", 1, REALS),
    Elementwise("conj", 1, NUMBERS),
    Elementwise("copysign", 2, REAL_FLOATS),
    Elementwise("cos", 1, FLOATS),
    Elementwise("cosh", 1, FLOATS),
    Elementwise("divide", 2, FLOATS),
    Elementwise("equal", 2, ALL, "bool"),
    Elementwise("erf", 1, REAL_FLOATS),
    Elementwise("exp", 1, FLOATS),
    Elementwise("expm1", 1, FLOATS),
    Elementwise("floor", 1, REALS),
    Elementwise("floor_divide", 2, REALS),
    Elementwise("from_bfloat16", 1, frozenset({"uint16"}), "float32"),  # the number whose upper bits these are
    Elementwise("greater", 2, REALS | BOOL, "bool"),
    Elementwise("greater_equal", 2, REALS | BOOL, "bool"),
    Elementwise("hypot", 2, REAL_FLOATS),
    Elementwise("imag", 1, COMPLEX, "real"),
    Elementwise("isfinite", 1, ALL, "bool"),
    Elementwise("isinf", 1, ALL, "bool"),
    Elementwise("isnan", 1, ALL, "bool"),
    Elementwise("less", 2, REALS | BOOL, "bool"),
    Elementwise("less_equal", 2, REALS | BOOL, "bool"),
    Elementwise("log", 1, FLOATS),
    Elementwise("log10", 1, FLOATS),
    Elementwise("log1p", 1, FLOATS),
    Elementwise("log2", 1, FLOATS),
    Elementwise("logaddexp", 2, REAL_FLOATS),
    Elementwise("maximum", 2, REALS | BOOL),
    Elementwise("minimum", 2, REALS | BOOL),
    Elementwise("multiply", 2, ALL),
    Elementwise("negative", 1, NUMBERS),
    Elementwise("nextafter", 2, REAL_FLOATS),
    Elementwise("not_equal", 2, ALL, "bool"),
    Elementwise("positive", 1, NUMBERS),
    Elementwise("pow", 2, NUMBERS),
    Elementwise("real", 1, NUMBERS, "real"),
    Elementwise("reciprocal", 1, FLOATS),
    Elementwise("remainder", 2, REALS),
    Elementwise("round", 1, NUMBERS),
    Elementwise("scramble", 2, frozenset({"uint64"})),  # Threefry-2x32-20 of a key and a counter, low word first
    Elementwise("sign", 1, NUMBERS),
    Elementwise("signbit", 1, REAL_FLOATS, "bool"),
    Elementwise("sin", 1, FLOATS),
    Elementwise("sinh", 1, FLOATS),
    Elementwise("sqrt", 1, FLOATS),
    Elementwise("square", 1, NUMBERS),
    Elementwise("subtract", 2, NUMBERS),
    Elementwise("tan", 1, FLOATS),
    Elementwise("tanh", 1, FLOATS),
    Elementwise("trunc", 1, REALS),
    Elementwise("where", 3, ALL),
)
ELEMENTWISE = {row.name: row for row in _ROWS}
