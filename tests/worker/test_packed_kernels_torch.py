"""The torch engine's kernels for packed tokens: on its CPU, as a card's code on the CPU, and on a real card."""

from itertools import pairwise

import numpy as np
import pytest

from support.segments import boundaries, dense, whole
from support.torch_rigs import TORCH_RIGS, torch_rig
from tensorbroker_protocol.errors import Timeout
from tensorbroker_protocol.ops.dtypes import BOOL, REALS, identity
from tensorbroker_protocol.ops.rules import Product
from tensorbroker_protocol.ops.segments import PackedAttention, SegmentReduction
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.interface import Wanted
from tensorbroker_worker.backends.rows import Inputs
from tensorbroker_worker.backends.subgraph import NodeError
from tensorbroker_worker.backends.torch.compiler import segments
from tensorbroker_worker.backends.torch.compiler.compiler import Compiler
from tensorbroker_worker.backends.torch.compiler.steps import Traits
from tensorbroker_worker.scheduling.lanes import Job
from tensorbroker_worker.scheduling.shares import Share

torch = pytest.importorskip("torch")

LEAST = np.finfo("float32").min
SLACKS = {"highest": 3e-6, "tf32": 5e-3, "float16": 5e-3, "bfloat16": 4e-2}


@pytest.fixture(params=TORCH_RIGS)
def rig(request, monkeypatch):
    return torch_rig(request.param, monkeypatch)


class Plan:
    """The last of `entries`, which follow one input for each array."""

    def __init__(self, rig, arrays, entries, compiler=None):
        self.rig, self.code = rig, (compiler or rig.device.compiler()).generate(whole(arrays, *entries))
        self.program = rig.lanes.complete(rig.device.build(Job(rig.lanes, [Share(1)]), self.code))

    def __call__(self, *arrays):
        inputs, job = Inputs.of(*([x.tobytes()] for x in arrays)), Job(self.rig.lanes, [Share(1)])
        wanted = Wanted([node for node, _, _ in self.code.outputs], ())
        (result,), _, release = self.rig.lanes.complete(self.program.run(job, inputs, b"", wanted))
        result = result.copy()
        if release:
            release()
        return result


def texts(lengths, heads=2, groups=2, depth=32, width=None, key_lengths=None, dtype="float32", padding=3):
    """The operands of attention. Their padding rows hold NaN."""
    rng, starts, key_starts = np.random.default_rng(0), boundaries(lengths), boundaries(key_lengths or lengths)

    def rows(count, *shape):
        return np.r_[rng.standard_normal((count, *shape)), np.full((padding, *shape), np.nan)].astype(dtype)

    query, key = rows(starts[-1], heads, depth), rows(keys := key_starts[-1], groups, depth)
    return [query, key, rows(keys, groups, width or depth), starts, key_starts, rows(keys)]


def attention(attrs, arrays):
    return [("packed_attention", attrs, tuple(range(len(arrays))))]


def check(rig, arrays, slack=None, compiler=None, **attrs):
    attrs = PackedAttention(**{"scale": arrays[0].shape[2] ** -0.5, "longest": len(arrays[1]), **attrs})
    actual = Plan(rig, arrays, attention(attrs, arrays), compiler)(*arrays)[: arrays[3][-1]]
    slack = slack or SLACKS[attrs.precision if rig.device.compiler().traits.is_card else "highest"]
    np.testing.assert_allclose(actual, dense(attrs, *arrays), slack, slack, equal_nan=False)


@pytest.mark.parametrize("precision", SLACKS)
def test_each_text_attends_to_itself(rig, precision):
    check(rig, texts([0, 1, 24, 0, 0, 150, 64, 17, 2, 65, 20, 0]), precision=precision)


@pytest.mark.parametrize(
    ("depth", "width", "precision"),
    [
        (8, 8, "float16"),
        (26, 26, "float16"),
        (26, 5, "highest"),
        (64, 64, "float16"),
        (80, 48, "bfloat16"),
        (128, 128, "highest"),
        (256, 256, "tf32"),
        (576, 300, "float16"),
    ],
)
def test_heads_of_any_depth_and_width(rig, depth, width, precision):
    check(rig, texts([5, 70], 1, 1, depth, width), precision=precision)


