"""Changes of dtype: promotion, casts, rounding to 16 bits, and reading a weight."""

from typing import Any

import numpy as np

from tensorbroker._models.aten.table import HALVES, Value, op, working
from tensorbroker._models.graph import WEIGHT
from tensorbroker._models.narrow import BY_NAME
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.rounding import narrowed
from tensorbroker._tensor.operands import elementwise
from tensorbroker_protocol.symbolic.symbols import VARYING, real

ROUND = "tensorbroker.round"


def cast(x: Value, dtype: str) -> Value:
    if x.dtype.kind == "c" and np.dtype(dtype).kind not in "bc":
        x = x.real
    if x.dtype.kind == "f" and dtype in ("uint8", "int8", "int16"):
        x = x.astype("int32")  # so that a number out of range wraps
    return x.astype(dtype, copy=False)


def number(value: Any, dtype: str) -> Any:
    """A Python number as one of this dtype. As in PyTorch, an integer that does not fit wraps."""
    if type(value) in VARYING:
        return real(float, value) if "float" in dtype else value
    with np.errstate(all="ignore"):
        return np.array(value).astype(dtype).item() if "float" not in dtype else float(value)


def promoted(value: Any, dtype: str, is_rounded: bool) -> Any:
    """With `is_rounded`, it also loses the digits that a float of 16 bits lacks."""
    if value is None or type(value) is tuple:
        return value and tuple([promoted(item, dtype, is_rounded) for item in value])
    if isinstance(value, tb.Tensor):
        return cast(value, working(dtype))
    value = number(value, working(dtype))
    if is_rounded and dtype in HALVES and type(value) is float:
        return _rounded(np, np.array(value, "float32"), dtype).item()
    return value


def _rounded(xp: Any, x: Value, to: str) -> Value:
    return x.astype(to).astype("float32") if to == "float16" else narrowed(xp, x, BY_NAME[to])


@op(ROUND, prefix="")
def rounded(x: Value, to: str) -> Value:
    return _rounded(tb, x, to)


@op(WEIGHT, takes_complex=True, prefix="")
def weight(stored: Value, *, dtype: str) -> Value:
    """Floats that are stored as uint16 are the bits of bfloat16."""
    is_bits = stored.dtype == "uint16" and "float" in dtype
    return tb.Tensor(elementwise("from_bfloat16", stored)) if is_bits else stored


@op("to.device to.dtype to.dtype_layout to.other _to_copy type_as", "casting", takes_complex=True)
def to(x: Value, other: Value = None, *, dtype: str) -> Value:
    return cast(x, dtype)


op("convert_element_type", "casting", takes_complex=True, prefix="prims.")(to)


@op("copy", "casting", promoted="source", takes_complex=True)
def copy(x: Value, source: Value) -> Value:
    return tb.broadcast_to(source, x.shape)
