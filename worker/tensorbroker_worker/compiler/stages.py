"""Turns a graph into stages: drops dead nodes, and puts each of the rest on the host or the device."""

from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

from tensorbroker_protocol.messages.control import Obstacle
from tensorbroker_protocol.ops.graph import Graph
from tensorbroker_worker.backends.interface import BETTER_ON_HOST
from tensorbroker_worker.backends.subgraph import Subgraph

# These cost nothing to repeat, so each stage that reads one has its own, and a broadcast is never moved.
_REPEATED = frozenset({"scalar", "iota", "view"})
_COUNTING = _REPEATED | {"add", "multiply"}

FindObstacle = Callable[[Graph, int], Obstacle | None]


class Placed(NamedTuple):
    on_device: bool
    subgraph: Subgraph


class Layout(NamedTuple):
    stages: list[Placed]
    fallbacks: dict[int, Obstacle]  # the nodes that the device cannot run, and why


def lay_out(
    graph: Graph,
    outputs: Sequence[int],
    on_host: Sequence[bool],
    threshold: int,
    obstacle: FindObstacle | None,
    may_stay: Container[int] | None = None,
) -> Layout:
    """`on_host` says which inputs have a host copy. `obstacle` is None on a worker without a device.

    If `may_stay` is given, no other node stays on the host for being small.
    """
    nodes = graph.nodes
    live = set(outputs)
    for index in range(len(nodes) - 1, -1, -1):
        if index in live:
            live.update(nodes[index].operands)

    # Even stages run on the host and odd ones on the device. A value is ready after stage `ready[node]`.
    ready = dict.fromkeys(graph.inputs, 0)
    hosted = dict(zip(graph.inputs, on_host))
    largest: dict[int, int] = {}
    roots: dict[int, list[int]] = {}
    fallbacks = {}
    repeated: set[int] = set()
    counting: set[int] = set()  # a loop's few indices, which would each take an upload from the host
    wanted = set(outputs)
    for index in sorted(live):
        node = nodes[index]
        largest[index] = node.spec.size
        if node.op == "input":
            continue
        after = max((ready[operand] for operand in node.operands), default=0)
        size = max([largest[index], *(largest[operand] for operand in node.operands)])
        near = all(hosted[operand] for operand in node.operands)
        counts = node.spec.dtype == "int64" and node.op in _COUNTING and counting.issuperset(node.operands)
        if counts and size < threshold and not (obstacle and obstacle(graph, index)):
            counting.add(index)
        if (node.op in _REPEATED or index in counting) and index not in wanted:
            repeated.add(index)
            ready[index], hosted[index], largest[index] = after, near, size
            continue
        host = obstacle is None or (near and size < threshold and (may_stay is None or index in may_stay))
        if obstacle is not None and not host and (reason := obstacle(graph, index)):
            if reason != BETTER_ON_HOST:
                fallbacks[index] = reason
            host = True
        hosted[index] = host
        ready[index] = after + (after % 2 == host)
        roots.setdefault(ready[index], []).append(index)
    return Layout(_stages(graph, roots, wanted, repeated), fallbacks)


def _stages(graph: Graph, roots: dict[int, list[int]], outputs: set[int], repeated: set[int]) -> list[Placed]:
    stages = []
    needed = set(outputs)
    for number in sorted(roots, reverse=True):
        members = set(roots[number])
        inputs = set()
        unvisited = list(members)
        while unvisited:
            for operand in graph.nodes[unvisited.pop()].operands:
                if operand in members:
                    continue
                if operand in repeated:
                    members.add(operand)
                    unvisited.append(operand)
                else:
                    inputs.add(operand)
        results = tuple(index for index in roots[number] if index in needed)
        subgraph = Subgraph(graph, tuple(sorted(members)), tuple(sorted(inputs)), results)
        stages.append(Placed(number % 2 == 1, subgraph))
        needed |= inputs
    return stages[::-1]
