"""Turns a ModelProto into plain data: expands functions, folds constants, and finds all that cannot run."""

from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from tensorbroker.onnx._graph import Graph, Node, Port, reads
from tensorbroker.onnx._halves import would_round
from tensorbroker.onnx._interpreter import apply, is_for_host
from tensorbroker.onnx._ops import TABLE
from tensorbroker.onnx._ops.table import CHANNEL_AFFINE, DTYPES, NEWEST_OPSET, OLDEST_OPSET
from tensorbroker.onnx._reading import Data
from tensorbroker_protocol.dtypes import Array
from tensorbroker_protocol.errors import Unsupported

_STANDARD = ("", "ai.onnx")
_MAX_EXPANSIONS = 8
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "stash_type")
_CONSTANT_DTYPES = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}

Known = ChainMap[str, Array | None]  # None hides an outer constant of the same name


def convert(model: onnx.ModelProto, data: Data) -> tuple[Graph, dict[str, Array]]:
    """The graph, and its weights by key."""
    converter = _Converter(_opset(model), data)
    # Before version 4 of the format, every weight had to be listed as an input.
    graph = converter.graph(_expanded(model).graph, has_defaults=model.ir_version >= 4)
    if converter.missing:
        raise Unsupported(f"this model cannot run. It needs: {'; '.join(sorted(converter.missing))}.")
    return graph, converter.weights


def _opset(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in _STANDARD), NEWEST_OPSET)


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g) if attribute.HasField("g") else ()


def _expanded(model: onnx.ModelProto) -> onnx.ModelProto:
    """With the model's own functions, and the standard's for ops that the table lacks, replaced by their bodies."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    for _ in range(_MAX_EXPANSIONS):
        unknown = {
            (n.domain, n.op_type) for n in _nodes(model.graph) if n.op_type not in TABLE and n.op_type != "Constant"
        }
        schemas = [onnx.defs.get_schema(op, domain) for domain, op in unknown if onnx.defs.has(op, domain)]
        chosen = [(s.domain, s.name) for s in schemas if s.has_function or s.has_context_dependent_function]
        if not chosen:
            break
        try:
            # Some bodies depend on their inputs' types.
            typed = onnx.shape_inference.infer_shapes(model)
            _declare_weights(typed.graph)
            _spell_out_defaults(typed, chosen)
            model = onnx.inliner.inline_selected_functions(typed, chosen, inline_schema_functions=True)
        except (RuntimeError, ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            break  # those ops are then reported as missing
    return model


def _declare_weights(graph: onnx.GraphProto) -> None:
    """The inliner knows a value's type only from such a declaration, which inference makes for no weight."""
    declared = {port.name for port in (*graph.input, *graph.value_info)}
    graph.value_info.extend(
        onnx.helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        for weight in graph.initializer
        if weight.name not in declared
    )
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        _declare_weights(attribute.g)


def _spell_out_defaults(model: onnx.ModelProto, ops: list[tuple[str, str]]) -> None:
    """Before onnx 1.24, a function's body does not get the defaults of attributes that are left out."""
    for node in _nodes(model.graph):
        if (node.domain, node.op_type) in ops and onnx.defs.has(node.op_type, _opset(model), node.domain):
            given = {attribute.name for attribute in node.attribute}
            declared = onnx.defs.get_schema(node.op_type, _opset(model), node.domain).attributes
            node.attribute.extend(
                a.default_value for n, a in declared.items() if n not in given and a.default_value.name
            )


def _simplified(node: Node, known: Known) -> Node:
    """A batch normalisation by constants becomes one product and one sum."""
    if node.op != "BatchNormalization" or len(node.outputs) > 1 or node.attributes.get("training_mode"):
        return node
    constants = [array.astype("float64") for name in node.inputs[1:] if (array := known.get(name)) is not None]
    if len(constants) != 4:
        return node
    weight, bias, mean, variance = constants
    scale = weight / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    dtype = np.result_type("float32", *(known[name] for name in node.inputs[1:]))
    names = [f"{node.outputs[0]}\0{part}" for part in ("scale", "shift")]
    known.update(zip(names, (scale.astype(dtype), (bias - mean * scale).astype(dtype))))
    return node._replace(op=CHANNEL_AFFINE, inputs=(node.inputs[0], *names), attributes={})


