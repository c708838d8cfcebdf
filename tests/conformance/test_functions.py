"""Each function of the catalogue, against NumPy."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import DEVICE_DTYPES, close, same, sample
from support.catalogue import ANY_DTYPE, FLOATS, ON_THE_HOST, operand, results_of


def pairs(function, a):
    return zip(results_of(function(tb, tb.asarray(a))), results_of(function(np, a)), strict=True)


@pytest.mark.parametrize("name", ANY_DTYPE)
def test_function_is_exact_for_every_dtype(client, name):
    for dtype in DEVICE_DTYPES:
        if (name, dtype) != ("astype", "uint64"):  # NumPy would promote the sum to float64
            for actual, expected in pairs(ANY_DTYPE[name], operand(dtype)):
                same(actual, expected)


@pytest.mark.parametrize("name", FLOATS)
def test_function_of_floats(client, name):
    for dtype, tolerance in (("float32", 1e-5), ("float16", 4e-3)):
        for actual, expected in pairs(FLOATS[name], operand(dtype)):
            assert actual.dtype == dtype
            close(actual, expected, rtol=tolerance, atol=tolerance * 10)


@pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")
@pytest.mark.parametrize("name", ON_THE_HOST)
def test_routine_is_right_and_falls_back_visibly(pool, backend, name):
    with tb.connect(pool.address, backend=backend, host_threshold=0) as client:
        for dtype in ("float32", "float64"):
            for actual, expected in pairs(ON_THE_HOST[name], operand(dtype)):
                assert actual.dtype == expected.dtype
                close(actual, expected, atol=1e-4)
            assert bool(client.stats().fallbacks) == (client.engine == "wgpu")


def test_a_matrix_that_cannot_be_decomposed_raises_at_the_read(cpu):
    for function, matrix in ((tb.linalg.inv, tb.zeros((3, 3))), (tb.linalg.svdvals, tb.full((3, 3), tb.inf))):
        with pytest.raises(np.linalg.LinAlgError):
            function(matrix).numpy()


EINSUMS = {
    "ij->": [(3, 4)],
    "ii": [(4, 4)],
    "iij->ji": [(3, 3, 2)],
    "ba": [(3, 4)],
    "i,j": [(3,), (4,)],
    "bij,bjk->bki": [(2, 3, 4), (2, 4, 5)],
    "ij,ij->i": [(3, 1), (3, 4)],
    "...ij,...j->...i": [(2, 1, 3, 4), (5, 4)],
    "a...,a...": [(3, 2), (3, 4, 2)],
    "ab,bc,cd,d->a": [(2, 3), (3, 4), (4, 5), (5,)],
    "abc, cbd , ->da": [(2, 3, 4), (4, 3, 1), ()],
    "ij,jk->ik": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("subscripts", EINSUMS)
def test_einsum(client, subscripts):
    arrays = [sample(shape, seed=seed) for seed, shape in enumerate(EINSUMS[subscripts])]
    same(tb.einsum(subscripts, *map(tb.asarray, arrays)), np.einsum(subscripts, *arrays))


@pytest.mark.parametrize("subscripts", ["ij,jk", "ij", "ijk,ij", "ij,ij->x", "ij,ij->ii", "i1,i1", "ii,ij"])
def test_einsum_refuses_what_numpy_does(cpu, subscripts):
    with pytest.raises(ValueError, match=r"\w+ \w+ \w+"):
        tb.einsum(subscripts, tb.ones((2, 3)), tb.ones((2, 3)))


def test_methods(client):
    a = sample((2, 3, 4))
    calls = "sum(1) cumsum() cumsum(1) transpose(2,0,1) transpose() ravel() flatten() clip(-1,2)"
    more = "argmax(0) var(1,ddof=1) reshape(6,4).nonzero()[1] real imag max(axis=(0,2),keepdims=True).squeeze()"
    rest = "cumprod(0) take([0,2],1) repeat(2) dot(x.mT) dot(x[0,0]) dot(2) swapaxes(0,-1) __divmod__(3)[1]"
    for call in f"{calls} {more} {rest} __truediv__(7).round(2) __mul__(7).round(-1)".split():
        close(eval(f"x.{call}", {"x": tb.asarray(a)}), eval(f"x.{call}", {"x": a}))
    x = tb.asarray([[1.26, 3]])
    assert (3 in x, 4 in x, round(x[0, 0]), round(x[0, 0], 1), x.itemsize) == (True, False, 1, 1.3, 4)
