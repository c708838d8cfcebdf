"""`serve --model`: ready means warm, and a restart converts only what has changed."""

import os
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import onnx
import psutil
import pytest

import tensorbroker as tb
from support.api import talker
from support.decoders import decoder
from support.models import parsed
from support.network import Team
from support.pools import COMMAND, end, frozen, kill, status, until
from support.text_models import embeddings, text_model
from tensorbroker import cli
from tensorbroker._cli import models

WIDE = np.random.default_rng(0).standard_normal((300, 300), "float32")


def save_product(path, weight=WIDE, **options):
    onnx.save(parsed("g (float[N,300] x) => (float[N,300] y) { y = MatMul(x, w) }", w=weight), path, **options)


def test_each_worker_has_the_weights_and_the_plans_once_the_pool_is_ready(serve, tmp_path):
    save_product(tmp_path / "product.onnx")
    onnx.save(decoder(), tmp_path / "decoder.onnx")
    flags = [f"--model={name}={tmp_path / name}.onnx" for name in ("product", "decoder")]
    address = serve("--no-gpu", "--cpu-workers", "2", *flags).address
    until(lambda: [worker.usage.published_bytes > WIDE.nbytes for worker in status(address).workers] == [True] * 2)
    with tb.connect(address, backend="cpu") as first, tb.connect(address, backend="cpu") as second:
        assert first.worker.pid != second.worker.pid
        for client in (first, second):
            tb.lookup("product", device=client.device)(WIDE[:1]).numpy()
            assert len(list(tb.generate(tb.lookup("decoder", device=client.device), range(16), 5))) == 5
            assert client.stats().plans == 0


def publishers(broker):
    return [
        x.pid for x in psutil.Process(broker).children() if "publish" in (x.as_dict(["cmdline"])["cmdline"] or ())
    ]


def test_a_worker_that_restarts_is_warmed_unless_it_died_during_a_warming(serve, tmp_path):
    def restart():
        kill(old := status(pool.address).workers[1].pid)
        until(lambda: (new := status(pool.address).workers[1]).state == "ready" and new.pid != old)

    for name in ("kept", "gone"):
        save_product(tmp_path / f"{name}.onnx")
    flags = [f"--model={name}={tmp_path / name}.onnx" for name in ("kept", "gone")]
    pool = serve("--no-gpu", "--cpu-workers", "2", *flags)
    assert cli.main(["unpublish", "--address", pool.address, "gone"]) == 0
    restart()
    until(lambda: status(pool.address).workers[1].usage.published_bytes >= WIDE.nbytes)
    until(lambda: not publishers(pool.process.pid))
    with tb.connect(pool.address, backend="cpu") as first, tb.connect(pool.address, backend="cpu") as second:
        assert (first.worker.pid != second.worker.pid, tb.published()) == (True, ["kept"])
        for client in (first, second):
            tb.lookup("kept", device=client.device)(WIDE[:1]).numpy()
            assert client.stats().plans == 0
    restart()
    with frozen(until(lambda: publishers(pool.process.pid))[0]):
        restart()
    assert (status(pool.address).stopping, publishers(pool.process.pid)) == (False, [])


def test_a_worker_that_joins_is_warmed(folder, tmp_path):
    save_product(tmp_path / "m.onnx")
    with Team(folder) as team:
        team.serve(f"--model=m={tmp_path / 'm.onnx'}")
        team.join("--device", "cpu")
        until(lambda: [x.usage.published_bytes >= WIDE.nbytes for x in team.status().workers] == [True] * 2)


def test_on_a_device_the_plans_for_a_crowd_are_made_too(serve, wgsl_backend, long, monkeypatch):
    texts = ["a " * 32] * 16
    made = {"embed": text_model, "rank": lambda: text_model("rerank"), "chat": talker}
    made = made if long else {"embed": text_model}
    monkeypatch.setattr(models, "_load", lambda name: made[name]())
    monkeypatch.setenv("TENSORBROKER_BACKEND", wgsl_backend)
    address = serve().address
    assert cli.main(["publish", "--warm", "--address", address, *[f"{name}={name}" for name in made]]) == 0
    with tb.connect(address) as client:
        np.testing.assert_allclose(tb.text.embed(tb.lookup("embed"), texts), embeddings(texts), atol=1e-5)
        if long:
            tb.text.rerank(tb.lookup("rank"), "a", texts)
            assert len(list(tb.generate(tb.lookup("chat"), [7] * 256, 4))) == 4
        assert (client.stats().compiles, client.stats().dispatches > 0) == (0, True)


def test_a_model_that_takes_no_guessed_input_is_served_with_its_weights_in_place(serve, tmp_path, capfd):
    text = "g (float[N] x) => (float[300,300] y) { z = Reshape(x, size) y = Add(z, w) }"
    onnx.save(parsed(text, w=WIDE, size=np.array([300])), tmp_path / "m.onnx")
    address = serve("--no-gpu", f"--model=picky={tmp_path / 'm.onnx'}").address
    assert "picky cannot be warmed with made-up inputs" in capfd.readouterr().err
    until(lambda: status(address).workers[0].usage.published_bytes >= WIDE.nbytes)


