"""The ops on packed tokens, on wgpu and in NumPy, beside dense references in float64."""

import tracemalloc
from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from support.arrays import DEVICE_DTYPES, sample
from support.rig import Rig
from support.segments import Plan, boundaries, dense, whole
from tensorbroker_protocol.ops.dtypes import identity
from tensorbroker_protocol.ops.layers import Attention
from tensorbroker_protocol.ops.segments import PackedAttention, SegmentReduction
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.numpy import segments
from tensorbroker_worker.backends.numpy.program import HostProgram
from tensorbroker_worker.backends.wgpu.kernels import attention

LEAST = np.finfo("float32").min
rig_of = cache(Rig)


@pytest.fixture(params=["wgpu", "numpy"])
def rig(request):
    return rig_of(request.param)


def run(rig, arrays, *entries):
    return Plan(rig, arrays, *entries)(*arrays)


def texts(lengths, key_lengths=None, heads=2, groups=2, depth=8, width=8):
    """Queries, keys, values and both boundaries. The padding holds NaN."""
    generator, starts = np.random.default_rng(0), [boundaries(lengths), boundaries(key_lengths or lengths)]
    shapes = [(starts[0][-1], heads, depth), (starts[1][-1], groups, depth), (starts[1][-1], groups, width)]
    values = [generator.standard_normal(shape, "float32") for shape in shapes]
    return [np.pad(x, ((0, 5), (0, 0), (0, 0)), constant_values=np.nan) for x in values] + starts


def attend(rig, attrs, operands):
    return run(rig, operands, ("packed_attention", attrs, tuple(range(len(operands)))))[: operands[3][-1]]


def check_attention(rig, operands, **window):
    attrs = PackedAttention(0.3, len(operands[0]) + len(operands[1]), **window)
    np.testing.assert_allclose(attend(rig, attrs, operands), dense(attrs, *operands), rtol=2e-5, atol=3e-6)


@pytest.fixture(params=["few queries", "many queries", "no tiles", "long texts", "numpy"])
def attender(request, monkeypatch, long):
    """Each way in which wgpu divides the work, some of which only much larger texts would take."""
    if request.param == "many queries":
        monkeypatch.setattr(attention, "_BUSY_THREADS", 1)
    if request.param == "no tiles":
        monkeypatch.setattr(attention, "_MAX_TILED_KEYS", 0)
    if request.param == "long texts":
        if not (long or "own_text" in request.node.name or "reaches_another" in request.node.name):
            pytest.skip("--long runs it")
        monkeypatch.setattr(attention, "_TILED_LENGTH", 0)
        monkeypatch.setattr(attention, "_TILED_QUERIES", 0)
    return rig_of("numpy" if request.param == "numpy" else "wgpu")


WINDOWS = [{}, {"after": 0}, {"before": 5, "after": 0}, {"before": 3, "after": 7}, {"before": 0, "after": 0}]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_a_query_sees_its_window_of_its_own_text(attender, window):
    check_attention(attender, texts([0, 24, 1, 0, 0, 150, 3, 64, 0, 0]), **window)


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_queries_take_the_last_places_among_more_keys_or_fewer(attender, window):
    check_attention(attender, texts([1, 0, 40, 9, 4, 1], [70, 6, 140, 2, 0, 1]), **window)
    check_attention(attender, texts([1, 0, 40, 150, 4, 1], [70, 6, 50, 2, 0, 1]), **window)


@pytest.mark.parametrize(("heads", "groups", "depth", "width"), [(6, 2, 26, 26), (3, 1, 3, 80), (1, 1, 128, 1)])
def test_grouped_heads_of_any_depth_and_width(attender, heads, groups, depth, width):
    check_attention(attender, texts([30, 2, 41], None, heads, groups, depth, width))


def test_scores_are_capped_before_the_bias_is_added(attender):
    operands = texts([30, 2, 41])
    check_attention(attender, [*operands, np.linspace(-4, 4, len(operands[1]), dtype="float32")], cap=0.8)


