"""Programs that were written against a release keep working, and its files keep opening."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support import releases
from support.arrays import same
from support.pools import ServedPool, run_python

HERE = Path(__file__).parent
COMMITS = {"0.1.0": "c342d574589774759da946a1e6b5d273e032c52f"}
PACKAGES = ("client", "broker", "worker", "protocol")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")

pytestmark = pytest.mark.parametrize("version", COMMITS)


def takes_every_call(new, old):
    """Parameters may be added with defaults, and may gain a default or a name."""
    matched = set()
    for position, (name, kind, default) in enumerate(old):
        if kind in POSITIONAL:
            now = new[position] if position < len(new) and new[position][1] in (kind, POSITIONAL[1]) else None
            now = now if now and (kind == POSITIONAL[0] or now[0] == name) else None
        elif kind == "KEYWORD_ONLY":
            now = next((p for p in new if p[0] == name and p[1] in (kind, POSITIONAL[1])), None)
        else:
            now = next((p for p in new if p[1] == kind), None)
        if now is None or default not in (None, now[2]):
            return False
        matched.add(now[0])
    return all(name in matched or default is not None or kind.startswith("VAR") for name, kind, default in new)


def test_its_names_signatures_flags_routes_and_metrics_stand(version):
    then, now = json.loads((HERE / version / "surface.json").read_text()), releases.surface()
    assert then.keys() - now.keys() == set()
    assert [name for name, old in then.items() if old and not takes_every_call(now[name] or [], old)] == []


def is_nested(tensors):
    same(tensors["a"], releases.NESTED["a"])
    assert tensors["deep"].keys() == releases.NESTED["deep"].keys()
    for name, array in releases.NESTED["deep"].items():
        same(tensors["deep"][name], array)


def test_its_store_and_its_model_open_whole(version, serve, folder, backend):
    shutil.copytree(HERE / version / "store", f"{folder}/store")
    with tb.connect(serve("--store", f"{folder}/store").address, backend=backend):
        assert tb.published() == ["dtypes", "model", "nested"]
        is_nested(tb.lookup("nested"))
        for name, array in releases.ARRAYS.items():
            same(tb.lookup("dtypes")[name], array)
        product = (x := releases.ARRAYS["float32"]) @ releases.WEIGHTS
        for twice, factor in ((True, 2), (False, -1)):
            same(tb.lookup("model")(x, np.array(twice)), np.where(product < 0, product / 4, product) * factor)


def test_its_saved_file_opens_whole(version, cpu):
    loaded = tb.load(HERE / version / "saved.safetensors")
    is_nested(loaded["nested"])
    for tensor, array in zip(loaded["list"], releases.ARRAYS.values(), strict=True):
        same(tensor, array)


@pytest.fixture
def released(version, tmp_path):
    """An environment that runs the release."""
    archive = subprocess.run(
        ["git", "-C", HERE.parents[1], "archive", COMMITS[version], *PACKAGES], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this checkout lacks the release's commit")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    return {
        "PYTHONPATH": os.pathsep.join(
            [*(str(tmp_path / name) for name in PACKAGES), os.environ.get("PYTHONPATH", "")]
        )
    }


PROGRAM = """
import onnx
tb.connect(sys.argv[1], backend=sys.argv[2])
w = tb.publish("w", np.arange(2**16, dtype="int32"))
model = tb.onnx.load(onnx.parser.parse_model(
    '<ir_version: 9, opset_import: ["": 17]> g (float[N] x) => (float[N] y) { y = Add(x, x) }'
))
tb.publish("model", model)
step = tb.compile(lambda x: x + w[: x.shape[0]])
for size in (3, 5, 2**16):
    assert (step(np.ones(size, "int32")).numpy() == np.arange(size) + 1).all()
    assert (tb.lookup("model")(np.ones(size, "float32")).numpy() == 2).all()
tb.unpublish("w")
assert int((w * 2).max()) == 2**17 - 2
print(tb.__file__)
"""


def test_its_client_works_with_todays_pool(version, released, serve, backend, tmp_path):
    assert run_python(PROGRAM, serve().address, backend, env=released).startswith(str(tmp_path))


def test_todays_client_works_with_its_pool(version, released, folder):
    pool = ServedPool(folder, "--no-gpu", env=released)
    try:
        assert run_python(PROGRAM, pool.address, "cpu") == tb.__file__
    finally:
        pool.close()
