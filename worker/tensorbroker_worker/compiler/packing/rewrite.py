"""A program in packed form, as plain data, and what a batch must know to use it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from operator import eq
from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import Graph, Template
from tensorbroker_protocol.symbolic.formulas import Formulas, Guards, evaluate, value_of
from tensorbroker_protocol.symbolic.symbols import Size, Symbols
from tensorbroker_worker.compiler import costs
from tensorbroker_worker.compiler.packing import indexing
from tensorbroker_worker.compiler.packing.builder import Builder, Level, Unpackable
from tensorbroker_worker.compiler.packing.rules import Context, rewritten
from tensorbroker_worker.compiler.packing.values import Role, Sizes, Value, constant_axes, constant_shape, dense
from tensorbroker_worker.compiler.variants import Outline, PaddedProgram, as_data


class Form:
    """A graph that a builder has made, as plain data for any capacities."""

    def __init__(self, graph: Graph, builder: Builder) -> None:
        formulas = Formulas(builder.scope)
        self.padded = as_data(graph, builder.numbers, Formulas(builder.scope))
        self._work = list(map(formulas.term, costs.measure(graph)))
        self._counts = list({formulas.term(node.spec.size) for node in graph.nodes if node.op != "view"})
        self._steps = formulas.steps

    def outline(self, sizes: Sequence[int]) -> Outline:
        size_of = partial(value_of, values=evaluate(self._steps, sizes))
        return Outline((), (), 0, costs.Cost(*map(size_of, self._work)), (), max(map(size_of, self._counts)))


class Packing(Form):
    """Its sizes are capacities: in tokens, in texts, and the length of the longest text."""

    def __init__(self, builder: Builder, sizes: Sizes, private: Collection[int], outputs: Sequence[Value]) -> None:
        refs = list(map(indexing.leaving, outputs))
        super().__init__(graph := builder.finish(refs), builder)
        self.texts, self.tokens = sizes[:2]  # the program's symbols
        self.private = tuple(private)
        self.has_attention = any(node.op == "packed_attention" for node in graph.nodes)
        self.text_bytes = sum(
            [Spec(ref.spec.dtype, ref.row_shape).nbytes for ref in refs if ref.level < Level.TOKEN]
        )

    def program(self, sizes: Sequence[int]) -> PaddedProgram:
        template, numbers = self.padded
        entries = [
            entry._replace(attrs=entry.attrs._replace(longest=sizes[2]))
            if entry.op == "packed_attention"
            else entry
            for entry in template.entries
        ]
        return PaddedProgram(template._replace(entries=tuple(entries)), numbers)


class Attempt(NamedTuple):
    packing: Packing | None
    obstacle: str
    consulted: Mapping[int, bytes]  # by offset, the scalars whose values it relies on
    guards: Guards | None

    def holds(self, sizes: Sequence[int], scalars: bytes) -> bool:
        agrees = all(scalars.startswith(value, offset) for offset, value in self.consulted.items())
        return agrees and self.guards is not None and self.guards.hold(sizes)


def pack(template: Template, sizes: Sequence[int], scalars: bytes, private: Collection[int]) -> Attempt:
    """`private` has the positions of the inputs that may differ between calls."""
    scope = Symbols(sizes)
    graph, builder = template.at(scope.given), Builder(scalars, len(sizes) > 1)
    try:
        context = Context(builder, symbols_of(graph, scope))
        outputs = rewritten_outputs(context, graph, lambda at, spec: entered(context, spec, at in private))
        with blaming("an output"):
            packing = Packing(builder, context.sizes, private, outputs)
    except Unpackable as reason:
        return Attempt(None, str(reason), builder.consulted, Guards(scope))
    return Attempt(packing, "", builder.consulted, Guards(scope))


def rewritten_outputs(context: Context, graph: Graph, enter: Callable[[int, Spec], Value]) -> list[Value]:
    """`enter` makes the input at a position."""
    positions, values = {index: position for position, index in enumerate(graph.inputs)}, list[Value]()
    for index, node in enumerate(graph.nodes):
        with blaming(node.op):
            if node.op == "input":
                values.append(enter(positions[index], node.spec))
            elif node.op == "scalar":
                values.append(dense(context.builder.scalar(node.spec.dtype, graph.scalar_offsets[index]), ()))
            else:
                values.append(rewritten(context, node, [values[operand] for operand in node.operands]))
    return [values[index] for index in graph.outputs]


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """A rule says only what is wrong. This puts in front of that what it is wrong with."""
    try:
        yield
    except Unpackable as reason:
        raise Unpackable(f"{subject} {reason}") from None


def symbols_of(graph: Graph, scope: Symbols) -> Sizes:
    """Of two sizes that vary, the one that comes first in an input counts the texts."""
    if any(scope.zero.values()) or any(map(eq, scope.lows, scope.highs)):
        raise Unpackable("the program ties a size that varies to another size")
    if scope.count == 1:
        return Sizes(None, 0, scope)
    for index in graph.inputs if scope.count == 2 else ():
        found = [symbol for size in graph.nodes[index].spec.shape for symbol in sorted(scope.sources(size))]
        if len(set(found)) == 2:
            return Sizes(found[0], 1 - found[0], scope)
    raise Unpackable("the program has other sizes that vary than the number of texts and their length")


def entered(context: Context, spec: Spec, is_private: bool) -> Value:
    builder = context.builder
    if not is_private and Size not in map(type, spec.shape):
        return dense(builder.input(spec.dtype, spec.shape, Level.SHARED), constant_axes(spec.shape))
    if not (is_private and spec.size):
        raise Unpackable("is empty, or is a weight whose size varies")
    axes = context.sizes.axes(spec.shape, Role.ROW)
    rows = builder.input(spec.dtype, (prod(constant_shape(axes)),), indexing.level_of(builder, axes))
    return indexing.entering(rows, axes)
