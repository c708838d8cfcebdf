"""Convolutions of 3 by 3 with a quarter of the products, by Winograd's F(4, 3).

Each square of 6 by 6 pixels and each filter is transformed to 36 numbers. One product of matrices for each of those
sums over the channels, and the 36 sums transform back to 4 by 4 results. The error is about twice a plain sum's.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod

import numpy as np

from tensorbroker_protocol.ops.dtypes import Array, Spec
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_protocol.ops.layers import Convolution
from tensorbroker_protocol.ops.rules import Product
from tensorbroker_worker.backends.subgraph import Subgraph

SIDE, SQUARE, NUMBERS = 4, 6, 36
# These round less than the usual 0, ±1 and ±2 do. The sixth point is infinity.
_POINTS = np.array([0, 0.75, -0.75, 1.5, -1.5])
_OTHERS = [np.delete(_POINTS, n) for n in range(len(_POINTS))]
OF_PIXELS = np.array([*([*np.poly(others)[::-1], 0] for others in _OTHERS), np.poly(_POINTS)[::-1]])
OF_FILTERS = np.array([*(x ** np.arange(3) / prod(x - others) for x, others in zip(_POINTS, _OTHERS)), [0, 0, 1]])
OF_SUMS = np.array([*(x ** np.arange(SIDE) for x in _POINTS), [0, 0, 0, 1]]).T

# What a large GPU computes in the time that it takes to move a number, and to start three more kernels.
_FLOPS_PER_ELEMENT, _STARTING_FLOPS = 50, 6 * 10**8
_CHANNELS = range(32, 2049)


def pays(graph: Graph, index: int, most_elements: int) -> bool:
    """Is this node such a convolution, and large enough? No value between its steps may have more elements."""
    op, attrs, operands, spec = graph.nodes[index]
    if (
        op != "convolve"
        or spec.dtype != "float32"
        or (attrs.steps, attrs.gaps, attrs.groups) != ((1, 1), (1, 1), 1)
    ):
        return False
    outputs, channels, *kernel = graph.nodes[operands[1]].spec.shape
    if kernel != [3, 3] or channels not in _CHANNELS or not graph.nodes[operands[0]].spec.size:
        return False
    count = squares(spec)
    sizes = [NUMBERS * a * b for a, b in ((outputs, channels), (channels, count), (outputs, count))]
    own = 2 * sizes[0] * count + _FLOPS_PER_ELEMENT * (sum(sizes) + sizes[0]) + _STARTING_FLOPS
    return max(sizes) <= most_elements and own < 2 * spec.size * channels * 9


def squares(result: Spec) -> int:
    """In all images, rounded up so that a product reads whole vectors. The spare ones repeat the last."""
    *batch, _, height, width = result.shape
    return -(-prod(batch) * -(-height // SIDE) * -(-width // SIDE) // 4) * 4


def result_sides(attrs: Convolution, sides: Sequence[int]) -> list[int]:
    return [before + side + after - 2 for before, side, after in zip(attrs.before, sides, attrs.after)]


def in_steps(subgraph: Subgraph, is_chosen: Callable[[Graph, int], bool]) -> Subgraph:
    """Each chosen convolution as three transforms and a product. The last keeps its node, and its operands too."""
    graph = subgraph.graph
    if not (chosen := {x for x in subgraph.members if graph.nodes[x].op == "convolve" and is_chosen(graph, x)}):
        return subgraph
    nodes, members = list(graph.nodes), list[int]()
    for index in subgraph.members:
        if index in chosen:
            (_, attrs, (x, w), spec), first = nodes[index], len(nodes)
            (outputs, channels, _, _), count = nodes[w].spec.shape, squares(spec)
            nodes += [
                Node("transform_filters", (), (w,), Spec(spec.dtype, (NUMBERS, outputs, channels))),
                Node("transform_pixels", attrs, (x,), Spec(spec.dtype, (NUMBERS, channels, count))),
                Node("matmul", Product(), (first, first + 1), Spec(spec.dtype, (NUMBERS, outputs, count))),
            ]
            nodes[index] = Node("transform_sums", attrs, (first + 2, x, w), spec)
            members += range(first, len(nodes))
        members.append(index)
    return subgraph._replace(graph=Graph(nodes, graph.outputs), members=tuple(members))


def formulas(matrix: Array, source: str, half: str, target: str) -> Iterator[tuple[str, str]]:
    """Names, and their values in C or WGSL, that take a square through a matrix on both sides.

    Each of the three names is formatted with a row and a column.
    """
    rows, columns = matrix.shape
    for i in range(rows):
        for j in range(columns):
            yield half.format(i, j), _combined(matrix[i], [source.format(k, j) for k in range(columns)])
        for j in range(rows):
            yield target.format(i, j), _combined(matrix[j], [half.format(i, k) for k in range(columns)])


def _combined(factors: Array, names: Sequence[str]) -> str:
    (first, name), *others = [(float(factor), name) for factor, name in zip(factors, names) if factor]
    formula = f"{name} * {first!r}f"
    for factor, name in others:
        formula = f"fma({name}, {factor!r}f, {formula})"
    return formula
