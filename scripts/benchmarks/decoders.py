"""Checkpoints of published shapes with seeded weights and no end token, and chat-like prompts for them."""

import json
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

NEW_TOKENS, LONGEST_PROMPT = 128, 1024
_MEDIAN_PROMPT, _SHORTEST_PROMPT = 200, 16
_NOISE = 4_194_301  # a prime, so that no two rows of a matrix start at the same place in it
_MOST_SHORTFALL = 0.1  # in deviations of the logits. A wrong token falls about four short


class Decoder(NamedTuple):
    name: str
    family: str
    width: int
    hidden: int
    layers: int
    heads: int
    key_heads: int
    vocabulary: int


TINY = Decoder("tiny", "Qwen2", 64, 128, 2, 4, 2, 1000)
SMALL = Decoder("0.5B", "Qwen2", 896, 4864, 24, 14, 2, 151_936)
LARGE = Decoder("8B", "Llama", 4096, 14_336, 32, 32, 8, 128_256)


class Text(NamedTuple):
    prompt: list[int]
    tokens: list[int]


def prompt(rng: np.random.Generator, length: int | None = None) -> list[int]:
    """By default its length is log-normal."""
    length = length or int(np.clip(rng.lognormal(np.log(_MEDIAN_PROMPT), 0.8), _SHORTEST_PROMPT, LONGEST_PROMPT))
    return rng.integers(TINY.vocabulary, size=length).tolist()


def first_count(stream: int, streams: int) -> int:
    """The tokens of a stream's first text. They differ, or all later prompts would arrive together."""
    return 1 + stream * NEW_TOKENS // streams


def check_greedy(module: Any, text: Text) -> None:
    """Raise unless each token is the likeliest by transformers' logits, or so near that rounding may decide."""
    import torch

    ids = torch.tensor([text.prompt + text.tokens], device=module.device)
    with torch.no_grad():
        logits = module(ids[:, :-1], logits_to_keep=len(text.tokens)).logits[0].float()
    chosen = logits.gather(1, ids[0, len(text.prompt) :, None])[:, 0]
    shortfalls = (logits.amax(1) - chosen) / logits.std()
    if not shortfalls.max() <= _MOST_SHORTFALL:
        raise AssertionError(
            f"a wrong token, at {int(shortfalls.argmax())} after a prompt of {len(text.prompt)}: "
            f"its logit is {shortfalls.max():.2g} deviations under transformers' best"
        )


def write(decoder: Decoder, folder: Path, dtype: str) -> int:
    """A checkpoint in float16 or bfloat16, with a shard for each layer. Returns its bytes.

    It takes about as long as copying them, since it imports no framework and all weights repeat one run of noise.
    """
    config = {
        "architectures": [f"{decoder.family}ForCausalLM"],
        "model_type": decoder.family.lower(),
        "dtype": dtype,
        "hidden_size": decoder.width,
        "intermediate_size": decoder.hidden,
        "num_hidden_layers": decoder.layers,
        "num_attention_heads": decoder.heads,
        "num_key_value_heads": decoder.key_heads,
        "vocab_size": decoder.vocabulary,
        "max_position_embeddings": 32_768,
        "tie_word_embeddings": False,  # or it would repeat one token for ever
        "eos_token_id": None,
    }
    (folder / "config.json").write_text(json.dumps(config))
    rng, shards = np.random.default_rng(0), _shards(decoder)
    noise = np.tile(rng.standard_normal(_NOISE, "float32") * 0.8 * decoder.width**-0.5, 2)
    around_zero, around_one = (_narrow(noise + mean, dtype) for mean in (0, 1))
    # Each weight starts at another place, or the store would keep one copy for many.
    files = {key: file for file, shapes in shards.items() for key in shapes}
    starts = dict(zip(files, rng.choice(_NOISE, len(files), replace=False)))

    def write_shard(file: str) -> int:
        header, end = {}, 0
        for key, shape in shards[file].items():
            span = [end, end := end + 2 * prod(shape)]
            header[key] = {"dtype": "F16" if dtype == "float16" else "BF16", "shape": shape, "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with (folder / file).open("wb") as out:
            out.write(len(text).to_bytes(8, "little") + text)
            for key, shape in shards[file].items():
                values = (around_one if key.endswith("norm.weight") else around_zero)[starts[key] :][:_NOISE]
                out.writelines(values[:left] for left in range(prod(shape), 0, -_NOISE))
        return end

    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    with ThreadPoolExecutor(8) as threads:
        return sum(threads.map(write_shard, shards))


def _narrow(values: np.ndarray, dtype: str) -> np.ndarray:
    values = values.astype("float32")
    return values.astype(dtype) if dtype == "float16" else (values.view("uint32") >> 16).astype("uint16")


def _shards(decoder: Decoder) -> dict[str, dict[str, tuple[int, ...]]]:
    width, hidden, keys = decoder.width, decoder.hidden, decoder.width // decoder.heads * decoder.key_heads
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (width,),
        "self_attn.o_proj.weight": (width, width),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate_proj.weight": (hidden, width),
        "mlp.up_proj.weight": (hidden, width),
        "mlp.down_proj.weight": (width, hidden),
    }
    for part, rows in {"q": width, "k": keys, "v": keys}.items():
        layer[f"self_attn.{part}_proj.weight"] = (rows, width)
        if decoder.family == "Qwen2":
            layer[f"self_attn.{part}_proj.bias"] = (rows,)
    return {
        "embeddings.safetensors": {"model.embed_tokens.weight": (decoder.vocabulary, width)},
        "head.safetensors": {"model.norm.weight": (width,), "lm_head.weight": (decoder.vocabulary, width)},
    } | {
        f"layer-{number}.safetensors": {f"model.layers.{number}.{key}": shape for key, shape in layer.items()}
        for number in range(decoder.layers)
    }
