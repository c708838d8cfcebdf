"""A model as the program that a worker generates from: one text's ids to that text's logits, with no cache.

The worker gives the program's attention a cache in pages, so an export's own past is left empty.
"""

import os
import re
import threading
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._graph import tracing, trees
from tensorbroker._graph.nodes import Argument
from tensorbroker._graph.origins import HostData, Program, program_of, with_weights
from tensorbroker._models.graph import Graph, Port, tables
from tensorbroker._models.narrow import held_as
from tensorbroker._models.shared import functions as tb
from tensorbroker._models.whole_text import WholeText, may_be_mask, window_of
from tensorbroker._programs.publishing import entry
from tensorbroker._programs.recording import Recording
from tensorbroker._tensor.storage import node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.messages.compute import IDS, MAX_CONTEXT
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.symbolic.formulas import Guards
from tensorbroker_protocol.symbolic.polynomials import TooComplex
from tensorbroker_protocol.symbolic.symbols import LEAST, Symbols, alike

_PAST = re.compile(r"past_key_values\.\d+\.(key|value)")
_SWITCHES = ("use_cache_branch", "num_logits_to_keep")  # at zero, a model reads no past and gives all logits
_KNOWN = ("input_ids", "attention_mask", "position_ids", "cache_position", *_SWITCHES)
_LENGTH = 11  # a trace would be tied to a length that happened to equal another of the model's sizes
_EXPORT = (
    "Load a decoder with tb.transformers.load, or export one with "
    "`optimum-cli export onnx --task text-generation-with-past`."
)
_DENSE = "Choose a model whose layers are all of attention."
OWN_LOOP = "Call it in a loop of your own, and pass each `present` back as the next `past_key_values`."


class Traced(NamedTuple):
    """What models have in common if they differ only in the values of their weights."""

    recording: Recording
    inputs: tuple[int | bytes, ...]
    length: int
    context: int | None
    vocabulary: int


class BoundDecoder(NamedTuple):
    """For a `Generate`."""

    program: Program
    inputs: tuple[int | bytes, ...]
    sizes: tuple[int, ...]


class Decoder:
    """`context` and `vocabulary` are None where they are unknown. `bound` may find them, or lower them."""

    def __init__(
        self,
        graph: Graph,
        weights: Mapping[str, Tensor],
        run: Callable[[Sequence[Any]], list[Tensor]],
        traces: dict[Hashable, Traced],
    ) -> None:
        self._graph, self._weights, self._run, self._traces = graph, weights, run, traces
        self._masks = [(entry((), x).digest, x) for x in weights.values() if may_be_mask(x)]
        self._key = (*[(name, x.dtype, x.shape) for name, x in weights.items()], *[own for own, _ in self._masks])
        self._bound: BoundDecoder | None = None
        self._locks: dict[int, threading.Lock] = {}
        self.refusal = _refusal(graph)
        text, rows = graph.text or {}, dict(tables(graph, lambda key: weights[key].shape).values())
        self.ends: tuple[int, ...] = tuple(text.get("end_tokens", ()))
        self.context: int | None = text.get("max_length")
        self.vocabulary = rows.get("input_ids")

    @property
    def is_traced(self) -> bool:
        """If not, `bound` may take seconds."""
        return self._bound is not None or self._key in self._traces

    def bound(self) -> BoundDecoder:
        """Raises Unsupported for a model that cannot generate."""
        if self._bound is None:
            if self.refusal is not None:
                raise Unsupported(self.refusal)
            # Streams that start together share one trace. A forked child must not wait for a thread that it lacks.
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self._key not in self._traces:
                    self._traces[self._key] = self._traced(_LENGTH)
            recording, inputs, length, context, self.vocabulary = self._traces[self._key]
            self.context = min(filter(None, (self.context, context)), default=None)
            held: list[Any] = [node_of(tensor).origin for tensor in self._weights.values()]
            weights = {place: held[n] for place, n in enumerate(recording.weights) if n >= 0}
            program = program_of(recording.structure, recording.scalars, True)
            self._bound = BoundDecoder(with_weights(program, len(recording.weights), weights), inputs, (length,))
        return self._bound

    def _traced(self, length: int) -> Traced:
        scope, found = Symbols([length]), list[WholeText]()
        by_content = {content: window_of(x) for content, x in dict(self._masks).items()}
        windows = {id(x): window for content, x in self._masks if (window := by_content[content])}

        def logits_of(ids: Tensor) -> Tensor:
            outputs = self._run([_input(port, ids) for port in self._graph.inputs])
            logits = outputs[[port.name for port in self._graph.outputs].index("logits")]
            if logits.ndim != 3 or not alike(logits.shape[:2], ids.shape) or logits.dtype.kind != "f":
                raise _refused("its logits are not floats with the axes batch, position and token", _EXPORT)
            found.append(WholeText(node_of(ids), node_of(logits[0].astype("float32", copy=False)), windows))
            return Tensor(found[0].logits)

        nesting = trees.flatten(((None,), {}), [])
        ids, weights = Spec("int32", (1, scope.given[0])), [*self._weights.values()]
        try:
            recording = Recording(logits_of, nesting, [ids], weights, scope, self._graph.precision)
        except tracing.NeedsValue as need:
            raise _refused(str(need), OWN_LOOP) from None
        except (ValueError, TypeError, IndexError, TooComplex) as error:
            raise _refused(f"it fails on a text with an empty past: {error}", OWN_LOOP) from error
        finally:
            scope.open = False
        (text,) = found
        if text.convolves_tokens:
            raise _refused("it is a hybrid, which mixes tokens by convolutions and not only by attention", _DENSE)
        if fixed := scope.fixed.get(0):
            raise _refused(f"a text's length is needed as a plain number in {fixed.place}", OWN_LOOP)
        # Later tokens change no earlier logits, so a path for one length alone must give what this one does.
        scope.zero = {terms: True for terms, is_zero in scope.zero.items() if is_zero}
        if not (guards := Guards(scope)).hold([LEAST]):  # it has taken a branch that is only for longer texts
            return self._traced(LEAST)
        text.limit(_longest(guards))
        inputs: list[int | bytes] = []
        for _, source in recording.sources:
            if not isinstance(source, Argument | HostData):
                raise _refused("its logits depend on the length of the whole text, or on chance", OWN_LOOP)
            inputs.append(IDS if isinstance(source, Argument) else source.array.tobytes())
        return Traced(recording, tuple(inputs), length, text.context, text.vocabulary)


