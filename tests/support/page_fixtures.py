"""What each page's programs take for granted, and what they must give.

A page's function runs in the page's own process and folder. It yields the names that the programs start with, and
is then sent those that they end with.
"""

import ast
import asyncio
import inspect
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tensorbroker as tb

RNG = np.random.default_rng(0)
W, B, ROWS = (RNG.standard_normal(shape, "float32") for shape in ((4, 3), (3,), (5, 1, 4)))
PROMPT = [5, 7, 11]


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=1e-4, atol=1e-5, strict=True)


def save_linear_model(*paths):
    import onnx

    from support.models import parsed

    for path in paths:
        onnx.save(parsed("g (float[N,4] x) => (float[N,3] y) { y = MatMul(x, w) }", w=W), path)


def readme():
    module = cached("sentence-transformers--all-MiniLM-L6-v2") if find_spec("torch") else None
    import onnxruntime

    save_linear_model("resnet.onnx")
    usual = onnxruntime.InferenceSession
    names = yield {"images": ROWS[0], "module": module}
    if module is not None:
        from support import checkpoints

        states = module.forward(**checkpoints.tokenizer()("A text.", return_tensors="pt")).last_hidden_state
        close(names["vectors"], states.mean(1).detach().numpy())
    close(names["logits"], ROWS[0] @ W)
    assert onnxruntime.InferenceSession is not usual
    assert tb.published() == []  # the default client is now that of the team's pool


def arrays():
    import einops.array_api
    import scipy.special
    import sklearn
    from sklearn.decomposition import PCA

    x, features = RNG.standard_normal((2, 3, 4), "float32"), RNG.standard_normal((20, 6))
    libraries = {"einops": einops, "scipy": scipy, "sklearn": sklearn, "PCA": PCA}
    labels = np.array([0, 2])

    def network(parameters, x):
        return x.mean(1) @ parameters["w"]

    training = {"parameters": {"w": tb.asarray(W)}, "network": network, "labels": labels}
    names = yield libraries | training | {"features": features, "x": tb.asarray(x), "model": lambda x: x * 2 + 1}
    close(names["pca"].singular_values_, np.linalg.svd(features - features.mean(0), compute_uv=False)[:5])
    close(names["y"], x * 2 + 1)
    logits = network({"w": W}, x)
    close(names["loss"], np.mean(np.log(np.exp(logits).sum(1)) - logits[range(2), labels]))
    # Adam's first step moves each weight by the rate.
    close(abs(names["parameters"]["w"] - W), np.full_like(W, 3e-3))


def engines():
    save_linear_model("bert.onnx")
    names = yield {"function": lambda x: x @ tb.asarray(W)}
    for function in (names["model"], names["predict"]):
        np.testing.assert_allclose(function(ROWS[0]).numpy(), ROWS[0] @ W, atol=0.02)


def generation():
    from support.scripted import byte_level, speaker

    ids, printed = [*byte_level().encode("Green is better than ugly, said the prose. It ends.").ids, 2], []
    tb.publish("chat", speaker(byte_level(), ids, chat_template="[CLS]", end_tokens=(2,)))
    names = yield {"prompt_ids": PROMPT, "print": lambda first, *_, **__: printed.append(first)}
    said, completed = "".join([x for x in printed if isinstance(x, str)]).split("stop")
    skipped = len(byte_level().encode("The three primary colours are").ids) - 1
    assert (said, completed) == (byte_level().decode(ids), byte_level().decode(ids[skipped:]).partition(".")[0])
    assert names["answer"].usage.completion_tokens == len(ids)
    assert [x for x in printed if isinstance(x, int)] == ids[len(PROMPT) - 1 :]


def models():
    save_linear_model("resnet.onnx", "model.onnx")
    x = ROWS[:, 0]
    names = yield {"images": x}
    close(names["logits"], x @ W)
    close(names["session"].run(None, {"x": x})[0], x @ W)


def network():
    yield {"weights": {"w": W}}
    assert tb.published() == ["draft", "encoder"]
    close(tb.lookup("encoder")["w"], W)


def numpy():
    names = yield {}
    np.testing.assert_allclose(np.asarray(names["x"][::1111111]), np.linspace(0, 1, 10))


def cached(name, *kind, **options):
    """A tiny model stands in for a repository, in a cache of its own."""
    os.environ.update(HF_HUB_CACHE=str(Path("hub").absolute()), HF_HUB_OFFLINE="1")
    from support import checkpoints

    repository, commit = Path(f"hub/models--{name}"), "c" * 40
    module = checkpoints.saved(snapshot := repository / "snapshots" / commit, *kind, **options)
    checkpoints.tokenizer().save_pretrained(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    return module


def transformers():
    module = cached("sentence-transformers--all-MiniLM-L6-v2")
    ranker = cached("cross-encoder--ms-marco-MiniLM-L6-v2", "BertForSequenceClassification", num_labels=1)
    import torch

    from support import checkpoints

    tokenizer = checkpoints.tokenizer()
    names = yield {"tokenizer": tokenizer}
    with torch.no_grad():
        expected = module(**{name: torch.from_numpy(x) for name, x in names["inputs"].items()})
        score = ranker(**tokenizer("Where is the cat?", "A dog ran.", return_tensors="pt")).logits.sigmoid()
    close(names["pooler_output"], expected.pooler_output.numpy())
    close(names["vectors"][1], expected.last_hidden_state[1].mean(0).numpy())
    close(names["scores"][1:], score[0].numpy())


def pytorch():
    if not find_spec("torch"):
        yield {}
        return
    import torch

    tb.save("model.safetensors", {"weight": W.T, "bias": B})
    module, x = torch.nn.Linear(4, 3), ROWS[:, 0]
    given = {"torch": torch, "module": module, "example": torch.ones(2, 4), "rows": x}
    names = yield given | {"make_module": lambda: torch.nn.Linear(4, 3)}
    close(names["scores"], module(torch.tensor(x)).detach().numpy())
    close(names["model"](x), x @ W + B)
    close(names["result"], module.forward(names["example"]).detach().numpy())


def usage():
    y = tb.asarray(W) + 1
    given = {"asyncio": asyncio, "numpy": np, "y": y, "z": y * 2, "w": W, "b": B, "row": ROWS[0], "rows": ROWS}
    names = yield given
    close(names["predict"](ROWS[1]), np.maximum(ROWS[1] @ W + B, 0))
    assert names["seconds"] and json.loads(Path("trace.json").read_text())


def run(page, blocks):
    """In order and in one namespace, as a reader would type them. A traceback has the page's own lines."""
    name = Path(page).stem.lower()
    assert name in globals(), f"{page} has programs, so define {name}() in {__file__}"
    fixture = globals()[name]()
    names = {"__name__": "__main__"} | ({} if page.endswith("README.md") else {"tb": tb}) | next(fixture)
    for line, code in blocks:
        result = eval(compile("\n" * line + code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.iscoroutine(result):
            asyncio.run(result)
    try:
        fixture.send(names)
    except StopIteration:
        return
    raise AssertionError("a fixture yields once")


if __name__ == "__main__":
    run(sys.argv[1], json.load(sys.stdin))
