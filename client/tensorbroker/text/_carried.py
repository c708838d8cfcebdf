"""What a text model carries: its settings, which must suit the task, and its tokenizer, which is in the store."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from tensorbroker._models.model import Model
from tensorbroker._models.text import TOKENIZER, Task, TextSettings
from tensorbroker._programs.publishing import entry, stored_value
from tensorbroker.text._tokenizer import Tokenizer
from tensorbroker_protocol.cache import Cache
from tensorbroker_protocol.errors import Unsupported

T = TypeVar("T")

_LOAD = 'tb.transformers.load("hf://OWNER/REPO")'
_USES: dict[Task, str] = {
    "embed": "is for embeddings: use tb.text.embed",
    "rerank": "scores pairs of texts: use tb.text.rerank",
    "classify": "is a classifier: call it with its tokens",
    "generate": "generates text: use tb.text.chat or tb.text.complete",
    "other": "has a head for another task: call it with its tokens",
}
_EXAMPLES = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "generate": "HuggingFaceTB/SmolLM2-135M-Instruct",
}

_settings: WeakKeyDictionary[Model, TextSettings] = WeakKeyDictionary()
_in_use: WeakKeyDictionary[Model, Tokenizer] = WeakKeyDictionary()
# A server may look its model up for each request, and so get a new object. These are by digest and task.
_tokenizers: Cache[tuple[str, Task], Tokenizer] = Cache(4)
_loading: dict[int, threading.Lock] = {}  # by process, so that a forked child waits for no thread that it lacks


def settings_of(model: Any, task: Task, function: str) -> TextSettings:
    """It waits for nothing, so an event loop may call it."""
    if not isinstance(model, Model):
        raise TypeError(f"tb.text.{function} takes a model from tb.lookup or {_LOAD}, not {type(model).__name__}")
    if (settings := _settings.get(model)) is None:
        if (settings := model.text) is None or TOKENIZER not in model._weights:
            raise Unsupported(
                f"this model carries no tokenizer, so it cannot take texts. Load it with {_LOAD}, from a "
                "repository or a folder that has one, or else call the model with tokens of your own."
            )
        _settings[model] = settings
    if settings.task != task:
        raise Unsupported(
            f"this model {_USES[settings.task]}. tb.text.{function} needs one such as hf://{_EXAMPLES[task]}."
        )
    return settings


def has_tokenizer(model: Model) -> bool:
    """If not, `tokenizer_of` may wait for the pool."""
    return model in _in_use


def tokenizer_of(model: Model) -> Tokenizer:
    if (tokenizer := _in_use.get(model)) is None:
        with _loading.setdefault(os.getpid(), threading.Lock()):
            stored, task = model._weights[TOKENIZER], _settings[model].task
            if (tokenizer := _tokenizers.get(key := (entry((), stored).digest, task))) is None:
                content = stored_value(stored).tobytes()
                tokenizer = _tokenizers.put(key, Tokenizer(content, drops_breaks=task == "generate"))
            _in_use[model] = tokenizer
    return tokenizer


def within(seconds: float | None, work: Callable[[], T]) -> T:
    """For work that may wait where no timeout reaches, as for a tokenizer. Raises TimeoutError."""
    if seconds is None:
        return work()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor's thread would keep the process from ending while the pool does not answer.
    threading.Thread(target=run, name="tensorbroker texts", daemon=True).start()
    return outcome.result(min(seconds, threading.TIMEOUT_MAX))
