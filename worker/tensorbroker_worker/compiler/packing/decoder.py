"""A program that gives a text's logits, as the graphs of one step over many sequences.

The body takes each sequence's new tokens, attends through the KV cache, and stores the rows from which tokens are
to be drawn. The head makes those rows into logits and draws. So the body's plans depend only on the count of
tokens, and the head's only on the count of draws, and on what their options need.

A third graph is both in one. It serves the most common step, in which each sequence has one token and a plain
draw, and spares the worker's loop the cost of a second run.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple

from tensorbroker_protocol.messages.compute import MAX_CONTEXT
from tensorbroker_protocol.ops.dtypes import FLOATS, INTEGERS, Spec
from tensorbroker_protocol.ops.graph import Template
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS, page_of
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import Symbols
from tensorbroker_worker.compiler.packing import sampler
from tensorbroker_worker.compiler.packing.builder import INDEX, Builder, Level, Ref, Unpackable
from tensorbroker_worker.compiler.packing.rewrite import Form, blaming, entered, rewritten_outputs, symbols_of
from tensorbroker_worker.compiler.packing.rules import Context
from tensorbroker_worker.compiler.packing.values import Role, Value, constant_shape, dense, is_tokens

MAX_SEQUENCES = 256  # in one step
TABLE_PAGES = MAX_CONTEXT // PAGE_TOKENS  # that one step's sequences list, together
DRAWN = Spec(INDEX, (MAX_SEQUENCES, 1))  # the state that has the last step's tokens
_USUAL_CONTEXT = 512


class Layer(NamedTuple):
    """One attention's part of the KV cache."""

    page: Spec
    precision: str


class Decoder(NamedTuple):
    """Each graph has the program's own inputs first.

    The body then has the states DRAWN and `hidden`, the step's table, and each layer's cache. Its sizes are its
    capacities in tokens and in sequences. The table has these int32, each kind padded with zeros to its capacity:

    - each token's id, or `-1 - n` for the last step's draw number `n`;
    - each token's position;
    - for each draw, the row of the token that it follows;
    - `starts` (padded with the last), `pasts`, `firsts` and `pages`, as `paged_attention` takes them.

    A head has the same two states, and then the inputs that `sampler.py` describes. The whole has the body's
    inputs and sizes, and then those of a head that needs nothing.
    """

    body: Form
    heads: Mapping[sampler.Needs, Form]
    whole: Form
    layers: Sequence[Layer]
    hidden: Spec
    vocabulary: int
    key_flops: int  # what each earlier token adds to a new token's arithmetic


class _Builder(Builder):
    """Its tokens are the new ones of each sequence. Rows of padding are the first token of a text, with id 0."""

    decodes = True

    def __init__(self, scalars: bytes) -> None:
        super().__init__(scalars, has_texts=False)
        tokens, sequences = self.rows(Level.TOKEN), self.rows(Level.TEXT)
        sizes = [tokens, tokens, sequences, sequences + 1, sequences, sequences, TABLE_PAGES]
        self.table, self.drawn = self.extra(Spec(INDEX, (sum(sizes),))), self.extra(DRAWN)
        self._ids, self._positions, self.followed, *self._paging = [
            self.add("view", View((size,), (1,), sum(sizes[:n])), self.table) for n, size in enumerate(sizes)
        ]
        self.attentions: dict[Any, Ref] = {}

    def _for_each_token(self, vector: Ref) -> Ref:
        return self.add("view", View.of((*vector.spec.shape, 1)), vector, level=Level.TOKEN)

    @cached_property
    def positions(self) -> Ref:
        return self._for_each_token(self._positions)

    @cached_property
    def ids(self) -> Ref:
        """A failed draw is -1. Its sequence has one more step, in which it must not spoil the others."""
        given = self._for_each_token(self._ids)
        drawn = self.gathered(self.drawn, self.apply("maximum", self.apply("bitwise_invert", given), 0))
        return self.apply("maximum", self.apply("where", given < 0, drawn, given), 0)

    def add(self, op: str, attrs: Any, *operands: Ref, level: Level | None = None) -> Ref:
        if op != "packed_attention":
            return super().add(op, attrs, *operands, level=level)
        query, key, value, *rest = operands
        if attrs.after or rest != [self.boundaries(Level.TEXT)] * 2:
            raise Unpackable("has a mask that is neither causal nor a causal window")
        if (attrs, operands) not in self.attentions:
            paged, cache = attrs._replace(longest=_USUAL_CONTEXT), self.extra(page_of(key.spec, value.spec))
            result = super().add("paged_attention", paged, query, key, value, cache, *self._paging)
            self.attentions[attrs, operands] = result
        return self.attentions[attrs, operands]

    def is_by_token(self, live: set[Ref]) -> bool:
        """Do tokens meet only in attention? Any other way reads the texts' boundaries."""
        return self._boundaries not in live

    def replaced(self, output: Ref, old: Ref, new: Ref) -> Ref:
        """The output, computed from another node in place of one."""
        copies, live = {old: new}, self.ancestors([output])
        for ref in [ref for ref in self._made.values() if ref in live]:
            if not copies.keys().isdisjoint(ref.operands):
                operands = [copies.get(x, x) for x in ref.operands]
                copies[ref] = super().add(ref.op, ref.attrs, *operands, level=ref.level)
        return copies[output]


