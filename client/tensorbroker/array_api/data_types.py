"""Dtypes and casts. The dtypes are NumPy's own objects, so `x.dtype == np.float32` holds."""

import builtins
from typing import Any

import numpy as np

from tensorbroker import _dtypes as dtypes
from tensorbroker._dtypes import NUMBER_TYPES, DType
from tensorbroker._tensor import Tensor, cast, dtype_of, node_of
from tensorbroker.array_api import _arguments as arguments
from tensorbroker_protocol.dtypes import DTYPES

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


def astype(x: Tensor, dtype: Any, /, *, copy: builtins.bool = True) -> Tensor:
    x, name = arguments.tensor(x), dtypes.name_of(dtype)
    return x if not copy and dtype_of(x) == name else Tensor(cast(node_of(x), name))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that tensors, dtypes and Python numbers promote to."""
    if not arrays_and_dtypes:
        raise ValueError("result_type needs at least one tensor or dtype")
    kinds: list[Any] = [
        type(item) if type(item) in NUMBER_TYPES else dtypes.name_of(item.dtype if _is_array(item) else item)
        for item in arrays_and_dtypes
    ]
    return DTYPES[dtypes.promote(*kinds)]


def _is_array(item: Any) -> builtins.bool:
    return isinstance(item, Tensor | np.ndarray | np.generic)
