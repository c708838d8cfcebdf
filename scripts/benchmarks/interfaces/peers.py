"""What a user would run instead, in a process of its own, from host arrays to a host array."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.interfaces import ours, workloads
from benchmarks.interfaces.ours import Calls, Setting
from tensorbroker_protocol.host.linux import usable_cores


def onnxruntime(setting: Setting) -> Calls:
    from benchmarks.measure import cpu_session

    return ours.through(cpu_session(str(setting.folder / "model.onnx")), setting)


def _work(setting: Setting, device: str) -> tuple[Callable[..., Any], Callable[[], None]]:
    """A function of tensors on the device, and one that undoes the training that it has done."""
    import torch

    trains, dtype = setting.workload.trains, getattr(torch, setting.precision, torch.float32)
    torch.set_num_threads(usable_cores() if device == "cpu" else min(8, usable_cores()))
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    module = workloads.module(setting.workload, setting.folder, is_masked_already=True).to(device)
    if not trains:
        module.to(dtype=dtype, memory_format=torch.channels_last)

        def narrow(x: Any) -> Any:
            layout = torch.channels_last if x.ndim == 4 else torch.preserve_format
            return x.to(dtype, memory_format=layout) if x.is_floating_point() else x

        return torch.no_grad()(lambda *inputs: module(*map(narrow, inputs)).float()), lambda: None
    first = {name: x.clone() for name, x in module.state_dict().items()}
    optimiser = torch.optim.Adam(
        module.parameters(), workloads.LEARNING_RATE, fused=True, capturable=device != "cpu"
    )

    def step(images: Any, labels: Any) -> Any:
        optimiser.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=dtype != torch.float32, cache_enabled=False):
            loss = torch.nn.functional.cross_entropy(module(images), labels)
        loss.backward()
        optimiser.step()
        return loss.detach()

    def undo() -> None:
        module.load_state_dict(first)
        for state in optimiser.state.values():
            for x in state.values():
                x.zero_()

    return step, undo


def on_cpu(setting: Setting) -> Calls:
    import torch

    def call(batch: int) -> Callable[[], np.ndarray]:
        work, _ = _work(setting, "cpu")
        return setting.on_arrays(lambda *inputs: work(*map(torch.from_numpy, inputs)).numpy())(batch)

    return call


def _on_card(setting: Setting, batch: int, is_graph: bool) -> Callable[[], np.ndarray]:
    import torch

    (work, undo), inputs = _work(setting, "cuda"), workloads.arrays(setting.workload, setting.folder, batch)
    pinned = [torch.from_numpy(x).pin_memory() for x in inputs()]

    def compute() -> Any:
        return work(*[x.to("cuda", non_blocking=True) for x in pinned])

    def run() -> None:
        answer.copy_(compute(), non_blocking=True)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        answer = [compute().cpu() for _ in range(2)][-1].contiguous().pin_memory()
    if is_graph:
        # If it sees a capture, transformers may build a mask that hides nothing, which makes attention slower.
        with torch.cuda.graph(graph, stream=stream), mock.patch("torch.cuda.is_current_stream_capturing", bool):
            run()
    undo()

    def call() -> np.ndarray:
        for staged, x in zip(pinned, inputs()):
            staged.copy_(torch.from_numpy(x))
        graph.replay() if is_graph else run()
        torch.cuda.synchronize()
        return torch.from_numpy(np.empty_like(answer.numpy())).copy_(answer).numpy()

    return call


def eager(setting: Setting) -> Calls:
    return partial(_on_card, setting, is_graph=False)


def graphed(setting: Setting) -> Calls:
    return partial(_on_card, setting, is_graph=True)
