"""A text model made ready for use: its tokenizer, and one program from tokens to embeddings or scores."""

import os
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tensorbroker._client import session_for
from tensorbroker._models.model import Model
from tensorbroker._models.text import TOKENIZER, Task, TextSettings
from tensorbroker._programs.compiled import Compiled
from tensorbroker._programs.publishing import entry, stored_value
from tensorbroker._programs.traces import Traces
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _namespace as xp
from tensorbroker.text import _head
from tensorbroker.text._tokenizer import Tokenizer, Tokens
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Array

_LOAD = 'tb.transformers.load("hf://OWNER/REPO")'
_USES: dict[Task, str] = {
    "embed": "is for embeddings: use tb.text.embed",
    "rerank": "scores pairs of texts: use tb.text.rerank",
    "classify": "is a classifier: call it with its tokens",
    "generate": "generates text",
    "other": "has a head for another task: call it with its tokens",
}
_EXAMPLES = {"embed": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}

_encoders: WeakKeyDictionary[Model, "Encoder"] = WeakKeyDictionary()
# A server may look its model up for each request, and so get a new object. These are by digest and by version.
_tokenizers: Cache[str, Tokenizer] = Cache(4)
_traces: Cache[str, Traces] = Cache(16)
_loading: dict[int, threading.Lock] = {}  # by process, so that a forked child waits for no thread that it lacks


def encoder_of(model: Any, task: Task) -> "Encoder":
    """It waits for nothing, so an event loop may call it."""
    if not isinstance(model, Model):
        raise TypeError(f"tb.text.{task} takes a model from tb.lookup or {_LOAD}, not {type(model).__name__}")
    if (encoder := _encoders.get(model)) is None:
        if model.text is None or TOKENIZER not in model._weights:
            raise Unsupported(
                f"this model carries no tokenizer, so it cannot take texts. Load it with {_LOAD}, from a "
                "repository or a folder that has one, or else call the model with tokens of your own."
            )
        encoder = _encoders.setdefault(model, Encoder(model, model.text))
    if encoder.settings.task != task:
        raise Unsupported(
            f"this model {_USES[encoder.settings.task]}. tb.text.{task} needs one such as hf://{_EXAMPLES[task]}."
        )
    return encoder


class Encoder:
    """It lasts as long as its model, so it must not refer to that."""

    def __init__(self, model: Model, settings: TextSettings) -> None:
        self.settings, self.session = settings, session_for(model._device)
        self.tokenizer: Tokenizer | None = None
        self._stored = model._weights[TOKENIZER]
        self._dtypes = {port.name: port.dtype for port in model.inputs}
        version, precision = model.version, model._blueprint.graph.precision
        # Its sizes are symbols from the first call on, so every process has the same program, and their calls pack.
        traces = _traces.get(version) or _traces.put(version, Traces([("texts", "length")] * 3))
        self._compiled = Compiled(traces, True, precision, self.session, [*model._weights.values()])

    def load_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            with _loading.setdefault(os.getpid(), threading.Lock()):
                digest = entry((), self._stored).digest
                known = _tokenizers.get(digest)
                self.tokenizer = known or _tokenizers.put(digest, Tokenizer(stored_value(self._stored).tobytes()))
        return self.tokenizer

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
            return _head.scores(settings, outputs)
        return _head.embeddings(settings, model._weights, outputs, rest[0] if rest else None)
