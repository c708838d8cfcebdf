import importlib.metadata
import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy

import tensorbroker as tb
from support.arrays import same, sample
from support.models import parsed
from support.network import Team
from support.pools import command, until
from tensorbroker import cli
from tensorbroker._programs import progress

A, B = sample((2, 3)), sample(3, seed=1)


@pytest.fixture
def run(pool, tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a model and its inputs. Gives its status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.showwarning", None)
    onnx.save(
        parsed("g (float[N,3] a, float[3] b) => (float[] file, float[] y) { file = Sub(a, b) y = Neg(a) }"),
        "m.onnx",
    )
    np.save("a.npy", A)
    np.save("b.npy", B)

    def call(arguments, model="m.onnx"):
        status = cli.main(["run", "--address", pool.address, "--backend", "cpu", model, *arguments.split()])
        return status, "".join(capsys.readouterr())

    return call


def test_run_takes_each_kind_of_input_file(run):
    np.savez_compressed("named.npz", b=B, a=np.asfortranarray(A))
    np.savez("unnamed.npz", A, B)
    safetensors.numpy.save_file({"b": B}, "b.safetensors")
    for inputs in ("a.npy b.npy", "b=b.npy a=a.npy", "named.npz", "unnamed.npz", "a.npy b.safetensors"):
        assert run(f"{inputs} -o out.npz") == (0, "file: float32[2, 3]\ny: float32[2, 3]\n")
        with np.load("out.npz") as outputs:
            np.testing.assert_array_equal([outputs["file"], outputs["y"]], [A - B, -A])
    assert run("named.npz -o out.safetensors")[0] == 0
    np.testing.assert_array_equal(safetensors.numpy.load_file("out.safetensors")["y"], -A)
    assert str(-A) in run("named.npz")[1]


def test_run_explains_a_failure_and_keeps_the_old_output(run, tmp_path):
    (tmp_path / "out.npz").write_text("kept")
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:-3])
    np.save("double.npy", A.astype("float64"))
    before = set(tmp_path.iterdir())
    for inputs, cause in {
        "a.npy": "no value was given for 'b'",
        "a.npy c=b.npy": "no input 'c'",
        "double.npy b.npy": "was given float64",
        "cut.npy b.npy": "cut.npy is damaged",
        "out.npz": "is not an .npy",
        "missing.npy": "No such file",
    }.items():
        status, printed = run(f"{inputs} -o out.npz")
        assert (status, cause in printed) == (1, True), printed
    assert ((tmp_path / "out.npz").read_text(), set(tmp_path.iterdir())) == ("kept", before)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.safetensors"])
def test_run_explains_damage_anywhere_in_an_input(run, name):
    np.savez_compressed("a.npz", a=A)
    safetensors.numpy.save_file({"a": A}, "a.safetensors")
    whole, intact = Path(name).read_bytes(), run(f"a={name} b=b.npy")
    # Only an archive has a checksum for its numbers.
    for place in range(0, len(whole) - (0 if name == "a.npz" else A.nbytes), 3):
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 0x88]) + whole[place + 1 :]):
            Path(name).write_bytes(content)
            status, printed = run(f"a={name} b=b.npy")
            assert (status, printed) == intact or (status == 1 and name in printed), printed


def test_run_takes_no_part_of_an_input_for_the_whole(run):
    np.save("long.npy", sample((9000, 3)))
    np.savez("long.npz", a=sample((9000, 3)))
    for path in map(Path, ["long.npy", "long.npz"]):
        path.write_bytes(path.read_bytes().replace(b"(9000, 3)", b"(1000, 3)"))
    with zipfile.ZipFile("text.npz", "w") as archive:
        archive.writestr("a.npy", "1, 2, 3")
    for name in ("long.npy", "long.npz", "text.npz"):
        status, printed = run(f"a={name} b=b.npy")
        assert (status, f"{name} is damaged" in printed) == (1, True), printed


