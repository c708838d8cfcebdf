"""A decoder of GPT-2's size with seeded weights: as transformers has it, and as ONNX with Optimum's names."""

import copy
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache

import numpy as np

from benchmarks.measure import cuda_torch

Generate = Callable[[Sequence[int], int], Iterator[int]]
_HEADS, _DEPTH, _LAYERS = 12, 64, 12


@cache
def module():
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    # With the usual small weights, it would repeat one token for ever.
    return GPT2LMHeadModel(GPT2Config(initializer_range=0.1, eos_token_id=None, pad_token_id=0)).eval()


@cache
def exported() -> bytes:
    import torch

    class WithPast(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = module().transformer

        def forward(self, input_ids, attention_mask, position_ids, *past):
            x, present = self.body.wte(input_ids) + self.body.wpe(position_ids), []
            seen = torch.arange(attention_mask.shape[1]) <= position_ids[:, None, :, None]
            mask = torch.where(seen & attention_mask[:, None, None].bool(), 0, torch.finfo(x.dtype).min)
            for block, *earlier in zip(self.body.h, past[::2], past[1::2]):
                parts = block.attn.c_attn(block.ln_1(x)).split(_HEADS * _DEPTH, 2)
                query, *new = (part.view(*x.shape[:2], _HEADS, _DEPTH).transpose(1, 2) for part in parts)
                present += [torch.cat(pair, 2) for pair in zip(earlier, new)]
                mixed = torch.nn.functional.scaled_dot_product_attention(query, *present[-2:], mask)
                x = x + block.attn.c_proj(mixed.transpose(1, 2).flatten(2))
                x = x + block.mlp(block.ln_2(x))
            return self.body.ln_f(x) @ self.body.wte.weight.T, *present

    parts = [f"{layer}.{part}" for layer in range(_LAYERS) for part in ("key", "value")]
    inputs = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    inputs |= {f"past_key_values.{part}": {2: "past"} for part in parts}
    outputs = {"logits": {1: "new"}} | {f"present.{part}": {2: "total"} for part in parts}
    ids, file = torch.ones((1, 5), dtype=torch.int64), io.BytesIO()
    example = (ids[:, :2].clone(), ids, torch.tensor([[3, 4]]), *torch.zeros(len(parts), 1, _HEADS, 3, _DEPTH))
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": [*inputs], "output_names": [*outputs], "dynamic_axes": inputs | outputs}
        torch.onnx.export(WithPast().eval(), example, file, opset_version=18, dynamo=False, **names)
    return file.getvalue()


def prompt(seed: int) -> list[int]:
    """Of 8 to 40 tokens."""
    rng = np.random.default_rng(seed)
    return rng.integers(50_000, size=rng.integers(8, 41)).tolist()


def on_transformers() -> Generate:
    torch = cuda_torch()
    torch.set_num_threads(1)
    on_card = copy.deepcopy(module()).cuda()

    def generate(ids: Sequence[int], count: int) -> Iterator[int]:
        given = torch.tensor([ids], device="cuda")
        text = on_card.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=count, do_sample=False)
        return iter(text[0, len(ids) :].tolist())

    return generate


def on_pool(address: str) -> Generate:
    import tensorbroker as tb

    model = tb.lookup("decoder", device=tb.connect(address, backend="gpu", op_fallback=False).device)
    return lambda ids, count: tb.generate(model, ids, count)
