"""Whole models, against onnxruntime."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_images

import tensorbroker as tb
from support.convolutions import resnet
from support.models import example, mobilenet_v2, reference


def assert_matches(source, inputs):
    (expected,) = reference(source, inputs)
    actual = tb.onnx.load(source)(**inputs).numpy()
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1e-4 * np.abs(expected).max()


def photo():
    return {"images": example("classify_photo")["pixels"](load_sample_images().filenames[0])}


def minilm():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


@pytest.mark.network
@pytest.mark.long_only("no_threshold")
def test_minilm(client):
    one, other = map(example("embed")["tokens"], example("semantic_search")["DOCUMENTS"][:2])
    assert_matches(minilm(), one)
    assert_matches(minilm(), other)
    length = one["input_ids"].shape[1]
    both = {name: np.concatenate([one[name], other[name][:, :length]]) for name in one}
    both["attention_mask"][1, -3:] = 0
    assert_matches(minilm(), both)


@pytest.mark.network
@pytest.mark.long_only("no_threshold")
def test_resnet_18(client):
    assert_matches(resnet(18), photo())


@pytest.mark.long_only("no_threshold")
def test_mobilenet_v2(client):
    assert_matches(mobilenet_v2(), photo())


@pytest.mark.network
@pytest.mark.long_only
def test_a_stream_of_sentences_of_random_length_stops_compiling(wgsl):
    model, rng = tb.onnx.load(minilm()), np.random.default_rng(0)

    def compiles_after(lengths):
        for length in lengths:
            ids = rng.integers(1000, 9000, (1, length))
            tb.eval(model(ids, np.ones_like(ids), np.zeros_like(ids)))
        return wgsl.stats().compiles

    lengths = rng.permutation(np.arange(9, 129))
    assert compiles_after(lengths[:-4]) == compiles_after(lengths[-4:])


@pytest.mark.long_only("on_torch")
def test_a_loop_that_never_reads_stays_within_its_quota(pool, backend):
    image = np.ones((1, 3, 224, 224) if backend != "software" else (1, 3, 32, 32), "float32")
    with tb.connect(pool.address, backend=backend, memory_limit="48MiB") as client:
        model = tb.onnx.load(mobilenet_v2())
        first = model(image).numpy()
        for _ in range(1000 if backend == "gpu" else 40):
            last = model(image)
        np.testing.assert_allclose(last.numpy(), first, atol=1e-5)
        assert client.memory().bytes <= first.nbytes + image.nbytes
