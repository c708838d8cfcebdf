"""`compile` and `eval`: the two ways to say when and how work is sent."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from tensorbroker import _dtypes as dtypes
from tensorbroker import _graph as graph
from tensorbroker import _tape as tape
from tensorbroker import _tracing as tracing
from tensorbroker import _trees as trees
from tensorbroker._client import default_runtime
from tensorbroker._graph import Call, Node
from tensorbroker._holder import base_node, disposed, node_of, runtime_of
from tensorbroker._runtime import Runtime
from tensorbroker._tensor import Tensor
from tensorbroker.array_api import _arguments
from tensorbroker_protocol.dtypes import NAMES, Spec
from tensorbroker_protocol.graph import MAX_NODES
from tensorbroker_protocol.values import parse_positive
from tensorbroker_protocol.views import View

_SIGNATURES = 256
_ARRAYS = frozenset({Tensor, np.ndarray})


class _Output(NamedTuple):
    position: int


class _Program:
    """One trace of a function."""

    def __init__(
        self, function: Callable[..., Any], nesting: trees.Nesting, leaves: Sequence[Any], specs: Sequence[Any]
    ):
        with tracing.Trace() as trace:
            arguments = [
                Tensor(Node("argument", spec, trace, position), "an argument of a compiled function")
                if type(spec) is Spec
                else leaf
                for position, (leaf, spec) in enumerate(zip(leaves, specs))
            ]
            positional, named = trees.rebuild(nesting, iter(arguments))
            results: list[Any] = []
            self.nesting = trees.flatten(function(*positional, **named), results)
            outputs: dict[Node, int] = {}
            for position, result in enumerate(results):
                if isinstance(result, Tensor):
                    node = node_of(result)
                    node = node if node.serial else graph.apply("view", View.of(node.spec.shape), node)
                    results[position] = _Output(outputs.setdefault(node, len(outputs)))
        description = graph.describe(graph.pending(outputs))
        if len(description.entries) > MAX_NODES:
            raise ValueError(
                f"the function records {len(description.entries)} ops and operands, and a program holds at most "
                f"{MAX_NODES}. Compile the body of its loop instead."
            )
        self.results = results
        self.specs = [node.spec for node in outputs]
        self._small = graph.are_small(self.specs)
        self.structure = description.structure(outputs)
        self.scalars = description.scalars
        self.sources = description.sources
        self._constants: weakref.WeakKeyDictionary[Runtime, dict[Node, Node]] = weakref.WeakKeyDictionary()

    def call(self, leaves: Sequence[Any], merge: bool, home: Runtime | None) -> Any:
        inputs: list[Any] = []
        runtime, started = home, perf_counter()
        for source in self.sources:
            value = leaves[source.payload] if source.op == "argument" else source.payload
            if source.op == "drawn":
                value = value()
            elif type(value) is Tensor:
                # A captured base lasts while its views do, even if it was disposed.
                value = node_of(value) if source.op == "argument" else value._node
                if value.op == "disposed":
                    raise disposed()
                if value.owner is not runtime:
                    if runtime is not None:
                        raise graph.mixed(runtime, value.owner)
                    runtime = runtime_of(value)
            inputs.append(value)
        if runtime is None:
            given = [base_node(leaf) for leaf in leaves if type(leaf) is Tensor]
            runtime = runtime_of(given[0]) if given else default_runtime()
        for position, source in enumerate(self.sources):
            if source.op == "upload":
                inputs[position] = self._constant(runtime, source)
            elif type(inputs[position]) is not Node:
                inputs[position] = runtime.host_copy(inputs[position], source.spec)
        call = Call(self.structure, self.scalars, inputs, self.specs, merge, self._small)
        nodes = runtime.call(call) if self.specs else []
        if runtime.recorder is not None:
            runtime.recorder.add("client", "call", started)
        if self.nesting is None and nodes:
            return Tensor(nodes[0])
        results = [Tensor(nodes[r.position]) if type(r) is _Output else r for r in self.results]
        return trees.rebuild(self.nesting, iter(results))

    def _constant(self, runtime: Runtime, source: Node) -> Node:
        """A host array that the function used. It is uploaded once for each client."""
        constants = self._constants.setdefault(runtime, {})
        if source not in constants:
            constants[source] = runtime.upload(source.payload.array, source.spec)
        return constants[source]


def _signature(leaf: Any) -> Any:
    if type(leaf) is Tensor:
        return leaf._node.spec if leaf._base is None else Spec(NAMES[leaf.dtype], leaf.shape)
    if type(leaf) is np.ndarray and leaf.dtype in NAMES:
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


def compile(function: Callable[..., Any] | None = None, /, *, batch: bool = True) -> Any:
    """Trace a function once for each signature, so that a call sends only its inputs.

    Arguments are tensors or NumPy arrays, in any nesting of tuples, lists and dicts. Any other argument is
    a constant, and a new value of it means a new trace. Tensors that the function captures are read at each
    call. The worker runs calls that wait for the same program as one, unless `batch` is False.

    Use it as `tb.compile(function)`, `@tb.compile` or `@tb.compile(batch=False)`.
    """
    if function is None:
        return functools.partial(compile, batch=batch)
    if not callable(function):
        raise TypeError(f"tb.compile takes a function, not {type(function).__name__}")
    return compile_for(None, function, batch)


def compile_for(home: Runtime | None, function: Callable[..., Any], batch: bool) -> Callable[..., Any]:
    """With a `home`, every call runs on that client."""
    programs: dict[Hashable, _Program] = {}

    @functools.wraps(function)
    def compiled(*positional: Any, **named: Any) -> Any:
        if (tracing.active or tape.active) and (tracing.current() is not None or tape.is_recording()):
            return _inlined(function, positional, named)
        leaves: Any = positional
        nesting = None
        if named or not _ARRAYS.issuperset(map(type, positional)):
            nesting = trees.flatten((positional, named), leaves := [])
        key = (nesting, *map(_signature, leaves))
        program = programs.get(key)
        if program is None:
            program = _Program(function, nesting or trees.flatten((positional, named), []), leaves, key[1:])
            for oldest in list(programs)[: 1 - _SIGNATURES]:
                programs.pop(oldest, None)
            programs[key] = program
        return program.call(leaves, batch, home)

    return compiled


def eval(*tensors: Any, timeout: float | None = None) -> None:
    """Compute tensors and wait for them, without reading. Tuples, lists and dicts of them are taken too."""
    leaves: list[Any] = []
    trees.flatten(tensors, leaves)
    by_runtime: dict[Runtime, list[Node]] = {}
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(f"tb.eval takes tensors, not {type(leaf).__name__}")
        node = base_node(leaf)
        by_runtime.setdefault(runtime_of(node), []).append(node)
    for runtime, nodes in by_runtime.items():
        runtime.wait(nodes, None if timeout is None else parse_positive(timeout))
