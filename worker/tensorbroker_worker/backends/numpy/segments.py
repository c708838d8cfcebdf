"""The ops on packed tokens, one segment at a time."""

from itertools import pairwise

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array, identity
from tensorbroker_protocol.ops.segments import PackedAttention

_QUERIES = 256  # of a long text are taken at a time, which bounds the scores' memory


def attention(
    attrs: PackedAttention,
    query: Array,
    key: Array,
    value: Array,
    query_starts: Array,
    key_starts: Array,
    bias: Array | None = None,
) -> Array:
    (count, heads, depth), (_, groups, width) = query.shape, value.shape
    result = np.zeros((count, heads, width), query.dtype)
    for (begin, end), (first, last) in zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist())):
        for start in range(begin, end, _QUERIES):
            stop = min(end, start + _QUERIES)
            places = np.arange(start, stop)[:, None] + (last - end)
            low, high = max(first, places[0, 0] - attrs.before), min(last, places[-1, 0] + attrs.after + 1)
            if low >= high:
                continue
            queries = query[start:stop].reshape(-1, groups, heads // groups, depth).transpose(1, 2, 0, 3)
            scores = queries @ key[low:high, :, None].transpose(1, 2, 3, 0) * attrs.scale
            distances = np.arange(low, high) - places
            hidden = (distances < -attrs.before) | (distances > attrs.after)
            if bias is not None:
                scores += bias[low:high]
                hidden |= np.isneginf(bias[low:high])
            np.copyto(scores, -np.inf, where=hidden)
            top = scores.max(-1, keepdims=True)
            weights = np.exp(scores - np.where(np.isneginf(top), 0, top))
            # The total is at least 1, unless every key is hidden.
            weights /= np.maximum(weights.sum(-1, keepdims=True), 0.5)
            mixed = weights @ value[low:high, :, None].transpose(1, 2, 0, 3)
            result[start:stop] = mixed.transpose(2, 0, 1, 3).reshape(-1, heads, width)
    return result


def reduce(kind: str, combine: np.ufunc, x: Array, starts: Array) -> Array:
    result = np.full((len(starts) - 1, x.shape[1]), identity(kind, x.dtype.name), x.dtype)
    dtype = "float32" if x.dtype == "float16" else x.dtype
    for number, (start, stop) in enumerate(pairwise(starts.tolist())):
        if start < stop:
            result[number] = combine.reduce(x[start:stop], 0, dtype)
    return result
