"""Replaces layers by their expansions, for what has no kernel for them."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.expansions import expand
from tensorbroker_protocol.ops.graph import Graph, Node
from tensorbroker_protocol.ops.layers import LAYERS
from tensorbroker_protocol.ops.rules import Target, infer


class Expanded(NamedTuple):
    graph: Graph
    origins: Sequence[int]  # for each node, the one that it stands for or is part of
    numbers: Sequence[tuple[str, Any]]  # its scalars after the program's own, with their dtypes


class _Builder:
    def __init__(self, leaves: Sequence[Node]) -> None:
        self.nodes = list(leaves)
        self.numbers: list[tuple[str, Any]] = []

    def add(self, op: str, attrs: Any, *operands: int) -> int:
        self.nodes.append(Node(op, attrs, operands, infer(op, attrs, *map(self.spec, operands))))
        return len(self.nodes) - 1

    def number(self, value: Any, dtype: str) -> int:
        self.numbers.append((dtype, value))
        return self.add("scalar", Target(dtype))

    def spec(self, node: int) -> Spec:
        return self.nodes[node].spec


def expanded(graph: Graph, kept: Collection[int] = ()) -> Expanded:
    """With symbols or plain sizes, its nodes are numbered alike."""
    nodes = graph.nodes
    if not any(node.op in LAYERS and index not in kept for index, node in enumerate(nodes)):
        return Expanded(graph, range(len(nodes)), ())
    origins = [*graph.scalar_offsets]  # which come first, so that they keep their places among the scalars
    builder, places = _Builder([nodes[index] for index in origins]), {index: n for n, index in enumerate(origins)}
    for index, node in enumerate(nodes):
        operands = tuple([places[operand] for operand in node.operands])
        if node.op in LAYERS and index not in kept:
            places[index] = expand(builder, node.op, node.attrs, *operands)
        elif index not in places:
            places[index] = len(builder.nodes)
            builder.nodes.append(node._replace(operands=operands))
        origins += [index] * (len(builder.nodes) - len(origins))
    return Expanded(Graph(builder.nodes, [places[index] for index in graph.outputs]), origins, builder.numbers)
