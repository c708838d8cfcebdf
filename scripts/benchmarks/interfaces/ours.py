"""Each interface, as a function from a batch's size to the call that is timed. The default client is the pool's."""

import json
import select
from collections.abc import Callable
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks.interfaces import by_hand, workloads

Calls = Callable[[int], Callable[[], np.ndarray]]


class Setting(NamedTuple):
    workload: workloads.Workload
    folder: Path
    precision: str
    port: int = 0  # of the pool's API

    def on_arrays(self, function: Callable[..., np.ndarray]) -> Calls:
        def call(batch: int) -> Callable[[], np.ndarray]:
            inputs = workloads.arrays(self.workload, self.folder, batch)
            return lambda: function(*inputs())

        return call


def compiled(setting: Setting) -> Calls:
    if setting.workload.trains:
        return lambda batch: setting.on_arrays(_training(setting))(batch)
    weights = by_hand.weights(setting.folder, partial(tb.publish, setting.workload.name))
    function = tb.compile(lambda images: by_hand.with_layers(weights, images), precision=setting.precision)
    return setting.on_arrays(lambda images: function(images).numpy())


def _training(setting: Setting) -> Callable[..., np.ndarray]:
    optimiser = tb.optim.Adam(workloads.LEARNING_RATE)
    weights = by_hand.weights(setting.folder, lambda stored: {name: tb.asarray(x) for name, x in stored.items()})
    state = optimiser.init(weights)

    @tb.compile(precision=setting.precision)
    def step(weights: dict, state: dict, images: tb.Tensor, labels: tb.Tensor) -> tuple:
        with_gradients = tb.value_and_grad(lambda w: tb.nn.cross_entropy(by_hand.with_layers(w, images), labels))
        loss, gradients = with_gradients(weights)
        return *optimiser.update(weights, gradients, state), loss

    def train(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        nonlocal weights, state
        weights, state, loss = step(weights, state, images, labels)
        return loss.numpy()

    return train


def session(setting: Setting) -> Calls:
    opened = tb.onnx.InferenceSession(setting.folder / "model.onnx", precision=setting.precision)
    return through(opened, setting)


def through(opened: object, setting: Setting) -> Calls:
    names = [port.name for port in opened.get_inputs()]
    return setting.on_arrays(lambda *inputs: opened.run(None, dict(zip(names, inputs)))[0])


def pytorch(setting: Setting) -> Calls:
    import torch

    from tensorbroker.torch._backend import backend  # a checkout that is only on PYTHONPATH has no entry point

    torch.set_grad_enabled(False)
    module = workloads.module(setting.workload, setting.folder)
    module.compile(backend=backend, dynamic=True, options={"precision": setting.precision})
    return setting.on_arrays(lambda *inputs: module(*map(torch.from_numpy, inputs)).numpy())


def text(setting: Setting) -> Calls:
    model = tb.transformers.load(setting.folder, precision=setting.precision)

    def call(batch: int) -> Callable[[], np.ndarray]:
        query, passages = workloads.texts(batch)
        return lambda: tb.text.rerank(model, query, passages)

    return call


def http(setting: Setting) -> Calls:
    tb.publish(
        name := f"reranker-{setting.precision}", tb.transformers.load(setting.folder, precision=setting.precision)
    )
    connection = HTTPConnection("127.0.0.1", setting.port)

    def rerank(query: str, passages: list[str]) -> np.ndarray:
        body = json.dumps({"model": name, "query": query, "documents": passages, "return_documents": False})
        if connection.sock and select.select([connection.sock], [], [], 0)[0]:
            connection.close()  # as the server has done, since it was idle
        connection.request("POST", "/v1/rerank", body.encode(), {"Content-Type": "application/json"})
        answer = json.load(connection.getresponse())
        return np.array([x["relevance_score"] for x in sorted(answer["results"], key=lambda x: x["index"])])

    return lambda batch: partial(rerank, *workloads.texts(batch))


def numpy(setting: Setting) -> Calls:
    import tensorbroker.numpy as xp

    weights = by_hand.weights(setting.folder, lambda stored: {name: xp.array(x) for name, x in stored.items()})
    return setting.on_arrays(lambda images: np.array(by_hand.in_numpy(xp, weights, images)))
