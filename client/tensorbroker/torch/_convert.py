"""Turns an exported program into plain data, and finds all that cannot run."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensorbroker._graph.dtypes import bfloat16_bits
from tensorbroker._models.aten.ops import TABLE
from tensorbroker._models.aten.ops.casts import ROUND
from tensorbroker._models.aten.ops.control import RETURN
from tensorbroker._models.aten.table import HALVES, Op
from tensorbroker._models.graph import ATEN, WEIGHT, Graph, Named, Node, Port, names_in
from tensorbroker._models.shared.values import is_for_host
from tensorbroker.torch._guards import guard_squeezed, guards_of
from tensorbroker.torch._ports import input_names, output_names
from tensorbroker.torch._rounding import Rounding
from tensorbroker.torch._simplifying import IGNORED, decomposed, functional, is_known, is_wrapper, name_of
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import DTYPES, Array

# Arguments that say where and how a tensor is stored, or what the result's dtype says already.
_STORAGE_NAMES = """
    copy cudnn_enable cudnn_enabled device dtype implicit layout memory_format non_blocking pin_memory
"""
_STORAGE = frozenset(_STORAGE_NAMES.split())
_NUMBERS = {bool: "bool", int: "int64", float: "float32"}
_NUMBERS |= {torch.SymBool: "bool", torch.SymInt: "int64", torch.SymFloat: "float32"}
_REFUSAL = (
    "this module cannot run. It needs: {}. "
    "Write those parts with other ops, or load the rest as a module of its own and run them in PyTorch. "
    '`module.compile(backend="tensorbroker")` runs locally what the pool lacks.'
)


class Converted(NamedTuple):
    """A weight's key is its name in the module. It is as the program holds it, and so may be on the meta device."""

    graph: Graph
    weights: dict[str, torch.Tensor]


class Own(NamedTuple):
    """Of a program from `_exporting.py`, which takes no size to be 2 or more."""

    inputs: Sequence[str]
    prefix: str  # of its weights' names, which their keys lack
    weights: Mapping[str, torch.Tensor]  # of the module's other exports, which keep their keys


def convert(program: Any, own: Own | None = None, refusal: str = _REFUSAL) -> Converted:
    """Raises Unsupported, with all that is missing in the `refusal`."""
    names, prefix, known = own or (input_names(program), "", {})
    results, program = output_names(program), functional(program)
    _refuse_writes(program, names, prefix)
    whole = _Whole(known)
    converter, inputs, shapes = _Converter(whole), list[Port](), list[Any]()
    unnamed, tensors = iter(names), {**program.state_dict, **program.constants}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs):
        if spec.kind != InputKind.USER_INPUT:
            converter.add_constant(node, (spec.target or "").removeprefix(prefix), tensors.get(spec.target))
        elif (name := next(unnamed)) and isinstance(spec.arg, ConstantArgument):
            converter.values[node] = spec.arg.value
        else:
            inputs.append(converter.add_input(node, name))
            shapes.append(getattr(node.meta["val"], "shape", ()))
    returned = zip(results, converter.add_nodes(program.graph), program.graph.output_node().args[0], strict=True)
    outputs = [(name, value, _example(source)) for name, value, source in returned if value is not None]
    ports = [whole.port(name, example) for name, _, example in outputs]
    graph = converter.graph(inputs, ports, [value for _, value, _ in outputs])
    if whole.missing:
        raise Unsupported(refusal.format("; ".join(sorted(whole.missing))))
    return Converted(graph._replace(guards=guards_of(program, shapes, is_exact=own is not None)), whole.weights)


def stored(tensor: torch.Tensor) -> Array:
    """A weight as the pool keeps it: at its own size, with bfloat16 as its bits. One on the CPU is not copied."""
    bits = bfloat16_bits(tensor)
    return tensor.numpy(force=True) if bits is None else bits


def _refuse_writes(program: Any, names: Sequence[str], prefix: str) -> None:
    signature = program.graph_signature
    given = dict(zip([spec.arg.name for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT], names))
    written = [
        f"the input {given[spec.target]!r}"
        if spec.kind == OutputKind.USER_INPUT_MUTATION
        else repr(str(spec.target).removeprefix(prefix))
        for spec in signature.output_specs
        if spec.kind != OutputKind.USER_OUTPUT
    ]
    if written:
        raise Unsupported(
            f"this module writes to {', '.join(written)}, and a model changes neither its inputs nor its weights. "
            "Write to a clone, and make any state an input and an output."
        )


def _example(argument: Any) -> Any:
    """The fake tensor or the number that an argument had in the export."""
    return argument.meta.get("val") if isinstance(argument, torch.fx.Node) else argument


def _dtype(example: Any) -> str | None:
    return str(example.dtype).removeprefix("torch.") if isinstance(example, torch.Tensor) else None