@pytest.mark.parametrize("precision", ["highest", "float16"])
def test_a_card_without_tensor_cores(rig, precision):
    compiler, arrays = rig.device.compiler(), texts([0, 40, 1, 9], 2, 1)
    arrays[5][:35], arrays[5][40], arrays[1][3] = -np.inf, -np.inf, np.nan
    old = compiler._replace(traits=compiler.traits._replace(capability=70, has_bfloat16=False))
    check(rig, arrays, compiler=old, precision=precision)


def test_highest_is_as_accurate_as_float32_over_many_keys(rig):
    arrays = texts([4], 1, 1, 64, key_lengths=[8000])
    arrays[2] += 10  # so that a sum that always rounds down would show
    check(rig, arrays, 1.5e-6)


def test_an_infinite_value_stays_infinite(rig):
    arrays, attrs = texts([20, 17]), PackedAttention(0.2, 32)
    arrays[2][36, 0, 5] = np.inf
    actual = Plan(rig, arrays, attention(attrs, arrays))(*arrays)[:37]
    assert np.isposinf(actual[20:, 0, 5]).all()
    np.testing.assert_allclose(actual, dense(attrs, *arrays), 3e-6, 3e-6)


def test_attention_with_no_keys_or_no_texts(rig):
    check(rig, texts([3, 2], key_lengths=[0, 0], padding=0), longest=3)
    arrays = texts([])
    assert Plan(rig, arrays, attention(PackedAttention(1, 3), arrays))(*arrays).shape == (3, 2, 32)


def test_float64_keeps_its_accuracy(rig):
    arrays = texts([3, 0, 70, 9], 4, 2, 20, 36, [3, 4, 90, 2], "float64")
    arrays[5][[0, 1, 2, 30]] = -np.inf
    check(rig, arrays, 1e-13, before=40, after=1)


@pytest.mark.parametrize(("before", "after"), [(2**30, 0), (0, 0), (70, 0), (9, 20), (5, 2**30)])
def test_grouped_heads_see_a_window_from_the_last_places(rig, before, after):
    arrays = texts([1, 100, 0, 30, 7, 4], 6, 2, 16, 16, [200, 100, 5, 131, 3, 0])[:5]
    check(rig, arrays, before=before, after=after, precision="float16")


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "float16"), ("float64", "highest")])
def test_scores_are_capped_before_the_bias_is_added(rig, dtype, precision):
    check(rig, texts([30, 1, 9], dtype=dtype), cap=0.8, precision=precision)


def test_a_long_text_with_a_window_among_short_ones(rig):
    check(rig, texts([3, 900, 5], 1, 1, 16), before=64, after=64)


def test_a_thousand_texts_that_are_mostly_empty(rig):
    lengths = np.zeros(1100, int)
    lengths[[0, 31, 32, 33, 500, 501, 700, *range(800, 900)]] = [3, 1, 70, 2, 9, 1, 4, *[1, 2] * 50]
    check(rig, texts(lengths.tolist(), 1, 1), precision="float16")


def test_more_texts_than_a_card_has_blocks(rig, monkeypatch):
    monkeypatch.setattr(segments, "_FILLING_BLOCKS", 1)
    check(rig, texts([30, 2, 50, 0, 5, 20, *[1, 3] * 15, 18], 1, 1), precision="float16")