def _input(port: Port, ids: Tensor) -> Any:
    """Positions are counted in the program, so that the worker can tell a causal mask that is made from them."""
    dtype, shape = held_as(port.dtype or "int64"), port.shape or ()
    if port.name == "input_ids":
        return ids.astype(dtype, copy=False)
    if port.name == "attention_mask":
        return tb.ones(ids.shape, dtype=dtype, device=ids.device)
    if port.name in _SWITCHES:
        return np.zeros((1,) * len(shape), dtype)
    if _PAST.fullmatch(port.name):
        return np.zeros([size if type(size) is int else int(not axis) for axis, size in enumerate(shape)], dtype)
    positions = tb.arange(ids.shape[1], dtype=dtype, device=ids.device)
    return positions if port.name == "cache_position" else positions[None]


def _longest(guards: Guards) -> int | None:
    """The length up to which a trace's decisions stand."""
    lengths = range(LEAST, MAX_CONTEXT + 1)
    count = bisect_left(lengths, True, key=lambda length: not guards.hold([length]))
    return lengths[count - 1] if count < len(lengths) else None


def _refused(reason: str, remedy: str) -> Unsupported:
    return Unsupported(f"this model cannot generate: {reason}. {remedy}")


def _refusal(graph: Graph) -> str | None:
    others = [port.name for port in graph.inputs if port.name not in _KNOWN and not _PAST.fullmatch(port.name)]
    if any("encoder" in name or name in ("decoder_input_ids", "input_features") for name in others):
        reason = "it is part of an encoder-decoder, such as Whisper or T5, and tb.generate runs decoders alone"
        remedy = "Call the encoder once, and then the decoder in a loop of your own, with the encoder's output."
    elif states := [name for name in others if name.startswith("past")]:
        reason, remedy = f"it is a hybrid, whose state is more than keys and values ({states[0]})", OWN_LOOP
    elif lacking := list(_lacking(graph, others)):
        reason, remedy = f"it needs {'; '.join(lacking)}", _EXPORT
    else:
        return None
    return str(_refused(reason, remedy))


def _lacking(graph: Graph, others: Sequence[str]) -> Iterator[str]:
    if (task := (graph.text or {}).get("task", "generate")) != "generate":
        yield f"to be a causal language model, and its task is {task!r}"
    if "input_ids" not in [port.name for port in graph.inputs]:
        yield "an input named input_ids"
    if not any(name == "logits" and (shape is None or len(shape) == 3) for name, _, shape in graph.outputs):
        yield "an output named logits, with the axes batch, position and token"
    pasts = [port for port in graph.inputs if _PAST.fullmatch(port.name)]
    if fixed := [port.name for port in pasts if all(type(size) is int for size in (port.shape or ())[1:])]:
        yield f"a past whose length can vary, which {fixed[0]} is not"
    if others:
        yield f"to do without the inputs {', '.join(others)}"
