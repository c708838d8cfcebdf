"""Runs a request's texts side by side, and sends them whole or as server-sent events."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from tensorbroker import text
from tensorbroker.api._exchange import Exchange
from tensorbroker.api._forms import Form, Part

# A write costs several times what a token does. So under load a stream pauses after each, and what comes meanwhile
# goes in one event. All streams together then make no more writes than this, until their pauses reach the longest.
_WRITES_PER_SECOND = 4000
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.025


class Choice:
    """One text. It is generated at the worker's pace, however slowly its caller reads."""

    def __init__(
        self, index: int, pieces: text.AsyncTextStream, ends: frozenset[int], logprobs: bool, counts_prompt: bool
    ) -> None:
        self.index, self.usage, self.counts_prompt = index, pieces.usage, counts_prompt
        self.ready: list[str] = []
        self.is_whole = False
        self._pieces, self._ends, self._has_logprobs = pieces, ends, logprobs
        self._logprobs_taken = self._offset = 0

    async def run(self, on_piece: Callable[[], None], on_end: Callable[[], None]) -> None:
        async for piece in self._pieces:
            self.ready.append(piece)
            on_piece()
        self.is_whole = True
        on_end()

    def take(self) -> Part:
        """What has come since the last time. The token that ends a text is no part of it."""
        content, self.ready = "".join(self.ready), []
        reason = self._pieces.finish_reason if self.is_whole else None
        if not self._has_logprobs:
            return Part(self.index, content, reason)
        logprobs, offset = self._pieces.logprobs[self._logprobs_taken :], self._offset
        self._logprobs_taken += len(logprobs)
        tokens = [(x.token, x.logprob) for x in logprobs if x.id not in self._ends]
        self._offset += sum([len(token) for token, _ in tokens])
        return Part(self.index, content, reason, tokens, offset)


async def answer(exchange: Exchange, form: Form, choices: Sequence[Choice]) -> None:
    async with asyncio.TaskGroup() as group:
        for choice in choices:
            group.create_task(choice.run(_nothing, _nothing))
    await exchange.answer(form.whole([choice.take() for choice in choices], _usage(choices)))


async def stream(exchange: Exchange, form: Form, choices: Sequence[Choice], includes_usage: bool) -> None:
    bell, events = _Bell(), form.events(includes_usage)
    async with asyncio.TaskGroup() as group:
        for choice in choices:
            group.create_task(choice.run(bell.ring, bell.ring_at_once))
        # The status goes with the first text, so that a prompt which is refused gets a 400.
        while not all(choice.ready or choice.is_whole for choice in choices):
            await bell.wait(0)
        pending, going = [events.opening(choice.index) for choice in choices], choices
        while True:
            pending += [events.of(choice.take()) for choice in going if choice.ready or choice.is_whole]
            if not (going := [choice for choice in going if not choice.is_whole]):
                break
            await exchange.write(b"".join(pending))
            pending.clear()
            await bell.wait(min(exchange.queue.taken / _WRITES_PER_SECOND, _LONGEST_PAUSE))
    await exchange.write(b"".join([*pending, events.closing(_usage(choices))]), is_last=True)


class _Bell:
    """Tells a stream's writer of new text, though not before its pause is over. A text's end cuts that short."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._has_rung = self._is_urgent = False
        self._pause: asyncio.TimerHandle | None = None

    def ring(self) -> None:
        if not self._has_rung:
            self._has_rung = True
            self._wake()

    def ring_at_once(self) -> None:
        self._has_rung = self._is_urgent = True
        self._wake()

    async def wait(self, pause: float) -> None:
        if pause >= _SHORTEST_PAUSE:
            self._pause = self._loop.call_later(pause, self._end_pause)
        self._waiter = self._loop.create_future()
        try:
            self._wake()
            await self._waiter
        finally:
            if self._pause is not None:
                self._pause.cancel()
            self._pause = self._waiter = None
            self._has_rung = self._is_urgent = False

    def _end_pause(self) -> None:
        self._pause = None
        self._wake()

    def _wake(self) -> None:
        is_due = self._is_urgent or (self._has_rung and self._pause is None)
        if is_due and self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def _usage(choices: Sequence[Choice]) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompts = sum([choice.usage.prompt_tokens for choice in choices if choice.counts_prompt])
    generated = sum([choice.usage.completion_tokens for choice in choices])
    return {"prompt_tokens": prompts, "completion_tokens": generated, "total_tokens": prompts + generated}


def _nothing() -> None:
    pass
