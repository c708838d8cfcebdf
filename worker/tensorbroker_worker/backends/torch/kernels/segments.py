"""The ops on packed tokens on the CPU, where the boundaries can be read."""

import math
from collections import defaultdict
from collections.abc import Generator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tensorbroker_protocol.ops.dtypes import identity, raw_bytes
from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_worker.backends.segments import blocks
from tensorbroker_worker.backends.torch.compiler.costs import LEAST_QUERIES, PRODUCT_SECONDS, SCORES_AT_ONCE
from tensorbroker_worker.backends.torch.compiler.steps import Step
from tensorbroker_worker.backends.torch.kernels.tensors import Function, from_bytes

_HEIGHTS = range(LEAST_QUERIES, 257)
_VECTOR = 16  # PyTorch's kernel takes about as long for any count of keys up to the next multiple of this


class _Span(NamedTuple):
    """Some of one text's queries, and the keys that any of them sees."""

    first_query: int
    queries: int
    first_key: int
    keys: int
    place: int  # of the first query, counted from the first key


def attention(step: Step, *operands: Tensor) -> Tensor:
    return next(result for result in attention_in_parts(step, *operands) if result is not None)


def attention_in_parts(
    step: Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor,
    key_starts: Tensor,
    bias: Tensor | None = None,
) -> Generator[Tensor | None]:
    """Yields None after each part, and at last the result."""
    attrs, (count, heads, _) = step.attrs, step.spec.shape
    result = query.new_zeros(step.spec.shape)
    bias = key.new_zeros(len(key)) if bias is None else bias
    # The step's time is that of the most pairs of a query and a key that there could be.
    most_pairs = count * min(attrs.longest, attrs.before + attrs.after + 1, len(key))
    pairs_per_part, pairs = most_pairs * PRODUCT_SECONDS / step.seconds, 0
    pairs_per_call = int(min(pairs_per_part, SCORES_AT_ONCE / heads))
    for spans in _batches(attrs, query_starts.tolist(), key_starts.tolist(), pairs_per_call):
        if pairs >= pairs_per_part:
            pairs = 0
            yield None
        _attend(attrs, spans, query, key, value, bias, result)
        pairs += len(spans) * spans[0].queries * spans[0].keys
    yield result


def _batches(
    attrs: PackedAttention, query_starts: list[int], key_starts: list[int], most_pairs: int
) -> Generator[Sequence[_Span]]:
    """Spans of about one size share a call, so that short texts do not spend their time in Python."""
    by_size: dict[tuple[int, int], list[_Span]] = defaultdict(list)
    for rows, seen, place in blocks(attrs, query_starts, key_starts, most_pairs, _HEIGHTS):
        span = _Span(rows.start, rows.stop - rows.start, seen.start, seen.stop - seen.start, place)
        by_size[_rounded(span.queries), _rounded(span.keys)].append(span)
    for (queries, keys), spans in by_size.items():
        count = max(1, most_pairs // (queries * keys))
        yield from (spans[at : at + count] for at in range(0, len(spans), count))


def _rounded(count: int) -> int:
    return -(-count // _VECTOR) * _VECTOR if count > _VECTOR else 1 << (count - 1).bit_length()


def _attend(
    attrs: PackedAttention,
    spans: Sequence[_Span],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    result: Tensor,
) -> None:
    """A short span is padded with its own last row, so nothing of another text comes near it."""
    first_query, queries, first_key, keys, place = np.array(spans).T[..., None]
    down, across = np.arange(queries.max()), np.arange(keys.max())
    query_rows = torch.from_numpy((first_query + np.minimum(down, queries - 1)).ravel())
    key_rows = torch.from_numpy((first_key + np.minimum(across, keys - 1)).ravel())
    hidden = (across >= keys)[:, None]
    if min(attrs.before, attrs.after) < len(down) + len(across):
        places = (place + np.minimum(down, queries - 1))[..., None]
        hidden = hidden | (across < places - attrs.before) | (across > places + attrs.after)

    def taken(x: Tensor, rows: Tensor, first: int) -> Tensor:
        own = x[first : first + len(rows)] if len(spans) == 1 else x.index_select(0, rows)
        return own.unflatten(0, (len(spans), -1))

    query = taken(query, query_rows, spans[0].first_query).transpose(1, 2)
    key, value = (taken(x, key_rows, spans[0].first_key).transpose(1, 2) for x in (key, value))
    mask = taken(bias, key_rows, spans[0].first_key)[:, None].masked_fill(torch.from_numpy(hidden), -math.inf)
    mask = mask[:, None]
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, scale=attrs.scale, enable_gqa=True)
    if not math.isfinite(mixed.sum()):
        value = value.masked_fill(torch.from_numpy(across >= keys)[:, None, :, None], 0)
        mixed = _hiding_any_score(attrs.scale, query, key, value, mask)
    # A padding query repeats the last real one, so it does not matter which of them is written last.
    result.index_copy_(0, query_rows, mixed.transpose(1, 2).flatten(0, 1))


def _hiding_any_score(scale: float, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """PyTorch's kernel only adds the mask, which does not hide a score of NaN or inf."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT).mul_(scale).add_(mask).masked_fill_(mask.isneginf(), -math.inf)
    return (scores.softmax(-1) @ value).masked_fill_(scores.isneginf().all(-1, keepdim=True), 0)


def reduce(step: Step, over_rows: Function, x: Tensor, starts: Tensor) -> Tensor:
    dtype, shape = step.spec
    neutral = np.full(shape, identity(step.attrs.kind, dtype), dtype)
    result = from_bytes(torch.from_numpy(raw_bytes(neutral)), dtype).view(shape)
    for number, (start, stop) in enumerate(pairwise(starts.tolist())):
        if start < stop:
            result[number] = over_rows(x[start:stop])
    return result
