"""Commands that were encoded for a repeat are used if it comes, and freed if it does not."""

import time

import numpy as np
import pytest
from wgpu.backends.wgpu_native._helpers import generate_report

from support.arrays import sample
from support.rig import Rig
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.graph import pack_structure
from tensorbroker_worker.backends.wgpu.runtime import native
from tensorbroker_worker.scheduling.memory import Value
from tensorbroker_worker.selftest import Bench

KERNELS = 20


@pytest.fixture(scope="module")
def rig():
    return Rig()


def live_commands():
    return generate_report()["hub"]["commandBuffers"]["kept"]


def test_commands_that_are_never_submitted_are_freed(rig):
    gpu, before = rig.device.gpu, live_commands()
    commands = [gpu.finish_early(gpu.record(native.Work())) for _ in range(10)]
    gpu.send(commands[0])
    assert live_commands() == before + 10
    commands.clear()
    assert live_commands() == before


def test_an_unknown_build_of_wgpu_is_never_written_to_and_leaks_nothing(monkeypatch):
    monkeypatch.setattr(native, "_KNOWN_MAJOR_VERSION", 0)
    monkeypatch.setattr(native, "_CommandBuffer", None)
    rig = Rig()
    before = live_commands()
    rig.lanes.complete(repeater(rig)(5))
    assert live_commands() == before


def repeater(rig):
    start, shift = sample((8, 8)), np.roll(np.eye(8, dtype="float32"), 1, axis=1)
    values = [Value(Spec("float32", (8, 8)), array) for array in (shift, start)]
    entries = [("input", value.spec, ()) for value in values] + [("matmul", (), (1 + n, 0)) for n in range(KERNELS)]
    bench = Bench(rig.memory, rig.lanes)

    async def repeat(times):
        for _ in range(times):
            result = await bench.compute(pack_structure(entries, [len(entries) - 1]), values)
            np.testing.assert_array_equal(result, np.roll(start, KERNELS, axis=1))

    return repeat


def test_a_repeat_waits_for_its_commands_rather_than_encode_them_twice(rig, monkeypatch):
    repeat, gpu, recorded = repeater(rig), rig.device.gpu, []

    def record(work, *rest, usual=gpu.record):
        recorded.extend(work.launches)
        return usual(work, *rest)

    def late(work, usual=rig.lanes.tasks.in_order):
        return usual(lambda: (time.sleep(0.1), work()))

    rig.lanes.complete(repeat(1))
    monkeypatch.setattr(rig.lanes.tasks, "in_order", late)
    rig.lanes.complete(repeat(3))
    monkeypatch.setattr(gpu, "record", record)
    rig.lanes.complete(repeat(5))
    assert len(recorded) == 5 * KERNELS
