"""Every row of the elementwise table, for every dtype that the device has, against NumPy."""

import itertools

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import DEVICE_DTYPES, same, sample
from tensorbroker_protocol.ops.dtypes import ALL
from tensorbroker_protocol.ops.elementwise import ELEMENTWISE

ROWS = [
    row for row in ELEMENTWISE.values() if row.name not in ("erf", "from_bfloat16", "scramble", "where")
]  # see test_special.py
TINY = np.finfo("float32").tiny
# GPUs may flush subnormals to zero, so none is an input here, and one may stand for zero in a result.
EDGES = [0, 1e-30, 1e-5, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 15, 88.5, 100, 165, 1000, 1e4, 2**24, 1e20, 3e38, np.inf]
APPROXIMATE = {"pow", "hypot", "atan2", "logaddexp"} | {
    *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh"),
    *("exp", "expm1", "log", "log10", "log1p", "log2"),
}


def values_of(dtype, count):
    rng = np.random.default_rng(0)
    if dtype == "bool":
        return np.array([False, True])
    if dtype == "float16":
        with np.errstate(over="ignore"):
            return np.concatenate([values_of("float32", count), [6e-8, -6.1e-5, 65504]]).astype(dtype)
    if dtype == "float32":
        spread = rng.choice([-1, 1], count) * 10 ** rng.uniform(-6, 6, count)
        return np.array([*EDGES, *(-float(x) for x in EDGES), np.nan, *rng.uniform(-2, 2, count), *spread], dtype)
    limits = np.iinfo(dtype)
    small = [n for n in (-769, -100, -5, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100) if limits.min <= n]
    random = rng.integers(limits.min, limits.max, 8, dtype)
    return np.concatenate([np.array([*small, limits.min, limits.max], dtype), random])


def operands_of(row, dtype):
    if row.arity == 1:
        return [values_of(dtype, 2000)]
    a, b = (grid.ravel() for grid in np.meshgrid(*[values_of(dtype, 20)] * 2))
    keep = b >= 0 if row.name == "pow" and "int" in dtype else slice(None)
    return [a[keep], b[keep]]


def assert_matches(name, actual, operands):
    function = getattr(np, name)
    with np.errstate(all="ignore"):
        expected = function(*operands)
        if name in APPROXIMATE and expected.dtype.kind == "f":
            expected = function(*(x.astype("float64") for x in operands)).astype(expected.dtype)
        assert actual.dtype == expected.dtype
        right = actual == expected
        if expected.dtype == np.float16:
            right |= (name in APPROXIMATE) & (np.abs(actual - expected) <= np.abs(np.spacing(expected)))
            right |= np.isnan(actual) & np.isnan(expected)
        if expected.dtype == np.float32:
            # pow multiplies its logarithm's error by the exponent.
            scale = np.maximum(1, np.abs(np.log(np.abs(expected))) / 4) if name == "pow" else 1
            slack = 1e-6 * scale * np.abs(expected) + (1e-7 if name == "logaddexp" else 0)
            right |= (name in APPROXIMATE) & np.isfinite(expected) & (np.abs(actual - expected) <= slack)
            right |= (np.abs(expected) < TINY) & (np.abs(actual) < TINY) & (name != "nextafter")
            if name not in ("maximum", "minimum", "logaddexp"):
                right &= np.signbit(actual) == np.signbit(expected)
            right |= np.isnan(actual) & np.isnan(expected)
    wrong = [(*(x[i] for x in operands), actual[i], expected[i]) for i in np.flatnonzero(~right)[:8]]
    assert not wrong, f"{name} of {operands[0].dtype}: (operands, got, expected) {np.array(wrong).tolist()}"


@pytest.mark.parametrize("row", [row for row in ROWS if row.name != "imag"], ids=lambda row: row.name)
def test_op_matches_numpy(client, row):
    for dtype in row.accepts.intersection(DEVICE_DTYPES):
        operands = operands_of(row, dtype)
        result = getattr(tb, row.name)(*map(tb.asarray, operands))
        assert_matches(row.name, result.numpy(), operands)


@pytest.mark.parametrize("dtype", sorted(ALL.difference(DEVICE_DTYPES)))
def test_cpu_worker_has_the_remaining_dtypes(cpu, dtype):
    for row in ROWS:
        if dtype in row.accepts:
            operands = [(sample(9, seed=seed) / 2).astype(dtype) for seed in range(row.arity)]
            with np.errstate(all="ignore"):
                same(getattr(tb, row.name)(*map(tb.asarray, operands)), getattr(np, row.name)(*operands))


@pytest.mark.parametrize("source", DEVICE_DTYPES)
def test_casts_match_numpy(client, source):
    for target in DEVICE_DTYPES:
        values = values_of(source, 50)
        if "float" in source and "int" in target:
            # NumPy leaves a float outside the integer's range undefined.
            limits = np.iinfo(target)
            values = values[(values.astype("float64") > limits.min - 1) & (values.astype("float64") < limits.max)]
        with np.errstate(over="ignore"):
            same(tb.asarray(values).astype(target)[::-1], values.astype(target)[::-1])