def decoder_of(template: Template, sizes: Sequence[int], scalars: bytes, ids: int) -> Decoder:
    """`ids` is the position of the input that has them. Raises Unpackable."""
    scope = Symbols(sizes)
    graph, builder = template.at(scope.given), _Builder(scalars)
    if scope.count != 1 or len(graph.outputs) != 1:
        raise Unpackable("the program has other sizes that vary than a text's length, or other outputs than logits")
    context = Context(builder, symbols_of(graph, scope))

    def enter(position: int, spec: Spec) -> Value:
        if position != ids:
            return entered(context, spec, is_private=False)
        axes = context.sizes.axes(spec.shape, Role.ROW)
        if spec.dtype not in INTEGERS or not is_tokens(sum(axes, ())):
            raise Unpackable("is not one integer for each token")
        builder.input(spec.dtype, (), Level.SHARED)  # unused, so that the others keep their positions
        return dense(builder.cast(builder.ids, spec.dtype), axes)

    (output,) = rewritten_outputs(context, graph, enter)
    with blaming("the output"):
        logits = _logits(output)
    if not builder.is_by_token(live := builder.ancestors([logits])):
        raise Unpackable("the program mixes its tokens outside causal attention, or depends on the text's length")
    return _halved(builder, logits, [x for x in builder.attentions.values() if x in live])


def _logits(output: Value) -> Ref:
    builder, output = output.ref.builder, output.spread()
    if output.ref.spec.dtype not in FLOATS or not is_tokens(sum(output.axes[:-1], ())):
        raise Unpackable("is not a row of floats for each token")
    return builder.cast(builder.reshaped(output.ref, constant_shape(output.axes[-1:])), "float32")


def _halved(builder: _Builder, logits: Ref, attentions: Sequence[Ref]) -> Decoder:
    # The last product is by far the largest, and only the rows that are drawn from need it.
    cut = _last_factor(logits)
    hidden = builder.extra(Spec(cut.spec.dtype, (MAX_SEQUENCES, prod(cut.row_shape))))
    rows = builder.add("view", View.of(cut.spec.shape), hidden, level=Level.TOKEN)
    states, caches = [builder.drawn, hidden], [x.operands[3] for x in attentions]
    stored = builder.add("store", (), hidden, builder.add("gather", (), builder.flat(cut), builder.followed))
    # A run's outputs are read back, so the body's is as small as it can be.
    first = builder.add("view", View.of((1,)), stored)
    body = Form(builder.graph([*states, builder.table, *caches], [first]), builder)
    inputs, outputs = sampler.drawing(logits, builder.drawn, sampler.PLAIN)
    whole = Form(builder.graph([*states, builder.table, *caches, *inputs], outputs), builder)
    logits, heads = builder.replaced(logits, cut, rows), {}
    for needs in map(sampler.Needs._make, product((False, True), repeat=2)):
        inputs, outputs = sampler.drawing(logits, builder.drawn, needs)
        heads[needs] = Form(builder.graph([*states, *inputs], outputs), builder)
    layers = [Layer(x.operands[3].spec, x.attrs.precision) for x in attentions]
    key_flops = sum([2 * (prod(x.row_shape) + prod(x.operands[0].row_shape)) for x in attentions])
    return Decoder(body, heads, whole, layers, hidden.spec, logits.row_shape[0], key_flops)


def _last_factor(logits: Ref) -> Ref:
    """The rows that the last product takes, if the logits depend on the tokens through those alone."""
    ref = logits
    while len(own := {x for x in ref.operands if x.level}) == 1 and ref.op != "paged_attention":
        if ref.op == "matmul":
            return own.pop()
        ref = own.pop()
    return logits
