"""The ops of a decoder's step on the CPU."""

from collections.abc import Generator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS
from tensorbroker_protocol.sampling import draw
from tensorbroker_worker.backends.torch.compiler.steps import Step
from tensorbroker_worker.backends.torch.kernels.segments import Batch, batches, in_parts


def attention(
    step: Step, pairs: tuple[float, int], query: Tensor, key: Tensor, value: Tensor, cache: Tensor, *table: Tensor
) -> Generator[Tensor | None]:
    """Yields None after each part, and at last the result. `pairs` are those of `pairs_at_once`."""

    def taken(batch: Batch) -> list[Tensor]:
        own = places.index_select(0, batch.key_rows).view(len(batch.spans), -1, groups, depth + width)
        return [own[..., :depth], own[..., depth:], batch.padding.to(own.dtype)]

    (_, groups, depth), width, (per_part, per_call) = key.shape, value.shape[2], pairs
    starts, pasts, firsts, pages = (x.numpy() for x in table)
    used = (firsts + (pasts + starts[1:] - starts[:-1]) // PAGE_TOKENS).max(initial=0) + 1
    new, found = _plan(step.attrs, per_call, *(x.tobytes() for x in (starts, pasts, firsts, pages[:used])))
    places = cache.view(len(cache) // (groups * (depth + width)), groups, depth + width)
    places.index_copy_(0, new, torch.cat((key[: len(new)], value[: len(new)]), 2))
    yield from in_parts(step, query, found, taken, per_part)


# All of a step's layers have the same table, and a model has few kinds of layer.
@lru_cache(4)
def _plan(attrs: PackedAttention, most_pairs: int, *table: bytes) -> tuple[Tensor, list[Batch]]:
    """Where the new keys go in the cache, and the batches, whose rows of keys are places in it too."""
    starts, pasts, firsts, pages = (np.frombuffer(x, "int32").astype("int64") for x in table)
    counts = np.diff(starts)
    key_starts = np.r_[0, np.cumsum(pasts + counts)]

    def places(keys: np.ndarray) -> Tensor:
        sequences = np.searchsorted(key_starts, keys, "right") - 1
        page, place = np.divmod(keys - key_starts[sequences], PAGE_TOKENS)
        return torch.from_numpy(pages[firsts[sequences] + page] * PAGE_TOKENS + place)

    found = list(batches(attrs, starts.tolist(), key_starts.tolist(), most_pairs))
    for batch in found:
        batch.key_rows = places(batch.key_rows.numpy())
    new = np.arange(starts[-1]) + np.repeat(np.cumsum(pasts), counts)
    return places(new), found


def sample(logits: Tensor, filters: Tensor, keys: Tensor) -> Tensor:
    return torch.tensor(
        [*map(draw, logits.numpy(), filters.numpy(), keys.numpy().view("uint32"))], dtype=torch.int32
    )
