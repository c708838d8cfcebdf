"""Convolutions, which as in PyTorch do not flip the kernel.

`padding` is a number, one for each axis, a (before, after) pair for each axis, "same" or "valid".
"""

from tensorbroker._graph import dtypes
from tensorbroker._graph.layers import layer
from tensorbroker._tensor.storage import dtype_of, node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.creation import zeros
from tensorbroker.array_api.manipulation import flip, moveaxis, reshape
from tensorbroker.nn._norms import by_channel
from tensorbroker.nn._windows import Padding, Sizes, pairs, per_axis
from tensorbroker_protocol.ops.layers import Convolution, spans
from tensorbroker_protocol.symbolic.symbols import index


def conv1d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """x is (batch, channels, length), and w is (outputs, channels / groups, width)."""
    return convolve(1, x, w, bias, stride, padding, dilation, groups)


def conv2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """x is (batch, channels, height, width), and w is (outputs, channels / groups, height, width)."""
    return convolve(2, x, w, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """w is (channels, outputs / groups, width)."""
    return convolve_transposed(1, x, w, bias, stride, padding, output_padding, dilation, groups)


def conv_transpose2d(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """w is (channels, outputs / groups, height, width)."""
    return convolve_transposed(2, x, w, bias, stride, padding, output_padding, dilation, groups)


def convolve(
    rank: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    x, w = _operands(rank, x, w, groups)
    if x.ndim == rank + 1:
        return convolve(rank, x[None], w, bias, stride, padding, dilation, groups)[0]
    (_, channels, *sizes), (_, depth, *kernel) = x.shape, w.shape
    if channels != depth * groups:
        raise ValueError(
            f"weights of shape {w.shape} in {groups} group(s) take {depth * groups} channels, not shape {x.shape}"
        )
    steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    before, after = zip(*pairs(padding, sizes, spans(kernel, gaps), steps))
    result = Tensor(
        layer("convolve", Convolution(steps, gaps, before, after, index(groups)), node_of(x), node_of(w))
    )
    return result if bias is None else result + by_channel(bias, result)


def convolve_transposed(
    rank: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Padding,
    output_padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    """A plain convolution of the input with gaps between its elements, by the flipped kernel."""
    x, w = _operands(rank, x, w, groups)
    channels, width, *kernel = w.shape
    if x.shape[-rank - 1] != channels:
        raise ValueError(f"transposed weights of shape {w.shape} take {channels} channels, not shape {x.shape}")
    steps, gaps = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    extras = per_axis("output_padding", output_padding, rank, least=0)
    sizes, span = x.shape[-rank:], spans(kernel, gaps)
    cuts = pairs(padding, [size * step for size, step in zip(sizes, steps)], span, steps)
    reach = [(size - 1) * step + 1 for size, step in zip(sizes, steps)]
    whole = [length + 2 * (wide - 1) + extra for length, wide, extra in zip(reach, span, extras)]
    spread = zeros((*x.shape[:-rank], *whole), dtype=x.dtype, device=x.device)
    spread[(..., *(slice(wide - 1, wide - 1 + length, step) for wide, length, step in zip(span, reach, steps)))] = x
    kept = spread[(..., *(slice(before, max(0, length - after)) for (before, after), length in zip(cuts, whole)))]
    swapped = moveaxis(reshape(flip(w, axis=range(2, w.ndim)), (groups, channels // groups, width, *kernel)), 2, 1)
    return convolve(
        rank, kept, reshape(swapped, (groups * width, channels // groups, *kernel)), bias, 1, 0, gaps, groups
    )


def _operands(rank: int, x: Tensor, w: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    x, w = arguments.tensors([x, w])
    if w.ndim != rank + 2 or x.ndim not in (rank + 1, rank + 2):
        raise ValueError(
            f"a {rank}-D convolution takes tensors of {rank + 2} axes, not shapes {x.shape} and {w.shape}"
        )
    if groups < 1 or w.shape[0] % groups:
        raise ValueError(f"cannot divide weights of shape {w.shape} into {groups} groups")
    dtype = dtypes.promote(dtype_of(x), dtype_of(w))
    return x.astype(dtype, copy=False), w.astype(dtype, copy=False)
