"""From a model's output to embeddings or scores, on the worker, as sentence-transformers has it."""

from collections.abc import Callable, Mapping

from tensorbroker import nn
from tensorbroker._models.aten.ops.casts import weight
from tensorbroker._models.text import Activation, Dense, Pooling, TextSettings
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _namespace as xp

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": nn.sigmoid,
    "tanh": xp.tanh,
    "relu": nn.relu,
    "gelu": nn.gelu,
}
_LEAST_COUNT, _LEAST_NORM = 1e-9, 1e-12


def scores(settings: TextSettings, logits: Tensor) -> Tensor:
    x = _ACTIVATIONS[settings.activation](xp.astype(logits, "float32"))
    return x[:, 0] if x.shape[1:] == (1,) else x


def embeddings(settings: TextSettings, weights: Mapping[str, Tensor], x: Tensor, pooled: Tensor | None) -> Tensor:
    """`pooled` says which tokens count, if not all do."""
    x = xp.astype(x, "float32")
    if settings.pooling:
        x = xp.concat([_pooled(mode, x, pooled) for mode in settings.pooling], axis=-1)
    for layer in settings.dense:
        x = _dense(layer, weights, _normalized(x) if layer.normalize_input else x)
    return (_normalized(x) if settings.normalize else x)[:, : settings.truncate_dim]


def _dense(layer: Dense, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
    y = x @ _widened(weights[layer.weight]).mT
    y = _ACTIVATIONS[layer.activation](y if layer.bias is None else y + _widened(weights[layer.bias]))
    if not layer.use_residual:
        return y
    return y + (x if layer.projection is None else x @ _widened(weights[layer.projection]).mT)


def _normalized(x: Tensor) -> Tensor:
    return x / xp.maximum(xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True)), _LEAST_NORM)


def _widened(stored: Tensor) -> Tensor:
    return xp.astype(weight(stored, dtype="float32"), "float32")


def _pooled(mode: Pooling, x: Tensor, pooled: Tensor | None) -> Tensor:
    if mode == "cls":
        if pooled is None:
            return x[:, 0]
        first = xp.argmax(xp.astype(pooled, "int32"), axis=1)
        return xp.take_along_axis(x, first[:, None, None], axis=1)[:, 0]
    if mode == "max":
        return xp.max(x if pooled is None else xp.where(pooled[..., None], x, -xp.inf), axis=1)
    if mode == "mean" and pooled is None:
        return xp.mean(x, axis=1)
    shares = xp.ones_like(x[..., :1]) if pooled is None else xp.astype(pooled, "float32")[..., None]
    if mode == "lasttoken":
        return (x * shares)[:, -1]
    if mode == "weightedmean":
        shares = shares * xp.astype(xp.arange(x.shape[1]) + 1, "float32")[:, None]
    total = xp.maximum(xp.sum(shares, axis=1), _LEAST_COUNT)
    return xp.sum(x * shares, axis=1) / (xp.sqrt(total) if mode == "mean_sqrt_len_tokens" else total)