def test_a_model_of_text_that_cannot_run_is_a_failure(serve, monkeypatch, capsys):
    monkeypatch.setattr(models, "_load", lambda _: talker())
    address = serve("--no-gpu", "--memory-limit", "64KiB").address
    assert cli.main(["publish", "--warm", "--address", address, "chat=any"]) == 1
    assert "the model chat is published, but cannot run" in capsys.readouterr().err


def test_it_is_not_ready_while_models_load_and_a_stop_then_is_no_failure(folder, tmp_path):
    def readiness():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health/ready").read().decode()
        except urllib.error.HTTPError as error:
            return error.read().decode()
        except OSError:
            return ""

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    save_product(path := tmp_path / "m.onnx")
    flags = ["--address", f"ipc://{folder}/pool", "--no-gpu", "--http", str(port), "--api", "0"]
    with subprocess.Popen([*COMMAND, "serve", *flags, f"--model=m={path}"], stdout=subprocess.PIPE) as process:
        try:
            with frozen(until(lambda: publishers(process.pid))[0]):
                until(lambda: readiness() == "the pool's models are being loaded and warmed\n")
                process.terminate()
                assert (process.wait(30), process.stdout.read()) == (0, b"")
        finally:
            end(process)


@pytest.fixture
def converts(serve, folder, monkeypatch):
    """Does what `serve` does at its start for a source, and tells whether that converted it."""
    store, loaded = Path(folder, "objects"), []
    address = serve("--no-gpu", "--store", str(store)).address

    def load(source, load=models._load):
        loaded.append(source)
        return load(source) if source.endswith(".onnx") else tb.onnx.load(decoder())

    def start(source):
        loaded.clear()
        assert (
            cli.main(["publish", "--address", address, "--sources", str(store / "sources.json"), f"m={source}"])
            == 0
        )
        return bool(loaded)

    monkeypatch.setattr(models, "_load", load)
    with tb.connect(address, backend="cpu"):
        yield start


def test_a_restart_converts_a_file_again_only_if_it_or_its_data_has_changed(converts, tmp_path):
    (tmp_path / "data").mkdir()
    save_product(path := tmp_path / "m.onnx", save_as_external_data=True, location="data/weights")
    assert converts(path)
    (tmp_path / "log").write_text("unrelated")
    assert not converts(path)
    # The same size and the same time of modification, as in an image of a container.
    before = (data := tmp_path / "data" / "weights").stat()
    data.write_bytes((-WIDE).tobytes())
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (converts(path), converts(path)) == (True, False)
    np.testing.assert_allclose(tb.lookup("m")(np.eye(300, dtype="float32")).numpy(), -WIDE)


def test_a_restart_sees_any_change_in_a_folder_or_in_the_store(converts, tmp_path, folder):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "again").symlink_to(tmp_path)
    config, store = tmp_path / "1_Pooling" / "config.json", Path(folder, "objects")
    config.write_text("{}")

    def flip_a_bit():
        content = bytearray((largest := max(store.glob("*.safetensors"), key=os.path.getsize)).read_bytes())
        content[-1] ^= 1
        largest.write_bytes(content)

    assert converts(tmp_path)
    (tmp_path / ".gitattributes").touch()
    assert not converts(tmp_path)
    for change in (
        lambda: config.write_text("{ }"),
        config.unlink,
        lambda: tb.unpublish("m"),
        lambda: tb.publish("m", WIDE),
        lambda: (store / "sources.json").write_text("{"),
    ):
        change()
        assert (converts(tmp_path), converts(tmp_path)) == (True, False)
    until(lambda: max(map(os.path.getsize, store.glob("*.safetensors"))) < WIDE.nbytes)
    flip_a_bit()
    assert (converts(tmp_path), converts(tmp_path)) == (True, False)


def test_a_restart_follows_a_branch_of_the_hub_but_does_not_need_the_hub(converts, monkeypatch, capsys):
    def repo_info(name, revision, **_):
        if (commit := commits.get(revision)) is None:
            raise ConnectionError("no network")
        return SimpleNamespace(sha=commit)

    commits = {None: "a" * 40, "next": "c" * 40}
    monkeypatch.setattr(huggingface_hub, "repo_info", repo_info)
    assert (converts("hf://o/r"), converts("hf://o/r")) == (True, False)
    commits[None] = "b" * 40
    assert (converts("hf://o/r"), converts("hf://o/r"), converts("hf://o/r@next")) == (True, False, True)
    commits.clear()
    assert not converts("hf://o/r@next")
    assert "the hub does not answer" in capsys.readouterr().err
    assert (converts(f"hf://o/r@{'d' * 40}"), converts(f"hf://o/r@{'d' * 40}")) == (True, False)
    assert "the hub does not answer" not in capsys.readouterr().err
