"""A decoder's loop: make room, schedule a step, start it, and hand out the tokens of the one before."""

import contextlib
import logging
from collections.abc import Awaitable, Mapping
from math import inf
from operator import attrgetter
from time import perf_counter
from typing import Protocol

from tensorbroker_protocol.errors import Error, Failure, OutOfMemory, Timeout, Unsupported
from tensorbroker_worker.backends.interface import IDLE_SECONDS
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.compiler.packing.decoder import MAX_SEQUENCES, TABLE_PAGES
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.sequences.cache import Cache
from tensorbroker_worker.scheduling.sequences.neighbours import Neighbours
from tensorbroker_worker.scheduling.sequences.programs import MAX_TOKENS, DecoderPrograms, body_sizes
from tensorbroker_worker.scheduling.sequences.scheduler import Limits, Scheduler, Step
from tensorbroker_worker.scheduling.sequences.sequence import Sequence, pages_for
from tensorbroker_worker.scheduling.sequences.steps import Drawn, Host, Run, Steps, finish

log = logging.getLogger(__name__)

# A device may have less memory than its limit says, so a decoder that keeps lacking room in its turn gives up.
_MOST_LACKS = 5
_TOO_LATE = Failure.of(Timeout("the stream did not end within its timeout"))
_has_penalties = attrgetter("has_penalties")


class Server(Protocol):
    """What a decoder needs of the layer that has sessions."""

    host: Host

    def load(self, decoder: "Decoder") -> Awaitable[None] | None:
        """Wait for its turn, for room for its cache's `wanted_bytes`, and for its weights. None if it may go on."""

    def fits_alone(self, decoder: "Decoder") -> bool:
        """Would its weights and its cache's `wanted_bytes` fit if no other model were at work?"""

    def alone(self, sequence: Sequence) -> contextlib.AbstractAsyncContextManager[None]:
        """Have the worker to itself, so that a crash names this sequence."""

    def tell(self, step: Step, drawn: Drawn, numbers: list[int]) -> None:
        """Send these of a step's draws to their owners."""


