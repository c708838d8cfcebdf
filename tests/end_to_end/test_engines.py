"""Which engine serves, and that only a worker pays for PyTorch."""

import os
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

import tensorbroker as tb
from support.cards import AS_CARD, stand_in_card
from support.network import Team, ready_at
from support.pools import command, with_startup
from tensorbroker_broker.pool import events
from tensorbroker_broker.pool.policy import Policy
from tensorbroker_broker.pool.state import Pool
from tensorbroker_protocol.host.cuda import NVIDIA
from tensorbroker_protocol.messages.control import OR_TORCH, Adapter, Capabilities, Obstacle, Survey
from tensorbroker_worker import probe

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="PyTorch is not installed")
SOFTWARE, BUILT_IN = Adapter(3, "llvmpipe", True), Adapter(0, "Iris", False, "i", integrated=True)
VULKAN, CUDA = Adapter(1, "card", False, "c", vendor=NVIDIA), Adapter(0, "card", False, "c", engine="torch")
OLD, OLD_IN_CUDA = Adapter(2, "V100", False, "v", vendor=NVIDIA), Adapter(1, "V100", False, "v", engine="torch")
LACKING, BROKEN = OLD_IN_CUDA.replace(passed_over=Obstacle("no sm_70", "")), Obstacle("broken", "Mend it.")
RADEON = Adapter(4, "Radeon", False, "r")


def surveyed(monkeypatch, choice, wgpu_has, torch_has):
    surveys = {
        "wgpu": Survey(tuple(wgpu_has), None if wgpu_has else Obstacle("no Vulkan", f"Install it. {OR_TORCH}")),
        "torch": Survey((), torch_has) if torch_has is BROKEN else Survey(tuple(torch_has), None),
    }
    monkeypatch.setattr(probe.registry, "survey", surveys.get)
    monkeypatch.setattr(probe, "find_spec", lambda name: name)
    monkeypatch.setattr(probe.cuda, "has_driver", lambda: True)
    monkeypatch.setattr(probe, "_ask_pytorch", lambda seconds: lambda: surveys["torch"])
    return probe.survey(choice)


@pytest.mark.parametrize(
    ("choice", "wgpu_has", "torch_has", "serving"),
    [
        ("auto", [VULKAN, SOFTWARE], [CUDA], "card by torch, llvmpipe by wgpu"),
        ("auto", [], [CUDA], "card by torch"),
        ("auto", [BUILT_IN, RADEON], [CUDA], "card by torch, Radeon by wgpu"),
        ("auto", [VULKAN, OLD], [CUDA, LACKING], "card by torch, V100 by wgpu (no sm_70)"),
        ("auto", [VULKAN, SOFTWARE], BROKEN, "card by wgpu (broken), llvmpipe by wgpu"),
        ("auto", [BUILT_IN], [LACKING], "Iris by wgpu (no sm_70)"),
        ("auto", [OLD], [CUDA], "card by torch"),
        ("wgpu", [VULKAN], [CUDA], "card by wgpu"),
        ("torch", [BUILT_IN, VULKAN, SOFTWARE], [CUDA], "card by torch, llvmpipe by wgpu"),
        ("torch", [VULKAN, OLD], [CUDA, LACKING], "card by torch (no sm_70)"),
    ],
)
def test_a_card_has_the_best_engine_that_supports_it(monkeypatch, choice, wgpu_has, torch_has, serving):
    adapters, obstacle = surveyed(monkeypatch, choice, wgpu_has, torch_has)
    shown = [a for a in adapters if not a.hidden]
    notes = [f" ({a.passed_over.reason})" if a.passed_over else "" for a in shown]
    assert ", ".join(f"{a.name} by {a.engine}{note}" for a, note in zip(shown, notes)) == serving
    assert (obstacle, len({adapter.position for adapter in adapters})) == (None, len(adapters))
    assert adapters[0].fallback == (
        VULKAN.position if choice == "auto" and "torch" in serving and VULKAN in wgpu_has else None
    )


def test_with_no_engine_for_the_card_nobody_is_told_to_install_the_pytorch_that_is_there(monkeypatch):
    assert surveyed(monkeypatch, "auto", [], BROKEN).obstacle == Obstacle(
        "no Vulkan, and broken", "Install it. Mend it."
    )
    assert surveyed(monkeypatch, "auto", [SOFTWARE], BROKEN).obstacle == BROKEN