@pytest.mark.parametrize("precision", ["highest", "float16"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nothing_in_a_text_reaches_its_neighbours(rig, precision, poison):
    arrays = texts([20, 19, 21, 1, 70, 18])
    attrs = PackedAttention(0.2, 128, precision=precision)
    plan, expected, spoilt = Plan(rig, arrays, attention(attrs, arrays)), dense(attrs, *arrays), np.r_[20:39, 60]
    for position in (0, 1, 2, 5):
        given = [x.copy() for x in arrays]
        given[position][spoilt] = poison
        actual = plan(*given)[: len(expected)]
        assert not np.isfinite(actual[20:39]).any()
        others = [np.delete(x, spoilt, 0) for x in (actual, expected)]
        np.testing.assert_allclose(*others, SLACKS[precision], SLACKS[precision])


@pytest.mark.parametrize("precision", ["highest", "float16"])
def test_hidden_keys(rig, precision):
    arrays = query, key, value, _, _, bias = texts([80, 80, 80, 80, 80])
    bias[:70], key[:70:3], key[1] = -np.inf, np.nan, np.inf  # so a whole tile is hidden before any key is seen
    bias[80:160], query[80], value[81] = -np.inf, np.nan, np.nan
    bias[160:240] = LEAST
    bias[240:310] = LEAST
    bias[320:400:2], bias[321:340:2] = -1e30, -10000
    attrs = PackedAttention(0.2, 128, precision=precision)
    actual, expected = Plan(rig, arrays, attention(attrs, arrays))(*arrays)[:400], dense(attrs, *arrays)
    expected[160:240] = value[160:240].mean(0)
    assert not actual[80:160].any()
    np.testing.assert_allclose(actual, expected, SLACKS[precision], SLACKS[precision], equal_nan=False)


def test_a_key_of_nan_outside_the_window_is_not_seen(rig):
    arrays = texts([12, 10])
    arrays[1][8], attrs = np.nan, PackedAttention(0.2, 32, after=0)
    actual = Plan(rig, arrays, attention(attrs, arrays))(*arrays)[:22]
    assert np.isnan(actual).any((1, 2)).nonzero()[0].tolist() == [8, 9, 10, 11]
    np.testing.assert_allclose(actual, dense(attrs, *arrays), 3e-6, 3e-6)


def test_one_plan_follows_its_boundaries_from_run_to_run(rig):
    """On a card, the later runs replay a graph."""
    arrays, attrs = texts([200], padding=0), PackedAttention(0.2, 200, precision="float16")
    arrays[3:5] = [np.zeros(9, "int32")] * 2
    plan, rng = Plan(rig, arrays, attention(attrs, arrays)), np.random.default_rng(1)
    for _ in range(8):
        arrays[3:5] = [np.sort([0, *rng.integers(0, 201, 8)]).astype("int32")] * 2
        np.testing.assert_allclose(plan(*arrays)[: arrays[3][-1]], dense(attrs, *arrays), 5e-3, 5e-3)


@pytest.mark.parametrize("strides", [(192, 32, 1), (193, 32, 1), (192, 1, 2), (-192, 32, 1)])
def test_operands_are_slices_of_one_value(rig, strides):
    rng, starts = np.random.default_rng(0), boundaries([30, 9])
    merged, first = rng.standard_normal(40 * 193, "float32"), 39 * 192 * (strides[0] < 0)
    views = [View((40, 2, 32), strides, first + offset) for offset in (0, 64, 128)]
    attrs = PackedAttention(0.2, 40, precision="float16")
    entries = [*(("view", view, (0,)) for view in views), ("packed_attention", attrs, (2, 3, 4, 1, 1))]
    sliced = [merged[view.offset + np.tensordot(strides, np.indices(view.shape), 1)] for view in views]
    actual = Plan(rig, [merged, starts], entries)(merged, starts)[:39]
    np.testing.assert_allclose(actual, dense(attrs, *sliced, starts, starts), 5e-3, 5e-3)


@pytest.mark.parametrize(
    ("depth", "precision"), [(32, "float16"), (24, "bfloat16"), (26, "float16"), (7, "float16")]
)
def test_between_narrow_products_a_card_casts_nothing(rig, depth, precision):
    rng, starts, width = np.random.default_rng(0), boundaries([30, 9]), 2 * depth
    shapes = (40, 16), (16, 3 * width), (width, 16)
    x, first, second = (rng.standard_normal(shape, "float32") / 4 for shape in shapes)
    attrs = PackedAttention(0.2, 40, precision=precision)
    entries = [
        ("matmul", Product(precision), (0, 1)),
        *(("view", View((40, 2, depth), (3 * width, depth, 1), n * width), (4,)) for n in range(3)),
        ("packed_attention", attrs, (5, 6, 7, 3, 3)),
        ("view", View.of((40, width)), (8,)),
        ("matmul", Product(precision), (9, 2)),
    ]
    plan, slack = Plan(rig, arrays := [x, first, second, starts], entries), SLACKS[precision] / 4
    mixed = dense(attrs, *(x @ first).reshape(40, 3, 2, depth).swapaxes(0, 1), starts, starts)
    np.testing.assert_allclose(plan(*arrays)[:39], mixed.reshape(39, width) @ second, slack, slack)
    read = {step.value: {x.base for x in step.operands} for step in plan.code.steps}
    assert read[8] == {3, 4} and 8 in read[10]


def test_a_card_starts_one_kernel_whose_blocks_ignore_the_bounds_and_stores_no_scores():
    compiler = Compiler(Traits(True, 2e12, 4e13, 4e13, 3e14, 6e14, True, capability=90))

    def blocks(longest, segments):
        rows, starts = np.broadcast_to(np.float32(0), (16384, 12, 64)), np.zeros(segments + 1, "int32")
        code = compiler.generate(
            whole([rows, starts], ("packed_attention", PackedAttention(1, longest), (0, 0, 0, 1, 1)))
        )
        (step,) = code.steps
        assert code.peak_bytes == rows.nbytes
        return step.attrs.blocks

    assert blocks(512, 512) == blocks(16384, 8192)


def test_long_attention_runs_in_parts_and_can_be_stopped(rig, monkeypatch):
    compiler = rig.device.compiler()
    slow = compiler._replace(traits=compiler.traits._replace(float32_flops=1e8, tf32_flops=1e8))
    arrays, turns, do = texts([3, 300, 40, 0]), [], rig.device.do
    monkeypatch.setattr(rig.device, "do", lambda *given: turns.append(1) or do(*given))
    check(rig, arrays, compiler=slow)
    assert len(turns) > 4

    def out_of_time(job, name, seconds):
        raise Timeout(name)

    monkeypatch.setattr(Job, "check_op_time", out_of_time)
    with pytest.raises(NodeError, match="packed_attention"):
        check(rig, arrays, compiler=slow)


def reduced(rig, kind, x, starts):
    return Plan(rig, [x, starts], [("reduce_segments", SegmentReduction(kind), (0, 1))])(x, starts)


@pytest.mark.parametrize("dtype", sorted(REALS | BOOL))
def test_each_reduction_of_segments(rig, dtype):
    rng, starts = np.random.default_rng(0), boundaries([0, 1, 150, 0, 7, 2, 0])
    if dtype.startswith("float"):
        x = rng.uniform(0.9, 1.1, (163, 36)).astype(dtype) * rng.choice([-1, 1], (163, 36)).astype(dtype)
        x[5, 0], x[153, 1], x[160:] = np.nan, np.inf, np.nan
    else:
        x = rng.integers(0, 256, (163, 36 * np.dtype(dtype).itemsize), "uint8")
        x = x < np.linspace(0, 256, 36) if dtype == "bool" else x.view(dtype) | 1
    wide = "float64" if dtype.startswith("float") else dtype
    for kind, combine in {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}.items():
        parts = [combine.reduce(x[a:b], 0, wide, initial=identity(kind, dtype)) for a, b in pairwise(starts)]
        actual = reduced(rig, kind, x, starts)
        assert actual.dtype == dtype
        if wide == "float64":
            slack = np.finfo(dtype).eps * (1 if dtype == "float16" else 100)
            np.testing.assert_allclose(actual, parts, slack, slack, err_msg=kind)
        else:
            np.testing.assert_array_equal(actual, parts, kind)


@pytest.mark.parametrize(
    ("width", "lengths"), [(1, [100_000, 3]), (3, [5, 8192]), (768, [40]), (5, [2, 0, 0, 1] + [0] * 1020)]
)
def test_sums_of_segments_are_accurate_at_any_size(rig, width, lengths):
    starts = boundaries(lengths)
    x = np.full((starts[-1], width), 0.1, "float32") * np.arange(1, width + 1, dtype="float32")
    np.testing.assert_allclose(reduced(rig, "sum", x, starts), np.outer(lengths, x[0]), 1e-6)


@pytest.mark.parametrize("view", [View((20, 8), (1, 20), 0), View((20, 4), (-8, 1), 156), View((20, 4), (8, 1), 2)])
def test_a_reduction_of_segments_reads_through_strides(rig, view):
    x, starts = np.random.default_rng(0).permutation(160).astype("float32"), boundaries([3, 16])
    entries = [("view", view, (0,)), ("reduce_segments", SegmentReduction("sum"), (2, 1))]
    shown = x[view.offset + np.tensordot(view.strides, np.indices(view.shape), 1)]
    np.testing.assert_array_equal(
        Plan(rig, [x, starts], entries)(x, starts), [shown[:3].sum(0), shown[3:19].sum(0)]
    )
