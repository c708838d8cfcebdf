"""Which cards a pool takes, and how it knows them."""

import json
import os
from pathlib import Path

import pytest

import tensorbroker as tb
from support.cards import AS_CARD
from support.pools import command, kill, run_python, status, with_startup
from tensorbroker_broker.pool.devices import narrowed
from tensorbroker_protocol.host.cuda import uuid_of
from tensorbroker_protocol.messages.control import Adapter, Survey
from tensorbroker_worker.backends.wgpu.runtime.adapters import with_reasons_to_hide
from tensorbroker_worker.probe import survey

FIRST, SECOND = "ffe1c2d3-0000-4000-8000-00000000000a", "00a1b2c3-1111-4111-9111-00000000000b"


def test_a_gpu_id_means_the_card_that_cuda_shows_for_it(cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    cuda(FIRST, SECOND)
    assert [uuid_of(given) for given in (0, "1", f"GPU-{SECOND[:8]}")] == [FIRST, SECOND, SECOND]
    cuda(SECOND, FIRST)
    assert uuid_of(0) == SECOND


def test_a_mig_instance_is_a_card_of_its_own(cuda):
    cuda(FIRST, SECOND)
    assert uuid_of(f"MIG-{SECOND}") == SECOND
    instance = Adapter(0, "H100 MIG 1g.10gb", False, SECOND, engine="torch")
    assert narrowed([f"MIG-{SECOND}"], Survey((instance,), None)).adapters == (instance,)


def test_a_whole_uuid_needs_no_driver():
    assert uuid_of(f"GPU-{FIRST.upper()}") == FIRST


@pytest.mark.parametrize(
    ("given", "reason"),
    [(2, "cuInit failed with CUDA_ERROR_NO_DEVICE"), ("0,1", "2 cards"), ("MIG-1234", "NO_DEVICE")],
)
def test_an_id_that_names_no_one_card_is_refused(cuda, given, reason):
    cuda(FIRST, SECOND)
    with pytest.raises(LookupError, match=reason):
        uuid_of(given)


def test_an_index_is_refused_without_the_driver(tmp_path, monkeypatch):
    (tmp_path / "libcuda.so.1").write_text("no library, and the loader stops at it")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(LookupError, match=r"libcuda\.so\.1 is not installed"):
        uuid_of(0)


NVIDIA, INTEL = {"vendor_id": 0x10DE, "adapter_type": "DiscreteGPU"}, {"vendor_id": 0x8086}
HOST = {
    Adapter(0, "built in", False, "1234"): INTEL | {"adapter_type": "IntegratedGPU"},
    Adapter(1, "second", False, SECOND): NVIDIA,
    Adapter(2, "first", False, FIRST): NVIDIA,
}


def taken(host, devices=None):
    found = narrowed(devices, Survey(with_reasons_to_hide(host), None))
    return found.obstacle.reason if found.obstacle else [adapter.name for adapter in found.adapters]


@pytest.mark.parametrize(
    ("ids", "names"),
    [
        (None, ["second", "first"]),
        ("0", ["first"]),
        ("1,0", ["second", "first"]),
        (f"GPU-{SECOND}", ["second"]),
        (f"GPU-{SECOND[:8]}", ["second"]),
        ("", ["built in"]),
        ("-1", ["built in"]),
        ("5", ["built in"]),
    ],
)
def test_a_pool_takes_the_discrete_cards_that_cuda_may_see(cuda, monkeypatch, ids, names):
    cuda(FIRST, SECOND)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if ids is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ids)
    assert taken(HOST) == names
    assert taken(HOST, [f"1234, GPU-{FIRST}"]) == ["built in", "first"]


def test_a_card_that_is_left_alone_comes_with_the_reason(monkeypatch):
    host = {Adapter(0, "only", False, FIRST): NVIDIA}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert taken(host) == ["only"]
    assert taken(host, ["cpu"]) == "only is left alone, since it is not among the pool's devices"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert taken(host) == "only is left alone, since CUDA_VISIBLE_DEVICES is ''"


def test_each_kind_of_pool_takes_the_devices_that_it_is_given(folder, monkeypatch, wgsl_backend):
    card = survey("wgpu").adapters[0]
    monkeypatch.setenv("PYTHONPATH", with_startup(folder, "probe", AS_CARD)["PYTHONPATH"])
    with tb.LocalPool(devices=[card.uuid]) as pool, tb.connect(pool.address, backend="gpu") as client:
        assert client.worker.adapter == card.name
    with tb.LocalPool(devices=[]) as pool:
        assert "not among the pool's devices" in tb.backends(pool.address)[0].reason
    env = {"TENSORBROKER_HOME": folder, "TENSORBROKER_DEVICE": "cpu"}
    assert "not among the pool's devices" in run_python("print(tb.backends()[0].reason)", env=env)
    command("stop", env=env)
    with pytest.raises(tb.BackendUnavailable, match=f"--device 0 names no adapter.* This host has {card.uuid}"):
        tb.LocalPool(devices=[0])
    refused = command("serve", "--address", f"ipc://{folder}/pool", "--device", FIRST)
    assert (refused.returncode, card.uuid in refused.stderr) == (1, True)


def test_a_driver_with_two_manifests_gives_one_worker(serve, folder, wgsl_backend):
    if not (manifest := next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None)):
        pytest.skip("it copies lavapipe's manifest")
    content = json.loads(manifest.read_text())
    for name in "ab":
        Path(folder, f"{name}.json").write_text(json.dumps(content))
    twice = dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], f"{folder}/a.json:{folder}/b.json")
    program = "from tensorbroker_worker.backends.wgpu.runtime import native; print(len(native.list_adapters()))"
    assert run_python(program, env=twice) == "2"
    address = serve(env=twice).address
    with tb.connect(address, backend="software"):
        assert [worker.backend for worker in status(address).workers] == ["cpu", "software"]


def test_a_card_that_leaves_is_not_replaced_by_the_next_in_the_list(serve, folder, wgsl_backend):
    gone = Path(folder, "gone")
    another = f"vulkan.uuids = lambda ids: [{FIRST!r}] * len(ids)"
    code = f"{AS_CARD}; from tensorbroker_worker.backends.wgpu.runtime import vulkan\n"
    code += f"if 'tensorbroker_worker' in sys.orig_argv and os.path.exists({str(gone)!r}): {another}"
    with tb.connect(
        serve("--engine", "wgpu", env=with_startup(folder, "tensorbroker_worker", code)).address
    ) as client:
        x = tb.ones(3) + 1
        tb.eval(x)
        assert client.backend == "gpu"
        gone.touch()
        kill(client.worker.pid)
        with pytest.warns(tb.FallbackWarning, match="is no longer listed"):
            assert float(x.sum()) == 6
        assert client.backend == "cpu"


@pytest.mark.parametrize("victim", ["probe", "serve"])
def test_a_process_that_is_killed_during_its_first_start_is_started_again(serve, folder, wgsl_backend, victim):
    once = f"os.path.exists(path := {folder!r} + '/killed') or (os.mkdir(path), os.kill(os.getpid(), 9))"
    address = serve(env=with_startup(folder, victim, once)).address
    for backend in ("cpu", wgsl_backend):
        with tb.connect(address, backend=backend):
            assert float(tb.ones(3).sum()) == 3
    assert Path(folder, "killed").exists()
