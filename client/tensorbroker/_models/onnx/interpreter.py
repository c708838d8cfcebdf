"""Runs a graph through the table of ops.

A value is a tensor, a list of tensors, or a host array. Shapes and small constants are host arrays, and an op
whose data is all on the host runs there with NumPy, so shape arithmetic never reaches the worker.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._client import Device
from tensorbroker._models.graph import Graph, Node, reads
from tensorbroker._models.onnx import halves, sizes
from tensorbroker._models.onnx.ops import TABLE
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.origins import Origins
from tensorbroker._models.shared.patterns import recognised
from tensorbroker._models.shared.precision import at_precision
from tensorbroker._models.shared.values import HOST_INTEGERS, blamed, note_place, on_host, uploaded
from tensorbroker._tensor.tensor import Tensor


class Setting(NamedTuple):
    weights: Mapping[str, Tensor]
    device: Device
    values: ChainMap[str, Any]
    origins: Origins
    follows_dtypes: bool  # has each product the precision of its dtype?
    is_whole: bool = False  # is the input one whole text, with no past and no padding?


def run(graph: Graph, inputs: Sequence[Any], outer: Setting, given: Mapping[str, Any] = {}) -> list[Any]:
    """`given` takes the place of defaults."""
    own = {
        name: outer.weights[value] if isinstance(value, str) else value for name, value in graph.constants.items()
    }
    own.update(zip([port.name for port in graph.inputs], inputs, strict=True), **given)
    setting = outer._replace(values=outer.values.new_child(own))
    last_reader: dict[str, Node | None] = {name: node for node in graph.nodes for name in reads(node)}
    last_reader.update(dict.fromkeys(port.name for port in graph.outputs))
    for node in graph.nodes:
        values = [setting.values[name] if name else None for name in node.inputs]
        is_half = setting.follows_dtypes and halves.is_product(node, values)
        results = halves.through(node, values, partial(apply, node, setting=setting, is_half=is_half))
        own.update((name, value) for name, value in zip(node.outputs, results) if name in last_reader)
        del values, results
        # A tensor that is still held when something is read would be stored.
        for name in reads(node):
            if last_reader[name] is node:
                own.pop(name, None)
    note_place(None)
    return [halves.rounded(setting.values[port.name]) for port in graph.outputs]


def as_tensor(value: Any, device: Device) -> Any:
    return sizes.as_operand(value) if isinstance(value, sizes.Sizes) else uploaded(value, device)


def apply(node: Node, values: list[Any], setting: Setting | None, is_half: bool = False) -> list[Any] | None:
    """Without a setting, this is folding: the result is None unless it can be had on the host."""
    op = TABLE[node.op]
    while len(values) > op.inputs:  # the rest are left out
        values = values[:-1]
    values = [
        on_host(value) if position in op.static and value is not None else value
        for position, value in enumerate(values)
    ]
    attributes = dict(node.attributes)
    hosted = op.on_host and all(
        n in op.shape_only or not isinstance(v, Tensor | list) for n, v in enumerate(values)
    )
    note_place(place := f"the model's {node.op} node {node.name or node.outputs[0]!r}")
    kind = None
    if symbolic := [n for n, v in enumerate(values) if isinstance(v, sizes.Sizes) and n not in op.shape_only]:
        hosted = hosted and node.op in sizes.EXACT_OPS and not any(n in op.static or n in op.kept for n in symbolic)
        kind = values[symbolic[0]].kind
        for n in symbolic:
            if hosted:
                values[n] = np.asarray(values[n])
            elif n in op.kept and values[n].ndim and node.op == "Gather":
                values[n] = sizes.as_operand(values[n])
    if hosted and op.size is not None:
        hosted = op.size(*values) <= HOST_INTEGERS
    if not hosted:
        if setting is None:
            return None
        values = [
            v if n in op.static or n in op.kept else as_tensor(v, setting.device) for n, v in enumerate(values)
        ]
        for name, graph in node.attributes.items():
            if isinstance(graph, Graph):
                attributes[name] = _Body(graph, setting)
    extras = {"version": node.version, "outputs": len(node.outputs), "device": setting and setting.device}
    extras["is_whole"] = setting is not None and setting.is_whole
    attributes.update((name, value) for name, value in extras.items() if name in op.extras)
    with blamed(place, values):
        record = partial(op.function, np if hosted else tb, *values, **attributes)
        result = at_precision("float16", values, record) if is_half else record()
    if setting is not None and node.op in ("Div", "MatMul", "Mul"):
        result = recognised(result, setting.origins)
    results = result if isinstance(result, tuple) else (result,)
    if any(node.outputs[len(results) :]):
        raise tb.Unsupported(
            f"the model needs {len(node.outputs)} outputs of {node.op}, and it gives {len(results)}"
        )
    if kind is not None:
        results = tuple([sizes.restored(item, kind) for item in results])
    return [np.asarray(item) if isinstance(item, np.generic) else item for item in results]


class _Body:
    """A subgraph, as a function."""

    def __init__(self, graph: Graph, setting: Setting) -> None:
        self.outputs = graph.outputs
        self._graph = graph
        self._setting = setting

    def __call__(self, *inputs: Any) -> list[Any]:
        return run(self._graph, inputs, self._setting)

    def tensor(self, value: Any) -> Any:
        return as_tensor(value, self._setting.device)
