"""One call of a model on a CPU worker with the torch engine, beside onnxruntime in the caller's process."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import tensorbroker as tb
from benchmarks import networks, sentences
from benchmarks.measure import Row, check, cpu_session, interleaved, need


def _row(name: str, content: bytes, inputs: dict[str, np.ndarray], target: float) -> Row:
    session, model = cpu_session(content), tb.onnx.load(content)
    check(model(inputs), session.run(None, inputs)[0], 1e-4)
    # Each side's threads spin for a while after its last call, and would take the other's cores.
    ours, peer = interleaved(
        lambda: model(inputs).numpy(), partial(session.run, None, inputs), repeats=30, pause=0.3
    )
    return Row(f"{name}, speed", "ms", ours * 1e3, "onnxruntime", peer * 1e3, peer / ours, target)


def run(address: str) -> Iterator[Row]:
    with tb.connect(address, backend="cpu"):
        inputs = sentences.inputs(sentences.sentence(24))
        yield _row("cpu, MiniLM on one sentence", sentences.graph().SerializeToString(), inputs, 0.7)
        need("torchvision")
        image = {"x": networks.request("ResNet-18", 1)}
        yield _row("cpu, ResNet-18 on one image", networks.exported("ResNet-18"), image, 0.6)
