"""The arguments that say where sliding windows lie, and the windows as a view."""

from collections.abc import Iterable, Sequence

from tensorbroker._tensor.storage import node_of, restrided
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api.repetition import pad
from tensorbroker_protocol.ops.layers import Pool, windows_of

Sizes = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]
Pairs = list[tuple[int, int]]


def per_axis(name: str, value: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    sizes = arguments.integers(value)
    if len(sizes) not in (1, rank) or any(size < least for size in sizes):
        raise ValueError(f"{name} must be one number or {rank}, each at least {least}, not {value}")
    return sizes * (rank // len(sizes))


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
    before, after = zip(*padding)
    attrs = Pool(tuple(stride), tuple(dilation), before, after, tuple(kernel), "")
    padded = node_of(pad(x, [(0, 0)] * (x.ndim - len(kernel)) + padding, constant_values=fill))
    return Tensor(restrided(padded, windows_of(attrs, x.shape, attrs.kernel)))