class _Whole:
    """What a graph shares with its subgraphs."""

    def __init__(self, known: Mapping[str, torch.Tensor]) -> None:
        self.missing: set[str] = set()
        self.weights = dict(known)
        self._keys = {id(tensor): key for key, tensor in known.items()}
        self._labels: dict[str, str] = {}

    def key(self, name: str, tensor: torch.Tensor) -> str:
        """Tied weights are one tensor under several names, and take the first."""
        if id(tensor) not in self._keys:
            while name in self.weights:  # each trace names the constants that it meets afresh
                name += "'"
            self._keys[id(tensor)], self.weights[name] = name, tensor
        return self._keys[id(tensor)]

    def dtype(self, example: Any) -> str | None:
        if (name := _dtype(example)) is not None and name not in DTYPES and name not in HALVES:
            self.missing.add(f"the dtype {name}")
        if name is not None and example.layout != torch.strided:
            self.missing.add("sparse tensors")
        return name

    def port(self, name: str, example: Any) -> Port:
        if not isinstance(example, torch.Tensor):
            if type(example) not in _NUMBERS:
                self.missing.add(f"a {type(example).__name__} as the input or output {name!r}")
            return Port(name, _NUMBERS.get(type(example)), ())
        return Port(name, self.dtype(example), tuple([self._label(*item) for item in enumerate(example.shape)]))

    def _label(self, axis: int, size: Any) -> int | str | None:
        """Sizes of one name share a symbol in a trace for as long as they are equal, which packing needs.

        PyTorch leaves two inputs' batches apart if they meet only by broadcasting. So those that were equal in the
        example, and on the same axis, take one name.
        """
        if not isinstance(size, torch.SymInt) or size.node.expr.is_Integer:
            return int(size)
        if size.node.hint is None:  # it depends on data
            return None
        return self._labels.setdefault(str(size), self._labels.setdefault(f"{axis}={size.node.hint}", str(size)))


