"""Pending nodes, numbered for the wire."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from tensorbroker._graph.nodes import Node
from tensorbroker_protocol.ops.graph import pack_structure


class Description(Struct):
    entries: list[tuple[str, Any, Sequence[int]]]
    positions: dict[Node, int]
    scalars: bytes
    sources: list[Node]

    def structure(self, outputs: Iterable[Node]) -> bytes:
        return pack_structure(self.entries, [*map(self.positions.__getitem__, outputs)])


def describe(nodes: Sequence[Node]) -> Description:
    """Number the nodes for the wire. Afterwards `readers` counts only those that are not among them."""
    entries: list[tuple[str, Any, Sequence[int]]] = []
    positions: dict[Node, int] = {}
    scalars, sources = [], []
    for node in nodes:
        operands = []
        for operand in node.operands:
            position = positions.get(operand)
            if position is None:
                position = len(entries)
                if type(operand.payload) is bytes:
                    entries.append(operand.attrs)
                    scalars.append(operand.payload)
                else:
                    positions[operand] = position
                    entries.append(("input", operand.spec, ()))
                    sources.append(operand)
            operand.readers -= 1
            operands.append(position)
        positions[node] = len(entries)
        entries.append((node.op, node.attrs, operands))
    return Description(entries, positions, b"".join(scalars), sources)
