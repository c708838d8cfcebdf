"""Rotary positions whose frequencies depend on a text's length. transformers changes a buffer for those."""

from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


def make_stateless(module: Any) -> None:
    for name, part in list(module.named_modules()):
        if getattr(part, "rope_type", None) in ("dynamic", "longrope"):
            module.set_submodule(name, _ByLength(part))


class _ByLength(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, rotary: Any) -> None:
        super().__init__()
        self.rotary, self.kind, rotary.rope_type = rotary, rotary.rope_type, "default"
        if self.kind == "longrope":
            self.shorter = rotary.config.rope_parameters["original_max_position_embeddings"]
            longer, _ = ROPE_INIT_FUNCTIONS[self.kind](rotary.config, seq_len=self.shorter + 1)
            self.register_buffer("long_inv_freq", longer, persistent=False)

    def forward(self, x: Any, position_ids: Any) -> Any:
        length = position_ids.max() + 1
        if self.kind == "longrope":
            frequencies = torch.where(length > self.shorter, self.long_inv_freq, self.rotary.inv_freq)
        else:
            frequencies, _ = ROPE_INIT_FUNCTIONS[self.kind](self.rotary.config, seq_len=length)
        return torch.func.functional_call(self.rotary, {"inv_freq": frequencies}, (x, position_ids))
