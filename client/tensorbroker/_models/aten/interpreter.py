"""Runs a graph through the table of ATen's ops. A value is a tensor, or a Python number that may be a symbol."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._client import Device
from tensorbroker._models.aten.numbers import serving
from tensorbroker._models.aten.ops import TABLE
from tensorbroker._models.aten.ops.casts import promoted
from tensorbroker._models.aten.table import HALVES, working
from tensorbroker._models.graph import Graph, Named, Node
from tensorbroker._models.narrow import held_as
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.shared.origins import Origins
from tensorbroker._models.shared.patterns import recognised
from tensorbroker._models.shared.precision import at_precision
from tensorbroker._models.shared.values import blamed, note_place, uploaded
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.errors import Unsupported


class Setting(NamedTuple):
    weights: Mapping[str, Tensor]
    device: Device
    origins: Origins
    follows_dtypes: bool  # has each product the precision of its dtype?


def run(graph: Graph, inputs: Sequence[Any], setting: Setting) -> list[Tensor]:
    """Of a whole model."""
    note_place("the model's guards")
    chosen = serving(graph, [x.shape for x in inputs])
    tensors = [uploaded(x, setting.device) for x in inputs]
    results = _results(chosen, setting, *[_as(x, x.dtype.name) for x in tensors])
    note_place(None)
    outputs = []
    for x, port in zip(results, chosen.outputs, strict=True):
        dtype = held_as(port.dtype or "")
        is_tensor = isinstance(x, Tensor)
        outputs.append(x.astype(dtype) if is_tensor else tb.full((), x, dtype=dtype, device=setting.device))
    return outputs


def _results(graph: Graph, setting: Setting, *inputs: Any) -> list[Any]:
    """Those of its last node."""
    values: dict[str, Any] = {
        name: setting.weights[x] if isinstance(x, str) else uploaded(x, setting.device)
        for name, x in graph.constants.items()
    }
    values.update(zip([port.name for port in graph.inputs], inputs, strict=True))
    last_reader = {name: node for node in graph.nodes for name in node.inputs}
    results: list[Any] = []
    for node in graph.nodes:
        results = _apply(node, values, setting)
        values.update((name, x) for name, x in zip(node.outputs, results) if name in last_reader)
        # A tensor that is still held when something is read would be stored.
        for name in node.inputs:
            if last_reader[name] is node:
                values.pop(name, None)
    return results


def _apply(node: Node, values: Mapping[str, Any], setting: Setting) -> list[Any]:
    def resolved(argument: Any) -> Any:
        if type(argument) is Named:
            return values[argument.name]
        if type(argument) is Graph:
            return partial(_results, argument, setting)
        return tuple(map(resolved, argument)) if type(argument) is tuple else argument

    if (op := TABLE.get(node.op)) is None:
        raise Unsupported(f"the model needs the op {node.op}, which this release lacks: upgrade tensorbroker")
    arguments, dtypes = list(resolved(node.attributes["arguments"])), node.attributes["dtypes"]
    keywords = {name: resolved(argument) for name, argument in node.attributes["keywords"].items()}
    extras = {
        "dtype": dtypes and dtypes[0] and working(dtypes[0]),
        "device": setting.device,
        "outputs": len(dtypes),
    }
    keywords.update((name, extras[name]) for name in op.extras)
    note_place(place := f"the model's {node.op} node {node.name!r}")
    with blamed(place, inputs := [values[name] for name in node.inputs]):
        places = [n for n in op.promoted if n < len(arguments)]
        for n in places:
            arguments[n] = promoted(arguments[n], node.attributes["promoted"], op.compares)
        if places and not any(isinstance(arguments[n], Tensor | tuple) for n in places):
            dtype = working(node.attributes["promoted"])
            arguments[places[0]] = tb.full((), arguments[places[0]], dtype=dtype, device=setting.device)
        record = partial(op.function, *arguments, **keywords)
        is_half = op.is_product and setting.follows_dtypes and dtypes[0] in HALVES
        result = at_precision(dtypes[0], inputs, record) if is_half else record()
    result = recognised(result, setting.origins) if op.ends_layer else result
    return list(map(_as, result if isinstance(result, tuple | list) else [result], dtypes))


def _as(value: Any, dtype: str | None) -> Any:
    if dtype is None or not isinstance(value, Tensor) or value.dtype == np.dtype(working(dtype)):
        return value
    return value.astype(working(dtype))
