"""oneDNN's kernels, and its layouts of weights. They are private to PyTorch, whose own compiler calls them."""

import ctypes
import logging
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

log = logging.getLogger(__name__)

Sizes = Sequence[int]


def pack_matrix(w: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(w.T.contiguous(), None)


def as_matrix(w: Tensor) -> Tensor:
    """What stands in for a packed one. oneDNN's fast kernels read it by rows or by columns, with no gaps.

    A block with gaps is copied in the order in which it is stored, since a copy that transposes is far slower.
    """
    return w.contiguous().T if w.stride(-1) == 1 else w.T.contiguous()


def pack_filters(w: Tensor, images: Sizes, steps: Sizes, padding: Sizes, gaps: Sizes, groups: int) -> Tensor:
    return torch.ops.mkldnn._reorder_convolution_weight(w.contiguous(), padding, steps, gaps, groups, images)


def layout_of(packed: Tensor) -> int:
    """Tells one weight's layouts apart by their bytes. Mistaking one for another would only cost time."""
    content = (ctypes.c_char * torch.ops.mkldnn._nbytes(packed)).from_address(torch.ops.mkldnn.data_ptr(packed))
    return zlib.crc32(content)


def linear(x: Tensor, packed: Tensor, row: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), packed, row, "none", [], "")


def linear_plus(x: Tensor, packed: Tensor, row: Tensor | None, residual: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.binary(x.contiguous(), residual.contiguous(), packed, row, "add")


def gelu_of_linear(x: Tensor, packed: Tensor, row: Tensor | None, tanh: bool) -> Tensor:
    """Its error is that of the product's own rounding. It may overflow, or give NaN for an infinity."""
    form = "tanh" if tanh else "none"
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), packed, row, "gelu", [], form)


def convolve(
    x: Tensor, packed: Tensor, row: Tensor | None, steps: Sizes, padding: Sizes, gaps: Sizes, groups: int
) -> Tensor:
    return torch.ops.mkldnn._convolution_pointwise.default(
        x, packed, row, padding, steps, gaps, groups, "none", [], ""
    )


def is_usable() -> bool:
    """Any release may change these functions, so they are used only if they agree with the public ones."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    # Small whole numbers add up exactly, in any order. No two settings are alike, so a swap of them shows.
    numbers, settings = torch.arange(4 * 9 * 11) % 7 - 3.0, ((2, 1), (1, 3), (1, 2), 2)
    x, row = numbers.view(1, 9, 11, 4).permute(0, 3, 1, 2), numbers[:6]
    matrix, filters = numbers[:66].view(11, 6), numbers[:72].view(6, 2, 2, 3)
    try:
        packed = pack_filters(filters, x.shape, *settings)
        layout_of(packed)
        if not convolve(x, packed, row, *settings).equal(functional.conv2d(x, filters, row, *settings)):
            raise ArithmeticError("a convolution came out wrong")
        product = x @ matrix + row
        for packed, tanh, form in ((pack_matrix(matrix), False, "none"), (as_matrix(matrix), True, "tanh")):
            results = linear(x, packed, row), linear_plus(x, packed, row, product) / 2
            if not all(map(product.equal, results)):
                raise ArithmeticError("a product came out wrong")
            expected = functional.gelu(product / 8, approximate=form)
            if not gelu_of_linear(x / 8, packed, row / 8, tanh).allclose(expected, atol=1e-5):
                raise ArithmeticError("a GELU came out wrong")
    except Exception as error:
        log.warning(
            "layers run slower, since PyTorch %s has changed its oneDNN calls: %s", torch.__version__, error
        )
        return False
    return True
