"""sentence-transformers and transformers' pipelines, unchanged but for one line, in processes that fork."""

import http.client
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.pools import end, output_of, start_python, status, until

torch = pytest.importorskip("torch")
library = pytest.importorskip("sentence_transformers")

import transformers  # noqa: E402

from support import checkpoints  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning", "error:each call of this compiled")

TEXTS = ["the cat sat on the mat", "a dog", "a cat ran in the park", "the dog ran"]
APP = """
import os, warnings, sentence_transformers, tensorbroker, torch

warnings.simplefilter("error", tensorbroker.FallbackWarning)
model = sentence_transformers.SentenceTransformer("bert", device="cpu")
model.compile(backend="tensorbroker", dynamic=True)
model.encode("the mat")

def embed(texts):
    vectors = model.encode(texts).tolist()
    assert not torch.cuda.is_initialized()
    return os.getpid(), vectors
"""


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()


@pytest.fixture
def connected(pool, backend):
    with tb.connect(pool.address, backend=backend) as client:
        yield client
        assert client.stats().round_trips > 0


@pytest.fixture
def embedder(tmp_path):
    checkpoints.saved(tmp_path / "bert")
    checkpoints.tokenizer().save_pretrained(tmp_path / "bert")
    return library.SentenceTransformer(str(tmp_path / "bert"), device="cpu")


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


def check_encode(client, model):
    requests = [TEXTS[0], TEXTS[1], TEXTS]
    expected = list(map(model.encode, requests))
    model.compile(backend="tensorbroker", dynamic=True)
    for request, vectors in zip(requests, expected):
        close(model.encode(request), vectors)
    assert (client.stats().packed_calls, client.stats().unpacked) == (len(requests), {})


def test_encode_is_packed_and_gives_its_own_answers(cpu, embedder):
    check_encode(cpu, embedder)


@pytest.mark.network
@pytest.mark.long_only
def test_encode_of_a_model_of_the_hub(connected):
    check_encode(connected, library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"))


@pytest.mark.network
@pytest.mark.long_only
def test_predict_of_a_model_of_the_hub(connected):
    model = library.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    requests = [[("where is the cat?", text) for text in TEXTS[:count]] for count in (2, 4, 3)]
    expected = list(map(model.predict, requests))
    model.compile(backend="tensorbroker")
    for request, scores in zip(requests, expected):
        close(model.predict(request), scores)


def photograph():
    from matplotlib.cbook import get_sample_data
    from PIL import Image

    return Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False))


def hum():
    times = np.arange(24_000, dtype="float32") / 16_000
    return np.sin(2 * np.pi * 140 * times * (1 + times / 4)) ** 3 * np.sin(np.pi * 2 * times) ** 2


@pytest.mark.network
@pytest.mark.parametrize(
    ("task", "name", "make"),
    [
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", lambda: TEXTS),
        ("image-classification", "microsoft/resnet-50", photograph),
        ("automatic-speech-recognition", "facebook/wav2vec2-base-960h", hum),
    ],
)
@pytest.mark.long_only
def test_a_pipeline_gives_its_own_answers(connected, task, name, make):
    pipeline = transformers.pipeline(task, name, device="cpu")
    expected, plain = pipeline(make()), pipeline.model.forward
    pipeline.model.compile(backend="tensorbroker")
    answers = pipeline(make())
    if task == "automatic-speech-recognition":
        assert answers == expected
        with torch.no_grad():  # a hum has few words, so the scores are compared too
            sound = torch.from_numpy(make())[None]
            np.testing.assert_allclose(pipeline.model(sound).logits, plain(sound).logits, atol=0.01)
    else:
        assert [answer["label"] for answer in answers] == [answer["label"] for answer in expected]
        close([answer["score"] for answer in answers], [answer["score"] for answer in expected])


