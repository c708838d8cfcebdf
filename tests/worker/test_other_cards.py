"""The torch engine on cards and installs that the tests do not have, each modelled as its makers document it."""

import sys
import weakref
from contextlib import nullcontext
from importlib import import_module
from math import prod
from types import SimpleNamespace

import numpy as np
import pytest

from support.arrays import sample
from support.rig import Rig
from tensorbroker_protocol.host import cuda
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import pack_structure
from tensorbroker_protocol.ops.rules import Product
from tensorbroker_worker import selftest
from tensorbroker_worker.backends.torch.compiler import costs
from tensorbroker_worker.backends.torch.compiler.steps import Step, whole
from tensorbroker_worker.scheduling.memory import Value

torch = pytest.importorskip("torch")
ENGINE = "tensorbroker_worker.backends.torch"


def raising(error):
    def fail(*arguments):
        raise error

    return fail


class Nvrtc:
    """Its programs are their options."""

    def __init__(self, *architectures):
        self.nvrtcGetSupportedArchs = lambda: (0, list(architectures))
        self.nvrtcCreateProgram = lambda *source: (0, [])
        self.nvrtcDestroyProgram = list.clear
        self.nvrtcGetCUBINSize = self.nvrtcGetPTXSize = lambda program: (0, 0)
        self.nvrtcGetCUBIN = lambda program, image: (image.extend(b"cubin " + program[0]), None)
        self.nvrtcGetPTX = lambda program, image: (image.extend(b"PTX " + program[0]), None)
        self.nvrtcCompileProgram = lambda program, count, options: (program.append(options[0].split(b"=")[1]),)


@pytest.fixture
def kernels(monkeypatch):
    """With CUDA 13's NVRTC."""
    try:
        import_module("cuda.bindings")
    except ImportError:
        monkeypatch.setitem(sys.modules, "cuda.bindings", SimpleNamespace(driver=None, nvrtc=None))
    module = import_module(f"{ENGINE}.card.kernels")
    monkeypatch.setattr(module, "nvrtc", Nvrtc(75, 80, 86, 89, 90, 100, 120))
    monkeypatch.setattr(module, "driver", SimpleNamespace(cuDriverGetVersion=lambda: (0, 13000)))
    monkeypatch.setattr(module, "architectures", module.architectures.__wrapped__)
    return module


@pytest.fixture
def survey(monkeypatch, kernels):
    """What stands against a card of this compute capability, in a sound install for CUDA 13."""

    def flaw(capability=90, built="sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"):
        card = SimpleNamespace(name="the card", major=capability // 10, minor=capability % 10)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda number: card)
        monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
        adapters, obstacle = import_module(f"{ENGINE}.backend").survey()
        return ". ".join(obstacle or adapters[0].passed_over or ())

    monkeypatch.setattr(cuda, "visible_cards", lambda: ["uuid"])
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", int)
    monkeypatch.setattr(torch.backends.cudnn.m, "version", int)
    return flaw


def test_a_card_is_taken_only_if_pytorch_and_nvrtc_have_its_architecture(survey):
    assert [survey(capability) for capability in (75, 89, 90, 103, 130)] == [""] * 5
    assert "no kernels for the card, which is sm_70" in survey(70) and "driver" not in survey(70)
    assert "sm_120" in survey(120, "sm_80 sm_90 compute_90a") and "sm_80" in survey(80, "sm_86")
    assert (survey(120, "sm_80 compute_90"), survey(103, "sm_100f")) == ("", "")
    assert "NVRTC" in survey(70, "sm_70 sm_80")


def test_each_flaw_of_an_install_is_named_with_its_remedy(survey, kernels, monkeypatch):
    """Each is one that is found before the last."""
    monkeypatch.setattr(torch.backends.cudnn.m, "version", raising(RuntimeError("cuDNN version incompatibility")))
    assert "cuDNN version incompatibility" in survey() and "LD_LIBRARY_PATH" in survey()
    monkeypatch.setattr(kernels.nvrtc, "nvrtcGetSupportedArchs", raising(RuntimeError("no libnvrtc.so.12")))
    assert "cannot load NVRTC (RuntimeError: no libnvrtc.so.12)" in survey()
    monkeypatch.delattr(sys.modules[f"{ENGINE}.card"], "kernels")
    monkeypatch.delitem(sys.modules, kernels.__name__)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert "needs cuda-bindings" in survey() and 'pip install "cuda-bindings==13.*"' in survey()
    monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError("The NVIDIA driver is too old.\nSee a page.")))
    assert "too old). Install an NVIDIA driver that supports CUDA 13.0" in survey()
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "is not built for CUDA" in survey()
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    assert "is older than 2.10" in survey()