class _Converter:
    """Of one graph. Names of its own begin with %, or for constants with $, so no input has one of them."""

    def __init__(self, whole: _Whole) -> None:
        self.values: dict[Any, Any] = {}  # for each of PyTorch's nodes, what stands for it among arguments
        self._whole = whole
        self._nodes: list[Node] = []
        self._constants: dict[str, Array | str] = {}
        self._unread: dict[Any, Any] = {}
        self._rounding = Rounding(lambda x, dtype: self._add(ROUND, "round", [x, dtype], {}, [dtype])[0])

    def add_input(self, node: Any, name: str) -> Port:
        example = node.meta["val"]
        is_tensor = isinstance(example, torch.Tensor)
        self.values[node] = Named(name) if is_tensor else self._add("aten.item", name, [Named(name)], {}, [None])[0]
        return self._whole.port(name, example)

    def add_constant(self, node: Any, name: str, tensor: Any) -> None:
        self._unread[node] = name, tensor

    def add_nodes(self, graph: Any) -> list[Any]:
        """Gives what it returns."""
        for node in graph.nodes:
            if node.op == "get_attr":
                self.values[node] = value = operator.attrgetter(node.target)(graph.owning_module)
                if isinstance(value, torch.Tensor):  # a decomposition's own
                    self.add_constant(node, f"{node.target} of node {len(self._nodes)}", value)
            elif node.op == "call_function" and name_of(node.target) not in IGNORED:
                self.values[node] = self._call(node)
        return [self._argument(result) for result in pytree.tree_leaves(graph.output_node().args)]

    def graph(self, inputs: Sequence[Port], outputs: Sequence[Port], results: Sequence[Any]) -> Graph:
        """Without what nothing reads. A node with no result is a check, and stays."""
        self._add(
            RETURN, "return", self._rounding.operands(tuple(results), "jumping", None), {}, [None] * len(results)
        )
        kept, needed = list[Node](), set(self._nodes[-1].outputs)
        for node in reversed(self._nodes):
            if not node.outputs or needed.intersection(node.outputs):
                kept.append(node)
                needed.update(node.inputs)
        constants = {name: value for name, value in self._constants.items() if name in needed}
        return Graph(tuple(inputs), tuple(outputs), constants, tuple(kept[::-1]), table=ATEN)

    def _add(
        self, op: str, name: str, arguments: Any, keywords: dict[str, Any], dtypes: Sequence[Any], **more: Any
    ) -> list[Named]:
        outputs = tuple([f"%{len(self._nodes)}.{n}" for n in range(len(dtypes))])
        attributes = {"arguments": tuple(arguments), "keywords": keywords, "dtypes": tuple(dtypes), **more}
        self._nodes.append(
            Node(op, 1, name, tuple(names_in((*arguments, *keywords.values()))), outputs, attributes)
        )
        return list(map(Named, outputs))

    def _constant(self, target: str, tensor: Any) -> Named:
        if not isinstance(tensor, torch.Tensor):
            self._whole.missing.add(f"the object {target!r}, which is not a tensor")
            return Named("")
        name, dtype = f"${target}", self._whole.dtype(tensor)
        if not (isinstance(tensor, torch.nn.Parameter) or tensor.is_meta or self._whole.missing):
            array = stored(tensor)
            if is_for_host(array):
                self._constants[name] = stored(tensor.float()) if dtype in HALVES else array.copy()
                return Named(name)
        self._constants[name] = self._whole.key(target, tensor)
        return self._add(WEIGHT, target, [Named(name)], {}, [dtype])[0]

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return tuple(map(self._argument, argument))
        if not isinstance(argument, torch.fx.Node):
            if argument is not None and not isinstance(argument, int | float | complex | str):
                self._whole.missing.add(f"an op's argument of the type {type(argument).__name__}")
            return np.array(argument) if isinstance(argument, complex) else argument
        if argument in self._unread:
            self.values[argument] = self._constant(*self._unread.pop(argument))
        value = self.values[argument]
        return self._subgraph(value.graph) if isinstance(value, torch.fx.GraphModule) else value

    def _subgraph(self, graph: Any) -> Graph:
        inner, places = _Converter(self._whole), graph.find_nodes(op="placeholder")
        inner.values.update((node, Named(node.name)) for node in places)
        return inner.graph([Port(node.name, None, None) for node in places], (), inner.add_nodes(graph))

    def _inlined(self, graph: Any, inputs: Sequence[Any]) -> Any:
        self.values.update(zip(graph.find_nodes(op="placeholder"), self._argument(inputs), strict=True))
        return tuple(self.add_nodes(graph))

    def _call(self, node: Any) -> Any:
        if node.target is operator.getitem:
            items = self.values[node.args[0]]
            return items[node.args[1]] if type(items) is tuple else items  # of an op that is missing
        if is_wrapper(node):
            start = next(n for n, x in enumerate(node.args) if isinstance(x, torch.fx.Node))
            return self._inlined(self.values[node.args[start]].graph, node.args[start + 1 :])
        if not is_known(node) and (spelt := decomposed(node)) is not None:
            results = self._inlined(*spelt)
            return results if isinstance(node.meta.get("val"), list | tuple) else next(iter(results), None)
        name, example, (positional, named) = name_of(node.target), node.meta.get("val"), _bound(node)
        is_many = isinstance(example, list | tuple)
        dtypes = list(map(self._whole.dtype, example if is_many else [] if example is None else [example]))
        arguments, keywords = self._argument(positional), {key: self._argument(x) for key, x in named.items()}
        examples = list(map(_example, pytree.tree_leaves(positional)))
        if name.startswith("aten.squeeze"):
            guard_squeezed(examples[0].shape, *positional[1:])
        if (op := TABLE.get(name)) is None:
            self._whole.missing.add(f"the op {name}")
        elif objection := _objection(op, arguments, keywords, [*dtypes, *map(_dtype, examples)]):
            self._whole.missing.add(f"{name} with {objection}")
        kind, first = op.kind if op else "smooth", dtypes[0] if dtypes else None
        more = {"promoted": _common(examples) if op.compares else first} if op and op.promoted else {}
        arguments = self._rounding.operands(arguments, kind, first)
        results = self._add(name, node.name, arguments, keywords, dtypes, **more)
        for result, dtype in zip(results, dtypes):
            self._rounding.note(result, dtype, kind, arguments, [_dtype(x) or type(x) for x in examples])
        return tuple(results) if is_many else results[0] if results else None


def _bound(node: Any) -> tuple[list[Any], dict[str, Any]]:
    """All of an op's arguments, with the defaults, so that a stored graph depends on no release of PyTorch."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args), dict(node.kwargs)
    positional, named = [], {}
    for position, parameter in enumerate(node.target._schema.arguments):
        value = (
            node.args[position]
            if position < len(node.args)
            else node.kwargs.get(parameter.name, parameter.default_value)
        )
        if parameter.name in _STORAGE:
            continue
        if parameter.kwarg_only:
            named[parameter.name] = value
        else:
            positional.append(value)
    return positional, named


def _objection(op: Op, arguments: Any, keywords: dict[str, Any], dtypes: Sequence[str | None]) -> str | None:
    if not op.takes_complex and any("complex" in (dtype or "") for dtype in dtypes):
        return "complex numbers"
    try:
        given = op.signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        return f"arguments that this release does not know ({error})"
    return op.refuses(given | {"dtype": next(iter(dtypes), None)}) if op.refuses else None


def _common(examples: Sequence[Any]) -> str:
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    first, second = (
        torch.empty([1] * min(x.ndim, 1), dtype=x.dtype) if isinstance(x, torch.Tensor) else plain.get(type(x), x)
        for x in examples[:2]
    )
    return str(torch.result_type(first, second)).removeprefix("torch.")
