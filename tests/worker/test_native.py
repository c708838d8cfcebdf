"""What the wgpu engine asks of its driver."""

import logging
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import tensorbroker as tb
from support.network import Team, lending, ready_at
from support.pools import with_startup
from support.rig import Rig
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.interface import Wanted
from tensorbroker_worker.backends.rows import Inputs
from tensorbroker_worker.backends.wgpu.codegen.shader import Shader, Workspace
from tensorbroker_worker.backends.wgpu.compiler import Code
from tensorbroker_worker.backends.wgpu.runtime import native, program
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.shares import Share


def test_a_checked_kernel_cannot_read_past_an_array():
    rig = Rig(checked=True)
    shader = Shader(workspace := Workspace(rig.device.traits))
    body = f"""
    var own = array<u32, 4>();
    for (var n = 0u; n < {shader.size(4)}; n++) {{ own[n] = 10u + n; }}
    {shader.buffer(0, "u32", writable=True)}[0] = own[{shader.size(1000)}];"""
    code = Code((), {0: 0}, [shader.finish(body, 1, 1)], {0: Spec("uint32", ())}, workspace.scratch_bytes, {})

    async def run(job):
        program = await rig.device.build(job, code)
        return int((await program.run(job, Inputs.of(), b"", Wanted((0,)))).arrays[0])

    assert rig.lanes.complete(run(Job(rig.lanes, [Share(1)]))) == 13  # the index is clamped


@pytest.mark.parametrize("keys", [True, False])
def test_only_a_pool_with_keys_checks_its_kernels(keys, folder, wgsl_backend):
    code = """
    from tensorbroker_worker.backends.wgpu.runtime.native import Gpu
    def note(gpu, adapter, checked, usual=Gpu.__init__):
        open(os.path.dirname(__file__) + f"/checked {checked}", "w").close()
        usual(gpu, adapter, checked)
    Gpu.__init__ = note
    """
    with Team(folder) as team:
        team.serve("--cpu-workers", "0", secure=keys)
        ready_at(team.join(*lending(wgsl_backend), secure=keys, env=with_startup(folder, "--adapter", code)))
        with tb.connect(team.address, backend=wgsl_backend, host_threshold=0, **team.keys("alice") if keys else {}):
            np.testing.assert_array_equal(tb.ones(3) + 1, [2, 2, 2])
    assert [path.name for path in Path(folder).glob("checked *")] == [f"checked {keys}"]


def test_a_logged_error_ends_no_worker_whose_device_is_well():
    rig = Rig()
    logging.getLogger("wgpu").error("a label is lost")
    x = np.arange(4, dtype="float32")
    np.testing.assert_array_equal(rig.run([x], [("negative", (), (0,))]), -x)


def test_the_loop_goes_round_after_each_large_buffer_is_made(monkeypatch):
    rig, events, x = Rig(), [], np.ones((256, 1), "float32")
    monkeypatch.setattr(program, "_LARGE_BYTES", large := 256 * x.nbytes)

    def allocate(size, usage, usual=rig.device.gpu.allocate):
        events.append("made" if size >= large and usage == native.STORAGE else "other")
        return usual(size, usage)

    monkeypatch.setattr(rig.device.gpu, "allocate", allocate)
    monkeypatch.setattr(rig.device, "poll", lambda usual=rig.device.poll: (events.append("round"), usual()))
    products = [("matmul", (), (0, 1)), ("matmul", (), (2, 2)), ("matmul", (), (2, 3))]
    np.testing.assert_array_equal(rig.run([x, x.T.copy()], products), np.full((256, 256), 256.0**2))
    assert events.count("made") >= 3
    assert ("made", "made") not in pairwise(event for event in events if event != "other")
    assert rig.device.usage().used_bytes == 0
