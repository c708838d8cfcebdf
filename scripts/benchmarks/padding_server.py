"""A server for MiniLM that pads whatever waits to one of a few shapes, and its client.

A request is a sentence's ids as int64, and its answer is a vector for each token as float32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import zmq

from benchmarks.measure import cuda_torch
from benchmarks.sentences import HEADS, LAYERS, WIDTH, Model, graph

_LENGTHS = (16, 24, 32, 48, 64, 96, 128)
_BATCHES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48)


def save_weights(path: str) -> None:
    """The export has lost its matrices' names, which their nodes keep."""
    import onnx

    arrays = {weight.name: onnx.numpy_helper.to_array(weight) for weight in graph().graph.initializer}
    for node in graph().graph.node:
        if node.op_type == "MatMul" and node.input[1] in arrays:
            name = node.name.strip("/").replace("/", ".").replace("MatMul", "weight")
            arrays[name] = arrays.pop(node.input[1]).T
    np.savez(path, **arrays)


def _encoder(path: str, dtype: str) -> Callable[[Any], Any]:
    """A function of ids on the GPU. An id of 0 is hidden."""
    torch = cuda_torch()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    nn, w = (
        torch.nn.functional,
        {
            name: torch.tensor(array).contiguous().to("cuda", getattr(torch, dtype))
            for name, array in np.load(path).items()
        },
    )
    for prefix in (f"encoder.layer.{number}.attention.self" for number in range(LAYERS)):
        for kind in ("weight", "bias"):
            w[f"{prefix}.{kind}"] = torch.cat([w[f"{prefix}.{part}.{kind}"] for part in ("query", "key", "value")])
    places = w["embeddings.position_embeddings.weight"] + w["embeddings.token_type_embeddings.weight"][0]

    def linear(x: Any, name: str) -> Any:
        return nn.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return nn.layer_norm(x, (WIDTH,), w[f"{name}.LayerNorm.weight"], w[f"{name}.LayerNorm.bias"], 1e-12)

    def forward(ids: Any) -> Any:
        x = norm(nn.embedding(ids, w["embeddings.word_embeddings.weight"]) + places[: ids.shape[1]], "embeddings")
        seen = (ids != 0)[:, None, None]
        for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
            heads = linear(x, f"{layer}.attention.self").view(*ids.shape, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            mixed = nn.scaled_dot_product_attention(*heads, seen).transpose(1, 2).reshape(x.shape)
            x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            hidden = nn.gelu(linear(x, f"{layer}.intermediate.dense"))
            x = norm(x + linear(hidden, f"{layer}.output.dense"), f"{layer}.output")
        return x.float()

    return forward


def client(address: str) -> Model:
    socket = zmq.Context().socket(zmq.DEALER)
    socket.connect(address)

    def ask(ids: np.ndarray) -> np.ndarray:
        socket.send(ids)
        return np.frombuffer(socket.recv(), "float32").reshape(1, -1, WIDTH)

    return ask


def serve(path: str, dtype: str, address: str) -> None:
    """Each shape is a CUDA graph that includes the pinned copies."""
    torch, forward, shapes = cuda_torch(), _encoder(path, dtype), {}
    for shape in [(batch, length) for batch in _BATCHES for length in _LENGTHS]:
        given = torch.ones(shape, dtype=torch.int64, pin_memory=True)
        answers, captured = torch.empty((*shape, WIDTH), pin_memory=True), torch.cuda.CUDAGraph()
        forward(given.cuda())
        with torch.cuda.graph(captured):
            answers.copy_(forward(given.to("cuda", non_blocking=True)), non_blocking=True)
        shapes[shape] = (captured, given.numpy(), answers.numpy())
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(address)
    while True:
        requests = [socket.recv_multipart()]
        while len(requests) < _BATCHES[-1] and socket.get(zmq.EVENTS) & zmq.POLLIN:
            requests.append(socket.recv_multipart())
        rows = [np.frombuffer(content, "int64") for _, content in requests]
        batch = min(size for size in _BATCHES if size >= len(rows))
        captured, given, answers = shapes[batch, min(n for n in _LENGTHS if n >= max(map(len, rows)))]
        given[:, 0], given[:, 1:] = 1, 0
        for place, row in zip(given, rows):
            place[: row.size] = row
        captured.replay()
        torch.cuda.synchronize()
        for (peer, _), row, answer in zip(requests, rows, answers):
            socket.send_multipart([peer, answer[: row.size].tobytes()])
