"""A checkpoint's tokenizer and settings travel with it, and give sentence-transformers' answers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb

torch = pytest.importorskip("torch")

from support.checkpoints import assert_agrees, edit_json, inputs_for, refusal, saved, tokenizer  # noqa: E402

TEXTS = ["The cat sat on the mat", "a dog", "", "the dog ran in the park " * 9]


@pytest.fixture
def clean(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("clean"))
    tokenizer().save_pretrained(folder)
    return folder


def test_a_decoder_carries_its_chat_settings_and_generates(cpu, tmp_path):
    module = saved(tmp_path, "GPT2LMHeadModel").half()
    module.generation_config.eos_token_id = [3, 7]
    module.save_pretrained(tmp_path)
    tokenizer(chat_template="{{ messages }}{{ eos_token }}", eos_token="[SEP]").save_pretrained(tmp_path)
    tb.publish("decoder", tb.transformers.load(tmp_path))
    model = tb.lookup("decoder")
    tb.unpublish("decoder")
    assert_agrees(model, module.float(), inputs_for(model, 1, 5))
    assert model._blueprint.graph.precision == "float16"
    text = model.text
    assert (text.end_tokens, text.max_length, text.special_tokens["eos_token"]) == ((3, 7), 64, "[SEP]")
    assert text.chat_template == "{{ messages }}{{ eos_token }}"
    expected = module.generate(torch.tensor([[1, 2]]), max_new_tokens=30, do_sample=False)[0, 2:].tolist()
    assert list(tb.generate(model, [1, 2], 30)) == expected


def test_a_sentence_folder_embeds_as_sentence_transformers_does(cpu, clean, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    modes = ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean")
    parts = [
        modules.Transformer(str(clean), max_seq_length=20),
        modules.Pooling(16, modes, include_prompt=False),
        modules.Dense(96, 12, use_residual=True),
        modules.Normalize(),
        modules.Dense(12, 12, activation_function=torch.nn.ReLU(), use_residual=True),
        modules.Dense(12, 8, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    prompts = {"prompts": {"query": "query: ", "passage": "a passage: "}, "default_prompt_name": "query"}
    peer = library.SentenceTransformer(modules=parts, device="cpu", truncate_dim=6, **prompts).bfloat16()
    peer.save(str(tmp_path), create_model_card=False)
    peer = library.SentenceTransformer(str(tmp_path), device="cpu").float()
    model = tb.transformers.load(tmp_path)
    for name in (None, "passage"):
        got = tb.text.embed(model, TEXTS, prompt_name=name)
        np.testing.assert_allclose(got, peer.encode(TEXTS, prompt_name=name), atol=1e-5, strict=True)


def old_sentence_folder(clean, folder, *others):
    """As the first releases wrote it."""
    shutil.copytree(clean, folder / "0_Transformer")
    tokenizer(do_lower_case=False).save_pretrained(folder / "0_Transformer")
    edit_json(folder / "0_Transformer/config.json", architectures=["BertForMaskedLM"])
    (folder / "1_Pooling").mkdir()
    kinds = ["Transformer", "Pooling", *others]
    for name, content in {
        "modules.json": [
            {"idx": n, "name": str(n), "path": f"{n}_{kind}", "type": f"sentence_transformers.models.{kind}"}
            for n, kind in enumerate(kinds)
        ],
        "0_Transformer/sentence_bert_config.json": {"max_seq_length": 10, "do_lower_case": True},
        "1_Pooling/config.json": {
            "word_embedding_dimension": 16,
            "pooling_mode_mean_tokens": True,
            "pooling_mode_max_tokens": True,
        },
    }.items():
        (folder / name).write_text(json.dumps(content))


def test_an_old_sentence_folder_embeds_as_sentence_transformers_does(cpu, clean, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    old_sentence_folder(clean, tmp_path, "Normalize")
    expected = library.SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(tb.text.embed(tb.transformers.load(tmp_path), TEXTS), expected, atol=1e-5)


def test_a_sentence_folder_that_cannot_be_followed_is_refused(cpu, clean, tmp_path):
    old_sentence_folder(clean, tmp_path, "LSTM", "Dense")
    edit_json(tmp_path / "1_Pooling/config.json", pooling_mode="median")
    message = refusal(tmp_path)
    for part in ("the module LSTM", "the pooling 'median'", "3_Dense/config.json is missing"):
        assert part in message


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_reranker_scores_as_sentence_transformers_does(cpu, tmp_path, saved_again):
    library = pytest.importorskip("sentence_transformers")
    saved(folder := tmp_path / "plain", "BertForSequenceClassification", num_labels=1)
    tokenizer(model_max_length=24).save_pretrained(folder)
    if saved_again:
        peer = library.CrossEncoder(str(folder), device="cpu", max_length=12, activation_fn=torch.nn.Tanh())
        peer.save(str(folder := tmp_path / "again"), create_model_card=False)
    expected = library.CrossEncoder(str(folder), device="cpu").predict([("the cat", text) for text in TEXTS])
    np.testing.assert_allclose(tb.text.rerank(tb.transformers.load(folder), "the cat", TEXTS), expected, atol=1e-5)


@pytest.mark.network
@pytest.mark.long_only
def test_serve_takes_a_hub_name_and_a_client_without_pytorch_embeds(serve, monkeypatch):
    library, name = pytest.importorskip("sentence_transformers"), "sentence-transformers/all-MiniLM-L6-v2"
    address = serve("--no-gpu", "--model", f"embed=hf://{name}").address
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support/without_torch"), prepend=os.pathsep)
    program = f"import tensorbroker as tb; tb.connect({address!r}, backend='cpu'); "
    program += f"print(tb.text.embed(tb.lookup('embed'), {TEXTS!r}).tolist())"
    got = json.loads(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    np.testing.assert_allclose(got, library.SentenceTransformer(name, device="cpu").encode(TEXTS), atol=1e-5)
