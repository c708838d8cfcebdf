"""Checkpoints give transformers' answers, at sizes that loading never tried, and run packed."""

import numpy as np
import pytest

import tensorbroker as tb

torch = pytest.importorskip("torch")

import transformers  # noqa: E402

from support.checkpoints import CAPPED, DECODERS, assert_agrees, inputs_for, refusal, saved, tiny  # noqa: E402

TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "text_config": TOWER | {"vocab_size": 50, "bos_token_id": 2, "eos_token_id": 5, "pad_token_id": 0},
    "vision_config": TOWER | {"image_size": 16, "patch_size": 8},
}
RELATIVE = {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_buckets": 8,
    "pooler_hidden_size": 16,
}


# A window is longer than the texts that loading checks a model with. `test_decoders.py` has the usual decoders.
USUAL = [
    ("BertModel", {}),
    ("BertForTokenClassification", {"num_labels": 5}),
    ("RobertaForSequenceClassification", {"num_labels": 1, "type_vocab_size": 1}),
    ("XLMRobertaModel", {}),
    ("DistilBertForSequenceClassification", {"hidden_dim": 24}),
    ("ElectraForQuestionAnswering", {"embedding_size": 8}),
    ("ModernBertModel", {"num_hidden_layers": 2, "local_attention": 26}),
    ("MPNetModel", {}),
    ("DebertaV2ForSequenceClassification", RELATIVE),
    ("NomicBertModel", {"head_dim": 4}),
    ("ViTForImageClassification", {}),
    ("ResNetForImageClassification", {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}),
]
OTHERS = [
    ("BertForMaskedLM", {}),
    ("AlbertModel", {"embedding_size": 8, "num_hidden_layers": 2}),
    ("CamembertForTokenClassification", {}),
    ("ConvBertModel", {"embedding_size": 16}),
    ("T5EncoderModel", {"d_kv": 4, "d_ff": 24}),
    ("ModernBertForSequenceClassification", {}),
    ("Qwen3Model", {}),
    ("Qwen2ForSequenceClassification", {}),
    ("BloomForCausalLM", {}),
    ("Gemma2Model", CAPPED),
    ("Dinov2Model", {}),
    ("CLIPVisionModelWithProjection", {}),
    ("CLIPModel", TOWERS),
    ("SiglipModel", TOWERS),
    (
        "ConvNextForImageClassification",
        {
            "hidden_sizes": [4, 4, 8, 8],
            "depths": [1] * 4,
            "num_hidden_layers": 4,
            "image_size": 32,
            "patch_size": 4,
        },
    ),
]
# These mix tokens in ways of their own.
PADDED = ("MPNet", "Deberta", "ConvBert", "T5", "Bloom", "GPTNeoFor")


def named(cases):
    return pytest.mark.parametrize(("name", "options"), cases, ids=[name for name, _ in cases])


def check(client, folder, name, options, sizes):
    module = saved(folder, name, **options)
    model = tb.transformers.load(folder)
    assert (model.inputs[0].shape[2:] == ("height", "width")) == name.startswith(("ResNet", "ConvNext"))
    before = client.stats().packed_calls
    for count, length in sizes:
        assert_agrees(model, module, inputs_for(model, count, length))
    if "pixel_values" not in [port.name for port in model.inputs] and not name.startswith(PADDED):
        assert client.stats().packed_calls > before, client.stats().unpacked


@named(USUAL)
def test_an_architecture_gives_transformers_answers(cpu, tmp_path, name, options):
    check(cpu, tmp_path, name, options, [(3, 23)])


@named(USUAL + OTHERS + [*DECODERS.values()])
@pytest.mark.parametrize("host_threshold", [None])
@pytest.mark.long_only
def test_every_architecture_on_every_engine(client, tmp_path, name, options):
    check(client, tmp_path, name, options, [(1, 1), (2, 2), (1, 9), (3, 23)])


@pytest.mark.parametrize("host_threshold", [0])
def test_narrow_weights_keep_their_size_and_set_the_precision(client, tmp_path):
    module = saved(tmp_path / "wide", "LlamaForCausalLM", tie_word_embeddings=True).bfloat16()
    module.save_pretrained(tmp_path / "narrow", max_shard_size="2KB")
    assert len(list(tmp_path.glob("narrow/*.safetensors"))) > 1
    model = tb.transformers.load(tmp_path / "narrow")
    assert model._blueprint.graph.precision == "bfloat16"
    stored = sum(x.nbytes for x in model._weights.values() if x.dtype == "uint16")
    assert stored == 2 * sum(x.numel() for x in module.parameters())  # which counts tied weights once
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "narrow", dtype=torch.float32)
    exact = client.engine != "torch" or client.backend == "cpu"
    assert_agrees(model, module, inputs_for(model, 2, 9), 1e-4 if exact else 0.05)


@pytest.mark.parametrize("host_threshold", [0])
@pytest.mark.parametrize("engine", ["torch"], indirect=True)
def test_a_model_that_overflows_float16_is_refused(request, engine, backend, host_threshold, tmp_path):
    if backend != "gpu":
        pytest.skip("only a card rounds")
    request.getfixturevalue("client")
    module = tiny("LlamaForCausalLM").bfloat16()
    module.model.layers[0].post_attention_layernorm.weight.data *= 1e6
    module.save_pretrained(tmp_path)
    assert "overflow float16" in refusal(tmp_path, precision="float16")
    model = tb.transformers.load(tmp_path)
    assert np.isfinite(model(inputs_for(model, 1, 9)).numpy()).all()


REAL = {
    "sentence-transformers/all-MiniLM-L6-v2": "AutoModel",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "AutoModelForSequenceClassification",
    "dslim/bert-base-NER": "AutoModelForTokenClassification",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
}


@pytest.mark.network
@pytest.mark.parametrize("name", REAL)
def test_a_model_of_the_hub_gives_transformers_answers(cpu, long, name):
    if "MiniLM" not in name and not long:
        pytest.skip("--long runs it")
    model = tb.transformers.load(f"hf://{name}")
    module = getattr(transformers, REAL[name]).from_pretrained(name, dtype=torch.float32)
    texts = ["My name is Clara and I live in Berkeley, California.", "Short."]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="np"))
    if "CausalLM" in REAL[name]:
        inputs = {"input_ids": (ids := inputs["input_ids"][:1]), "position_ids": np.arange(ids.size)[None]}
    before = cpu.stats().packed_calls
    assert_agrees(model, module, inputs)
    assert cpu.stats().packed_calls == before + 1
