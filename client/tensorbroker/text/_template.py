"""From messages to a prompt, by the model's chat template. `_renderer.py` runs that, in a process with limits."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from tensorbroker._models.text import TextSettings
from tensorbroker.text._tokenizer import BREAK
from tensorbroker_protocol.errors import Error, Unsupported

_SECONDS = 2.0
_MEMORY_BYTES = 2**30
_REQUEST_BYTES = 2**27
_EXAMPLE = '{"role": "user", "content": "Hello"}'

# Both are by process, since a forked child must neither use its parent's nor wait for a thread that it lacks.
_renderers: dict[int, "_Renderer"] = {}
_locks: dict[int, threading.Lock] = {}


class Conversation:
    """Messages that have been checked and copied. Making one waits for nothing."""

    def __init__(self, settings: TextSettings, messages: Any, variables: Any, most: int) -> None:
        """`most`: the characters that a prompt may have."""
        if not settings.chat_template:
            raise Unsupported(
                "this model has no chat template, so it was not made for chat. Give tb.text.complete a plain "
                "prompt, or load a model whose repository has a template, such as one named Instruct."
            )
        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
            raise TypeError(f"messages are a list of dicts such as {_EXAMPLE}, not {type(messages).__name__}")
        if not messages:
            raise ValueError(f"a chat needs at least one message, such as {_EXAMPLE}")
        if not isinstance(variables, Mapping | None):
            raise TypeError(f"chat_template_kwargs is a dict, not {type(variables).__name__}")
        usual = {"add_generation_prompt": True, "tools": None, "documents": None, **settings.special_tokens}
        given = {**(variables or {}), "messages": [_checked(x, n) for n, x in enumerate(messages)]}
        try:
            self._request = json.dumps([settings.chat_template, usual, given, most]).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise TypeError(f"messages and chat_template_kwargs hold only what JSON can: {error}") from None
        if len(self._request) > _REQUEST_BYTES:
            raise ValueError(f"the messages take more than {_REQUEST_BYTES >> 20} MiB: shorten them")

    def rendered(self, special: Collection[str]) -> str | int:
        """The prompt, or only its length if it has too many characters.

        Where the caller's text spells one of the `special` tokens, that has a BREAK in it, and so stays text.
        """
        breaks = json.dumps({token: token[0] + BREAK + token[1:] for token in special if len(token) > 1}).encode()
        with _locks.setdefault(process := os.getpid(), threading.Lock()):
            # It is put back only after a whole exchange, so Ctrl-C leaves no answer for the next request.
            if (renderer := _renderers.pop(process, None)) is None or not renderer.is_alive():
                renderer = _Renderer()
            answer = renderer.ask(b"[%b,%b]" % (self._request, breaks))
            _renderers[process] = renderer
        if "problem" in answer:
            raise ValueError(f"the model's chat template {answer['problem']}")
        prompt: str | int = answer["text"] if "text" in answer else answer["length"]
        return prompt


class _Renderer:
    """It ends when this process does, since its socket then closes."""

    def __init__(self) -> None:
        if find_spec("jinja2") is None:
            raise ModuleNotFoundError(
                "No module named 'jinja2': tb.text.chat needs `pip install tensorbroker[text]`"
            )
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("_renderer.py"), str(_SECONDS), str(_MEMORY_BYTES)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join([str(path) for path in sys.path if path])},
                start_new_session=True,  # so that Ctrl-C at a terminal does not reach it
            )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: bytes) -> dict[str, Any]:
        try:
            self._connection.send_bytes(request)
            answer: dict[str, Any] = json.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            if (status := self.close()) == -signal.SIGPROF:
                raise ValueError(
                    f"the model's chat template takes more than {_SECONDS:g} s for these messages"
                ) from None
            raise Error(f"the process that renders chat templates ended, with status {status}") from None
        except BaseException:
            self.close()
            raise
        return answer

    def close(self) -> int:
        self._connection.close()
        self._process.kill()
        return self._process.wait()


@atexit.register
def _close() -> None:
    if (renderer := _renderers.pop(os.getpid(), None)) is not None:
        renderer.close()


def _checked(message: Any, number: int) -> dict[str, Any]:
    """Keys that hold None are left out, as in transformers, since templates expect that."""
    if not isinstance(message, Mapping):
        raise TypeError(f"message {number} is {message!r:.60}, and each must be a dict such as {_EXAMPLE}")
    checked = {key: value for key, value in message.items() if value is not None}
    if not (isinstance(role := checked.get("role"), str) and role):
        raise ValueError(
            f'message {number} needs a "role", such as "system", "user" or "assistant", not {role!r:.60}'
        )
    if isinstance(content := checked.get("content"), list | tuple):
        checked["content"] = "".join([_text_of(part, number) for part in content])
    elif content is None and "tool_calls" not in checked:
        raise ValueError(f'message {number} has no "content"')
    elif not isinstance(content, str | None):
        raise TypeError(
            f'the "content" of message {number} is a string or a list of text parts, not {content!r:.60}'
        )
    return checked


def _text_of(part: Any, number: int) -> str:
    if not (isinstance(part, Mapping) and part.get("type") == "text" and isinstance(text := part.get("text"), str)):
        raise ValueError(
            f'message {number} has the part {part!r:.60}, and this model takes only {{"type": "text", "text": ...}}'
        )
    return text
