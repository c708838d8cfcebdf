"""Which backends are available and why not, and which worker a client gets."""

import heapq
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensorbroker_broker.pool.members import Member
from tensorbroker_broker.pool.workers import Worker
from tensorbroker_protocol.messages.control import BACKENDS, OR_TORCH, Availability, Obstacle, Survey

NO_GPU = Obstacle(
    "the pool runs with --no-gpu, and no host has lent it one",
    "Start it without --no-gpu, or lend it one with `tensorbroker worker` if it listens on TCP.",
)


class Offer:
    """The workers that fit a wish, in a heap by their load. `fallback` says why they are not GPUs."""

    def __init__(self, workers: Sequence[Worker], fallback: str | None) -> None:
        self.fallback = fallback
        self.workers = workers
        self._positions = {worker: position for position, worker in enumerate(workers)}
        self._heap = sorted((worker.rank, position) for position, worker in enumerate(workers))

    def choose(self, member: Member, taken: Collection[Worker]) -> Worker:
        """`taken` are the workers on which the member's client has other leases."""
        if member.destination is not None and member.destination in self._positions:
            return member.destination
        if taken or member.unreachable:
            return min(self.workers, key=lambda w: (w.address in member.unreachable, w in taken, w.rank))
        while True:
            rank, position = self._heap[0]
            if rank == (worker := self.workers[position]).rank:
                return worker
            heapq.heapreplace(self._heap, (worker.rank, position))

    def relieved(self, worker: Worker) -> None:
        """A load that has grown is noticed when it comes to the top, but one that has shrunk must be told."""
        if worker in self._positions:
            heapq.heappush(self._heap, (worker.rank, self._positions[worker]))


class Rejected(NamedTuple):
    message: str


def absence(backend: str, survey: Survey | None) -> Obstacle:
    """Why the pool has no worker at all for a backend."""
    if backend == "cpu":
        return Obstacle("the pool has no CPU worker", "Start it with --cpu-workers 1, or let one join.")
    assert survey is not None
    if backend == "software" and survey.obstacle != NO_GPU:
        reason = survey.obstacle.reason if survey.obstacle else "no software adapter is installed"
        return Obstacle(reason, "Install Mesa's lavapipe (mesa-vulkan-drivers and libvulkan1 on Debian).")
    names = " and ".join(dict.fromkeys(adapter.name for adapter in survey.adapters))
    return survey.obstacle or Obstacle(
        f"the only adapter is {names}, a software renderer", f"Install your card's Vulkan driver. {OR_TORCH}"
    )


def availability(workers: Collection[Worker], survey: Survey | None) -> tuple[Availability, ...] | None:
    """None while a worker has yet to show whether it can start."""
    if survey is None or any(worker.coming and worker.host is None for worker in workers):
        return None
    rows = []
    for backend in BACKENDS:
        own = [worker for worker in workers if worker.backend == backend]
        ready = next((worker for worker in own if worker.state == "ready"), None)
        if ready is not None:
            passed_over = next((worker.passed_over for worker in own if worker.passed_over), None)
            rows.append(Availability(backend, ready.capabilities, passed_over))
        elif any(worker.coming for worker in own):
            return None
        else:
            rows.append(Availability(backend, None, own[0].obstacle if own else absence(backend, survey)))
    return tuple(rows)


def offer(
    backend: str, require: Sequence[str], workers: Collection[Worker], survey: Survey | None
) -> Offer | Rejected | None:
    """The workers that fit. None while one that might fit is on its way."""
    refusals: list[str] = []
    for choice in ("gpu", "cpu") if backend == "auto" else (backend,):
        if choice != "cpu" and survey is None:
            return None
        own = [worker for worker in workers if worker.backend == choice]
        # During the first start, waiting for all keeps the early clients from crowding onto one.
        if any(
            worker.founding and worker.coming and not worker.restarts and worker.capabilities is None
            for worker in own
        ):
            return None
        objections = {worker.name: _objection(worker, require) for worker in own if not worker.coming}
        fitting = [worker for worker in own if worker.state == "ready" and objections[worker.name] is None]
        if fitting:
            return Offer(fitting, " ".join(refusals) or None)
        if any(worker.coming for worker in own):
            return None
        obstacles = filter(None, objections.values()) if own else [absence(choice, survey)]
        refusals += dict.fromkeys(f"{choice}: {reason}. {remedy}" for reason, remedy in obstacles)
    hint = ['Or connect with backend="auto" to use a CPU worker.'] if backend in ("gpu", "software") else []
    return Rejected("\n".join([f'no worker fits backend="{backend}".', *refusals, *hint]))


def _objection(worker: Worker, require: Sequence[str]) -> Obstacle | None:
    if worker.state != "ready" or worker.capabilities is None:
        return worker.obstacle
    features = worker.capabilities.features
    missing = [feature for feature in require if feature not in features]
    if not missing:
        return None
    return Obstacle(f"{worker.adapter_name} lacks {', '.join(missing)}", f"It has {', '.join(features)}.")
