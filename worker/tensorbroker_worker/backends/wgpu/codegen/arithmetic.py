"""Each elementwise op as a WGSL expression. The functions that they call are in shaders/."""

from tensorbroker_protocol.ops.dtypes import ITEMSIZE, SIGNED
from tensorbroker_worker.backends.wgpu.codegen.storage import WGSL_TYPES

_SAME = "{0}"
_ORDERED = " && !is_nan({0}) && !is_nan({1})"

# keep() hides a value from the driver's compiler, which would otherwise regroup sums and fold x - x to 0.
_FLOAT = {
    "abs": "magnitude({0})",
    "acos": "arc_cos({0})",
    "acosh": "area_cosh({0})",
    "add": "keep({0} + {1})",
    "asin": "arc_sin({0})",
    "asinh": "area_sinh({0})",
    "atan": "arc_tan({0})",
    "atan2": "arc_tan2({0}, {1})",
    "atanh": "area_tanh({0})",
    "ceil": "with_sign(ceil({0}), {0})",
    "conj": _SAME,
    "copysign": "with_sign({0}, {1})",
    "cos": "cosine({0})",
    "cosh": "hyperbolic_cos({0})",
    "divide": "quotient({0}, {1})",
    "equal": "u32({0} == {1}" + _ORDERED + ")",
    "erf": "error_function({0})",
    "exp": "exponential({0})",
    "expm1": "exp_minus_one({0})",
    "floor": "with_sign(floor({0}), {0})",
    "floor_divide": "floor_quotient({0}, {1})",
    "greater": "u32({0} > {1}" + _ORDERED + ")",
    "greater_equal": "u32({0} >= {1}" + _ORDERED + ")",
    "hypot": "scaled_hypot({0}, {1})",
    "isfinite": "u32(is_finite({0}))",
    "isinf": "u32(is_inf({0}))",
    "isnan": "u32(is_nan({0}))",
    "less": "u32(({0} < {1})" + _ORDERED + ")",
    "less_equal": "u32({0} <= {1}" + _ORDERED + ")",
    "log": "natural_log({0})",
    "log10": "decimal_log({0})",
    "log1p": "log_one_plus({0})",
    "log2": "binary_log({0})",
    "logaddexp": "log_add_exp({0}, {1})",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "multiply": "keep({0} * {1})",
    "negative": "negated({0})",
    "nextafter": "next_after({0}, {1})",
    "not_equal": "u32(!({0} == {1}" + _ORDERED + "))",
    "positive": _SAME,
    "pow": "power({0}, {1})",
    "real": _SAME,
    "reciprocal": "quotient(1.0, {0})",
    "remainder": "floor_remainder({0}, {1})",
    "round": "with_sign(round({0}), {0})",
    "sign": "signum({0})",
    "signbit": "u32(is_negative({0}))",
    "sin": "sine({0})",
    "sinh": "hyperbolic_sin({0})",
    "sqrt": "square_root({0})",
    "square": "keep({0} * {0})",
    "subtract": "keep(keep({0}) - {1})",
    "tan": "tangent({0})",
    "tanh": "hyperbolic_tan({0})",
    "trunc": "with_sign(trunc({0}), {0})",
    "where": "select({2}, {1}, {0} != 0u)",
}

# {T} is the operands' WGSL type. Results narrower than it are wrapped afterwards.
_INTEGER = {
    "abs": "select({0}, {T}(0) - {0}, ({0} < {T}(0)))",
    "add": "{0} + {1}",
    "bitwise_and": "{0} & {1}",
    "bitwise_invert": "~{0}",
    "bitwise_left_shift": "shift_left_{T}({0}, {1})",
    "bitwise_or": "{0} | {1}",
    "bitwise_right_shift": "shift_right_{T}({0}, {1})",
    "bitwise_xor": "{0} ^ {1}",
    "equal": "u32({0} == {1})",
    "floor_divide": "floor_quotient_{T}({0}, {1})",
    "from_bfloat16": "from_bits({0} << 16u)",
    "greater": "u32({0} > {1})",
    "greater_equal": "u32({0} >= {1})",
    "isfinite": "1u",
    "isinf": "0u",
    "isnan": "0u",
    "less": "u32({1} > {0})",
    "less_equal": "u32({0} <= {1})",
    "maximum": "max({0}, {1})",
    "minimum": "min({0}, {1})",
    "multiply": "{0} * {1}",
    "negative": "{T}(0) - {0}",
    "not_equal": "u32({0} != {1})",
    "pow": "power_{T}({0}, {1})",
    "remainder": "floor_remainder_{T}({0}, {1})",
    "scramble": "threefry({0}, {1})",
    "sign": "{T}({0} > {T}(0)) - {T}({T}(0) > {0})",
    "square": "{0} * {0}",
    "subtract": "{0} - {1}",
    "where": _FLOAT["where"],
} | dict.fromkeys(("ceil", "conj", "floor", "positive", "real", "round", "trunc"), _SAME)

_HALF = _FLOAT | {"nextafter": "next_half({0}, {1})"}
_BOOL = _INTEGER | {"add": "{0} | {1}", "bitwise_invert": "{0} ^ 1u"}


def apply(op: str, operand_dtype: str, dtype: str, *operands: str) -> str:
    """`operands` are names or indexed names, since a row may use one twice."""
    if op == "cast":
        return cast(operands[0], operand_dtype, dtype)
    table = {"float32": _FLOAT, "float16": _HALF, "bool": _BOOL}.get(operand_dtype, _INTEGER)
    return wrapped(table[op].format(*operands, T=WGSL_TYPES[operand_dtype]), dtype)


def can_fault(op: str, dtype: str) -> bool:
    return op == "pow" and dtype in SIGNED


def wrapped(value: str, dtype: str) -> str:
    """Cut a word to a narrower type, as overflow or rounding would."""
    if dtype == "float16":
        return f"to_half({value})"
    spare = 32 - 8 * ITEMSIZE[dtype]
    if spare <= 0 or dtype == "bool":
        return value
    return f"((({value}) << {spare}u) >> {spare}u)"


def cast(value: str, source: str, dtype: str) -> str:
    old, new = WGSL_TYPES[source], WGSL_TYPES[dtype]
    if dtype == "bool":
        return f"u32(size_bits({value}) != 0u)" if old == "f32" else f"u32({value} != {old}(0))"
    if new == "f32":
        return wrapped(f"keep(f32({value}))", dtype)
    if old == "f32":
        # Through a signed word, so that small unsigned types wrap negative numbers as NumPy does on x86.
        old = new if ITEMSIZE[dtype] >= 4 else "i32"
        value = f"{old}({value})"
    # Width changes first, within the source's signedness, so that the sign is extended.
    resized = f"{old[0]}{new[1:]}({value})"
    if (old[1:], new[1:]) == ("32", "64"):
        # Mesa 22.3 turns a comparison of a widened number with a constant into a wrong 32-bit one.
        resized += f" + {old[0]}64(p.zero)"
    return wrapped(f"bitcast<{new}>({resized})", dtype)