@pytest.mark.long_only
def test_processes_that_saw_other_sizes_first_share_one_program_and_one_copy(serve, embedder, tmp_path):
    code = """
    import hashlib, json, sentence_transformers
    from tensorbroker._session.session import Session

    model = sentence_transformers.SentenceTransformer(sys.argv[1], device="cpu")
    model.compile(backend="tensorbroker", dynamic=json.loads(sys.argv[2]))
    for texts in json.loads(sys.argv[3]):
        model.encode(texts)
    calls, call = [], Session.call
    Session.call = lambda session, made: calls.append(made.program) or call(session, made)
    model.encode("the dog sat in the park on a mat")
    weights = [(place, origin.blob.digest) for place, origin in sorted(calls[0].weights.items())]
    print(hashlib.sha256(repr((calls[0].structure, calls[0].scalars, weights)).encode()).hexdigest())
    """
    environment = {"TENSORBROKER_ADDRESS": serve("--no-gpu").address, "TENSORBROKER_BACKEND": "cpu"}
    starts = [("true", ["a"]), ("null", TEXTS[:2]), ("true", [["a b"] * 4, TEXTS, TEXTS[2]])]
    processes = [
        start_python(code, tmp_path / "bert", dynamic, json.dumps(first), env=environment)
        for dynamic, first in starts
    ]
    assert len({output_of(process, 600) for process in processes}) == 1


def check_workers(ask, embedder, pool):
    """Each of two processes has answered a size that its parent never saw, and the pool has one copy."""
    processes = set()

    def both_have_answered():
        with ThreadPoolExecutor(4) as threads:
            for process, vectors in threads.map(ask, [TEXTS] * 4):
                close(vectors, embedder.encode(TEXTS))
                processes.add(process)
        return len(processes) == 2

    until(both_have_answered, 300)
    size = sum(x.nbytes for x in (*embedder.parameters(), *embedder.buffers()))
    assert 0 < until(lambda: sum(worker.usage.published_bytes for worker in status(pool.address).workers)) <= size


def settings(pool, backend):
    return os.environ | {"TENSORBROKER_ADDRESS": pool.address, "TENSORBROKER_BACKEND": backend}


@pytest.mark.parametrize("flags", [[], ["--preload"]], ids=["each_loads", "preload"])
@pytest.mark.long_only
def test_gunicorns_workers_share_a_compiled_model(serve, backend, embedder, tmp_path, flags):
    (tmp_path / "app.py").write_text(f"""{APP}
import json

def app(environ, respond):
    respond("200 OK", [])
    return [json.dumps(embed(json.load(environ["wsgi.input"]))).encode()]
""")
    pool = serve()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = [*flags, "-w2", "--timeout=300", f"--bind=fd://{listener.fileno()}"]
        command, port = [sys.executable, "-m", "gunicorn", *flags, "app:app"], listener.getsockname()[1]
        server = subprocess.Popen(command, cwd=tmp_path, env=settings(pool, backend), pass_fds=[listener.fileno()])

    def ask(texts):
        (connection := http.client.HTTPConnection("127.0.0.1", port)).request("POST", "/", json.dumps(texts))
        return json.load(connection.getresponse())

    try:
        check_workers(ask, embedder, pool)
    finally:
        end(server)


@pytest.mark.long_only
def test_celerys_forked_workers_share_a_compiled_model(serve, backend, embedder, tmp_path):
    from celery import Celery

    for name in ("queue", "results"):
        (tmp_path / name).mkdir()
    folders = dict.fromkeys(("data_folder_in", "data_folder_out"), str(tmp_path / "queue"))
    options = {
        "broker_url": "filesystem://",
        "broker_transport_options": folders
        | {"control_folder": str(tmp_path / "control"), "polling_interval": 0.1},
        "result_backend": Path(tmp_path, "results").as_uri(),
    }
    (tmp_path / "tasks.py").write_text(f"""{APP}
from celery import Celery

app = Celery()
app.conf.update({options!r})
app.task(embed, name="embed")
""")
    pool, sender = serve(), Celery(set_as_current=False)
    sender.conf.update(options)
    command = [sys.executable, "-m", "celery", "-A", "tasks", "worker", "--pool=prefork", "--concurrency=2"]
    worker = subprocess.Popen(command, cwd=tmp_path, env=settings(pool, backend))
    try:
        check_workers(lambda texts: sender.send_task("embed", [texts]).get(300, interval=0.05), embedder, pool)
    finally:
        end(worker)
