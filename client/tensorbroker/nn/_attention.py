"""Scaled dot-product attention."""

import math

from tensorbroker._graph import dtypes
from tensorbroker._graph.layers import layer
from tensorbroker._tensor.storage import cast, dtype_of, node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api.creation import arange
from tensorbroker.array_api.elementwise import isfinite
from tensorbroker.array_api.manipulation import broadcast_to
from tensorbroker.array_api.searching import where
from tensorbroker_protocol.ops.layers import Attention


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
    sees keys up to i. A query that sees no key gives zeros. `scale` is 1 / sqrt(depth) by default. A key that a
    bool mask hides does no harm, whatever it holds. Its value is multiplied by 0, so that must be finite.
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
    spoilt = None
    if masks and masks[0].dtype == bool:
        factors[1], spoilt = _with_finite_keys(factors[1], masks[0], factors[0].shape[-2] if causal else None)
    dtype = dtypes.promote(*map(dtype_of, (*factors, *masks)))
    nodes = [node_of(x) if x.dtype == bool else cast(node_of(x), dtype) for x in (*factors, *masks)]
    result = Tensor(layer("attention", Attention(float(scale), bool(causal)), *nodes))
    return narrowed(result if spoilt is None else where(spoilt, math.nan, result), query)


def _with_finite_keys(key: Tensor, mask: Tensor, causal_queries: int | None) -> tuple[Tensor, Tensor]:
    """The keys with zeros in place of those that are not finite, and which queries see such a key.

    An engine may hide a score by adding -inf to it, which does not hide NaN.
    """
    is_bad = (~isfinite(key)).any(-1, keepdims=True)
    seen = mask & is_bad.mT
    if causal_queries is not None:
        rows, columns = (arange(count, device=key.device) for count in (causal_queries, key.shape[-2]))
        seen = seen & (columns <= rows[:, None])
    return where(is_bad, 0, key), seen.any(-1, keepdims=True)
