"""`embed` and `rerank`. Texts go in chunks, and one chunk is tokenised while the worker computes the one before.

Nothing is padded: a call holds a chunk's texts of one length, and the worker packs all calls that wait.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from tensorbroker._graph.nodes import Node
from tensorbroker._models.model import Model
from tensorbroker._session.read_ahead import ReadAhead
from tensorbroker._tensor.storage import node_to_read
from tensorbroker.text._carried import has_tokenizer, tokenizer_of, within
from tensorbroker.text._encoder import encoder_of
from tensorbroker.text._inputs import Inputs, Text, chosen_prompt
from tensorbroker.text._tokenizer import Tokens
from tensorbroker_protocol.errors import Timeout
from tensorbroker_protocol.host.values import named, parse_positive
from tensorbroker_protocol.ops.dtypes import Array

_CHUNK_TEXTS, _CHUNK_CHARACTERS = 2**10, 2**17
_CALL_TOKENS = 2**11  # so that a batch has room for other clients' calls
_CALLS_PER_TURN = 16  # of an event loop
_SHORT_CHARACTERS = 2**11  # which are tokenised in about the time that it takes to ask a thread
_SHORT_TEXTS = 16
_MEANS = {"mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"}  # the poolings that give zeros for no tokens


@dataclass
class Usage:
    """The tokens that a model has read, special ones and prompts included, and those that it has generated.

    A stream of text has one. `embed` and `rerank` add to one that they are given as `usage=`.
    """

    prompt_tokens: int = 0
    completion_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


def embed(
    model: Model,
    texts: str | Iterable[Text],
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    timeout: float | None = None,
    usage: Usage | None = None,
) -> Array:
    """A row of float32 for each text, in order, or one vector for a single string.

    The pooling, normalisation and maximum length are the model's own. Each text follows the `prompt`, or the
    model's prompt with that `prompt_name`, or else its default one. `timeout` is in seconds, for all the texts.

    A text may also be a list of token ids. It is taken as it is, with any special tokens and prompt in it already.
    """
    return _Job(model, None, texts, prompt_name, prompt, timeout, usage).run()


async def embed_async(
    model: Model,
    texts: str | Iterable[Text],
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    timeout: float | None = None,
    usage: Usage | None = None,
) -> Array:
    """Like `embed`, without blocking the event loop."""
    return await _Job(model, None, texts, prompt_name, prompt, timeout, usage).run_async()


def rerank(
    model: Model,
    query: str,
    texts: str | Iterable[str],
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    timeout: float | None = None,
    usage: Usage | None = None,
) -> Array:
    """A score of float32 for each text, in the texts' order, or one for a single string. Higher is a better match.

    A prompt goes before the query. The other options are as in `embed`.
    """
    return _Job(model, _checked_query(query), texts, prompt_name, prompt, timeout, usage).run()


async def rerank_async(
    model: Model,
    query: str,
    texts: str | Iterable[str],
    *,
    prompt_name: str | None = None,
    prompt: str | None = None,
    timeout: float | None = None,
    usage: Usage | None = None,
) -> Array:
    """Like `rerank`, without blocking the event loop."""
    return await _Job(model, _checked_query(query), texts, prompt_name, prompt, timeout, usage).run_async()


class _Chunk(NamedTuple):
    first: int  # the number of its first text
    texts: list[Text]


class _Call(NamedTuple):
    rows: list[int]  # of the result
    arrays: list[Array]


_Started = tuple[list[int], Node]  # rows of the result, and their values


class _Job:
    def __init__(
        self,
        model: Model,
        query: str | None,
        texts: Any,
        prompt_name: str | None,
        prompt: str | None,
        timeout: float | None,
        usage: Usage | None,
    ) -> None:
        self._model, self._encoder = model, encoder_of(model, "embed" if query is None else "rerank")
        self._query, self._prompt = query, chosen_prompt(self._encoder.settings, prompt, prompt_name)
        self._timeout = None if timeout is None else named("timeout", parse_positive, timeout)
        self._end = monotonic() + (self._timeout or inf)
        if isinstance(texts, bytes | bytearray | Mapping) or not isinstance(texts, Iterable):
            raise TypeError(f"texts are a string or an iterable of strings, not {type(texts).__name__}")
        if not isinstance(usage, Usage | None):
            raise TypeError(f"usage is a tb.text.Usage, not {type(usage).__name__}")
        self._is_single, self._usage = isinstance(texts, str), usage
        self._texts: Iterable[Any] = [texts] if self._is_single else texts
        self._inputs: Inputs | None = None
        self._count = self._tokens = 0
        self._result: Array | None = None

    def run(self) -> Array:
        earlier, reads = list[_Started](), ReadAhead(self._encoder.session)
        try:
            for chunk in self._chunks():
                calls = self._at_once(chunk)
                # A lone call is only recorded. Others, like tokenising, may wait where no timeout reaches.
                if calls is not None and len(calls) == 1 and not earlier:
                    started = self._start(reads, chunk, calls)
                else:
                    started = within(self._left(), partial(self._start, reads, chunk, calls))
                reads.ask([node for _, node in started], self._left())
                self._read(reads, earlier)
                earlier = started
            self._read(reads, earlier)
        except TimeoutError as error:
            raise self._explained(error) from None
        finally:
            reads.close()
        return self._finish()

    async def run_async(self) -> Array:
        import asyncio  # it is slow to import, and whoever awaits this has it already

        reads: list[tuple[list[int], Any]] = []
        try:
            for chunk in self._chunks():
                if (calls := self._at_once(chunk)) is None:
                    preparing = self._encoder.session.on_thread(partial(self._prepare, chunk))
                    calls = await asyncio.wait_for(preparing, self._left())
                earlier = len(reads)
                for number, (rows, arrays) in enumerate(calls, 1):
                    result = self._encoder.call(self._model, arrays)
                    read = result.numpy_async(timeout=self._left(), writeable=False)
                    reads.append((rows, asyncio.create_task(read)))
                    if number % _CALLS_PER_TURN == 0:
                        await asyncio.sleep(0)
                await self._read_async(reads, earlier)
            await self._read_async(reads, len(reads))
        except TimeoutError as error:
            raise self._explained(error) from None
        finally:
            for _, read in reads:
                read.cancel()
        return self._finish()

    def _chunks(self) -> Iterator[_Chunk]:
        """With no texts there is one all the same, since only its result tells the shape of a row."""
        texts, characters = list[Text](), 0
        beside = len(self._prompt) + len(self._query or "")
        # A longer text is cut, but until then it is kept, and so must end its chunk.
        for text in self._texts:
            if not (isinstance(text, str) or (self._query is None and _are_ids(text))):
                raise TypeError(f"text {self._count} is {text!r:.60}, and each must be a string")
            texts.append(text)
            self._count += 1
            # The worker has nothing to do until the first chunk comes.
            room = _CHUNK_CHARACTERS // 2 if len(texts) == self._count else _CHUNK_CHARACTERS
            if (characters := characters + beside + len(text)) >= room or len(texts) == _CHUNK_TEXTS:
                yield _Chunk(self._count - len(texts), texts)
                texts, characters = [], 0
        if texts or not self._count:
            yield _Chunk(self._count - len(texts), texts or ["a"])

    def _at_once(self, chunk: _Chunk) -> list[_Call] | None:
        """The calls of a short first chunk, if making them takes neither a wait nor a trace."""
        characters = len(self._prompt) + len(self._query or "") + sum(map(len, chunk.texts))
        is_short = not chunk.first and len(chunk.texts) <= _SHORT_TEXTS and characters <= _SHORT_CHARACTERS
        if not is_short or not has_tokenizer(self._model):
            return None
        calls, tokens = self._calls(chunk)
        if not all(self._encoder.is_traced(self._model, call.arrays) for call in calls):
            return None
        self._tokens += tokens
        return calls

    def _prepare(self, chunk: _Chunk) -> list[_Call]:
        calls, tokens = self._calls(chunk)
        self._tokens += tokens
        for call in calls:
            if not self._encoder.is_traced(self._model, call.arrays):
                self._encoder.trace(self._model, call.arrays)
        return calls

    def _calls(self, chunk: _Chunk) -> tuple[list[_Call], int]:
        """With the number of their tokens."""
        encoder, settings = self._encoder, self._encoder.settings
        inputs = self._inputs = self._inputs or Inputs(
            tokenizer_of(self._model), settings, self._prompt, self._query
        )
        by_length: dict[int, tuple[list[int], list[Tokens]]] = defaultdict(lambda: ([], []))
        for row, tokens in enumerate(inputs.tokens(chunk.texts, chunk.first), chunk.first):
            rows, texts = by_length[len(tokens.ids)]
            rows.append(row)
            texts.append(tokens)
        if 0 in by_length and not (settings.pooling and _MEANS.issuperset(settings.pooling)):
            raise ValueError(
                f"text {by_length[0][0][0]} has no tokens, and this model has no answer for that: leave it out"
            )
        calls = [
            _Call(rows[start : start + step], encoder.arrays(texts[start : start + step], inputs.unpooled))
            for length, (rows, texts) in by_length.items()
            for step in [max(1, _CALL_TOKENS // max(1, length))]
            for start in range(0, len(rows), step)
        ]
        return calls, sum([length * len(rows) for length, (rows, _) in by_length.items()])

    def _start(self, reads: ReadAhead, chunk: _Chunk, calls: list[_Call] | None) -> list[_Started]:
        return [
            (rows, reads.hold(node_to_read(self._encoder.call(self._model, arrays))))
            for rows, arrays in calls or self._prepare(chunk)
        ]

    def _read(self, reads: ReadAhead, started: list[_Started]) -> None:
        for rows, node in started:
            self._store(rows, reads.take(node, self._left()))

    async def _read_async(self, reads: list[tuple[list[int], Any]], count: int) -> None:
        for _ in range(count):
            rows, read = reads.pop(0)
            self._store(rows, await read)

    def _store(self, rows: list[int], values: Array) -> None:
        if self._result is None:
            self._result = np.empty((0, *values.shape[1:]), values.dtype)
        if rows[-1] >= len(self._result):
            # In place, so that a generator's embeddings are never held twice.
            self._result.resize((max(1, self._count), *values.shape[1:]), refcheck=False)
        self._result[rows] = values

    def _finish(self) -> Array:
        assert self._result is not None
        if self._usage is not None and self._count:
            self._usage.prompt_tokens += self._tokens
        result: Array = self._result[0] if self._is_single else self._result if self._count else self._result[:0]
        return result

    def _left(self) -> float | None:
        if self._timeout is None:
            return None
        if (left := self._end - monotonic()) <= 0:
            raise self._explained(TimeoutError())
        return left

    def _explained(self, error: TimeoutError) -> TimeoutError:
        """Without a timeout of this call's own, it was the client's."""
        if self._timeout is None:
            return error
        return Timeout(f"the texts were not all done within {self._timeout:g} s. Allow a longer timeout.")


def _are_ids(text: Any) -> bool:
    return isinstance(text, list) and all(type(token) is int for token in text)


def _checked_query(query: Any) -> str:
    if not isinstance(query, str):
        raise TypeError(f"the query is one string, not {type(query).__name__}")
    return query
