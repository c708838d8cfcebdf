"""The fused ops that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in evaluation mode, spelt out.

Those modules avoid them in an export, but not in dynamo's trace, and PyTorch has no decomposition for them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

_KEY_PADDING = 1  # the kind of a mask of shape (batch, keys). The others broadcast over the scores


def _attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    query, key, value = (
        functional.linear(x, *parts).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, *parts in zip((query, key, value), weight.chunk(3), bias.chunk(3))
    )
    seen = None if mask is None else (mask == 0)[:, None, None] if mask_type == _KEY_PADDING else mask == 0
    mixed, shares = functional.scaled_dot_product_attention(query, key, value, seen), None
    if need_weights:
        scores = query @ key.mT * (width // heads) ** -0.5
        shares = (scores if seen is None else scores.masked_fill(~seen, -torch.inf)).softmax(-1)
        shares = shares.mean(1) if average_attn_weights else shares
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), shares


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    projections, (use_gelu, norm_first, eps), norms, linears = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]
    activation = functional.gelu if use_gelu else functional.relu

    def attend(x: Any) -> Any:
        arguments: tuple[Any, ...] = (x, x, x, width, heads, *projections, mask, False, False, mask_type)
        return _attention(*arguments)[0]

    def feed(x: Any) -> Any:
        return functional.linear(activation(functional.linear(x, *linears[:2])), *linears[2:])

    for step, weight, bias in ((attend, norms[0], norms[1]), (feed, norms[2], norms[3])):
        if norm_first:
            x = x + step(functional.layer_norm(x, [width], weight, bias, eps))
        else:
            x = functional.layer_norm(x + step(x), [width], weight, bias, eps)
    return x


SPELT_OUT: dict[Any, Callable[..., Any]] = {
    torch._native_multi_head_attention: _attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}
