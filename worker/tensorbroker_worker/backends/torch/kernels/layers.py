"""Layers, on the operands that `compiler/layers.py` has laid out."""

import math
from collections.abc import Generator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tensorbroker_protocol.ops.dtypes import identity
from tensorbroker_worker.backends.torch.compiler.costs import block_of, part_of
from tensorbroker_worker.backends.torch.compiler.steps import Step
from tensorbroker_worker.backends.torch.kernels import onednn
from tensorbroker_worker.backends.torch.kernels.tensors import HELD, Function

# The kernels multiply a mask by log2(e), which would make the least float -inf, and so hide a key for good.
_LEAST_BIAS = -1e38
_HALF = torch.tensor(0.5)


def normalise(step: Step, x: Tensor, *rows: Tensor) -> Tensor:
    function: Function = functional.layer_norm if step.attrs.centred else functional.rms_norm
    return function(x, x.shape[-1:], *rows, eps=step.attrs.epsilon)


def softmax(step: Step, x: Tensor) -> Tensor:
    return x.log_softmax(-1) if step.attrs.log else x.softmax(-1)


def gelu(step: Step, x: Tensor) -> Tensor:
    return _gelu(x, step.attrs.tanh)


def _gelu(x: Tensor, tanh: bool) -> Tensor:
    if tanh:
        return functional.gelu(x, approximate="tanh")
    # On some processors, PyTorch's own has an erf that is too rough for negative numbers.
    erf = (x * math.sqrt(0.5)).erf_()
    return torch.add(_HALF, erf, alpha=0.5, out=erf).mul_(x)


def pack(step: Step, w: Tensor, *siblings: Tensor) -> Tensor:
    """A weight in oneDNN's layout. A matrix has its siblings' columns after its own."""
    if step.attrs is None:
        return onednn.pack_matrix((torch.cat((w, *siblings), 1) if siblings else w).float())
    attrs, (*outer, height, width) = step.attrs
    padding = attrs.before
    if attrs.before != attrs.after:
        height, width = map(sum, zip(attrs.before, (height, width), attrs.after))
        padding = (0, 0)
    return onednn.pack_filters(w, [*outer, height, width], attrs.steps, padding, attrs.gaps, attrs.groups)


def join(step: Step, *weights: Tensor) -> Tensor:
    result = weights[0].new_zeros(step.spec.shape, dtype=HELD[step.spec.dtype])
    for start, weight in zip(step.attrs.starts, weights):
        result[start : start + len(weight)] = weight
    return result


def saturate(step: Step, x: Tensor) -> Tensor:
    """A cast that stops at the least finite number."""
    return x.clamp(min=torch.finfo(dtype := HELD[step.spec.dtype]).min).to(dtype)


