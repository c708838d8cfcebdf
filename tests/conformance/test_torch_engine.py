"""What the torch engine has beyond wgpu's dtypes and ops, and where PyTorch itself differs from NumPy."""

import contextlib
import itertools
import platform

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close, same, sample
from support.catalogue import CALLS, operand, results_of
from support.pools import until, usage
from tensorbroker_protocol.host.linux import usable_cores
from tensorbroker_protocol.ops.dtypes import INTEGERS
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE

pytestmark = pytest.mark.parametrize("engine", ["torch"], ids=["on_torch"], indirect=True)
SIZES = [0, 1e-300, 1e-9, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 100, 710, 2**53, 1e300, np.inf]
PARTS = [0.3, -0.5, 1.5, -2, 2.5, 7]


@pytest.mark.parametrize("dtype", ["float64", "complex64", "complex128"])
def test_elementwise_ops_of_the_wide_dtypes_run_there(client, dtype):
    reals = [*SIZES, *(-float(size) for size in SIZES), np.nan]
    values = np.array(
        reals if dtype == "float64" else [*itertools.starmap(complex, itertools.product(PARTS, PARTS))]
    )
    for row in ELEMENTWISE.values():
        if dtype in row.accepts and row.name not in ("erf", "where"):
            operands = [grid.astype(dtype) for grid in np.meshgrid(*[values] * row.arity)]
            with np.errstate(all="ignore"):
                expected = getattr(np, row.name)(*operands)
            actual = getattr(tb, row.name)(*map(tb.asarray, operands)).numpy()
            tolerance = 64 * np.finfo(dtype).eps
            np.testing.assert_allclose(actual, expected, tolerance, 1e-307, err_msg=row.name, strict=True)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_infinities_and_nans_are_numpys(client, dtype):
    parts = [0, 1, -2.5, 800, -800, np.inf, -np.inf, np.nan]
    values = np.array([*itertools.starmap(complex, itertools.product(parts, parts))], dtype)
    for row in ELEMENTWISE.values():
        if dtype in row.accepts and row.name != "where":
            operands = np.meshgrid(*[values] * row.arity, sparse=True)
            with np.errstate(all="ignore"):
                expected = getattr(np, row.name)(*operands)
                if row.name == "expm1":  # the Array API has values for cases in which NumPy gives NaN
                    expected = np.where(np.isfinite(values), expected, np.exp(values) - 1)
            for _ in range(4):  # after which a card would replay a graph
                actual = getattr(tb, row.name)(*map(tb.asarray, operands)).numpy()
            odd = ~np.isfinite(np.broadcast_arrays(expected, actual, *operands)).all(0)
            for part in (np.real, np.imag):
                np.testing.assert_allclose(part(actual[odd]), part(expected[odd]), 1e-5, 1e-30, err_msg=row.name)


def test_complex_sums_keep_their_parts_apart(client):
    a = np.array([complex(np.inf, 1), complex(2, -np.inf), 0])
    same(tb.asarray(a) + tb.asarray(a), a + a)
    same(tb.asarray(a[2:]) ** tb.asarray(a[2:]), a[2:] ** a[2:])


def test_float64_rounds_once_on_its_way_to_float16(client):
    a = np.array(
        [1 + 2**-11 + 2**-40, 1 + 2**-11, -1 - 3 * 2**-11 + 2**-40, 65519.999999, 1e300, np.nan, 2**-25 + 2**-60]
    )
    with np.errstate(over="ignore"):
        same(tb.asarray(a).astype("float16"), a.astype("float16"))


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_every_function_runs_there_and_agrees_with_the_numpy_engine(client, pools, dtype):
    expected = {}
    with tb.connect(pools("numpy").address, backend="cpu") as reference:
        for name, function in CALLS.items():
            if dtype == "float64" or not ("sort" in name or "unique" in name):
                with contextlib.suppress(TypeError):
                    expected[name] = [x.numpy() for x in results_of(function(tb, tb.asarray(operand(dtype))))]
        assert (reference.engine, len(expected) > len(CALLS) / 2) == ("numpy", True)
    for name, wanted in expected.items():
        # A decomposition's vectors may have either sign.
        loosely = np.abs if name.split(".")[-1] in ("eigh", "qr", "svd") else np.asarray
        for actual, array in zip(results_of(CALLS[name](tb, tb.asarray(operand(dtype)))), wanted, strict=True):
            slack = 1e-5 if array.dtype in ("float32", "complex64") else 1e-9
            np.testing.assert_allclose(loosely(actual.numpy()), loosely(array), slack, slack, err_msg=name)


def test_a_singular_matrix_fails_its_owner_alone(client):
    singular, other = tb.linalg.inv(tb.ones((3, 3))), tb.linalg.det(tb.eye(3) * 2)
    with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
        tb.eval(singular, other)
    close(other, np.float32(8))


