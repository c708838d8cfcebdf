"""A loaded model: it checks its inputs, and traces its graph once for each signature."""

import difflib
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorbroker import _dtypes as dtypes
from tensorbroker import _scopes as scopes
from tensorbroker._client import Device
from tensorbroker._compile import compile_for
from tensorbroker._holdings import runtime_for
from tensorbroker._tensor import Tensor
from tensorbroker.onnx._graph import Graph
from tensorbroker.onnx._graph import Port as Port
from tensorbroker.onnx._interpreter import Setting, as_tensor, run
from tensorbroker.onnx._ops.table import NeedsValue


class Model:
    """Call it with inputs by position or by name. It returns one tensor, or a tuple of them.

    `inputs` and `outputs` describe them. `tb.onnx.load` and `tb.lookup` make models.
    """

    def __init__(self, graph: Graph, weights: Mapping[str, Tensor], device: Device) -> None:
        self.inputs, self.outputs = graph.inputs, graph.outputs
        self._graph, self._weights, self._device = graph, weights, device
        self._compiled = compile_for(runtime_for(device), self._run, batch=True)
        self._traceable = True
        scopes.exempt(weights.values())

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        values = [_checked(port, value) for port, value in zip(self.inputs, self._ordered(positional, named))]
        if self._traceable:
            try:
                return self._compiled(*values)
            except NeedsValue:
                self._traceable = False  # a shape or a branch depends on data
        return self._run(*(as_tensor(value, self._device) for value in values))

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(_described, ports)) for ports in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs})>"

    def __deepcopy__(self, memo: object) -> "Model":
        return self  # it never changes

    def _run(self, *values: Tensor) -> Any:
        results = run(self._graph, values, Setting(self._weights, self._device, ChainMap()))
        tensors = tuple([as_tensor(result, self._device).copy() for result in results])
        return tensors[0] if len(tensors) == 1 else tensors

    def _ordered(self, positional: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        names = [port.name for port in self.inputs]
        problem = f"{len(positional)} inputs were given" if len(positional) > len(names) else None
        for name in named:
            if name not in names:
                near = "".join(f" (did you mean {match!r}?)" for match in difflib.get_close_matches(name, names, 1))
                problem = f"there is no input {name!r}{near}"
            elif name in names[: len(positional)]:
                problem = f"the input {name!r} was given twice"
        if problem is None and (missing := [name for name in names[len(positional) :] if name not in named]):
            problem = f"no value was given for {', '.join(map(repr, missing))}"
        if problem is not None:
            raise TypeError(f"{problem}. The model takes {', '.join(map(_described, self.inputs)) or 'nothing'}.")
        return [*positional, *(named[name] for name in names[len(positional) :])]


def _described(port: Port) -> str:
    shape = (
        "" if port.shape is None else f"[{', '.join('?' if size is None else str(size) for size in port.shape)}]"
    )
    return f"{port.name}: {port.dtype or ''}{shape}"


def _checked(port: Port, value: Any) -> Any:
    """Python numbers and lists take the input's dtype. An array must have it already."""
    if not isinstance(value, Tensor):
        array, dtype = dtypes.host_array(value)
        is_plain = isinstance(value, list | tuple) or type(value) in dtypes.NUMBER_TYPES
        fits = port.dtype is not None and np.can_cast(
            dtype, "int8" if "int" in port.dtype else port.dtype, "same_kind"
        )
        value = np.asarray(value, port.dtype) if is_plain and fits else np.asarray(array, dtype)
    if port.dtype is not None and value.dtype != port.dtype:
        raise TypeError(
            f"the input {_described(port)} was given {value.dtype}: cast it with .astype({port.dtype!r})"
        )
    if port.shape is not None and (
        len(port.shape) != value.ndim
        or any(type(want) is int and want != got for want, got in zip(port.shape, value.shape))
    ):
        raise ValueError(f"the input {_described(port)} was given shape {value.shape}")
    return value
