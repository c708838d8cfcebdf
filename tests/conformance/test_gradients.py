"""Gradients, against finite differences in float64, and on the WGSL path against those."""

import warnings

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close, same, sample
from support.catalogue import CALLS, results_of
from tensorbroker._programs.gradients import RULES
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE
from tensorbroker_protocol.ops.layers import LAYERS
from tensorbroker_protocol.ops.rules import OPS


def _row(name, arity):
    return lambda xp, x: getattr(tb, name)(*[x + 1.5 if name == "acosh" else x, x[::-1] * 0.7 + 0.1][:arity])


def _images(x):
    return tb.reshape(tb.concat([x, x * x, -x], axis=1), (1, 2, 6, 6))


def _kernels(x):
    return tb.reshape(x, (2, 2, 3, 2))


SMOOTH = [row for row in ELEMENTWISE.values() if "float64" in row.accepts and row.gives != "bool"]
FUNCTIONS = {row.name: _row(row.name, row.arity) for row in SMOOTH if row.name not in ("where", "erf")}
FUNCTIONS |= {name: call for name, call in CALLS.items() if name not in ("clip", "fft.fft", "fft.fftn", "fft.ifft")}
FUNCTIONS |= {f"nn.{name}": lambda xp, x, name=name: getattr(tb.nn, name)(x - 0.5) for name in tb.nn.__all__}
FUNCTIONS |= {
    "complex": lambda xp, x: [
        f(x + 1j * x[::-1]) for f in (tb.abs, tb.sign, tb.imag, tb.exp, tb.fft.fft, tb.fft.ifft)
    ],
    "clip": lambda xp, x: tb.clip(x, 0.3, x[0]),
    "wide qr": lambda xp, x: tb.linalg.qr(x),
    "linalg.qr": lambda xp, x: tb.linalg.qr(x.T),
    "linalg.matrix_rank": lambda xp, x: tb.linalg.matrix_rank(x),
    "singular vectors": lambda xp, x: [
        abs(part) for y in (x, x.T) for part in tb.linalg.svd(y, full_matrices=False)
    ],
    "repeated indices": lambda xp, x: [x[[0, -1, 3, 0, 0]], x[[1, 1, 2], [0, 0, 5]]],
    "batched matmul": lambda xp, x: [_kernels(x) @ x[:2], x[:3, :3] @ _kernels(x)],
    "nn.attention": lambda xp, x: tb.nn.attention(x, x[::-1], x * x, causal=True),
    "masked attention": lambda xp, x: tb.nn.attention(x, x[::-1], x * x, x[:, :4]),
    "gelu by tanh": lambda xp, x: tb.nn.gelu(4 * x - 2, approximate="tanh"),
    "gradient of layers": lambda xp, x: tb.grad(
        lambda y: (tb.nn.softmax(tb.nn.layer_norm(tb.nn.gelu(y))) * y).sum()
    )(x),
    "nn.avg_pool1d": lambda xp, x: tb.nn.avg_pool1d(x, 3, 2, padding=1),
    "nn.avg_pool2d": lambda xp, x: tb.nn.avg_pool2d(x, 2),
    "nn.conv1d": lambda xp, x: tb.nn.conv1d(x, tb.reshape(x, (4, 1, 6))[..., :3], groups=4, padding=2),
    "nn.conv2d": lambda xp, x: tb.nn.conv2d(
        _images(x), _kernels(x), x[0, :2], stride=(2, 1), padding=1, dilation=(1, 2)
    ),
    "nn.conv_transpose1d": lambda xp, x: tb.nn.conv_transpose1d(x, x[:, None], stride=2),
    "nn.conv_transpose2d": lambda xp, x: tb.nn.conv_transpose2d(_images(x), _kernels(x), stride=2, padding=1),
    "nn.cross_entropy": lambda xp, x: tb.nn.cross_entropy(x, [1, 0, 5, 1]),
    "nn.group_norm": lambda xp, x: tb.nn.group_norm(x, 2, x[0], x[1]),
    "nn.max_pool1d": lambda xp, x: tb.nn.max_pool1d(x, 2),
    "nn.max_pool2d": lambda xp, x: tb.nn.max_pool2d(x, 3, 1, padding=1),
}
POINT = np.random.default_rng(0).uniform(0.1, 0.9, (4, 6)).astype("float32").astype("float64")


