"""tensorbroker.numpy.random: NumPy's numbers for a seed, and the worker's without one."""

import copy
import inspect
import multiprocessing
import pickle

import numpy as np
import pytest
import scipy.stats

import tensorbroker as tb
import tensorbroker.numpy as tnp
from support.arrays import same

pytestmark = pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning", "ignore:.*fork:DeprecationWarning")


@pytest.fixture(autouse=True)
def no_global_seed():
    tnp.random.seed()
    yield
    tnp.random.seed()


def in_children(*works):
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    for work in works:
        (child := context.Process(target=lambda work=work: results.put(work()))).start()
        child.join()
        assert child.exitcode == 0
    return [results.get() for _ in works]


@pytest.mark.parametrize(
    ("name", "given", "law"),
    [
        ("random", (), scipy.stats.uniform()),
        ("uniform", (2, 5), scipy.stats.uniform(2, 3)),
        ("normal", (1, 2), scipy.stats.norm(1, 2)),
        ("lognormal", (0, 0.5), scipy.stats.lognorm(0.5)),
        ("exponential", (2,), scipy.stats.expon(scale=2)),
        ("standard_exponential", (), scipy.stats.expon()),
        ("standard_cauchy", (), scipy.stats.cauchy()),
        ("laplace", (1, 2), scipy.stats.laplace(1, 2)),
        ("gumbel", (1, 2), scipy.stats.gumbel_r(1, 2)),
        ("logistic", (1, 2), scipy.stats.logistic(1, 2)),
        ("rayleigh", (2,), scipy.stats.rayleigh(scale=2)),
        ("weibull", (2,), scipy.stats.weibull_min(2)),
        ("pareto", (3,), scipy.stats.lomax(3)),
        ("gamma", (2,), scipy.stats.gamma(2)),
    ],
)
def test_a_seed_gives_numpys_numbers_and_no_seed_the_workers(cpu, name, given, law):
    ours, theirs = (getattr(xp.random.default_rng(42), name)(*given, size=20_000) for xp in (tnp, np))
    same(ours, theirs)
    drawn = getattr(tnp.random.default_rng(), name)(*given, size=20_000)
    assert (type(drawn), drawn.dtype) == (tnp.ndarray, float)
    assert (drawn._here() is None) == (name != "gamma")
    assert scipy.stats.kstest(np.asarray(drawn), law.cdf).pvalue > 1e-7


@pytest.mark.parametrize(
    "program",
    [
        "np.random.seed(3); r = np.random",
        "numpy.random.seed(3); r = np.random",
        "r = np.random.RandomState(); r.seed(3)",
        "r = np.random.RandomState(); r.set_state(numpy.random.RandomState(3).get_state())",
        "r = np.random.default_rng(); r.bit_generator.state = numpy.random.PCG64(3).state",
        "r = np.random.Generator(np.random.Philox(3))",
        "r = np.random.default_rng(np.random.SeedSequence(3)).spawn(2)[1]",
        "r = copy.deepcopy(np.random.default_rng(3))",
    ],
)
def test_every_way_to_give_a_seed_counts(cpu, program):
    drawn = []
    for xp in (tnp, np):
        exec(program, names := {"np": xp, "numpy": np, "copy": copy})
        drawn.append(names["r"].normal(size=5000))
    same(*drawn)


DRAWS = {
    "permutation": lambda rng, x: rng.permutation(x),
    "normal": lambda rng, x: x + rng.normal(size=x.shape),
    "two, used in reverse": lambda rng, x: [rng.random(50), rng.gamma(2, size=50), rng.random(50)][::-2][0] - x,
    "choice": lambda rng, x: rng.choice(x, 50),
    "shuffle": lambda rng, x: (rng.shuffle(y := x * 2), y)[1],
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_compiled_function_draws_afresh_and_follows_a_seed(cpu, name):
    x, draw = np.arange(50.0), DRAWS[name]
    compiled = tb.compile(lambda x: draw(tnp.random, x))
    assert len({compiled(tnp.array(x)).tobytes() for _ in range(3)}) == 3
    tnp.random.seed(7)
    ours = [compiled(tnp.array(x)) for _ in range(3)]
    theirs = np.random.RandomState(7)
    for result in ours:
        same(result, draw(theirs, x))


def test_a_seed_inside_a_compiled_function_gives_each_call_the_same(cpu):
    compiled = tb.compile(lambda x: x + tnp.random.default_rng(1).normal(size=3))
    for _ in range(2):
        same(compiled(tnp.zeros(3)), np.random.default_rng(1).normal(size=3))


def test_forked_children_follow_their_own_seeds_in_a_compiled_function(cpu):
    compiled, x = tb.compile(lambda x: tnp.random.permutation(x)), tnp.arange(20)
    compiled(x)
    found = in_children(*[lambda n=n: (tnp.random.seed(n), compiled(x).tolist())[1] for n in (1, 2)])
    assert found == [np.random.RandomState(n).permutation(20).tolist() for n in (1, 2)]


def test_a_draw_that_a_compiled_function_cannot_repeat_is_refused(cpu):
    with pytest.raises(tb.Unsupported, match="only once"):
        tb.compile(lambda x: (tnp.random.shuffle([1, 2]), x)[1])(tnp.zeros(2))
    with pytest.raises(tb.Unsupported, match="cannot be arrays"):
        tb.compile(lambda x: tnp.random.poisson(x))(tnp.ones(2))


def test_the_rest_of_random(cpu):
    rng, x = tnp.random.default_rng(3), tnp.arange(5000)
    same(rng.normal(size=4), np.random.default_rng(3).normal(size=4))
    same(tnp.unique(tnp.random.default_rng().integers(2, 5, 5000, endpoint=True)), [2, 3, 4, 5])
    rng.shuffle(x)
    assert not tnp.array_equal(x, tnp.sort(x)) and tnp.array_equal(tnp.sort(x), np.arange(5000))
    assert tnp.unique(rng.choice(x, 100, replace=False)).size == 100
    assert len({child.random() for child in rng.spawn(3)}) == 3
    with pytest.raises(ValueError, match="scale"):
        tnp.random.normal(0, -1, 5000)
    tnp.random.seed(4)
    same(tnp.random.rand(2, 3), (stream := np.random.RandomState(4)).rand(2, 3))
    assert scipy.stats.uniform.rvs() == stream.rand()
    noisy = tb.compile(lambda x: x + rng.normal(size=3))
    assert not tnp.array_equal(noisy(tnp.zeros(3)), noisy(tnp.zeros(3)))


@pytest.mark.parametrize("kind", ["default_rng", "RandomState"])
def test_other_libraries_draw_from_these_generators_and_their_copies(cpu, kind):
    ours, theirs = (getattr(module.random, kind)(5) for module in (tnp, np))
    for _ in range(2):
        drawn = [scipy.stats.random_correlation.rvs([0.5, 1.5], random_state=x) for x in (ours, theirs)]
        np.testing.assert_array_equal(*drawn)
        same(ours.multivariate_normal([0], [[1]], 3), theirs.multivariate_normal([0], [[1]], 3))
        ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    assert type(scipy.stats.genpareto.rvs(1, size=2, random_state=ours)) is np.ndarray
    assert type(ours.random(2)) is tnp.ndarray
    assert inspect.signature(ours.normal) == inspect.signature(theirs.normal)


def test_forked_children_draw_their_own_numbers(cpu):
    rng, state = tnp.random.default_rng(), tnp.random.RandomState()
    first, second = in_children(*[lambda: (rng.random(), state.rand(), tnp.random.rand())] * 2)
    assert len({*first, *second}) == 6
