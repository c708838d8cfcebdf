"""The ops on packed tokens on the CPU, where the boundaries can be read."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tensorbroker_protocol.ops.dtypes import identity, raw_bytes
from tensorbroker_protocol.ops.rules import operations
from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_worker.backends.segments import blocks
from tensorbroker_worker.backends.torch.compiler.costs import LEAST_QUERIES, PRODUCT_SECONDS, SCORES_AT_ONCE
from tensorbroker_worker.backends.torch.compiler.steps import Step
from tensorbroker_worker.backends.torch.kernels.tensors import Function, from_bytes

_HEIGHTS = range(LEAST_QUERIES, 257)
_VECTOR = 16  # PyTorch's kernel takes about as long for any count of keys up to the next multiple of this
_FEW_KEYS = 256  # one query takes less time for so many than a call does


class _Span(NamedTuple):
    """Some of one text's queries, and the keys that any of them sees."""

    first_query: int
    queries: int
    first_key: int
    keys: int
    place: int  # of the first query, counted from the first key


class Batch(NamedTuple):
    """Spans that share a call. A short one is padded with its own last row, so no other text comes near it."""

    spans: Sequence[_Span]
    query_rows: Tensor
    key_rows: Tensor
    padding: Tensor  # (spans, 1, keys), which is -inf for the keys that only pad, and else 0


def attention(
    step: Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    bias: Tensor | None = None,
) -> Generator[Tensor | None]:
    """Yields None after each part, and at last the result."""

    def taken(batch: Batch) -> list[Tensor]:
        own = [_rows(x, batch, batch.key_rows, batch.spans[0].first_key) for x in (key, value)]
        if bias is None:
            return [*own, batch.padding.to(key.dtype)]
        added = _rows(bias, batch, batch.key_rows, batch.spans[0].first_key)[:, None]
        return [*own, added.masked_fill(batch.padding.isneginf(), -math.inf)]

    per_part, per_call = pairs_at_once(step)
    found = batches(step.attrs, query_starts.tolist(), key_starts.tolist(), per_call)
    yield from in_parts(step, query, found, taken, per_part)


def pairs_at_once(step: Step) -> tuple[float, int]:
    """How many pairs of a query and a key make a part, and how many a call."""
    (_, heads, width), depth = step.spec.shape, step.operands[0].view.shape[-1]
    count = operations(step.op, step.attrs, step.spec, [x.view.shape for x in step.operands])
    per_part = count / (2 * heads * (depth + width)) * PRODUCT_SECONDS / step.seconds
    return per_part, int(min(per_part, SCORES_AT_ONCE / heads))


def batches(
    attrs: PackedAttention, query_starts: list[int], key_starts: list[int], most_pairs: int
) -> Iterator[Batch]:
    """Spans of about one size share a call, so that short texts do not spend their time in Python."""
    by_size: dict[tuple[int, int], list[_Span]] = defaultdict(list)
    for rows, seen, place in blocks(attrs, query_starts, key_starts, most_pairs, _HEIGHTS):
        span = _Span(rows.start, rows.stop - rows.start, seen.start, seen.stop - seen.start, place)
        keys = _rounded(span.keys) if span.queries > 1 else _power_of_two(max(span.keys, _FEW_KEYS))
        by_size[_rounded(span.queries), keys].append(span)
    for (queries, keys), spans in by_size.items():
        # Copying a key takes as long as several queries' products with it.
        count = max(1, most_pairs // (max(queries, _VECTOR) * keys))
        yield from (_batch(spans[at : at + count]) for at in range(0, len(spans), count))


def _rounded(count: int) -> int:
    return -(-count // _VECTOR) * _VECTOR if count > _VECTOR else _power_of_two(count)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _batch(spans: Sequence[_Span]) -> Batch:
    first_query, queries, first_key, keys, _ = np.array(spans).T[..., None]
    down, across = np.arange(queries.max()), np.arange(keys.max())
    query_rows = (first_query + np.minimum(down, queries - 1)).ravel()
    key_rows = (first_key + np.minimum(across, keys - 1)).ravel()
    padding = np.where(across < keys, np.float32(0), np.float32(-math.inf))[:, None]
    return Batch(spans, *map(torch.from_numpy, (query_rows, key_rows, padding)))


def _rows(x: Tensor, batch: Batch, rows: Tensor, first: int) -> Tensor:
    own = x[first : first + len(rows)] if len(batch.spans) == 1 else x.index_select(0, rows)
    return own.unflatten(0, (len(batch.spans), -1))


def in_parts(
    step: Step, query: Tensor, found: Iterable[Batch], taken: Callable[[Batch], list[Tensor]], pairs_per_part: float
) -> Generator[Tensor | None]:
    """`taken` gives a batch's keys and values, as (spans, keys, groups, ...), and what is added to its scores."""
    result, pairs = query.new_zeros(step.spec.shape), 0
    for batch in found:
        if pairs >= pairs_per_part:
            pairs = 0
            yield None
        own = _rows(query, batch, batch.query_rows, batch.spans[0].first_query)
        # A padding query repeats the last real one, so it does not matter which of them is written last.
        result.index_copy_(0, batch.query_rows, _attend(step.attrs, batch, own, *taken(batch)))
        pairs += own.shape[1] * len(batch.key_rows)
    yield result


def _attend(
    attrs: PackedAttention, batch: Batch, query: Tensor, key: Tensor, value: Tensor, mask: Tensor
) -> Tensor:
    (spans, queries, heads, depth), (_, keys, groups, width) = query.shape, value.shape
    if queries == 1:
        # A lone query sees all of its span's keys. As rows of one product, a group's heads read those only once.
        query = query.reshape(spans, groups, heads // groups, depth)
    else:
        query = query.transpose(1, 2)
        if min(attrs.before, attrs.after) < queries + keys:
            _, counts, _, _, place = np.array(batch.spans).T[..., None]
            places, across = (place + np.minimum(np.arange(queries), counts - 1))[..., None], np.arange(keys)
            hidden = (across < places - attrs.before) | (across > places + attrs.after)
            mask = mask.masked_fill(torch.from_numpy(hidden), -math.inf)
    key, value, mask = key.transpose(1, 2), value.transpose(1, 2), mask[:, None]
    mixed = None
    if not attrs.cap:
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, scale=attrs.scale, enable_gqa=True)
    if mixed is None or not math.isfinite(mixed.sum()):
        mixed = _spelt_out(attrs, query, key, value.masked_fill(batch.padding.isneginf()[..., None], 0), mask)
    return (mixed if queries == 1 else mixed.transpose(1, 2)).reshape(spans * queries, heads, width)


def _spelt_out(attrs: PackedAttention, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """PyTorch's kernel has no soft cap. And it only adds the mask, which does not hide a score of NaN or inf."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT).mul_(attrs.scale)
    if attrs.cap:
        scores.div_(attrs.cap).tanh_().mul_(attrs.cap)
    scores.add_(mask).masked_fill_(mask.isneginf(), -math.inf)
    return (scores.softmax(-1) @ value).masked_fill_(scores.isneginf().all(-1, keepdim=True), 0)


def reduce(step: Step, over_rows: Function, x: Tensor, starts: Tensor) -> Tensor:
    dtype, shape = step.spec
    neutral = np.full(shape, identity(step.attrs.kind, dtype), dtype)
    result = from_bytes(torch.from_numpy(raw_bytes(neutral)), dtype).view(shape)
    for number, (start, stop) in enumerate(pairwise(starts.tolist())):
        if start < stop:
            result[number] = over_rows(x[start:stop])
    return result
