"""Pools on Ray. The tests that need a cluster are in on_ray.py, which one test here runs in a namespace."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.network import loopback_only
from support.pools import run_python
from tensorbroker.ray import start_pool
from tensorbroker_worker.probe import survey

TESTS = Path(__file__).parents[1]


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
    cuda(
        "ffe1c2d3-0000-4000-8000-00000000000a",
        next(a.uuid for a in survey("wgpu").adapters if a.software == (wgsl_backend == "software")),
    )
    own = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "HOME": folder, "TMPDIR": folder}
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "CUDA_"))}
    inner = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("on_ray.py")]
    assert subprocess.run([*loopback_only(), *inner], env=environment | own).returncode == 0
