"""How each dtype is held on the device.

WGSL has no type narrower than 32 bits, so bool, float16 and the small integers take a whole word each. That costs
memory, but no two threads ever write to one word. Nothing writes to a published tensor, so a large one stays
packed.
"""

from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import ITEMSIZE, NAMES, Array, Spec

WGSL_TYPES = {
    "bool": "u32",
    "uint8": "u32",
    "uint16": "u32",
    "uint32": "u32",
    "int8": "i32",
    "int16": "i32",
    "int32": "i32",
    "int64": "i64",
    "uint64": "u64",
    "float16": "f32",
    "float32": "f32",
}
HELD_AS: dict[str, np.dtype[Any]] = {
    dtype: np.dtype(f"{name[0]}{int(name[1:]) // 8}") for dtype, name in WGSL_TYPES.items()
}


def unpacked(dtype: str, word: str, index: str) -> str:
    """The element with this index, from the word that it lies in."""
    bits = 8 * ITEMSIZE[dtype]
    start = f"(({index}) & {32 // bits - 1}u) * {bits}u"
    if dtype == "float16":
        return f"from_half(({word} >> ({start})) & 0xffffu)"
    return f"(bitcast<{WGSL_TYPES[dtype]}>({word} << ({32 - bits}u - {start})) >> {32 - bits}u)"


def as_held(array: Array) -> Array:
    # Kernels count on true being 1, and a byte that a client sent may be anything.
    values = array.view(np.uint8) != 0 if array.dtype.kind == "b" else array
    return values.astype(HELD_AS[NAMES[array.dtype]], copy=False)


def device_bytes(spec: Spec) -> int:
    return spec.size * HELD_AS[spec.dtype].itemsize
