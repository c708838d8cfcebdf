"""A compiled function: from a call's arguments to a run of one of its traces."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from time import perf_counter
from typing import Any, cast

import numpy as np
from msgspec import Struct

from tensorbroker._client import default_session
from tensorbroker._graph import dtypes, ops, tape, tracing, trees
from tensorbroker._graph.nodes import PUBLISHED, SOURCE, Argument, Call, Captured, Drawn, Node, bind_published
from tensorbroker._graph.origins import Explain, HostData, Origin, Program, program_of, with_weights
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
_ENCLOSED_BYTES = 2**12  # a constant this small travels with each call, which then needs nothing on the worker
_DERIVED_BYTES = 2**8  # an input this small that depends only on the sizes is worked out once for each
# Each call that waits keeps its arguments' specs, and shared ones are fewer for the garbage collector to visit.
_shared_spec = lru_cache(2**10)(Spec)

Tables = Mapping[int, tuple[str, int]]
Tensors = Sequence[weakref.ref[Storage]]
Found = tuple[Bound, Tensors]  # a trace, and the tensors that it reads by their numbers
Find = Callable[[Traces, Key, Trace], Bound]


class _NotDerived(Exception):
    """A value that the trace works out for each call, from its sizes or by a draw, fails for this one."""


class _Dropped(Exception):
    """A tensor that the trace reads has just been replaced."""


class _Linked(Struct):
    """A trace with its published tensors bound, so that a call does no work for them."""

    program: weakref.ref[Program]  # weakly, since it keeps the weights in the store
    scalars: bytes  # that each call gives
    session: Session | None  # of the weights
    tensors: Tensors  # that it was made for
    weight_change: object  # the last one before it was made
    explain: Explain | None
    # The other inputs, each with its place among them.
    arguments: list[tuple[int, int]] = []  # by position
    captured: list[tuple[int, Captured | Node | weakref.ref[Storage]]] = []
    made: list[tuple[int, Computed | Drawn | HostData]] = []  # on the host
    count: int = 0


class Compiled:
    """For a function that reads nothing that can change, such as a model's.

    With a `home`, every call runs on that client. `weights` are published tensors that the function captures.
    `tables` has, for each argument that indexes a table, its name and the table's length.
    """

    def __init__(
        self,
        traces: Traces,
        batch: bool,
        precision: str | None,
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
        self._weight_nodes = [tensor._node for tensor in weights]
        self._linked: weakref.WeakKeyDictionary[Recording, _Linked] = weakref.WeakKeyDictionary()
        # The host arrays that traces use, by client.
        self._constants: weakref.WeakKeyDictionary[Session, weakref.WeakKeyDictionary[HostData, Node]]
        self._constants = weakref.WeakKeyDictionary()

    def call(self, function: Callable[..., Any], positional: Any, named: Any) -> Any:
        if (tracing.active or tape.active) and (tracing.current() is not None or tape.is_recording()):
            return _inlined(function, positional, named)
        key, leaves = _keyed(positional, named, self._traces.by_value)
        found = self._known(function, key)
        find: Find = Traces.find
        while True:
            if found is None:
                key, found = self._traced(function, positional, named, find)
            try:
                return self._run(found[0], found[1], key, leaves)
            except _NotDerived:
                if find is Traces.plainly:
                    raise
                found, find = None, Traces.plainly
            except _Dropped:
                found = None

    def is_traced(self, function: Callable[..., Any], positional: Any, named: Any) -> bool:
        return self._known(function, _keyed(positional, named, self._traces.by_value)[0]) is not None

    def trace_ahead(self, function: Callable[..., Any], positional: Any, named: Any) -> None:
        """Make the trace that such a call will need."""
        self._traced(function, positional, named, Traces.find)

    def _known(self, function: Callable[..., Any], key: Key) -> Found | None:
        """It takes no lock, so a call that needs no trace never waits for another thread's."""
        bound = self._traces.bound.get(key) or self._traces.general(key)
        return None if bound is None else (bound, ())

    def _traced(self, function: Callable[..., Any], positional: Any, named: Any, find: Find) -> tuple[Key, Found]:
        while True:
            key, leaves = _keyed(positional, named, self._traces.by_value)
            try:
                return key, self._found(function, key, find, partial(self._trace, function, positional, named))
            except tracing.NeedsValue as need:
                if not (need.arguments and all(_is_setting(leaves[position]) for position in need.arguments)):
                    raise
                self._traces.by_value |= need.arguments

    def _found(self, function: Callable[..., Any], key: Key, find: Find, trace: Trace) -> Found:
        return find(self._traces, key, trace), ()

    def _trace(
        self, function: Callable[..., Any], positional: Any, named: Any, key: Key, scope: Symbols | None
    ) -> Recording:
        nesting = trees.flatten((positional, named), leaves := list[Any]())
        stand_ins = [spec if type(spec) is Spec else leaf for leaf, spec in zip(leaves, key[1:])]
        return Recording(function, nesting, stand_ins, self._weights, scope, self._precision)

    def _link(self, recording: Recording, tensors: Tensors) -> tuple[_Linked, Program]:
        change, session = Storage.last_weight_change, self._home
        inputs: dict[int, Any] = {
            place: self._weight_nodes[n] for place, n in enumerate(recording.weights) if n >= 0
        }
        inputs.update([(place, tensors[number]) for place, number in recording.numbered])
        inputs.update(recording.sources)
        weights: dict[int, Origin] = {}
        for place, source in inputs.items():
            base = source.tensor if type(source) is Captured else source() if type(source) is weakref.ref else None
            # Only these two classes tell of a change of their node.
            node = base._node if type(base) is Tensor or type(base) is Storage else source
            if type(node) is Node and node.op == PUBLISHED and node.origin is not None:
                weights[place], session = node.origin, _session_with(node, session)
        bound, own = (recording.scalars, b"") if self._batch else (b"", recording.scalars)
        program = program_of(recording.structure, bound, self._batch)
        if weights:
            program = with_weights(program, len(inputs), weights)
        explain = partial(_bad_index, self._tables, recording.sources) if self._tables else None
        linked = _Linked(weakref.ref(program), own, session, tensors, change, explain)
        for place, source in enumerate([inputs[place] for place in sorted(inputs) if place not in weights]):
            if type(source) is Argument:
                linked.arguments.append((place, source.position))
            elif isinstance(source, Computed | Drawn | HostData):
                linked.made.append((place, source))
            else:
                linked.captured.append((place, source))
            linked.count += 1
        self._linked[recording] = linked
        return linked, program

    def _run(self, bound: Bound, tensors: Tensors, key: Key, leaves: Sequence[Any]) -> Any:
        recording, started = bound.recording, perf_counter()
        linked = self._linked.get(recording)
        if (
            linked is None
            or linked.tensors is not tensors
            or linked.weight_change is not Storage.last_weight_change
            or (program := linked.program()) is None
        ):
            linked, program = self._link(recording, tensors)
        session, may_fail, has_published = linked.session, recording.may_fail, False
        inputs: list[Any] = [None] * linked.count
        for place, position in linked.arguments:
            if isinstance(leaf := leaves[position], Tensor):
                inputs[place] = node_of(leaf)
        for place, source in linked.captured:
            inputs[place] = _captured_node(source)
        for node in filter(None, inputs):
            may_fail |= node.may_fail
            has_published |= node.op == PUBLISHED
            if node.owner is not session or node.op == "disposed":
                session = _session_with(node, session)
        if session is None:
            given = [base_node(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            session = session_of(given[0]) if given else default_session()
        for place, position in linked.arguments:
            if inputs[place] is None:
                inputs[place] = session.host_copy(leaves[position], key[1 + position])
        for place, made in linked.made:
            if derived := bound.derived.get(place):
                inputs[place] = Node(SOURCE, derived[0], session, derived[1])
            else:
                inputs[place] = self._made(session, bound, place, made)
        nodes: Sequence[Node] = inputs
        if has_published:
            program, nodes = bind_published(program, inputs)
        results = recording.results
        is_lone = recording.nesting is None and bound.specs
        if bound.values and not is_lone:
            results = [_guarded(x.at, bound.values) if type(x) is Computed else x for x in results]
        if bound.obstacle is not None:
            session.exact_sizes[bound.obstacle] += 1
        call = Call(program, linked.scalars, nodes, bound.specs, bound.small, bound.sizes, linked.explain)
        nodes = session.call(call) if bound.specs else []
        if may_fail:
            for node in nodes:
                node.may_fail = True
        if (recorder := session.connection.recorder) is not None:
            recorder.add("client", "call", started)
        if is_lone:
            return Tensor(nodes[0])
        returned = [Tensor(nodes[x.position]) if type(x) is Output else x for x in results]
        return trees.rebuild(recording.nesting, iter(returned))

    def _made(self, session: Session, bound: Bound, place: int, source: Computed | Drawn | HostData) -> Node:
        if isinstance(source, HostData):
            return self._constant(session, source)
        array = _guarded(source.draw) if isinstance(source, Drawn) else _guarded(source.at, bound.values)
        node = session.host_copy(array, Spec(NAMES[array.dtype], array.shape))
        if type(source) is Computed and array.nbytes <= _DERIVED_BYTES:
            bound.derived[place] = node.spec, cast(HostData, node.payload)
        return node

    def _constant(self, session: Session, data: HostData) -> Node:
        constants = self._constants.get(session)
        if constants is None:
            constants = self._constants[session] = weakref.WeakKeyDictionary()
        if data not in constants:
            node = session.host_copy(data.array, Spec(NAMES[data.array.dtype], data.array.shape))
            if data.array.nbytes > _ENCLOSED_BYTES:
                # Like a tensor that has been read, it stays on the worker, and can be sent again to any other.
                assert isinstance(node.payload, HostData)
                node.tensors, node.payload.fetched = 1, True
            constants[data] = node
        return constants[data]


def checked_precision(precision: str) -> str:
    return values.named("precision", partial(values.parse_choice, PRECISIONS), precision)


def _captured_node(source: Captured | Node | weakref.ref[Storage]) -> Node:
    if isinstance(source, weakref.ref):
        if (tensor := source()) is None:
            raise _Dropped
        return tensor._node
    return source if isinstance(source, Node) else source.tensor._node  # a base lasts while its views do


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


def _bad_index(tables: Tables, sources: Sequence[Source], inputs: Mapping[int, Array]) -> str | None:
    for place, origin in sources:
        if type(origin) is Argument and origin.position in tables and (indices := inputs.get(place)) is not None:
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


def _keyed(positional: Any, named: Any, by_value: frozenset[int]) -> tuple[Key, Sequence[Any]]:
    leaves: Any = positional
    nesting = None
    if named or not _ARRAYS.issuperset(map(type, positional)):
        nesting = trees.flatten((positional, named), leaves := [])
    key = (nesting, *map(_signature, leaves))
    return _with_values(key, leaves, by_value) if by_value else key, leaves


def _signature(leaf: Any) -> Any:
    if type(leaf) is Tensor and leaf._base is None:
        return leaf._node.spec
    if type(leaf) is np.ndarray and (dtype := NAMES.get(leaf.dtype)):
        return _shared_spec(dtype, leaf.shape)
    if isinstance(leaf, Tensor):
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
