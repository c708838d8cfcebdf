"""Finds the writes that can change their base where it is, so that they cost only the elements written."""

from collections.abc import Collection, Sequence

from tensorbroker_protocol.ops.dtypes import SIGNED
from tensorbroker_protocol.ops.graph import Entry, Graph, Node
from tensorbroker_protocol.ops.routines import ROUTINES
from tensorbroker_worker.backends.subgraph import Subgraph

_WRITES = ("assign", "scatter")
# A smaller base is copied in about the time that a kernel takes to start.
LEAST_BYTES = 2**16


def written_inputs(entries: Sequence[Entry | Node]) -> set[int]:
    """The input nodes that are the base of a write."""
    bases = set()
    for op, _, operands, *_ in entries:
        if op in _WRITES and operands:
            base = entries[index := operands[0]]
            while base.op == "view" and base.operands:
                base = entries[index := base.operands[0]]
            if base.op == "input":
                bases.add(index)
    return bases


def expendable(graph: Graph, inputs: Collection[int], wanted: Sequence[int]) -> set[int]:
    """The inputs that no second run could need. After a fault, such a run makes the outputs that it spared."""
    faults = [index for index, node in enumerate(graph.nodes) if _can_fail(node)] if inputs else []
    spoiled = [graph.dependants([fault]) for fault in faults[:64]]
    return {
        index
        for index in inputs
        if len(spoiled) == len(faults)
        and all(map(graph.dependants([index]).intersection(wanted).issubset, spoiled))
    }


def in_place(subgraph: Subgraph, donated: Collection[int]) -> Subgraph:
    """`donated` are the subgraph's inputs that nothing reads afterwards."""
    nodes, members = subgraph.graph.nodes, set(subgraph.members)
    writes = [i for i in subgraph.members if nodes[i].op in _WRITES and nodes[i].spec.nbytes >= LEAST_BYTES]
    if not writes:
        return subgraph
    readers: dict[int, list[int]] = {}
    for index in subgraph.members:
        for operand in nodes[index].operands:
            readers.setdefault(operand, []).append(index)

    def is_reshape(index: int) -> bool:
        node = nodes[index]
        return index in members and node.op == "view" and node.attrs.covers(nodes[node.operands[0]].spec.size)

    def names(index: int) -> list[int]:
        """A value and its reshapes."""
        found = [index]
        for name in found:
            found += filter(is_reshape, readers.get(name, ()))
        return found

    reuses: dict[int, int] = {}
    saved: set[int] = set()
    for write in writes:
        base, *given = nodes[write].operands
        while is_reshape(base):
            base = nodes[base].operands[0]
        if base not in donated and not (base in members and nodes[base].op in _WRITES):
            continue
        old = set(names(base))
        others = {reader for name in old for reader in readers.get(name, ())} - old - {write}
        if not old.isdisjoint((*subgraph.outputs, *given)) or any(reader > write for reader in others):
            continue
        if 2 * sum(nodes[index].spec.size for index in (*others, given[-1])) > nodes[write].spec.size:
            continue
        reuses[write] = base
        saved |= others
        results = [name for name in names(write) if name in subgraph.outputs]
        if len(results) == 1 and results != [write]:
            reuses[results[0]] = write
    return subgraph._replace(reuses=reuses, saved=frozenset(saved))


def _can_fail(node: Node) -> bool:
    return node.op in ("gather", "scatter", *ROUTINES) or (node.op == "pow" and node.spec.dtype in SIGNED)
