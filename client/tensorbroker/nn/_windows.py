"""Sliding windows, as a view. Convolutions and pools are products and reductions over it."""

from collections.abc import Iterable, Sequence

from tensorbroker._tensor.storage import view_of, viewed
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.repetition import pad
from tensorbroker_protocol.views import View

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Pairs = list[tuple[int, int]]


def per_axis(name: str, value: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    sizes = arguments.integers(value)
    if len(sizes) not in (1, rank) or any(size < least for size in sizes):
        raise ValueError(f"{name} must be one number or {rank}, each at least {least}, not {value}")
    return sizes * (rank // len(sizes))


def spans(kernel: Sequence[int], dilation: Sequence[int]) -> list[int]:
    return [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation)]


def pairs(padding: Padding, sizes: Sequence[int], span: Sequence[int], stride: Sequence[int]) -> Pairs:
    """What goes before and after each axis. "same" gives ceil(size / stride) windows, with any odd one after."""
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise ValueError(f'padding must be numbers, "same" or "valid", not {padding!r}')
        totals = [max(0, (size - 1) // step * step + wide - size) for size, wide, step in zip(sizes, span, stride)]
        return [(total // 2, total - total // 2) if padding == "same" else (0, 0) for total in totals]
    items = list(padding) if isinstance(padding, Iterable) else [padding]
    if len(items) not in (1, len(sizes)):
        raise ValueError(
            f"padding needs a number or a (before, after) pair for each of {len(sizes)} axes: {padding}"
        )
    return [(both[0], both[1]) for item in items for both in [per_axis("padding", item, 2, least=0)]] * (
        len(sizes) // len(items)
    )


def windows(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Pairs, dilation: Sequence[int], fill: float
) -> Tensor:
    """From (..., *sizes) to (..., *positions, *kernel)."""
    rank = len(kernel)
    padded = pad(x, [(0, 0)] * (x.ndim - rank) + padding, constant_values=fill)
    shape, strides, offset = view_of(padded)
    positions = [
        (size - wide) // step + 1 for size, wide, step in zip(shape[-rank:], spans(kernel, dilation), stride)
    ]
    if any(size < 1 for size in (*positions, *kernel)):
        raise ValueError(
            f"a window of {tuple(spans(kernel, dilation))} does not fit in {shape[-rank:]}, padding included"
        )
    between = [unit * step for unit, step in zip(strides[-rank:], stride)]
    within = [unit * gap for unit, gap in zip(strides[-rank:], dilation)]
    return viewed(
        padded, View((*shape[:-rank], *positions, *kernel), (*strides[:-rank], *between, *within), offset)
    )