def loss_of(function):
    def loss(x):
        total = tb.sum(x) * 0
        for result in results_of(function(tb, x)):
            weights = np.cos(np.arange(result.size)).reshape(result.shape).astype(x.dtype)
            if result.dtype.kind in "fc":
                total = total + tb.sum((result * (1 + 2j) if result.dtype.kind == "c" else result).real * weights)
        return total

    return loss


def test_every_op_that_gives_floats_has_a_rule():
    exact = {name for name, row in ELEMENTWISE.items() if row.gives == "bool" or "bitwise" in name}
    assert OPS.keys() - RULES.keys() - LAYERS.keys() - exact == {
        "input",
        "scalar",
        "iota",
        "argsort",
        "searchsorted",
        "from_bfloat16",
        "scramble",
    }


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradient_matches_finite_differences(pool, wgsl, name):
    loss = loss_of(FUNCTIONS[name])
    with tb.connect(pool.address, backend="cpu"):
        point = tb.asarray(POINT)
        gradient = tb.grad(loss)(point).numpy()
        for seed in range(3):
            direction = np.random.default_rng(seed).normal(size=POINT.shape)
            slope = float(loss(point + 1e-6 * direction) - loss(point - 1e-6 * direction)) / 2e-6
            assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-6)
    with warnings.catch_warnings(action="ignore", category=tb.FallbackWarning):
        close(tb.grad(loss)(tb.asarray(POINT, dtype="float32")), gradient, atol=2e-4 * max(1, abs(gradient).max()))


def test_gradients_where_a_formula_would_divide_by_zero(client):
    def gradient(function, values):
        return tb.grad(lambda x: function(x).sum())(tb.asarray(values, dtype="float32")).tolist()

    assert gradient(tb.prod, [2, 0, 3]) == [0, 6, 0]
    assert gradient(tb.prod, [2, 0, 0]) == [0, 0, 0]
    assert gradient(tb.cumulative_prod, [2, 0, 3, 0]) == [1, 8, 0, 0]
    assert gradient(lambda x: x**2 + x**0 + abs(x) + tb.nn.relu(x), [0]) == [0]
    assert gradient(tb.linalg.vector_norm, [0, 0]) == [0, 0]
    assert gradient(tb.nn.sigmoid, [-200, 0, 200]) == [0, 0.25, 0]
    assert gradient(tb.max, [1, 3, 3]) == [0, 0.5, 0.5]


def test_nestings_positions_and_extras(client):
    def loss(tree, scale, unused):
        return (tree["a"][0] * tree["b"] * tb.stop_gradient(scale)).sum() * scale, {"note": tree["b"]}

    x = tb.asarray([1.0, 2.0])
    (value, extra), (of_tree, of_scale) = tb.value_and_grad(loss, (0, 1), has_aux=True)(
        {"a": [x, x], "b": x}, 2.0, 0
    )
    assert (float(value), float(of_scale), extra["note"].tolist()) == (20, 10, [1, 2])
    assert [part.tolist() for part in (*of_tree["a"], of_tree["b"])] == [[4, 8], [0, 0], [4, 8]]
    same(tb.grad(lambda y: (x * y).sum())(x), np.float32([1, 2]))


def test_second_derivatives(client):
    close(tb.grad(tb.grad(lambda x: tb.sin(x) * x**3))(2.0), 4 * np.sin(2) + 24 * np.cos(2))


def test_grad_and_compile_nest_either_way(client):
    a = sample(5)
    for function in (tb.compile(tb.grad(lambda x: (x**3).sum())), tb.grad(tb.compile(lambda x: (x**3).sum()))):
        for _ in range(2):
            same(function(a), 3 * a * a)


def test_a_function_may_read_write_and_run_long(client):
    def loss(x):
        for _ in range(400):
            x[0] += x[1] / 4
        return x[0] * 2 if x[0] > 0 else x[0]

    x = tb.asarray([0.0, 1.0])
    assert (tb.grad(loss)(x).tolist(), x.tolist()) == ([2, 200], [0, 1])


def test_what_has_no_gradient_is_refused(cpu):
    for function, argument, cause in [
        (tb.sum, tb.arange(3), "by floats, not by int64"),
        (tb.exp, tb.ones(3), "one real number"),
        (lambda x: float(x), 1.0, "must return a tensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            tb.grad(function)(argument)
    with pytest.raises(ValueError, match="nest alike"):
        tb.optim.SGD(0.1).update({"w": tb.ones(2)}, {"v": tb.ones(2)}, {})
    with pytest.raises(ValueError, match="beta1"):
        tb.optim.Adam(beta1=1)
