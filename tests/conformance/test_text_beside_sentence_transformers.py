"""tb.text gives sentence-transformers' answers."""

import pickle

import numpy as np
import pytest

import tensorbroker as tb
from support.pools import run_python

torch = pytest.importorskip("torch")
library = pytest.importorskip("sentence_transformers")

from sentence_transformers.sentence_transformer import modules  # noqa: E402

from support import checkpoints  # noqa: E402

TEXTS = ["the cat sat on the mat", "", "a dog", "The DOG ran in a park", "zebra", "a cat ran " * 30, "the mat"]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
PROSE = [
    "How many people live in Berlin?",
    " Berlin has a population of 3.7 million. ",
    "",
    "東京は日本の首都です 😀",
    "A long text goes on, and on. " * 3000,
]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-5, strict=True)


@pytest.fixture(scope="module")
def embedder(pools, tmp_path_factory):
    """With every kind of pooling, and a step of each other kind. Ours is pickled, to serve any pool."""
    folder = tmp_path_factory.mktemp("embedder")
    checkpoints.saved(folder / "bert")
    checkpoints.tokenizer().save_pretrained(folder / "bert")
    steps = [modules.Transformer(str(folder / "bert"), max_seq_length=12)]
    steps += [modules.Pooling(16, MODES, include_prompt=False), modules.Dense(16 * len(MODES), 20)]
    prompts = {"query": "query: ", "document": "a passage: "}
    options = {"prompts": prompts, "default_prompt_name": "document", "truncate_dim": 18, "device": "cpu"}
    library.SentenceTransformer(modules=[*steps, modules.Normalize()], **options).save(str(folder / "whole"))
    with tb.connect(pools("wgpu").address, backend="cpu"):
        pickled = pickle.dumps(tb.transformers.load(folder / "whole"))
    return library.SentenceTransformer(str(folder / "whole"), device="cpu"), pickled


def test_pooling_prompts_and_length_are_the_repositorys_and_texts_are_packed(client, embedder):
    theirs, ours = embedder[0], pickle.loads(embedder[1])
    for options in ({}, {"prompt_name": "query"}, {"prompt": ""}):
        close(tb.text.embed(ours, TEXTS, **options), theirs.encode(TEXTS, **options))
    stats = client.stats()
    assert stats.packed_calls and (stats.unpacked, stats.exact_sizes) == ({}, {})


def test_scores_are_a_cross_encoders(cpu, tmp_path):
    checkpoints.saved(tmp_path, "BertForSequenceClassification", num_labels=1)
    checkpoints.tokenizer(model_max_length=14).save_pretrained(tmp_path)
    ours, theirs = tb.transformers.load(tmp_path), library.CrossEncoder(str(tmp_path), device="cpu")
    for query, prompt in [("a cat", None), ("the dog sat " * 9, "query: ")]:
        expected = theirs.predict([(query, text) for text in TEXTS], prompt=prompt)
        close(tb.text.rerank(ours, query, TEXTS, prompt=prompt), expected)


@pytest.mark.network
@pytest.mark.long_only
def test_models_of_the_hub_give_their_answers_to_a_light_client(cpu, pool):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    expected = library.CrossEncoder(name, device="cpu").predict([(PROSE[0], text) for text in PROSE])
    close(tb.text.rerank(tb.transformers.load(f"hf://{name}"), PROSE[0], PROSE), expected)
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = tb.publish("minilm", tb.transformers.load(f"hf://{name}"))
    close(tb.text.embed(model, PROSE), library.SentenceTransformer(name, device="cpu").encode(PROSE))
    code = """
    tb.connect(sys.argv[1], backend="cpu")
    model, texts = tb.lookup("minilm"), (f"text {n} " + "and more " * (n % 4) for n in range(5000))
    assert tb.text.embed(model, texts).shape == (5000, 384)
    tb.text.embed(model, ["many words " * 10**6, "x" * 10**7])
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], "torch" in sys.modules)
    """
    kibibytes, has_torch = run_python(code, pool.address).split()
    tb.unpublish("minilm")
    assert int(kibibytes) < 100 * 2**10 and has_torch == "False"
