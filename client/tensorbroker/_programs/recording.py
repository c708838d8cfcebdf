"""One trace of a function, as a structure and the places that its inputs come from."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorbroker._graph import ops, tracing, trees
from tensorbroker._graph.nodes import SOURCE, Argument, Captured, Derived, Drawn, HoldsNode, Node, pending
from tensorbroker._graph.origins import HostData
from tensorbroker._graph.structure import Description, describe
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import MAX_NODES, map_sizes, pack_structure
from tensorbroker_protocol.ops.rules import OPS, PRODUCTS
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.formulas import MAX_STEPS, Formulas, evaluate, value_of
from tensorbroker_protocol.symbolic.polynomials import TooComplex
from tensorbroker_protocol.symbolic.symbols import Real, Size, Symbols


class Output(NamedTuple):
    position: int


class Computed(NamedTuple):
    """A value that is worked out from a call's sizes. An operand is a number, a formula's step, or another."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]

    def at(self, values: Sequence[int]) -> Any:
        return self.function(
            *[
                x.at(values) if type(x) is Computed else values[x[0]] if type(x) is tuple else x
                for x in self.operands
            ]
        )


class Source(NamedTuple):
    place: int  # among the program's inputs
    origin: Argument | Captured | Computed | Drawn | HostData


class Recording:
    def __init__(
        self,
        function: Callable[..., Any],
        nesting: trees.Nesting,
        leaves: Sequence[Any],
        weights: Sequence[Tensor],
        scope: Symbols | None,
        precision: str | None,
    ) -> None:
        """A Spec among the leaves stands for a tensor. Of the `weights`, only their positions are kept.

        With no `precision`, each product keeps the one that it was recorded with.
        """
        with tracing.Trace(scope) as trace:
            arguments = [
                Tensor(Node(SOURCE, leaf, trace, Argument(position)), "an argument of a compiled function")
                if type(leaf) is Spec
                else leaf
                for position, leaf in enumerate(leaves)
            ]
            positional, named = trees.rebuild(nesting, iter(arguments))
            results: list[Any] = []
            self.nesting = trees.flatten(function(*positional, **named), results)
            outputs: dict[Node, int] = {}
            for position, result in enumerate(results):
                if isinstance(result, Tensor):
                    node = node_of(result)
                    node = node if node.serial else ops.apply("view", View.of(node.spec.shape), node)
                    results[position] = Output(outputs.setdefault(node, len(outputs)))
        description = describe(pending(outputs))
        self.may_fail = any(node.may_fail for node in outputs)
        if len(description.entries) > MAX_NODES:
            raise ValueError(
                f"the function records {len(description.entries)} ops and operands, and a program holds at most "
                f"{MAX_NODES}. Compile the body of its loop instead."
            )
        if precision is not None:
            description.entries[:] = [
                (op, _at_precision(op, attrs, precision) if op in PRODUCTS else attrs, operands)
                for op, attrs, operands in description.entries
            ]
        self.scalars = description.scalars
        self.needed: list[int] = []  # the symbols that the worker is told of
        if scope is None:
            self.structure = description.structure(outputs)
        else:
            self.structure = self._with_formulas(description, [description.positions[x] for x in outputs], scope)

        formulas = Formulas(scope or Symbols(()))
        self.results = [_computed(x, formulas) if type(x) in (Size, Real) else x for x in results]
        self._specs = [(node.spec.dtype, list(map(formulas.term, node.spec.shape))) for node in outputs]
        known = {id(tensor): position for position, tensor in enumerate(weights)}
        self.weights = [
            known.get(id(x.payload.tensor), -1) if type(x.payload) is Captured else -1 for x in description.sources
        ]
        self.sources = [
            _source(place, node, formulas)
            for place, node in enumerate(description.sources)
            if self.weights[place] < 0
        ]
        self.numbered: list[tuple[int, int]] = []  # the place and the number of each tensor that a call is given
        self._steps = formulas.steps

    def let_go(self, number_of: Callable[[HoldsNode], int | None]) -> None:
        """Keep only the numbers of the captured tensors that have one."""
        sources, self.sources = self.sources, []
        for source in sources:
            if type(source.origin) is Captured and (number := number_of(source.origin.tensor)) is not None:
                self.numbered.append((source.place, number))
            else:
                self.sources.append(source)

    def at(self, sizes: Sequence[int]) -> tuple[list[int], list[Spec]]:
        """The values of its formulas, and its outputs' specs."""
        values = evaluate(self._steps, sizes)
        size_of = partial(value_of, values=values)
        return values, [Spec(dtype, tuple(map(size_of, shape))) for dtype, shape in self._specs]

    def _with_formulas(self, description: Description, outputs: list[int], scope: Symbols) -> bytes:
        formulas, simplified = Formulas(scope, renumber=True), scope.simplifier()
        entries = [
            (op, map_sizes(op, attrs, lambda size: formulas.term(simplified(size))), operands)
            for op, attrs, operands in description.entries
        ]
        if len(formulas.steps) > MAX_STEPS:
            raise TooComplex("the sizes take too many steps to work out")
        self.needed = formulas.needed
        return pack_structure(entries, outputs, formulas.steps)


def _source(place: int, node: Node, formulas: Formulas) -> Source:
    if isinstance(origin := node.payload, Derived):
        return Source(place, Computed(origin.function, tuple([_operand(x, formulas) for x in origin.operands])))
    assert isinstance(origin, Argument | Captured | Drawn | HostData)
    return Source(place, origin)


def _computed(number: Size | Real, formulas: Formulas) -> Computed:
    if type(number) is Real:
        return Computed(number.function, tuple([_operand(x, formulas) for x in number.operands]))
    return Computed(int, (formulas.term(number),))


def _operand(number: Any, formulas: Formulas) -> Any:
    return _computed(number, formulas) if type(number) in (Size, Real) else number


def _at_precision(op: str, attrs: Any, precision: str) -> Any:
    full = OPS[op].attrs(*attrs)
    return attrs if full.precision == precision else full._replace(precision=precision)
