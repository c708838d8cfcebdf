"""Ops of our own in PyTorch, which an export keeps whole. The table of ATen's ops has a row for each."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

_PRODUCTS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__)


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


@torch.library.custom_op("tensorbroker::recurrent", mutates_args=())  # type: ignore[untyped-decorator]
def recurrent(
    kind: str,
    x: torch.Tensor,
    initial: list[torch.Tensor],
    weights: list[torch.Tensor],
    has_biases: bool,
    ways: int,
    batch_first: bool,
) -> list[torch.Tensor]:
    """`torch.lstm`, `gru`, `rnn_tanh` or `rnn_relu`. An export of those would fix the length at the example's."""
    states, layers = initial if kind == "lstm" else initial[0], len(initial[0]) // ways
    return list(getattr(torch, kind)(x, states, weights, has_biases, layers, 0.0, False, ways == 2, batch_first))


recurrent.register_fake(
    lambda kind, x, initial, weights, has_biases, ways, batch_first: [
        x.new_empty(*x.shape[:2], ways * initial[0].shape[2]),
        *(state.new_empty(state.shape) for state in initial),
    ]
)


class FreeSizes(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Replaces ops whose export would narrow a size for no reason in their values.

    Recurrent layers call `recurrent`, unless they train or take packed sequences. A product of two equal batches
    is `bmm`, since `matmul` asks whether an expanded batch is 1, and that size would need an export of its own.
    """

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh) and len(arguments) == 9:
            x, states, weights, has_biases, _, _, trains, both_ways, batch_first = arguments
            if isinstance(has_biases, bool) and not trains:
                initial = list(states) if function is torch.lstm else [states]
                return recurrent(
                    function.__name__, x, initial, list(weights), has_biases, 1 + both_ways, batch_first
                )
        if function in _PRODUCTS and not keywords and _are_equal_batches(*arguments):
            return torch.bmm(*arguments)
        return function(*arguments, **keywords or {})


def _are_equal_batches(a: Any, b: Any) -> bool:
    are_batches = all(isinstance(x, torch.Tensor) and x.ndim == 3 for x in (a, b))
    return are_batches and bool(statically_known_true(a.shape[0] == b.shape[0]))
