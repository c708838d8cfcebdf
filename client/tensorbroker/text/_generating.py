"""`chat` and `complete`: streams of text, made of the streams of tokens that `generate` gives."""

from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from tensorbroker._client import session_for
from tensorbroker._models.generation import Generation, generate
from tensorbroker._models.generation.options import checked_options, checked_prompt
from tensorbroker._models.model import Model
from tensorbroker.text._carried import has_tokenizer, settings_of, tokenizer_of, within
from tensorbroker.text._encoding import Usage
from tensorbroker.text._inputs import check_unicode
from tensorbroker.text._pieces import Detokenizer, Stops
from tensorbroker.text._template import Conversation
from tensorbroker_protocol.messages.compute import MAX_CONTEXT

Messages = Sequence[Mapping[str, Any]]
Stop = str | Iterable[str] | None
FinishReason = Literal["stop", "length"]

# Tokenising takes hundreds of bytes for each character, so a text that cannot fit is refused by its characters.
_CHARACTERS_PER_TOKEN, _ALWAYS_TOKENISED = 16, 2**20


class Logprob(NamedTuple):
    id: int
    token: str
    logprob: float


def chat(
    model: Model,
    messages: Messages,
    max_new_tokens: int | None = 64,
    *,
    stop: Stop = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    split_special_tokens: bool = True,
    **options: Any,
) -> "TextStream":
    """The assistant's next message, in pieces of text. `messages` are dicts with a "role" and a "content".

    The text ends before the first `stop` string. `chat_template_kwargs` are further variables for the model's
    template, such as `enable_thinking`. A special token that these or the messages spell out stays text, unless
    `split_special_tokens` is False. The other options are those of `tb.generate`.
    """
    answer = _Answer(model, "chat", max_new_tokens, stop, options)
    return TextStream(answer.to(messages, chat_template_kwargs, split_special_tokens))


def chat_async(
    model: Model,
    messages: Messages,
    max_new_tokens: int | None = 64,
    *,
    stop: Stop = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    split_special_tokens: bool = True,
    **options: Any,
) -> "AsyncTextStream":
    """Like `chat`, for `async for`. It never blocks the event loop."""
    answer = _Answer(model, "chat", max_new_tokens, stop, options)
    return AsyncTextStream(answer.to(messages, chat_template_kwargs, split_special_tokens))


def complete(
    model: Model, prompt: str | Sequence[int], max_new_tokens: int | None = 64, *, stop: Stop = None, **options: Any
) -> "TextStream":
    """The text that follows a prompt, which is text or token ids, with no template. The options are `chat`'s."""
    return TextStream(_Answer(model, "complete", max_new_tokens, stop, options).after(prompt))


def complete_async(
    model: Model, prompt: str | Sequence[int], max_new_tokens: int | None = 64, *, stop: Stop = None, **options: Any
) -> "AsyncTextStream":
    """Like `complete`, for `async for`. It never blocks the event loop."""
    return AsyncTextStream(_Answer(model, "complete", max_new_tokens, stop, options).after(prompt))


class _Report:
    def __init__(self, answer: "_Answer") -> None:
        self._answer = answer

    @property
    def finish_reason(self) -> FinishReason | None:
        """None until the text is whole. "stop": by an end token or a stop string. "length": by a limit."""
        return self._answer.finish_reason

    @property
    def usage(self) -> Usage:
        """The tokens of the prompt, and those generated so far, with the one that ended the text."""
        return self._answer.usage

    @property
    def logprobs(self) -> list[Logprob]:
        """With `logprobs=True`, one for each token so far."""
        return self._answer.logprobs


class TextStream(_Report):
    """Pieces of text, none of them empty. Closing or dropping it stops its work."""

    def __init__(self, answer: "_Answer") -> None:
        super().__init__(answer)
        deadline = answer.options.deadline
        try:
            within(None if has_tokenizer(answer.model) else deadline.left(), partial(tokenizer_of, answer.model))
        except TimeoutError as error:
            raise error if deadline.seconds is None else deadline.timeout() from None
        self._pieces = answer.pieces(answer.prepare())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()


class AsyncTextStream(_Report):
    """Pieces of text, none of them empty. Closing, cancelling or dropping it stops its work."""

    def __init__(self, answer: "_Answer") -> None:
        super().__init__(answer)
        self._pieces = answer.pieces_async()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        return await anext(self._pieces)

    async def aclose(self) -> None:
        await self._pieces.aclose()