@pytest.mark.parametrize("lengths", [[1], [7], [2] * 5 + [0] * 1019], ids=len)
def test_a_lone_text_and_many_empty_ones(rig, lengths):
    check_attention(rig, texts(lengths))


def test_one_long_text_among_short_ones(rig):
    check_attention(rig, texts([3, 130, 5], [3, 8192, 5], heads=1, groups=1))
    check_attention(rig, texts([3, 8192, 5], heads=1, groups=1), before=20, after=20)


def test_a_query_with_more_keys_than_one_loop_may_visit(rig):
    check_attention(rig, texts([2, 1], [3, 300_000], heads=1, groups=1))


def test_bias_is_added_and_minus_infinity_hides_a_key_whatever_its_score(attender):
    operands = texts([30, 6, 50])
    bias = np.random.default_rng(1).standard_normal(len(operands[1]), "float32")
    bias[[0, 7, 29, *range(30, 36), 85]] = -np.inf
    bias[[3, 40, 41]] = -10000, -1e30, LEAST
    bias[86:] = operands[1][7] = operands[1][31] = np.nan
    check_attention(attender, [*operands, bias])
    assert not attend(attender, PackedAttention(1, 50), [*operands, bias])[30:36].any()


def test_the_least_bias_on_every_key_swallows_the_scores(attender):
    operands = texts([30, 45])
    bias = np.where(np.arange(80) < 30, 0, LEAST).astype("float32")
    result = attend(attender, PackedAttention(1, 45), [*operands, bias])
    np.testing.assert_allclose(result[30:], np.broadcast_to(operands[2][30:75].mean(0), (45, 2, 8)), atol=1e-6)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_nothing_in_one_text_reaches_another(attender, poison):
    operands = texts([21, 6, 42, 1, 9])
    operands.append(np.ones(len(operands[1]), "float32"))
    attrs, spoiled = PackedAttention(0.3, 42), np.r_[21:27, 69]
    expected = attend(attender, attrs, operands)
    for x in (*operands[:3], operands[5]):
        x[spoiled] = x[79:] = poison
    np.testing.assert_array_equal(
        *(np.delete(x, spoiled, 0) for x in (attend(attender, attrs, operands), expected))
    )


@pytest.mark.parametrize(("causal", "mask"), [(False, "bool"), (True, "float32")])
def test_a_batch_of_long_texts_is_scored_in_tiles(monkeypatch, causal, mask):
    monkeypatch.setattr(attention, "_TILED_QUERIES", 0)
    generator = np.random.default_rng(0)
    query, key, value = (generator.standard_normal((2, *x), "float32") for x in [(131, 10), (70, 10), (70, 37)])
    shown = generator.random((131, 70)) < 0.7
    shown[:, 0] = True
    bias = np.where(shown, generator.standard_normal(shown.shape) * (mask == "float32"), -np.inf)
    arrays = [query, key, value, shown if mask == "bool" else bias.astype("float32")]
    plan = Plan(rig_of("wgpu"), arrays, ("attention", Attention(0.3, causal), tuple(range(len(arrays)))))
    weights = np.exp(query @ key.mT.astype("float64") * 0.3 + bias) * (np.tri(131, 70) if causal else 1)
    np.testing.assert_allclose(plan(*arrays), weights / weights.sum(-1, keepdims=True) @ value, atol=3e-6)
    assert "rows_at" in plan.code.dispatches[0].code


def test_attention_reads_slices_of_one_merged_product(rig):
    *parts, starts, _ = texts([30, 11])
    merged, attrs = np.stack(parts, axis=1), PackedAttention(0.3, 30)
    views = [("view", View(parts[0].shape, (48, 8, 1), 16 * n), (0,)) for n in range(3)]
    result = run(rig, [merged, starts], *views, ("packed_attention", attrs, (2, 3, 4, 1, 1)))
    np.testing.assert_allclose(result[:41], dense(attrs, *parts, starts, starts), atol=3e-6)


