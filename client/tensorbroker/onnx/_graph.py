"""A model as plain data, and its form as JSON."""

import base64
import json
from typing import Any, NamedTuple

import numpy as np

from tensorbroker_protocol.dtypes import Array
from tensorbroker_protocol.errors import Unsupported

FORMAT = 1


class Port(NamedTuple):
    """An input or output. A size may be a name or None, where any is allowed, and so may the shape as a whole."""

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None


class Node(NamedTuple):
    """An input or output that is left out has the name ""."""

    op: str
    version: int  # the opset in which the op last changed
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class Graph(NamedTuple):
    """A constant is a small host array, or the key of one of the model's weights."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: dict[str, Array | str]
    nodes: tuple[Node, ...]


def reads(node: Node) -> set[str]:
    """The names that a node uses, those inside its subgraphs included."""
    names = set(node.inputs)
    for graph in node.attributes.values():
        if isinstance(graph, Graph):
            names.update(*map(reads, graph.nodes), (port.name for port in graph.outputs))
    return names - {""}


_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Port, Node, Graph)}


def to_json(graph: Graph) -> bytes:
    return json.dumps({"format": FORMAT, "graph": _plain(graph)}, separators=(",", ":")).encode()


def from_json(data: bytes) -> Graph:
    document = json.loads(data)
    if document["format"] != FORMAT:
        raise Unsupported(f"the model has format {document['format']}, and this release reads {FORMAT}: upgrade it")
    graph: Graph = _typed(document["graph"])
    return graph


def _plain(value: Any) -> Any:
    """All but lists, numbers and texts become an object with one key, which says what it is."""
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.name, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, dict):
        return {"dict": {key: _plain(item) for key, item in value.items()}}
    if isinstance(value, tuple):
        items = [_plain(item) for item in value]
        return items if type(value) is tuple else {type(value).__name__: items}
    return value


def _typed(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_typed, value))
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        return np.frombuffer(base64.b64decode(content[2]), content[0]).reshape(content[1])
    if kind == "dict":
        return {key: _typed(item) for key, item in content.items()}
    return _RECORDS[kind](*map(_typed, content))
