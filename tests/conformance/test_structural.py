"""Creation, views, concat, take, reductions and matmul, against NumPy."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import DEVICE_DTYPES, close, same, sample


@pytest.mark.parametrize("dtype", DEVICE_DTYPES)
def test_creation(client, dtype):
    same(tb.zeros((2, 3), dtype=dtype), np.zeros((2, 3), dtype))
    same(tb.ones(5, dtype=dtype), np.ones(5, dtype))
    same(tb.full((), 7, dtype=dtype), np.full((), 7, dtype))
    same(tb.eye(3, 4, k=1, dtype=dtype), np.eye(3, 4, k=1, dtype=dtype))
    same(tb.full_like(tb.empty((0, 2), dtype=dtype), 1), np.ones((0, 2), dtype))


def test_ranges(client):
    for bounds in [(5,), (2, 11, 3), (10, -7, -4), (3, 3), (2**40, 2**40 + 3)]:
        same(tb.arange(*bounds), np.arange(*bounds))
    same(tb.arange(0, 1, 0.1), np.arange(0, 1, 0.1).astype("float32"))
    same(tb.arange(4, dtype=tb.float32), np.arange(4, dtype="float32"))
    same(tb.linspace(-1, 2, 7, endpoint=False), np.linspace(-1, 2, 7, endpoint=False, dtype="float32"))


VIEWS = {
    "slices": lambda xp, x: x[1:, ::-2, 1:5],
    "integers": lambda xp, x: x[-1, :, 2],
    "ellipsis": lambda xp, x: x[None, ..., None, 3],
    "empty slice": lambda xp, x: xp.concat([x[:, 9:], x[:, 2:1], x[:, :1]], axis=1),
    "transpose": lambda xp, x: x.T,
    "reshape of a transpose": lambda xp, x: xp.reshape(xp.matrix_transpose(x), (6, -1)),
    "reshape of a slice": lambda xp, x: xp.reshape(x[:, :, ::2], (-1, 2)),
    "moveaxis": lambda xp, x: xp.moveaxis(x, (0, 1), (-1, 0)),
    "flip": lambda xp, x: xp.flip(x, axis=(0, 2)),
    "squeeze": lambda xp, x: xp.squeeze(xp.expand_dims(x[:1], axis=2), axis=(0, 2)),
    "broadcast": lambda xp, x: xp.broadcast_to(x[:, :1], (2, 3, 5, 8)),
    "broadcast together": lambda xp, x: xp.broadcast_arrays(x[0, 0], x[:, :, :1])[0],
    "stack": lambda xp, x: xp.stack(xp.unstack(x, axis=1), axis=-1),
    "flat concat": lambda xp, x: xp.concat([x[0], x[1:, 1]], axis=None),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views(client, name):
    for dtype in ("bool", "uint8", "int64", "float32"):
        a = sample((3, 4, 8), dtype)
        same(VIEWS[name](tb, tb.asarray(a)), VIEWS[name](np, a))
        # Of a computed value, the view is folded into the kernel that computes it.
        same(VIEWS[name](tb, tb.asarray(a) * tb.asarray(a[0, 0])), VIEWS[name](np, a * a[0, 0]))


def test_concat_promotes_and_takes_many_pieces(client):
    same(tb.concat([tb.asarray(np.uint8([200])), tb.asarray(np.int32([-1]))]), np.int32([200, -1]))
    x = tb.arange(1500)
    same(tb.concat([x[i : i + 1] for i in reversed(range(1500))]), np.arange(1500)[::-1])


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_take(client, axis):
    picks = np.array([[2, -1], [0, -3]])
    for dtype, index_dtype in [("float32", "int64"), ("uint8", "int32"), ("int64", "int8")]:
        a = sample((3, 5, 4), dtype)
        same(tb.take(tb.asarray(a), tb.asarray(picks, dtype=index_dtype), axis=axis), np.take(a, picks, axis))
    same(tb.take(tb.asarray(a), [], axis=axis), np.take(a, [], axis))


def test_take_along_axis(client):
    a = sample((4, 6, 3))
    for axis in range(3):
        order = np.argsort(a, axis)
        same(tb.take_along_axis(tb.asarray(a), tb.asarray(order), axis=axis), np.sort(a, axis))


@pytest.mark.parametrize("index", [np.int64(3), np.int32(-4), np.int64(2**32), np.uint64(2**64 - 1)])
def test_index_out_of_range_fails_only_what_depends_on_it(client, index):
    x = tb.asarray([10.0, 20, 30])
    doubled = x * 2
    bad = tb.take(doubled, tb.asarray(np.array([0, index], index.dtype)))
    with pytest.raises(IndexError, match="size 3"):
        (bad + 1).numpy()
    with pytest.raises(IndexError):
        bad.sum().numpy()
    same(doubled, np.float32([20, 40, 60]))


REDUCTIONS = ["sum", "prod", "max", "min", "argmax", "argmin", "any", "all"]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_of_every_dtype(client, name):
    for dtype in DEVICE_DTYPES:
        a = sample((5, 7), dtype)
        same(getattr(tb, name)(tb.asarray(a), axis=1), getattr(np, name)(a, axis=1))


@pytest.mark.parametrize("name", ["sum", "max", "argmin"])
@pytest.mark.parametrize(
    "shape", [(), (1, 1), (6, 5, 8), (3, 70001), (70001, 3), (2048, 36), (4, 9000, 4)], ids=str
)
def test_reductions_over_every_axis(client, name, shape):
    a = sample(shape)
    x = tb.asarray(a)
    for axis in [None, *range(a.ndim), *([(0, 2), ()] if a.ndim == 3 and name != "argmin" else [])]:
        same(getattr(tb, name)(x, axis=axis), getattr(np, name)(a, axis=axis))
    same(getattr(tb, name)(x.T, keepdims=True), getattr(np, name)(a.T, keepdims=True))


def test_extremes_at_the_ends_of_each_dtype(client):
    for dtype in DEVICE_DTYPES[1:]:
        ends = (-np.inf, np.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for value in ends:
            a = np.full(300, value, dtype)
            for name in ("max", "min", "argmax", "argmin"):
                same(getattr(tb, name)(tb.asarray(a)), getattr(np, name)(a))


def test_first_nan_wins_across_workgroups(client):
    a = sample(100_000)
    a[[40_000, 90_000]] = np.nan
    for name in ("max", "min", "argmax", "argmin", "sum"):
        same(getattr(tb, name)(tb.asarray(a)), getattr(np, name)(a))


def test_long_sum_is_as_accurate_as_numpy(client):
    a = np.random.default_rng(0).random(2**23 + 5, "float32")
    close(tb.sum(tb.asarray(a)), a.sum(dtype="float64"), rtol=3e-7)


def test_moments(client):
    a = np.random.default_rng(0).normal(3, 2, (50, 12)).astype("float32")
    close(tb.mean(tb.asarray(a), axis=0), a.mean(0))
    close(tb.var(tb.asarray(a), axis=1, correction=1, keepdims=True), a.var(1, ddof=1, keepdims=True))
    close(tb.std(tb.asarray(a)), a.std())
    same(tb.mean(tb.asarray([True, False, True, True])), np.float32(0.75))
    same(tb.mean(tb.zeros((2, 0)), axis=1), np.float32([np.nan, np.nan]))


MATMULS = [
    ((64, 64), (64, 64)),
    ((1, 300), (300, 52)),
    ((3, 129), (129, 67)),
    ((67, 33), (33, 1)),
    ((131, 7), (7, 5)),
    ((5,), (5,)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((6, 1, 40), (40, 24)),
    ((2, 1, 9, 12), (3, 12, 10)),
    ((12, 8), (5, 8, 1)),
    ((3, 0), (0, 4)),
    ((2, 300_000), (300_000, 2)),
]


@pytest.mark.parametrize("shapes", MATMULS, ids=str)
def test_matmul(client, shapes):
    a, b = sample(shapes[0]), sample(shapes[1], seed=1)
    same(tb.asarray(a) @ tb.asarray(b), a @ b)
    if min(a.ndim, b.ndim) > 1:
        same(tb.asarray(a.mT.copy()).mT @ tb.asarray(b.mT.copy()).mT, a @ b)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "int64"])
def test_integer_matmul_wraps_as_numpy_does(client, dtype):
    for rows in (1, 37):
        a, b = sample((rows, 21), dtype), sample((21, 10), dtype, seed=1)
        if dtype.startswith("int"):
            a *= np.iinfo(dtype).max // 5
        same(tb.asarray(a) @ tb.asarray(b), a @ b)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_matmul_keeps_infinities_in_their_rows(client):
    a, b = np.ones((9, 7), "float32"), np.ones((7, 9), "float32")
    a[8, 6] = b[6, 8] = np.inf
    same(tb.asarray(a) @ tb.asarray(b), a @ b)


def test_large_matmul_with_an_epilogue(client):
    a, b, bias = sample((200, 520)), sample((520, 264), seed=1), sample(264, seed=2)
    same(tb.maximum(tb.asarray(a) @ tb.asarray(b) + tb.asarray(bias), 0), np.maximum(a @ b + bias, 0))
