"""The elementwise ops that NumPy lacks, and the random numbers that are made from one of them."""

import numpy as np
import pytest
import scipy.special
import scipy.stats

import tensorbroker as tb
from support.arrays import close, same
from support.pools import run_python
from tensorbroker._tensor.operands import elementwise


def test_erf(client):
    a = np.float32([*np.linspace(-6, 6, 4001), 1e-20, -1e-5, np.inf, -np.inf, np.nan, 1e30])
    close(tb.Tensor(elementwise("erf", tb.asarray(a))), scipy.special.erf(a.astype("float64")), rtol=5e-7, atol=0)


def test_erf_and_expm1_of_wider_dtypes(cpu):
    a = np.linspace(-7, 7, 40_001)
    close(tb.Tensor(elementwise("erf", tb.asarray(a))), scipy.special.erf(a), rtol=1e-14, atol=0)
    assert tb.expm1(tb.asarray([complex(np.inf, 0), complex(-np.inf, np.inf)])).tolist() == [np.inf, -1]


def test_the_hash_gives_threefrys_published_answers(client):
    keys = np.uint64([0, 2**64 - 1, 0x03707344_13198A2E])
    counters = np.uint64([0, 2**64 - 1, 0x85A308D3_243F6A88])
    answers = np.uint64([0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C])
    same(tb.Tensor(elementwise("scramble", tb.asarray(keys), tb.asarray(counters))), answers)


def test_one_seed_gives_the_same_numbers_on_every_backend(cpu, wgsl):
    def draws(device):
        tb.random.seed(7)
        return [
            tb.random.uniform(-1, 3, (50, 3), device=device),
            tb.random.uniform(size=99, dtype="float16", device=device),
            tb.random.integers(-5, 1000, 99, dtype="int16", device=device),
            tb.random.integers(-(2**63), 2**63, 9, device=device),
            tb.random.permutation(3000, device=device),
            tb.random.normal(size=5000, device=device),
        ]

    (*exact, normal), (*expected, expected_normal) = draws(wgsl.device), draws(cpu.device)
    for actual, wanted in zip(exact, expected):
        same(actual, wanted.numpy())
    close(normal, expected_normal.numpy(), atol=1e-5)
    assert wgsl.stats().fallbacks == {}


def test_draws_have_their_distributions(client):
    uniform, normal = tb.random.uniform(size=50_000, seed=1).numpy(), tb.random.normal(2, 3, 50_000, seed=1).numpy()
    assert 0 <= uniform.min() < uniform.max() < 1
    assert scipy.stats.kstest(uniform, "uniform").pvalue > 0.01
    assert scipy.stats.kstest((normal - 2) / 3, scipy.special.ndtr).pvalue > 0.01
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.02
    assert scipy.stats.chisquare(np.bincount(tb.random.integers(3, 10, 7000, seed=1).numpy())[3:]).pvalue > 0.01
    rows = np.arange(40).reshape(20, 2)
    shuffled = tb.random.permutation(rows, seed=1).tolist()
    assert sorted(shuffled) == rows.tolist() != shuffled


def test_each_call_draws_afresh_and_compiles_nothing(client):
    noisy = tb.compile(lambda x: x + tb.random.uniform(size=4))
    fixed = tb.compile(lambda x: x + tb.random.uniform(size=4, seed=3))

    def distinct(function):
        return len({function(np.zeros(4, "float32")).numpy().tobytes() for _ in range(5)})

    assert (distinct(noisy), distinct(fixed), distinct(lambda x: tb.random.normal(x))) == (5, 1, 5)
    compiles = client.stats().compiles
    assert (distinct(noisy), distinct(lambda x: tb.random.normal(x)), client.stats().compiles) == (5, 5, compiles)


def test_forked_children_draw_different_numbers(pool):
    code = """
    tb.connect(sys.argv[1], backend="cpu")
    os.fork() and os.wait()
    print(int(tb.random.integers(2**62)))
    """
    assert len(set(run_python(code, pool.address).split())) == 2


def test_impossible_draws_are_refused(cpu):
    for call in ("integers(3, 3)", "integers(300, dtype='uint8')", "normal(0, -1)", "uniform(np.ones(2), size=3)"):
        with pytest.raises(ValueError, match=r"no integer|not fit|negative|broadcast"):
            eval(f"tb.random.{call}")
