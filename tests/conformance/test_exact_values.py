"""Values that a careless conversion would change: large integers, parts of complex numbers, and bytes."""

import itertools
import operator

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close, same

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
TIMES = [1700000001, 1700000003, 1700000002, 1700000063]
WIDE = ["int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize("dtype", WIDE)
def test_integers_compare_with_a_float_by_all_their_digits(client, dtype):
    a = np.array([0, 2, 3, *TIMES], dtype)
    x, ordered = tb.asarray(a), np.sort(a)
    for number in (1700000002.0, 1700000002.5, 2.5, -0.5, 1e30, np.inf, -np.inf, np.nan):
        for compare in COMPARISONS:
            same(compare(x, number), compare(a, number))
        for name in ("less", "less_equal", "greater", "greater_equal"):
            same(getattr(tb, name)(number, x), getattr(np, name)(number, a))
        for side in ("left", "right"):
            same(tb.searchsorted(tb.asarray(ordered), number, side=side), np.searchsorted(ordered, number, side))


@pytest.mark.parametrize("dtype", WIDE)
def test_integers_cancel_before_they_are_rounded(client, dtype):
    a = np.array([*TIMES, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    x = tb.asarray(a)
    for work in (
        lambda x: x - 1700000002.25,
        lambda x: 1700000002.0 - x,
        lambda x: -1.7e9 + x,
        lambda x: x[:4] % 60.0,
    ):
        assert work(x).dtype == "float32"
        close(work(x), work(a), rtol=3e-7)
    assert float(x[:2].std()) == 1
    close(x[:4].reshape(2, 2).var(axis=0, ddof=1), a[:4].reshape(2, 2).var(axis=0, ddof=1))
    close(x.std(), a.std())
    close(x.mean(), a.mean())
    if dtype.startswith("int"):
        assert float(tb.asarray([TIMES[0], -TIMES[1], -1], dtype=dtype).mean()) == -1


@pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_the_parts_of_complex_numbers_are_views(pool, backend, host_threshold, dtype):
    def program(z):
        real, row = z.real, z.imag[1]
        z.imag[:] = 1
        real[0, ::2] += 5
        z[1] *= 2
        z.T.imag[[0, 2], 0] = row[:2]
        z.real -= 1
        z[0].imag = z[1].real
        return z, real, row

    a = (np.arange(6).reshape(2, 3) + 7j).astype(dtype)
    with tb.connect(pool.address, backend=backend, host_threshold=host_threshold):
        for run in (program, tb.compile(lambda z: program(z.copy()))):
            for ours, expected in zip(run(tb.asarray(a)), program(a.copy())):
                same(ours, expected)
        pairs = np.array(
            [*itertools.product([0.0, -0.0, 1.5, -2, np.inf, -np.inf, np.nan], repeat=2)], a.real.dtype
        )
        z = tb.zeros(len(pairs), dtype=dtype)
        z.real, z.imag = pairs.T
        back = z.numpy().view(pairs.dtype).reshape(-1, 2)
        np.testing.assert_array_equal(back, pairs)
        assert (np.signbit(back) == np.signbit(pairs))[pairs == 0].all()
        with pytest.raises(ValueError, match="broadcast"):
            tb.broadcast_to(z, (2, *z.shape)).imag[0] = 1
        with tb.tidy() as scope:
            kept = scope.keep((z * 0 + 1j)[:2].imag)
        same(kept, np.ones(2, pairs.dtype))


def test_bytes_are_the_elements(cpu):
    a = np.arange(6, dtype="int32").reshape(2, 3)
    assert bytes(tb.asarray(a).T) == bytes(a.T)
