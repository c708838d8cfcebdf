"""What can be worked out once for all the sizes at which a program's checks and padding rules decide alike."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, overload

from tensorbroker_protocol.ops.dtypes import Spec, scalar_bytes
from tensorbroker_protocol.ops.graph import Entry, Graph, Node, Template, map_sizes
from tensorbroker_protocol.symbolic.formulas import Formula, Formulas, Guards, Term, evaluate, value_of
from tensorbroker_protocol.symbolic.symbols import Size, Symbols
from tensorbroker_worker.compiler import costs
from tensorbroker_worker.compiler.expanding import expanded
from tensorbroker_worker.compiler.padding import Rewritten, Unpaddable, pad

Numbers = Sequence[tuple[str, Any]]  # each with its dtype


class Outline(NamedTuple):
    """What serving must know of a graph at given sizes."""

    inputs: Sequence[Spec]
    outputs: Sequence[Spec]
    scalar_bytes: int
    work: costs.Cost
    node_bytes: Sequence[int]  # of the nodes that may need memory, each different one once
    largest: int  # the most elements of any node
    true_sizes: Sequence[int] = ()  # the padded graph's last input
    shrinking: Sequence[int] = ()  # the axes that are not seen to grow with the sizes


class PaddedProgram(NamedTuple):
    template: Template
    numbers: Numbers

    def scalars(self, bucket: Sequence[int]) -> bytes:
        """The scalars that padding adds, which follow the program's own."""
        return _scalars(self.numbers, evaluate(self.template.formulas, bucket))


def outline(graph: Graph) -> Outline:
    nodes = graph.nodes
    inputs, outputs = ([nodes[index].spec for index in some] for some in (graph.inputs, graph.outputs))
    largest = max((node.spec.size for node in nodes), default=0)
    return Outline(
        inputs, outputs, graph.scalar_bytes, costs.measure(graph), list(set(_stored_bytes(graph))), largest
    )


def _stored_bytes(graph: Graph) -> list[Any]:
    stored = [node for node in graph.nodes if node.op not in ("input", "view")]
    return [node.spec.nbytes for node in (*stored, *(graph.nodes[index] for index in graph.outputs))]


class Variant:
    """Raises what `Template.at` does, if the graph is wrong at these sizes."""

    def __init__(self, template: Template, sizes: Sequence[int]) -> None:
        scope = Symbols(sizes)
        plain = expanded(graph := template.at(scope.given))
        self.obstacle: str | None = None
        self.padded: PaddedProgram | None = None
        rewritten = Rewritten(graph, [], [], [])
        try:
            rewritten = pad(graph)
            self.padded = as_data(rewritten.graph, rewritten.numbers, Formulas(scope))
        except Unpaddable as reason:
            self.obstacle = str(reason)

        formulas = Formulas(scope)

        def distinct(sizes: Sequence[Any]) -> list[Term]:
            return list(dict.fromkeys(map(formulas.term, sizes)))

        self._inputs, self._outputs = (
            [_spec(graph.nodes[index].spec, formulas.term) for index in some]
            for some in (graph.inputs, graph.outputs)
        )
        self._scalar_bytes = graph.scalar_bytes
        self._varying = [n for n, spec in enumerate(self._inputs) if tuple in map(type, spec.shape)]
        self._lists = (
            list(map(formulas.term, costs.measure(graph))),
            distinct(_stored_bytes(plain.graph)),
            distinct([node.spec.size for node in graph.nodes]),
            list(map(formulas.term, rewritten.true_sizes)),
            distinct([factor for factor in rewritten.factors if not scope.never_falls(factor)]),
        )
        self._steps = formulas.steps

        formulas = Formulas(scope)
        self._nodes = [
            Node(op, map_sizes(op, attrs, formulas.term), operands, _spec(spec, formulas.term))
            for op, attrs, operands, spec in plain.graph.nodes
        ]
        self._numbers = _terms(plain.numbers, formulas)
        self._node_steps = formulas.steps
        kinds: dict[Any, int] = {}
        # Nodes of one kind are alike at every size, and so are their operands' specs.
        self.kinds = [
            kinds.setdefault((op, attrs, spec, *[self._nodes[x].spec for x in operands]), len(kinds))
            for op, attrs, operands, spec in self._nodes
        ]
        self.guards = Guards(scope)

    def outline(self, sizes: Sequence[int]) -> Outline:
        size_of = partial(value_of, values=evaluate(self._steps, sizes))
        inputs = self._inputs.copy()
        for position in self._varying:
            inputs[position] = _spec(inputs[position], size_of)
        work, node_bytes, counts, true_sizes, shrinking = (list(map(size_of, terms)) for terms in self._lists)
        outputs = [_spec(spec, size_of) for spec in self._outputs]
        largest = max(counts, default=0)
        return Outline(
            inputs, outputs, self._scalar_bytes, costs.Cost(*work), node_bytes, largest, true_sizes, shrinking
        )

    def nodes(self, sizes: Sequence[int]) -> Sequence[Node]:
        """The host's nodes at these sizes. Each is made when it is asked for, with no checks."""
        return _Nodes(self._nodes, self._node_steps, sizes)

    def scalars(self, sizes: Sequence[int]) -> bytes:
        """Those that the host's nodes have after the program's own."""
        return _scalars(self._numbers, evaluate(self._node_steps, sizes)) if self._numbers else b""


class _Nodes(Sequence[Node]):
    def __init__(self, nodes: Sequence[Node], steps: Sequence[Formula], sizes: Sequence[int]) -> None:
        self._nodes = nodes
        self._size_of = partial(value_of, values=evaluate(steps, sizes))

    def __len__(self) -> int:
        return len(self._nodes)

    @overload
    def __getitem__(self, index: int) -> Node: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Node]: ...
    def __getitem__(self, index: Any) -> Any:
        op, attrs, operands, spec = self._nodes[index]
        return Node(op, map_sizes(op, attrs, self._size_of), operands, _spec(spec, self._size_of))


def _spec(spec: Spec, function: Any) -> Spec:
    return Spec(spec.dtype, tuple(map(function, spec.shape)))


def as_data(graph: Graph, numbers: Numbers, formulas: Formulas) -> PaddedProgram:
    entries = [Entry(op, map_sizes(op, attrs, formulas.term), operands) for op, attrs, operands, _ in graph.nodes]
    numbers = _terms(numbers, formulas)
    return PaddedProgram(Template(tuple(entries), graph.outputs, tuple(formulas.steps)), numbers)


def _terms(numbers: Numbers, formulas: Formulas) -> Numbers:
    return [(dtype, formulas.term(n) if type(n) is Size else n) for dtype, n in numbers]


def _scalars(terms: Numbers, values: Sequence[int]) -> bytes:
    return b"".join([scalar_bytes(value_of(n, values) if type(n) is tuple else n, dtype) for dtype, n in terms])