@pytest.mark.parametrize("source", ["int8", "int32", "uint32"])
@pytest.mark.parametrize("target", ["int64", "uint64"])
def test_ops_fused_with_a_widening_cast(client, source, target):
    values = values_of(source, 0)
    for op in (lambda xp, x: xp.sign(x), lambda xp, x: abs(x), lambda xp, x: x // 2, lambda xp, x: x >> x):
        same(op(tb, tb.asarray(values).astype(target)), op(np, values.astype(target)))


@pytest.mark.parametrize("dtype", DEVICE_DTYPES)
def test_where_and_scalars_keep_every_bit(client, dtype):
    values = values_of(dtype, 5)
    mask = np.arange(values.size) % 2 == 0
    for number in (values.min().item(), values.max().item(), values[1].item()):
        same(tb.where(tb.asarray(mask), tb.asarray(values), number), np.where(mask, values, number))


def test_operands_broadcast(client):
    shapes = [(), (4,), (3, 1), (3, 4), (2, 1, 1), (2, 3, 4), (0, 1, 4)]
    for first, second in itertools.combinations(shapes, 2):
        if {first[:1], second[:1]} != {(0,), (2,)}:
            a, b = sample(first), sample(second, seed=1)
            same(tb.asarray(a) - tb.asarray(b), a - b)


def test_fused_chain_rounds_as_separate_ops_do(client):
    a, b = np.float32([1e4, 1e8, np.inf, 1 + 2**-12]), np.float32([1e-5, 1, 2, -1 - 2**-11])
    x, y = tb.asarray(a), tb.asarray(b)
    with np.errstate(all="ignore"):
        same((x + y) - x, (a + b) - a)
        same(x - x, a - a)
        same(x * x + y, a * a + b)
        same(x / x, a / a)


def test_exact_quotients_roots_and_logarithms_are_exact(client):
    n = np.arange(1, 2001, dtype="float32")
    same(tb.asarray(n[:, None] * n[:200]) / tb.asarray(n[:200]), np.repeat(n[:, None], 200, 1))
    same(tb.sqrt(tb.asarray(n * n)), n)
    same(tb.log2(tb.asarray(2 ** n[:100])), n[:100])


def test_kernels_give_exact_decimal_logarithms(wgsl):
    # NumPy's own are off by one bit on processors with AVX-512, so the CPU worker's are too.
    same(tb.log10(tb.asarray([10.0**n for n in range(1, 10)])), np.arange(1, 10, dtype="float32"))


def test_logical_ops_and_clip(client):
    a, b = sample((5, 4)), sample((5, 4), "int32", seed=1)
    for name in ("logical_and", "logical_or", "logical_xor"):
        same(getattr(tb, name)(tb.asarray(a), tb.asarray(b)), getattr(np, name)(a, b))
    same(tb.logical_not(tb.asarray(a)), np.logical_not(a))
    same(tb.clip(tb.asarray(a), -1, 2.5), np.clip(a, -1, 2.5))
    same(tb.clip(tb.asarray(b.astype("uint8")), -5, 300), b.astype("uint8"))
    same(tb.imag(tb.asarray(a)), np.imag(a))


def test_negative_integer_power_raises_at_the_read(client):
    base = tb.asarray([2, 3, 4])
    with pytest.raises(ValueError, match="negative integer powers"):
        (base ** tb.asarray([1, -1, 2])).numpy()
    same(base ** tb.asarray([1, 0, 2]), [2, 1, 16])


def test_comparing_with_a_number_beyond_the_dtype(client):
    for a in (np.uint8([0, 255]), np.uint64([0, 2**63]), np.int64([-5, 5])):
        for number in (-(2**70), -1, 300, 2**63, 2**64):
            same(tb.asarray(a) < number, a < number)
            same(tb.not_equal(number, tb.asarray(a)), a != number)
            assert int(tb.searchsorted(tb.asarray(a), number)) == sum(value < number for value in a.tolist())


def test_any_nonzero_byte_is_true(client):
    flags = np.array([0, 1, 2, 255], "uint8").view("bool")
    same(tb.sum(tb.asarray(flags)), np.int64(3))


@pytest.mark.parametrize("shape", [(300_001,), (7, 50_000), (3, 5, 30_001), (90_000, 3)], ids=str)
def test_long_chains_over_large_tensors(client, shape):
    def work(xp, x, row):
        shared = xp.astype(x * 3 - row, xp.int32)
        total = xp.astype(xp.where(shared > 0, shared * shared, shared // 2), xp.float32) + xp.flip(x)
        for _ in range(20):
            total = abs(total) - x
        return total, shared

    a, row = sample(shape), sample(shape[-1], seed=1)
    for actual, expected in zip(work(tb, tb.asarray(a), tb.asarray(row)), work(np, a, row)):
        same(actual, expected)


def test_powers_by_one_number(client):
    a = values_of("float32", 200)
    for exponent in (2, 3, 4):
        assert_matches("pow", (tb.asarray(a) ** exponent).numpy(), [a, np.full_like(a, exponent)])
