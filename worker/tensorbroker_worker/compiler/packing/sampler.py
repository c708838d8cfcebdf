"""The end of a decoder's head: from logits to tokens.

The head's two sizes are its capacities in draws and in adjusted logits. It takes `sample`'s filters and keys. If it
adjusts, it also takes each such logit's place among all, and a row of its bias, its penalty and its charge.
"""

from typing import NamedTuple

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.layers import Softmax
from tensorbroker_protocol.ops.rules import Scatter
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.compiler.packing.builder import INDEX, Level, Ref


class Needs(NamedTuple):
    """What some draw of a step needs. A step that needs neither pays for neither."""

    adjustments: bool
    logprobs: bool


PLAIN = Needs(adjustments=False, logprobs=False)


def drawing(logits: Ref, drawn: Ref, needs: Needs) -> tuple[list[Ref], list[Ref]]:
    """The inputs and the outputs: the tokens, which are also stored in `drawn`, and their log-probabilities."""
    builder, (rows, vocabulary), adjusted = logits.builder, logits.spec.shape, logits
    inputs = [builder.extra(spec, Level.TOKEN) for spec in (Spec("float32", (rows, 4)), Spec("uint32", (rows, 2)))]
    if needs.adjustments:
        count = builder.rows(Level.TEXT)
        inputs += map(builder.extra, (Spec(INDEX, (count,)), Spec("float32", (count, 3))))
        adjusted = _adjusted(logits, *inputs[2:])
    tokens = builder.add("store", (), drawn, builder.flat(builder.add("sample", (), adjusted, *inputs[:2])))
    if not needs.logprobs:
        return inputs, [tokens]
    places = builder.counted(Level.TOKEN) * vocabulary + builder.apply("maximum", tokens, 0)
    return inputs, [tokens, builder.gathered(_column(builder.add("softmax", Softmax((1,), True), logits)), places)]


def _adjusted(logits: Ref, places: Ref, numbers: Ref) -> Ref:
    builder, (count,) = logits.builder, places.spec.shape
    bias, penalty, charge = (builder.add("view", View((count, 1), (3, 1), n), numbers) for n in range(3))
    biased = builder.add("gather", (), column := _column(logits), places) + bias
    penalised = builder.apply("where", biased < 0, biased * penalty, builder.apply("divide", biased, penalty))
    written = builder.add("scatter", Scatter(), column, places, penalised - charge)
    return builder.add("view", View.of(logits.spec.shape), written, level=Level.TOKEN)


def _column(x: Ref) -> Ref:
    return x.builder.add("view", View.of((x.spec.size, 1)), x, level=Level.SHARED)
