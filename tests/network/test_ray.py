"""Pools on Ray. The tests that need a cluster are in on_ray.py, which one test here runs in a namespace."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.network import loopback_only
from support.pools import run_python
from tensorbroker.ray import _cards, start_pool
from tensorbroker_worker.probe import survey

TESTS = Path(__file__).parents[1]
FIRST, SECOND = "ffe1c2d3-0000-4000-8000-00000000000a", "00a1b2c3-1111-4111-9111-00000000000b"


@pytest.fixture
def cuda(tmp_path, monkeypatch):
    """Installs a CUDA driver that has these cards, in this order."""
    if shutil.which("cc") is None:
        pytest.skip("the stand-in for CUDA's driver needs a C compiler")
    source = TESTS / "support" / "cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    return lambda *cards: monkeypatch.setenv("FAKE_CARDS", ",".join(cards).replace("-", ""))


def test_a_gpu_id_means_the_card_that_cuda_shows_for_it(cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    cuda(FIRST, SECOND)
    assert [_cards.uuid_of(given) for given in (0, "1", f"GPU-{SECOND[:8]}")] == [FIRST, SECOND, SECOND]
    cuda(SECOND, FIRST)
    assert _cards.uuid_of(0) == SECOND


def test_a_whole_uuid_needs_no_driver():
    assert _cards.uuid_of(f"GPU-{FIRST.upper()}") == FIRST


@pytest.mark.parametrize(
    ("given", "reason"),
    [(2, "cuInit failed with CUDA_ERROR_NO_DEVICE"), ("0,1", "2 cards"), (f"MIG-{FIRST}", "MIG")],
)
def test_an_id_that_names_no_one_whole_card_is_refused(cuda, given, reason):
    cuda(FIRST, SECOND)
    with pytest.raises(LookupError, match=reason):
        _cards.uuid_of(given)


def test_an_index_is_refused_without_the_driver(tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").write_text("no library, and the loader stops at it")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(LookupError, match=r"libcuda\.so\.1 is not installed"):
        _cards.uuid_of(0)


def test_ray_is_loaded_only_to_start_a_pool_and_its_absence_names_the_extra():
    output = run_python("""
        import tensorbroker.ray
        assert "ray" not in sys.modules
        sys.modules["ray"] = None
        try:
            tensorbroker.ray.start_pool()
        except ModuleNotFoundError as error:
            print(error)
    """)
    assert "pip install tensorbroker[ray]" in output


@pytest.mark.parametrize(
    "options", [{"cpu_workers": -1}, {"gpu_workers": True}, {"gpu_workers": 0.5}, {"timeout": 0}], ids=str
)
def test_a_bad_option_is_named_before_ray_is_touched(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=next(iter(options))):
        start_pool(**options)


def test_pools_on_a_cluster_of_several_nodes(cuda, folder, wgsl_backend):
    # Ray's GPU 1 is the adapter that this machine really has, and GPU 0 is one that Vulkan does not know.
    cuda(FIRST, next(a.uuid for a in survey().adapters if a.software == (wgsl_backend == "software")))
    own = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "HOME": folder, "TMPDIR": folder}
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "CUDA_"))}
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("on_ray.py")]
    assert subprocess.run([*loopback_only(), *inner], env=environment | own).returncode == 0
