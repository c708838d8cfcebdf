"""A text model made ready for use: one program from tokens to embeddings or scores."""

from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tensorbroker._client import session_for
from tensorbroker._models.model import Model
from tensorbroker._models.shared.selections import selected_early
from tensorbroker._models.text import Task, TextSettings
from tensorbroker._programs.compiled import Compiled
from tensorbroker._programs.traces import Traces
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _namespace as xp
from tensorbroker.text import _head
from tensorbroker.text._carried import settings_of
from tensorbroker.text._tokenizer import Tokens
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.ops.dtypes import Array

_encoders: WeakKeyDictionary[Model, "Encoder"] = WeakKeyDictionary()
# A server may look its model up for each request, and so get a new object. These are by version.
_traces: Cache[str, Traces] = Cache(16)


def encoder_of(model: Any, task: Task) -> "Encoder":
    """It waits for nothing, so an event loop may call it."""
    settings = settings_of(model, task, task)
    return _encoders.get(model) or _encoders.setdefault(model, Encoder(model, settings))


class Encoder:
    """It lasts as long as its model, so it must not refer to that."""

    def __init__(self, model: Model, settings: TextSettings) -> None:
        self.settings, self.session = settings, session_for(model._device)
        self._dtypes = {port.name: port.dtype for port in model.inputs}
        version, precision = model.version, model._blueprint.graph.precision
        # Its sizes are symbols from the first call on, so every process has the same program, and their calls pack.
        traces = _traces.get(version) or _traces.put(version, Traces([("texts", "length")] * 3))
        self._compiled = Compiled(traces, True, precision, self.session, [*model._weights.values()])

    def arrays(self, rows: Sequence[Tokens], unpooled: int) -> list[Array]:
        """A call's arguments, for texts of one length, whose first `unpooled` tokens are their prompt's."""
        if not rows[0].ids:
            # A model needs a token, so a text that has none is given one that is not pooled.
            rows, unpooled = [Tokens([0], [0])] * len(rows), 1
        arrays = [np.array([row.ids for row in rows], self._dtypes["input_ids"])]
        if "token_type_ids" in self._dtypes:
            arrays.append(np.array([row.types for row in rows], self._dtypes["token_type_ids"]))
        if unpooled and self.settings.pooling:
            arrays.append(pooled := np.ones(arrays[0].shape, bool))
            pooled[:, :unpooled] = False
        return arrays

    def is_traced(self, model: Model, arrays: list[Array]) -> bool:
        return self._compiled.is_traced(partial(self._run, model), arrays, {})

    def trace(self, model: Model, arrays: list[Array]) -> None:
        self._compiled.trace_ahead(partial(self._run, model), arrays, {})

    def call(self, model: Model, arrays: list[Array]) -> Tensor:
        result: Tensor = self._compiled.call(partial(self._run, model), arrays, {})
        return result

    def _run(self, model: Model, ids: Tensor, *others: Tensor) -> Tensor:
        given, rest, settings = {"input_ids": ids}, list(others), self.settings
        if "token_type_ids" in self._dtypes:
            given["token_type_ids"] = rest.pop(0)
        if "attention_mask" in self._dtypes:
            given["attention_mask"] = xp.ones_like(ids, dtype=self._dtypes["attention_mask"])
        outputs = model(**given)
        if isinstance(outputs, tuple):
            outputs = outputs[
                [port.name for port in model.outputs].index(settings.output) if settings.output else 0
            ]
        if settings.task == "rerank":
            result = _head.scores(settings, outputs)
        else:
            result = _head.embeddings(settings, model._weights, outputs, rest[0] if rest else None)
        return selected_early([result])[0]
