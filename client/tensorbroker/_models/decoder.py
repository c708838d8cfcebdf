"""A model that takes `past_key_values` and gives `present`, run on one cache that grows in place.

The cache has the axes (1 + positions, keys and values of all layers, batch, heads, depth), so a step appends whole
rows. Its first row is spare: `_stepping.py` says why. What the caller sees as `present` are views of it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._graph import ops
from tensorbroker._graph.nodes import Node
from tensorbroker._models.graph import MICROSOFT, Graph, all_nodes
from tensorbroker._models.shared import functions as tb
from tensorbroker._programs.compiled import Compiled
from tensorbroker._programs.traces import Traces
from tensorbroker._tensor.storage import cast, node_of, view_of, viewed
from tensorbroker._tensor.tensor import Tensor
from tensorbroker_protocol.ops.rules import Join
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.symbolic.symbols import alike

_PAST = re.compile(r"past_key_values(\.\d+\.(?:key|value))")


class Irregular(Exception):
    """A model's `present` is not its past and more."""


class Ports(NamedTuple):
    """By position among a model's inputs or outputs. Each past has the present in the same place."""

    past: tuple[int, ...]
    present: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    logits: int | None  # among `outputs`
    mask: int | None  # the input that must be all ones, since padding would change where new rows belong

    @staticmethod
    def of(graph: Graph) -> "Ports | None":
        given = {port.name: position for position, port in enumerate(graph.outputs)}
        pairs = {
            position: given.get(f"present{match[1]}", -1)
            for position, port in enumerate(graph.inputs)
            if (match := _PAST.fullmatch(port.name))
        }
        kinds = {(graph.inputs[n].dtype, len(graph.inputs[n].shape or ())) for n in pairs}
        if -1 in pairs.values() or [rank for _, rank in kinds] != [4]:
            return None
        inputs = tuple([n for n in range(len(graph.inputs)) if n not in pairs])
        outputs = tuple([n for n in range(len(graph.outputs)) if n not in pairs.values()])
        logits = outputs.index(given["logits"]) if "logits" in given else None
        names, mask = [port.name for port in graph.inputs], None
        if any(node.op == MICROSOFT + "GroupQueryAttention" for node in all_nodes(graph)):
            if "attention_mask" not in names:
                return None
            mask = names.index("attention_mask")
        return Ports(tuple(pairs), tuple(pairs.values()), inputs, outputs, logits, mask)

    def names(self, graph: Graph) -> list[Any]:
        """Of the sizes of a step's arguments."""
        batch, heads, _, depth = graph.inputs[self.past[0]].shape or ()
        return [*(graph.inputs[n].shape for n in self.inputs), (None, 0, batch, heads, depth)]

    def tables(self, indexed: Mapping[int, Any]) -> dict[int, Any]:
        return {place: indexed[n] for place, n in enumerate(self.inputs) if n in indexed}


class Decoded(NamedTuple):
    outputs: Sequence[Tensor]  # all but the presents
    best: Tensor | None  # the likeliest next token of each sequence, or -1 if its largest logit is not finite
    cache: Tensor


_appends = Compiled(Traces([(None,) * 5] * 2), False, "highest")


