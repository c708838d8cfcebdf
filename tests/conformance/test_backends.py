"""The interface that every registered engine stands behind."""

import pickle
from functools import cache

import numpy as np
import pytest

from support.rig import Rig
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends import registry
from tensorbroker_worker.backends.interface import Lane
from tensorbroker_worker.scheduling.memory import Value

rig_of = cache(Rig)
DEVICES = [name for name in registry.ENGINES if name != registry.HOST]
on_devices = pytest.mark.parametrize("engine", DEVICES, ids="on_{}".format, indirect=True)


def test_it_computes_in_every_dtype_that_it_offers_and_keeps_no_buffer(engine):
    rig = rig_of(engine)
    assert dict(rig.backend.capabilities.limits)["memory_bytes"] == rig.backend.memory_limit > 0
    assert "float32" in rig.backend.capabilities.features
    for dtype in rig.backend.capabilities.features:
        x, y = (np.array(numbers).astype(dtype) for numbers in ([0, 1, 5], [1, 0, 7]))
        np.testing.assert_array_equal(rig.run([x, y], [("multiply", (), (0, 1))]), x * y, strict=True)
    assert rig.memory.device_usage().used_bytes == 0


@on_devices
@pytest.mark.parametrize("size", [0, 3, 2**22 + 1])
def test_its_buffers_come_back_whole_stacked_and_split(engine, size):
    memory = (rig := rig_of(engine)).memory

    async def move(first, second):
        rows = [Value(Spec(array.dtype.name, array.shape), array) for array in (first, second)]
        whole = await memory.stack(Spec(first.dtype.name, (2, size)), rows)
        parts = memory.split(whole, [(size, rows[1].spec), (0, rows[0].spec)])
        arrays = [await memory.on_host(part) for part in parts]
        await memory.read_into(whole, tail := np.empty(size // 2, first.dtype), size - size // 2)
        for value in (*rows, whole, *parts):
            memory.discard(value)
        return *arrays, tail

    for dtype in ("bool", "int8", "float16", "float32"):
        first, second = ((np.arange(count) % 101).astype(dtype) for count in (size, size // 2))
        for found, given in zip(
            rig.lanes.complete(move(first, second)), (second, first, first[size - size // 2 :])
        ):
            np.testing.assert_array_equal(found, given, strict=True)
    assert rig.device.usage().used_bytes == 0
    assert (rig.device.idle(), rig.device.has_room(Lane.DEVICE)) == (True, True)


@on_devices
def test_its_compiler_can_go_to_another_process(engine):
    compiler = rig_of(engine).device.compiler()
    assert pickle.loads(pickle.dumps(compiler)) == compiler
