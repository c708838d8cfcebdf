"""Our attention, registered with transformers, so that an exported model has one op where its tokens meet.

transformers describes each layer's mask by a function of two positions. That is turned into a causal flag and a
window here. A model that needs more raises, and is then exported with its own attention.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from tensorbroker.torch._ops import attention

MASKED, UNMASKED = "tensorbroker", "tensorbroker_unmasked"  # the second is for texts that have no padding
_FARTHEST = 2**20  # a window that is wider counts as none
_IGNORED = (
    "position_ids",
    "cache_position",
    "use_cache",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
)
_IN_THE_MASK = ("is_causal", "sliding_window")
_WITHOUT_EFFECT = ("dropout", "deterministic", "position_embeddings")


@dataclass(frozen=True)
class _Mask:
    """It is no tensor, so a layer that would compute with its mask fails."""

    causal: bool = False
    window: int = 0  # if there is one, a query sees the keys that are fewer than this many places from it
    keys: Any = None


def _mask(has_padding: bool, *, mask_function: Callable[..., Any], attention_mask: Any = None, **_: Any) -> _Mask:
    # An export follows only its own thread, so on another the function computes real values.
    with ThreadPoolExecutor(1) as thread:
        causal, window = thread.submit(_band, mask_function).result()
    return _Mask(causal, window, attention_mask if has_padding else None)


def _band(sees: Callable[..., Any]) -> tuple[bool, int]:
    """The function is tried at every distance, since a window may be far wider than any text in a check."""
    distances, first = torch.arange(-_FARTHEST, _FARTHEST + 1, dtype=torch.int32), torch.tensor(0)

    def seen_from(query: int) -> Any:
        return sees(first, first, torch.tensor(query), query - distances).expand(distances.shape)

    seen = seen_from(_FARTHEST)
    causal, window = not seen[_FARTHEST - 1], int(seen[_FARTHEST:].sum())
    band = (distances >= (0 if causal else 1 - window)) & (distances < window)
    if not (torch.equal(seen, band) and torch.equal(seen_from(_FARTHEST + 1), band)):
        raise NotImplementedError("its mask is neither causal nor a window")
    return causal, window if window <= _FARTHEST else 0


def _attention(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Any, None]:
    """As in transformers' eager attention, the mask alone says what a query sees."""
    known = (*_IGNORED, *_IN_THE_MASK, *_WITHOUT_EFFECT)
    if others := [name for name, option in options.items() if option is not None and name not in known]:
        raise NotImplementedError(f"its attention takes {', '.join(others)}")
    mask = _Mask() if attention_mask is None else attention_mask
    if not isinstance(mask, _Mask):
        raise NotImplementedError("it makes its own masks")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    result = attention(query, key, value, mask.keys, scale, mask.causal, mask.window, softcap or 0.0)
    # `contiguous()` would ask whether the length is 1, and that length would then need an export of its own.
    return result.transpose(1, 2).clone(memory_format=torch.contiguous_format), None


for _name in (MASKED, UNMASKED):
    AttentionInterface.register(_name, _attention)
    AttentionMaskInterface.register(_name, partial(_mask, _name == MASKED))
