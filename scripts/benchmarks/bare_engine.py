"""A greedy decoding engine with no clients, no transport and no pages, so its rate is a ceiling. It needs Triton.

A step is one CUDA graph, and so is a whole prompt. Each stream has a slot of its own in the KV cache.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from benchmarks import decoders
from benchmarks.decoders import LONGEST_PROMPT, NEW_TOKENS, Text
from benchmarks.triton_kernels import add_rms_norm, attend, gated_silu, rotate_and_store

_SLOT_TOKENS = LONGEST_PROMPT + NEW_TOKENS
_BUCKET_TOKENS = 64
_IDS, _POSITIONS, _STARTS, _LAST = range(4)  # the rows of a graph's input. A start is that of a token's slot


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    given: np.ndarray  # pinned, as is the answer
    answer: np.ndarray
    on_card: torch.Tensor


def _joined(parts: Sequence[torch.nn.Linear], name: str) -> torch.Tensor | None:
    """The parts become views of it, so that the card holds each weight once."""
    if getattr(parts[0], name) is None:
        return None
    whole = torch.cat([getattr(part, name) for part in parts])
    for part, rows in zip(parts, whole.split([part.out_features for part in parts])):
        getattr(part, name).data = rows
    return whole


class BareEngine:
    def __init__(self, module: Any, streams: Iterable[int], long_prompt: int) -> None:
        """`module` is a Llama or a Qwen2 of transformers. Only these numbers of streams can run."""
        config, self._module, streams = module.config, module, sorted(streams, reverse=True)
        self._heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        places, depth = max(streams[0] * _SLOT_TOKENS, long_prompt), config.hidden_size // self._heads[0]
        self._caches = module.lm_head.weight.new_zeros(config.num_hidden_layers, 2, self._heads[1], places, depth)
        self._frequencies = module.model.rotary_emb.inv_freq.float()
        self._joined = []
        for layer in module.model.layers:
            qkv = layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj
            widening = _joined((layer.mlp.gate_proj, layer.mlp.up_proj), "weight")
            self._joined.append((_joined(qkv, "weight"), _joined(qkv, "bias"), widening))
        self._memory, self._done = torch.cuda.graph_pool_handle(), torch.cuda.Event()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            # The largest goes first, so that the others fit in its temporaries.
            lengths = [long_prompt, *range(LONGEST_PROMPT, 0, -_BUCKET_TOKENS)]
            self._prompts = {length: self._captured(length, is_prompt=True) for length in lengths}
            self._steps = {count: self._captured(count, is_prompt=False) for count in streams}
            torch.cuda.synchronize()

    def first_token(self, prompt: list[int], slot: int = 0) -> int:
        """Causal attention hides the padding from the prompt, and later tokens are stored over it."""
        graph = self._prompts[len(prompt) + -len(prompt) % _BUCKET_TOKENS]
        graph.given[_IDS, : len(prompt)] = prompt
        graph.given[_STARTS], graph.given[_LAST] = slot * _SLOT_TOKENS, len(prompt) - 1
        return int(self._run(graph)[0])

    def run(self, streams: int, rng: np.random.Generator) -> Iterator[tuple[int, Text | None]]:
        """For each step, the count of new tokens, and a text that has just ended, if any has."""
        step, slots = self._steps[streams], np.arange(streams)
        ids, positions = step.given[_IDS], step.given[_POSITIONS]
        step.given[_STARTS] = slots * _SLOT_TOKENS
        prompts: list[list[int]] = [[] for _ in slots]
        tokens, counts = np.zeros((streams, NEW_TOKENS), int), np.zeros_like(slots)
        wanted = np.zeros_like(slots)
        while True:
            starting, text = np.flatnonzero(counts >= wanted), None
            for slot in starting:
                if prompts[slot]:
                    text = Text(prompts[slot], tokens[slot, : counts[slot]].tolist())
                wanted[slot] = NEW_TOKENS if prompts[slot] else decoders.first_count(slot, streams)
                prompts[slot] = decoders.prompt(rng)
                ids[slot] = tokens[slot, 0] = self.first_token(prompts[slot], slot)
                positions[slot], counts[slot] = len(prompts[slot]), 1
            ids[:] = tokens[slots, counts] = self._run(step)
            positions += 1
            counts += 1
            yield streams + len(starting), text

    def _run(self, graph: _Graph) -> np.ndarray:
        graph.graph.replay()
        self._done.record()
        self._done.synchronize()  # it spins
        return graph.answer

    def _captured(self, tokens: int, is_prompt: bool) -> _Graph:
        # Rows of whole buckets are all aligned alike, so Triton compiles each kernel once.
        given = torch.zeros(_LAST + 1, tokens + -tokens % _BUCKET_TOKENS, dtype=torch.int64).pin_memory()
        given[_POSITIONS, :tokens] = torch.arange(tokens)
        answer = torch.zeros(1 if is_prompt else tokens, dtype=torch.int64).pin_memory()
        on_card, graph = given.cuda(), torch.cuda.CUDAGraph()
        self._forward(on_card[:, :tokens], is_prompt)
        graph.capture_begin(self._memory)
        on_card.copy_(given, non_blocking=True)
        answer.copy_(self._forward(on_card[:, :tokens], is_prompt), non_blocking=True)
        graph.capture_end()
        return _Graph(graph, given.numpy()[:, :tokens], answer.numpy(), on_card)

    def _forward(self, given: torch.Tensor, is_prompt: bool) -> torch.Tensor:
        body, positions, starts = self._module.model, given[_POSITIONS], given[_STARTS]
        x = body.embed_tokens(given[_IDS])
        residual = torch.zeros_like(x)
        for layer, (weight, bias, widening), cache in zip(body.layers, self._joined, self._caches):
            qkv = functional.linear(add_rms_norm(x, residual, layer.input_layernorm), weight, bias)
            qkv = qkv.view(len(x), sum(self._heads), -1)
            rotate_and_store(qkv, positions, starts, self._frequencies, cache)
            if is_prompt:
                parts = qkv.transpose(0, 1)[None].split(self._heads, 1)
                mixed = functional.scaled_dot_product_attention(*parts, is_causal=True, enable_gqa=True)
                mixed = mixed[0].transpose(0, 1)
            else:
                mixed = attend(qkv, positions, starts, cache)
            x = layer.self_attn.o_proj(mixed.reshape(len(x), -1))
            x = add_rms_norm(x, residual, layer.post_attention_layernorm)
            x = layer.mlp.down_proj(gated_silu(functional.linear(x, widening)))
        x = add_rms_norm(x, residual, body.norm)
        return self._module.lm_head(x[given[_LAST, :1]] if is_prompt else x).argmax(-1)
