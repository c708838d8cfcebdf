"""Ops of our own in PyTorch, which an export keeps whole. The table of ATen's ops has a row for each."""

import torch


@torch.library.custom_op("tensorbroker::attention", mutates_args=())  # type: ignore[untyped-decorator]
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    key_mask: torch.Tensor | None,
    scale: float,
    causal: bool,
    window: int,
    cap: float,
) -> torch.Tensor:
    """Of (batch, heads, positions, depth). Keys and values may have fewer heads, which groups of queries share.

    The queries take the last places among the keys. `key_mask` is (batch, keys), and is 0 for a key that no query
    sees. With a `window`, a query sees only the keys that are fewer than so many places away. With a `cap`, a score
    becomes cap * tanh(score / cap). 0 means none for both. A query that sees no key gives zeros.
    """
    places, wide = torch.arange(key.shape[2], device=key.device), torch.promote_types(query.dtype, torch.float32)
    ahead = places - (torch.arange(query.shape[2], device=key.device) + key.shape[2] - query.shape[2])[:, None]
    seen = ((ahead <= 0) | (not causal)) & ((ahead.abs() < window) | (not window))
    seen = seen if key_mask is None else seen & key_mask.bool()[:, None, None]
    keys, values = (x.to(wide).repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.to(wide) @ keys.mT * scale
    weights = (cap * (scores / cap).tanh() if cap else scores).masked_fill(~seen, -torch.inf).softmax(-1)
    return (weights.masked_fill(~seen.any(-1, keepdim=True), 0) @ values).to(query.dtype).contiguous()


attention.register_fake(lambda query, key, value, *_: query.new_empty(*query.shape[:3], value.shape[3]))
