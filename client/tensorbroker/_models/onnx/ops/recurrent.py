"""RNN, GRU and LSTM, unrolled over time. The inputs' products are made for all steps at once."""

from collections.abc import Callable
from typing import Any

from tensorbroker._models.onnx.ops.indexing import reversed_in_time
from tensorbroker._models.onnx.ops.table import TABLE, Value, op
from tensorbroker._models.shared import functions as tb

_CHOICES: dict[str, Any] = {
    "activations": ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"),
    "direction": ("forward", "reverse", "bidirectional"),
}

Activation = Callable[[Value], Value]
# From a direction's number and activations, one step's projected input and the states, the new states.
Cell = Callable[[int, list[Activation], Value, list[Value]], list[Value]]


def _unroll(
    cell: Cell,
    defaults: tuple[str, ...],
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    lengths: Value,
    initial: list[Value],
    *,
    activations: tuple[str, ...] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Value, ...]:
    def activation(name: str) -> Activation:
        return lambda v: TABLE[name].function(tb, v)

    def backwards(steps: Value) -> Value:
        return tb.flip(steps, axis=0) if lengths is None else reversed_in_time(tb, steps, lengths)

    if layout:
        x, *initial = (None if v is None else tb.moveaxis(v, 0, 1) for v in (x, *initial))
    blank = tb.zeros((x.shape[1], r.shape[-1]), dtype=x.dtype, device=x.device)
    histories, finals = [], []
    for way in range(len(w)):
        functions = [activation(name) for name in activations[way * len(defaults) :][: len(defaults)] or defaults]
        is_reversed = way == 1 or direction == "reverse"
        projected = (backwards(x) if is_reversed else x) @ w[way].T
        projected = projected if bias is None else projected + bias[way, : w.shape[1]]
        states, history = [blank if state is None else state[way] for state in initial], []
        for time, step in enumerate(projected):
            new = cell(way, functions, step, states)
            going = None if lengths is None else time < lengths[:, None]
            states = new if going is None else [tb.where(going, a, b) for a, b in zip(new, states)]
            history.append(new[0] if going is None else tb.where(going, new[0], 0))
        histories.append(backwards(tb.stack(history)) if is_reversed else tb.stack(history))
        finals.append(states)
    whole = tb.stack(histories, axis=1)
    return tb.moveaxis(whole, 2, 0) if layout else whole, *(tb.stack(own, axis=layout) for own in zip(*finals))


def _recurrent(hidden: Value, r: Value, bias: Value, way: int) -> Value:
    product = hidden @ r[way].T
    return product if bias is None else product + bias[way, r.shape[1] :]


def _gates(x: Value, count: int) -> tuple[Value, ...]:
    return tb.unstack(tb.reshape(x, (len(x), count, -1)), axis=1)


@op("RNN", forwards=_unroll, **_CHOICES)
def rnn(
    xp: Any,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    hidden: Value = None,
    /,
    **shared: Any,
) -> Value:
    def cell(way: int, functions: list[Activation], step: Value, states: list[Value]) -> list[Value]:
        return [functions[0](step + _recurrent(states[0], r, bias, way))]

    return _unroll(cell, ("Tanh",), x, w, r, bias, lengths, [hidden], **shared)


@op("GRU", forwards=_unroll, **_CHOICES)
def gru(
    xp: Any,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    hidden: Value = None,
    /,
    *,
    linear_before_reset: int = 0,
    **shared: Any,
) -> Value:
    def cell(way: int, functions: list[Activation], step: Value, states: list[Value]) -> list[Value]:
        (gate, squash), (old,) = functions, states
        given, kept = _gates(step, 3), _gates(_recurrent(old, r, bias, way), 3)
        update, reset = gate(given[0] + kept[0]), gate(given[1] + kept[1])
        recalled = reset * kept[2] if linear_before_reset else _gates(_recurrent(reset * old, r, bias, way), 3)[2]
        return [(1 - update) * squash(given[2] + recalled) + update * old]

    return _unroll(cell, ("Sigmoid", "Tanh"), x, w, r, bias, lengths, [hidden], **shared)


@op("LSTM", forwards=_unroll, input_forget=(0,), **_CHOICES)
def lstm(
    xp: Any,
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    hidden: Value = None,
    memory: Value = None,
    peepholes: Value = None,
    /,
    *,
    input_forget: int = 0,
    **shared: Any,
) -> Value:
    def cell(way: int, functions: list[Activation], step: Value, states: list[Value]) -> list[Value]:
        def gate(total: Value, number: int, seen: Value) -> Value:
            return functions[0](
                total if peepholes is None else total + tb.reshape(peepholes[way], (3, -1))[number] * seen
            )

        enter, leave, forget, candidate = _gates(step + _recurrent(states[0], r, bias, way), 4)
        new = gate(forget, 2, states[1]) * states[1] + gate(enter, 0, states[1]) * functions[1](candidate)
        return [gate(leave, 1, new) * functions[2](new), new]

    return _unroll(cell, ("Sigmoid", "Tanh", "Tanh"), x, w, r, bias, lengths, [hidden, memory], **shared)
