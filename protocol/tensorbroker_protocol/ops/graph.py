"""A graph's structure: one byte string that holds ops and shapes, and no ids, data or scalar values."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tensorbroker_protocol import codec
from tensorbroker_protocol.errors import ProtocolError
from tensorbroker_protocol.ops.dtypes import Spec, scalar_width
from tensorbroker_protocol.ops.routines import Length
from tensorbroker_protocol.ops.rules import ALL_OPS, OPS, infer
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.formulas import MAX_STEPS, OPERATORS, Formula, evaluate, value_of

MAX_NODES = codec.MAX_ITEMS
MAX_SYMBOLS = 32


class Entry(NamedTuple):
    op: str
    attrs: Any
    operands: tuple[int, ...]


class Node(NamedTuple):
    op: str
    attrs: Any
    operands: tuple[int, ...]
    spec: Spec


class Graph:
    """Checked nodes, each after its operands. Inputs and scalars are numbered as they appear."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[int]) -> None:
        self.nodes = nodes
        self.outputs = tuple(outputs)
        self.inputs = [index for index, node in enumerate(nodes) if node.op == "input"]
        self.scalar_offsets: dict[int, int] = {}
        self.scalar_bytes = 0
        for index, node in enumerate(nodes):
            if node.op == "scalar":
                self.scalar_offsets[index] = self.scalar_bytes
                self.scalar_bytes += scalar_width(node.spec.dtype)

    def dependants(self, sources: Iterable[int]) -> set[int]:
        return dependants(self.nodes, sources)


def dependants(nodes: Sequence[Node | Entry], sources: Iterable[int]) -> set[int]:
    """These nodes, and all that are computed from them."""
    reached = set(sources)
    for index, node in enumerate(nodes):
        if not reached.isdisjoint(node.operands):
            reached.add(index)
    return reached


class Template(NamedTuple):
    """A graph in which a size may be a step of `formulas`. Its shapes are checked when it is given its sizes."""

    entries: tuple[Entry, ...]
    outputs: tuple[int, ...]
    formulas: tuple[Formula, ...] = ()

    @property
    def symbols(self) -> int:
        return max((step.left + 1 for step in self.formulas if step.op == "size"), default=0)

    def at(self, sizes: Sequence[Any] = ()) -> Graph:
        """For plain sizes, or for symbols."""
        size_of = partial(value_of, values=evaluate(self.formulas, sizes))
        nodes: list[Node] = []
        for op, attrs, operands in self.entries:
            if self.formulas:
                attrs = map_sizes(op, attrs, size_of)
            nodes.append(Node(op, attrs, operands, infer(op, attrs, *[nodes[i].spec for i in operands])))
        return Graph(nodes, self.outputs)


def map_sizes(op: str, attrs: Any, function: Callable[[Any], Any]) -> Any:
    """An op's attributes, with a function applied to each place where a size may vary."""
    kind = ALL_OPS[op].attrs
    if kind is View:
        return View(tuple(map(function, attrs[0])), tuple(map(function, attrs[1])), function(attrs[2]))
    if kind is Spec:
        return Spec(attrs[0], tuple(map(function, attrs[1])))
    return Length(function(attrs[0])) if kind is Length else attrs


def pack_structure(
    entries: Sequence[tuple[str, Any, Sequence[int]]], outputs: Sequence[int], formulas: Sequence[Formula] = ()
) -> bytes:
    """`entries` are (op, attributes, positions of the operands)."""
    structure = codec.pack((entries, outputs, formulas) if formulas else (entries, outputs))
    # A value takes at least a byte. The sender hears of this limit here, where it does not cost the session.
    if len(structure) > codec.MAX_VALUES:
        codec.check_extent(structure)
    return structure


def parse_template(structure: bytes) -> Template:
    raw, outputs, formulas = codec.checked(codec.unpack(structure), Template)
    if len(formulas) > MAX_STEPS:
        raise ProtocolError(f"a graph's sizes take at most {MAX_STEPS} steps")
    for position, (op, left, right) in enumerate(formulas):
        _check_term(left, position)
        _check_term(right, position)
        if op not in OPERATORS or (op == "size" and left not in range(MAX_SYMBOLS)):
            raise ProtocolError(
                f"step {position} of a graph's sizes is neither arithmetic nor one of {MAX_SYMBOLS} sizes"
            )
    entries: list[Entry] = []
    for op, fields, operands in raw:
        if op not in OPS:
            raise ProtocolError(f"unknown op {op!r:.40}")
        if not all(0 <= operand < len(entries) for operand in operands):
            raise ProtocolError(f"an operand of node {len(entries)} does not come before it")
        entries.append(Entry(op, _attributes(op, fields, len(formulas)), operands))
    if len(set(outputs)) != len(outputs) or not all(0 <= output < len(entries) for output in outputs):
        raise ProtocolError("a graph's outputs must be different nodes of that graph")
    if any(entries[output].op in ("input", "scalar") for output in outputs):
        raise ProtocolError("a graph's output cannot be one of its inputs")
    return Template(tuple(entries), outputs, formulas)


def _attributes(op: str, fields: Any, steps: int) -> Any:
    check = partial(codec.checked, kind=OPS[op].attrs)
    if not steps or OPS[op].attrs not in (View, Spec, Length):
        return check(fields)
    try:
        check(tuple(map_sizes(op, fields, partial(_check_term, steps=steps))))
    except (TypeError, IndexError):
        raise ProtocolError(f"the attributes of {op} are not those of {OPS[op].attrs.__name__}") from None
    return map_sizes(op, fields, lambda term: term)


def _check_term(term: Any, steps: int) -> int:
    if type(term) is tuple and len(term) == 1 and type(term[0]) is int and 0 <= term[0] < steps:
        return 0
    if type(term) is not int:
        raise ProtocolError("a size must be a number, or an array that holds the position of an earlier step")
    return term
