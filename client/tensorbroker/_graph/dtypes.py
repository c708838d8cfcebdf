"""Which dtype a host value gets, and which dtype an op works in."""

import sys
from functools import cache
from typing import Any

import numpy as np

from tensorbroker_protocol.ops.dtypes import BOOL, DTYPES, FLOATS, INTEGERS, NAMES, Array
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE

DType = np.dtype[Any]
Number = bool | int | float | complex

NUMBER_TYPES = frozenset({bool, int, float, complex})
DEFAULTS: dict[type, str] = {bool: "bool", int: "int64", float: "float32", complex: "complex64"}
_NARROWED = {"float64": "float32", "complex128": "complex64"}
_LIMITS = {name: (np.iinfo(name).min, np.iinfo(name).max) for name in INTEGERS}


def name_of(dtype: Any) -> str:
    """Python's float and complex mean the defaults, float32 and complex64."""
    if isinstance(dtype, type) and dtype in DEFAULTS:
        return DEFAULTS[dtype]
    known = np.dtype(dtype)
    name = NAMES.get(known) or NAMES.get(known.newbyteorder("="))
    if name is None:
        raise TypeError(f"a tensor cannot have dtype {known}: it holds bool, integers, floats or complex numbers")
    return name


def host_array(value: Any, dtype: Any = None) -> tuple[Array, str]:
    """A host value as an array, not yet copied or converted, and the dtype that its tensor is to have."""
    if dtype is None and type(value) is np.ndarray and value.dtype in NAMES:
        return value, NAMES[value.dtype]
    if (bits := bfloat16_bits(value)) is not None:
        value = np.left_shift(bits, 16, dtype="uint32").view("float32")
    elif _is_torch(value):
        value = value.numpy(force=True)  # which a parameter needs, and a tensor on a card
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError("a tensor cannot hold a masked array's mask: call .filled() on it first")
    plain = type(value) in NUMBER_TYPES or isinstance(value, list | tuple | range)
    if dtype is not None:
        name = name_of(dtype)
        array = np.asarray(value, name if plain else None)
        name_of(array.dtype)
        return array, name
    array = np.asarray(value)
    if array.dtype == object and not array.ndim and not plain and not isinstance(value, np.ndarray):
        raise TypeError(f"a tensor is made of an array, numbers or lists of them, not of a {type(value).__name__}")
    name = name_of(array.dtype)
    if plain and name in _NARROWED and not _holds_arrays(value):
        name = _NARROWED[name]
    return array, name


def bfloat16_bits(value: Any) -> Array | None:
    """Of a PyTorch tensor or an array of that dtype, which NumPy itself lacks."""
    if _is_torch(value) and value.dtype == (torch := sys.modules["torch"]).bfloat16:
        bits: Array = value.detach().view(torch.uint16).numpy(force=True)
        return bits
    return value.view("uint16") if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16" else None


def _is_torch(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _holds_arrays(value: Any) -> bool:
    """Does a nested list hold anything that has a dtype of its own?"""
    if not isinstance(value, list | tuple):
        return hasattr(value, "dtype")
    return not NUMBER_TYPES.issuperset(map(type, value)) and any(map(_holds_arrays, value))


@cache
def promote(*kinds: str | type) -> str:
    """The common dtype of tensors, given by dtype, and of Python numbers, given by type.

    Tensors promote as in NumPy. A number counts only if it is of a higher kind than all of them.
    """
    names = [kind for kind in kinds if isinstance(kind, str)]
    common = NAMES[np.result_type(*(DTYPES[name] for name in names))] if names else "bool"
    if complex in kinds:
        return NAMES[np.result_type(common, "complex64")] if common in FLOATS else "complex64"
    if float in kinds and common not in FLOATS:
        return "float32"
    return "int64" if int in kinds and common == "bool" else common


@cache
def working_dtype(op: str, *kinds: str | type) -> str:
    """The dtype to which an elementwise op's operands are cast."""
    common = promote(*kinds)
    accepts = ELEMENTWISE[op].accepts
    if op.startswith("bitwise") and common in FLOATS:
        raise TypeError(f"{op} is not defined for {' and '.join(getattr(k, '__name__', str(k)) for k in kinds)}")
    if common in INTEGERS | BOOL and accepts <= FLOATS and op != "imag":
        return "float32"
    if common == "bool" and op not in ("subtract", "negative", "positive", "sign") and accepts >= INTEGERS:
        return common if "bool" in accepts else "int8"
    return common


def precise(dtype: str) -> str:
    """The dtype for work that needs at least float32."""
    return dtype if dtype in FLOATS and dtype != "float16" else "float32"


def fits(number: Number, dtype: str) -> bool:
    if dtype not in INTEGERS or not isinstance(number, int):
        return True
    least, most = _LIMITS[dtype]
    return least <= number <= most
