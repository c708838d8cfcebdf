"""A card's speeds, measured at its start. Cards of one architecture differ tenfold, most of all in tensor cores."""

from collections.abc import Callable
from math import floor, log2

import torch

from tensorbroker_worker.backends.torch.compiler.steps import Traits

_SIDE = 2048
_DOUBLES_SIDE = 1024  # most cards are slow in float64
_STREAMED_BYTES = 2**27  # more than any card's cache
_ROUNDS, _REPEATS = 2, 4


def measure(device: torch.device, has_bfloat16: bool) -> Traits:
    def flops(dtype: torch.dtype, side: int = _SIDE, precision: str = "highest") -> float:
        x = torch.ones((side, side), dtype=dtype, device=device)
        torch.set_float32_matmul_precision(precision)
        try:
            return _rate(2 * side**3, lambda: x @ x)
        finally:
            torch.set_float32_matmul_precision("highest")

    return Traits(
        is_card=True,
        bytes_per_second=_rate(2 * _STREAMED_BYTES, torch.ones(_STREAMED_BYTES // 4, device=device).neg_),
        float32_flops=flops(torch.float32),
        float64_flops=flops(torch.float64, _DOUBLES_SIDE),
        tf32_flops=flops(torch.float32, precision="high"),
        half_flops=flops(torch.float16),
        has_bfloat16=has_bfloat16,
    )


def _rate(amount: int, work: Callable[[], object]) -> float:
    """Down to a power of two, so that a card's next worker most likely cuts long products into the same blocks."""
    work()
    least = float("inf")
    for _ in range(_ROUNDS):
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        work()  # which hides the time that the next takes to start
        start.record()
        for _ in range(_REPEATS):
            work()
        end.record()
        end.synchronize()
        least = min(least, start.elapsed_time(end) / 1000 / _REPEATS)
    return 2.0 ** floor(log2(amount / least))
