"""Dtypes and casts. The dtypes are NumPy's own objects, so `x.dtype == np.float32` holds."""

import builtins
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import dtypes
from tensorbroker._graph.dtypes import NUMBER_TYPES, DType
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.creation import asarray
from tensorbroker_protocol.ops.dtypes import DTYPES

bool = np.dtype("bool")
int8 = np.dtype("int8")
int16 = np.dtype("int16")
int32 = np.dtype("int32")
int64 = np.dtype("int64")
uint8 = np.dtype("uint8")
uint16 = np.dtype("uint16")
uint32 = np.dtype("uint32")
uint64 = np.dtype("uint64")
float16 = np.dtype("float16")
float32 = np.dtype("float32")
float64 = np.dtype("float64")
complex64 = np.dtype("complex64")
complex128 = np.dtype("complex128")


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def astype(x: Tensor, dtype: Any, /, *, copy: builtins.bool = True, device: Device | None = None) -> Tensor:
    x = arguments.tensor(x)
    return asarray(x, dtype=dtypes.name_of(dtype), device=device, copy=copy or None)


def can_cast(from_: Any, to: Any, /) -> builtins.bool:
    """Does promotion with `to` give `to`?"""
    return result_type(from_, to) == _dtype(to)


def finfo(type: Any, /) -> FloatInfo:
    limits = np.finfo(_dtype(type))
    eps, largest, smallest = map(float, (limits.eps, limits.max, limits.smallest_normal))
    return FloatInfo(limits.bits, eps, largest, -largest, smallest, limits.dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    limits = np.iinfo(_dtype(type))
    return IntegerInfo(limits.bits, limits.max, limits.min, limits.dtype)


def isdtype(dtype: Any, kind: Any) -> builtins.bool:
    """`kind` is a dtype, a name like "real floating", or a tuple of those."""
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that tensors, dtypes and Python numbers promote to."""
    if not arrays_and_dtypes:
        raise ValueError("result_type needs at least one tensor or dtype")
    kinds: list[Any] = [
        item.__class__ if item.__class__ in NUMBER_TYPES else _dtype(item).name for item in arrays_and_dtypes
    ]
    return DTYPES[dtypes.promote(*kinds)]


def _dtype(item: Any) -> DType:
    return DTYPES[dtypes.name_of(item.dtype if isinstance(item, Tensor | np.ndarray | np.generic) else item)]
