"""The vision transformer as a user writes it: with `tb.nn`, and in plain NumPy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tensorbroker as tb

_HEAD = 64
_EPSILON = 1e-12
_LAYERS = {
    "before": "layernorm_before",
    "query": "attention.attention.query",
    "key": "attention.attention.key",
    "value": "attention.attention.value",
    "mixed": "attention.output.dense",
    "after": "layernorm_after",
    "up": "intermediate.dense",
    "down": "output.dense",
}


def weights(folder: Path, convert: Callable[[dict[str, np.ndarray]], dict[str, Any]]) -> dict[str, Any]:
    from safetensors.numpy import load_file

    stored = convert(load_file(folder / "model.safetensors"))

    def pair(name: str) -> list[Any]:
        return [stored[f"{name}.{part}"] for part in ("weight", "bias")]

    count = sum(name.endswith("layernorm_after.bias") for name in stored)
    return {
        "patches": pair("vit.embeddings.patch_embeddings.projection"),
        "first": stored["vit.embeddings.cls_token"],
        "places": stored["vit.embeddings.position_embeddings"],
        "layers": [
            {ours: pair(f"vit.encoder.layer.{number}.{theirs}") for ours, theirs in _LAYERS.items()}
            for number in range(count)
        ],
        "last": pair("vit.layernorm"),
        "classes": pair("classifier"),
    }


def _linear(x: Any, pair: list[Any]) -> Any:
    return x @ pair[0].T + pair[1]


def _logits(xp: Any, norm: Any, attention: Any, gelu: Any, w: dict[str, Any], patches: Any) -> Any:
    batch, _, width = patches.shape
    x = xp.concat([xp.broadcast_to(w["first"], (batch, 1, width)), patches], axis=1) + w["places"]
    for layer in w["layers"]:
        y = norm(x, *layer["before"], eps=_EPSILON)
        parts = [_linear(y, layer[name]) for name in ("query", "key", "value")]
        heads = [xp.permute_dims(xp.reshape(y, (batch, -1, width // _HEAD, _HEAD)), (0, 2, 1, 3)) for y in parts]
        x = x + _linear(xp.reshape(xp.permute_dims(attention(*heads), (0, 2, 1, 3)), x.shape), layer["mixed"])
        x = x + _linear(gelu(_linear(norm(x, *layer["after"], eps=_EPSILON), layer["up"])), layer["down"])
    return _linear(norm(x[:, 0], *w["last"], eps=_EPSILON), w["classes"])


def with_layers(w: dict[str, Any], images: Any) -> Any:
    x = tb.nn.conv2d(images, *w["patches"], stride=w["patches"][0].shape[-1])
    patches = tb.reshape(x, (*x.shape[:2], -1)).mT
    return _logits(tb, tb.nn.layer_norm, tb.nn.attention, tb.nn.gelu, w, patches)


def in_numpy(xp: Any, w: dict[str, Any], images: np.ndarray) -> Any:
    """NumPy has no erf, so GELU takes its tanh form."""

    def norm(x: Any, scale: Any, shift: Any, eps: float) -> Any:
        return (x - x.mean(-1, keepdims=True)) / xp.sqrt(x.var(-1, keepdims=True) + eps) * scale + shift

    def attention(query: Any, key: Any, value: Any) -> Any:
        scores = query @ key.swapaxes(-1, -2) / _HEAD**0.5
        scores = xp.exp(scores - scores.max(-1, keepdims=True))
        return scores / scores.sum(-1, keepdims=True) @ value

    def gelu(x: Any) -> Any:
        return 0.5 * x * (1 + xp.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))

    kernel, bias = w["patches"]
    (batch, colours, size, _), side = images.shape, kernel.shape[-1]
    cut = xp.array(images).reshape(batch, colours, size // side, side, -1, side).transpose(0, 2, 4, 1, 3, 5)
    patches = _linear(cut.reshape(batch, -1, colours * side**2), [kernel.reshape(len(bias), -1), bias])
    return _logits(xp, norm, attention, gelu, w, patches)