@pytest.mark.parametrize("body", ["y = Cast<to=0>(a)", "y = Cast(a)", "y = Gemm(a, , a)", "y = Constant()"])
def test_run_explains_a_damaged_model_that_still_parses(run, body):
    onnx.save(parsed(f"g (float[2,3] a) => (float[2,3] y) {{ {body} }}"), "bad.onnx")
    status, printed = run("a.npy", "bad.onnx")
    assert (status, printed.startswith("tensorbroker: "), printed.count("\n")) == (1, True, 1), printed


def test_the_command_tells_its_version():
    answer = command("--version")
    assert (answer.returncode, answer.stdout) == (0, f"tensorbroker {importlib.metadata.version('tensorbroker')}\n")


def test_run_reports_on_long_work(run, monkeypatch, capsys):
    def slow_call(*arguments, call=tb.onnx.Model.__call__):
        until(lambda: "compiling, tuning and running ... " in capsys.readouterr().err)
        return call(*arguments)

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.05)
    monkeypatch.setattr(tb.onnx.Model, "__call__", slow_call)
    assert run("a.npy b.npy")[0] == 0


def test_publish_shares_a_model_with_other_keys_only_if_asked(folder, tmp_path):
    onnx.save(parsed("g (float[] x) => (float[] y) { y = Neg(x) }"), path := tmp_path / "m.onnx")
    with Team(folder) as team:
        team.serve("--no-gpu")
        for arguments in ([f"own={path}"], ["--shared", f"common={path}"]):
            assert cli.main(["publish", "--address", team.address, *map(str, team.flags("alice")), *arguments]) == 0
        with team.connect("bob"):
            assert tb.published() == ["common"]


def test_list_tells_what_each_key_sees_and_unpublish_removes_it(folder, capsys):
    def ask(key, action, *arguments):
        status = cli.main([action, "--address", team.address, *map(str, team.flags(key)), *arguments])
        return status, "".join(capsys.readouterr())

    def listed(key):
        return [(row["name"], row["kind"], row["access"]) for row in json.loads(ask(key, "list", "--json")[1])]

    with Team(folder) as team:
        team.serve()
        assert ask("bob", "list") == (0, "nothing is published\n")
        with team.connect("alice"):
            model = tb.onnx.load(parsed("g (float[] x) => (float[] y) { y = Neg(x) }"))
            version = tb.publish("negate", model, shared=True).version
            tb.publish("table", A)
        assert listed("bob") == [("negate", "model", "shared")]
        assert listed("alice") == [("negate", "model", "shared"), ("table", "tensors", "private")]
        assert listed("root") == [("negate", "model", "shared"), ("table", "tensors", "foreign")]
        _, first, second = [line.split() for line in ask("alice", "list")[1].splitlines()]
        assert (first[2], second[3:5]) == (version[:12], ["24", "B"])
        status, printed = ask("bob", "unpublish", "negate")
        assert (status, "published by alice" in printed) == (1, True)
        status, printed = ask("alice", "unpublish", "absent", "table")
        assert (status, "nothing is published as 'absent'" in printed) == (1, True)
        assert (ask("alice", "unpublish", "negate"), listed("alice")) == ((0, ""), [])


def test_serve_publishes_its_models_before_it_says_that_it_is_serving(serve, tmp_path):
    onnx.save(parsed("g (float[] x) => (float[] y) { y = Mul(x, w) }", w=sample(20)), tmp_path / "m.onnx")
    with tb.connect(serve("--model", f"scale={tmp_path / 'm.onnx'}").address, backend="cpu"):
        same(tb.lookup("scale")(2.0), sample(20) * 2)


@pytest.mark.network
def test_serve_takes_a_model_from_the_hub(serve):
    address = serve("--no-gpu", "--model", "encoder=hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").address
    with tb.connect(address, backend="cpu"):
        assert tb.lookup("encoder").outputs[0].shape[-1] == 384


def test_serve_does_not_start_with_a_bad_model(folder, tmp_path):
    (tmp_path / "m.onnx").write_text("junk")
    for model, cause in ((f"m={tmp_path}/m.onnx", "not an ONNX model"), ("m=none", "no file"), ("m", "NAME=MODEL")):
        failed = command("serve", "--address", f"ipc://{folder}/pool", "--model", model)
        assert (failed.returncode > 0, failed.stdout, cause in failed.stderr) == (True, "", True)
