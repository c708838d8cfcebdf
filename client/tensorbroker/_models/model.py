"""A loaded model: it checks its inputs, and traces its graph with symbols for the sizes that may vary."""

import difflib
from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from tensorbroker._client import Device, session_for
from tensorbroker._graph import dtypes, tracing
from tensorbroker._models.aten import interpreter as aten
from tensorbroker._models.decoder import Decoder, Traced
from tensorbroker._models.graph import ATEN, Graph, Port, from_json, tables, to_json
from tensorbroker._models.narrow import BY_NAME, held_as
from tensorbroker._models.onnx.interpreter import Setting, as_tensor, run
from tensorbroker._models.shared.origins import Origins
from tensorbroker._models.shared.selections import selected_early
from tensorbroker._models.shared.values import is_for_host
from tensorbroker._models.text import TextSettings
from tensorbroker._programs.compiled import Compiled
from tensorbroker._programs.publishing import entry, hold, stored_value
from tensorbroker._programs.traces import Names, Traces
from tensorbroker._tensor import scopes
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.messages.objects import GRAPH_PATH, Entry, StoreLink, version_of
from tensorbroker_protocol.ops.dtypes import NAMES, Array, Spec

# The graphs that were looked up last, by digest. A model that comes back, or gets new weights, keeps its traces.
_blueprints: Cache[str, "Blueprint"] = Cache(16)


