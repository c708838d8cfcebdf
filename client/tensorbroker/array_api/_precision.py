"""Arithmetic that float16 would overflow or round away is done in float32, and its result is cast back."""

from tensorbroker._graph import dtypes
from tensorbroker._tensor.storage import dtype_of
from tensorbroker._tensor.tensor import Tensor


def widened(x: Tensor) -> Tensor:
    """The tensor in float32 at least. Integers become float32 too."""
    return x.astype(dtypes.precise(dtype_of(x)), copy=False)


def narrowed(result: Tensor, x: Tensor) -> Tensor:
    return result.astype("float16") if dtype_of(x) == "float16" else result
