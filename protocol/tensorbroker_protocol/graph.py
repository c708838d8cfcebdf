"""A graph's structure: one byte string that holds ops and shapes, and no ids, data or scalar values."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tensorbroker_protocol import codec
from tensorbroker_protocol.dtypes import Spec, scalar_width
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.ops import OPS, infer

MAX_NODES = codec.MAX_ITEMS


class _Entry(NamedTuple):
    op: str
    attrs: Any
    operands: tuple[int, ...]


class _Structure(NamedTuple):
    entries: tuple[_Entry, ...]
    outputs: tuple[int, ...]


class Node(NamedTuple):
    op: str
    attrs: Any
    operands: tuple[int, ...]
    spec: Spec


class Graph:
    """Checked nodes, each after its operands. Inputs and scalars are numbered as they appear."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[int]) -> None:
        self.nodes = nodes
        self.outputs = tuple(outputs)
        self.inputs = [index for index, node in enumerate(nodes) if node.op == "input"]
        self.scalar_offsets: dict[int, int] = {}
        self.scalar_bytes = 0
        for index, node in enumerate(nodes):
            if node.op == "scalar":
                self.scalar_offsets[index] = self.scalar_bytes
                self.scalar_bytes += scalar_width(node.spec.dtype)

    def dependants(self, sources: Iterable[int]) -> set[int]:
        """These nodes, and all that are computed from them."""
        reached = set(sources)
        for index, node in enumerate(self.nodes):
            if not reached.isdisjoint(node.operands):
                reached.add(index)
        return reached


def pack_structure(entries: Sequence[tuple[str, Any, Sequence[int]]], outputs: Sequence[int]) -> bytes:
    """`entries` are (op, attributes, positions of the operands)."""
    structure = codec.pack((entries, outputs))
    # A value takes at least a byte. The sender hears of this limit here, where it does not cost the session.
    if len(structure) > codec.MAX_VALUES:
        codec.check_extent(structure)
    return structure


def parse_structure(structure: bytes) -> Graph:
    entries, outputs = codec.checker(_Structure)(codec.unpack(structure))
    nodes: list[Node] = []
    for op, fields, operands in entries:
        if op not in OPS:
            raise ProtocolError(f"unknown op {op!r:.40}")
        if not all(0 <= operand < len(nodes) for operand in operands):
            raise ProtocolError(f"an operand of node {len(nodes)} does not come before it")
        attrs = codec.checker(OPS[op].attrs)(fields)
        nodes.append(Node(op, attrs, operands, infer(op, attrs, *(nodes[i].spec for i in operands))))
    if len(set(outputs)) != len(outputs) or not all(0 <= output < len(nodes) for output in outputs):
        raise ProtocolError("a graph's outputs must be different nodes of that graph")
    if any(nodes[output].op in ("input", "scalar") for output in outputs):
        raise ProtocolError("a graph's output cannot be one of its inputs")
    return Graph(nodes, outputs)
