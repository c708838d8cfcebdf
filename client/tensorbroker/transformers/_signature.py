"""One way to call every architecture, for its export and for the answers that the export is checked against."""

from collections.abc import Mapping
from typing import Any

import torch

from tensorbroker.transformers._architecture import Architecture
from tensorbroker.transformers._checkpoint import Weight


class Signature(torch.nn.Module):  # type: ignore[misc]
    """`module` is what `Architecture.hollow` gives."""

    def __init__(self, architecture: Architecture, module: Any) -> None:
        super().__init__()
        self.module, self._is_decoder = module, architecture.kind == "decoder"
        # A tokenizer may give the first to a model that has no use for it, and ALiBi needs no positions.
        self._unused = [name for name in ("token_type_ids", "position_ids") if not architecture.takes(name)]

    def placeholders(self, weights: Mapping[str, Weight]) -> dict[int, Weight]:
        """The weight that each parameter stands for, by the parameter's id."""
        return {id(x): weights[key] for key, x in self.module.named_parameters()}

    def forward(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        token_type_ids: Any = None,
        position_ids: Any = None,
        pixel_values: Any = None,
    ) -> dict[str, Any]:
        given = {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        given |= {"position_ids": position_ids, "pixel_values": pixel_values}
        for tokens in (attention_mask, token_type_ids, position_ids):
            for axis in range(0 if tokens is None else 2):
                torch._check(tokens.shape[axis] == input_ids.shape[axis])
        inputs = {name: value for name, value in given.items() if value is not None and name not in self._unused}
        if self._is_decoder:
            # Without a mask, transformers would start a new text wherever the positions jump.
            mask = torch.ones_like(input_ids)
            return {"logits": self.module(**inputs, attention_mask=mask, use_cache=False).logits}
        return {name: value for name, value in self.module(**inputs).items() if isinstance(value, torch.Tensor)}
