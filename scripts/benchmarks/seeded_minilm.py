"""A checkpoint of MiniLM's shape with seeded weights and a tokenizer, so that nothing is downloaded."""

import warnings
from typing import Any

import tensorbroker as tb
from benchmarks import sentences

_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_VOCABULARY = 30522
TOLERANCE = 1e-3


def strict_torch() -> Any:
    """With no gradients, and an error for a graph that does not run on the pool."""
    import torch

    # With a thread for each core, twelve processes would spend their time waiting for one another.
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", tb.FallbackWarning)
    return torch


def backend() -> Any:
    """A checkout that is only on PYTHONPATH has no entry point."""
    from tensorbroker.torch._backend import backend as function

    return "tensorbroker" if "tensorbroker" in strict_torch().compiler.list_backends() else function


def text(length: int) -> str:
    return " ".join(f"w{number}" for number in sentences.sentence(length)[0, 2:])


def save(folder: str) -> None:
    """transformers' files go to `bert` under the folder, and sentence-transformers' to `sentences`."""
    torch = strict_torch()
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": sentences.LAYERS, "num_attention_heads": sentences.HEADS}
    config = transformers.BertConfig(hidden_size=sentences.WIDTH, intermediate_size=4 * sentences.WIDTH, **sizes)
    transformers.BertModel(config).save_pretrained(f"{folder}/bert")
    words = [*_SPECIAL, *(f"w{number}" for number in range(len(_SPECIAL), _VOCABULARY))]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(f"{folder}/bert")
    steps = [modules.Transformer(f"{folder}/bert"), modules.Pooling(sentences.WIDTH), modules.Normalize()]
    SentenceTransformer(modules=steps, device="cpu").save(f"{folder}/sentences", create_model_card=False)
