"""Lists the adapters, each with its engine. It is a process of its own, which a driver may crash."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from importlib.util import find_spec

from tensorbroker_protocol import codec
from tensorbroker_protocol.host import cuda, linux
from tensorbroker_protocol.messages.control import OR_TORCH, Adapter, Obstacle, Survey
from tensorbroker_worker.backends import registry

TIMEOUT = 60.0
_PYTORCHS_PART = 0.8  # of the timeout, so that wgpu's answer still arrives in time
_NO_DRIVER = Obstacle(
    "PyTorch needs NVIDIA's driver, and libcuda.so.1 is not installed",
    "Install it; in an NVIDIA container, set NVIDIA_DRIVER_CAPABILITIES=all. Other cards need --engine auto.",
)
_REINSTALL = 'Reinstall it, and try: python -c "import torch; torch.cuda.init()".'
_UNLISTED = "CUDA does not list it"


def survey(engine: str = "auto", timeout: float = TIMEOUT) -> Survey:
    """PyTorch's cards, and then wgpu's adapters. Those of wgpu's that PyTorch takes are hidden."""
    if engine == "wgpu" or find_spec("torch") is None:
        return registry.survey("wgpu")
    has_driver = cuda.has_driver()
    # It starts first, since a process that has loaded Vulkan's drivers cannot fork safely.
    answer = _ask_pytorch(timeout * _PYTORCHS_PART) if has_driver else lambda: Survey((), _NO_DRIVER)
    found, cards = registry.survey("wgpu"), answer()
    if engine == "torch":
        found = Survey(tuple(adapter for adapter in found.adapters if adapter.software), None)
    elif not (has_driver or any(adapter.vendor == cuda.NVIDIA for adapter in found.adapters)):
        return found
    return _merged(found, cards)


def _merged(found: Survey, cards: Survey) -> Survey:
    first = max((adapter.position + 1 for adapter in found.adapters), default=0)
    positions = {adapter.uuid: adapter.position for adapter in found.adapters}
    refusals = {card.uuid: card.passed_over for card in cards.adapters}
    # A card that neither engine can use has no row of its own, so the others' rows tell of it.
    unserved = cards.obstacle or next(
        (why for uuid, why in refusals.items() if why and uuid not in positions), None
    )
    taken = [
        card.replace(position=first + card.position, fallback=positions.get(card.uuid), passed_over=unserved)
        for card in cards.adapters
        if card.passed_over is None
    ]

    def beside_pytorch(adapter: Adapter) -> Adapter:
        if adapter.software:
            return adapter
        if adapter.uuid in refusals:
            why = refusals[adapter.uuid]
            return adapter.replace(passed_over=why) if why else adapter.replace(hidden="PyTorch serves it")
        if adapter.vendor == cuda.NVIDIA and cards.adapters:
            # It may be the whole of a card that is split into MIG instances.
            unlisted = Obstacle(f"PyTorch cannot use {adapter.name}: {_UNLISTED}", "Check CUDA_VISIBLE_DEVICES.")
            return adapter.replace(hidden=adapter.hidden or _UNLISTED * bool(taken), passed_over=unlisted)
        if adapter.integrated and taken:
            return adapter.replace(hidden="the host has a discrete card")
        return adapter.replace(passed_over=unserved)

    adapters = (*taken, *map(beside_pytorch, found.adapters))
    if unserved is None or not all(adapter.software for adapter in adapters):
        return Survey(adapters, None)
    if found.obstacle is None:
        return Survey(adapters, unserved)
    reason, remedy = found.obstacle
    both = Obstacle(f"{reason}, and {unserved.reason}", f"{remedy.removesuffix(OR_TORCH)}{unserved.remedy}")
    return Survey(adapters, both)


def _ask_pytorch(seconds: float) -> Callable[[], Survey]:
    """Returns what waits for the answer. A child asks, so that a PyTorch that crashes or hangs leaves us wgpu."""
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + seconds
    reader, writer = context.Pipe(duplex=False)

    def ask() -> None:
        linux.die_with_parent()
        writer.send(_cards())

    child = context.Process(target=ask, daemon=True)
    child.start()
    writer.close()

    def answer() -> Survey:
        try:
            if reader.poll(max(0.0, deadline - time.monotonic())):
                cards: Survey = reader.recv()
                return cards
            how, remedy = f"took more than {seconds:g} s", "Give a longer --start-timeout if its disk is slow."
        except EOFError:
            child.join()
            code = child.exitcode or 0
            how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
            remedy = _REINSTALL
        finally:
            child.kill()
            reader.close()
        return Survey((), Obstacle(f"PyTorch {how} while it looked for cards", remedy))

    return answer


def _cards() -> Survey:
    """PyTorch takes seconds to import, so the driver is asked first whether there is a card."""
    try:
        cuda.visible_cards()
    except LookupError as error:
        remedy = "Check that nvidia-smi lists one, and check CUDA_VISIBLE_DEVICES."
        return Survey((), Obstacle(f"PyTorch has no card, since {error}", remedy))
    try:
        return registry.survey("torch")
    except Exception as error:
        return Survey((), Obstacle(f"PyTorch failed to list its cards ({registry.summary(error)})", _REINSTALL))


def main(engine: str, timeout: float) -> None:
    # Drivers print to standard output, so the result keeps a descriptor of its own.
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)
        result.write(codec.pack(survey(engine, timeout)))
