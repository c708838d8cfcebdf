"""Roughly how long a graph takes. Only ratios matter: they say when padding costs more than another run."""

from typing import Any, NamedTuple

from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.graph import Graph
from tensorbroker_protocol.ops.rules import ALL_OPS, PRODUCTS, operations
from tensorbroker_protocol.symbolic.symbols import Size

_FUSED = frozenset({"cast", "gelu", "input", "iota", "scalar", "view", *ELEMENTWISE})


class Cost(NamedTuple):
    """A batch pays once for the first three, and for each caller for the rest. Those may be symbols."""

    nodes: int
    kernels: int
    weight_bytes: int
    flops: Any
    narrow_flops: Any  # of the products of lower precision, which `flops` leaves out
    node_bytes: Any
    kernel_bytes: Any


class Speed(NamedTuple):
    """Seconds for a run, and for one unit of each field of Cost."""

    run: float
    rates: tuple[float, ...]

    def once(self, work: Cost) -> float:
        return self.run + sum([rate * amount for rate, amount in zip(self.rates[:3], work)])

    def each(self, work: Cost) -> float:
        return float(sum([rate * amount for rate, amount in zip(self.rates[3:], work[3:])]))


HOST = Speed(1e-4, (2e-6, 0, 1 / 1e10, 1 / 1e11, 1 / 1e11, 1 / 5e9, 0))
DEVICE = Speed(1e-4, (0, 1e-5, 1 / 2e12, 1 / 25e12, 1 / 25e12, 0, 2 / 2e12))
TENSOR_CORES = Speed(3e-4, (0, 5e-6, 1 / 2e12, 1 / 40e12, 1 / 400e12, 0, 2 / 3e12))


def measure(graph: Graph) -> Cost:
    nodes = graph.nodes
    kernels = weight_bytes = node_bytes = kernel_bytes = 0
    flops = [0, 0]
    for node in nodes:
        if node.op not in ("input", "view"):
            node_bytes += node.spec.nbytes
        if node.op not in _FUSED:
            kernels += 1
            kernel_bytes += node.spec.nbytes
        if node.op in PRODUCTS:
            is_narrow = node.spec.dtype == "float16" or ALL_OPS[node.op].attrs(*node.attrs).precision != "highest"
            shapes = [nodes[operand].spec.shape for operand in node.operands]
            flops[is_narrow] += operations(node.op, node.attrs, node.spec, shapes)
            sizes: list[Any] = [nodes[operand].spec.nbytes for operand in node.operands]
            weight_bytes += sum(size for size in sizes if type(size) is not Size)
    return Cost(len(nodes), kernels, weight_bytes, flops[0], flops[1], node_bytes, kernel_bytes)
