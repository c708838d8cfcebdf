"""The model of the serving benchmarks: four layers of width 2,048, one row for each request."""

from collections.abc import Callable

import numpy as np
import zmq

import tensorbroker as tb
from benchmarks.measure import cuda_torch

WIDTH = 2048
Model = Callable[[np.ndarray], np.ndarray]


def weights() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((4, WIDTH, WIDTH), "float32") * np.float32((2 / WIDTH) ** 0.5)


def rows(count: int) -> tuple[np.ndarray, np.ndarray]:
    """A different request for each client, and its right answer."""
    inputs = outputs = np.random.default_rng(1).random((count, 1, WIDTH), "float32")
    for layer in weights():
        outputs = np.maximum(outputs[:, 0] @ layer, 0)[:, None]
    return inputs, outputs


def publish() -> None:
    tb.publish("perceptron", {str(number): layer for number, layer in enumerate(weights())})


def on_pool(address: str) -> Model:
    client = tb.connect(address, backend="gpu")
    layers = tb.lookup("perceptron", device=client.device)

    @tb.compile
    def forward(x: tb.Tensor) -> tb.Tensor:
        for layer in layers.values():
            x = tb.maximum(x @ layer, 0)
        return x

    return lambda x: forward(x).numpy()


def _on_torch() -> Model:
    torch = cuda_torch()
    torch.set_num_threads(1)
    layers = list(torch.from_numpy(weights()).cuda())

    @torch.inference_mode()
    def forward(rows: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(rows).pin_memory().to("cuda", non_blocking=True)
        for layer in layers:
            x = torch.relu(x @ layer)
        answer = x.to("cpu", non_blocking=True)  # a copy that does not block lands in pinned memory
        torch.cuda.synchronize()
        return answer.numpy()

    return forward


def on_server(address: str) -> Model:
    socket = zmq.Context().socket(zmq.DEALER)
    socket.connect(address)

    def forward(x: np.ndarray) -> np.ndarray:
        socket.send(x)
        return np.frombuffer(socket.recv(), "float32").reshape(x.shape)

    return forward


def batching_server(address: str) -> None:
    """The least that a server can be: no sessions, no checks, one model."""
    forward = _on_torch()
    for count in range(1, 65):
        forward(np.zeros((count, WIDTH), "float32"))
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(address)
    while True:
        waiting = [socket.recv_multipart()]
        try:
            while len(waiting) < 64:
                waiting.append(socket.recv_multipart(zmq.NOBLOCK))
        except zmq.Again:
            pass
        answers = forward(np.stack([np.frombuffer(row, "float32") for _, row in waiting]))
        for (peer, _), answer in zip(waiting, answers):
            socket.send_multipart([peer, answer.tobytes()])
