"""The ops on packed tokens, one segment at a time."""

from itertools import pairwise

import numpy as np

from tensorbroker_protocol.ops.dtypes import FLOATS, Array, identity
from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_worker.backends.numpy import sums
from tensorbroker_worker.backends.numpy.pieces import InPieces, Pieces
from tensorbroker_worker.backends.segments import blocks

# A block of a long text has at most this many queries, and this many scores unless one query has more.
BLOCK_QUERIES = 128
BLOCK_SCORES = 2**23


class Attention(InPieces):
    """A block's scores have a row for each key, so that even a short text gives NumPy long rows to work along."""

    def __init__(self, attrs: PackedAttention) -> None:
        self._attrs = attrs

    def pieces(self, *operands: Array, out: Array | None = None) -> Pieces:
        query, key, value, query_starts, key_starts, *biases = operands
        (count, heads, depth), (_, groups, width), dtype = query.shape, value.shape, query.dtype
        scale, _, before, after, _, cap = self._attrs
        by_group, least = (groups, heads // groups), np.finfo(dtype).min
        result, totals = np.zeros((count, heads, width), dtype), np.zeros((heads, count), dtype)
        queries = _for_blas(query).reshape(count, *by_group, depth).transpose(1, 2, 3, 0)
        keys, values = (_for_blas(x).transpose(1, 0, 2)[:, None] for x in (key, value))
        mixed = result.reshape(count, *by_group, width).transpose(1, 2, 0, 3)
        bias = biases[0][:, None, None] if biases and biases[0].any() else None
        starts, heights = (query_starts.tolist(), key_starts.tolist()), range(1, BLOCK_QUERIES + 1)
        for rows, seen, place in blocks(self._attrs, *starts, BLOCK_SCORES // (heads or 1), heights):
            height, length = seen.stop - seen.start, rows.stop - rows.start
            scores = np.empty((height, heads, length), dtype)
            matrices = scores.reshape(height, *by_group, length).transpose(1, 2, 0, 3)
            np.matmul(keys[:, :, seen], queries[..., rows], out=matrices)
            scores *= scale / (cap or 1)
            if cap:
                np.multiply(np.tanh(scores, out=scores), cap, out=scores)
            if bias is not None:
                scores += bias[seen]
                scores[bias[seen, 0, 0] == -np.inf] = -np.inf
            if place + length - 1 > before or height - 1 - place > after:
                others, places = np.arange(height)[:, None, None], np.arange(place, place + length)
                np.copyto(scores, -np.inf, where=(others < places - before) | (others > places + after))
            scores -= np.maximum.reduce(scores, initial=least)
            np.exp(scores, out=scores)
            totals[:, rows] = np.add.reduce(scores) if height <= BLOCK_QUERIES else sums.total((0,), scores)
            np.matmul(matrices.swapaxes(2, 3), values[:, :, seen], out=mixed[:, :, rows])
            del scores, matrices
            yield
        # A total is at least 1, unless every key is hidden.
        return np.divide(result, np.maximum(totals, 0.5).T[..., None], out=result if out is None else out)


def _for_blas(x: Array) -> Array:
    """It takes matrices whose rows lie apart, as they do in a slice of merged products, but not their columns."""
    is_dense = x.strides[2] == x.itemsize and x.strides[0] >= x.shape[2] * x.itemsize
    return x if is_dense else np.ascontiguousarray(x)


def reduce(kind: str, combine: np.ufunc, x: Array, starts: Array) -> Array:
    result = np.full((len(starts) - 1, x.shape[1]), identity(kind, x.dtype.name), x.dtype)
    dtype = "float32" if x.dtype == "float16" else x.dtype
    rounds = kind == "sum" and x.dtype.name in FLOATS
    for number, (start, stop) in enumerate(pairwise(starts.tolist())):
        if rounds and stop - start > sums.LONGEST_RUN:
            result[number] = sums.total((0,), x[start:stop])
        elif start < stop:
            result[number] = combine.reduce(x[start:stop], 0, dtype)
    return result
