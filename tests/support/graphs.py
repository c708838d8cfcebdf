"""Runs a worker's graph node by node, on the NumPy engine's kernels."""

import numpy as np

from tensorbroker_protocol.ops.dtypes import scalar_bytes
from tensorbroker_worker.backends.numpy.kernels import kernel
from tensorbroker_worker.compiler.expanding import expanded


def interpret(graph, arrays, scalars):
    graph, _, numbers = expanded(graph)
    scalars += b"".join(scalar_bytes(value, dtype) for dtype, value in numbers)
    values = dict(zip(graph.inputs, arrays, strict=True))
    for index, node in enumerate(graph.nodes):
        if node.op == "scalar":
            values[index] = np.ndarray((), node.spec.dtype, scalars, graph.scalar_offsets[index])
        elif node.op != "input":
            function = kernel(node, [graph.nodes[x].spec for x in node.operands], False)
            values[index] = np.asarray(function(*[values[x] for x in node.operands]))
    return [values[index] for index in graph.outputs]


def with_rubbish(array, spec, rng):
    rubbish = [np.nan, np.inf, -np.inf, 7] if array.dtype.kind in "fc" else [-99, 99]
    whole = rng.choice(rubbish, spec.size).astype(spec.dtype)
    whole[: array.size] = array.ravel()
    return whole.reshape(spec.shape)
