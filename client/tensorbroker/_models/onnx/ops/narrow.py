"""Reading a weight that is stored in a narrow type."""

import math
from typing import Any

from tensorbroker._models.graph import UNPACK
from tensorbroker._models.narrow import NARROW
from tensorbroker._models.onnx.ops.table import Ints, Value, op
from tensorbroker._tensor.operands import elementwise
from tensorbroker._tensor.tensor import Tensor


def fields(xp: Any, packed: Value, bits: int, axis: int = -1) -> Value:
    """Each byte's numbers, the lowest first, along a new axis."""
    shifts = xp.arange(8 // bits, device=packed.device).astype("uint8") * bits
    return (xp.expand_dims(packed, axis) >> xp.reshape(shifts, (-1, *(1,) * (-1 - axis)))) & (2**bits - 1)


@op(UNPACK)
def unpack(xp: Any, stored: Value, values: Value = None, /, *, kind: int, shape: Ints) -> Value:
    """`values` has the float that each pattern of bits stands for."""
    bits, dtype = NARROW[kind].bits, NARROW[kind].held_as
    if bits == 16:
        return Tensor(elementwise("from_bfloat16", xp.reshape(stored, shape)))
    codes = stored if bits == 8 else fields(xp, stored, bits)
    if values is not None:
        codes = xp.take(values, codes.astype("int32"))
    elif dtype == "int8":
        codes = (codes.astype(dtype) << 8 - bits) >> 8 - bits
    return xp.reshape(xp.reshape(codes, -1)[: math.prod(shape)], shape)
