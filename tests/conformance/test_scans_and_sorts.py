"""The parallel algorithms, at sizes on both sides of each tile and split."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import DEVICE_DTYPES, close, same, sample

SHAPES = [(1,), (7,), (2048,), (2049,), (16_388,), (70_001,), (300, 5), (3, 6500), (9000, 2), (2, 700, 40)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_cumulative_sum(client, shape):
    a = sample(shape)
    for axis in range(a.ndim):
        same(tb.cumulative_sum(tb.asarray(a) * 2, axis=axis) + 1, np.cumsum(a * 2, axis) + 1)
    same(tb.cumulative_sum(tb.asarray(a).T, axis=-1, dtype="int64"), np.cumsum(a.T, -1, "int64"))


def test_cumulative_sum_of_many_long_lines_is_at_least_as_accurate_as_numpys(client):
    a = np.random.default_rng(0).random((520, 17_000), "float32")
    close(tb.cumulative_sum(tb.asarray(a), axis=1), np.cumsum(a, 1, "float64"), rtol=1e-5)
    exact = np.cumsum(a, dtype="float64")
    assert abs(tb.asarray(a).cumsum().numpy() - exact).max() <= abs(np.cumsum(a) - exact).max()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sort_is_stable(client, shape):
    a = np.random.default_rng(0).integers(-900, 900, shape).astype("float32")
    x = tb.asarray(a)
    for axis in range(a.ndim):
        same(tb.sort(x, axis=axis), np.sort(a, axis))
        same(tb.argsort(x, axis=axis), np.argsort(a, axis, stable=True))
    same(tb.argsort(x, descending=True), np.argsort(-a, stable=True))


@pytest.mark.parametrize("dtype", DEVICE_DTYPES)
def test_order_at_the_ends_of_each_dtype(client, dtype):
    if "float" in dtype:
        ends = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-3, -1e-3]
    else:
        ends = (
            [0, 1]
            if dtype == "bool"
            else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, np.iinfo(dtype).max // 2]
        )
    a = np.random.default_rng(0).choice(np.array(ends, dtype), 5001)
    x = tb.asarray(a)
    same(tb.sort(x), np.sort(a))
    same(tb.argsort(x), np.argsort(a, stable=True))
    for side in ("left", "right"):
        same(tb.searchsorted(tb.sort(x), x[:50], side=side), np.searchsorted(np.sort(a), a[:50], side))


def test_searching_nothing_and_with_a_sorter(client):
    a = sample(30)
    same(tb.searchsorted(tb.zeros(0), tb.ones(2)), [0, 0])
    same(tb.cumulative_sum(tb.sort(tb.zeros((0, 3)), axis=0), axis=1), np.zeros((0, 3), "float32"))
    same(tb.searchsorted(tb.asarray(a), 0.5, sorter=tb.argsort(a)), np.int64((a < 0.5).sum()))


def test_topk(client):
    values, indices = tb.topk(tb.asarray([[1, 9, 3, 9], [4, 2, 8, 0]]), 3)
    assert (values.tolist(), indices.tolist()) == ([[9, 9, 3], [8, 4, 2]], [[1, 3, 2], [2, 0, 1]])
    same(tb.topk(values, 1, axis=0, largest=False).values, [[8, 4, 2]])
    with pytest.raises(ValueError, match="top 4 of an axis of size 3"):
        tb.topk(values, 4)


def test_each_nan_is_a_distinct_value(client):
    a = np.float32([np.nan, 0, -0.0, np.nan, 2])
    for actual, expected in zip(tb.unique_all(tb.asarray(a)), np.unique_all(a)):
        same(actual, expected)
    same(tb.unique_counts(tb.zeros(0)).counts, np.int64([]))


@pytest.mark.parametrize("shape", [(5, 7), (3, 4096), (700, 2), (2, 3, 1030), (1, 16_384), (2, 40_000)], ids=str)
def test_rows_reduced_and_spread_back(client, shape):
    def work(xp, x):
        centred = x - xp.min(x, axis=-1, keepdims=True)
        totals = xp.sum(centred, axis=-1, keepdims=True)
        planes = xp.max(x, axis=(-2, -1), keepdims=True)
        return [xp.maximum(centred * (totals % 5 + 1), x[..., ::-1]), x * planes, xp.concat([centred, x])]

    for dtype in ("float32", "int64"):
        a = sample(shape, dtype)
        same(work(tb, tb.asarray(a))[0], work(np, a)[0])
        for actual, expected in zip(work(tb, tb.asarray(a)), work(np, a)):
            same(actual, expected)


@pytest.mark.parametrize("shape", [(64, 96), (33, 47), (3, 40, 5, 36)], ids=str)
def test_transposes_in_tiles(client, shape):
    a = np.arange(np.prod(shape), dtype="int32").reshape(shape)
    x = tb.asarray(a)
    same(x.T, a.T)
    same(tb.moveaxis(x, -1, -a.ndim + 1)[..., ::-1] + 1, np.moveaxis(a, -1, -a.ndim + 1)[..., ::-1] + 1)
    x.T[...] = a.reshape(shape[::-1])
    same(x, a.reshape(shape[::-1]).T)
