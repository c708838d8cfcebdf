"""Lists the adapters. It is a process of its own, so that a crashing driver takes nothing else along."""

import ctypes
import os
from importlib.util import find_spec

from tensorbroker_protocol import codec
from tensorbroker_protocol.control import Obstacle, Survey
from tensorbroker_protocol.cuda import NVIDIA
from tensorbroker_worker.backends import registry


def survey(engine: str = "auto") -> Survey:
    """wgpu's adapters, and PyTorch's in place of its cards or where it has none of NVIDIA's."""
    found = registry.survey("wgpu")
    if engine == "wgpu" or (engine == "auto" and not _needs_torch(found)):
        return found
    cards = registry.survey("torch")
    if engine == "auto" and not cards.adapters:
        return (
            found
            if found.obstacle is None or cards.obstacle is None
            else _with_both(found.obstacle, cards.obstacle)
        )
    kept = [
        adapter.replace(hidden="the host has a discrete card") if adapter.integrated else adapter
        for adapter in found.adapters
        if engine == "auto" or adapter.software
    ]
    first = max((adapter.position + 1 for adapter in kept), default=0)
    return cards.replace(
        adapters=(*kept, *(card.replace(position=first + card.position) for card in cards.adapters))
    )


def _needs_torch(found: Survey) -> bool:
    """PyTorch takes seconds to import, so it is asked only if it has a driver to ask."""
    if find_spec("torch") is None or any(adapter.vendor == NVIDIA for adapter in found.adapters):
        return False
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _with_both(first: Obstacle, second: Obstacle) -> Survey:
    return Survey((), Obstacle(f"{first.reason}, and {second.reason}", f"{first.remedy} {second.remedy}"))


def main(engine: str) -> None:
    # Drivers print to standard output, so the result keeps a descriptor of its own.
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)
        result.write(codec.pack(survey(engine)))
