"""On the CPU, a decoder keeps float32 forms of its 16-bit weights, which it would else widen for every token."""

from tensorbroker_protocol.ops.graph import Graph
from tensorbroker_protocol.ops.rules import Target
from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.backends.torch.compiler.editing import widened_from
from tensorbroker_worker.backends.torch.compiler.steps import Traits

_PART_OF_MEMORY = 2


def with_wide_forms(subgraph: Subgraph, traits: Traits) -> Subgraph:
    """Each node that widens a whole weight becomes a "widened" one, unless the forms would take too much room."""
    nodes, size = list(subgraph.graph.nodes), 0
    for index in set(subgraph.members).difference(subgraph.outputs, subgraph.reuses.values()):
        if (half := widened_from(nodes, index)) and nodes[index].operands[0] in subgraph.steady:
            nodes[index] = nodes[index]._replace(op="widened", attrs=Target(half))
            size += nodes[index].spec.nbytes
    if size > traits.memory_bytes // _PART_OF_MEMORY:
        return subgraph
    return subgraph._replace(graph=Graph(nodes, subgraph.graph.outputs))
