"""Processes that send requests of varied size, in turn or many at a time, and note how long each takes."""

import asyncio
import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

import numpy as np

from benchmarks.measure import CLIENTS, Row, check, in_turns, settle, start_measuring
from tensorbroker._client import Client, default_session

_ROUND_SECONDS = 0.25


class Script(NamedTuple):
    """What one process sends. With several in flight, its model is a coroutine function, unless it is pipelined."""

    make_model: Callable[[], Any]
    cases: Mapping[int, tuple[np.ndarray, np.ndarray]]  # requests, each with its right answer
    order: Sequence[int]
    tolerance: float = 1e-4
    in_flight: int = 1
    pipelined: bool = False  # its model has `send` and `receive`, and answers in order


def repeating(
    make_model: Callable[[], Any], requests: Iterable[tuple[np.ndarray, np.ndarray]], tolerance: float = 1e-5
) -> list[Script]:
    """One process for each request, which comes with its right answer."""
    return [Script(make_model, {0: request}, [0], tolerance) for request in requests]


class _Round:
    """One process's requests until `end`, in each of the three ways to send them."""

    def __init__(self, script: Script, model: Any, order: Iterator[int], end: float) -> None:
        self._script, self._model, self._order, self._end = script, model, order, end
        # Sent and answered, in turn. A pair for each request would give the garbage collector work.
        self.times: list[float] = []
        self.answers: dict[int, np.ndarray] = {}

    def _due(self) -> Iterator[tuple[int, np.ndarray, float]]:
        while (now := time.monotonic()) < self._end:
            case = next(self._order)
            yield case, self._script.cases[case][0], now

    def in_turn(self) -> None:
        for case, request, started in self._due():
            self.answers[case] = self._model(request)
            self.times += started, time.monotonic()

    async def in_tasks(self) -> None:
        async def task() -> None:
            for case, request, started in self._due():
                self.answers[case] = await self._model(request)
                self.times += started, time.monotonic()

        await asyncio.gather(*[task() for _ in range(self._script.in_flight)])

    def in_pipeline(self) -> None:
        sent: deque[tuple[int, float]] = deque()

        def receive() -> None:
            case, started = sent.popleft()
            self.answers[case] = self._model.receive()
            self.times += started, time.monotonic()

        for case, request, started in self._due():
            self._model.send(request)
            sent.append((case, started))
            if len(sent) == self._script.in_flight:
                receive()
        while sent:
            receive()


def _send(pipe: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)  # the fork server's is that of when it started
    script: Script = pipe.recv()
    model, order = script.make_model(), itertools.cycle(script.order)
    pipe.send(None)
    while span := pipe.recv():
        if span == "stats":
            pipe.send(Client(default_session()).stats())
            continue
        requests = _Round(script, model, order, span[1])
        time.sleep(max(0, span[0] - time.monotonic()))
        if script.pipelined:
            requests.in_pipeline()
        elif script.in_flight > 1:
            asyncio.run(requests.in_tasks())
        else:
            requests.in_turn()
        for case, answer in requests.answers.items():
            check(answer, script.cases[case][1], script.tolerance)
        pipe.send(np.array(requests.times).reshape(-1, 2) - span[0])


class Senders:
    def __init__(self, scripts: Sequence[Script]) -> None:
        """They start in the background, until `ready` or `run` waits for them."""
        self._pipes, self._processes, self._starting = [], [], True
        for _ in scripts:
            ours, theirs = CLIENTS.Pipe()
            self._pipes.append(ours)
            self._processes.append(CLIENTS.Process(target=_send, args=(theirs, dict(os.environ))))
            self._processes[-1].start()
            theirs.close()
        # Only now, since a large script is not sent until its process has started.
        for pipe, script in zip(self._pipes, scripts):
            pipe.send(script)

    def ready(self) -> None:
        for pipe in self._pipes if self._starting else ():
            pipe.recv()
        self._starting = False

    def run(self, seconds: float, clients: int | None = None) -> np.ndarray:
        """When each request was sent and answered, from the start. The last answer to each case is checked."""
        self.ready()
        start = time.monotonic() + 0.05
        return np.concatenate(self._ask((start, start + seconds), clients))

    def rate(self, seconds: float, clients: int | None = None) -> float:
        """A request that ends late counts for the part of its time that was within the round."""
        sent, answered = self.run(seconds, clients).T
        return float(np.minimum(1, (seconds - sent) / (answered - sent)).sum()) / seconds

    def stats(self) -> list[Any]:
        return self._ask("stats")

    def _ask(self, order: object, clients: int | None = None) -> list[Any]:
        for pipe in self._pipes[:clients]:
            pipe.send(order)
        return [pipe.recv() for pipe in self._pipes[:clients]]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def rates(*crowds: Senders, seconds: float, clients: int | None = None, rounds: int = 5) -> list[float]:
    """Each one's median. They take turns, after a round that is not counted."""
    return in_turns(*[partial(crowd.rate, seconds, clients) for crowd in crowds], rounds=rounds, uncounted=1)


def seconds_to_reach(rate: float, times: np.ndarray) -> float:
    """The end of the first second, to a tenth, in which this many requests were answered."""
    answered = np.sort(times[:, 1])
    ends = np.arange(1, answered[-1], 0.1)
    enough = np.searchsorted(answered, ends) - np.searchsorted(answered, ends - 1) >= rate
    return float(ends[enough.argmax()]) if enough.any() else float("inf")


def compared(
    name: str, ours: Senders, theirs: Senders, peer_name: str, targets: Mapping[int, float], warm_up_seconds: float
) -> Iterator[Row]:
    """A row for each number of clients in `targets`."""
    theirs.ready()
    for clients in targets:
        ours.run(warm_up_seconds, clients)  # each size of batch is planned when first met
    start_measuring()
    for clients, target in targets.items():
        settle(partial(ours.rate, _ROUND_SECONDS, clients), limit=3)
        mine, peer = rates(ours, theirs, seconds=_ROUND_SECONDS, clients=clients)
        yield Row(f"{name}, {clients} clients", "requests/s", mine, peer_name, peer, mine / peer, target)
