"""Layers, against their definitions written as loops, and against SciPy."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import tensorbroker as tb
from support.arrays import close, same, sample

A = np.random.default_rng(0).normal(1, 2, (3, 4, 5, 6)).astype("float32")


def convolved(x, w, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1), groups=1):
    x = np.pad(x, ((0, 0), (0, 0), *padding))
    sizes = [(x.shape[2 + a] - dilation[a] * (w.shape[2 + a] - 1) - 1) // stride[a] + 1 for a in (0, 1)]
    result = np.zeros((len(x), len(w), *sizes), x.dtype)
    for output, channel, i, j in np.ndindex(w.shape):
        plane = x[:, output // (len(w) // groups) * w.shape[1] + channel, i * dilation[0] :, j * dilation[1] :]
        result[:, output] += (
            w[output, channel, i, j] * plane[:, :: stride[0], :: stride[1]][:, : sizes[0], : sizes[1]]
        )
    return result


CONVOLUTIONS = [
    ((2, 3, 9, 8), (4, 3, 3, 3), {}),
    ((1, 8, 12, 12), (40, 8, 3, 3), {"padding": ((1, 1), (1, 1))}),
    ((2, 8, 7, 7), (5, 8, 1, 1), {"stride": (2, 2)}),
    (
        (2, 6, 11, 10),
        (4, 3, 2, 3),
        {"stride": (2, 1), "padding": ((0, 2), (1, 0)), "dilation": (3, 2), "groups": 2},
    ),
    ((2, 4, 8, 8), (8, 1, 3, 3), {"stride": (2, 2), "padding": ((1, 1), (1, 1)), "groups": 4}),
    ((3, 1, 5, 5), (6, 1, 5, 5), {}),
    ((0, 2, 5, 5), (3, 2, 2, 2), {"padding": ((1, 1), (0, 0))}),
]


@pytest.mark.parametrize(("shape", "kernel", "options"), CONVOLUTIONS, ids=str)
def test_convolution(client, shape, kernel, options):
    a, w, bias = sample(shape), sample(kernel, seed=1), sample(kernel[0], seed=2)
    same(
        tb.nn.conv2d(tb.asarray(a), tb.asarray(w), bias, **options),
        convolved(a, w, **options) + bias[:, None, None],
    )
    line = {name: value if name == "groups" else value[1:] for name, value in options.items()}
    flat = options | {"padding": ((0, 0), *line.get("padding", [(0, 0)]))}
    expected = convolved(np.ones((1, *shape[1:]), "float32")[:, :, :1], w[:, :, :1], **flat)[0, :, 0]
    same(tb.nn.conv1d(tb.ones(shape[1::2]), w[:, :, 0], **line), expected)


@pytest.mark.parametrize(("shape", "kernel", "options"), CONVOLUTIONS[:-1], ids=str)
def test_transposed_convolution_is_the_adjoint(client, shape, kernel, options):
    w = sample(kernel, seed=1)
    y = sample(convolved(np.zeros(shape, "float32"), w, **options).shape, seed=2)
    short = tb.nn.conv_transpose2d(y, w, **options).shape[2:]
    back = tb.nn.conv_transpose2d(y, w, output_padding=np.subtract(shape[2:], short), **options).numpy()
    for seed in range(3):
        probe = sample(shape, seed=seed)
        assert (back * probe).sum() == (convolved(probe, w, **options) * y).sum()


def test_transposed_convolution_in_one_dimension(client):
    result = tb.nn.conv_transpose1d(tb.asarray([[[1.0, 10]]]), [[[1.0, 2, 3]]], [0.5], stride=2)
    same(result, np.float32([[[1.5, 2.5, 13.5, 20.5, 30.5]]]))


def test_pools(client):
    blocks = A[:, :, :4].reshape(3, 4, 2, 2, 3, 2)
    same(tb.nn.max_pool2d(A, 2), blocks.max(axis=(3, 5)))
    close(tb.nn.avg_pool2d(A, 2), blocks.mean(axis=(3, 5)))
    line = tb.asarray([[-1.0, -5, -3, -2, -4, -9]])
    assert tb.nn.max_pool1d(line.astype("int8"), 3, 2, padding=1).tolist() == [[-1, -2, -2]]
    assert tb.nn.max_pool1d(line, 3, 2, padding=1, ceil_mode=True).tolist() == [[-1, -2, -2, -9]]
    assert tb.nn.max_pool1d(line, 2, 1, dilation=3).tolist() == [[-1, -4, -3]]
    close(tb.nn.avg_pool1d(line, 3, 2, padding=1, ceil_mode=True), [[-2, -10 / 3, -5, -4.5]])
    close(tb.nn.avg_pool1d(line, 3, 2, padding=1, ceil_mode=True, count_include_pad=False), [[-3, -10 / 3, -5, -9]])


def test_activations(client):
    a = np.array([-1000, -20, -1.5, -1e-3, 0, 0.7, 3, 1000.0])
    x = tb.asarray(a, dtype="float32")
    close(tb.nn.relu(x), a * (a > 0))
    close(tb.nn.leaky_relu(x, 0.2), np.maximum(a, 0.2 * a))
    close(tb.nn.elu(x, 2), np.where(a > 0, a, 2 * np.expm1(-abs(a))))
    close(tb.nn.sigmoid(x), scipy.special.expit(a))
    close(tb.nn.silu(x), a * scipy.special.expit(a))
    close(tb.nn.softplus(x), -scipy.special.log_expit(-a))
    close(tb.nn.gelu(x), a * scipy.stats.norm.cdf(a))
    close(tb.nn.gelu(x, approximate="tanh"), a * scipy.stats.norm.cdf(a), atol=5e-4)
    for axis in (0, -1, (1, 2), (2, 3)):
        close(tb.nn.softmax(A + 500, axis), scipy.special.softmax(A + 500, axis))
        close(tb.nn.log_softmax(A, axis), scipy.special.log_softmax(A, axis))
    same(tb.nn.softmax(tb.asarray([6e4, 6e4, -tb.inf], dtype="float16")), np.float16([0.5, 0.5, 0]))


def test_norms(client):
    def standard(a, axis):
        return (a - a.mean(axis, keepdims=True)) / np.sqrt(a.var(axis, keepdims=True) + 1e-5)

    w, b, channel = sample((5, 6)), sample((5, 6), seed=1), np.float32([1, 2, 3, 4])
    spread = channel[:, None, None]
    for actual, expected in [
        (tb.nn.layer_norm(A), standard(A, -1)),
        (tb.nn.layer_norm(A, w, b), standard(A, (2, 3)) * w + b),
        (tb.nn.rms_norm(A, w[0]), A / np.sqrt((A * A).mean(-1, keepdims=True)) * w[0]),
        (tb.nn.group_norm(A, 2, channel), standard(A.reshape(3, 2, -1), -1).reshape(A.shape) * spread),
        (tb.nn.batch_norm(A, bias=channel), standard(A, (0, 2, 3)) + spread),
        (tb.nn.batch_norm(A, channel, channel), (A - spread) / np.sqrt(spread + 1e-5)),
    ]:
        close(actual, expected, atol=1e-5)


def test_attention(client):
    query, key, value = A, A[:, :1, :4] / 2, A[:, :1, :4, :3]
    scores, visible = query @ key.mT / 6**0.5, np.tri(5, 4, dtype=bool)
    close(tb.nn.attention(query, key, value), scipy.special.softmax(scores, -1) @ value, atol=1e-5)
    expected = scipy.special.softmax(np.where(visible, scores, -np.inf), -1) @ value
    for options in ({"causal": True}, {"mask": visible}, {"mask": np.where(visible, 0, -np.inf).astype("float32")}):
        close(tb.nn.attention(query, key, value, **options), expected, atol=1e-5)
    assert not tb.any(tb.nn.attention(query, key, value, np.zeros(4, bool)))


def test_cross_entropy(client):
    logits = A[0, 0]
    losses = -scipy.special.log_softmax(logits, -1)[range(5), [0, 5, 2, 2, 1]]
    close(tb.nn.cross_entropy(logits, [0, 5, 2, 2, 1], reduction="none"), losses)
    close(tb.nn.cross_entropy(logits.T, [0, 5, -100, 2, 1], axis=0), losses[[0, 1, 3, 4]].mean())
    close(tb.nn.cross_entropy(logits, np.eye(6, dtype="float32")[[0, 5, 2, 2, 1]], reduction="sum"), losses.sum())
    for wrong in (6, -1):
        with pytest.raises(IndexError):
            tb.nn.cross_entropy(logits, [0, 0, 0, 0, wrong]).numpy()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("conv2d(x, x[:, :3])", "take 3 channels"),
        ("conv2d(x, x[0])", "4 axes"),
        ("conv2d(x, x, groups=2)", "into 2 groups"),
        ("conv2d(x, x, dilation=2)", "does not fit"),
        ("conv2d(x, x, stride=0)", "stride must be"),
        ("conv2d(x, x, padding='full')", "padding must be"),
        ("conv2d(x, x, x[0, 0, 0])", "one value for each channel"),
        ("max_pool2d(x, (2, 2, 2))", "kernel_size must be"),
        ("group_norm(x, 3)", "into 3 groups"),
        ("cross_entropy(x, [1])", "do not fit"),
    ],
)
def test_a_layer_names_what_does_not_fit(cpu, call, cause):
    with pytest.raises(ValueError, match=cause):
        eval(f"tb.nn.{call}", {"tb": tb, "x": tb.asarray(A)})


@pytest.mark.parametrize(
    ("shape", "each", "options"),
    [
        ((2, 40, 70, 60), 1, {"padding": ((1, 1), (2, 0))}),
        ((1, 33, 21, 20), 1, {"stride": (1, 2), "dilation": (2, 1)}),
        ((3, 16, 12, 40), 1, {"stride": (2, 1), "dilation": (1, 3)}),
        ((2, 64, 40, 3), 1, {}),
        ((1, 16, 12, 12), 2, {}),
    ],
)
def test_depthwise_convolutions_of_many_channels_on_the_host(cpu, shape, each, options):
    a, w = sample(shape), sample((shape[1] * each, 1, 4, 3), seed=1)
    a[0, 1, 5, 2] = np.nan
    same(tb.nn.conv2d(a, w, groups=shape[1], **options), convolved(a, w, groups=shape[1], **options))


def test_depthwise_convolutions_and_pools_over_many_windows(client):
    a, w = sample((2, 8, 20, 20)), sample((8, 1, 3, 3), seed=1)
    for stride in (1, 3):
        options = {"stride": (stride, 1), "padding": ((1, 1), (1, 1)), "groups": 8}
        same(tb.nn.conv2d(a, w, **options), convolved(a, w, **options))
    windows = np.lib.stride_tricks.sliding_window_view(a, (3, 2), (2, 3))
    same(tb.nn.max_pool2d(a, (3, 2), 1), windows.max(axis=(4, 5)))
