"""A decoder's loop: make room, schedule a step, start it, and hand out the tokens of the one before."""

import logging
from collections.abc import Awaitable, Mapping
from time import perf_counter
from typing import Protocol

from tensorbroker_protocol.errors import Error, Failure, OutOfMemory, Timeout, Unsupported
from tensorbroker_worker.backends.interface import IDLE_SECONDS
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.compiler.packing.decoder import MAX_SEQUENCES, TABLE_PAGES
from tensorbroker_worker.loop.tasks import Signal
from tensorbroker_worker.scheduling.models import Model
from tensorbroker_worker.scheduling.sequences.cache import Cache
from tensorbroker_worker.scheduling.sequences.programs import MAX_TOKENS, DecoderPrograms, body_sizes
from tensorbroker_worker.scheduling.sequences.scheduler import Limits, Scheduler, Step
from tensorbroker_worker.scheduling.sequences.sequence import pages_for
from tensorbroker_worker.scheduling.sequences.steps import Drawn, Host, Run, Steps, finish

log = logging.getLogger(__name__)

_TOO_LATE = Failure.of(Timeout("the stream did not end within its timeout"))


class Server(Protocol):
    """What a decoder needs of the layer that has sessions."""

    host: Host

    def count_busy(self) -> int:
        """Of its decoders."""

    def load(self, decoder: "Decoder") -> Awaitable[None] | None:
        """Bring the weights that are not on this worker, if there are any."""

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
        self._programs = programs
        self._steps = Steps(server.host, programs, model, constants, cache)
        self._most_tokens = MAX_TOKENS  # halved whenever a step lacks memory
        self._failed: list[tuple[Step, Exception | None]] = []  # a step that failed, and those after it
        self._is_decoding = self._may_shrink = False
        self.is_busy, model.last_used = False, perf_counter()

    def wake(self) -> None:
        """Call this when a sequence may be able to run."""
        if not self.is_busy and (self.scheduler.running or self.scheduler.waiting):
            self.is_busy = True
            self._tasks.ready.append(self._run())

    def tick(self, now: float) -> bool:
        """Once a second. False if it has neither memory nor sequences any more."""
        scheduler = self.scheduler
        waiting = [sequence for queue in scheduler.waiting.values() for sequence in queue]
        for sequence in [*scheduler.running, *waiting, *scheduler.paused]:
            if now > sequence.deadline:
                scheduler.end(sequence, _TOO_LATE)
        self._may_shrink = True
        self.cache.ceiling = min(self.cache.most_pages, 2 * self.cache.ceiling)
        self.wake()
        if self.is_busy or now < self.model.last_used + IDLE_SECONDS:
            return True
        self.cache.release()
        return bool(scheduler.paused)

    def give_way(self) -> bool:
        """Halve the cache before the next step, for another model. False if one sequence needs all of it."""
        cache = self.cache
        longest = max([len(sequence.table) + 1 for sequence in self.scheduler.running], default=1)
        cache.ceiling = min(cache.ceiling, max(longest, cache.pages.capacity // 2))
        return cache.ceiling < cache.pages.capacity

    async def _run(self) -> None:
        """At most two steps are under way, so the tokens that a new step lacks are all from the last one."""
        last: Signal[None] | None = None
        try:
            while True:
                if self._failed:
                    await last if last else None
                    self._recover()
                if (loading := self._server.load(self)) is not None:
                    await loading
                step, before = await self._next_step(), last
                last = await self._start(step, before) if step.sequences else None
                if before is not None:
                    await before
                elif last is None and not await self._unblock():
                    break
                # A penalty counts the last token, so its step cannot be made before that is known.
                if last is not None and any(sequence.has_penalties for sequence in step.draws):
                    await last
        except Exception as error:
            await last if last else None
            self._fail_all(error)
        self.is_busy, self.cache.ceiling = False, self.cache.most_pages
        self._most_tokens, self._is_decoding, self.model.last_used = MAX_TOKENS, False, perf_counter()
        self._memory.wake_waiting()

    async def _next_step(self) -> Step:
        scheduler, cache, body = self.scheduler, self.cache, self._steps.body
        if cache.ceiling < cache.pages.capacity:
            scheduler.preempt_all()
            await cache.resize(cache.ceiling)
            self._memory.wake_waiting()
        elif cache.should_grow(wanted := scheduler.wanted_pages()):
            await cache.grow(wanted)
        elif self._may_shrink and not scheduler.waiting and (capacity := cache.smaller()) is not None:
            await cache.resize(capacity)
        self._may_shrink = False
        # While a larger plan is made, streams that are under way go on with the plans that there are.
        most = min(self._most_tokens, (self._is_decoding and body.largest()) or MAX_TOKENS)
        step = scheduler.schedule(self._programs.budget(most, self._is_decoding))
        if step.wanted_tokens > most and most < self._most_tokens:
            body.prepare(body_sizes(min(step.wanted_tokens, self._most_tokens)), step.sequences[0].owner)
        self._is_decoding = bool(step.draws)
        return step

    async def _start(self, step: Step, before: Signal[None] | None) -> Signal[None]:
        runs, failure = list[Signal[Run]](), None
        self._counters.batches[len(step.sequences)] += 1
        if self.model.meter is not None:
            self.model.meter.count_step(step.sequences)
        try:
            await self._steps.start(step, runs)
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
        self._server.tell(step, drawn, told := self.scheduler.update(step, drawn.tokens))
        self._counters.generated_tokens += len(told)
        if self.model.meter is not None:
            self.model.meter.count_tokens(step.draws, len(told))
        self.scheduler.settle(step)
        return self._memory.wake_waiting()

    def _recover(self) -> None:
        """Compute the failed steps again: with fewer tokens, beside a smaller cache, or one sequence at a time."""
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
        elif len(step.sequences) == 1 or isinstance(error, Unsupported):
            for sequence in step.sequences:
                scheduler.end(sequence, _failure_of(error))

    async def _unblock(self) -> bool:
        """Nothing is running. False if nothing can until something changes."""
        scheduler, cache = self.scheduler, self.cache
        if (sequence := scheduler.blocked) is None:
            return False
        try:
            await cache.fit(pages_for(sequence.length))
        except MemoryError as lack:
            if self._server.count_busy() > 1:
                return False  # the others' pages come free in time
            scheduler.end(sequence, Failure.of(OutOfMemory(f"{scheduler.need_of(sequence)}: {lack}")))
        return True

    def _fail_all(self, error: Exception) -> None:
        scheduler, failure, self._failed = self.scheduler, _failure_of(error), []
        for sequence in [*scheduler.running, *[x for queue in scheduler.waiting.values() for x in queue]]:
            scheduler.end(sequence, failure)


def _failure_of(error: Exception) -> Failure:
    if not isinstance(error, Error | MemoryError | IndexError | ValueError):
        log.error("a decoder's step failed", exc_info=error)
    return Failure.of(error)