class Blueprint:
    """What models have in common if they differ only in the values of their weights."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._traces: dict[Hashable, Traces] = {}
        self.traceable = True
        self.decoder_traces: dict[Hashable, Traced] = {}

    @cached_property
    def content(self) -> Array:
        return np.frombuffer(to_json(self.graph), "uint8")

    def traces(self, weights: Mapping[str, Tensor], names: Names) -> Traces:
        key = (*names, *[(name, tensor.dtype, tensor.shape) for name, tensor in weights.items()])
        return self._traces.setdefault(key, Traces(names))


def published_blueprint(link: StoreLink, graph: Entry) -> Blueprint:
    if (blueprint := _blueprints.get(graph.digest)) is None:
        link.get(graph.digest, Spec(graph.dtype, graph.shape), content := np.empty(graph.shape, graph.dtype))
        blueprint = _blueprints.put(graph.digest, Blueprint(from_json(content.tobytes())))
    return blueprint


class Model:
    """Call it with inputs by position, by name or in a dict. It returns one tensor, or a tuple of them.

    `inputs` and `outputs` describe them. The importers' `load` functions and `tb.lookup` make models.
    """

    def __init__(
        self, graph: Graph | Blueprint, weights: Mapping[str, Tensor], device: Device, version: str | None = None
    ) -> None:
        blueprint = graph if isinstance(graph, Blueprint) else Blueprint(graph)
        self.inputs, self.outputs = blueprint.graph.inputs, blueprint.graph.outputs
        self._blueprint, self._weights, self._device, self._version = blueprint, weights, device, version
        graph = blueprint.graph
        indexed = tables(graph, lambda key: weights[key].shape)
        traces = blueprint.traces(weights, [port.shape for port in self.inputs])
        self._compiled = Compiled(traces, True, graph.precision, session_for(device), [*weights.values()], indexed)
        scopes.exempt(weights.values())

    @property
    def version(self) -> str:
        """A name for its graph and weights, which is the same in every process, and changes if they do."""
        if self._version is None:
            leaves = [
                *(((key,), tensor) for key, tensor in self._weights.items()),
                (GRAPH_PATH, self._blueprint.content),
            ]
            self._version = version_of(entry(path, leaf) for path, leaf in leaves)
        return self._version

    @property
    def text(self) -> TextSettings | None:
        """What a model of text carries for `tb.text`, such as its prompts and its maximum length."""
        return None if (plain := self._blueprint.graph.text) is None else TextSettings.of(plain)

    @cached_property
    def _decoder(self) -> Decoder:
        graph, weights = self._blueprint.graph, self._weights
        run = partial(_outputs, graph, weights, self._device, is_whole=True)
        return Decoder(graph, weights, run, self._blueprint.decoder_traces)

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        given: dict[str, Any] = {}
        if len(positional) == 1 and type(positional[0]) is not np.ndarray and isinstance(positional[0], Mapping):
            return self(**positional[0], **named)
        if named or len(positional) != len(self.inputs):
            defaults = self._blueprint.graph.defaults
            given = {port.name: _checked(port, named.pop(port.name)) for port in defaults if port.name in named}
            positional = self._ordered(positional, named)
        values = list(map(_checked, self.inputs, positional))
        if self._blueprint.traceable and not (tracing.active and tracing.current()):
            try:
                return self._compiled.call(self._own_trace, values, given)
            except tracing.NeedsValue:
                self._blueprint.traceable = False  # a shape or a branch depends on data
        with tracing.unwatched():
            return self._run(*map(self._placed, values), **{name: self._placed(x) for name, x in given.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._blueprint.content, {key: stored_value(x) for key, x in self._weights.items()})

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(_described, ports)) for ports in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> ({outputs})>"

    def __deepcopy__(self, memo: object) -> "Model":
        return self  # it never changes

    def _placed(self, value: Any) -> Any:
        """A small host array stays one, so that a shape or a branch may depend on it even in a trace."""
        return value if isinstance(value, Tensor) or is_for_host(value) else as_tensor(value, self._device)

    def _run(self, /, *values: Any, **given: Any) -> Any:
        tensors = _outputs(self._blueprint.graph, self._weights, self._device, values, given)
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    def _own_trace(self, /, *values: Any, **given: Any) -> Any:
        results = self._run(*values, **given)
        return tuple(selected_early(results)) if type(results) is tuple else selected_early([results])[0]

    def _ordered(self, positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        names = [port.name for port in self.inputs]
        if not positional and named.keys() == set(names):
            return tuple(map(named.__getitem__, names))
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
        return (*positional, *[named[name] for name in names[len(positional) :]])


def _outputs(
    graph: Graph,
    weights: Mapping[str, Tensor],
    device: Device,
    values: Sequence[Any],
    given: Mapping[str, Any] = {},
    is_whole: bool = False,
) -> list[Tensor]:
    origins, follows_dtypes = Origins(weights.values()), graph.precision is None
    if graph.table == ATEN:
        return [x.copy() for x in aten.run(graph, values, aten.Setting(weights, device, origins, follows_dtypes))]
    setting = Setting(weights, device, ChainMap(), origins, follows_dtypes, is_whole)
    return [as_tensor(x, device).copy() for x in run(graph, values, setting, given)]


def _unpickled(content: Array, weights: Mapping[str, Array]) -> Model:
    session = session_for(None)
    return Model(Blueprint(from_json(content.tobytes())), hold(session, weights), Device(session))


def _described(port: Port) -> str:
    shape = (
        "" if port.shape is None else f"[{', '.join('?' if size is None else str(size) for size in port.shape)}]"
    )
    return f"{port.name}: {port.dtype or ''}{shape}"


def _checked(port: Port, value: Any) -> Any:
    """Python numbers and lists take the input's dtype. An array must have it already."""
    if (
        type(value) is np.ndarray
        and NAMES.get(value.dtype, "") == port.dtype
        and _host_fits(port.shape, value.shape)
    ):
        return value
    if port.dtype in BY_NAME:
        is_narrow = isinstance(value, np.ndarray | np.generic) and value.dtype.name == port.dtype
        held = held_as(port.dtype)
        return _checked(port._replace(dtype=held), value.astype(held) if is_narrow else value)
    if not isinstance(value, Tensor):
        array, dtype = dtypes.host_array(value)
        is_plain = isinstance(value, list | tuple) or type(value) in dtypes.NUMBER_TYPES
        wanted = port.dtype if is_plain else None
        fits = wanted and np.can_cast(dtype, "int8" if "int" in wanted else wanted, "same_kind")
        value = np.asarray(value, wanted) if fits else np.asarray(array, dtype)
    if port.dtype is not None and value.dtype != port.dtype:
        raise TypeError(
            f"the input {_described(port)} was given {value.dtype}: cast it with .astype({port.dtype!r})"
        )
    if not _fits(port.shape, value.shape):
        raise ValueError(f"the input {_described(port)} was given shape {value.shape}")
    return value


def _fits(wanted: Sequence[Any] | None, shape: Sequence[int]) -> bool:
    if wanted is None:
        return True
    return len(wanted) == len(shape) and all(
        type(want) is not int or want == size for want, size in zip(wanted, shape)
    )


_host_fits = lru_cache(2**10)(_fits)  # a tensor's sizes may be symbols, which are no keys
