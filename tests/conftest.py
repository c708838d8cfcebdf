import contextlib
import gc
import os
import shutil
import signal
import subprocess
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import tensorbroker as tb
from support.pools import ServedPool, best_device
from tensorbroker_worker.backends import registry

pytest_plugins = ["support.repeats"]

# SciPy and scikit-learn read this when they are imported.
os.environ["SCIPY_ARRAY_API"] = "1"

# A background job ignores Ctrl-C, and so would its children. Some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the slow cases too, and random tests at full length")
    parser.addoption("--pin", action="store_true", help="with --long, note which ONNX node tests pass")
    parser.addoption("--write-docs", action="store_true", help="update the generated tables in docs/")


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a timeout or a restart."""
    return (yield) + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Or the garbage collector would keep visiting all of PyTorch, SciPy and the rest."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    for item in items:
        if config.getoption("--long"):
            item.add_marker(pytest.mark.timeout(3600))
        elif any(has_any(item, mark.args) for mark in item.iter_markers("long_only")):
            item.add_marker(pytest.mark.skip("--long runs it"))


def has_any(item, ids):
    return not ids or not set(ids).isdisjoint(item.callspec.id.split("-"))


@pytest.fixture(scope="session")
def long(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session", autouse=True)
def private_home():
    """No test meets the developer's own pool or settings. Cards are wgpu's, unless a test names another engine."""
    home = tempfile.mkdtemp(prefix="tb-", dir="/tmp")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("TENSORBROKER_")]:
            patch.delenv(name)
        patch.setenv("TENSORBROKER_HOME", home)
        patch.setenv("XDG_DATA_HOME", home)
        patch.setenv("TENSORBROKER_ENGINE", "wgpu")
        yield
    shutil.rmtree(home, ignore_errors=True)


@pytest.fixture(scope="session")
def pools(private_home):
    """Gives the shared pool of an engine. Every pool has the host's engine too."""
    with contextlib.ExitStack() as stack:

        @cache
        def start(engine):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TENSORBROKER_ENGINE", engine)
                return stack.enter_context(tb.LocalPool())

        yield lambda engine: start("wgpu" if engine == registry.HOST else engine)


@pytest.fixture
def pool(request, pools):
    return pools(request.getfixturevalue("engine") if "engine" in request.fixturenames else "wgpu")


@pytest.fixture(scope="session")
def wgsl_backend(pools):
    return best_device(pools("wgpu").address)


@pytest.fixture(params=registry.ENGINES, ids="on_{}".format)
def engine(request, monkeypatch):
    """Each that is registered. Pools that the test starts take it too."""
    if request.param == "torch" and find_spec("torch") is None:
        pytest.skip("PyTorch is not installed")
    monkeypatch.setenv("TENSORBROKER_ENGINE", "wgpu" if request.param == registry.HOST else request.param)
    return request.param


@pytest.fixture
def backend(engine, pools):
    return "cpu" if engine == registry.HOST else best_device(pools(engine).address)


@pytest.fixture(params=[0, None], ids=["no_threshold", "default_threshold"])
def host_threshold(request):
    """0 makes even the tests' small ops run the device's kernels. None is what users have."""
    return request.param


@pytest.fixture
def client(pool, engine, backend, host_threshold):
    """On each engine, with no fallback and no crash. With no threshold, a device's kernels must have run."""
    with tb.connect(pool.address, backend=backend, host_threshold=host_threshold) as connected:
        yield connected
        stats = connected.stats()
        assert (stats.fallbacks, stats.recoveries) == ({}, 0)
        assert connected.engine == engine
        assert host_threshold is None or (stats.dispatches > 0) == (engine != registry.HOST)


@pytest.fixture
def usual(pool, backend):
    """On each engine, with the defaults that users have."""
    with tb.connect(pool.address, backend=backend) as connected:
        yield connected


@pytest.fixture
def cpu(pool):
    with tb.connect(pool.address, backend="cpu") as connected:
        yield connected


@pytest.fixture
def wgsl(pool, wgsl_backend):
    """For tests of the kernels themselves, which small ops would not reach with the default threshold."""
    with tb.connect(pool.address, backend=wgsl_backend, host_threshold=0) as connected:
        yield connected


@pytest.fixture
def folder():
    """Short, since it holds sockets."""
    path = tempfile.mkdtemp(prefix="tb-", dir="/tmp")
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def cuda(tmp_path, monkeypatch):
    """Installs a CUDA driver that has these cards, in this order."""
    if shutil.which("cc") is None:
        pytest.skip("the stand-in for CUDA's driver needs a C compiler")
    source = Path(__file__).parent / "support" / "cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", source], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    return lambda *cards: monkeypatch.setenv("FAKE_CARDS", ",".join(cards).replace("-", ""))


@pytest.fixture
def serve(folder, request):
    """Starts `tensorbroker serve` with the given flags, for tests that harm or configure their pool."""
    started = []

    def start(*flags, **options):
        if "backend" in request.fixturenames and request.getfixturevalue("backend") == "cpu":
            flags += ("--no-gpu",)  # looking for one is most of a start
        started.append(ServedPool(folder, *flags, **options))
        return started[-1]

    yield start
    for served in started:
        served.close()
