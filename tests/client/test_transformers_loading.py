"""Finding, reading and refusing checkpoints, as users really save them."""

import codecs
import hashlib
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tensorbroker as tb
from support.pools import command
from tensorbroker import cli

torch = pytest.importorskip("torch")

import transformers  # noqa: E402
from huggingface_hub import errors  # noqa: E402

from support.checkpoints import assert_agrees, edit_json, edit_weights, inputs_for, refusal, saved, tiny, tokenizer  # noqa: E402

COMMIT = "c" * 40


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    saved(folder := tmp_path_factory.mktemp("clean"))
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def copy(clean, tmp_path):
    return Path(shutil.copytree(clean, tmp_path / "my model"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Puts a folder in the hub's cache as a download would, with the hub out of reach. Gives the snapshot."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def put(folder, revision="main", within=""):
        repository = tmp_path / "hub" / "models--o--r"
        for path in (
            repository / "blobs",
            repository / "refs",
            snapshot := repository / "snapshots" / COMMIT / within,
        ):
            path.mkdir(parents=True, exist_ok=True)
        for file in folder.iterdir():
            blob = shutil.copy(file, repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
            (snapshot / file.name).symlink_to(os.path.relpath(blob, snapshot))
        (repository / "refs" / revision).write_text(COMMIT)
        return snapshot

    return put


def test_untidy_folders_and_cached_names_give_the_same_model(cpu, clean, copy, cache, monkeypatch):
    version = tb.transformers.load(clean).version
    for file in copy.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    # The keys of a checkpoint of 2019, which was saved with a head.
    old = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}

    def renamed(key):
        return "bert." + next((key.replace(a, b) for a, b in old.items() if a in key), key)

    extra = {"cls.predictions.bias": torch.ones(50), "bert.embeddings.position_ids": torch.arange(64)[None]}
    edit_weights(copy, lambda weights: {renamed(key): x for key, x in weights.items()} | extra)
    monkeypatch.setenv("HOME", str(copy.parent))
    cache(copy, "v1", within="a/b")
    for source in ("~/my model/", "hf://o/r@v1/a/b/"):
        assert tb.transformers.load(source).version == version


def test_a_wrong_place_is_explained(cpu, copy, cache, tmp_path):
    snapshot = cache(copy, within="inner")
    shutil.copytree(snapshot, tmp_path / "links", symlinks=True)
    for source, kind, cause in [
        ("owner/name", FileNotFoundError, "write hf://owner/name"),
        (copy / "model.safetensors", NotADirectoryError, "Name the folder"),
        (tmp_path, FileNotFoundError, "no config.json.*my model"),
        (tmp_path / "hub" / "models--o--r", FileNotFoundError, "no config.json.*inner"),
        (tmp_path / "links", FileNotFoundError, "is a link to .* `cp -rL`"),
        ("hf://o/other", FileNotFoundError, "not in the cache"),
        ("hf://o", ValueError, "hf://OWNER/REPO"),
        (tiny("BertModel"), TypeError, "save_pretrained"),
    ]:
        with pytest.raises(kind, match=cause):
            tb.transformers.load(source)
    (snapshot / "model.safetensors").unlink()
    assert "Load it once while you are online" in refusal("hf://o/r/inner")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("config.json", b'{"model_type": "bert",}', "config.json is not JSON"),
        ("tokenizer_config.json", b"[]", "tokenizer_config.json holds a list"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.safetensors", b"\x40" + bytes(7) + b'{"a"', "not a whole safetensors file"),
        ("modules.json", b'[{"type": "sentence_transformers.models.Transformer", "path": "../x"}]', "outside"),
    ],
)
def test_a_damaged_file_is_named(cpu, copy, name, content, cause):
    (copy / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        tb.transformers.load(copy)


@pytest.mark.parametrize(
    ("error", "kind", "cause"),
    [
        (errors.GatedRepoError, PermissionError, "gated. Accept its terms.*hf auth login"),
        (errors.RepositoryNotFoundError, FileNotFoundError, "no repository o/r.*private"),
        (errors.RevisionNotFoundError, FileNotFoundError, "no branch, tag or commit 'v2'"),
    ],
)
def test_what_the_hub_refuses_is_explained(monkeypatch, error, kind, cause):
    def refuse(*_, **__):
        raise error("refused", response=SimpleNamespace(headers={}, request=None, status_code=401))

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(kind, match=cause):
        tb.transformers.load("hf://o/r@v2")


def test_a_refusal_lists_everything_and_runs_no_code(cpu, copy):
    (copy / "mine.py").write_text(f"open({str(copy / 'ran')!r}, 'w')")
    (copy / "model.safetensors").rename(copy / "pytorch_model.bin")
    edit_json(
        copy / "config.json",
        auto_map={"AutoModel": "mine.MyModel", "AutoConfig": "mine.MyConfig"},
        quantization_config={"quant_method": "gptq"},
        is_encoder_decoder=True,
        num_local_experts=8,
    )
    message = refusal(copy)
    for part in ("remote code (mine.MyConfig, mine.MyModel)", "pickled", "(gptq)", "encoder-decoder", "experts"):
        assert part in message
    assert not (copy / "ran").exists()


def test_each_kind_of_model_that_cannot_run_is_refused_by_name(cpu, copy):
    for config, cause in [
        (transformers.T5Config(architectures=["T5ForConditionalGeneration"]), "encoder-decoder (T5ForCond"),
        (transformers.MixtralConfig(architectures=["MixtralForCausalLM"]), "experts (MixtralForCausalLM)"),
        (transformers.Wav2Vec2Config(architectures=["Wav2Vec2ForCTC"]), "A Wav2Vec2ForCTC is not"),
        (transformers.BertConfig(architectures=["BertForNewTask"]), "no architecture BertForNewTask"),
    ]:
        config.save_pretrained(copy)
        assert cause in refusal(copy)
    (copy / "adapter_config.json").write_text("{}")
    (copy / "config.json").unlink()
    assert "merge_and_unload" in refusal(copy)


def test_weights_that_do_not_fit_are_all_named(cpu, copy):
    def spoil(weights):
        weights["embeddings.LayerNorm.bias"] = torch.ones(3)
        weights["encoder.layer.0.output.dense.weight"] = torch.ones(16, 24, dtype=torch.int8)
        return weights

    edit_weights(copy, spoil)
    edit_json(copy / "config.json", architectures=["BertForSequenceClassification"])
    message = refusal(copy)
    for part in ("lacks classifier.weight, classifier.bias", "LayerNorm.bias is (3,) and should be (16,)", "in I8"):
        assert part in message


def test_a_missing_shard_is_named(cpu, tmp_path):
    tiny("BertModel").save_pretrained(tmp_path, max_shard_size="5KB")
    (shard := min(tmp_path.glob("*.safetensors"))).unlink()
    assert f"{shard.name} are missing" in refusal(tmp_path)


def test_a_pooler_that_was_not_saved_gives_no_output(cpu, copy):
    edit_weights(copy, lambda weights: {key: x for key, x in weights.items() if "pooler" not in key})
    model = tb.transformers.load(copy)
    assert [port.name for port in model.outputs] == ["last_hidden_state"]
    assert [port.name for port in model.inputs] == ["input_ids", "attention_mask", "token_type_ids"]
    with pytest.raises(ValueError, match="64"):
        model(**inputs_for(model, 1, 65)).numpy()


def test_a_graph_that_differs_from_transformers_is_refused(cpu, copy, monkeypatch):
    """This layer ignores the mask whenever it is exported, so only a padded text shows the difference."""
    layer = transformers.models.bert.modeling_bert.BertSelfAttention
    usual = layer.forward

    def forward(self, hidden_states, attention_mask=None, **options):
        return usual(self, hidden_states, None if torch.compiler.is_exporting() else attention_mask, **options)

    monkeypatch.setattr(layer, "forward", forward)
    assert "last_hidden_state differs from transformers' by" in refusal(copy)


def test_the_commands_take_a_folder(pool, cpu, clean, tmp_path, monkeypatch):
    monkeypatch.setattr("warnings.showwarning", None)
    assert cli.main(["publish", "--address", pool.address, f"folder={clean}/"]) == 0
    with tb.connect(pool.address, backend="cpu"):
        np.savez(tmp_path / "in.npz", **(inputs := inputs_for(model := tb.lookup("folder"), 2, 7)))
        assert_agrees(model, tiny("BertModel"), inputs)
        expected = model(inputs)[1].numpy()
        tb.unpublish("folder")
    files = [str(clean), str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")]
    assert cli.main(["run", "--address", pool.address, "--backend", "cpu", *files]) == 0
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["pooler_output"], expected, atol=1e-6)


def test_a_missing_extra_is_named(pool, clean, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support/without_torch"), prepend=os.pathsep)
    failed = command("publish", "--address", pool.address, f"m={clean}")
    assert failed.returncode == 1 and "needs torch: `pip install 'tensorbroker[transformers]'`" in failed.stderr


@pytest.mark.network
def test_no_weights_are_downloaded_for_a_model_that_its_config_rules_out(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert "encoder-decoder" in refusal("hf://google-t5/t5-small")
    assert list(tmp_path.rglob("config.json")) and not list(tmp_path.rglob("*.safetensors"))
    assert "only ONNX files (onnx)" in refusal("hf://Xenova/all-MiniLM-L6-v2")
