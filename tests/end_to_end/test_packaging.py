"""A wheel and a git URL both install, and run outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import sys, tensorbroker as tb
assert tb.__file__.startswith(sys.prefix)
with tb.LocalPool() as pool, tb.connect(pool.address, backend=sys.argv[1], host_threshold=0) as client:
    print(tb.tanh(tb.asarray([0.0, 100.0])).tolist(), client.stats().dispatches)
"""


@pytest.mark.network
@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_an_installed_copy_runs(tmp_path, wgsl_backend, source):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", checkout)
        (target,) = (tmp_path / "dist").glob("*.whl")
    else:
        for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
            run("git", "-C", checkout, *step)
        target = f"git+file://{checkout}"
    run(sys.executable, "-m", "venv", "--without-pip", "fresh")
    run(sys.executable, "-m", "pip", "--python", "fresh/bin/python", "install", "--no-compile", target)
    shutil.rmtree(checkout)
    assert run("fresh/bin/python", "-c", PROGRAM, wgsl_backend) == "[0.0, 1.0] 1\n"
    assert "--cpu-workers" in run("fresh/bin/tensorbroker", "serve", "--help")
