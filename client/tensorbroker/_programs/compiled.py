"""A compiled function: from a call's arguments to a run of one of its traces."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from tensorbroker._client import default_session
from tensorbroker._graph import dtypes, ops, tape, tracing, trees
from tensorbroker._graph.nodes import Argument, Call, Captured, Drawn, Node
from tensorbroker._graph.origins import HostData
from tensorbroker._programs.recording import Computed, Output, Recording, Source
from tensorbroker._programs.traces import Bound, Key, Trace, Traces
from tensorbroker._session.session import Session
from tensorbroker._tensor.storage import Storage, base_node, disposed, node_of, session_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments
from tensorbroker_protocol.host import values
from tensorbroker_protocol.ops.dtypes import NAMES, PRECISIONS, Array, Spec
from tensorbroker_protocol.symbolic.symbols import Symbols

_ARRAYS = frozenset({Tensor, np.ndarray})
_SETTING_ELEMENTS = 8

Tables = Mapping[int, tuple[str, int]]
Tensors = Sequence[weakref.ref[Storage]]
Found = tuple[Bound, Tensors]  # a trace, and the tensors that it reads by their numbers
Find = Callable[[Traces, Key, Trace], Bound]


class _NotDerived(Exception):
    """A value that the trace works out for each call, from its sizes or by a draw, fails for this one."""


class _Dropped(Exception):
    """A tensor that the trace reads has just been replaced."""


class Compiled:
    """For a function that reads nothing that can change, such as a model's.

    With a `home`, every call runs on that client. `weights` are published tensors that the function captures.
    `tables` has, for each argument that indexes a table, its name and the table's length.
    """

    def __init__(
        self,
        traces: Traces,
        batch: bool,
        precision: str,
        home: Session | None = None,
        weights: Sequence[Tensor] = (),
        tables: Tables | None = None,
    ) -> None:
        self._traces = traces
        self._batch = batch
        self._precision = precision
        self._tables = tables
        self._home = home
        self._weights = weights
        self._weight_nodes = [*(tensor._node for tensor in weights), None]
        # The host arrays that traces use, by client. Each is uploaded once.
        self._constants: weakref.WeakKeyDictionary[Session, weakref.WeakKeyDictionary[HostData, Node]]
        self._constants = weakref.WeakKeyDictionary()

    def call(self, function: Callable[..., Any], positional: Any, named: Any) -> Any:
        if (tracing.active or tape.active) and (tracing.current() is not None or tape.is_recording()):
            return _inlined(function, positional, named)
        key, leaves = _keyed(positional, named)
        if self._traces.by_value:
            key = _with_values(key, leaves, self._traces.by_value)
        found = self._known(function, key)
        find: Find = Traces.find
        while True:
            try:
                found = found or self._found(function, key, find, partial(self._trace, function, positional, named))
            except tracing.NeedsValue as need:
                if not (need.arguments and all(_is_setting(leaves[position]) for position in need.arguments)):
                    raise
                self._traces.by_value |= need.arguments
                return self.call(function, positional, named)
            try:
                return self._run(*found, key, leaves)
            except _NotDerived:
                if find is Traces.plainly:
                    raise
                found, find = None, Traces.plainly
            except _Dropped:
                found = None

    def trace_ahead(self, function: Callable[..., Any], positional: Any, named: Any) -> None:
        """Make the trace that such a call will need."""
        self._traces.find(_keyed(positional, named)[0], partial(self._trace, function, positional, named))

    def _known(self, function: Callable[..., Any], key: Key) -> Found | None:
        return (bound := self._traces.bound.get(key)) and (bound, ())

    def _found(self, function: Callable[..., Any], key: Key, find: Find, trace: Trace) -> Found:
        return find(self._traces, key, trace), ()

    def _trace(
        self, function: Callable[..., Any], positional: Any, named: Any, key: Key, scope: Symbols | None
    ) -> Recording:
        nesting = trees.flatten((positional, named), leaves := list[Any]())
        stand_ins = [spec if type(spec) is Spec else leaf for leaf, spec in zip(leaves, key[1:])]
        return Recording(function, nesting, stand_ins, self._weights, scope, self._precision)

    def _run(self, bound: Bound, tensors: Tensors, key: Key, leaves: Sequence[Any]) -> Any:
        recording, session, started = bound.recording, self._home, perf_counter()
        inputs: list[Any] = list(map(self._weight_nodes.__getitem__, recording.weights))
        on_host, may_fail = [], recording.may_fail
        for place, number in recording.numbered:
            if (tensor := tensors[number]()) is None:
                raise _Dropped
            inputs[place] = node = tensor._node
            if node.owner is not session or node.op == "disposed":
                session = _session_with(node, session)
        for source in recording.sources:
            place, origin = source
            if type(origin) is Argument and isinstance(leaf := leaves[origin.position], Tensor):
                node = node_of(leaf)
            elif type(origin) is Captured:
                node = origin.tensor._node  # a base lasts while its views do, even if it was disposed
            else:
                on_host.append(source)
                continue
            inputs[place] = node
            may_fail |= node.may_fail
            if node.owner is not session or node.op == "disposed":
                session = _session_with(node, session)
        if session is None:
            given = [base_node(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            session = session_of(given[0]) if given else default_session()
        for place, origin in on_host:
            if type(origin) is Argument:
                inputs[place] = session.host_copy(leaves[origin.position], key[1 + origin.position])
            elif isinstance(origin, HostData):
                inputs[place] = self._constant(session, origin)
            elif isinstance(origin, Drawn | Computed):
                array = _guarded(origin.draw) if isinstance(origin, Drawn) else _guarded(origin.at, bound.values)
                inputs[place] = session.host_copy(array, Spec(NAMES[array.dtype], array.shape))
        results = recording.results
        if bound.values:
            results = [_guarded(x.at, bound.values) if type(x) is Computed else x for x in results]
        if bound.obstacle is not None:
            session.exact_sizes[bound.obstacle] += 1
        call = Call(
            recording.structure, recording.scalars, inputs, bound.specs, self._batch, bound.small, bound.sizes
        )
        if self._tables:
            call.explain = partial(_bad_index, self._tables, recording.sources)
        nodes = session.call(call) if bound.specs else []
        for node in nodes if may_fail else ():
            node.may_fail = True
        if (recorder := session.connection.recorder) is not None:
            recorder.add("client", "call", started)
        if recording.nesting is None and nodes:
            return Tensor(nodes[0])
        return trees.rebuild(
            recording.nesting, (Tensor(nodes[x.position]) if type(x) is Output else x for x in results)
        )

    def _constant(self, session: Session, data: HostData) -> Node:
        constants = self._constants.get(session)
        if constants is None:
            constants = self._constants[session] = weakref.WeakKeyDictionary()
        if data not in constants:
            constants[data] = session.upload(data.array, Spec(NAMES[data.array.dtype], data.array.shape))
        return constants[data]


def checked_precision(precision: str) -> str:
    return values.named("precision", partial(values.parse_choice, PRECISIONS), precision)


def _session_with(node: Node, session: Session | None) -> Session:
    """The client of a call, given one more of its inputs."""
    if node.op == "disposed":
        raise disposed()
    if session is not None and node.owner is not session:
        raise ops.mixed(session, node.owner)
    return session_of(node)


def _guarded(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (ArithmeticError, ValueError, TypeError):
        raise _NotDerived from None


def _bad_index(tables: Tables, sources: Sequence[Source], inputs: Sequence[Array | None]) -> str | None:
    for place, origin in sources:
        if type(origin) is Argument and origin.position in tables and (indices := inputs[place]) is not None:
            name, length = tables[origin.position]
            if (wrong := indices[(indices < -length) | (indices >= length)]).size:
                return f"the input {name!r} holds {wrong[0]}, and the table that it indexes has {length} rows"
    return None


def _is_setting(leaf: Any) -> bool:
    """A flag, a rate or a shape, say, which is worth a trace for each of its values."""
    return type(leaf) is np.ndarray and leaf.dtype.kind in "biu" and leaf.size <= _SETTING_ELEMENTS


def _with_values(key: Key, leaves: Sequence[Any], positions: frozenset[int]) -> Key:
    parts = zip(key[1:], leaves)
    return key[0], *((s, x.tobytes()) if n in positions and _is_setting(x) else s for n, (s, x) in enumerate(parts))


def _keyed(positional: Any, named: Any) -> tuple[Key, Sequence[Any]]:
    leaves: Any = positional
    nesting = None
    if named or not _ARRAYS.issuperset(map(type, positional)):
        nesting = trees.flatten((positional, named), leaves := [])
    return (nesting, *map(_signature, leaves)), leaves


def _signature(leaf: Any) -> Any:
    if type(leaf) is Tensor and leaf._base is None:
        return leaf._node.spec
    if (type(leaf) is np.ndarray and leaf.dtype in NAMES) or isinstance(leaf, Tensor):
        return Spec(NAMES[leaf.dtype], leaf.shape)
    if isinstance(leaf, np.ndarray):
        return Spec(dtypes.host_array(leaf)[1], leaf.shape)
    if isinstance(leaf, float | complex | np.inexact):
        return type(leaf), repr(leaf)  # 0.0 is not -0.0, and NaN is NaN
    if not isinstance(leaf, Hashable):
        raise TypeError(
            f"a compiled function takes tensors, NumPy arrays and hashable constants, not {type(leaf).__name__}"
        )
    return type(leaf), leaf


def _inlined(function: Callable[..., Any], positional: Any, named: Any) -> Any:
    """Inside a trace or a gradient, which must see every op."""
    leaves: list[Any] = []
    nesting = trees.flatten((positional, named), leaves)
    tensors = iter(_arguments.tensors(leaf for leaf in leaves if isinstance(leaf, Tensor | np.ndarray)))
    positional, named = trees.rebuild(
        nesting, (next(tensors) if isinstance(x, Tensor | np.ndarray) else x for x in leaves)
    )
    return function(*positional, **named)
