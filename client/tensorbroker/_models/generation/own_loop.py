"""The loop of an ONNX decoder that a worker cannot generate from: ordinary calls, with `present` passed back."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorbroker._models.generation.options import Options
from tensorbroker._models.narrow import held_as
from tensorbroker._tensor import scopes
from tensorbroker_protocol.errors import Timeout, Unsupported
from tensorbroker_protocol.ops.dtypes import Array
from tensorbroker_protocol.sampling import NO_TOKEN, NO_TOKEN_REASON, draw, keys_of

if TYPE_CHECKING:
    from tensorbroker._models.graph import Port
    from tensorbroker._models.model import Model

_PAST, _PRESENT = "past_key_values.", "present."


def has_past(model: "Model") -> bool:
    """Does it take a past that starts empty, and give the present of each?"""
    pasts, outputs = _pasts(model), {port.name for port in model.outputs}
    return bool(pasts) and all(_empty_shape(port) and _present(port) in outputs for port in pasts)


class OwnLoop:
    def __init__(
        self,
        model: "Model",
        prompt: list[int],
        generated: list[int],
        most: int,
        ends: Sequence[int],
        options: Options,
    ) -> None:
        self._model, self._most, self._ends, self._options = model, most, ends, options
        self._text, self._seen = prompt + generated, 0
        self._repeated, self._counts = set(self._text), Counter(generated)
        self._past: dict[str, Any] = {
            port.name: np.zeros(_empty_shape(port) or (), _dtype(port, "float32")) for port in _pasts(model)
        }
        self.is_over = len(self._text) >= most

    def step(self) -> tuple[int, float]:
        """The next token, and its log-probability."""
        sampling, logits = self._options.sampling, self._next_logits()
        tokens, biases, penalties, charges = sampling.adjustments(self._repeated, self._counts)
        adjusted = logits.copy()
        with np.errstate(all="ignore"):
            biased = logits[tokens] + biases
            adjusted[tokens] = np.where(biased < 0, biased * penalties, biased / penalties) - charges
        token = draw(adjusted, sampling.filters(), keys_of([sampling.seed], [len(self._text)])[0])
        if token == NO_TOKEN:
            raise ValueError(NO_TOKEN_REASON)
        self._text.append(token)
        self._repeated.add(token)
        self._counts[token] += 1
        self.is_over = token in self._ends or len(self._text) >= self._most
        shifted = logits - logits.max()
        return token, float(shifted[token] - np.log(np.exp(shifted).sum(dtype="float64")))

    def _next_logits(self) -> Array:
        model, deadline, seen, total = self._model, self._options.deadline, self._seen, len(self._text)
        deadline.slice()  # which raises once the time is up
        values = {
            "input_ids": [self._text[seen:]],
            "attention_mask": np.ones((1, total), bool),
            "position_ids": np.arange(seen, total)[None],
            "cache_position": np.arange(seen, total),
        }
        switches = {"use_cache_branch": seen > 0, "num_logits_to_keep": 1}
        values |= {
            x.name: np.full([1] * len(x.shape or ()), switches[x.name]) for x in model.inputs if x.name in switches
        }
        inputs = {x.name: np.asarray(values[x.name], _dtype(x, "int64")) for x in model.inputs if x.name in values}
        outputs = dict(zip([port.name for port in model.outputs], model(inputs | self._past)))
        self._past, self._seen = {port.name: outputs[_present(port)] for port in _pasts(model)}, total
        scopes.exempt(self._past.values())
        if (logits := outputs["logits"]).ndim != 3 or not logits.size:
            raise Unsupported("this model cannot generate: its logits lack the axes batch, position and token")
        try:
            last: Array = logits[0, -1].astype("float32").numpy(timeout=deadline.left())
        except Timeout as error:
            raise error if deadline.seconds is None else deadline.timeout() from None
        return last


def _pasts(model: "Model") -> list["Port"]:
    return [port for port in model.inputs if port.name.startswith(_PAST)]


def _present(port: "Port") -> str:
    return _PRESENT + port.name.removeprefix(_PAST)


def _empty_shape(port: "Port") -> list[int] | None:
    """The first axis is the batch's. None unless exactly one other can vary."""
    shape = [size if type(size) is int else int(not axis) for axis, size in enumerate(port.shape or ())]
    return shape if shape.count(0) == 1 else None


def _dtype(port: "Port", usual: str) -> str:
    return held_as(port.dtype or usual)
