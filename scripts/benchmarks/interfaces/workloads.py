"""Five kinds of work, as transformers defines their models, with seeded weights."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LEARNING_RATE = 1e-3
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(5, 8000))]
_QUERY_WORDS = 12


class Workload(NamedTuple):
    name: str
    architecture: str  # a class of transformers
    config: dict[str, Any]
    on_card: tuple[int, int]  # the small batch and the large one
    on_cpu: tuple[int, int]
    item: tuple[int, ...] = ()  # the shape of one input, unless it is a text
    trains: bool = False


def _layers(width: int, count: int) -> dict[str, int]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width}
    return sizes | {"num_hidden_layers": count, "num_attention_heads": width // 64}


VIT = Workload("ViT-S", "ViTForImageClassification", _layers(384, 12), (1, 24), (1, 4), (3, 224, 224))
CNN = Workload(
    "ConvNeXt-T", "ConvNextForImageClassification", {"layer_scale_init_value": 0.5}, (1, 24), (1, 4), VIT.item
)
RERANKER = Workload(
    "reranker",
    "BertForSequenceClassification",
    _layers(768, 6) | {"vocab_size": len(_WORDS), "num_labels": 1},
    (2, 40),
    (1, 3),
)
WHISPER = Workload("Whisper-tiny's encoder", "WhisperModel", {"decoder_layers": 0}, (1, 12), (1, 2), (80, 3000))
TRAINING = Workload(
    "training step",
    VIT.architecture,
    _layers(192, 6) | {"image_size": 32, "patch_size": 4},
    (16, 320),
    (4, 24),
    (3, 32, 32),
    trains=True,
)


def _built(workload: Workload) -> Any:
    import transformers

    kind = getattr(transformers, workload.architecture)
    return kind, kind.config_class(**{"num_labels": 100} | workload.config)


def save(workload: Workload, folder: Path) -> None:
    import torch
    import transformers

    torch.manual_seed(0)
    kind, config = _built(workload)
    made = kind(config)
    with torch.no_grad():
        # Biases of 0 and scales of 1 would hide a fault in them, and an exporter would drop them.
        for parameter in made.parameters():
            if parameter.ndim == 1:
                parameter += 0.02 * torch.randn_like(parameter)
    made.save_pretrained(folder)
    if not workload.item:
        vocabulary = {word: number for number, word in enumerate(_WORDS)}
        longest = config.max_position_embeddings
        transformers.BertTokenizer(vocab=vocabulary, model_max_length=longest).save_pretrained(folder)


def module(workload: Workload, folder: Path, is_masked_already: bool = False) -> Any:
    """From `arrays` to one tensor. With a mask of four axes, transformers does not wait to look at its values."""
    import torch

    class Forward(torch.nn.Module):
        def __init__(self, model: Any) -> None:
            super().__init__()
            self.model = model

        def forward(self, *inputs: Any) -> Any:
            if workload.item:
                return self.model(*inputs)[0]
            ids, mask, types = inputs
            return self.model(ids, mask[:, None, None] > 0 if is_masked_already else mask, types)[0][:, 0].sigmoid()

    model = _built(workload)[0].from_pretrained(folder)
    return Forward(getattr(model, "encoder", model)).eval()


def export(workload: Workload, folder: Path) -> None:
    import torch

    example = tuple(map(torch.from_numpy, arrays(workload, folder, 2)()))
    sizes = {0: "batch"} if workload.item else {0: "batch", 1: "length"}
    shapes = (tuple(copy.copy(sizes) for _ in example),)
    torch.onnx.export(
        module(workload, folder), example, folder / "model.onnx", dynamic_shapes=shapes, verbose=False
    )


def texts(batch: int) -> tuple[str, list[str]]:
    """A query, and passages of 250 to 490 words."""
    rng = np.random.default_rng(batch)
    lengths = [_QUERY_WORDS, *rng.integers(250, 491, batch)]
    query, *passages = [" ".join(rng.choice(_WORDS[5:], length)) for length in lengths]
    return query, passages


def arrays(workload: Workload, folder: Path, batch: int) -> Callable[[], tuple[np.ndarray, ...]]:
    """What gives a call's inputs. Texts are tokenised each time, since `tb.text` and HTTP cannot leave that out."""
    rng = np.random.default_rng(batch)
    if workload.item:
        x = rng.standard_normal((batch, *workload.item), "float32")
        return partial(tuple, [x, rng.integers(100, size=batch)] if workload.trains else [x])
    from tokenizers import Tokenizer

    (tokenizer := Tokenizer.from_file(str(folder / "tokenizer.json"))).enable_padding()
    query, passages = texts(batch)

    def tokenised() -> tuple[np.ndarray, ...]:
        pairs = tokenizer.encode_batch_fast([(query, passage) for passage in passages])
        return tuple(np.array([getattr(x, part) for x in pairs]) for part in ("ids", "attention_mask", "type_ids"))

    return tokenised
