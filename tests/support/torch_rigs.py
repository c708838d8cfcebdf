"""The torch engine in a test's own process: on its CPU, as a card's code on the CPU, and on a real card."""

from functools import cache
from importlib import import_module

import pytest

from support.rig import Rig

TORCH_RIGS = ["torch_cpu", "cards_code", "card"]


@cache
def _real_card():
    return Rig("torch")


def torch_rig(kind, monkeypatch):
    torch = pytest.importorskip("torch")
    if kind == "card":
        return _real_card() if torch.cuda.is_available() else pytest.skip("there is no CUDA card")
    if kind == "cards_code":
        import_module("support.card_on_cpu").install(monkeypatch)
    return Rig("torch", adapters=False)
