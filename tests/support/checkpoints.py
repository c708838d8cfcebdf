"""Tiny checkpoints of transformers' architectures, with seeded weights. It needs PyTorch."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import tensorbroker as tb

_WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the a cat dog sat ran on in mat park query passage :"
WORDS = _WORDS.split()
VOCABULARY = 50
_TINY = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
    "image_size": 16,
    "patch_size": 8,
}


def rotary(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **options}}


# Windows and limits are longer than the texts that loading checks a model with, and shorter than the tests'.
_WINDOWS = {"num_hidden_layers": 2, "sliding_window": 14, "layer_types": ["sliding_attention", "full_attention"]}
_FIRST_16 = {"original_max_position_embeddings": 16}
_LOCAL = {"num_hidden_layers": 2, "num_layers": 2, "attention_types": [[["global", "local"], 1]], "window_size": 14}
CAPPED = _WINDOWS | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
DECODERS = {
    "Llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    "Qwen2": ("Qwen2ForCausalLM", rotary("linear", factor=2.0)),
    "Qwen3": ("Qwen3ForCausalLM", rotary("yarn", factor=4.0, **_FIRST_16)),
    "Mistral": ("MistralForCausalLM", {"sliding_window": 14}),
    "Gemma2": ("Gemma2ForCausalLM", CAPPED),
    "Gemma3": ("Gemma3ForCausalLM", _WINDOWS),
    "Phi": ("PhiForCausalLM", {}),
    "Phi3": ("Phi3ForCausalLM", {}),
    "GPT2": ("GPT2LMHeadModel", {}),
    "GPTNeoX": ("GPTNeoXForCausalLM", {"hidden_size": 32}),
    "GPTBigCode": ("GPTBigCodeForCausalLM", {"num_key_value_heads": 1}),
    "OPT": ("OPTForCausalLM", {"word_embed_proj_dim": 16, "ffn_dim": 24}),
    "Olmo2": ("Olmo2ForCausalLM", {}),
    "Granite": ("GraniteForCausalLM", {"attention_multiplier": 0.2, "logits_scaling": 0.5}),
    "Cohere": ("CohereForCausalLM", {}),
    "llama3": (
        "LlamaForCausalLM",
        rotary("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_FIRST_16),
    ),
    "Gemma": ("GemmaForCausalLM", {}),
    "SmolLM3": ("SmolLM3ForCausalLM", {}),
    "Starcoder2": ("Starcoder2ForCausalLM", {}),
    "StableLm": ("StableLmForCausalLM", {"hidden_size": 32}),
    "Falcon": ("FalconForCausalLM", {"num_key_value_heads": 1}),
    "GPTJ": ("GPTJForCausalLM", {"rotary_dim": 2}),
    "GPTNeo": ("GPTNeoForCausalLM", _LOCAL),
    "XGLM": ("XGLMForCausalLM", {"ffn_dim": 24}),
    "Glm4": ("Glm4ForCausalLM", {}),
    "dynamic": ("LlamaForCausalLM", {"max_position_embeddings": 16} | rotary("dynamic", factor=2.0)),
    "longrope": (
        "Phi3ForCausalLM",
        _FIRST_16 | rotary("longrope", long_factor=[4.0, 9.0], short_factor=[1.0, 1.5]),
    ),
}


def tiny(name, **options):
    """Every weight is random, since norms of 1 and biases of 0 would hide a key that went to the wrong place."""
    kind = getattr(transformers, name)
    usual = kind.config_class().to_dict()
    sizes = {key: x for key, x in _TINY.items() if key in usual or key in kind.config_class.attribute_map}
    torch.manual_seed(0)
    module = kind._from_config(kind.config_class(**sizes | options), attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in module.parameters():
            weight += 0.2 * torch.randn_like(weight)
    return module


def tokenizer(**options):
    return transformers.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}, **options)


def saved(folder, name="BertModel", **options):
    (module := tiny(name, **options)).save_pretrained(folder)
    return module


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    save_file(change(weights), folder / "model.safetensors")


def inputs_for(model, count, length, seed=1):
    """With more than one text, the last is padded."""
    random, positions = np.random.default_rng(seed), np.tile(np.arange(length), (count, 1))
    mask = (positions < np.array([length] * (count - 1) + [length - length // 3 * (count > 1)])[:, None]) * 1
    known = {"attention_mask": mask, "position_ids": positions, "token_type_ids": mask * (positions > 2)}
    known["input_ids"] = random.integers(4, len(WORDS), (count, length)) * mask
    for _, _, shape in [port for port in model.inputs if port.name == "pixel_values"]:
        sizes = [{"height": 37, "width": 50}.get(size, size) for size in shape[1:]]
        known["pixel_values"] = random.standard_normal((count, *sizes), "float32")
    return {port.name: known[port.name] for port in model.inputs}


def assert_agrees(model, module, inputs, tolerance=1e-4):
    with torch.no_grad():
        expected = module(**{name: torch.from_numpy(x) for name, x in inputs.items()})
    results = model(**inputs)
    for port, result in zip(model.outputs, results if isinstance(results, tuple) else [results], strict=True):
        got, want, mask = result.numpy(), expected[port.name].float().numpy(), inputs.get("attention_mask")
        if mask is not None and want.shape[:2] == mask.shape:
            got, want = got[mask == 1], want[mask == 1]
        np.testing.assert_allclose(got, want, atol=tolerance * max(1, np.abs(want).max()), strict=True)


def refusal(source, **options):
    with pytest.raises(tb.Unsupported) as refused:
        tb.transformers.load(source, **options)
    return str(refused.value)
