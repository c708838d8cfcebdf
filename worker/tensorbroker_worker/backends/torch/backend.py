"""Which cards PyTorch can use, and starting it on one of them or on the CPU.

The engine's other modules are imported late, since they need what `survey` checks for.
"""

import os
import re
from collections.abc import Sequence

from tensorbroker_protocol.host.values import may_spin

# NVIDIA's images set this, and it would make every product of float32 a TF32 one.
os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)
# OpenMP reads this as PyTorch loads it. Its threads then spin long enough to get from one kernel to the next,
# which is a few tenths of a millisecond, and not for the many milliseconds that are its default.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000" if may_spin() else "0")

import torch

from tensorbroker_protocol.host import cuda
from tensorbroker_protocol.messages.control import Adapter, Obstacle, Survey
from tensorbroker_worker.backends.interface import Device, Setup
from tensorbroker_worker.backends.registry import summary

_OLDEST = (2, 10)  # as in pyproject.toml, which does not bind a PyTorch that was there before
_NAME = f"PyTorch {torch.__version__}"


def survey() -> Survey:
    if (obstacle := _flaw_of_install()) is not None:
        return Survey((), obstacle)
    cards = []
    for number, uuid in enumerate(cuda.visible_cards()):
        card = torch.cuda.get_device_properties(number)
        flaw = _flaw_for_card(card.name, card.major * 10 + card.minor)
        cards.append(Adapter(number, card.name, False, uuid, vendor=cuda.NVIDIA, passed_over=flaw))
    return Survey(tuple(cards), None)


def _flaw_of_install() -> Obstacle | None:
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST:
        oldest = "{}.{}".format(*_OLDEST)
        return Obstacle(f"{_NAME} is older than {oldest}", f'Upgrade it: pip install "torch>={oldest}".')
    if (version := torch.version.cuda) is None:
        return Obstacle(
            f"{_NAME} is not built for CUDA", "Replace it with a build that is, as pytorch.org describes."
        )
    try:
        torch.cuda.init()
    except RuntimeError as error:
        remedy = f"Install an NVIDIA driver that supports CUDA {version}, or a PyTorch for the CUDA of nvidia-smi."
        return Obstacle(f"{_NAME} cannot start CUDA {version} ({summary(error)})", remedy)
    bindings = f'pip install "cuda-bindings=={version.partition(".")[0]}.*"'
    try:
        from tensorbroker_worker.backends.torch.card import kernels
    except ImportError as error:
        reason = f"{_NAME} is installed, but the torch engine also needs cuda-bindings ({summary(error)})"
        return Obstacle(reason, f"Install it: {bindings}.")
    try:
        kernels.architectures()
    except RuntimeError as error:
        remedy = f"Install CUDA {version}'s NVRTC, and the bindings that go with it: {bindings}."
        return Obstacle(f"{_NAME} is installed, but cuda-bindings cannot load NVRTC ({summary(error)})", remedy)
    try:
        torch.backends.cudnn.version()  # or a mismatch would show only at the first convolution
    except RuntimeError as error:
        remedy = "Take any other cuDNN off LD_LIBRARY_PATH, or reinstall PyTorch."
        return Obstacle(f"{_NAME} cannot use the cuDNN that it finds ({summary(error)})", remedy)
    return None


def _flaw_for_card(name: str, capability: int) -> Obstacle | None:
    from tensorbroker_worker.backends.torch.card import kernels

    built = torch.cuda.get_arch_list()
    if built and not _runs(built, capability):
        lack = f"{_NAME} has no kernels for {name}, which is sm_{capability}: it is built for {' '.join(built)}"
    elif capability < min(kernels.architectures()):
        lack = f"the NVRTC beside {_NAME} does not compile for {name}, which is sm_{capability}"
    else:
        return None
    remedy = f"Install a build of PyTorch that has sm_{capability}. Older cards need one for an older CUDA."
    return Obstacle(lack, remedy)


def _runs(built: Sequence[str], capability: int) -> bool:
    """Machine code runs on its generation's later cards, and PTX on all later ones. A suffix narrows that."""
    for kind, number, suffix in re.findall(r"(sm|compute)_(\d+)([af]?)", " ".join(built)):
        is_bound = kind == "sm" or suffix
        last = int(number) if suffix == "a" else int(number) // 10 * 10 + 9 if is_bound else capability
        if int(number) <= capability <= last:
            return True
    return False


def start(setup: Setup) -> Device:
    if setup.adapter is None:
        from tensorbroker_worker.backends.torch.cpu import Cpu

        return Cpu(setup)
    from tensorbroker_worker.backends.torch.card.program import Card

    if setup.adapter not in (cards := cuda.visible_cards()):
        raise LookupError(f"the card {setup.adapter} is no longer listed")
    return Card(setup, cards.index(setup.adapter))
