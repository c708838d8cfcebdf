"""Which cards PyTorch can use, and starting it on one of them or on the CPU."""

import os

# NVIDIA's images set this, and it would make every product of float32 a TF32 one.
os.environ.pop("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", None)

import torch

from tensorbroker_protocol.control import Adapter, Obstacle, Survey
from tensorbroker_protocol.cuda import NVIDIA
from tensorbroker_worker.backends.interface import Device, Setup
from tensorbroker_worker.backends.torch.cpu import Cpu


def survey() -> Survey:
    if torch.version.cuda is None:
        return Survey(
            (), Obstacle(f"PyTorch {torch.__version__} is not built for CUDA", "Install a build that is.")
        )
    if not torch.cuda.is_available():
        remedy = f"Check that nvidia-smi lists one, with CUDA {torch.version.cuda}, and check CUDA_VISIBLE_DEVICES."
        return Survey((), Obstacle("PyTorch finds no CUDA card", remedy))
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return Survey(
        tuple(Adapter(n, card.name, False, str(card.uuid), vendor=NVIDIA) for n, card in enumerate(cards)), None
    )


def start(setup: Setup) -> Device:
    if setup.adapter is None:
        return Cpu(setup)
    # Only a build for CUDA comes with its bindings.
    from tensorbroker_worker.backends.torch.card.program import Card

    for adapter in survey().adapters:
        if adapter.identity == setup.adapter:
            return Card(setup, adapter.position)
    raise LookupError(f"the card {setup.adapter} is no longer listed")
