"""Streams of chat-like texts that run in other processes while this one counts their tokens: ours, and the peer's.

Each stream asks for a text after a new prompt, and then starts again.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from multiprocessing.context import BaseContext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks import decoders
from benchmarks.decoders import Decoder, Text
from benchmarks.measure import CLIENTS, PROCESSES, cuda_torch

LONG_PROMPT = 2048
_MOST_PROCESSES = 8
NAME = "decoder"
_POLL_SECONDS = 0.02


class _Tally:
    """Shared memory, in which each process has its own count of tokens and its own longest gap."""

    def __init__(self, processes: int) -> None:
        self.tokens, self.gaps = PROCESSES.RawArray("q", processes), PROCESSES.RawArray("d", processes)
        self.stopped = PROCESSES.RawValue("b")
        self.barrier = PROCESSES.Barrier(processes)


_tally: _Tally  # in a process that runs streams


def _keep(tally: _Tally) -> None:
    global _tally
    _tally = tally


class Streams:
    """`work` takes a process's number, its streams' numbers, how many there are in all, and generate's options."""

    def __init__(
        self, processes: int, work: Callable[..., Text | None], stack: ExitStack, context: BaseContext = CLIENTS
    ) -> None:
        self._count, self._work, self._tally = processes, work, _Tally(processes)
        self._processes = stack.enter_context(ProcessPoolExecutor(processes, context, _keep, (self._tally,)))
        self._running: list[Future] = []
        self.texts: list[Text] = []  # the last that each process finished

    def in_each(self, function: Callable, *arguments: object) -> list[Future]:
        return [self._processes.submit(_together, function, *arguments) for _ in range(self._count)]

    @contextmanager
    def running(self, streams: int, **options: float) -> Iterator[None]:
        self._tally.stopped.value = False
        self._running = [
            self._processes.submit(self._work, process, range(process, streams, self._count), streams, options)
            for process in range(min(streams, self._count))
        ]
        try:
            yield
        finally:
            self._tally.stopped.value = True
        self.texts = [text for future in self._running if (text := future.result())]

    def rate_during(self, work: Callable[[], object]) -> float:
        started, before = time.perf_counter(), sum(self._tally.tokens)
        work()
        rate = (sum(self._tally.tokens) - before) / (time.perf_counter() - started)
        for failed in wait(self._running, 0, FIRST_EXCEPTION).done:
            failed.result()
        return rate

    def rate(self, seconds: float) -> float:
        return self.rate_during(partial(time.sleep, seconds))

    def longest_gap_during(self, work: Callable[[], object]) -> float:
        """Between two tokens of one text. A gap that outlasts the work counts too."""
        self._tally.gaps[:] = [0] * self._count
        work()
        while not self.rate(_POLL_SECONDS):
            pass
        return max(self._tally.gaps)


def _together(function: Callable, *arguments: object) -> Any:
    """No process can take two of these jobs."""
    try:
        return function(*arguments)
    finally:
        _tally.barrier.wait()


def _import(module: str) -> None:
    import_module(module)


@cache
def model_at(address: str, backend: str) -> Any:
    return tb.lookup(NAME, device=tb.connect(address, backend=backend, op_fallback=False).device)


def look_up(address: str, backend: str) -> None:
    model_at(address, backend)


def counts() -> Any:
    """Each process adds the tokens that it gets to its own."""
    return _tally.tokens


def run_until_stopped(stream: Callable[[int], Coroutine], numbers: range, streams: int) -> None:
    """`stream` takes the length of its first text."""

    async def run() -> None:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(stream(decoders.first_count(number, streams))) for number in numbers]
            while not _tally.stopped.value:
                await asyncio.sleep(_POLL_SECONDS)
            for task in tasks:
                task.cancel()

    asyncio.run(run())


def _on_pool(address: str, backend: str, process: int, numbers: range, streams: int, options: dict) -> Text | None:
    # No seed, since prompts that an earlier run has sent would be found in the cache.
    model, rng, last = model_at(address, backend), np.random.default_rng(), None
    tokens, gaps = _tally.tokens, _tally.gaps

    async def stream(wanted: int) -> None:
        nonlocal last
        while True:
            text, earlier = Text(decoders.prompt(rng), []), np.inf
            async for token in tb.generate_async(model, text.prompt, wanted, **options):
                text.tokens.append(token)
                tokens[process] += 1
                if (now := time.perf_counter()) - earlier > gaps[process]:
                    gaps[process] = now - earlier
                earlier = now
            if len(text.tokens) != wanted:
                raise AssertionError(f"a text has {len(text.tokens)} tokens, and not {wanted}")
            last, wanted = text, decoders.NEW_TOKENS

    run_until_stopped(stream, numbers, streams)
    return last


_module: Any  # in the peer's process, as is its engine
_engine: Any


def _start_peer(folder: str, streams: Sequence[int], on_card: bool) -> None:
    global _module, _engine
    import transformers

    transformers.logging.disable_progress_bar()
    torch = cuda_torch() if on_card else import_module("torch")
    torch.set_grad_enabled(False)
    # Other kinds of attention may compile a kernel for each length that is checked.
    _module = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    if on_card:
        from benchmarks.bare_engine import BareEngine

        _engine = BareEngine(_module.cuda(), streams, LONG_PROMPT)


def _on_bare_engine(process: int, numbers: range, streams: int, options: dict) -> Text | None:
    last = None
    for count, text in _engine.run(streams, np.random.default_rng(0)):
        _tally.tokens[process] += count
        last = text or last
        if _tally.stopped.value:
            break
    return last


def _bare_first_token() -> float:
    prompt, started = decoders.prompt(np.random.default_rng(), LONG_PROMPT), time.perf_counter()
    _engine.first_token(prompt)
    return time.perf_counter() - started


def _check(texts: list[Text]) -> None:
    for text in texts:
        decoders.check_greedy(_module, text)


class Sides(NamedTuple):
    model: Any
    ours: Streams
    bare: Streams

    def check(self, texts: list[Text]) -> None:
        self.bare.in_each(_check, texts)[0].result()

    def bare_first_token(self) -> float:
        """The seconds that it takes after a long prompt."""
        return self.bare.in_each(_bare_first_token)[0].result()


def start(decoder: Decoder, address: str, backend: str, streams: Sequence[int], stack: ExitStack) -> Sides:
    """All is prepared side by side. Beside a CPU worker, the peer has no engine and only checks texts."""
    folder = stack.enter_context(TemporaryDirectory())
    bare = Streams(1, _on_bare_engine, stack, PROCESSES)
    ours = Streams(min(max(streams), _MOST_PROCESSES), partial(_on_pool, address, backend), stack)
    bare.in_each(_import, "transformers.modeling_utils")
    decoders.write(decoder, Path(folder), "float16")
    started = bare.in_each(_start_peer, folder, streams, backend == "gpu")
    model = tb.publish(NAME, tb.transformers.load(folder))
    for future in (*ours.in_each(look_up, address, backend), *started):
        future.result()
    sides, prompt = Sides(model, ours, bare), decoders.prompt(np.random.default_rng(), 100)
    sides.check([Text(prompt, list(tb.generate(model, prompt, 16)))])
    return sides
