"""The older forms of ops, and what the node tests leave out, against onnxruntime."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close, same
from support.models import parsed, reference

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 4, 5, 6)).astype("float32")
WEIGHTS = {name: RNG.normal(size=shape).astype("float32") for name, shape in {"w": (4, 2, 3, 2), "c": (4,)}.items()}
RECURRENT = {"W": (2, 12, 6), "R": (2, 12, 3), "B": (2, 24), "W3": (2, 9, 6), "R3": (2, 9, 3), "B3": (2, 18)}
WEIGHTS |= {name: RNG.normal(size=shape).astype("float32") for name, shape in RECURRENT.items()}
STEPS = "s = ReduceSum<axes=[0], keepdims=0>(x) n = Constant<value=int32[5]{4,1,3,2,4}>()"
QUANTISED = "s = Constant<value=float{0.05}>() z = Constant<value=uint8{120}>() q = QuantizeLinear(x, s, z)"

FORMS = [
    (9, "y = Slice<starts=[1,-4], ends=[9,-1], axes=[1,3]>(x)"),
    (9, "y = Pad<pads=[0,0,1,2,0,0,0,-1], value=1.5>(x)"),
    (9, 'y = Pad<pads=[0,0,1,2,0,0,3,1], mode="reflect">(x)'),
    (9, "y = Clip<min=-0.5>(x)"),
    (9, "y, i = TopK<k=2, axis=2>(x)"),
    (9, "s = Constant<value=float[4]{1,1,2,1.5}>() y = Upsample(x, s)"),
    (9, 's = Constant<value=float[4]{1,1,2,3}>() y = Upsample<mode="linear">(x, s)'),
    (9, "v = Abs(c) y = BatchNormalization<epsilon=0.1>(x, c, c, c, v)"),
    (9, "y, mask = Dropout<ratio=0.3>(x)"),
    (9, "i = ArgMax<axis=1>(x) u = ReduceMin<axes=[1]>(x) y = Scatter<axis=1>(x, i, u)"),
    (10, "s = Constant<value=float[4]{1,1,0.6,0.6}>() y = Resize(x, s)"),
    (10, 's = Constant<value=float[4]{1,1,2,0.5}>() y = Resize<mode="linear">(x, s)'),
    (10, f"{QUANTISED} y = DequantizeLinear(q, s, z)"),
    (11, "y = Softmax<axis=2>(x)"),
    (11, "y = LogSoftmax(x)"),
    (11, "y = Hardmax<axis=-2>(x)"),
    (11, "u = Unsqueeze<axes=[0,-1]>(x) y = Squeeze<axes=[5]>(u)"),
    (11, "a, y = Split<axis=2, split=[2,3]>(x)"),
    (11, "y = ReduceSum<axes=[1,-1], keepdims=0>(x)"),
    (11, "y = ReduceLogSumExp<axes=[2]>(x)"),
    (11, 'y = Conv<auto_pad="SAME_UPPER", strides=[2,2], group=2>(x, w, c)'),
    (11, 'y = Conv<auto_pad="SAME_LOWER", group=2>(x, w)'),
    (11, "y = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,1], group=2>(x, w, c)"),
    (
        11,
        "b = Constant<value=int64[1]{-1}>() e = Constant<value=int64[1]{-9223372036854775807}>() "
        "y = Slice(x, b, e, b, b)",
    ),
    (11, "parts = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=-1, new_axis=1>(parts)"),
    (11, f'{STEPS} y, h, m = LSTM<hidden_size=3, direction="bidirectional">(s, W, R, B, n)'),
    (11, f'{STEPS} a, y = GRU<hidden_size=3, direction="bidirectional", linear_before_reset=1>(s, W3, R3, B3, n)'),
    (12, "y = ReduceMean<axes=[-1]>(x)"),
    (
        13,
        f"{QUANTISED} k = QuantizeLinear(w, s, z) "
        "o = QLinearConv<group=2, pads=[1,1,1,1]>(q, s, z, k, s, z, s, z) y = Cast<to=1>(o)",
    ),
    (
        13,
        "q, s, z = DynamicQuantizeLinear(x) t = Transpose<perm=[0,1,3,2]>(q) "
        "p = MatMulInteger(q, t, z, z) y = Cast<to=1>(p)",
    ),
]


@pytest.mark.parametrize(("opset", "body"), FORMS, ids=lambda value: str(value).split("y")[-1][:40])
def test_form_matches_onnxruntime(client, opset, body):
    used = {name: array for name, array in WEIGHTS.items() if f"{name}," in body or f"{name})" in body}
    model = parsed(f"g (float[N,4,5,6] x) => (float[] result) {{ {body} result = Neg(y) }}", opset, **used)
    close(tb.onnx.load(model)(X), reference(model, {"x": X})[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("op", "rows", "expected"),
    [
        ("ReduceMean", [[2**24 + 1, 2**24 + 1], [-(2**26) - 3, 0], [7, 0]], [2**24 + 1, -(2**25) - 1, 3]),
        ("ReduceL2", [[2**24 + 1, 0], [300_000, -400_000]], [2**24 + 1, 500_000]),
        ("ReduceLogSumExp", [[2**24 + 1, 0]], [2**24 + 1]),
    ],
)
def test_a_reduction_of_integers_keeps_their_digits(pool, backend, host_threshold, dtype, op, rows, expected):
    with tb.connect(pool.address, backend=backend, host_threshold=host_threshold):
        model = tb.onnx.load(
            parsed(f"g ({dtype}[N,2] x) => ({dtype}[N] y) {{ y = {op}<axes=[1], keepdims=0>(x) }}", 13)
        )
        same(model(np.array(rows, dtype)), np.array(expected, dtype))


def test_convolution_with_uneven_padding(client):
    text = 'g (float[1,1,4,4] x) => (float[] y) { y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w) }'
    model = tb.onnx.load(parsed(text, w=np.ones((1, 1, 3, 3), "float32")))
    same(model(np.arange(16, dtype="float32").reshape(1, 1, 4, 4))[0, 0], np.float32([[45, 39], [66, 50]]))
