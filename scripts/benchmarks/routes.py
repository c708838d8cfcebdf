"""The device's time for one model through each way in from PyTorch, beside its ONNX file."""

from collections.abc import Callable, Iterator
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks import seeded_minilm, sentences
from benchmarks.measure import Row, check, in_turns, need
from benchmarks.seeded_minilm import TOLERANCE, strict_torch

_INPUTS, _OUTPUTS = ("input_ids", "attention_mask", "token_type_ids"), ("last_hidden_state", "pooler_output")
_SHAPES, _REPEATS = ((32, 128), (1, 24)), 20

Inputs = dict[str, np.ndarray]
Route = Callable[[Inputs], Any]


def _bert(folder: str) -> Any:
    torch = strict_torch()
    import transformers

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.bert = transformers.BertModel.from_pretrained(f"{folder}/bert")

        def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> tuple[Any, ...]:
            outputs = self.bert(input_ids, attention_mask, token_type_ids)
            return tuple(outputs[name] for name in _OUTPUTS)

    return Encoder().eval()


def _request(shape: tuple[int, int]) -> Inputs:
    ids = np.random.default_rng(0).integers(1000, 30_000, shape)
    ids[1:2, shape[1] // 2 :] = 0
    return sentences.inputs(ids) | {"attention_mask": (ids > 0).astype(ids.dtype)}


def _routes(module: Any, folder: str) -> dict[str, Route]:
    torch = strict_torch()
    example = tuple(map(torch.from_numpy, _request((3, 9)).values()))
    named = tuple([{0: "batch", 1: "length"}] * len(example))
    torch.onnx.export(module, example, f"{folder}/bert.onnx", dynamic_shapes=named, verbose=False)
    dynamic = tuple([dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)] * len(example))
    models = {
        "ONNX": tb.onnx.load(f"{folder}/bert.onnx"),
        "tb.torch.load": tb.torch.load(module, example, dynamic),
        "tb.transformers.load": tb.transformers.load(f"{folder}/bert"),
    }
    compiled = torch.compile(module, backend=seeded_minilm.backend(), dynamic=True)

    def answers(model: Any, inputs: Inputs) -> list[np.ndarray]:
        return [x.numpy() for x in model(**inputs)]

    routes: dict[str, Route] = {name: partial(answers, model) for name, model in models.items()}
    return routes | {"compile": lambda inputs: compiled(*[torch.from_numpy(inputs[name]) for name in _INPUTS])}


def _milliseconds(client: tb.Client, route: Route, inputs: Inputs) -> float:
    before = client.stats().device_seconds
    for _ in range(_REPEATS):
        route(inputs)
    return (client.stats().device_seconds - before) / _REPEATS * 1e3


def run(address: str) -> Iterator[Row]:
    need("sentence_transformers", "onnxscript")
    with tb.connect(address, backend="gpu", op_fallback=False) as client, TemporaryDirectory() as folder:
        seeded_minilm.save(folder)
        routes = _routes(module := _bert(folder), folder)
        for inputs in map(_request, _SHAPES):
            states, pooled = module(*[strict_torch().from_numpy(inputs[name]) for name in _INPUTS])
            for route in routes.values():
                answers, seen = route(inputs), inputs["attention_mask"] > 0
                check(np.asarray(answers[0])[seen], states.numpy()[seen], TOLERANCE)
                check(answers[1], pooled, TOLERANCE)
        for shape in _SHAPES:
            sides = [partial(_milliseconds, client, route, _request(shape)) for route in routes.values()]
            times = dict(zip(routes, in_turns(*sides, rounds=5, uncounted=3)))
            peer = times.pop("ONNX")
            for name, ours in times.items():
                work = f"{name}, {shape[0]} x {shape[1]}, the device's time"
                yield Row(work, "ms", ours, "its ONNX file", peer, ours / peer, at_most=1.1)
