"""Every backend is either available, or says why not and what to do."""

import pytest

import tensorbroker as tb
from support.pools import command, command_json, with_startup

NO_DRIVER = {"VK_DRIVER_FILES": "/nonexistent.json", "VK_ICD_FILENAMES": "/nonexistent.json"}
WGPU_ALONE = {"TENSORBROKER_ENGINE": "wgpu"}
NO_LOADER = (
    "import ctypes as c; "
    "c.CDLL = lambda name, real=c.CDLL, **options: real(name and name.replace('vulkan', 'missing'), **options)"
)


def test_available_backends_describe_themselves(pool, wgsl_backend):
    rows = {row.name: row for row in tb.backends(pool.address)}
    assert list(rows) == ["gpu", "software", "cpu"]
    assert {"bool", "uint8", "int32", "int64", "float32"} <= set(rows[wgsl_backend].features)
    assert rows[wgsl_backend].adapter
    assert rows[wgsl_backend].limits["memory_bytes"] > 0
    assert "float64" in rows["cpu"].features
    if wgsl_backend == "software":
        assert "a software renderer" in rows["gpu"].reason
    listed = command_json("backends", "--address", pool.address)
    assert [(row["name"], row["available"]) for row in listed] == [(r.name, r.available) for r in rows.values()]


@pytest.mark.parametrize(
    ("mode", "code", "reason"),
    [
        ("probe", "pass", "no Vulkan driver reports an adapter"),
        ("probe", NO_LOADER, "Vulkan loader"),
        ("probe", "os.abort()", r"the adapter probe crashed \(Aborted\)"),
        ("probe", "time.sleep(600)", "the adapter probe hung for 5 s"),
    ],
    ids=["no adapter", "no loader", "crash", "hang"],
)
def test_without_a_gpu_auto_falls_back_visibly_and_gpu_is_refused(serve, folder, mode, code, reason):
    flags = ["--start-timeout", "5"] if "sleep" in code else []
    address = serve(*flags, env=NO_DRIVER | WGPU_ALONE | with_startup(folder, mode, code)).address
    with pytest.raises(tb.BackendUnavailable, match=reason):
        tb.connect(address, backend="gpu")
    with pytest.warns(tb.FallbackWarning, match=reason), tb.connect(address) as client:
        assert (client.backend, float(tb.ones(3).sum())) == ("cpu", 3)
        gpu = tb.backends()[0]
        assert not gpu.available
        assert gpu.reason in client.fallback_reason
    printed = command("backends", "--address", address).stdout
    assert f"unavailable: {gpu.reason}" in printed
    assert f"remedy: {gpu.remedy}" in printed


def test_an_adapter_whose_worker_cannot_start_is_not_available(serve, folder, wgsl_backend):
    address = serve(
        env=with_startup(folder, "--adapter", "print('no memory', file=sys.stderr); os._exit(3)")
    ).address
    rows = {row.name: row for row in tb.backends(address)}
    assert "exited with code 3: no memory" in rows[wgsl_backend].reason
    assert rows["cpu"].available


def test_require_picks_a_worker_that_has_the_feature(pool, wgsl_backend):
    with pytest.warns(tb.FallbackWarning), tb.connect(pool.address, require=["complex128"]) as client:
        assert client.backend == "cpu"
    with pytest.raises(tb.BackendUnavailable, match="lacks complex128"):
        tb.connect(pool.address, backend=wgsl_backend, require="complex128")


def test_clients_spread_over_workers(serve):
    address = serve("--cpu-workers", "2").address
    with tb.connect(address, backend="cpu") as first, tb.connect(address, backend="cpu") as second:
        assert first.worker.pid != second.worker.pid