class Decoder:
    def __init__(
        self, server: Server, model: Model, programs: DecoderPrograms, constants: Mapping[int, bytes]
    ) -> None:
        self._server, self._tasks, self._memory = server, server.host.lanes.tasks, server.host.memory
        self._counters = server.host.lanes.counters
        self.model, self.vocabulary = model, programs.form.vocabulary
        self.cache = cache = Cache(self._memory, programs.form)
        self.scheduler = Scheduler(cache.pages, Limits(MAX_SEQUENCES, TABLE_PAGES, cache.page_bytes))
        self._programs, self._neighbours = programs, Neighbours(server.host.lanes, self._memory.device)
        self._steps = Steps(server.host, programs, model, constants, cache)
        self._most_tokens = MAX_TOKENS  # halved whenever a step lacks memory, and doubled each second
        self._failed: list[tuple[Step, Exception | None]] = []  # a step that failed, and those after it
        self._is_decoding = self._may_shrink = self._is_stalled = False
        self._lacks = 0  # of memory, since its last step that succeeded
        self._last: Signal[None] | None = None  # the end of the step that was started last
        self._came_at = self._stays_until = 0.0  # when it last got its memory, and how long it may keep that
        self.is_busy, model.last_used = False, perf_counter()

    def wake(self) -> None:
        """Call this when a sequence may be able to run."""
        if not self.is_busy and (self.scheduler.running or self.scheduler.waiting):
            self.is_busy = True
            self._tasks.ready.append(self._run())

    def tick(self, now: float) -> bool:
        """Once a second. False if it has neither memory nor sequences any more."""
        scheduler = self.scheduler
        for sequence in [*scheduler.running, *scheduler.all_waiting(), *scheduler.paused]:
            if now > sequence.deadline:
                scheduler.end(sequence, _TOO_LATE)
        self._may_shrink, self._most_tokens = True, min(MAX_TOKENS, 2 * self._most_tokens)
        self.cache.ceiling = min(self.cache.most_pages, 2 * self.cache.ceiling)
        self.wake()
        if self.is_busy or now < self.model.last_used + IDLE_SECONDS:
            return True
        self.release_cache()
        return bool(scheduler.paused)

    def give_way(self) -> bool:
        """Halve the cache before the next step, for other work. False if one sequence needs all of it."""
        cache, scheduler = self.cache, self.scheduler
        if cache.ceiling >= cache.pages.capacity:
            needs = [pages_for(x.length) + 1 for x in [*scheduler.running, scheduler.blocked] if x is not None]
            cache.ceiling = min(cache.ceiling, max([1, cache.pages.capacity // 2, *needs]))
        return cache.ceiling < cache.pages.capacity

    def release_cache(self) -> None:
        """No step may be under way."""
        self.scheduler.preempt_all()
        self.cache.release()

    async def _run(self) -> None:
        try:
            while await self._advance():
                pass
        except Exception as error:
            await self._await_last()
            self._fail_all(error)
        self._last, self._lacks = None, 0
        self.is_busy, self.cache.ceiling, self._stays_until = False, self.cache.most_pages, 0.0
        self._most_tokens, self._is_decoding, self.model.last_used = MAX_TOKENS, False, perf_counter()
        if not self.scheduler.waiting:
            self._memory.wake_waiting()
        elif not self._is_stalled:
            self._tasks.begin(self._run_when_room())

    async def _run_when_room(self) -> None:
        """Its sequences wait for their owners' other work. It goes on at once, before that takes the room again."""
        self._is_stalled = True
        await self._memory.given_back()
        self._is_stalled = False
        if not self.is_busy and self.scheduler.waiting:
            self.is_busy = True
            await self._run()

    async def _advance(self) -> bool:
        """Start a step, and wait for the one before it. False if there was neither.

        At most two steps are under way, so the tokens that a new step lacks are all from the last one.
        """
        await self._neighbours.let_go_first()
        began = perf_counter()
        if self._failed:
            await self._await_last()
            await self._recover()
        if perf_counter() > self._stays_until:
            await self._load()
        await self._resize_cache()
        step, before = self._next_step(), self._last
        if step.sequences and step.sequences[0].is_isolated:
            await self._await_last()
            async with self._server.alone(step.sequences[0]):
                self._last = await self._start(step, before)
                await self._last
        else:
            self._last = await self._start(step, before) if step.sequences else None
        self._neighbours.note_start(began)
        if before is not None:
            await before
        # A penalty counts the last token, so its step cannot be made before that is known.
        if any(map(_has_penalties, step.draws)):
            await self._await_last()
        if step.draws and self._stays_until == inf:
            self._stays_until = 2 * perf_counter() - self._came_at
        blocked = self.scheduler.blocked
        if blocked is not None and pages_for(blocked.length) > self.cache.pages.capacity:
            await self._fit(blocked)
            return True
        return before is not None or bool(step.sequences)

    async def _await_last(self) -> None:
        """Wait until no step is under way."""
        if self._last is not None:
            await self._last

    async def _load(self) -> None:
        """While it waits in line, its weights and its cache may be taken.

        Computing that cache again must leave time for new tokens. So it then stays until it has drawn one, and for
        as long again as that took.
        """
        while (loading := self._server.load(self)) is not None:
            try:
                with self.cache.waiting():
                    await self._await_last()
                    await loading
            except MemoryError:
                if await self._may_ask_again():
                    continue
                raise
            self._came_at, self._stays_until = perf_counter(), inf
            return

    async def _may_ask_again(self) -> bool:
        """After a lack of memory. If other models have become busy since its turn, it waits for another."""
        self._lacks += 1
        if may_ask := self._lacks < _MOST_LACKS and self._server.fits_alone(self):
            with self.cache.waiting():
                await self._memory.given_back()
        self._stays_until = 0.0
        return may_ask

    async def _fit(self, sequence: Sequence) -> None:
        """Make room for a sequence that is longer than the whole cache, or end it."""
        cache, pages = self.cache, pages_for(sequence.length)
        cache.wanted_bytes = cache.bytes_with(pages)
        try:
            await self._load()
            with cache.waiting():
                await cache.fit(pages)
        except MemoryError as lack:
            if not await self._may_ask_again():
                reason = f"{self.scheduler.need_of(sequence)}: {lack}"
                self.scheduler.end(sequence, Failure.of(OutOfMemory(reason)))
        finally:
            cache.wanted_bytes = 0

    async def _resize_cache(self) -> None:
        """A resize that lacks memory for its copy changes nothing."""
        scheduler, cache = self.scheduler, self.cache
        with contextlib.suppress(MemoryError):
            if (ceiling := cache.ceiling) < cache.pages.capacity:
                scheduler.preempt_all()
                await cache.resize(ceiling)
                self._memory.wake_waiting()
            elif cache.should_grow(wanted := scheduler.wanted_pages()):
                await cache.grow(wanted)
            elif self._may_shrink and not scheduler.waiting and (capacity := cache.smaller()) is not None:
                await cache.resize(capacity)
        self._may_shrink = False

    def _next_step(self) -> Step:
        scheduler, body = self.scheduler, self._steps.body
        # While a larger plan is made, streams that are under way go on with the plans that there are.
        most = min(self._most_tokens, (self._is_decoding and body.largest()) or MAX_TOKENS)
        step = scheduler.schedule(self._programs.budget(most, self._is_decoding))
        if step.wanted_tokens > most and most < self._most_tokens:
            body.prepare(body_sizes(min(step.wanted_tokens, self._most_tokens)), step.sequences[0].owner)
        self._is_decoding = bool(step.draws)
        return step

    async def _start(self, step: Step, before: Signal[None] | None) -> Signal[None]:
        runs: list[Signal[Run]] = []
        failure = None
        self._counters.batches[len(step.sequences)] += 1
        if self.model.meter is not None:
            self.model.meter.count_step(step.sequences)
        try:
            await self._steps.start(step, runs, self._neighbours.are_busy)
        except Exception as error:
            failure = error
        ended = self._tasks.start(self._finish(step, runs, failure, before))
        # On the host a step has ended by now, and the next need not be scheduled blindly.
        if all(run.done for run in runs):
            await ended
        return ended

    async def _finish(
        self, step: Step, runs: list[Signal[Run]], failure: Exception | None, before: Signal[None] | None
    ) -> None:
        try:
            drawn = await finish(runs)
        except Exception as error:
            failure = failure or error
        await before if before else None
        if failure is not None or self._failed:
            return self._failed.append((step, failure))
        self._lacks = 0
        self._server.tell(step, drawn, told := self.scheduler.update(step, drawn.tokens))
        self._counters.generated_tokens += len(told)
        if self.model.meter is not None:
            self.model.meter.count_tokens(step.draws, len(told))
        self.scheduler.settle(step)
        return self._memory.wake_waiting()

    async def _recover(self) -> None:
        """Compute the failed steps again: with fewer tokens, a smaller cache or more room, or one by one."""
        (step, error), scheduler, cache = self._failed[0], self.scheduler, self.cache
        assert error is not None
        error = error.error if isinstance(error, NodeError) else error
        lacks_memory, needed = isinstance(error, MemoryError), pages_for(step.sequences[0].length)
        scheduler.undo([step for step, _ in self._failed], not lacks_memory and len(step.sequences) > 1)
        self._failed = []
        if lacks_memory and len(step.ids) > 1:
            self._most_tokens = len(step.ids) // 2
        elif lacks_memory and cache.pages.capacity > needed:
            cache.ceiling = max(needed, cache.pages.capacity // 2)
        elif lacks_memory and await self._get_room(cache.nbytes + self._steps.peak_bytes):
            return
        elif len(step.sequences) == 1 or isinstance(error, Unsupported):
            for sequence in step.sequences:
                scheduler.end(sequence, _failure_of(error))

    async def _get_room(self, count: int) -> bool:
        self.cache.wanted_bytes = count
        try:
            if may_come := await self._may_ask_again():
                await self._load()
            return may_come
        finally:
            self.cache.wanted_bytes = 0

    def _fail_all(self, error: Exception) -> None:
        scheduler, failure, self._failed = self.scheduler, _failure_of(error), []
        for sequence in [*scheduler.running, *scheduler.all_waiting()]:
            scheduler.end(sequence, failure)


def _failure_of(error: Exception) -> Failure:
    if not isinstance(error, Error | MemoryError | IndexError | ValueError):
        log.error("a decoder's step failed", exc_info=error)
    return Failure.of(error)
