"""Graphs of the ops on packed tokens, which no client may send, and attention's reference in float64."""

from itertools import pairwise

import numpy as np

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Entry, Template
from tensorbroker_worker.backends.subgraph import Subgraph


def whole(arrays, *entries):
    """A subgraph of one input for each array and then the entries, which gives the last of them."""
    inputs = [Entry("input", Spec(x.dtype.name, x.shape), ()) for x in arrays]
    graph = Template((*inputs, *map(Entry._make, entries)), (len(arrays) + len(entries) - 1,)).at()
    return Subgraph(graph, tuple(range(len(arrays), len(graph.nodes))), tuple(graph.inputs), graph.outputs)


def boundaries(lengths):
    return np.cumsum([0, *lengths], dtype="int32")


def dense(attrs, query, key, value, query_starts, key_starts, bias=None):
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], axis=1).astype("float64") for x in (key, value))
    bias = np.zeros(len(key)) if bias is None else bias
    rows = []
    for (begin, end), (first, last) in zip(pairwise(query_starts), pairwise(key_starts)):
        for row in range(begin, end):
            distances = np.arange(first, last) - (int(row) + int(last) - int(end))
            shown = (-attrs.before <= distances) & (distances <= attrs.after) & (bias[first:last] != -np.inf)
            seen = first + np.flatnonzero(shown)
            scores = np.einsum("hd,khd->hk", query[row], key[seen]) * attrs.scale + bias[seen]
            weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=-np.inf))
            rows.append(np.einsum("hk,khw->hw", weights / weights.sum(axis=1, keepdims=True), value[seen]))
    return np.array(rows)
