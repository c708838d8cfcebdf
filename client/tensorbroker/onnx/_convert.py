"""Turns a ModelProto into plain data: expands functions, folds constants, and finds all that cannot run."""

from collections import ChainMap, Counter
from math import prod
from typing import Any

import numpy as np
import onnx

from tensorbroker._models.graph import MICROSOFT, UNPACK, Graph, Node, Port, all_nodes, reads
from tensorbroker._models.narrow import NARROW
from tensorbroker._models.onnx.halves import would_round
from tensorbroker._models.onnx.interpreter import apply
from tensorbroker._models.onnx.ops import TABLE
from tensorbroker._models.onnx.ops.table import CHANNEL_AFFINE, DTYPES, NEWEST_OPSET, OLDEST_OPSET
from tensorbroker._models.shared.values import is_for_host
from tensorbroker.onnx._inlining import STANDARD, inlined, opset_of
from tensorbroker.onnx._reading import Data
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Array

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision", "stash_type")
_CONSTANT_DTYPES = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}

_FLOAT16, _BFLOAT16 = 10, 16
# Which input's type an op's results have, where it is not the first's. The last is never narrow.
_TESTS = "ArgMax ArgMin Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual NonZero QuantizeLinear Shape Size"
_TYPED_LIKE = {"CastLike": 1, "DequantizeLinear": 1, "Where": 1, "OneHot": 2, "GatherBlockQuantized": 2}
_TYPED_LIKE |= dict.fromkeys(_TESTS.split(), -1)
_LARGE_ELEMENTS = 2**14  # a weight of this many stays in its own type
_WIDENING = ("Cast", "CastLike", "DequantizeLinear", MICROSOFT + "DequantizeLinear")
# onnxruntime has these in the standard domain at any opset.
_TIMELESS = ("LayerNormalization", "SimplifiedLayerNormalization")
_REMEDY = (
    "Export it without those, or run it on onnxruntime, as `tb.onnx.patch_onnxruntime()` does for such a model."
)

Known = ChainMap[str, Array | None]  # None hides an outer constant of the same name


def convert(model: onnx.ModelProto, data: Data) -> tuple[Graph, dict[str, Array]]:
    """The graph, and its weights by key."""
    converter = _Converter(opset_of(model), data)
    # Before version 4 of the format, every weight had to be listed as an input.
    graph = converter.graph(inlined(model).graph, has_defaults=model.ir_version >= 4)
    if converter.missing:
        raise Unsupported(f"this model cannot run. It needs: {'; '.join(sorted(converter.missing))}. {_REMEDY}")
    return graph, converter.weights


def has_float16(graph: Graph, weights: dict[str, Array]) -> bool:
    dtypes = [*(port.dtype for port in graph.inputs), *(weight.dtype.name for weight in weights.values())]
    return "float16" in dtypes or any(node.attributes.get("to") == _FLOAT16 for node in all_nodes(graph))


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


def _would_swell(node: Node, known: Known, readers: Counter[str]) -> bool:
    """Would folding store a large weight in a wider type, or a second time?"""
    if not node.inputs or (weight := known.get(node.inputs[0])) is None or weight.size < _LARGE_ELEMENTS:
        return False
    return (node.op in _WIDENING and weight.itemsize < 4) or (
        node.op == "Transpose" and readers[node.inputs[0]] > 1
    )


def _is_all_true(array: Array) -> bool:
    return array.dtype == bool and not is_for_host(array) and bool(array.all())


