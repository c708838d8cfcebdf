"""RNN, GRU and LSTM, unrolled over time. The inputs' products are made for all steps at once."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorbroker._models.aten.ops.layers import linear
from tensorbroker._models.aten.table import Value, op
from tensorbroker._models.shared import functions as tb

States = Sequence[Value]


def _gates(x: Value, count: int) -> tuple[Value, ...]:
    return tb.unstack(tb.reshape(x, (x.shape[0], count, x.shape[1] // count)), axis=1)


def _lstm(given: Value, kept: Value, states: States) -> States:
    enter, forget, candidate, leave = _gates(given + kept, 4)
    memory = tb.nn.sigmoid(forget) * states[1] + tb.nn.sigmoid(enter) * tb.tanh(candidate)
    return tb.nn.sigmoid(leave) * tb.tanh(memory), memory


def _gru(given: Value, kept: Value, states: States) -> States:
    new, old = _gates(given, 3), _gates(kept, 3)
    reset, update = tb.nn.sigmoid(new[0] + old[0]), tb.nn.sigmoid(new[1] + old[1])
    return [(1 - update) * tb.tanh(new[2] + reset * old[2]) + update * states[0]]


# From the products of a step's input and of the hidden state, and all the states: the new states.
_CELLS: dict[str, Callable[[Value, Value, States], States]] = {
    "gru": _gru,
    "lstm": _lstm,
    "rnn_relu": lambda given, kept, states: [tb.nn.relu(given + kept)],
    "rnn_tanh": lambda given, kept, states: [tb.tanh(given + kept)],
}


@op("recurrent", prefix="tensorbroker.")
def recurrent(
    kind: str, x: Value, initial: States, weights: States, has_biases: bool, ways: int, batch_first: bool
) -> list[Value]:
    """Each layer's each way has two matrices, perhaps two biases, and perhaps a matrix that projects its state."""
    x, each, finals = x.swapaxes(0, 1) if batch_first else x, len(weights) // initial[0].shape[0], []
    for first in range(0, initial[0].shape[0], ways):
        histories = []
        for way in range(ways):
            own = weights[(first + way) * each :][:each]
            biases, order = own[2:4] if has_biases else (None, None), slice(None, None, -1 if way else 1)
            states: States = [state[first + way] for state in initial]
            history = []
            for given in tb.unstack(linear(x, own[0], biases[0]))[order]:
                states = _CELLS[kind](given, linear(states[0], own[1], biases[1]), states)
                states = [states[0] @ own[-1].T, *states[1:]] if each % 2 else states
                history.append(states[0])
            histories.append(tb.stack(history[order]))
            finals.append(states)
        x = tb.concat(histories, axis=-1)
    return [x.swapaxes(0, 1) if batch_first else x, *map(tb.stack, zip(*finals))]


def _add_recurrent(kind: str) -> None:
    @op(f"{kind}.input", refuses=lambda given: "train=True" if given["train"] and given["dropout"] else None)
    def row(
        x: Value,
        initial: Any,
        weights: States,
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        both_ways: bool,
        batch_first: bool,
    ) -> list[Value]:
        states = initial if kind == "lstm" else [initial]
        return recurrent(kind, x, states, weights, has_biases, 1 + both_ways, batch_first)


for _kind in _CELLS:
    _add_recurrent(_kind)