def test_wgpu_takes_one_kernel_whose_size_ignores_the_bounds():
    def dispatch(longest, empty):
        operands = texts([24] * 40 + [0] * empty)
        subgraph = whole(operands, ("packed_attention", PackedAttention(1, longest), (0, 1, 2, 3, 4)))
        code = rig_of("wgpu").device.compiler().generate(subgraph)
        assert sum(not one.continues for one in code.dispatches) == 1 and len(code.scratch_bytes) == 1
        return code.dispatches[-1].code, code.dispatches[-1].words[-1]

    assert dispatch(512, 0) == dispatch(965, 1000)


def test_wgpu_leaves_to_the_host_what_its_kernels_cannot_do():
    compiler, starts = rig_of("wgpu").device.compiler(), boundaries([1])
    deep = whole(texts([1], depth=260), ("packed_attention", PackedAttention(1, 1), (0, 1, 2, 3, 4)))
    rows = np.broadcast_to(np.float32(0), (2**24, 1))
    long = whole([rows, starts], ("reduce_segments", SegmentReduction("sum"), (0, 1)))
    assert "attention kernel" in compiler.obstacle(deep.graph, 5, False).reason
    assert "tokens" in compiler.obstacle(long.graph, 2, False).reason


@pytest.mark.parametrize("window", [{}, {"after": 0}], ids=str)
def test_numpy_pauses_in_a_long_text_and_stays_within_the_memory_it_declares(window):
    operands, attrs = texts([2000]), PackedAttention(1, 2005, **window)
    declared = HostProgram(whole(operands, ("packed_attention", attrs, (0, 1, 2, 3, 4)))).peak_bytes
    tracemalloc.start()
    try:
        pauses = sum(1 for _ in segments.Attention(attrs).pieces(*operands))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert pauses >= 10
    assert peak <= declared < 2 * 2000 * 2000 * 4 / 4


def reduced(rig, kind, x, lengths):
    return run(rig, [x, boundaries(lengths)], ("reduce_segments", SegmentReduction(kind), (0, 1)))


def check_reduction(rig, kind, x, lengths):
    start = np.array(identity(kind, x.dtype.name), x.dtype)
    combine = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}[kind]
    expected = [combine.reduce(x[a:b], 0, x.dtype, initial=start) for a, b in pairwise(boundaries(lengths))]
    np.testing.assert_array_equal(reduced(rig, kind, x, lengths), np.array(expected), strict=True)


@pytest.mark.parametrize("kind", ["sum", "prod", "max", "min"])
@pytest.mark.parametrize("dtype", DEVICE_DTYPES)
def test_segments_of_each_dtype_are_reduced(rig, dtype, kind):
    check_reduction(rig, kind, sample((20, 3), dtype), [0, 5, 1, 0, 4, 3, 0])


@pytest.mark.parametrize("width", [1, 768])
@pytest.mark.parametrize("lengths", [[2000], [24, 0, 700, 1, 9] + [0] * 1019], ids=len)
def test_one_long_segment_or_many_empty_ones(rig, lengths, width):
    x = sample((2048, width))
    x[sum(lengths) :] = x[24, 0] = np.nan
    check_reduction(rig, "sum", x, lengths)
    check_reduction(rig, "max", x, lengths)


@pytest.mark.parametrize("empty", [0, 1000])
def test_a_long_sum_is_accurate(rig, empty):
    x = np.full((300_000, 4), 0.1, "float32")
    total = reduced(rig, "sum", x, [len(x)] + [0] * empty)[0]
    np.testing.assert_allclose(total, x.sum(0, "float64"), rtol=1e-6)


def test_arithmetic_before_and_after_a_reduction_of_segments(rig):
    x, mask, counts = sample((40, 8)), sample((40, 1), seed=1), np.array([[2], [4]], "float32")
    entries = [
        ("multiply", (), (0, 1)),
        ("reduce_segments", SegmentReduction("sum"), (4, 3)),
        ("divide", (), (5, 2)),
    ]
    expected = np.array([(x * mask)[:30].sum(0) / 2, (x * mask)[30:37].sum(0) / 4])
    np.testing.assert_array_equal(run(rig, [x, mask, counts, boundaries([30, 7])], *entries), expected)
