"""Embedding models as transformers defines them, with seeded weights, and texts of natural length for them."""

from typing import Any, NamedTuple

import numpy as np

from benchmarks import sentences
from benchmarks.measure import cuda_torch


class Encoder(NamedTuple):
    name: str
    width: int
    layers: int
    median: int  # of its texts' lengths
    longest: int
    heads: int = 12


MINILM = Encoder("MiniLM", sentences.WIDTH, sentences.LAYERS, sentences.MEDIAN, sentences.LONGEST)
BERT_BASE = Encoder("BERT-base", 768, 12, 120, 512)
Cases = dict[int, tuple[np.ndarray, np.ndarray]]


def build(encoder: Encoder) -> Any:
    """A module that gives the mean over each text's tokens. An id of 0 is hidden from attention."""
    import torch
    import transformers

    class Embedder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            config = transformers.BertConfig(
                hidden_size=encoder.width,
                intermediate_size=4 * encoder.width,
                num_hidden_layers=encoder.layers,
                num_attention_heads=encoder.heads,
            )
            self.bert = transformers.BertModel(config, add_pooling_layer=False)

        def forward(self, ids: torch.Tensor) -> torch.Tensor:
            return self.bert(ids, attention_mask=ids > 0).last_hidden_state.mean(1)

    torch.set_num_threads(1)
    torch.manual_seed(0)
    return Embedder().eval().requires_grad_(False)


def cases(encoder: Encoder) -> Cases:
    """A text of each length, with the module's own answer in float32."""
    torch, module = cuda_torch(), build(encoder).cuda()
    texts = map(sentences.sentence, range(sentences.SHORTEST, encoder.longest + 1))
    return {ids.size: (ids, module(torch.from_numpy(ids).cuda()).cpu().numpy()) for ids in texts}


def publish(encoder: Encoder, address: str) -> None:
    import tensorbroker as tb
    import tensorbroker.torch

    with tb.connect(address, backend="gpu"):
        model = tb.torch.load(build(encoder), sentences.sentence(9), ({1: "length"},), precision="float16")
        tb.publish(encoder.name, model)


def prepare(encoder: Encoder, address: str) -> Cases:
    publish(encoder, address)
    return cases(encoder)
