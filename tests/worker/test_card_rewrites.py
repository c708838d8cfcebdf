"""The kernels that a network's layers come to on a card: on a real one if there is one, and else on the CPU."""

from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special

import tensorbroker as tb
from support.rig import Rig
from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker import selftest
from tensorbroker_worker.scheduling.memory import Value

torch = pytest.importorskip("torch")
TOKENS, WIDTH, HEADS = 20, 32, 2
SLACK = {"highest": 2e-5, "tf32": 0.01, "float16": 0.01, "bfloat16": 0.1}


def seeded(*shapes, scale=0.2):
    rng = np.random.default_rng(0)
    return [(scale * rng.standard_normal(shape)).astype("float32") for shape in shapes]


def _norm(x, centred=True):
    x = x - x.mean(-1, keepdims=True) * centred
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def _gelu(x, tanh=False):
    return (
        x
        / 2
        * (1 + (np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)) if tanh else scipy.special.erf(x / 2**0.5)))
    )


NUMPY = SimpleNamespace(
    xp=np,
    norm=_norm,
    softmax=lambda x: scipy.special.softmax(x, -1),
    gelu=_gelu,
    attention=lambda q, k, v: scipy.special.softmax(q @ k.mT / q.shape[-1] ** 0.5, -1) @ v,
)
OURS = SimpleNamespace(
    xp=tb,
    norm=lambda x, centred=True: (tb.nn.layer_norm if centred else tb.nn.rms_norm)(x, eps=1e-5),
    gelu=lambda x, tanh=False: tb.nn.gelu(x, approximate="tanh" if tanh else "none"),
    softmax=tb.nn.softmax,
    attention=tb.nn.attention,
)
(X,) = seeded((TOKENS, WIDTH), scale=1)


class Card:
    def __init__(self, rig, monkeypatch):
        self.rig, self.code, build = rig, None, rig.device.build

        async def noted(job, code):
            self.code = code
            return await build(job, code)

        monkeypatch.setattr(rig.device, "build", noted)

    def run(self, function, x, weights, precision):
        """The function takes a namespace, x, and weights of other shapes than x's."""
        call = tb.compile(lambda *given: function(OURS, *given), precision=precision)(x, *weights)._node.payload
        arrays = [node.payload.array for node in call.inputs]
        self.values = [
            Value(Spec(a.dtype.name, a.shape), a, digest=None if a.shape == x.shape else str(number))
            for number, a in enumerate(arrays)
        ]
        bench, scalars = selftest.Bench(self.rig.memory, self.rig.lanes), call.program.scalars + call.scalars
        return self.rig.lanes.complete(bench.compute(call.program.structure, self.values, scalars))

    def kernels(self, function, x, weights, precision, slack=None):
        """Their names, once the result has been checked."""
        expected = function(NUMPY, *[array.astype("float64") for array in (x, *weights)])
        slack = slack or SLACK[precision]
        np.testing.assert_allclose(self.run(function, x, weights, precision), expected, slack, slack)
        return [step.attrs.name if step.op == "fused" else step.op for step in self.code.steps]


@pytest.fixture
def card(cpu, monkeypatch):
    if not torch.cuda.is_available():
        import_module("support.card_on_cpu").install(monkeypatch)
    return Card(Rig("torch", adapters=torch.cuda.is_available()), monkeypatch)


def in_heads(n, x):
    return n.xp.permute_dims(x.reshape(TOKENS, HEADS, -1), (1, 0, 2))


def mixed(n, q, k, v):
    return n.xp.permute_dims(n.attention(q, k, v), (1, 0, 2)).reshape(TOKENS, WIDTH)


SQUARE, ROW = (WIDTH, WIDTH), (WIDTH,)
ENCODER = seeded(*[SQUARE] * 4, (WIDTH, 64), (WIDTH, 64), *[ROW] * 4, (64,))


def encoder(n, x, wq, wk, wv, wo, up, down, bq, bv, bo, gain, b_up, tanh=False):
    """Its keys have no bias, and two of its weights are stored the other way round."""
    x = n.norm(x)
    q, k, v = (in_heads(n, y) for y in (x @ wq + bq, x @ wk.T, bv + x @ wv))
    x = n.norm(x + (mixed(n, q, k, v) @ wo + bo)) * gain
    return n.norm(n.gelu(x @ up + b_up, tanh) @ down.T + x)


