"""The ops of a decoder's step on every engine, beside attention in float64 and the definition of a draw."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest

from support.rig import Rig
from support.segments import Plan, boundaries, dense, whole
from support.torch_rigs import TORCH_RIGS, torch_rig
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_protocol.ops.rules import Along
from tensorbroker_protocol.ops.segments import PackedAttention
from tensorbroker_protocol.ops.sequences import PAGE_TOKENS, page_of
from tensorbroker_protocol.ops.views import View
from tensorbroker_protocol.sampling import NO_TOKEN, Sampling, draw, keys_of
from tensorbroker_worker.backends.wgpu.kernels import paged_attention

SLACKS = {"highest": 5e-6, "float16": 5e-3, "bfloat16": 4e-2}
rig_of = cache(Rig)


@pytest.fixture(params=[*TORCH_RIGS, "numpy", "wgpu"])
def rig(request, monkeypatch):
    return torch_rig(request.param, monkeypatch) if request.param in TORCH_RIGS else rig_of(request.param)


class Sequence:
    """Its keys and values so far, and the pages that hold them."""

    def __init__(self, keys=None, values=None, pages=()):
        self.keys, self.values, self.pages = keys, values, list(pages)

    def __len__(self):
        return 0 if self.keys is None else len(self.keys)

    def prefix(self, pages):
        return Sequence(self.keys[: pages * PAGE_TOKENS], self.values[: pages * PAGE_TOKENS], self.pages[:pages])

    def extend(self, keys, values, free):
        self.keys, self.values = (np.r_[self.keys, keys], np.r_[self.values, values]) if self else (keys, values)
        while len(self.pages) * PAGE_TOKENS < len(self):
            self.pages.append(free.pop())


class Layer:
    """One paged attention and its cache. Pages are given out of order, and those of a short test start as NaN."""

    def __init__(self, rig, pages=40, heads=4, groups=2, depth=16, width=16, **attrs):
        self.rig, self.generator, self.plans = rig, np.random.default_rng(0), {}
        self.attrs = PackedAttention(**{"scale": depth**-0.5, "longest": 256, "after": 0, **attrs})
        self.shapes = [(heads, depth), (groups, depth), (groups, width)]
        self.page = page_of(*(Spec("float32", (1, *shape)) for shape in self.shapes[1:]))
        self.cache = rig.backend.kv_cache(self.page, self.attrs.precision)
        self.resize(pages)
        self.free = list(range(pages))
        if pages <= 64:
            self.run([(Sequence(), pages * PAGE_TOKENS)], spoiled=0)
        self.free = self.generator.permutation(pages).tolist()

    def resize(self, pages):
        self.rig.lanes.complete(self.cache.resize(pages))

    def run(self, step, spoiled=None, tokens=None):
        """`step` has sequences and their counts of new tokens. All that is new in number `spoiled` is NaN."""
        starts = boundaries([count for _, count in step])
        tokens = tokens or 1 << int(starts[-1] - 1).bit_length()
        slots, new = min(tokens, 256), [np.full((tokens, *shape), np.nan, "float32") for shape in self.shapes]
        pasts, firsts, pages = np.zeros(slots, "int32"), np.zeros(slots, "int32"), []
        for number, (sequence, count) in enumerate(step):
            rows = slice(starts[number], starts[number + 1])
            for x in new if number != spoiled else ():
                x[rows] = self.generator.standard_normal(x[rows].shape)
            if count:
                pasts[number], firsts[number] = len(sequence), len(pages)
                sequence.extend(new[1][rows], new[2][rows], self.free)
                pages += sequence.pages
        table = np.r_[np.pad(starts, (0, slots - len(step)), "edge"), pasts, firsts, pages].astype("int32")
        if self.rig.device is None:
            table = np.pad(table, (0, 2**14 - table.size))
        if tokens not in self.plans:
            cuts = boundaries([slots + 1, slots, slots, 2**14 - 3 * slots - 1]).tolist()
            views = [("view", View((end - start,), (1,), start), (4,)) for start, end in pairwise(cuts)]
            attention = ("paged_attention", self.attrs, (0, 1, 2, 3, 5, 6, 7, 8))
            specs = [*new, self.page, Spec("int32", (2**14,))]
            self.plans[tokens] = Plan(self.rig, specs, *views, attention, steady=[3])
        result = self.plans[tokens](*new, self.cache.operand, table)
        return [(new[0][a:b], result[a:b]) for a, b in pairwise(starts)]

    def check(self, *step, spoiled=None, tokens=None):
        slack = SLACKS[self.attrs.precision]
        for number, ((sequence, count), (query, actual)) in enumerate(zip(step, self.run(step, spoiled, tokens))):
            if count and number != spoiled:
                bounds = boundaries([count]), boundaries([len(sequence)])
                expected = dense(self.attrs, query, sequence.keys, sequence.values, *bounds)
                np.testing.assert_allclose(actual, expected, slack, slack, equal_nan=False)

    def check_conversation(self):
        """Prompts, then a step that mixes chunks with single tokens, then single tokens across a page's end."""
        a, b, c, d = (Sequence() for _ in range(4))
        self.check((a, 70), (b, 1), (c, 14))
        self.check((a, 1), (Sequence(), 0), (b, 37), (c, 1), (d, 50))
        for _ in range(2):
            self.check((c, 1), (a, 1), (d, 1))