def test_an_inverse_transform_ignores_what_no_real_signal_has(client):
    a = sample((3, 9)) + 1j * sample((3, 9), seed=1)
    for n in (1, 2, 8, 9, 16, 17, 40):
        close(tb.fft.irfft(tb.asarray(a), n=n), np.fft.irfft(a, n), atol=1e-5)


def test_nan_of_either_sign_sorts_last(client):
    a = np.tile(np.float32([np.nan, 1, -np.nan, -np.inf, 0, -0.0, np.inf]), 1000)
    same(tb.argsort(tb.asarray(a)), np.argsort(a, kind="stable"))
    same(tb.searchsorted(tb.sort(tb.asarray(a)), tb.asarray(a[:7])), np.searchsorted(np.sort(a), a[:7]))


@pytest.mark.parametrize("dtype", sorted(INTEGERS))
def test_products_of_integers_wrap(client, dtype):
    limits = np.iinfo(dtype)
    a = np.random.default_rng(0).integers(limits.min, limits.max, (2, 9, 70), dtype)
    same(tb.asarray(a) @ tb.asarray(a).mT, a @ a.mT)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
def test_a_long_product_runs_in_blocks(client, dtype):
    depth = 2**25 if client.backend == "gpu" else 2**17
    a, b = sample((130, 1), dtype), sample((1, 131), dtype, seed=1)
    ends = (tb.arange(depth) % (depth - 1) == 0).astype(dtype)
    same((tb.asarray(a) * ends) @ tb.broadcast_to(tb.asarray(b), (depth, 131)), 2 * a @ b)


def test_images_of_many_sizes_share_a_weights_few_layouts(serve, backend):
    address, w = serve().address, sample((64, 64, 3, 3))
    with tb.connect(address, backend=backend) as client:
        shared = tb.publish("filters", w)
        for side in range(8, 38):
            same(tb.nn.conv2d(tb.ones((1, 64, side, side)), shared)[0, :, 1, 2], w.sum((1, 2, 3)))
        asked = usage(address, client.worker.pid).requests
        until(lambda: client.stats() and usage(address, client.worker.pid).requests > asked)
        assert backend == "gpu" or 0 < usage(address, client.worker.pid).pooled_bytes <= 6 * w.nbytes


@pytest.mark.parametrize("rows", [1, 24, max(8192, 129 * usable_cores())])
def test_sibling_products_keep_their_own_columns_and_biases(client, backend, rows):
    x, arrays = sample((rows, 64)), {"q": sample((64, 64), seed=1), "k": sample((16, 64), seed=2)}
    arrays |= {"v": sample((64, 32), seed=3), "q_bias": sample((64,), seed=4), "v_bias": sample((32,), seed=5)}

    def layer(xp, x, w):
        return xp.concat([x @ w["q"] + w["q_bias"], x @ w["k"].T, x @ w["v"] + w["v_bias"]], axis=1)

    weights = tb.publish("siblings", arrays)
    for _ in range(2):
        tb.eval(given := tb.asarray(x))
        before = client.stats().dispatches
        same(layer(tb, given, weights), layer(np, x, arrays))
    if backend == "cpu" and platform.machine() == "x86_64":
        # Beside the concatenation, there is one product, or else three that are large enough to take their biases.
        assert client.stats().dispatches - before == (2 if rows <= 128 else 4)
    for name, array in arrays.items():
        same(weights[name], array)
    tb.unpublish("siblings")


def test_a_row_is_taken_over_only_by_a_layer_that_has_no_other_reader(client):
    x, weights = sample((5, 64)), tb.publish("linear", {"w": (w := sample((64, 64), seed=1)), "b": w[0]})
    product = tb.asarray(x) @ weights["w"]
    tb.eval(shifted := product + weights["b"], turned := (tb.asarray(w) @ weights["w"]).T + weights["b"], product)
    same(shifted - product, np.broadcast_to(w[0], x.shape))
    same(turned, (w @ w).T + w[0])
    same(weights["b"] + tb.asarray(x) @ weights["w"] + weights["b"], x @ w + 2 * w[0])
    tb.unpublish("linear")


def test_a_tensor_of_more_than_two_billion_elements(client):
    count = 2**31 + 6 if client.backend == "gpu" else 2**20 + 6
    x = tb.zeros(count, dtype="uint8") + 1
    x[-2] = 7
    y = x[::-1] * 2
    same(y[:3], np.uint8([2, 14, 2]))
    assert int(tb.argmax(x)) == count - 2


def test_repeated_calls_see_new_inputs_scalars_and_bad_indices(client):
    table = tb.publish("rows", array := sample((50, 8)))
    model = tb.compile(lambda ids: tb.maximum(table[ids] @ table.T, 0))
    kept = []
    for number in range(60):
        ids = np.array([number, -number])
        if number < 50:
            kept.append((model(ids), np.maximum(array[ids] @ array.T, 0)))
            same(kept[-1][0] + number, kept[-1][1] + number)
        else:
            with pytest.raises(IndexError, match="out of range"):
                model(ids).numpy()
    for actual, expected in kept:
        same(actual * 1, expected)
    tb.unpublish("rows")