@pytest.mark.parametrize(
    ("precision", "tanh", "has_epilogue"),
    [
        ("highest", True, False),
        ("tf32", False, False),
        ("float16", False, False),
        ("float16", True, True),
        ("bfloat16", False, True),
    ],
)
def test_an_encoders_layer_takes_seven_kernels_and_one_for_each_epilogue_that_does_not_fit(
    card, precision, tanh, has_epilogue
):
    kernels = card.kernels(lambda *given: encoder(*given, tanh), X, ENCODER, precision)
    gelu = [] if has_epilogue else ["elementwise"]
    # A program makes its texts' boundaries once, for all layers.
    attention = ["attention"] if "16" in precision else ["add", "iota", "packed_attention"]
    assert kernels[1:] == [
        "matmul",
        *attention,
        "matmul",
        "normalise",
        "matmul",
        *gelu,
        "matmul",
        "normalise",
    ]


def test_joined_weights_have_no_narrow_copies_of_their_own_and_go_with_any_of_them(card):
    card.run(encoder, X, ENCODER, "float16")
    forms, matrices = card.rig.device.forms, sum(w.size for w in ENCODER if w.ndim == 2)
    assert forms.size == 2 * (matrices + 3 * WIDTH)
    (keys,) = [value for value in card.values if np.array_equal(value.host, ENCODER[1])]
    card.rig.memory.discard(keys)
    assert forms.size == 2 * (matrices - 3 * WIDTH**2 + 3 * WIDTH)
    forms.clear()
    assert forms.size == 0


def test_a_residual_that_is_a_narrow_factor_anyway_is_stored_only_narrow(card):
    card.run(encoder, X, ENCODER, "float16")
    norms = [step for step in card.code.steps if step.op == "fused" and step.attrs.name == "normalise"]
    assert [(step.spec.dtype, step.extras) for step in norms] == [("float16", ()), ("float16", ()), ("float32", ())]


def test_a_gated_layer_with_rotary_positions_and_norms_in_front_takes_nine_kernels(card):
    def layer(n, x, wq, wk, wv, wo, gate, up, down, cos, sin):
        def turned(y):
            return y * cos + n.xp.concat([-y[..., 8:], y[..., :8]], axis=-1) * sin

        h = n.norm(x := x * 2, False)
        q, k, v = (in_heads(n, h @ w) for w in (wq, wk, wv))
        h = n.norm(x := x + mixed(n, turned(q), turned(k), v) @ wo, False)
        return x + (n.gelu(h @ gate) * (h @ up)) @ down

    weights = seeded(*[SQUARE] * 4, (WIDTH, 48), (WIDTH, 48), (48, WIDTH), (TOKENS, 16), (TOKENS, 16))
    for precision in ("highest", "float16"):
        kernels = card.kernels(layer, X, weights, precision)
        # The next layer's norm would take over the last sum, and all layers share the texts' boundaries.
        boundaries = kernels.count("packed_attention")
        assert (kernels.count("matmul"), kernels.count("iota"), len(kernels)) == (4, boundaries, 9 + 1 + boundaries)


def test_biases_before_rotary_positions_join_their_product(card):
    def layer(n, x, wq, wk, wv, wo, bq, bk, cos):
        def turned(y):
            return y * cos + n.xp.concat([-y[..., 8:], y[..., :8]], axis=-1) * cos

        q, k, v = (in_heads(n, y) for y in (x @ wq + bq, x @ wk + bk, x @ wv))
        return mixed(n, turned(q), turned(k), v) @ wo

    weights = seeded(*[SQUARE] * 4, ROW, ROW, (TOKENS, 16))
    kernels = card.kernels(layer, X, weights, "float16")
    assert kernels[1:] == ["matmul", "elementwise | elementwise", "attention", "matmul"]


def test_a_weight_plus_a_number_is_worked_out_where_it_is_read(card):
    assert card.kernels(lambda n, x, gain: n.norm(x) * (1 + gain), X, seeded(ROW), "highest") == ["normalise"]


