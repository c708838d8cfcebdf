"""Rounding to a type that tensors lack."""

from typing import Any

import numpy as np

from tensorbroker._models.narrow import NARROW
from tensorbroker._models.shared.values import Value
from tensorbroker._tensor.operands import elementwise
from tensorbroker._tensor.tensor import Tensor


def narrowed(xp: Any, x: Value, to: int, saturate: int = 0) -> Value:
    """The nearest value of that type, in the dtype that holds it. Integers wrap."""
    kind = NARROW[to]
    if x.dtype.kind == "f" and not kind.digits:
        # ONNX leaves a float that is out of range undefined, and its reference gives 0.
        x = xp.where((x > kind.least - 1) & (x < kind.largest + 1), x, 0)
    x = xp.astype(x, "float32" if kind.digits else "int32")
    if not kind.digits:
        return xp.astype(((x - int(kind.least)) & (2**kind.bits - 1)) + int(kind.least), kind.held_as)
    size = abs(x)
    exponent = xp.clip(xp.floor(xp.log2(xp.where(size > 0, size, 1))), kind.least_exponent, 126)
    if xp is np:
        unit = np.ldexp(np.float32(1), exponent.astype("int32"))
    else:
        unit = Tensor(elementwise("from_bfloat16", (exponent + 127).astype("uint16") << 7))
    # From 2**127 up the unit would have no normal reciprocal, so the steps are halved instead.
    steps = xp.astype(xp.where(size >= 2.0**127, 2.0 ** (kind.digits - 1), 2.0**kind.digits), "float32")
    near = xp.round(size / unit * steps) / steps * unit
    near = xp.where(near > kind.largest, kind.largest if saturate and kind.bits == 8 else kind.beyond, near)
    signed = xp.copysign(near, x)
    return signed if kind.has_negative_zero else xp.where(near == 0, 0, signed)
