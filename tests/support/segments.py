"""Graphs of the ops on packed tokens, which no client may send, and attention's reference in float64."""

from itertools import pairwise

import numpy as np

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Entry, Template
from tensorbroker_worker.backends.interface import Wanted
from tensorbroker_worker.backends.rows import Inputs
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.shares import Share


def whole(arrays, *entries, steady=()):
    """A subgraph of one input for each array or spec, and then the entries, which gives the last of them."""
    inputs = [Entry("input", x if isinstance(x, Spec) else Spec(x.dtype.name, x.shape), ()) for x in arrays]
    graph = Template((*inputs, *map(Entry._make, entries)), (len(arrays) + len(entries) - 1,)).at()
    members = tuple(range(len(arrays), len(graph.nodes)))
    return Subgraph(graph, members, tuple(graph.inputs), graph.outputs, steady=frozenset(steady))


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
            scores = np.einsum("hd,khd->hk", query[row], key[seen]) * attrs.scale
            scores = (attrs.cap * np.tanh(scores / attrs.cap) if attrs.cap else scores) + bias[seen]
            weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=-np.inf))
            rows.append(np.einsum("hk,khw->hw", weights / weights.sum(axis=1, keepdims=True), value[seen]))
    return np.array(rows)


class Plan:
    """The last of `entries` on a rig's engine. A run brings the inputs that are arrays."""

    def __init__(self, rig, specs, *entries, steady=()):
        self.rig, self.subgraph = rig, whole(specs, *entries, steady=steady)
        self.code = self.subgraph
        if rig.device is not None:
            compiler = rig.device.compiler()
            assert not any(compiler.obstacle(self.subgraph.graph, index, False) for index in self.subgraph.members)
            self.code = compiler.generate(self.subgraph)
        self.program = rig.lanes.complete(rig.backend.build(Job(rig.lanes, [Share(1)]), self.code))

    def __call__(self, *given):
        brings = self.rig.device is not None
        inputs = Inputs.of(*([x.tobytes()] if brings and isinstance(x, np.ndarray) else x for x in given))
        run = self.program.run(Job(self.rig.lanes, [Share(1)]), inputs, b"", Wanted(self.subgraph.outputs, ()))
        with np.errstate(all="ignore"):
            (result,), _, release = self.rig.lanes.complete(run)
        result = result.copy()
        if release:
            release()
        return result
