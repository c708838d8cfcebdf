"""The ops on packed tokens on the CPU, where the boundaries can be read."""

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cached_property, lru_cache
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


class Batch:
    """Spans that share a call. A short one is padded with its own last row, so no other text comes near it.

    A lone span's rows are slices, so the lists of rows are made only on demand.
    """

    def __init__(self, spans: Sequence[_Span]) -> None:
        self.spans = spans
        self.queries, self.keys = max(x.queries for x in spans), max(x.keys for x in spans)

    @cached_property
    def query_rows(self) -> Tensor:
        first, count, _, _, _ = np.array(self.spans).T[..., None]
        return torch.from_numpy((first + np.minimum(np.arange(self.queries), count - 1)).ravel())

    @cached_property
    def key_rows(self) -> Tensor:
        _, _, first, count, _ = np.array(self.spans).T[..., None]
        return torch.from_numpy((first + np.minimum(np.arange(self.keys), count - 1)).ravel())

    @cached_property
    def padding(self) -> Tensor:
        """(spans, 1, keys), which is -inf for the keys that only pad, and else 0."""
        if len(self.spans) == 1:
            return torch.zeros(()).expand(1, 1, self.keys)
        is_real = np.arange(self.keys) < np.array([x.keys for x in self.spans])[:, None, None]
        return torch.from_numpy(np.where(is_real, np.float32(0), np.float32(-math.inf)))

    def queries_in(self, x: Tensor) -> Tensor:
        if len(self.spans) == 1:
            return _slice(x, self.spans[0].first_query, self.queries)
        return x.index_select(0, self.query_rows).unflatten(0, (len(self.spans), -1))

    def keys_in(self, x: Tensor) -> Tensor:
        if len(self.spans) == 1:
            return _slice(x, self.spans[0].first_key, self.keys)
        return x.index_select(0, self.key_rows).unflatten(0, (len(self.spans), -1))


def _slice(x: Tensor, first: int, count: int) -> Tensor:
    return (x if count == x.shape[0] else x[first : first + count]).unsqueeze(0)


def attention(
    step: Step,
    pairs: tuple[float, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    bias: Tensor | None = None,
) -> Generator[Tensor | None]:
    """Yields None after each part, and at last the result. `pairs` are those of `pairs_at_once`."""

    def taken(batch: Batch) -> list[Tensor]:
        if bias is None:
            added = batch.padding.to(key.dtype)
        else:
            added = batch.keys_in(bias).unsqueeze(1)
            added = added if len(batch.spans) == 1 else added.masked_fill(batch.padding.isneginf(), -math.inf)
        return [batch.keys_in(key), batch.keys_in(value), added]

    per_part, per_call = pairs
    found = _plan(step.attrs, tuple(query_starts.tolist()), tuple(key_starts.tolist()), per_call)
    return in_parts(step, query, found, taken, per_part)


# All of a model's layers have the same boundaries, and it has few kinds of layer.
@lru_cache(4)
def _plan(
    attrs: PackedAttention, query_starts: tuple[int, ...], key_starts: tuple[int, ...], most_pairs: int
) -> list[Batch]:
    return list(batches(attrs, list(query_starts), list(key_starts), most_pairs))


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
        yield from (Batch(spans[at : at + count]) for at in range(0, len(spans), count))


def _rounded(count: int) -> int:
    return -(-count // _VECTOR) * _VECTOR if count > _VECTOR else _power_of_two(count)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def in_parts(
    step: Step, query: Tensor, found: Sequence[Batch], taken: Callable[[Batch], list[Tensor]], pairs_per_part: float
) -> Generator[Tensor | None]:
    """`taken` gives a batch's keys and values, as (spans, keys, groups, ...), and what is added to its scores."""
    if len(found) == 1 == len(found[0].spans) and found[0].queries == query.shape[0]:
        yield _attend(step.attrs, found[0], query.unsqueeze(0), *taken(found[0]))
        return
    result, pairs = query.new_zeros(step.spec.shape), 0
    for batch in found:
        if pairs >= pairs_per_part:
            pairs = 0
            yield None
        mixed = _attend(step.attrs, batch, batch.queries_in(query), *taken(batch))
        # A padding query repeats the last real one, so it does not matter which of them is written last.
        result.index_copy_(0, batch.query_rows, mixed)
        pairs += len(batch.spans) * batch.queries * batch.keys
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
    key, value, mask = key.transpose(1, 2), value.transpose(1, 2), mask.unsqueeze(1)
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
