"""The CPU worker's products, which go through floats and in blocks."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same

SHAPES = [
    ((70, 1100), (1100, 50)),
    ((1, 600), (600, 2100)),
    ((3, 1, 40, 520), (2, 520, 30)),
    ((40, 130), (1, 1, 130, 30)),
    ((9, 2, 300, 260), (260, 20)),
]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integer_products_are_exact_and_wrap(cpu, dtype):
    rng, info = np.random.default_rng(0), np.iinfo(dtype)
    for shapes in SHAPES:
        for most in (3, 255, 2**12, 2**22, 2**23, 2**45, 2**64):
            low, high = max(info.min, -most), min(info.max, most)
            a, b = (rng.integers(low, high, shape, dtype, endpoint=True) for shape in shapes)
            a[..., 0, :], b[..., 0], b[..., 1] = high, high, low  # the largest sums
            same(tb.asarray(a) @ tb.asarray(b), a @ b)


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_float16_products_are_summed_in_float32(cpu, shapes):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-40, 40, shape).astype("float16") / 8 for shape in shapes)
    a[..., 0, 1], b[..., 2, 3] = np.inf, np.nan
    with np.errstate(all="ignore"):
        same(tb.asarray(a) @ tb.asarray(b), (a.astype("float64") @ b.astype("float64")).astype("float16"))


def test_every_float16_widens_exactly(cpu):
    every = np.arange(2**16, dtype="uint16").view("float16")
    for values in (every, every[np.isfinite(every)], every[~np.isposinf(every) & ~np.isnan(every)]):
        widened = tb.asarray(values).astype("float32").numpy()
        assert widened.tobytes() == values.astype("float32").tobytes()


@pytest.mark.parametrize(
    "shapes",
    [((1701, 1699), (1699, 1703)), ((3, 2**22 + 1), (2**22 + 1, 2)), ((5, 1, 1900, 900), (2, 900, 3))],
    ids=str,
)
def test_a_float_product_in_blocks_is_whole(cpu, shapes):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-1, 2, shape).astype("float32") for shape in shapes)
    same(tb.asarray(a) @ tb.asarray(b), a @ b)
