"""Pools over the last axes. `stride` is the kernel's size by default. `ceil_mode` keeps a last, partial window."""

import math
from collections.abc import Sequence

from tensorbroker._graph.layers import layer
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api.creation import ones
from tensorbroker.nn._windows import Padding, Pairs, Sizes, pairs, per_axis, windows
from tensorbroker_protocol.ops.layers import Pool, spans


def max_pool1d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    *,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return max_pool(1, x, kernel_size, stride, padding, dilation, ceil_mode)


def max_pool2d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    *,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Tensor:
    return max_pool(2, x, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool1d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    *,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    return avg_pool(1, x, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)


def avg_pool2d(
    x: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    *,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    return avg_pool(2, x, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)


class Pooling:
    """Where a pool's windows lie."""

    def __init__(
        self,
        rank: int,
        x: Tensor,
        kernel: Sizes,
        stride: Sizes | None,
        padding: Padding,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> None:
        if x.ndim < rank:
            raise ValueError(f"cannot pool {rank} axes of shape {x.shape}")
        self.kernel, self.gaps = per_axis("kernel_size", kernel, rank), per_axis("dilation", dilation, rank)
        self.steps = self.kernel if stride is None else per_axis("stride", stride, rank)
        self.axes = range(-rank, 0)
        sizes, span = x.shape[-rank:], spans(self.kernel, self.gaps)
        self.padding = pairs(padding, sizes, span, self.steps)
        self.overhang = [0] * rank
        for axis, (size, wide, step, (before, after)) in enumerate(zip(sizes, span, self.steps, self.padding)):
            missing = (wide - before - size - after) % step
            # The extra window must start before the padding at the end.
            if ceil_mode and after + missing < wide:
                self.overhang[axis] = missing

    def windows(self, x: Tensor, fill: float) -> Tensor:
        return windows(x, self.kernel, self.steps, self._widths(self.padding), self.gaps, fill)

    def reduce(self, kind: str, x: Tensor, padding: Pairs | None = None) -> Tensor:
        before, after = zip(*self._widths(padding or self.padding))
        return Tensor(layer("pool", Pool(self.steps, self.gaps, before, after, self.kernel, kind), node_of(x)))

    def _widths(self, padding: Pairs) -> Pairs:
        return [(before, after + extra) for (before, after), extra in zip(padding, self.overhang)]

    def counts(self, sizes: Sequence[int], like: Tensor, include_padding: bool) -> Tensor | int:
        """How many elements each window averages."""
        if not any(self.overhang) and (include_padding or not any(map(any, self.padding))):
            return math.prod(self.kernel)
        if include_padding:
            sizes = [size + sum(pair) for size, pair in zip(sizes, self.padding)]
        marks = ones(sizes, dtype=like.dtype, device=like.device)
        return self.reduce("sum", marks, [(0, 0)] * len(sizes) if include_padding else None)


def max_pool(
    rank: int, x: Tensor, kernel: Sizes, stride: Sizes | None, padding: Padding, dilation: Sizes, ceil_mode: bool
) -> Tensor:
    x = arguments.tensor(x)
    return Pooling(rank, x, kernel, stride, padding, dilation, ceil_mode).reduce("max", x)


def avg_pool(
    rank: int,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes | None,
    padding: Padding,
    dilation: Sizes,
    ceil_mode: bool,
    include_padding: bool,
) -> Tensor:
    x = arguments.tensor(x)
    pooling = Pooling(rank, x, kernel, stride, padding, dilation, ceil_mode)
    totals = pooling.reduce("sum", widened(x))
    return narrowed(totals / pooling.counts(x.shape[-rank:], totals, include_padding), x)
