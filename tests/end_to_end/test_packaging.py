"""It installs from a wheel or a git URL, on the oldest and the newest of what it asks for, and runs from there."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.network


@pytest.fixture
def run(tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    shutil.copytree(ROOT, tmp_path / "checkout", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    return lambda *command: subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


def install_and_try(run, backend, *requirements):
    run("fresh/bin/python", "-m", "pip", "install", "--no-compile", *requirements)
    run("rm", "-r", "checkout")
    assert run("fresh/bin/python", "-P", ROOT / "tests" / "support" / "smoke.py", backend) == "done\n"
    assert "--cpu-workers" in run("fresh/bin/tensorbroker", "serve", "--help")


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest dependencies have no wheels for this Python")
def test_a_wheel_runs_on_the_oldest_dependencies(run, tmp_path, wgsl_backend):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    asked = project["dependencies"] + project["optional-dependencies"]["onnx"]
    floors = [re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in asked]
    run(sys.executable, "-m", "build", "--outdir", "dist", "checkout")
    run(sys.executable, "-m", "venv", "fresh")
    install_and_try(run, wgsl_backend, *(tmp_path / "dist").glob("*.whl"), *floors)


@pytest.mark.skipif(shutil.which("micromamba") is None, reason="conda-forge's Python needs micromamba")
def test_a_git_url_runs_on_the_newest_python_of_conda_forge(run, tmp_path, wgsl_backend):
    for step in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"]):
        run("git", "-C", "checkout", *step)
    run(
        "micromamba", "create", "--yes", "--prefix", tmp_path / "fresh", "--channel", "conda-forge", "python", "pip"
    )
    install_and_try(run, wgsl_backend, f"git+file://{tmp_path}/checkout", "onnx")
