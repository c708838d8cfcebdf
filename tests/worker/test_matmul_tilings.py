"""A tuner may pick any tiling for any shape, so each must be right for all, not only where it is fast."""

import json
from unittest import mock

import numpy as np
import pytest

from support.arrays import sample
from support.rig import Rig
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.wgpu.compiler import worth_tuning
from tensorbroker_worker.backends.wgpu.kernels import matmul
from tensorbroker_worker.backends.wgpu.kernels.matmul import Product, Tiling
from tensorbroker_worker.backends.wgpu.runtime.tuner import Tuner


@pytest.fixture(scope="module")
def rig():
    return Rig()


def multiply(rig, a, b, transposed):
    if not transposed:
        return rig.run([a, b], [("matmul", (), (0, 1))])
    views = [("view", View.of(x.mT.shape).permuted((0, 2, 1)), (i,)) for i, x in enumerate((a, b))]
    return rig.run([a.mT.copy(), b.mT.copy()], [*views, ("matmul", (), (2, 3))])


@pytest.mark.parametrize("tile", matmul.TILES, ids=str)
def test_tile_is_right_for_aligned_and_odd_shapes(rig, monkeypatch, tile):
    monkeypatch.setattr(rig.device, "traits", rig.device.traits._replace(tuned_work=np.inf))
    for (rows, depth, columns), transposed, splits in [((132, 72, 140), False, 1), ((131, 533, 67), True, 2)]:
        monkeypatch.setattr(Product, "candidates", lambda *_, splits=splits: [Tiling(tile, splits)])
        a, b = sample((2, rows, depth)), sample((2, depth, columns), seed=1)
        transposed = transposed and tile.rows % 4 == 0
        np.testing.assert_array_equal(multiply(rig, a, b, transposed), a @ b)


def test_tuning_times_the_candidates_and_leaves_no_buffer_in_use(rig, monkeypatch, tmp_path):
    monkeypatch.setattr(rig.device, "traits", rig.device.traits._replace(tuned_work=0))
    monkeypatch.setattr(rig.device, "_tuner", Tuner(rig.lanes.tasks, "card", tmp_path))
    monkeypatch.setattr(Product, "candidates", lambda *_: [Tiling(tile, 1) for tile in matmul.TILES[-2:]])
    a, b = sample((1, 8, 64)), sample((1, 64, 32), seed=1)
    np.testing.assert_array_equal(multiply(rig, a, b, transposed=False), a @ b)
    (remembered,) = tmp_path.iterdir()
    assert len(json.loads(remembered.read_text())) == 1
    assert rig.device.usage().used_bytes == 0


def tuned_classes(*products):
    made = [mock.Mock(work=work, shape_class=lambda name=name: name) for name, work in products]
    return {product.shape_class() for product in worth_tuning(made)}


def test_only_the_classes_that_hold_much_of_the_time_are_tuned():
    many = [(f"small {number}", 10**8) for number in range(20)]
    assert tuned_classes(many[0]) == {"small 0"}
    assert tuned_classes(*many) == set()
    assert tuned_classes(*many, *[("repeated", 10**8)] * 6) == {"repeated"}
    assert tuned_classes(*many, ("large", 10**10), ("huge", 10**12)) == {"large", "huge"}


def choose(rig, folder, adapter, seconds):
    async def measure(candidates):
        return seconds

    candidates = [Tiling(tile, 1) for tile in matmul.TILES[:2]]
    return candidates.index(
        rig.lanes.complete(Tuner(rig.lanes.tasks, adapter, folder).choose("s", candidates, measure))
    )


def test_fastest_tiling_is_remembered_for_its_adapter_only(rig, tmp_path):
    assert choose(rig, tmp_path, "card", seconds=[2, 1]) == 1
    assert choose(rig, tmp_path, "card", seconds=[1, 2]) == 1
    assert choose(rig, tmp_path, "other card", seconds=[1, 2]) == 0


@pytest.mark.parametrize("text", ["", "[1]", '{"s": ["Block", [3, 0, 0, 1, 1], 1]}', '{"s": 5}'])
def test_damaged_tuning_file_means_tuning_again(rig, tmp_path, text):
    choose(rig, tmp_path, "card", seconds=[2, 1])
    (remembered,) = tmp_path.iterdir()
    remembered.write_text(text)
    assert choose(rig, tmp_path, "card", seconds=[1, 2]) == 0