def test_rows_that_are_transposed_and_flattened_for_a_product_are_not_copied(card):
    def function(n, x, w, b):
        rows = n.xp.permute_dims(n.xp.exp(x).reshape(4, 5, 2, 16), (1, 0, 2, 3)).reshape(TOKENS, WIDTH)
        return n.xp.permute_dims((rows @ w + b).reshape(5, 4, WIDTH), (1, 0, 2)) * 2

    assert card.kernels(function, X, seeded(SQUARE, ROW), "highest") == ["exp", "matmul", "elementwise"]


@pytest.mark.parametrize("side", ["left", "right"])
def test_indices_are_counted_and_stacked_in_the_kernels_that_use_them(card, side):
    def function(n, x, w, starts):
        places = n.xp.arange(TOKENS, dtype="int64")
        texts = n.xp.searchsorted(starts.astype("int64")[::2], places, side=side)
        pairs = n.xp.stack([texts, places[::-1]], axis=-1)
        return x @ w + (pairs[:, :1] * 100 + pairs[:, 1:]).astype("float32")

    weights = [*seeded(SQUARE), np.repeat([0, 3, 3, 11, 19], 2)]
    assert card.kernels(function, X, weights, "highest") == ["search", "matmul", "elementwise"]


def test_a_value_with_several_readers_is_stored_by_the_first_of_their_kernels(card):
    def function(n, x, w):
        return n.xp.sin(y := x * 3 + 1) @ w + y

    assert card.kernels(function, X, seeded(SQUARE), "highest") == ["elementwise", "matmul", "add"]


@pytest.mark.parametrize(
    "function",
    [
        lambda n, x, w, b: n.norm(n.norm(x) + n.norm(x) @ (w * 2e4)),
        lambda n, x, w, b: n.norm(x * 1e5 + x @ w),
        lambda n, x, w, b: ((x @ w + b * 1e6) * 1e-5) @ w,
        lambda n, x, w, b: n.gelu(x @ w + n.xp.minimum(b, 0) * 1e9, True) @ w,
    ],
    ids=["a branch", "a residual", "a bias", "a bias that shuts a GELU"],
)
def test_what_no_product_rounds_may_be_beyond_float16(card, function):
    card.kernels(function, X, seeded(SQUARE, ROW, scale=0.5), "float16", 0.03)


@pytest.mark.parametrize("precision", ["tf32", "float16", "bfloat16"])
def test_rotary_angles_from_a_product_of_depth_one_are_not_rounded(card, precision):
    positions, frequencies = (
        np.arange(4090, 4100, dtype="float32")[None, None],
        0.7 ** np.arange(8, dtype="float32"),
    )
    card.kernels(lambda n, x, w: n.xp.cos(w[:, None] @ x), positions, [frequencies], precision, 1e-3)


def test_a_sibling_that_leads_to_a_sum_is_not_rounded_for_the_sake_of_another(card):
    def function(n, x, large, small):
        return x @ large + n.gelu(x @ small) @ small

    weights = [np.full(SQUARE, 2.0**14, "float32"), *seeded(SQUARE)]
    assert card.kernels(function, np.round(X * 4), weights, "float16").count("matmul") == 2


def test_weights_are_not_copied_for_a_join_where_memory_is_short(card):
    def function(n, x, first, second):
        return (x @ first) * (x @ second)

    weights = seeded(SQUARE, SQUARE)
    assert card.kernels(function, X, weights, "highest").count("matmul") == 1
    card.rig.device.traits = card.rig.device.traits._replace(memory_bytes=12 * 2 * weights[0].nbytes)
    assert card.kernels(function, X, weights, "highest").count("matmul") == 2
    assert card.kernels(function, X, weights, "float16").count("matmul") == 1


def test_weights_that_are_stored_narrow_are_joined_as_they_are(card):
    def function(n, x, *weights):
        first, second, row = (w if n is NUMPY else w.astype("float32") for w in weights)
        return (x @ first + row) @ (x @ second).T

    weights = [w.astype("float16") for w in seeded(SQUARE, SQUARE, ROW)]
    assert card.kernels(function, X, weights, "float16", 0.03) == ["cast", "matmul", "matmul"]