@pytest.mark.parametrize("has_served", [False, True])
def test_only_a_card_that_never_started_changes_its_engine(has_served):
    pool = Pool(Policy(cpu_workers=0), 1, "store", 0)
    adapters = (CUDA.replace(fallback=VULKAN.position), VULKAN.replace(hidden="PyTorch serves it"))
    started = pool.handle(events.Surveyed(Survey(adapters, None)), 0)
    if has_served:
        pool.handle(events.WorkerReady("gpu0", 7, "address", Capabilities("card", (), (), "wgpu")), 0)
    for now in (100, 200, 300):
        started += pool.handle(events.WorkerExited("gpu0", "crashed"), now) + pool.start_due(now + 90)
    last = CUDA.position if has_served else VULKAN.position
    assert [action.adapter for action in started] == [CUDA.position, CUDA.position, last, last]


@pytest.fixture
def card(wgsl_backend):
    """The UUID of the adapter that AS_CARD makes a card of."""
    return next(a.uuid for a in probe.survey("wgpu").adapters if a.software == (wgsl_backend == "software"))


def with_pytorch(folder, code):
    """An environment whose PyTorch is this code."""
    Path(folder, "torch.py").write_text(code)
    return with_startup(folder, "probe", AS_CARD)


def passed_over(address, **keys):
    with tb.connect(address, backend="gpu", host_threshold=0, **keys) as client:
        assert ((tb.arange(3.0) * 2).tolist(), client.engine, client.stats().dispatches > 0) == (
            [0, 2, 4],
            "wgpu",
            True,
        )
        row = tb.backends()[0]
    assert (row.available, row.reason, row.engine) == (True, None, "wgpu")
    return row


@pytest.mark.parametrize(
    ("pytorch", "cause", "remedy"),
    [
        (
            "__version__ = '2.13.0+cpu'\nclass version: cuda = None",
            "2.13.0+cpu is not built for CUDA",
            "a build that is",
        ),
        (
            "raise ImportError('libcudnn.so.9: no such file')",
            "(ImportError: libcudnn.so.9: no such file)",
            "Reinstall",
        ),
        ("import os; os.abort()", "PyTorch crashed (Aborted)", "Reinstall"),
        ("import time; time.sleep(600)", "PyTorch took more than 8 s", "--start-timeout"),
    ],
    ids=["built for the CPU", "cannot be imported", "crashes", "hangs"],
)
def test_wgpu_serves_beside_a_pytorch_that_cannot_and_the_cause_is_shown(
    serve, folder, cuda, card, pytorch, cause, remedy
):
    cuda(card)
    flags = ["--start-timeout", "10"] if "sleep" in pytorch else []
    address = serve("--engine", "auto", "--cpu-workers", "0", *flags, env=with_pytorch(folder, pytorch)).address
    row = passed_over(address)
    assert cause in row.passed_over and remedy in row.remedy
    printed = command("backends", "--address", address).stdout
    assert f"passed over: {row.passed_over}" in printed and f"remedy: {row.remedy}" in printed


@needs_torch
def test_wgpu_takes_over_on_a_joined_host_when_pytorch_fails_its_self_test(folder, card):
    wrong = "from support import card_on_cpu as c; c.launch = lambda *x, f=c.launch, **y: f(*x, **y) + 1"
    code = f"{AS_CARD}\nif {{'probe', 'torch'}} & {{*sys.orig_argv}}: {stand_in_card(card)}; {wrong}"
    with Team(folder) as team:
        team.serve("--cpu-workers", "0")
        ready_at(team.join("--engine", "auto", env=with_startup(folder, "probe", code)))
        row = passed_over(team.address, **team.keys("alice"))
    assert "PyTorch failed its self-test" in row.passed_over and "came out as [3.0, 7.0," in row.passed_over


@pytest.mark.parametrize("driver", ["no driver", "no card"])
def test_a_host_without_an_nvidia_card_does_not_import_pytorch(serve, folder, cuda, tmp_path, driver):
    cuda()
    if driver == "no driver":
        (tmp_path / "libcuda.so.1").write_text("no library, and the loader stops at it")
    env = with_pytorch(folder, f"open({folder!r} + '/imported', 'w')")
    assert tb.backends(serve("--engine", "auto", env=env).address)[0].engine == "wgpu"
    assert not Path(folder, "imported").exists()


def test_the_cause_of_a_failed_start_is_the_error_and_not_the_advice_after_it(serve, folder):
    error = "RuntimeError('CUDA error: no kernel image\\nCompile with TORCH_USE_CUDA_DSA.')"
    code = (
        f"from tensorbroker_worker import selftest; selftest.check = lambda *given: (_ for _ in ()).throw({error})"
    )
    address = serve("--no-gpu", env=with_startup(folder, "serve", code)).address
    assert tb.backends(address)[2].reason.endswith("RuntimeError: CUDA error: no kernel image")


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