@pytest.mark.parametrize("precision", SLACKS)
def test_chunks_and_single_tokens_see_their_own_pasts(rig, precision):
    Layer(rig, precision=precision).check_conversation()


@pytest.mark.parametrize("attrs", [{"before": 0}, {"before": 20}, {"cap": 1.5}], ids=str)
def test_windows_and_soft_caps(rig, attrs):
    Layer(rig, **attrs).check_conversation()


@pytest.mark.parametrize(
    ("heads", "groups", "depth", "width"), [(14, 2, 64, 64), (3, 3, 6, 10), (2, 1, 128, 80), (40, 1, 8, 8)]
)
def test_grouped_heads_of_any_depth_and_width(rig, heads, groups, depth, width):
    Layer(rig, 20, heads, groups, depth, width).check_conversation()


def test_one_token_at_a_time_from_nothing(rig):
    layer, sequence = Layer(rig), Sequence()
    for _ in range(PAGE_TOKENS + 2):
        layer.check((sequence, 1))


def test_sequences_share_the_full_pages_of_a_prefix(rig):
    layer, first = Layer(rig), Sequence()
    layer.check((first, 40))
    second, third = first.prefix(2), first.prefix(1)
    layer.check((second, 30), (first, 1), (third, 1))
    layer.check((first, 1), (second, 1), (third, 1))


def test_nan_in_a_neighbour_or_in_padding_reaches_no_sequence(rig):
    layer, (a, b, c) = Layer(rig), (Sequence() for _ in range(3))
    layer.free.sort(reverse=True)  # so that the page which padding's zeros name is in use
    layer.check((a, 21), (b, 6), (c, 19), spoiled=1)
    layer.check((a, 1), (b, 1), (c, 1), spoiled=1, tokens=64)
    layer.check((a, 1), (b, 1), (c, 1), spoiled=1)


def test_many_sequences_in_one_step(rig):
    layer, sequences = Layer(rig, 600), [Sequence() for _ in range(256)]
    layer.check(
        *((sequence, 1 + number % 7 + 20 * (number % 50 == 0)) for number, sequence in enumerate(sequences))
    )
    layer.check(*((sequence, 1) for sequence in sequences))


def test_a_context_far_longer_than_the_typical_one(rig):
    layer, long, short = Layer(rig, 520, 2, 1, 8, 8, longest=16), Sequence(), Sequence()
    attrs, layer.attrs = layer.attrs, layer.attrs._replace(before=0)  # which only makes the filling quick
    for _ in range(4):
        layer.run([(long, 2048)])
    layer.attrs = attrs
    layer.check((short, 3), (long, 40))
    layer.check((long, 1), (short, 1))
    layer.check((long, 1))


def test_wgpu_with_as_many_splits_as_on_a_card(monkeypatch):
    monkeypatch.setattr(paged_attention, "_SOFTWARE_BUSY_GROUPS", paged_attention._BUSY_GROUPS)
    layer, sequence = Layer(rig_of("wgpu"), 120, before=1500), Sequence()
    layer.check_conversation()
    layer.run([(sequence, 1600)])
    layer.check((sequence, 1))


