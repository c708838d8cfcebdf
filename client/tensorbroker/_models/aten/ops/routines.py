"""Fourier transforms and linear algebra."""

from typing import Any

from tensorbroker._models.aten.table import Ints, Value, op
from tensorbroker._models.shared import functions as tb

# By PyTorch's numbers for no scaling, by the root of the size, and by the size.
_FORWARDS: Any = ("backward", "ortho", "forward")
_BACKWARDS: Any = _FORWARDS[::-1]


@op("_fft_c2c", takes_complex=True)
def transform(x: Value, dims: Ints, scaling: int, is_forward: bool) -> Value:
    if is_forward:
        return tb.fft.fftn(x, axes=dims, norm=_FORWARDS[scaling])
    return tb.fft.ifftn(x, axes=dims, norm=_BACKWARDS[scaling])


@op("_fft_r2c", takes_complex=True)
def from_real(x: Value, dims: Ints, scaling: int, is_one_sided: bool) -> Value:
    return (tb.fft.rfftn if is_one_sided else tb.fft.fftn)(x, axes=dims, norm=_FORWARDS[scaling])


@op("_fft_c2r", takes_complex=True)
def to_real(x: Value, dims: Ints, scaling: int, size: int) -> Value:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), size]
    return tb.fft.irfftn(x, s=sizes, axes=dims, norm=_BACKWARDS[scaling])


op("linalg_det det")(lambda x: tb.linalg.det(x))
op("linalg_inv inverse")(lambda x: tb.linalg.inv(x))


@op("_cdist_forward")
def distances(a: Value, b: Value, order: float, by_products: Any) -> Value:
    return tb.linalg.vector_norm(a[..., :, None, :] - b[..., None, :, :], axis=-1, ord=order)
