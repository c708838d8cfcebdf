"""Files on the Hugging Face hub, and in its cache."""

import hashlib
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorbroker as tb
from support.arrays import same
from support.models import parsed

X = np.float32([1, 1])


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a model that multiplies by `factor` in a cache, as a download would. Gives the link to it."""
    cache = tmp_path / "hub"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def link(path, target):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(target, path.parent))

    def put(factor, kind="models", revision="main", shared=("m.data",), location="m.data"):
        repo, commit = cache / f"{kind}--o--r", f"{factor:040x}"
        model = parsed("m (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=X * factor)
        onnx.external_data_helper.set_external_data(weight := model.graph.initializer[0], location)
        weight.ClearField("raw_data")
        for name, content in {"m.onnx": model.SerializeToString(), "m.data": (X * factor).tobytes()}.items():
            digest = hashlib.sha256(content + commit.encode()).hexdigest()
            stored = blob = repo / "blobs" / digest
            if name in shared:
                link(blob, stored := cache / "blobs" / digest[:2] / digest)
            stored.parent.mkdir(parents=True, exist_ok=True)
            stored.write_bytes(content)
            link(repo / "snapshots" / commit / "onnx" / name, blob)
        (repo / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        (repo / "refs" / revision).write_text(commit)
        return repo / "snapshots" / commit / "onnx" / "m.onnx"

    return put


@pytest.mark.parametrize("shared", [(), ("m.data",), ("m.onnx",), ("m.onnx", "m.data")], ids=str)
def test_external_data_is_found_among_shared_blobs(cpu, cached, shared):
    for source in (cached(3, shared=shared), "hf://o/r/onnx/m.onnx"):
        same(tb.onnx.load(source)(X), X * 3)


def test_a_cached_model_reads_nothing_else(cpu, cached, tmp_path):
    (outside := tmp_path / "outside").write_bytes(X.tobytes())
    others = cached(1, "datasets").with_name("m.data").resolve()
    climbing = f"../../../../blobs/{others.parent.name}/{others.name}"
    models = [
        cached(n, location=place) for n, place in enumerate([str(outside), str(others), climbing, "m.data"], 2)
    ]
    blob = models[-1].parent / models[-1].with_name("m.data").readlink()
    blob.unlink()
    blob.symlink_to(outside)
    for model in models:
        with pytest.raises(ValueError, match="outside its folder"):
            tb.onnx.load(model)


def test_a_name_says_which_revision_and_which_kind_of_repository(cpu, cached):
    cached(1)
    cached(2, revision="refs/pr/3")
    cached(3, revision="v1")
    cached(4, "datasets")
    cached(5, "spaces", "a/b")
    for repo, factor in {
        "o/r": 1,
        "models/o/r@main": 1,
        "o/r@refs/pr/3": 2,
        "o/r@refs%2Fpr%2F3": 2,
        "o/r@v1": 3,
        f"o/r@{3:040x}": 3,
        "datasets/o/r": 4,
        "spaces/o/r@a%2Fb": 5,
    }.items():
        for form in (str, Path):
            same(tb.onnx.load(form(f"hf://{repo}/onnx/m.onnx"))(X), X * factor)
    with pytest.raises(FileNotFoundError, match=r"hf://datasets/o/r@v1/onnx/m\.onnx cannot be downloaded"):
        tb.onnx.load("hf://datasets/o/r@v1/onnx/m.onnx")
    for name in ("hf://o", "hf://o/r@v1", "hf://datasets/o/r", "hf://buckets/o/r/m.onnx"):
        with pytest.raises(ValueError, match="OWNER/REPO/FILE"):
            tb.onnx.load(name)


@pytest.mark.network
def test_files_come_from_the_hub(cpu):
    assert tb.onnx.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").inputs[0].name == "input_ids"
    assert tb.load("hf://timm/resnet18.a1_in1k@main/model.safetensors")["fc.bias"].shape == (1000,)
    with pytest.raises(FileNotFoundError, match=r"hf://timm/resnet18\.a1_in1k/none\.onnx"):
        tb.onnx.load("hf://timm/resnet18.a1_in1k/none.onnx")
    with pytest.raises(ValueError, match="OWNER/REPO/FILE"):
        tb.onnx.load("hf://timm/resnet18.a1_in1k")
