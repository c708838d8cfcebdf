"""Replaces a ModelProto's functions by their bodies."""

from collections.abc import Iterator

import onnx
import onnx.inliner

from tensorbroker._models.onnx.ops import TABLE
from tensorbroker._models.onnx.ops.table import NEWEST_OPSET

STANDARD = ("", "ai.onnx")
_MAX_EXPANSIONS = 8


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in STANDARD), NEWEST_OPSET)


def all_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            yield from all_graphs(attribute.g) if attribute.HasField("g") else ()


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    return (node for inner in all_graphs(graph) for node in inner.node)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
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
        if (node.domain, node.op_type) in ops and onnx.defs.has(node.op_type, opset_of(model), node.domain):
            given = {attribute.name for attribute in node.attribute}
            declared = onnx.defs.get_schema(node.op_type, opset_of(model), node.domain).attributes
            node.attribute.extend(
                a.default_value for n, a in declared.items() if n not in given and a.default_value.name
            )
