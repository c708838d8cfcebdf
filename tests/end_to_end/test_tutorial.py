"""Follows docs/tutorial.md: its files and its requests, on a pool that has tiny models under its names."""

import json
import re
import runpy
import subprocess
import sys
import urllib.request

import numpy as np
import pytest

import tensorbroker as tb
from support.api import ServedApi
from support.pages import ROOT, commands, python_blocks
from support.pools import command, end
from support.scripted import byte_level, speaker
from support.text_models import embeddings, scores, text_model

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
ANSWER = "Readability counts."


def typed(*start):
    return [words for words in commands(PAGE) if tuple(words[: len(start)]) == start]


def post(curl, port):
    """What a `curl` of the page prints, if the server has this port."""
    headers = dict([curl[curl.index("-H") + 1].split(": ")] if "-H" in curl else [])
    url, body = re.sub(r":\d+/", f":{port}/", curl[1]), curl[curl.index("-d") + 1].encode()
    with urllib.request.urlopen(urllib.request.Request(url, body, headers), timeout=60) as response:
        return response.read().decode()


@pytest.fixture
def api(folder, monkeypatch):
    (serve,) = typed("tensorbroker", "serve")
    ids = [*byte_level().encode(ANSWER).ids, 2]
    with ServedApi(folder) as served, tb.connect(served.address, backend="cpu"):
        monkeypatch.setenv("TENSORBROKER_ADDRESS", served.address)
        models = {"embed": text_model(), "rerank": text_model("rerank")}
        models["chat"] = speaker(byte_level(), ids, chat_template="[CLS]", end_tokens=(2,))
        for name in [word.partition("=")[0] for word in serve if "=hf://" in word]:
            tb.publish(name, models[name])
        yield served


def test_the_tutorial_leads_to_a_service_that_answers(api, tmp_path):
    *to_the_api, to_the_service = typed("curl")
    chat, embedded, ranked = [json.loads(post(curl, api.port)) for curl in to_the_api]
    assert chat["choices"][0]["message"]["content"] == ANSWER
    np.testing.assert_allclose(embedded["data"][0]["embedding"], embeddings(["A text."])[0], atol=1e-5)
    expected = scores("Where is the cat?", ["A dog ran.", "The cat sat on the mat."])
    assert [result["index"] for result in ranked["results"]] == list(np.argsort(-expected))

    for name, block in zip(re.findall(r"Save this as `(.*?)`", PAGE), python_blocks(PAGE), strict=True):
        (tmp_path / name).write_text(block.code)
    printed = []
    documents = runpy.run_path(tmp_path / "search.py", {"print": printed.append}, "__main__")["DOCUMENTS"]
    question = "What is the fine for an overdue book?"
    nearest = [documents[i] for i in np.argsort(embeddings(documents) @ embeddings([question])[0])[-3:]]
    assert printed == [nearest[scores(question, nearest).argmax()]]

    # Of a flag that is given twice, the last counts.
    (uvicorn,) = typed("uvicorn")
    start = [sys.executable, "-m", *uvicorn, "--port", "0", "--workers", "1"]
    with subprocess.Popen(start, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as service:
        try:
            port = next(found[1] for line in service.stderr if (found := re.search(r"running on \S+:(\d+)", line)))
            assert post(to_the_service, port) == ANSWER
        finally:
            end(service)

    (listing,), (stop,) = typed("tensorbroker", "list"), typed("tensorbroker", "stop")
    assert {"embed", "rerank", "chat"} < set(command(*listing[1:]).stdout.split())
    assert command(*stop[1:]).returncode == 0
    assert api.process.wait(30) == 0
