"""Lists the adapters. It is a process of its own, so that a crashing driver takes nothing else along."""

import ctypes
import os
from importlib.util import find_spec

from tensorbroker_protocol import codec
from tensorbroker_protocol.control import Obstacle, Survey
from tensorbroker_protocol.cuda import NVIDIA
from tensorbroker_worker.backends import registry

TIMEOUT = 60.0
_NO_DRIVER = Obstacle(
    "NVIDIA's driver, libcuda.so.1, is not installed",
    "The torch engine needs an NVIDIA card. For another, start the pool with --engine auto.",
)


def survey(engine: str = "auto") -> Survey:
    """wgpu's adapters, and PyTorch's in place of its cards or where it has none of NVIDIA's."""
    found = registry.survey("wgpu")
    suffices = find_spec("torch") is None or any(adapter.vendor == NVIDIA for adapter in found.adapters)
    if engine == "wgpu" or (engine == "auto" and (suffices or not _has_cuda())):
        return found
    # PyTorch takes seconds to import.
    cards = registry.survey("torch") if _has_cuda() else Survey((), _NO_DRIVER)
    if engine == "auto" and not cards.adapters:
        return found.replace(obstacle=_both(found.obstacle, cards.obstacle))
    kept = [
        adapter.replace(hidden="the host has a discrete card") if adapter.integrated else adapter
        for adapter in found.adapters
        if engine == "auto" or adapter.software
    ]
    first = max((adapter.position + 1 for adapter in kept), default=0)
    return cards.replace(
        adapters=(*kept, *(card.replace(position=first + card.position) for card in cards.adapters))
    )


def _has_cuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _both(first: Obstacle | None, second: Obstacle | None) -> Obstacle | None:
    if first is None or second is None:
        return first
    return Obstacle(f"{first.reason}, and {second.reason}", f"{first.remedy} {second.remedy}")


def main(engine: str, timeout: float) -> None:
    # Drivers print to standard output, so the result keeps a descriptor of its own.
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)
        result.write(codec.pack(survey(engine)))