class Decoder:
    def __init__(self, ports: Ports, compiled: Compiled, run: Callable[[Sequence[Any]], list[Tensor]]) -> None:
        self.ports = ports
        self._compiled = compiled
        self._run = run

    def call(self, values: Sequence[Any]) -> tuple[Tensor, ...] | None:
        """The model's outputs. None unless the past is empty, or is what an earlier call gave."""
        ports = self.ports
        if ports.mask is not None and not (
            isinstance(mask := values[ports.mask], np.ndarray) and (mask == 1).all()
        ):
            return None
        if (cache := self._cache_of([values[n] for n in ports.past])) is None:
            return None
        outputs, _, cache = self.step([values[n] for n in ports.inputs], cache)
        results = dict(zip(ports.outputs, outputs))
        results.update(zip(ports.present, [viewed(cache, view) for view in _views(cache.shape)]))
        return tuple([results[n] for n in range(len(results))])

    def step(self, inputs: Sequence[Any], cache: Any, last_only: bool = False) -> Decoded:
        """`last_only`: the logits are those of the last position."""
        outputs, best, rows = self._compiled.call(*self._call_of(inputs, cache, last_only))
        return Decoded(outputs, best, _appends.call(_appended, (cache, rows), {}))

    def is_traced(self, inputs: Sequence[Any], cache: Any, last_only: bool) -> bool:
        return self._compiled.is_traced(*self._call_of(inputs, cache, last_only))

    def trace_ahead(self, inputs: Sequence[Any], cache: Any, last_only: bool) -> None:
        self._compiled.trace_ahead(*self._call_of(inputs, cache, last_only))

    def empty(self, shape: Sequence[Any], dtype: Any) -> Any:
        batch, heads, _, depth = shape
        return np.zeros((1, len(self.ports.past), batch, heads, depth), dtype)

    def _call_of(self, inputs: Sequence[Any], cache: Any, last_only: bool) -> tuple[Callable[..., Any], Any, Any]:
        return self._traced, (*inputs, cache), {"last_only": True} if last_only else {}

    def _cache_of(self, past: Sequence[Any]) -> Any:
        first = past[0]
        if not first.shape[2]:
            is_even = all(x.shape == first.shape for x in past) and 0 not in first.shape[:2] + first.shape[3:]
            return self.empty(first.shape, first.dtype) if is_even else None
        if not all(isinstance(x, Tensor) and x._base is first._base for x in past):
            return None
        if not isinstance(base := first._base, Tensor) or base._disposed or base.shape[1:2] != (len(past),):
            return None
        return base if base.ndim == 5 and list(map(view_of, past)) == _views(base.shape) else None

    def _traced(self, *arguments: Tensor, last_only: bool = False) -> tuple[list[Tensor], Tensor | None, Tensor]:
        (*inputs, cache), ports, best = arguments, self.ports, None
        past = [viewed(cache, view) for view in _views(cache.shape)]
        values = dict(zip((*ports.inputs, *ports.past), (*inputs, *past)))
        results = self._run([values[n] for n in range(len(values))])
        added = [Tensor(_added(node_of(results[n]), x)) for n, x in zip(ports.present, past)]
        if any(x.ndim != 4 or x.dtype != cache.dtype or x.shape != added[0].shape for x in added):
            raise Irregular
        rows = tb.stack([x.transpose(2, 0, 1, 3) for x in added], axis=1)
        if rows.shape[1:] != cache.shape[1:]:
            raise Irregular
        outputs = [results[n] for n in ports.outputs]
        if ports.logits is not None and (logits := outputs[ports.logits]).ndim == 3 and logits.size:
            last = _last_position(logits)
            best = tb.where(tb.isfinite(tb.max(last, axis=-1)), tb.argmax(last, axis=-1), -1)
            outputs[ports.logits] = last if last_only else logits
        return outputs, best, rows


def _views(shape: Sequence[int]) -> list[View]:
    length, count, batch, heads, depth = shape
    each = batch * heads * depth
    shown, strides = (batch, heads, length - 1, depth), (heads * depth, depth, count * each, 1)
    return [View(shown, strides, (count + number) * each) for number in range(count)]


def _added(present: Node, past: Tensor) -> Node:
    """What follows the past, which may have been widened from float16 on the way."""
    if not past.shape[2]:
        return present
    joined = _uncast(present)
    if joined.op == "concat" and joined.attrs.axis == 2 and len(joined.operands) == 2:
        first, own = _uncast(joined.operands[0]), node_of(past)
        is_exact = joined.spec.nbytes >= present.spec.nbytes
        if is_exact and first.op == "view" and first.operands == own.operands and first.attrs == own.attrs:
            return cast(joined.operands[1], present.spec.dtype)
    raise Irregular


def _uncast(node: Node) -> Node:
    is_half = node.op == "cast" and {node.spec.dtype, node.operands[0].spec.dtype} == {"float16", "float32"}
    return node.operands[0] if is_half else node


def _last_position(logits: Tensor) -> Tensor:
    """Where they are a product, the other positions' are not computed for it."""
    node = node_of(logits)
    if alike(logits.shape[1:2], (1,)):
        return logits
    if node.op == "matmul" and len(node.operands[1].spec.shape) == 2:
        return Tensor(node.operands[0])[:, -1:] @ Tensor(node.operands[1])
    return logits[:, -1:]


def _appended(cache: Tensor, rows: Tensor) -> Tensor:
    return Tensor(ops.apply("concat", Join(0, True), node_of(cache), node_of(rows)))
