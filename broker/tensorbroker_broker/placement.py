"""Which backends are available and why not, and which worker a client gets."""

import heapq
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensorbroker_broker.slots import Slot
from tensorbroker_protocol.control import BACKENDS, Availability, Obstacle, Survey


class Offer:
    """The workers that fit a wish, in a heap by their load. `fallback` says why they are not GPUs."""

    def __init__(self, slots: Sequence[Slot], fallback: str | None) -> None:
        self.fallback = fallback
        self._slots = slots
        self._positions = {slot.name: position for position, slot in enumerate(slots)}
        self._heap = sorted(self._entry(position) for position in range(len(slots)))

    def least_loaded(self) -> Slot:
        while True:
            load, _, position = self._heap[0]
            if load == len(self._slots[position].peers):
                return self._slots[position]
            heapq.heapreplace(self._heap, self._entry(position))

    def relieved(self, slot: Slot) -> None:
        """A load that has grown is noticed when it comes to the top, but one that has shrunk must be told."""
        if slot.name in self._positions:
            heapq.heappush(self._heap, self._entry(self._positions[slot.name]))

    def _entry(self, position: int) -> tuple[int, int, int]:
        return len(self._slots[position].peers), self._slots[position].usage.bytes, position


class Rejected(NamedTuple):
    message: str


def absence(backend: str, survey: Survey | None) -> Obstacle:
    """Why the pool has no slot at all for a backend."""
    if backend == "cpu":
        return Obstacle("the pool has no CPU worker", "Start it with --cpu-workers 1, or let one join.")
    assert survey is not None
    if backend == "software":
        reason = survey.obstacle.reason if survey.obstacle else "no software adapter is installed"
        return Obstacle(reason, "Install Mesa's lavapipe (mesa-vulkan-drivers and libvulkan1 on Debian).")
    names = " and ".join(dict.fromkeys(adapter.name for adapter in survey.adapters))
    return survey.obstacle or Obstacle(
        f"the only adapter is {names}, a software renderer", "Install your card's Vulkan driver."
    )


def availability(slots: Collection[Slot], survey: Survey | None) -> tuple[Availability, ...] | None:
    """None while a worker has yet to show whether it can start."""
    if survey is None or any(slot.coming and slot.host is None for slot in slots):
        return None
    rows = []
    for backend in BACKENDS:
        own = [slot for slot in slots if slot.backend == backend]
        ready = next((slot for slot in own if slot.state == "ready"), None)
        if ready is not None:
            rows.append(Availability(backend, ready.capabilities, None))
        elif any(slot.coming for slot in own):
            return None
        else:
            rows.append(Availability(backend, None, own[0].obstacle if own else absence(backend, survey)))
    return tuple(rows)


def offer(
    backend: str, require: Sequence[str], slots: Collection[Slot], survey: Survey | None
) -> Offer | Rejected | None:
    """The workers that fit. None while one that might fit is on its way."""
    refusals: list[str] = []
    for choice in ("gpu", "cpu") if backend == "auto" else (backend,):
        if choice != "cpu" and survey is None:
            return None
        own = [slot for slot in slots if slot.backend == choice]
        # During the first start, waiting for all keeps the early clients from crowding onto one.
        if any(slot.founding and slot.coming and not slot.restarts and slot.capabilities is None for slot in own):
            return None
        objections = {slot.name: _objection(slot, require) for slot in own if not slot.coming}
        fitting = [slot for slot in own if slot.state == "ready" and objections[slot.name] is None]
        if fitting:
            return Offer(fitting, " ".join(refusals) or None)
        if any(slot.coming for slot in own):
            return None
        obstacles = filter(None, objections.values()) if own else [absence(choice, survey)]
        refusals += dict.fromkeys(f"{choice}: {reason}. {remedy}" for reason, remedy in obstacles)
    hint = ['Or connect with backend="auto" to use a CPU worker.'] if backend in ("gpu", "software") else []
    return Rejected("\n".join([f'no worker fits backend="{backend}".', *refusals, *hint]))


def _objection(slot: Slot, require: Sequence[str]) -> Obstacle | None:
    if slot.state != "ready" or slot.capabilities is None:
        return slot.obstacle
    features = slot.capabilities.features
    missing = [feature for feature in require if feature not in features]
    if not missing:
        return None
    return Obstacle(f"{slot.adapter_name} lacks {', '.join(missing)}", f"It has {', '.join(features)}.")