@pytest.mark.parametrize(
    ("capability", "image"), [(90, b"cubin sm_90"), (103, b"PTX compute_100"), (130, b"PTX compute_120")]
)
def test_a_card_that_is_newer_than_nvrtc_gets_ptx(kernels, capability, image):
    assert kernels.Module("", capability)._image == image


def test_no_graph_outlives_the_workspace_of_its_products(monkeypatch):
    """Since pytorch/pytorch#175276, dropping any graph frees the workspace into the pool that it came from."""
    shared = "the pool of all tensors, which gives freed memory to anyone"
    state = SimpleNamespace(workspace=SimpleNamespace(pool=shared, is_freed=False), capturing=None)

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self.own, self.workspace, state.capturing = pool or object(), None, weakref.proxy(self)
            self.reset = weakref.finalize(self, free)

        def capture_end(self):
            state.capturing = None

        def pool(self):
            return self.own

    def free():
        if state.workspace is not None:
            state.workspace.is_freed, state.workspace = True, None

    def product():
        state.workspace = state.workspace or SimpleNamespace(pool=state.capturing.own, is_freed=False)
        state.capturing.workspace = state.workspace

    stream = SimpleNamespace(cuda_stream=0)
    for name, value in {"CUDAGraph": Graph, "stream": nullcontext, "current_stream": lambda: stream}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device, priority=0: stream)
    graphs = import_module(f"{ENGINE}.card.graphs").Graphs(torch.device("meta"), 0)
    for _ in range(2):
        kept = graphs.capture(product)
        graphs.capture(product)
        assert kept.workspace.is_freed and kept.workspace.pool is kept.pool()
        kept = graphs.capture(product)
        graphs.clear()


# From NVIDIA's data sheets: TB/s, and TFLOP/s in float32, float64, TF32 and float16. A T4 has no TF32.
@pytest.mark.parametrize(
    "sheet",
    [(0.32, 8.1, 0.25, 8.1, 65), (1.0, 83, 1.3, 83, 165), (3.35, 67, 67, 494, 989)],
    ids=["T4", "4090", "H100"],
)
def test_a_block_of_a_long_product_takes_a_slices_time_on_any_card(monkeypatch, sheet):
    kinds = ["bytes", ("float32", "highest"), ("float64", "highest"), ("float32", "tf32"), ("float16", "highest")]
    rates, clock = {kind: 1e12 * figure for kind, figure in zip(kinds, sheet)}, [0.0]

    class Card(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            if function.__name__ == "matmul":
                precision = "tf32" if torch.get_float32_matmul_precision() == "high" else "highest"
                clock[0] += 2 * len(x := arguments[0]) ** 3 / rates[str(x.dtype).removeprefix("torch."), precision]
            elif function.__name__ == "neg_":
                clock[0] += 2 * arguments[0].nbytes / rates["bytes"]
            return function(*arguments, **options or {})

    class Event:
        def __init__(self, *device, **options):
            self.synchronize = int

        def record(self):
            self.time = clock[0]

        def elapsed_time(self, end):
            return (end.time - self.time) * 1000

    speeds = import_module(f"{ENGINE}.card.speeds")
    monkeypatch.setattr(torch, "Event", Event)
    with Card():
        traits = speeds.measure(torch.device("meta"), True)
    for dtype, precision in kinds[1:]:
        spec = Spec(dtype, (32768, 32768))
        step = Step(2, "matmul", Product(precision), (whole(0, spec), whole(1, spec)), spec)
        block = costs.block_of(step._replace(seconds=costs.seconds(step, traits)))
        assert 0.25 < 2 * prod(block) / rates[dtype, precision] / costs.PRODUCT_SECONDS <= 1


@pytest.mark.parametrize("change", [raising(AttributeError("no such op")), lambda x, packed, row: x[..., :6]])
def test_layers_run_without_onednn_if_pytorch_has_changed_its_private_calls(monkeypatch, change):
    onednn = import_module(f"{ENGINE}.kernels.onednn")
    is_there = torch.backends.mkldnn.is_available() and "AVX" in torch.backends.cpu.get_cpu_capability()
    assert Rig("torch", adapters=False).device.traits.packs == is_there
    monkeypatch.setattr(onednn, "linear", change)
    rig, x, w = Rig("torch", adapters=False), sample((4, 512)), sample((512, 512))
    assert not rig.device.traits.packs
    values = [Value(Spec("float32", x.shape), x), Value(Spec("float32", w.shape), w, digest="published")]
    structure = pack_structure([*(("input", value.spec, ()) for value in values), ("matmul", (), (0, 1))], [2])
    assert np.array_equal(
        rig.lanes.complete(selftest.Bench(rig.memory, rig.lanes).compute(structure, values)), x @ w
    )
