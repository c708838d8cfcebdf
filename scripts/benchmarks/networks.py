"""The models of the `models` group, with seeded weights: as PyTorch modules, and exported to ONNX."""

import copy
import io
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from benchmarks.measure import cuda_torch

Model = Callable[[np.ndarray], np.ndarray]
_VOCABULARY, _TOKENS = 30522, 128
_ENCODERS = {"MiniLM": (384, 6), "BERT-base": (768, 12)}  # the width and the layers
_IMAGES = {"MobileNetV2": "mobilenet_v2", "ResNet-18": "resnet18", "ResNet-50": "resnet50"}


@cache
def build(name: str) -> Any:
    import torch

    class Encoder(torch.nn.Module):
        """PyTorch has a fused path for these layers, which makes it the harder peer."""

        def __init__(self, width: int, layers: int) -> None:
            super().__init__()
            self.words = torch.nn.Embedding(_VOCABULARY, width)
            self.places = torch.nn.Parameter(torch.randn(_TOKENS, width))
            self.norm = torch.nn.LayerNorm(width)
            layer = torch.nn.TransformerEncoderLayer(width, 12, 4 * width, activation="gelu", batch_first=True)
            self.layers = torch.nn.TransformerEncoder(layer, layers)
            with torch.no_grad():
                for parameter in self.layers.parameters():
                    parameter += 0.02 * torch.randn_like(parameter)  # the layers start as copies of one

        def forward(self, ids: Any) -> Any:
            tokens = self.layers(self.norm(self.words(ids) + self.places))
            return tokens.mean(1) if name == "BERT-base" else tokens

    torch.manual_seed(0)
    torch.set_num_threads(1)
    if name in _ENCODERS:
        return Encoder(*_ENCODERS[name]).eval()
    import torchvision

    module = getattr(torchvision.models, _IMAGES[name])()
    # One pass in training mode gives the norms real statistics. Without them the signal dies out.
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        # As after training, a deep network's branches are small, or they would magnify every rounding.
        for layer in module.modules():
            if hasattr(layer, "bn3"):
                layer.bn3.weight.fill_(0.2)
        module(torch.rand(2, 3, 224, 224))
    return module.eval()


def request(name: str, batch: int, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return (
        rng.integers(_VOCABULARY, size=(batch, _TOKENS))
        if name in _ENCODERS
        else rng.random((batch, 3, 224, 224), "float32")
    )


@cache
def exported(name: str) -> bytes:
    import torch

    module, file, axes = build(name), io.BytesIO(), {"x": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.from_numpy(request(name, 2)),)
        torch.onnx.export(
            module, example, file, input_names=["x"], dynamic_axes=axes, opset_version=17, dynamo=False
        )
    return file.getvalue()


def expected(name: str, x: np.ndarray) -> np.ndarray:
    """In float64, by the plain layers. PyTorch's fused encoder differs from them in the fourth digit."""
    torch = cuda_torch()
    given = torch.from_numpy(x).cuda()
    with torch.enable_grad():  # which turns the fused path off
        return (
            copy.deepcopy(build(name))
            .double()
            .cuda()(given.double() if given.is_floating_point() else given)
            .detach()
            .cpu()
            .numpy()
        )


def in_float16(name: str, x: np.ndarray) -> Model:
    """As a CUDA graph between pinned copies, with images in the layout that tensor cores like."""
    torch = cuda_torch()
    torch.set_num_threads(8)
    torch.backends.cudnn.benchmark = True
    layout = {"dtype": torch.float16, "memory_format": torch.channels_last}
    module, given = copy.deepcopy(build(name)).cuda().to(**layout), torch.from_numpy(x).pin_memory()

    def compute() -> Any:
        on_card = given.to("cuda", non_blocking=True)
        return module(on_card.to(**layout) if x.ndim == 4 else on_card).float()

    with torch.no_grad():
        answer, graph = compute().cpu().pin_memory(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            answer.copy_(compute(), non_blocking=True)

    def forward(x: np.ndarray, weights: object = module) -> np.ndarray:
        given.copy_(torch.from_numpy(x))
        graph.replay()
        torch.cuda.synchronize()
        return answer.numpy().copy()

    return forward


def as_cuda_graph(name: str, x: np.ndarray) -> Model:
    """In float32, between copies through pinned memory. The caller owns each answer."""
    torch = cuda_torch()
    torch.set_num_threads(8)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    module, given = copy.deepcopy(build(name)).cuda(), torch.from_numpy(x).pin_memory()
    with torch.no_grad():
        on_card, graph = given.cuda(), torch.cuda.CUDAGraph()
        answer = module(on_card).cpu().contiguous().pin_memory()
        with torch.cuda.graph(graph):
            result = module(on_card)

    def forward(x: np.ndarray, weights: object = module) -> np.ndarray:
        given.copy_(torch.from_numpy(x))
        on_card.copy_(given, non_blocking=True)
        graph.replay()
        answer.copy_(result)
        return torch.from_numpy(np.empty_like(answer.numpy())).copy_(answer).numpy()

    return forward
