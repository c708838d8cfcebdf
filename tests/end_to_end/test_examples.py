"""The demo and the examples, run as a user would."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageSequence

import tensorbroker as tb
from support.models import EXAMPLES, example
from support.pools import status, until


@pytest.mark.network
def test_the_demo_embeds_sentences():
    printed = subprocess.check_output(
        [EXAMPLES.parent / "demo"], text=True, env=os.environ | {"PYTHON": sys.executable}
    )
    assert "4 client processes on 1 worker" in printed
    assert float(re.search(r"differ by at most (\S+)", printed)[1]) < 1e-4
    assert "Simple is better than complex.\n  Complex is better than complicated." in printed


def test_without_the_hub_the_demo_classifies_digits_as_numpy_does(tmp_path):
    environment = os.environ | {"PYTHON": sys.executable, "HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    printed = subprocess.check_output([EXAMPLES.parent / "demo"], text=True, env=environment)
    assert "4 client processes on 1 worker" in printed
    assert "agrees on 1000 of 1000" in printed
    assert float(re.search(r"accuracy: +([\d.]+)%", printed)[1]) > 90


def test_forked_gunicorn_workers_share_one_model(serve):
    digits = example("digits")
    (images, labels), (queries, _) = digits["load_digits"]()
    known = {"images": images, "labels": labels, "norms": (images * images).sum(axis=1)}
    pool, answers = serve(), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        flags = ["--chdir", EXAMPLES, "--workers", "4", "--preload", "--bind", f"fd://{listener.fileno()}"]
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *flags, "web_app:app"],
            env=os.environ | {"TENSORBROKER_ADDRESS": pool.address},
            pass_fds=[listener.fileno()],
        )

    def post(value):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            url, json.dumps(value).encode()
        ) as reply:
            return json.load(reply)

    def all_workers_have_answered():
        with ThreadPoolExecutor(8) as threads:
            answers.extend(threads.map(post, queries[::10].tolist()))
        assert [a["digit"] for a in answers[-100:]] == digits["nearest_label"](np, known, queries[::10]).tolist()
        return len({answer["process"] for answer in answers}) == 4

    try:
        until(all_workers_have_answered, seconds=100)
        with pytest.raises(urllib.error.HTTPError, match="400"):
            post([1, 2])
        assert len(status(pool.address).clients) == 5
        one_copy = sum(array.nbytes for array in known.values())
        until(lambda: sum(worker.usage.bytes for worker in status(pool.address).workers) == one_copy)
    finally:
        server.terminate()
        server.wait()


def next_generation(board):
    counts = sum(np.roll(board, (down, across), (0, 1)) for down in (-1, 0, 1) for across in (-1, 0, 1)) - board
    return ((counts == 3) | ((counts == 2) & (board == 1))).astype(board.dtype)


def test_life_matches_numpy_for_a_thousand_steps_in_flat_memory(client):
    frames = example("life")["frames"]

    async def watch(expected):
        compiles, number = set(), 0
        async for frame in frames(tb.asarray(expected), 1000):
            np.testing.assert_array_equal(frame, expected)
            expected, number = next_generation(expected), number + 1
            if number % 100 == 10:
                assert client.memory().bytes <= 2 * frame.nbytes  # the board, and the last one if it is being read
                compiles.add(client.stats().compiles)
        assert (number, expected.any()) == (1001, True)
        assert len(compiles) == 1

    asyncio.run(watch((np.random.default_rng(0).random((48, 64)) < 0.3).astype("float32")))


def test_life_writes_every_frame_to_a_gif(pool, tmp_path):
    command = [sys.executable, EXAMPLES / "life.py", tmp_path / "life.gif", "--steps", "20"]
    subprocess.run(command, check=True, env=os.environ | {"TENSORBROKER_ADDRESS": pool.address})
    with Image.open(tmp_path / "life.gif") as gif:
        frames = [np.asarray(frame.convert("1"), "int64") for frame in ImageSequence.Iterator(gif)]
    np.testing.assert_array_equal(frames[1:], [next_generation(frame) for frame in frames[:20]])


def run_example(pool, name, *arguments):
    command = [sys.executable, "-W", "ignore", EXAMPLES / f"{name}.py", *arguments]
    return subprocess.check_output(command, text=True, env=os.environ | {"TENSORBROKER_ADDRESS": pool.address})


def test_a_cnn_trained_on_the_cpu_predicts_on_a_wgpu_worker(pool, wgsl_backend, tmp_path):
    printed = run_example(pool, "train_digits", tmp_path, "--backend", wgsl_backend)
    assert f"on {wgsl_backend}, the last digit is a 9" in printed
    assert float(re.search(r"accuracy: ([\d.]+)%", printed)[1]) >= 95
    with Image.open(tmp_path / "confusion.png") as plot:
        assert plot.size == (500, 500)


@pytest.mark.network
def test_semantic_search_from_several_processes(pool):
    pytest.importorskip("torch")
    lines = run_example(pool, "semantic_search").splitlines()
    assert [word in line for word, line in zip(["dough", "striker", "Saturn", "Puppies"], lines)] == [True] * 4
    assert [line[-6:] for line in lines] == ["(0.47)", "(0.28)", "(0.55)", "(0.45)"]  # sentence-transformers'


@pytest.mark.network
@pytest.mark.long_only
def test_a_photograph_is_classified(pool):
    pytest.importorskip("torch")
    admiral = get_sample_data("grace_hopper.jpg", asfileobj=False)
    assert run_example(pool, "classify_photo", admiral).splitlines()[0].endswith("%  military uniform")


@pytest.mark.network
@pytest.mark.long_only
def test_a_chat_remembers_its_turns(pool):
    pytest.importorskip("torch")
    command = [sys.executable, EXAMPLES / "chat.py", "HuggingFaceTB/SmolLM2-135M-Instruct", "--temperature", "0"]
    settings = os.environ | {"TENSORBROKER_ADDRESS": pool.address, "TENSORBROKER_BACKEND": "cpu"}
    printed = subprocess.check_output(
        command, input=b"What is the capital of France?\nAnd of Japan?\n", env=settings
    )
    assert b"Paris" in printed and b"Tokyo" in printed
