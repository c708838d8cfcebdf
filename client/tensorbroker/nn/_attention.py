"""Scaled dot-product attention."""

import math

from tensorbroker._graph import dtypes
from tensorbroker._graph.layers import layer
from tensorbroker._tensor.storage import cast, dtype_of, node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api.manipulation import broadcast_to
from tensorbroker_protocol.layers import Attention


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Of shapes (..., queries, depth), (..., keys, depth) and (..., keys, width).

    A bool mask is true where a query may see a key, and any other is added to the scores. With `causal`, query i
    sees keys up to i. A query that sees no key gives zeros. `scale` is 1 / sqrt(depth) by default. Hidden keys
    and values must be finite.
    """
    query, key, value, *masks = arguments.tensors([query, key, value, *([] if mask is None else [mask])])
    if query.ndim == 1:
        return attention(query[None], key, value, mask, causal=causal, scale=scale)[..., 0, :]
    if value.ndim == 1:
        return attention(query, key, value[:, None], mask, causal=causal, scale=scale)[..., 0]
    factors = [widened(x) for x in (query, key, value)]
    if scale is None:
        scale = 1 / math.sqrt(query.shape[-1])
    elif type(scale) not in (int, float):  # a tensor, or a number that is worked out from sizes
        factors[0], scale = factors[0] * scale, 1
    masks = [x[(None,) * (2 - x.ndim)] for x in masks]
    if masks and query.shape[-2] == 1:
        factors[0] = broadcast_to(factors[0], (*query.shape[:-2], masks[0].shape[-2], query.shape[-1]))
    dtype = dtypes.promote(*map(dtype_of, (*factors, *masks)))
    nodes = [node_of(x) if x.dtype == bool else cast(node_of(x), dtype) for x in (*factors, *masks)]
    return narrowed(Tensor(layer("attention", Attention(float(scale), bool(causal)), *nodes)), query)