def linear(step: Step, x: Tensor, w: Tensor, row: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    _, packed, gelu = step.attrs
    w = w if packed else onednn.as_matrix(w)
    if residual is not None:
        return onednn.linear_plus(x, w, row, residual)
    if gelu is None:
        return onednn.linear(x, w, row)
    result = onednn.gelu_of_linear(x, w, row, gelu.tanh)
    return result if math.isfinite(result.sum()) else _gelu(onednn.linear(x, w, row), gelu.tanh)


def convolve(step: Step, x: Tensor, w: Tensor, row: Tensor | None = None) -> Tensor:
    attrs, channels_last, packed = step.attrs
    x, padding = _padded(_dense(x, channels_last), attrs, 0, attrs.before == attrs.after)
    if packed:
        result = onednn.convolve(x, w, row, attrs.steps, padding, attrs.gaps, attrs.groups)
    else:
        # The setting is the process's. Only one thread at a time starts a card's convolutions.
        torch.backends.cudnn.allow_tf32 = attrs.precision == "tf32"
        result = functional.conv2d(x, _dense(w, channels_last), row, attrs.steps, padding, attrs.gaps, attrs.groups)
    return result.permute(0, 2, 3, 1) if channels_last else result


def pool(step: Step, x: Tensor) -> Tensor:
    attrs, channels_last, _ = step.attrs
    is_usual = attrs.before == attrs.after and all(2 * n <= size for n, size in zip(attrs.before, attrs.kernel))
    x, padding = _padded(_dense(x, channels_last), attrs, identity(attrs.kind, step.spec.dtype), is_usual)
    if attrs.kind == "max":
        result = functional.max_pool2d(x, attrs.kernel, attrs.steps, padding, attrs.gaps)
    else:
        result = functional.avg_pool2d(x, attrs.kernel, attrs.steps, padding, divisor_override=1)
    return result.permute(0, 2, 3, 1) if channels_last else result


def _dense(x: Tensor, channels_last: bool) -> Tensor:
    """PyTorch tells a layout by all of its strides, even those of axes of size 1."""
    _, channels, height, width = x.shape
    inner = (1, width * channels, channels) if channels_last else (height * width, width, 1)
    return x.as_strided(x.shape, (channels * height * width, *inner))


def _padded(x: Tensor, attrs: Any, fill: float, by_kernel: bool) -> tuple[Tensor, tuple[int, ...]]:
    """The images, and the padding that is left to the kernel."""
    (top, left), (bottom, right) = attrs.before, attrs.after
    return (x, attrs.before) if by_kernel else (functional.pad(x, (left, right, top, bottom), value=fill), (0, 0))


def bias(step: Step, mask: Tensor) -> Tensor:
    """A mask as what is added to the scores, in rows of the length that the kernels like."""
    result = mask.new_zeros(step.spec.shape, dtype=HELD[step.spec.dtype])
    if mask.dtype == torch.bool:
        result[..., : step.attrs].masked_fill_(~mask, -math.inf)
    else:
        result[..., : step.attrs] = torch.where(mask.isneginf(), mask, mask.clamp(min=_LEAST_BIAS))
    return result


def attention(
    step: Step, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, first: int = 0
) -> Tensor:
    """`first` is the position of the first query."""
    scale, causal, _ = step.attrs
    queries, keys = query.shape[2], key.shape[2]
    query, key, value = map(_evenly, (query, key, value))
    if mask is not None:
        mask = _evenly(mask)
        mask = mask[(*(slice(None if stride else 1) for stride in mask.stride()[:3]), slice(keys))]
    if causal and (mask is not None or first):
        later = query.new_full((queries, keys), -math.inf).triu_(first + 1)
        mask, causal = later if mask is None else mask + later, False
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale
    ).transpose(1, 2)


def _evenly(x: Tensor) -> Tensor:
    """The kernels check the alignment of all strides, even those of axes of size 1."""
    if 1 not in x.shape:
        return x
    return x.as_strided(x.shape, [*(stride * (size > 1) for size, stride in zip(x.shape[:3], x.stride())), 1])


def in_parts(step: Step, x: Tensor, *others: Tensor) -> Generator[Tensor | None]:
    """A long layer. Yields None after each part, and at last the result."""
    result = x.new_empty(step.spec.shape)
    part, whole = (block_of(step)[:-1], result.shape) if step.op == "linear" else (part_of(step), x.shape)
    for starts in product(*map(range, [0] * len(part), whole, part)):
        cuts = tuple([slice(start, start + size) for start, size in zip(starts, part)])
        if step.op == "linear":
            result[cuts] = linear(step, x[cuts[:-1]], *[own[cut] for own, cut in zip(others, _of_linear(cuts))])
        elif step.op == "convolve":
            result[cuts] = convolve(step, x[cuts], *others)
        else:
            key, value, *masks = others
            seen = (*cuts[:2], slice(cuts[2].stop if step.attrs.causal else None))
            mask = masks[0][cuts[: 2 + (masks[0].shape[2] > 1)]] if masks else None
            result[cuts[0], cuts[2], cuts[1]] = attention(step, x[cuts], key[seen], value[seen], mask, starts[2])
        yield None
    yield result


def _of_linear(cuts: tuple[slice, ...]) -> list[tuple[slice, ...]]:
    """For a block of a product's result, those of its matrix, its bias and its residual."""
    return [(slice(None), cuts[-1]), cuts[-1:], cuts]


FUNCTIONS = {
    function.__name__: function
    for function in (attention, bias, convolve, gelu, join, linear, normalise, pack, pool, saturate, softmax)
}
