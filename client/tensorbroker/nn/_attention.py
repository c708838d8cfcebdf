"""Scaled dot-product attention."""

import math

from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api import statistical
from tensorbroker.array_api._precision import narrowed, widened
from tensorbroker.array_api.creation import arange
from tensorbroker.array_api.elementwise import exp, maximum, reciprocal
from tensorbroker.array_api.searching import where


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
    sees keys up to i. A query that sees no key gives zeros. `scale` is 1 / sqrt(depth) by default.
    """
    query, key, value = arguments.tensors([query, key, value])
    scores = widened(query) @ widened(key).mT
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if mask is not None:
        mask = arguments.tensors([query, mask])[1]
        scores = where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    if causal:
        rows, columns = (arange(size, dtype="int32", device=query.device) for size in scores.shape[-2:])
        scores = where(columns <= rows[:, None], scores, -math.inf)
    top = statistical.max(scores, axis=-1, keepdims=True)
    powers = exp(scores - where(top == -math.inf, 0.0, top))
    # The total is at least 1, unless every key is hidden.
    weights = powers * reciprocal(maximum(statistical.sum(powers, axis=-1, keepdims=True), 0.5))
    return narrowed(weights @ widened(value), query)