@pytest.mark.parametrize("precision", ["highest", "float16", "bfloat16"])
@pytest.mark.parametrize("tanh", [False, True])
def test_gelu_between_two_products_is_right_to_its_rounding_and_keeps_nan(card, precision, tanh):
    def function(n, x, w, b):
        return n.gelu(x @ w + b, tanh) @ w

    x = np.repeat(np.float32([*np.arange(-128, 128) / 16, -60000 // 256 * 256, 32768, np.nan])[:, None], 8, 1)
    actual = card.run(function, x, [np.eye(8, dtype="float32"), np.zeros(8, "float32")], precision)
    rounding = {"highest": 2**-21, "float16": 2**-11, "bfloat16": 2**-8}[precision]
    # An epilogue's tanh is itself rounded, so its error goes by the argument's size.
    has_epilogue = precision == "bfloat16" or (tanh and precision == "float16")
    allowed = rounding * np.abs(x if has_epilogue else _gelu(x, tanh)) + 2**-21
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(x))
    np.testing.assert_array_less(np.abs(actual - _gelu(x.astype("float64"), tanh))[:-1], allowed[:-1] * 1.01)


def test_a_few_rows_and_a_quantised_weight_are_still_a_fold_when_a_bias_and_a_gelu_follow(card):
    def function(n, x, quantised, b, w):
        return n.gelu(x @ (quantised.astype("float32") * 0.01) + b, True) @ w

    weights = [np.random.default_rng(0).integers(-20, 20, SQUARE, "int8"), *seeded(ROW, SQUARE)]
    assert card.kernels(function, X[:2], weights, "float16") == ["fold", "reduce", "elementwise", "matmul"]


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "precision"),
    [(1, 8, 1, "float16"), (3, 904, 20, "bfloat16"), (9, 72, 40, "float16"), (16, 4872, 9, "float16")],
)
def test_a_few_rows_times_a_narrow_weight_take_a_kernel_of_our_own(card, rows, depth, columns, precision):
    def function(n, x, w, b, v):
        return (x @ w.T + b) @ v

    x, w, b, v = seeded((rows, depth), (columns + 1, depth), (columns + 1,), (columns + 1, 3))
    card.kernels(function, x, [w / depth**0.5 * 5, b, v], precision)
    assert [step.op for step in card.code.steps][-2:] == ["fused", "matmul"]
    card.kernels(lambda n, x, w: x @ w.T, x, [w / depth**0.5 * 5], precision, SLACK[precision] / 4)
    assert card.code.steps[-1].op == "fused"


@pytest.mark.parametrize("length", [300, 1030, 4096, 8191])
def test_a_long_row_has_its_residual_and_its_norm_in_one_kernel(card, length):
    x, gain = seeded((3, length), (length,), scale=1)
    assert card.kernels(lambda n, x, gain: n.norm(x + gain, False) * gain, x, [gain], "highest") == ["normalise"]
    assert card.kernels(lambda n, x, gain: n.norm(x + 5) * gain, x, [gain], "highest") == ["normalise"]
    assert card.kernels(lambda n, x, gain: n.softmax(x * gain * 30), x, [gain], "highest") == ["softmax"]


def test_kernels_that_read_one_value_and_not_each_other_share_a_launch(card):
    def function(n, x, w):
        return n.norm(x[:, :8]).T @ n.xp.sin(x[:, 8:]) @ w

    assert card.kernels(function, X, seeded((24, 5)), "highest") == ["normalise | sin", "matmul", "matmul"]


def test_many_rows_of_float32_get_their_bias_in_the_product_if_only_attention_reads_them(card):
    def function(n, x, w, b):
        heads = (x @ w + b).reshape(64, 16, WIDTH)
        return n.attention(heads[..., :8], heads[..., 8:16], heads[..., 16:])

    x, *weights = seeded((1024, 8), (8, WIDTH), ROW, scale=0.5)
    assert card.kernels(function, x, weights, "highest") == ["matmul", "iota", "packed_attention"]


def spelt_out(n, x, gain):
    x = x - x.mean(-1, keepdims=True)
    x = x / n.xp.sqrt((x * x).mean(-1)[:, None] + 1e-5) * gain
    powers = n.xp.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


