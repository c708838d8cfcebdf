"""Streams of tokens from a decoder. The worker runs the loop, and each step serves the streams of all clients."""

import contextlib
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from tensorbroker._client import session_for
from tensorbroker._graph import tracing
from tensorbroker._models.generation.options import Options, checked_options, checked_prompt
from tensorbroker._models.generation.own_loop import OwnLoop, has_past
from tensorbroker._session.fallbacks import warn_of_fallback
from tensorbroker._session.streams import Stream
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.messages import compute

if TYPE_CHECKING:
    from tensorbroker._models.model import Model

_own_loops: WeakSet["Model"] = WeakSet()  # the decoders that a worker cannot generate from
_tracing: dict[int, threading.Lock] = {}  # by process, so that a forked child waits for no thread that it lacks


class Token(NamedTuple):
    """`logprob` is by the model's own logits, before any bias, penalty, temperature or filter."""

    id: int
    logprob: float


def generate(
    model: "Model",
    prompt_ids: Any,
    max_new_tokens: int | None = 64,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    logit_bias: Mapping[int, float] | None = None,
    seed: int | None = None,
    eos_token_id: int | Iterable[int] | None = None,
    timeout: float | None = None,
    logprobs: bool = False,
) -> Generator[Any, None, None]:
    """The ids of the tokens that follow a prompt, each as soon as it is known. With `logprobs`, (id, logprob).

    Logits first take the `logit_bias` and the penalties. At temperature 0 the likeliest token is then taken.
    Otherwise one is drawn from the `top_k` likeliest; of those, from the fewest that are together as likely as
    `top_p`; and of those, from the ones that are at least `min_p` times as likely as the first.

    The stream ends after an `eos_token_id`, which are the model's own by default, after `max_new_tokens`, or at the
    end of the model's context. `timeout` is in seconds, for all of it. Closing or dropping it stops its work.
    """
    options = checked_options(locals())
    generation = Generation(model, prompt_ids, options)
    generation.trace()
    return generation.tokens()


def generate_async(
    model: "Model",
    prompt_ids: Any,
    max_new_tokens: int | None = 64,
    *,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    logit_bias: Mapping[int, float] | None = None,
    seed: int | None = None,
    eos_token_id: int | Iterable[int] | None = None,
    timeout: float | None = None,
    logprobs: bool = False,
) -> AsyncGenerator[Any, None]:
    """Like `generate`, for `async for`. It never blocks the event loop."""
    options = checked_options(locals())
    return Generation(model, prompt_ids, options).tokens_async()


def trace_ahead(model: "Model") -> None:
    """Spare a decoder's first text the time that tracing takes. Whatever is wrong is for a stream to report."""
    if model._decoder.refusal is None and tracing.current() is None:
        with contextlib.suppress(Exception):
            model._decoder.bound()


class Generation:
    """One prompt's tokens. Making it waits for nothing, so an event loop may."""

    def __init__(self, model: "Model", prompt_ids: Any, options: Options) -> None:
        from tensorbroker._models.model import Model

        if not isinstance(model, Model):
            loaders = "tb.lookup, tb.transformers.load or tb.onnx.load"
            raise TypeError(f"tokens come from a model that {loaders} gives, not {type(model).__name__}")
        self._model, self._decoder, self._session = model, model._decoder, session_for(model._device)
        if self._decoder.refusal is not None:
            raise Unsupported(self._decoder.refusal)
        self._prompt, self._options = checked_prompt(prompt_ids), options
        self.ends = self._decoder.ends if options.ends is None else options.ends
        self._check_limits()
        if not self._needs_trace():
            self.trace()

    def trace(self) -> None:
        """The first of a model may take seconds. An ONNX file's limits are known only from then on."""
        if self._model not in _own_loops:
            # Streams that start together make one trace.
            lock = _tracing.setdefault(os.getpid(), threading.Lock()) if self._needs_trace() else None
            try:
                with lock or contextlib.nullcontext():
                    self._decoder.bound()
            except Unsupported as error:
                self._fall_back(error)
        self._check_limits()

    def tokens(self) -> Generator[Any, None, None]:
        streams, ids = self._session.streams_for_one(), list[int]()
        if (stream := self._stream(streams.new)) is not None:
            try:
                while stream.taken < len(ids := stream.ids) or streams.wait(stream):
                    yield _token(stream, streams.take(stream))
                return
            except Unsupported as error:
                self._fall_back(error)
            finally:
                streams.close(stream)
        loop = self._own_loop(ids)
        while not loop.is_over:
            yield self._step(loop)

    async def tokens_async(self) -> AsyncGenerator[Any, None]:
        session, deadline, ids = self._session, self._options.deadline, list[int]()
        if self._needs_trace():
            await session.on_thread(self.trace, deadline)
        streams = session.streams_for_one()
        if (stream := self._stream(streams.new)) is not None:
            try:
                while stream.taken < len(ids := stream.ids) or await streams.wait_async(stream):
                    yield _token(stream, streams.take(stream))
                return
            except Unsupported as error:
                self._fall_back(error)
            finally:
                streams.close(stream)
        loop = self._own_loop(ids)
        while not loop.is_over:
            yield await session.on_thread(lambda: self._step(loop), deadline)  # any step may need a trace

    def _needs_trace(self) -> bool:
        return not (self._decoder.is_traced or self._model in _own_loops)

    def _context(self) -> int:
        return min(self._decoder.context or compute.MAX_CONTEXT, compute.MAX_CONTEXT - 1)

    def _check_limits(self) -> None:
        if (length := len(self._prompt)) > (context := self._context()):
            raise ValueError(f"the prompt has {length} tokens, and the model's context has {context}: shorten it")
        if (vocabulary := self._decoder.vocabulary) is not None:
            biased = max([token for token, _ in self._options.sampling.logit_bias], default=0)
            for name, token in (("the prompt", int(self._prompt.max())), ("logit_bias", biased)):
                if token >= vocabulary:
                    raise IndexError(f"{name} holds {token}, and the model's vocabulary has {vocabulary} tokens")

    def _most(self) -> int:
        """Tokens, with the prompt. One that fills the context still has logits for one more."""
        length = len(self._prompt)
        return min(length + self._options.max_new_tokens, max(self._context(), length + 1))

    def _stream(self, new: Callable[..., Stream]) -> Stream | None:
        if self._model in _own_loops:
            return None
        (program, inputs, sizes), prompt, options = self._decoder.bound(), self._prompt, self._options
        text = (prompt.tobytes(), len(prompt), self._most(), 0, self.ends)
        opening = compute.Generate(0, 0, inputs, sizes, *text, options.sampling, options.logprobs)
        return new(program, opening, options.deadline)

    def _fall_back(self, error: Unsupported) -> None:
        if not has_past(self._model):
            raise error
        if self._model not in _own_loops:
            _own_loops.add(self._model)
            from tensorbroker._models.decoder import OWN_LOOP

            cause = str(error).removesuffix(OWN_LOOP).rstrip(". ")
            warn_of_fallback(
                f"this decoder's loop runs in the client, which is far slower. On the worker, {cause}."
            )

    def _own_loop(self, generated: list[int]) -> OwnLoop:
        return OwnLoop(self._model, self._prompt.tolist(), generated, self._most(), self.ends, self._options)

    def _step(self, loop: OwnLoop) -> Any:
        token, logprob = loop.step()
        return Token(token, logprob) if self._options.logprobs else token


def _token(stream: Stream, place: int) -> Any:
    return Token(stream.ids[place], stream.logprobs[place]) if stream.opening.logprobs else stream.ids[place]
