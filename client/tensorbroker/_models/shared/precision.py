"""The precision of a model that was given none: each product has that of its own dtype.

Floats of 16 bits are held in float32, so a product would not otherwise know that its factors may be rounded.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tensorbroker._graph.nodes import Node
from tensorbroker._tensor.storage import base_node
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.rules import OPS, PRODUCTS


def at_precision(precision: str, inputs: Iterable[Any], record: Callable[[], Any]) -> Any:
    """The results of one of a model's nodes, with that precision for the products that it records."""
    earlier = max([node.serial for node in _nodes(inputs)], default=0)
    results = record()
    unvisited, seen = _nodes(results if isinstance(results, tuple | list) else [results]), set[Node]()
    while unvisited:
        if (node := unvisited.pop()).serial > earlier and node not in seen:
            seen.add(node)
            unvisited += node.operands
            if node.op in PRODUCTS:
                node.attrs = OPS[node.op].attrs(*node.attrs)._replace(precision=precision)
    return results


def precision_of(product: Node) -> str:
    precision: str = OPS[product.op].attrs(*product.attrs).precision
    return precision


def _nodes(values: Iterable[Any]) -> list[Node]:
    return [base_node(value) for value in values if isinstance(value, Tensor)]