class _Converter:
    def __init__(self, opset: int, data: Data) -> None:
        self.missing: set[str] = set()
        self.weights: dict[str, Array] = {}
        self._opset = opset
        self._data = data

    def graph(self, proto: onnx.GraphProto, outer: Known | None = None, has_defaults: bool = False) -> Graph:
        own: dict[str, Array | None] = {port.name: None for port in proto.input}
        own |= {tensor.name: self._array(tensor) for tensor in proto.initializer}
        if proto.sparse_initializer:
            self.missing.add("sparse weights")
        inputs = tuple([self._port(port, outer is None) for port in proto.input if own[port.name] is None])
        defaults = tuple(
            [self._port(port, True) for port in proto.input if has_defaults and own[port.name] is not None]
        )
        unfolded = {port.name: own[port.name] for port in defaults}
        own |= dict.fromkeys(unfolded)
        known = ChainMap(own) if outer is None else outer.new_child(own)
        nodes = []
        for node_proto in proto.node:
            node = self._node(node_proto, known)
            if not self.missing and (undefined := [name for name in node.inputs if name and name not in known]):
                raise ValueError(
                    f"the model is malformed: {node.op} reads {undefined[0]!r} before anything makes it"
                )
            folded = self._folded(node, known)
            own.update(zip(node.outputs, folded) if folded else dict.fromkeys(node.outputs))
            if folded is None:
                nodes.append(_simplified(node, known))
        outputs = tuple([self._port(port, outer is None) for port in proto.output])
        if not self.missing and (undefined := [port.name for port in outputs if port.name not in known]):
            raise ValueError(f"the model is malformed: nothing makes its output {undefined[0]!r}")
        used = {port.name for port in outputs}.union(*map(reads, nodes))
        constants = {
            name: self._constant(a) for name, a in (own | unfolded).items() if a is not None and name in used
        }
        return Graph(inputs, outputs, constants, tuple(nodes), defaults)

    def _constant(self, array: Array) -> Array | str:
        if is_for_host(array):
            return array
        key = str(len(self.weights))
        self.weights[key] = array
        return key

    def _folded(self, node: Node, known: Known) -> list[Array] | None:
        if node.op == "Constant":
            ((kind, value),) = node.attributes.items()
            if kind != "value" and kind not in _CONSTANT_DTYPES:
                self.missing.add(f"Constant with {kind}")
            return [np.asarray(value, _CONSTANT_DTYPES.get(kind))]
        if self.missing or not TABLE[node.op].on_host or any(known[name] is None for name in node.inputs if name):
            return None
        values = [known[name] if name else None for name in node.inputs]
        return None if would_round(node, values) else apply(node, values, None)

    def _node(self, proto: onnx.NodeProto, known: Known) -> Node:
        op, version = proto.op_type, 0
        attributes = {attribute.name: self._attribute(attribute, known) for attribute in proto.attribute}
        if proto.domain not in _STANDARD:
            self.missing.add(f"the op {proto.domain}.{op}")
        elif op != "Constant":
            version = self._version(op)
            if version and (unknown := attributes.keys() - TABLE[op].attributes):
                self.missing.add(f"{op} with {', '.join(sorted(unknown))}")
            elif version and (objection := TABLE[op].objection(attributes, len(proto.input))):
                self.missing.add(f"{op} with {objection}")
            for name in attributes.keys() & set(_TYPE_ATTRIBUTES):
                if attributes[name]:
                    self._dtype(attributes[name])
        return Node(op, version, proto.name, tuple(proto.input), tuple(proto.output), attributes)

    def _version(self, op: str) -> int:
        """0 if the op cannot run. An opset outside our range is fine for an op that is the same within it."""

        def since(opset: int) -> int:
            return onnx.defs.get_schema(op, opset).since_version if onnx.defs.has(op, opset) else 0

        version = since(self._opset) if op in TABLE else 0
        known = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        if not version:
            self.missing.add(f"the op {op}")
        elif (
            version != since(max(OLDEST_OPSET, min(self._opset, known)))
            or self._opset > onnx.defs.onnx_opset_version()
        ):
            self.missing.add(f"{op} of opset {self._opset}, where opsets {OLDEST_OPSET} to {known} can be read")
            return 0
        return version

    def _attribute(self, attribute: onnx.AttributeProto, known: Known) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, onnx.GraphProto):
                return self.graph(value, known)
            if isinstance(value, onnx.TensorProto):
                return self._array(value)
            if isinstance(value, list):
                return tuple(map(plain, value))
            return value.decode(errors="replace") if isinstance(value, bytes) else value

        return plain(onnx.helper.get_attribute_value(attribute))

    def _array(self, tensor: onnx.TensorProto) -> Array:
        return self._data.array(tensor) if self._dtype(tensor.data_type) else np.zeros(())

    def _dtype(self, number: int) -> str | None:
        if number not in DTYPES:
            names = {code: name for name, code in onnx.TensorProto.DataType.items()}
            self.missing.add(f"the dtype {names.get(number, str(number)).lower()}")
        return DTYPES.get(number)

    def _port(self, proto: onnx.ValueInfoProto, is_outermost: bool) -> Port:
        kind, tensor = proto.type.WhichOneof("value"), proto.type.tensor_type
        if is_outermost and kind not in (None, "tensor_type"):
            self.missing.add(f"an input or output that is {kind.removesuffix('_type')}")
        sizes = (
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
            for d in tensor.shape.dim
        )
        dtype = self._dtype(tensor.elem_type) if tensor.elem_type else None
        return Port(proto.name, dtype, tuple(sizes) if tensor.HasField("shape") else None)
