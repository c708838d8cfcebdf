"""A model as plain data, and its form as JSON."""

import base64
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._models.narrow import BY_NAME, NARROW
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Array

UNPACK = "stored in a narrow type"  # made at load too
WEIGHT = "tensorbroker.weight"  # among ATen's ops, it reads a weight in whatever dtype it is stored
MICROSOFT = "com.microsoft."  # before the names of onnxruntime's own ops
ONNX, ATEN = "onnx", "aten"  # the tables of ops
# Format 2 adds `defaults`, 3 `precision`, 4 narrow types and more ops, and 5 ATen's ops, `text` and a
# precision of None. A graph is written in the first that holds it, so a model's version outlasts a new format.
FORMATS = (1, 2, 3, 4, 5)
_FIELDS = {1: 4, 2: 5, 3: 6, 4: 6, 5: 10}  # how many of a graph's each format stores
_KEEPING = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "aten.reshape", "aten.view")  # an index's values
_OPS_OF_4 = ("Col2Im", "DeformConv", "RoiAlign", "SimplifiedLayerNormalization", "TensorScatter", UNPACK, MICROSOFT)


class Port(NamedTuple):
    """An input or output. A size may be a name or None, where any is allowed, and so may the shape as a whole."""

    name: str
    dtype: str | None
    shape: tuple[int | str | None, ...] | None


class Node(NamedTuple):
    """An input or output that is left out has the name "". `aten/table.py` has the attributes of ATen's nodes."""

    op: str
    version: int  # the opset in which the op last changed
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


class Named(NamedTuple):
    """Among the arguments of an ATen op, one of the graph's values."""

    name: str


class Graph(NamedTuple):
    """A constant is a small host array, or the key of one of the model's weights.

    `defaults` are the constants that a call may give other values for. `text` is what a model of text carries,
    as plain data, whose lists are read back as tuples. A graph of ATen's ops serves only the sizes that pass its
    `guards`, and leaves others to the first of its `variants` whose guards they pass.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: dict[str, Array | str]
    nodes: tuple[Node, ...]
    defaults: tuple[Port, ...] = ()
    precision: str | None = "highest"  # None: each product has that of its own dtype
    text: dict[str, Any] | None = None
    table: str = ONNX
    guards: tuple[Any, ...] = ()
    variants: tuple["Graph", ...] = ()

    @property
    def format(self) -> int:
        if self.table != ONNX or self.text is not None or self.precision is None:
            return 5
        ports, nodes = (*self.inputs, *self.outputs), list(all_nodes(self))
        kinds = [node.attributes.get(name) for node in nodes for name in ("to", "output_dtype")]
        is_narrow = any(port.dtype in BY_NAME for port in ports) or any(kind in NARROW for kind in kinds)
        if is_narrow or any(node.op.startswith(_OPS_OF_4) for node in nodes):
            return 4
        return 3 if self.precision != "highest" else 2 if self.defaults else 1


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in node.attributes.values():
            for item in inner if type(inner) is tuple else [inner]:
                yield from all_nodes(item) if isinstance(item, Graph) else ()


def reads(node: Node) -> set[str]:
    """The names that a node uses, those inside its subgraphs included."""
    names = set(node.inputs)
    for graph in node.attributes.values():
        if isinstance(graph, Graph):
            names.update(*map(reads, graph.nodes), (port.name for port in graph.outputs))
    return names - {""}


def names_in(argument: Any) -> list[str]:
    """Of the values among an ATen op's arguments."""
    if type(argument) is Named:
        return [argument.name]
    return [name for item in argument for name in names_in(item)] if type(argument) is tuple else []


def tables(graph: Graph, shape_of: Callable[[str], tuple[int, ...]]) -> dict[int, tuple[str, int]]:
    """For each input that indexes a weight, as token ids do: its name, and the length of the axis."""
    positions, found = {port.name: position for position, port in enumerate(graph.inputs)}, {}
    constants = dict(graph.constants)
    for node in graph.nodes:
        if node.op in _KEEPING and node.inputs[0] in positions:
            positions[node.outputs[0]] = positions[node.inputs[0]]
        elif node.op == WEIGHT:
            constants[node.outputs[0]] = constants[node.inputs[0]]
        elif (
            node.op in ("Gather", "aten.embedding") and node.inputs[1] in positions and node.inputs[0] in constants
        ):
            table, position = constants[node.inputs[0]], positions[node.inputs[1]]
            shape = shape_of(table) if isinstance(table, str) else table.shape
            if -len(shape) <= (axis := node.attributes.get("axis", 0)) < len(shape):
                found[position] = (graph.inputs[position].name, shape[axis])
    return found


_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Port, Node, Named, Graph)}


def to_json(graph: Graph) -> bytes:
    return json.dumps({"format": graph.format, "graph": _plain(graph)}, separators=(",", ":")).encode()


def from_json(data: bytes) -> Graph:
    document = json.loads(data)
    if document["format"] not in FORMATS:
        raise Unsupported(
            f"the model has format {document['format']}, and this release reads up to {FORMATS[-1]}: upgrade it"
        )
    graph: Graph = _typed(document["graph"])
    return graph


def _plain(value: Any) -> Any:
    """All but lists, numbers and texts become an object with one key, which says what it is."""
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.name, value.shape, base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, dict):
        return {"dict": {key: _plain(item) for key, item in value.items()}}
    if isinstance(value, tuple | list):
        items = [_plain(item) for item in (value[: _FIELDS[value.format]] if type(value) is Graph else value)]
        return items if type(value) in (tuple, list) else {type(value).__name__: items}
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
