"""The published MiniLM graph with seeded weights, and sentences of natural length."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

Model = Callable[[np.ndarray], np.ndarray]

WIDTH, HEADS, LAYERS = 384, 12, 6
SHORTEST, MEDIAN, LONGEST = 4, 24, 128


@cache
def graph() -> Any:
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