class _Converter:
    def __init__(self, opset: int, data: Data) -> None:
        self.missing: set[str] = set()
        self.weights: dict[str, Array] = {}
        self._opset = opset
        self._data = data
        self._narrow: dict[str, int] = {}  # the type of each value that has a narrow one

    def graph(self, proto: onnx.GraphProto, outer: Known | None = None, has_defaults: bool = False) -> Graph:
        own: dict[str, Array | None] = {port.name: None for port in proto.input}
        self._narrow |= {x.name: kind for x in proto.input if (kind := x.type.tensor_type.elem_type) in NARROW}
        self._narrow |= {x.name: x.data_type for x in proto.initializer if x.data_type in NARROW}
        nodes, packed = list[Node](), set[str]()
        for tensor in proto.initializer:
            if (
                tensor.data_type in NARROW
                and prod(tensor.dims) >= _LARGE_ELEMENTS
                and not (has_defaults and tensor.name in own)
            ):
                nodes.append(self._unpacking(tensor, own))
                packed.add(tensor.name)
            else:
                own[tensor.name] = self._array(tensor)
        if proto.sparse_initializer:
            self.missing.add("sparse weights")
        inputs = tuple(
            [
                self._port(port, outer is None)
                for port in proto.input
                if own[port.name] is None and port.name not in packed
            ]
        )
        defaults = tuple(
            [self._port(port, True) for port in proto.input if has_defaults and own[port.name] is not None]
        )
        unfolded = {port.name: own[port.name] for port in defaults}
        own |= dict.fromkeys(unfolded)
        known = ChainMap(own) if outer is None else outer.new_child(own)
        readers = Counter(name for node in proto.node for name in node.input)
        for node_proto in proto.node:
            node = self._typed(self._node(node_proto, known), node_proto)
            if not self.missing and (undefined := [name for name in node.inputs if name and name not in known]):
                raise ValueError(
                    f"the model is malformed: {node.op} reads {undefined[0]!r} before anything makes it"
                )
            folded = None if _would_swell(node, known, readers) else self._folded(node, known)
            own.update(zip(node.outputs, folded) if folded else dict.fromkeys(node.outputs))
            if folded is None:
                nodes.append(_simplified(node, known))
        outputs = tuple([self._port(port, outer is None) for port in proto.output])
        if not self.missing and (undefined := [port.name for port in outputs if port.name not in known]):
            raise ValueError(f"the model is malformed: nothing makes its output {undefined[0]!r}")
        for name in [port.name for port in outputs if outer is None and self._narrow.get(port.name) == _BFLOAT16]:
            nodes.append(Node("Cast", 1, "", (name,), (name,), {"to": _BFLOAT16}))  # it is computed in float32
        used = {port.name for port in outputs}.union(*map(reads, nodes))
        arrays = {name: a for name, a in (own | unfolded).items() if a is not None and name in used}
        # As a weight, a mask that hides nothing could not be told from one that does.
        for name in [name for name, a in arrays.items() if name not in unfolded and _is_all_true(a)]:
            flag, shape = f"{name}\0flag", f"{name}\0shape"
            arrays |= {flag: np.array(True), shape: np.array(arrays.pop(name).shape, "int64")}
            nodes.insert(0, Node("Expand", 13, "", (flag, shape), (name,), {}))
        constants = {name: self._constant(array) for name, array in arrays.items()}
        return Graph(inputs, outputs, constants, tuple(nodes), defaults)

    def _constant(self, array: Array) -> Array | str:
        if is_for_host(array):
            return array.copy()  # or it would keep its file mapped
        key = str(len(self.weights))
        self.weights[key] = array
        return key

    def _unpacking(self, tensor: onnx.TensorProto, own: dict[str, Array | None]) -> Node:
        kind, names = NARROW[tensor.data_type], [f"{tensor.name}\0bits"]
        own[tensor.name], own[names[0]] = None, self._data.bits(tensor)
        if kind.digits and kind.bits < 16:
            names.append(f"{tensor.name}\0values")
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            own[names[1]] = np.arange(2**kind.bits, dtype="uint8").view(dtype).astype("float32")
        return Node(
            UNPACK, 1, "", tuple(names), (tensor.name,), {"kind": tensor.data_type, "shape": tuple(tensor.dims)}
        )

    def _typed(self, node: Node, proto: onnx.NodeProto) -> Node:
        """Notes which values have a narrow type, and tells the ops that would see only the dtype that holds it."""
        kinds, op = (
            [self._narrow.get(name, 0) for name in (*node.inputs, "", "", "")],
            node.op.removeprefix(MICROSOFT),
        )
        if op == "CastLike" and kinds[1]:
            node = node._replace(op="Cast", inputs=node.inputs[:1], attributes=node.attributes | {"to": kinds[1]})
        elif op == "QuantizeLinear" and kinds[2]:
            node = node._replace(attributes=node.attributes | {"output_dtype": kinds[2]})
        elif op == "GatherBlockQuantized" and kinds[0]:
            node = node._replace(attributes=node.attributes | {"packed": 0})
        stated = [node.attributes[name] for name in ("to", "dtype", "output_dtype") if node.attributes.get(name)]
        stated += [attribute.t.data_type for attribute in proto.attribute if attribute.HasField("t")]
        if stated or any(kinds):
            kind = stated[0] if stated else kinds[_TYPED_LIKE.get(op, 0)]
            self._narrow |= dict.fromkeys(
                node.outputs[: 1 if op in ("Dropout", "MaxPool", "TopK", "Unique") else None],
                kind if kind in NARROW else 0,
            )
        return node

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
        op, version = proto.op_type if proto.domain in STANDARD else f"{proto.domain}.{proto.op_type}", 0
        attributes = {attribute.name: self._attribute(attribute, known) for attribute in proto.attribute}
        if op != "Constant":
            version = self._version(op)
            if version and (unknown := attributes.keys() - TABLE[op].attributes):
                self.missing.add(f"{op} with {', '.join(sorted(unknown))}")
            elif version and (objection := TABLE[op].objection(attributes, proto.input, proto.output)):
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
        if not version and op in TABLE and (op in _TIMELESS or op.startswith(MICROSOFT)):
            return 1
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
        if self._dtype(tensor.data_type) is None:
            return np.zeros(())
        return self._data.array(tensor).astype(DTYPES[tensor.data_type], copy=False)

    def _dtype(self, number: int) -> str | None:
        if number not in DTYPES:
            names = {code: name for name, code in onnx.TensorProto.DataType.items()}
            self.missing.add(f"the dtype {names.get(number, str(number)).lower()}")
        return NARROW[number].name if number in NARROW else DTYPES.get(number)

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