def test_wgpu_refuses_what_its_kernels_cannot_do():
    def reason(tokens, heads, depth):
        shapes = [(tokens, heads, depth), (tokens, 1, depth), (tokens, 1, depth), (PAGE_TOKENS, 1, 2 * depth)]
        specs = [*(Spec("float32", shape) for shape in shapes), Spec("int32", (2,)), Spec("int32", (1,))]
        layer = whole(specs, ("paged_attention", PackedAttention(1, 1, after=0), (0, 1, 2, 3, 4, 5, 5, 5)))
        return device.compiler().obstacle(layer.graph, 6, False).reason

    device = rig_of("wgpu").device
    assert "no attention kernel" in reason(1, 1, 516)
    assert "partial sums" in reason(device.traits.max_binding // 2**12, 12, 64)
    with pytest.raises(Unsupported, match="float64"):
        device.kv_cache(Spec("float64", (PAGE_TOKENS, 1, 8)), "highest")


def rotated(entries, x, shape, form):
    """Appends rotary positions of node `x`, with the angles' cosines and sines in nodes 5 and 6, of 7 inputs."""

    def add(op, attrs, *operands):
        entries.append((op, attrs, operands))
        return len(entries) + 6

    dense_view, half = View.of(shape), shape[2] // 2
    if form == "pairs":
        pairs = View.of((*shape[:2], half, 2))
        turned = add("view", dense_view, add("view", pairs._replace(strides=(*pairs.strides[:3], -1), offset=1), x))
    else:
        first, second = (add("view", dense_view.sliced(2, start, half), x) for start in (0, half))
        turned = add("concat", Along(2), add("negative", (), second), first)
    return add("add", (), add("multiply", (), x, 5), add("multiply", (), turned, 6))


@pytest.mark.parametrize("form", ["halves", "pairs"])
def test_rotary_positions_before_attention_which_cost_wgpu_no_kernel(rig, form):
    layer, generator, entries = Layer(rig), np.random.default_rng(1), []
    query, key, value = (generator.standard_normal((32, *shape), "float32") for shape in layer.shapes)
    cosines, sines = generator.standard_normal((2, 32, 1, 16), "float32")
    table = np.array([0, 32, 0, 0, 3, 1], "int32")
    turned = [rotated(entries, number, x.shape, form) for number, x in enumerate((query, key))]
    columns = range(len(entries) + 7, len(entries) + 11)
    entries += [("view", View((size,), (1,), start), (4,)) for start, size in ((0, 2), (2, 1), (3, 1), (4, 2))]
    entries.append(("paged_attention", layer.attrs, (*turned, 2, 3, *columns)))
    plan = Plan(rig, [query, key, value, layer.page, table, cosines, sines], *entries, steady=[3])
    actual = plan(query, key, value, layer.cache.operand, table, cosines, sines)
    query, key = (
        x * cosines
        + (x[..., np.arange(16) ^ 1] if form == "pairs" else np.r_["2", -x[..., 8:], x[..., :8]]) * sines
        for x in (query, key)
    )
    np.testing.assert_allclose(actual, dense(layer.attrs, query, key, value, table[:2], table[:2]), atol=2e-5)
    if rig.backend.capabilities.engine == "wgpu":
        assert sum(not dispatch.continues for dispatch in plan.code.dispatches) == 3


def test_a_window_that_begins_within_a_page_of_a_long_past(rig):
    layer, long = Layer(rig, 80, 2, 1, 8, 8, before=333, precision="float16"), Sequence()
    layer.run([(long, 700)])
    for count in (1, 3):
        layer.check((long, count))


def test_resizing_keeps_the_first_pages(rig):
    layer, sequence = Layer(rig, 3), Sequence()
    layer.check((sequence, 40))
    layer.resize(9)
    layer.free = [8, 7, 6, 5, 4, 3]
    layer.check((sequence, 20))
    layer.resize(4)
    layer.check((sequence, 1))
    layer.resize(0)
    layer.resize(2)
    layer.free = [0, 1]
    layer.check((Sequence(), 20))


def test_an_empty_cache_holds_no_memory(rig):
    def used():
        return rig.device.usage().used_bytes if rig.device else kv.operand.nbytes

    kv = rig.backend.kv_cache(Spec("float32", (PAGE_TOKENS, 2, 128)), "highest")
    before = used()
    rig.lanes.complete(kv.resize(64))
    assert used() - before >= 64 * kv.page_bytes > 0
    rig.lanes.complete(kv.resize(0))
    assert used() == before


@pytest.mark.parametrize(("dtype", "shape"), [("float32", (6,)), ("float32", (16,)), ("int32", ())])
def test_store_writes_the_first_rows_for_another_graph_to_read(rig, dtype, shape):
    start, spec = np.full((8, *shape), 7, dtype), Spec(dtype, (8, *shape))
    state = rig.lanes.complete(rig.device.upload(spec, start)) if rig.device else start.copy()
    value = np.arange(3 * spec.size // 8, dtype=dtype).reshape(3, *shape)
    entries = [("negative", (), (1,)), ("store", (), (0, 2)), ("add", (), (3, 3))]
    write, read = Plan(rig, [spec, value], *entries), Plan(rig, [spec], ("positive", (), (0,)))
    for given in (value, value + 1):
        np.testing.assert_array_equal(write(state, given), -2 * given)
        np.testing.assert_array_equal(read(state), np.r_[-given, start[3:]])
    entries = [("store", (), (0, 1))]
    np.testing.assert_array_equal(Plan(rig, [spec, start], *entries)(state, start), start)
    np.testing.assert_array_equal(read(state), start)


OPTIONS = [
    {},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 2, "top_p": 0.3},
    {"temperature": 1, "top_p": 1e-9},
    {"temperature": 1.5, "top_k": 1},
    {"temperature": 3, "top_k": 5},
    {"temperature": 1, "top_k": 10**6},
    {"temperature": 2, "min_p": 0.3},
    {"temperature": 1, "min_p": 1},
    {"temperature": 4, "top_k": 40, "top_p": 0.77, "min_p": 0.05},
    {"temperature": 1e-35, "top_p": 0.9},
    {"temperature": 1e30, "top_k": 9, "top_p": 0.6},
]


def check_draws(rig, logits, options=OPTIONS):
    """Each row with each of the options."""
    logits = np.repeat(np.asarray(logits, "float32"), len(options), axis=0)
    filters = np.array([Sampling(**one).filters() for one in options] * (len(logits) // len(options)))
    operands = logits, filters, keys_of(range(len(logits)), range(len(logits)))
    tokens = Plan(rig, operands, ("sample", (), (0, 1, 2)))(*operands)
    np.testing.assert_array_equal(tokens, np.array([*map(draw, *operands)], "int32"), strict=True)
    return tokens


@pytest.mark.parametrize(("rows", "vocabulary"), [(1, 1), (8, 7), (8, 1000), (1, 50257), (1, 151936)])
def test_a_sampled_token_is_the_one_that_draw_defines(rig, rows, vocabulary):
    check_draws(rig, 3 * np.random.default_rng(0).standard_normal((rows, vocabulary)))


def test_ties_go_to_the_lower_id(rig):
    logits = np.random.default_rng(0).integers(-3, 1, (8, 1000)).astype("float32")
    logits[:4, ::2] *= np.where(logits[:4, ::2], 1, -1)  # the two zeros tie
    logits[7] = 2.5
    assert check_draws(rig, logits)[-len(OPTIONS)] == 0


def test_minus_infinity_bars_a_token(rig):
    logits = np.random.default_rng(0).standard_normal((8, 1000))
    logits[:, :990], logits[0, :999], logits[1, :995] = -np.inf, -np.inf, np.finfo("float32").min
    assert check_draws(rig, logits, OPTIONS[:-1]).min() >= 990


def test_nan_or_an_infinite_largest_logit_gives_no_token_in_that_row_alone(rig):
    logits = np.random.default_rng(0).standard_normal((8, 1000))
    logits[0, 999], logits[2, 3], logits[4], logits[6, 500] = np.nan, np.inf, -np.inf, -np.nan
    tokens = check_draws(rig, logits).reshape(8, -1)
    assert (tokens[::2] == NO_TOKEN).all() and (tokens[1::2] >= 0).all()
