"""The JSON of a chat's or a completion's answer, whole or as events."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple

from msgspec.json import encode


class Part(NamedTuple):
    """Of one choice's text. `tokens` have their log-probabilities, and `offset` characters come before them."""

    number: int
    content: str
    finish_reason: str | None = None
    tokens: list[tuple[str, float]] | None = None
    offset: int = 0


class Form(ABC):
    ID: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, model: str) -> None:
        self._head = {"id": f"{self.ID}-{os.urandom(12).hex()}", "created": int(time.time()), "model": model}

    def whole(self, parts: Sequence[Part], usage: dict[str, Any]) -> dict[str, Any]:
        return self._head | {"object": self.WHOLE, "choices": list(map(self.choice, parts)), "usage": usage}

    def events(self, includes_usage: bool) -> "Events":
        return Events(self, self._head | {"object": self.CHUNK}, includes_usage)

    @abstractmethod
    def choice(self, part: Part) -> dict[str, Any]: ...

    @abstractmethod
    def chunks(self, part: Part) -> list[dict[str, Any]]: ...

    def opening(self, index: int) -> list[dict[str, Any]]:
        return []


class ChatForm(Form):
    ID, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def choice(self, part: Part) -> dict[str, Any]:
        return self._with(part, "message", {"role": "assistant", "content": part.content, "refusal": None})

    def chunks(self, part: Part) -> list[dict[str, Any]]:
        """As at OpenAI, the reason comes alone, since some clients read no text beside it."""
        chunks = [self._with(part._replace(finish_reason=None), "delta", {"content": part.content})]
        last = self._with(Part(part.number, "", part.finish_reason), "delta", {})
        return chunks * bool(part.content or part.tokens) + [last] * bool(part.finish_reason)

    def opening(self, index: int) -> list[dict[str, Any]]:
        return [self._with(Part(index, ""), "delta", {"role": "assistant", "content": ""})]

    def _with(self, part: Part, key: str, message: dict[str, Any]) -> dict[str, Any]:
        logprobs = None if part.tokens is None else {"content": [*map(_logprob, part.tokens)], "refusal": None}
        return {"index": part.number, key: message, "logprobs": logprobs, "finish_reason": part.finish_reason}


class CompletionForm(Form):
    ID, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def choice(self, part: Part) -> dict[str, Any]:
        logprobs = None
        if (tokens := part.tokens) is not None:
            logprobs = {
                "tokens": [token for token, _ in tokens],
                "token_logprobs": [logprob for _, logprob in tokens],
                "top_logprobs": [dict([pair]) for pair in tokens],
                "text_offset": [*accumulate([len(token) for token, _ in tokens], initial=part.offset)][:-1],
            }
        return {
            "index": part.number,
            "text": part.content,
            "logprobs": logprobs,
            "finish_reason": part.finish_reason,
        }

    def chunks(self, part: Part) -> list[dict[str, Any]]:
        return [self.choice(part)]


class Events:
    """Most events differ only in their text, so all that is around it is encoded once."""

    def __init__(self, form: Form, head: dict[str, Any], includes_usage: bool) -> None:
        self._form, self._includes_usage = form, includes_usage
        self._head = head | ({"usage": None} if includes_usage else {})
        self._frames: dict[int, list[bytes]] = {}

    def opening(self, index: int) -> bytes:
        # No name of a model can hold this character.
        self._frames[index] = self._encoded(self._form.chunks(Part(index, "\0"))).split(encode("\0"))
        return self._encoded(self._form.opening(index))

    def of(self, part: Part) -> bytes:
        if part.finish_reason is None and part.tokens is None:
            return encode(part.content).join(self._frames[part.number])
        return self._encoded(self._form.chunks(part))

    def closing(self, usage: dict[str, Any]) -> bytes:
        return event(self._head | {"choices": [], "usage": usage}) * self._includes_usage + b"data: [DONE]\n\n"

    def _encoded(self, choices: list[dict[str, Any]]) -> bytes:
        return b"".join([event(self._head | {"choices": [choice]}) for choice in choices])


def event(content: Any) -> bytes:
    return b"data: %b\n\n" % encode(content)


def _logprob(pair: tuple[str, float]) -> dict[str, Any]:
    """A token that is part of a character has no text of its own from which its bytes could be told."""
    token, logprob = pair
    content = None if "\N{REPLACEMENT CHARACTER}" in token else list(token.encode())
    return {"token": token, "logprob": logprob, "bytes": content, "top_logprobs": []}
