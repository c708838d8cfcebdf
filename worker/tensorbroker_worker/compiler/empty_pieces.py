"""Takes pieces with no elements out of concatenations, so that no run spends anything on them."""

from tensorbroker_protocol.ops.graph import Graph


def without_empty_pieces(graph: Graph) -> Graph:
    """Nodes keep their numbers. A piece that is computed stays, since computing it may raise an error."""
    nodes, cannot_fail, is_changed = list(graph.nodes), set(graph.inputs), False
    for index, node in enumerate(nodes):
        if node.op in ("view", "concat") and cannot_fail.issuperset(node.operands):
            cannot_fail.add(index)
        if node.op == "concat" and node.spec.size:
            pieces = [piece for piece in node.operands if nodes[piece].spec.size or piece not in cannot_fail]
            # A long list is joined in groups, and a group that has one piece left is only a copy of it.
            pieces = [
                nodes[x].operands[0] if nodes[x].op == "concat" and len(nodes[x].operands) == 1 else x
                for x in pieces
            ]
            is_changed |= tuple(pieces) != node.operands
            nodes[index] = node._replace(operands=tuple(pieces))
    return Graph(nodes, graph.outputs) if is_changed else graph
