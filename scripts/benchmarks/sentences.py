"""The published MiniLM graph with seeded weights, sentences of natural length, and their peers in PyTorch."""

import os
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from benchmarks.measure import cuda_torch, through_pinned_cache

Model = Callable[[np.ndarray], np.ndarray]

WIDTH, HEADS, LAYERS = 384, 12, 6
SHORTEST, MEDIAN, LONGEST = 4, 24, 128
_SERVER_LENGTHS = (16, 24, 32, 48, 64, 96, 128)
_SERVER_BATCHES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48)


@cache
def graph():
    """MINILM_GRAPH may name a copy of the file, whose float weights need have no data."""
    import onnx
    from huggingface_hub import hf_hub_download

    model = onnx.load(
        os.environ.get("MINILM_GRAPH") or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    )
    rng = np.random.default_rng(0)
    for weight in model.graph.initializer:
        if weight.data_type == onnx.TensorProto.FLOAT:
            values = 0.03 * rng.standard_normal(tuple(weight.dims), "float32") + weight.name.endswith(
                "LayerNorm.weight"
            )
            weight.CopyFrom(onnx.numpy_helper.from_array(values, weight.name))
    return model


def save_weights(path: str) -> None:
    """For the peers. The export has lost its matrices' names, which their nodes keep."""
    import onnx

    arrays = {weight.name: onnx.numpy_helper.to_array(weight) for weight in graph().graph.initializer}
    for node in graph().graph.node:
        if node.op_type == "MatMul" and node.input[1] in arrays:
            name = node.name.strip("/").replace("/", ".").replace("MatMul", "weight")
            arrays[name] = arrays.pop(node.input[1]).T
    np.savez(path, **arrays)


def lengths(count: int, seed: int, median: int = MEDIAN, longest: int = LONGEST) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(np.log(median), 0.7, count).clip(SHORTEST, longest).astype(int)


def sentence(length: int) -> np.ndarray:
    return np.random.default_rng(length).integers(1000, 30_000, (1, length))


def inputs(ids: np.ndarray) -> dict[str, np.ndarray]:
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


@cache
def cases() -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """A sentence of each length, with onnxruntime's answer."""
    import onnxruntime

    session = onnxruntime.InferenceSession(graph().SerializeToString(), providers=["CPUExecutionProvider"])
    every = map(sentence, range(SHORTEST, LONGEST + 1))
    return {ids.size: (ids, session.run(None, inputs(ids))[0]) for ids in every}


def on_pool(address: str) -> Model:
    import tensorbroker as tb

    model = tb.lookup("sentences", device=tb.connect(address, backend="gpu", op_fallback=False).device)
    return lambda ids: model(**inputs(ids)).numpy()


def _encoder(path: str, dtype: str):
    """A function of ids on the GPU. With `padded`, an id of 0 is hidden."""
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

    def linear(x, name: str):
        return nn.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(x, name: str):
        return nn.layer_norm(x, (WIDTH,), w[f"{name}.LayerNorm.weight"], w[f"{name}.LayerNorm.bias"], 1e-12)

    def forward(ids, padded: bool):
        x = norm(nn.embedding(ids, w["embeddings.word_embeddings.weight"]) + places[: ids.shape[1]], "embeddings")
        seen = (ids != 0)[:, None, None] if padded else None
        for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
            heads = linear(x, f"{layer}.attention.self").view(*ids.shape, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
            mixed = nn.scaled_dot_product_attention(*heads, seen).transpose(1, 2).reshape(x.shape)
            x = norm(x + linear(mixed, f"{layer}.attention.output.dense"), f"{layer}.attention.output")
            hidden = nn.gelu(linear(x, f"{layer}.intermediate.dense"))
            x = norm(x + linear(hidden, f"{layer}.output.dense"), f"{layer}.output")
        return x.float()

    return forward


def on_torch(path: str, dtype: str = "float32") -> Model:
    return through_pinned_cache(partial(_encoder(path, dtype), padded=False))


def on_server(address: str) -> Model:
    import zmq

    socket = zmq.Context().socket(zmq.DEALER)
    socket.connect(address)

    def ask(ids: np.ndarray) -> np.ndarray:
        socket.send(ids)
        return np.frombuffer(socket.recv(), "float32").reshape(1, -1, WIDTH)

    return ask


def padding_server(address: str, path: str, dtype: str = "float32") -> None:
    """Pads whatever waits to one of a few shapes, and replays a CUDA graph that includes the pinned copies."""
    import zmq

    torch, forward, shapes = cuda_torch(), _encoder(path, dtype), {}
    for shape in [(batch, length) for batch in _SERVER_BATCHES for length in _SERVER_LENGTHS]:
        given = torch.ones(shape, dtype=torch.int64, pin_memory=True)
        answers, captured = torch.empty((*shape, WIDTH), pin_memory=True), torch.cuda.CUDAGraph()
        forward(given.cuda(), True)
        with torch.cuda.graph(captured):
            answers.copy_(forward(given.to("cuda", non_blocking=True), True), non_blocking=True)
        shapes[shape] = (captured, given.numpy(), answers.numpy())
    socket = zmq.Context().socket(zmq.ROUTER)
    socket.bind(address)
    while True:
        requests = [socket.recv_multipart()]
        while len(requests) < _SERVER_BATCHES[-1] and socket.get(zmq.EVENTS) & zmq.POLLIN:
            requests.append(socket.recv_multipart())
        rows = [np.frombuffer(content, "int64") for _, content in requests]
        batch = min(size for size in _SERVER_BATCHES if size >= len(rows))
        captured, given, answers = shapes[batch, min(n for n in _SERVER_LENGTHS if n >= max(map(len, rows)))]
        given[:, 0], given[:, 1:] = 1, 0
        for place, row in zip(given, rows):
            place[: row.size] = row
        captured.replay()
        torch.cuda.synchronize()
        for (peer, _), row, answer in zip(requests, rows, answers):
            socket.send_multipart([peer, answer[: row.size].tobytes()])
