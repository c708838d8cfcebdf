"""Which engine serves, and that only a worker pays for PyTorch."""

import os
from importlib.util import find_spec

import psutil
import pytest

import tensorbroker as tb
from support.pools import command, with_startup
from tensorbroker_protocol.control import Adapter, Obstacle, Survey
from tensorbroker_protocol.cuda import NVIDIA
from tensorbroker_worker import probe

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
SOFTWARE, BUILT_IN = Adapter(3, "llvmpipe", True), Adapter(0, "Iris", False, "i", integrated=True)
VULKAN, CUDA = Adapter(1, "card", False, "c", vendor=NVIDIA), Adapter(0, "card", False, "c", engine="torch")


@pytest.mark.parametrize(
    ("choice", "wgpu_has", "serving"),
    [
        ("auto", [VULKAN, SOFTWARE], ["card by wgpu", "llvmpipe by wgpu"]),
        ("auto", [], ["card by torch"]),
        ("auto", [BUILT_IN, SOFTWARE], ["llvmpipe by wgpu", "card by torch"]),
        ("wgpu", [SOFTWARE], ["llvmpipe by wgpu"]),
        ("torch", [BUILT_IN, VULKAN, SOFTWARE], ["llvmpipe by wgpu", "card by torch"]),
    ],
)
def test_a_card_has_one_engine(monkeypatch, choice, wgpu_has, serving):
    surveys = {
        "wgpu": Survey(tuple(wgpu_has), None if wgpu_has else Obstacle("none", "")),
        "torch": Survey((CUDA,), None),
    }
    monkeypatch.setattr(probe.registry, "survey", surveys.get)
    monkeypatch.setattr(probe, "find_spec", lambda name: name)
    monkeypatch.setattr(probe.ctypes, "CDLL", lambda name: name)
    adapters, obstacle = probe.survey(choice)
    assert [f"{a.name} by {a.engine}" for a in adapters if not a.hidden] == serving
    assert (obstacle, len({adapter.position for adapter in adapters})) == (None, len(adapters))


def test_without_vulkan_or_pytorch_both_remedies_are_named(serve, folder):
    env = with_startup(folder, "probe", "sys.modules['torch'] = None") | {"VK_DRIVER_FILES": "/nonexistent.json"}
    printed = command("backends", "--address", serve(env=env).address).stdout
    assert "Vulkan driver" in printed
    assert 'pip install "tensorbroker[torch]"' in printed


@needs_torch
def test_the_operator_chooses_and_only_the_worker_loads_pytorch(pools, wgsl_backend):
    with tb.connect(pools("torch").address, backend="cpu") as client:
        worker = psutil.Process(client.worker.pid)
        loaded = [any("libtorch" in m.path for m in p.memory_maps()) for p in (worker, worker.parent())]
        assert (client.engine, tb.backends()[2].engine, loaded) == ("torch", "torch", [True, False])
    engines = {row.name: row.engine for row in tb.backends(pools("wgpu").address) if row.available}
    assert (engines[wgsl_backend], engines["cpu"]) == ("wgpu", "numpy")


def test_the_argument_comes_before_the_variable(monkeypatch):
    monkeypatch.setenv("TENSORBROKER_ENGINE", "cuda")
    with pytest.raises(ValueError, match="TENSORBROKER_ENGINE: 'cuda' is not one of auto, wgpu, torch"):
        tb.LocalPool()
    assert "TENSORBROKER_ENGINE: 'cuda' is not one of" in command("serve").stderr
    with tb.LocalPool(engine=" WGPU ") as pool, tb.connect(pool.address, backend="cpu") as client:
        assert client.engine == "numpy"


def test_an_engine_that_is_not_installed_is_refused_with_its_remedy(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(tb.BackendUnavailable, match=r'needs PyTorch: pip install "tensorbroker\[torch\]"'):
        tb.LocalPool(engine="torch")
    refusal = command("worker", "tcp://127.0.0.1:1", "--insecure", "--engine", "torch").stderr
    assert refusal.startswith("tensorbroker: the torch engine needs PyTorch")