class _Answer:
    """It does not refer to its stream, so dropping that ends the work at once, and not at a collection."""

    def __init__(self, model: Model, function: str, count: int | None, stop: Stop, options: dict[str, Any]) -> None:
        self.model, self._settings = model, settings_of(model, "generate", function)
        defaults = generate.__kwdefaults__ or {}
        for name in options.keys() - defaults.keys():
            raise TypeError(
                f"tb.text.{function} has no option {name!r}. It takes max_new_tokens, stop, {', '.join(defaults)}."
            )
        self.options = checked_options({**defaults, **options, "max_new_tokens": count})
        self.finish_reason: FinishReason | None = None
        self.usage, self.logprobs = Usage(), list[Logprob]()
        self._stops = Stops(_checked_stops(stop))
        self._context = self._settings.max_length or MAX_CONTEXT
        self._most_characters = max(_ALWAYS_TOKENISED, _CHARACTERS_PER_TOKEN * self._context)

    def to(self, messages: Messages, variables: Mapping[str, Any] | None, splits_special: bool) -> Self:
        self._splits_special = splits_special
        self._prompt: Any = Conversation(self._settings, messages, variables, self._most_characters)
        return self

    def after(self, prompt: Any) -> Self:
        if isinstance(prompt, bytes | Mapping | None):
            raise TypeError(f"a prompt is a string or token ids, not {type(prompt).__name__}")
        self._prompt = prompt if isinstance(prompt, str) else checked_prompt(prompt)
        return self

    def prepare(self) -> Generation:
        """It may wait for the tokenizer, the template and a trace."""
        self._tokenizer, prompt = tokenizer_of(self.model), self._prompt
        if is_chat := isinstance(prompt, Conversation):
            prompt = prompt.rendered(self._tokenizer.special.values() if self._splits_special else ())
        if isinstance(prompt, str | int):
            prompt = self._ids(prompt, is_chat)
        generation = Generation(self.model, prompt, self.options)
        generation.trace()
        self.usage.prompt_tokens, self._ends = len(prompt), generation.ends
        self._detokenizer = Detokenizer(self._tokenizer, continues=not is_chat)
        return generation

    def pieces(self, generation: Generation) -> Generator[str, None, None]:
        with closing(generation.tokens()) as tokens:
            piece = ""
            for token in tokens:
                piece = self._add(token)
                if self.finish_reason is not None:
                    break
                if piece:
                    yield piece
        if piece := self._finish(piece):
            yield piece

    async def pieces_async(self) -> AsyncGenerator[str, None]:
        generation = await session_for(self.model._device).on_thread(self.prepare, self.options.deadline)
        async with aclosing(generation.tokens_async()) as tokens:
            piece = ""
            async for token in tokens:
                piece = self._add(token)
                if self.finish_reason is not None:
                    break
                if piece:
                    yield piece
        if piece := self._finish(piece):
            yield piece

    def _ids(self, text: str | int, is_chat: bool) -> list[int]:
        if isinstance(text, int) or len(text) > self._most_characters:
            length = text if isinstance(text, int) else len(text)
            raise ValueError(
                f"the prompt has {length} characters, and the model's context {self._context} tokens: shorten it"
            )
        check_unicode(text, "the prompt")
        (ids,) = self._tokenizer.ids([text])
        return ids if is_chat else self._tokenizer.joined(ids).ids  # a template writes the special tokens itself

    def _add(self, token: Any) -> str:
        self.usage.completion_tokens += 1
        if self.options.logprobs:
            token, logprob = token
            self.logprobs.append(Logprob(token, self._tokenizer.text([token]), logprob))
        if token in self._ends:
            self.finish_reason = "stop"
            return ""
        piece = self._stops.add(self._detokenizer.add(token))
        if self._stops.found:
            self.finish_reason = "stop"
        return piece

    def _finish(self, last: str) -> str:
        """What remains to be given. `last` is the last token's piece, which only a stop string has kept back."""
        stops = self._stops
        piece = last if stops.found else stops.add(self._detokenizer.rest()) + stops.held
        self.finish_reason = "stop" if stops.found else self.finish_reason or "length"
        return piece


def _checked_stops(stop: Any) -> list[str]:
    if isinstance(stop, bytes) or not isinstance(stop, Iterable | None):
        raise TypeError(f"stop is a string or a list of strings, not {type(stop).__name__}")
    strings = [stop] if isinstance(stop, str) else [] if stop is None else list(stop)
    for string in strings:
        if not isinstance(string, str):
            raise TypeError(f"stop holds {string!r:.60}, and each must be a string. Tokens go in eos_token_id.")
        if not string:
            raise ValueError("a stop string cannot be empty")
    return strings