@pytest.mark.parametrize("width", [WIDTH, 301])
def test_a_rows_totals_join_the_kernel_that_spreads_them_over_the_row(card, width):
    x, gain = seeded((TOKENS, width), (width,), scale=1)
    assert card.kernels(spelt_out, x, [gain], "highest") == ["total, total, total, total"]


def test_a_rows_maximum_is_nan_if_any_element_is(card):
    x = X.copy()
    x[3, 7], x[5] = np.nan, -np.inf
    assert card.kernels(lambda n, x: n.xp.maximum(x.max(-1, keepdims=True), X[:1]), x, [], "highest") == ["total"]


@pytest.mark.parametrize(
    "function",
    [
        lambda n, x: (total := x.sum(-1, keepdims=True)) * x + total.sum(),
        lambda n, x: x - x.sum(-1),
        lambda n, x: x.mT - x.mT.sum(-1, keepdims=True),
    ],
    ids=["read twice", "spread over columns", "of columns"],
)
def test_other_totals_keep_their_own_kernels(card, function):
    assert "reduce" in card.kernels(function, *seeded((WIDTH, WIDTH)), [], "highest")


def test_totals_of_totals_are_spread_over_their_own_rows(card):
    def function(n, x):
        tops = x.max(-1)
        return x - (tops - tops.mean(-1, keepdims=True))[..., None]

    assert "total" in card.kernels(function, *seeded((2, WIDTH, WIDTH + 1)), [], "highest")


@pytest.mark.parametrize(
    ("order", "mask", "causal", "kernel"),
    [
        ((0, 2, 1, 3), None, True, "packed_attention"),
        ((0, 1, 2, 3), (3, 1, 1, 9), False, "packed_attention"),
        ((0, 2, 1, 3), (3, 1, 9, 9), False, "attention"),
    ],
)
def test_a_batch_in_float32_takes_the_kernel_for_packed_texts_if_they_lie_so(card, order, mask, causal, kernel):
    heads = seeded((3, 2, 9, 16), scale=1)[0]
    shown = np.random.default_rng(0).random(mask or (9, 9)) < (0.6 if mask else 1)
    shown[..., 0] = True

    def function(n, stored, shown):
        x = n.xp.permute_dims(stored, order)
        if n is OURS:
            return n.attention(x, x, x[..., ::-1][..., :8], shown > 0 if mask else None, causal=causal)
        hidden = (shown == 0) | (causal & ~np.tri(9, dtype=bool))
        return n.softmax(np.where(hidden, -np.inf, x @ x.mT / 4)) @ x[..., ::-1][..., :8]

    assert kernel in card.kernels(function, heads.transpose(order).copy(), [shown.astype("float32")], "highest")


LARGE, FACTOR = seeded((1040, 1020), (1020, 3), scale=1)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda n, x, w: (x * x).sum(), ["fold", "reduce"]),
        (lambda n, x, w: n.xp.where(x > 0, x, w[:, 0]).T.sum(axis=1), ["fold", "reduce"]),
        (lambda n, x, w: (0.5 * x) @ w[:, 1], ["fold", "reduce"]),
        (lambda n, x, w: x[:, 0] @ (x + w[:, 2]), ["fold", "reduce"]),
        (lambda n, x, w: x[:, :3] @ w.T + 1, ["elementwise"]),
    ],
)
def test_large_sums_and_thin_products_store_none_of_their_terms(card, function, expected):
    kernels = card.kernels(function, LARGE, [FACTOR], "highest", slack=1e-4)
    assert [name for name in kernels if name != "copy"] == expected


def test_complex_quotients_and_exponentials_fuse_and_keep_numpys_infinities(card):
    parts = [0.0, 1.0, -2.5, np.inf, -np.inf, np.nan, 89.0, -300.0, 1e30]
    z = np.array([complex(real, imaginary) for real in parts for imaginary in parts], "complex64")
    a, b = np.repeat(z, z.size), np.tile(z, (1, z.size))
    for function in (lambda n, x, y: x / y, lambda n, x, y: n.xp.where(y.real == 0, n.xp.exp(x), y)):
        with np.errstate(all="ignore"):
            expected = function(NUMPY, a, b)
        found = card.run(function, a, [b], "highest")
        np.testing.assert_allclose(found.view("float32"), expected.view("float32"), 1e-5)
        assert [step.op for step in card.code.steps] == ["fused"]
