"""Models and libraries that others published, beside their own answers. They are large, so --long runs them."""

import os
import subprocess
import sys

import pytest

import tensorbroker as tb
from support.pools import output_of, start_python

pytestmark = [pytest.mark.network, pytest.mark.long_only]
# Their own requirements conflict with the dev extra's, so they go into a folder, with only what that lacks.
PACKAGES = """
    fastembed magika rapidocr silero-vad optimum-onnx optimum~=2.1.0 transformers==4.57.* tokenizers==0.22.*
    huggingface_hub<1 opencv-python-headless loguru mmh3 py-rust-stemmers pyclipper shapely omegaconf colorlog
    antlr4-python3-runtime==4.9.3 requests urllib3 charset_normalizer idna python-dotenv regex six
"""
# Each defines `answer`, which opens its own sessions.
LIBRARIES = {
    "fastembed": """
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        source = ModelSource(hf="Xenova/all-MiniLM-L6-v2")
        TextEmbedding.add_custom_model("own", PoolingType.MEAN, True, source, 384)
        texts = ["A cat sleeps.", "The worker owns the GPU, and its clients stay light."]
        answer = lambda: ([], list(TextEmbedding("own", cache_dir=".").embed(texts)))
    """,
    "magika": """
        from magika import Magika
        def answer():
            found = Magika().identify_paths([os.__file__, os.path.realpath(sys.executable), "/etc/passwd"])
            return [x.output.label for x in found], [x.score for x in found]
    """,
    "RapidOCR": """
        from PIL import Image, ImageDraw
        from rapidocr import RapidOCR
        image = Image.new("RGB", (420, 130), "white")
        ImageDraw.Draw(image).multiline_text((15, 15), "One process\\nowns the card 42", "black", font_size=40)
        def answer():
            found = RapidOCR()(np.array(image))
            assert "process" in found.txts[0]
            return found.txts, found.scores
    """,
    "Silero": """
        import torch, silero_vad
        t = np.arange(16 * 512) / 16000
        voice = sum(np.sin(2 * np.pi * n * (120 + 60 * t) * t) / n for n in range(1, 20)) * np.sin(9 * t) / 4
        def answer():
            model = silero_vad.load_silero_vad(onnx=True)
            return [], [model(chunk, 16000).item() for chunk in torch.tensor(voice).float().split(512)]
    """,
}


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("packages")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "-t", folder, *PACKAGES.split()], check=True
    )
    return {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}


@pytest.fixture
def run(packages, pool, backend, tmp_path, monkeypatch):
    """Runs code with those packages, and a client. A fallback is an error."""
    monkeypatch.chdir(tmp_path)
    start = f"""
        import warnings
        warnings.simplefilter("error", tb.FallbackWarning)
        client = tb.connect({pool.address!r}, backend={backend!r})
    """
    return lambda code: output_of(start_python(start + code, env=packages), 1800)


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_gives_its_own_answers_on_the_pool(run, name):
    check = """
        labels, numbers = answer()
        assert not client.stats().round_trips
        tb.onnx.patch_onnxruntime()
        ours = answer()
        assert client.stats().round_trips and ours[0] == labels
        np.testing.assert_allclose(ours[1], numbers, atol=1e-4)
    """
    run(LIBRARIES[name] + check)


@pytest.fixture(scope="session", params=["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def exported(request, packages, tmp_path_factory):
    """Optimum's export, a prompt, and the tokens that transformers gives for it."""
    folder = tmp_path_factory.mktemp("export")
    code = """
        from optimum.exporters.onnx import main_export
        from transformers import AutoModelForCausalLM, AutoTokenizer
        main_export(sys.argv[1], sys.argv[2], "text-generation-with-past", do_validation=False)
        tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
        ids = tokenizer("The three primary colours are", return_tensors="pt").input_ids
        text = AutoModelForCausalLM.from_pretrained(sys.argv[1]).generate(ids, max_new_tokens=24, do_sample=False)
        print("\\n", ids.shape[1], *text[0].tolist())
    """
    output = output_of(start_python(code, request.param, folder, env=packages), 1800)
    length, *text = map(int, output.splitlines()[-1].split())
    return folder / "model.onnx", text[:length], text[length:]


def test_greedy_tokens_are_those_of_transformers(exported, client):
    path, prompt, expected = exported
    assert list(tb.generate(tb.onnx.load(path), prompt, len(expected))) == expected


@pytest.mark.parametrize(
    ("repo", "inputs"),
    [
        ("google-bert/bert-base-uncased", "input_ids=torch.randint(1000, 9000, (n, 12))"),
        ("google/vit-base-patch16-224", "pixel_values=torch.rand(n, 3, 224, 224)"),
        ("microsoft/resnet-50", "pixel_values=torch.rand(n, 3, 224, 224)"),
        (
            "openai/whisper-tiny",
            "input_features=torch.rand(n, 80, 3000), decoder_input_ids=torch.randint(9000, (n, 5))",
        ),
    ],
    ids=["BERT", "ViT", "ResNet-50", "Whisper"],
)
def test_a_pytorch_module_gives_its_own_answers(run, repo, inputs):
    run(f"""
        import torch, transformers
        module, inputs = transformers.AutoModel.from_pretrained({repo!r}), lambda n: dict({inputs})
        module.config.use_cache = False
        model = tb.torch.load(module, inputs(2), dynamic_shapes={{name: {{0: "batch"}} for name in inputs(2)}})
        given = inputs(1)
        ours, expected = model(given)[0].numpy(), module(**given)[0].detach().numpy()
        assert np.abs(ours - expected).max() <= 1e-3 * np.abs(expected).max()
    """)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["Bert", "Roberta", "ModernBert"])
def test_an_exported_encoder_runs_packed(run, name, attention):
    run(f"""
        import torch, transformers
        sizes = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, intermediate_size=64)
        config = transformers.{name}Config(**sizes, local_attention=8, attn_implementation={attention!r})
        module = transformers.{name}Model(config).eval()

        def inputs(*shape):
            mask = (torch.rand(shape) < torch.rand(shape[0], 1)).long().index_fill(1, torch.tensor(0), 1)
            return dict(input_ids=torch.randint(3, 9000, shape), attention_mask=mask)

        free = dict.fromkeys(inputs(2, 9), {{0: "batch", 1: "length"}})
        model, requests = tb.torch.load(module, inputs(2, 9), free), [inputs(n, 30 // n) for n in (1, 2, 3, 5)]
        results = [model({{name: x.numpy() for name, x in given.items()}}) for given in requests]
        for given, result in zip(requests, results):
            ours = (result[0] if type(result) is tuple else result).numpy()
            np.testing.assert_allclose(ours, module(**given)[0].detach().numpy(), atol=1e-4)
        assert (client.stats().packed_calls, client.stats().unpacked) == (4, {{}})
    """)
