"""A tuner may pick any tiling for any shape, so each must be right for all, not only where it is fast."""

import json
from unittest import mock

import numpy as np
import pytest

from support.arrays import sample
from support.rig import Rig
from support.segments import Plan
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.rules import Along, Target
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.wgpu.compiler import Compiler, worth_tuning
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


def kernels_of(rig, arrays, entries):
    """The result, and the names of the products' kernels."""
    names = []

    def generate(compiler, subgraph, usual=Compiler.generate):
        code = usual(compiler, subgraph)
        names.extend(one.name.split()[1] for one in code.dispatches if one.name.startswith("matmul"))
        return code

    with mock.patch.object(Compiler, "generate", generate):
        return rig.run(arrays, entries), set(names)


@pytest.mark.parametrize("tiling", [Tiling(matmul.TILES[-3], 1), Tiling(matmul.TILES[-1], 2)], ids=str)
def test_products_of_one_operand_share_a_kernel(rig, monkeypatch, tiling):
    monkeypatch.setattr(rig.device, "traits", rig.device.traits._replace(tuned_work=np.inf))
    monkeypatch.setattr(Product, "candidates", lambda *_: [tiling])
    x, bias = sample((37, 600)), sample((72,), seed=4)
    a, b, c = (sample((600, columns), seed=columns) for columns in (72, 7, 40))
    products = [("matmul", (), (0, 1)), ("add", (), (5, 4)), ("matmul", (), (0, 2)), ("matmul", (), (0, 3))]
    result, names = kernels_of(rig, [x, a, b, c, bias], [*products, *side_by_side(37, {6: 72, 7: 7, 8: 40}, 9)])
    np.testing.assert_array_equal(result, np.concatenate([x @ a + bias, x @ b, x @ c], axis=1).T)
    assert names == {"1x37x600x72+7+40"}


def with_published(plan, brought, weights):
    device, complete = plan.rig.device, plan.rig.lanes.complete
    buffers = [complete(device.upload_published(Spec(x.dtype.name, x.shape), x)) for x in weights]
    result = plan(*brought, *buffers)
    for buffer in buffers:
        buffer.release()
    return result


@pytest.mark.parametrize("tiling", [Tiling(matmul.TILES[-3], 1), Tiling(matmul.TILES[-1], 1)], ids=str)
def test_few_rows_share_a_kernel_that_widens_weights_and_a_small_bias(rig, monkeypatch, tiling):
    monkeypatch.setattr(Product, "candidates", lambda *_: [tiling])
    x, weights = (
        sample((3, 64)),
        [sample(shape, "float16", seed=shape[-1]) for shape in ((64, 40), (64, 16), (16,))],
    )
    casts = [("cast", Target("float32"), (number,)) for number in (1, 2, 3)]
    products = [("matmul", (), (0, 4)), ("matmul", (), (0, 5)), ("add", (), (8, 6))]
    plan = Plan(rig, [x, *weights], *casts, *products, *side_by_side(3, {7: 40, 9: 16}, 10), steady=[1, 2, 3])
    expected = np.concatenate([x @ weights[0], x @ weights[1] + weights[2]], axis=1).T
    np.testing.assert_array_equal(with_published(plan, [x], weights), expected)
    assert [one.name.split()[0] for one in plan.code.dispatches] == ["matmul", "elementwise:", "elementwise:"]


@pytest.mark.parametrize("by_driver", [False, True])
def test_every_packed_half_is_widened_exactly(rig, monkeypatch, by_driver):
    traits, halves = rig.device.traits, np.arange(2**16, dtype="uint16").view("float16")
    monkeypatch.setattr(rig.device, "traits", traits._replace(exact_halves=by_driver and traits.exact_halves))
    actual = with_published(Plan(rig, [halves], ("cast", Target("float32"), (0,)), steady=[0]), [], [halves])
    np.testing.assert_array_equal(actual, halves)
    assert np.signbit(actual[2**15])


def side_by_side(rows, widths, first):
    """Entries that join some nodes' transposes. A product cannot write those itself, so it has its own buffer."""
    views = [("view", View.of((rows, width)).permuted((1, 0)), (node,)) for node, width in widths.items()]
    return [*views, ("concat", Along(0), tuple(range(first, first + len(views))))]


@pytest.mark.parametrize("last", [("matmul", (), (0, 3)), ("matmul", (), (0, 4))], ids=["directly", "later"])
def test_a_product_that_needs_its_siblings_result_runs_after_it(rig, last):
    x, a, b = (sample((8, 8), seed=seed) for seed in range(3))
    entries = [("matmul", (), (0, 1)), ("matmul", (), (2, 3)), last, ("add", (), (5, 4))]
    result, names = kernels_of(rig, [x, a, b], entries)
    np.testing.assert_array_equal(result, x @ (x @ a if last[2][1] == 3 else b @ x @ a) + b @ x @ a)
    assert names == {"1x8x8x8"}


def test_a_product_that_writes_in_place_waits_for_the_old_values_readers(rig):
    x, a, b, c = sample((8, 8)), sample((8, 8), seed=1), sample((8, 8), seed=2), sample((2**15, 8), seed=3)
    head = View((8, 8), (8, 1), 0)
    entries = [
        ("negative", (), (3,)),
        ("matmul", (), (0, 1)),
        ("view", head, (4,)),
        ("matmul", (), (5, 6)),
        ("matmul", (), (0, 2)),
        ("assign", head, (4, 8)),
        ("view", head, (9,)),
        ("matmul", (), (7, 10)),
    ]
    np.testing.assert_array_equal(rig.run([x, a, b, c], entries), x @ a @ -c[:8] @ (x @ b))


def test_tuning_times_the_candidates_and_leaves_no_buffer_in_use(rig, monkeypatch, tmp_path):
    monkeypatch.setattr(rig.device, "traits", rig.device.traits._replace(tuned_work=0))
    monkeypatch.setattr(rig.device, "_tuner", Tuner(rig.lanes.tasks, "card", tmp_path))
    monkeypatch.setattr(Product, "candidates", lambda *_: [Tiling(tile, 1) for tile in matmul.TILES[-2:]])
    a, b = sample((1, 8, 64)), sample((1, 64, 32), seed=1)
    np.testing.assert_array_equal(multiply(rig, a, b, transposed=False), a @ b)
    (remembered,) = tmp_path.iterdir()
    assert len(json.loads(remembered.read_text())) == 1
    assert rig.device.usage().used_bytes == 0


def test_the_batch_sizes_of_one_doubling_share_one_tuning(rig, monkeypatch, tmp_path):
    monkeypatch.setattr(rig.device, "traits", rig.device.traits._replace(tuned_work=0))
    monkeypatch.setattr(rig.device, "_tuner", tuner := Tuner(rig.lanes.tasks, "card", tmp_path))
    monkeypatch.setattr(Product, "candidates", lambda *_: [Tiling(tile, 1) for tile in matmul.TILES[-2:]])
    b, counts = sample((1, 64, 32), seed=1), []
    for rows in (40, 48, 56, 64, 80):
        a = sample((1, rows, 64))
        np.testing.assert_array_equal(multiply(rig, a, b, transposed=False), a @ b)
        counts.append(len(tuner.known))
    assert counts == [1, 1, 1, 1, 2]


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
