"""Work whose results keep coming back stays in the client, and all other large work goes to the worker."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import tensorbroker as tb
import tensorbroker.numpy as tnp
from support.arrays import close, same
from support.local_work import never_keep

pytestmark = pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning")
SIZE = 10_000


def names(xp, size=SIZE):
    x = xp.linspace(1, 2, size)
    return {"np": xp, "numpy": np, "x": x, "k": xp.arange(size)[::-1].copy(), "m": xp.outer(x[:99], x[:99]) / 300}


def trips_of_loop(client, step, scope, count):
    before, code = client.stats().round_trips, compile(step, "<step>", "exec")
    for n in range(count):
        scope["n"] = n
        exec(code, scope)
    return client.stats().round_trips - before


def start_keeping(client):
    assert trips_of_loop(client, "x = x + 1; x[0]", names(tnp), 40) < 12


def is_on_worker(client, array):
    return trips_of_loop(client, "x.numpy()", {"x": array}, 1) == 1


@pytest.mark.parametrize(
    "step",
    [
        "x = x * 0.99 + 0.01; seen = x[n]",
        "x += 0.001 * x[n]; seen = x[0]",
        "x[1:-1] = (x[2:] + x[:-2]) / 2; seen = x[1:4].sum()",
        "x = np.sin(x) + x**2 / 9; seen = np.linalg.norm(x)",
        "np.multiply(x, 0.9, out=x); seen = numpy.array(x)[n]",
        "x = x[k] + 1; seen = numpy.asarray(x)[n]",
        "x[x > 1.5] -= 0.01; seen = len(x[x > 1.5])",
        "m = x > 0; x, k = x[m][1:], k[m][1:]; seen = len(k)",
        "np.add.at(x, k, 1); seen = x[n]",
        "x = np.convolve(x, np.ones(3) / 3, 'same'); seen = x[n]",
        "x[:99] = m @ x[:99]; seen = x[0]",
        "x = x + np.random.default_rng().normal(0, 0, x.size); seen = x[n]",
    ],
)
def test_a_loop_that_keeps_reading_stops_making_round_trips(cpu, step):
    ours, theirs = names(tnp), names(np)
    assert trips_of_loop(cpu, step, ours, 30) > 0
    assert trips_of_loop(cpu, step, ours, 100) == 0
    for count in (30, 100):
        trips_of_loop(cpu, step, theirs, count)
    close(ours["x"], theirs["x"], 1e-12, 1e-12)
    assert ours["seen"] == pytest.approx(theirs["seen"], 1e-12)


def test_indices_that_masks_keep_narrowing_are_checked_once(cpu, monkeypatch):
    never_keep(monkeypatch)
    ours, theirs = names(tnp, 100_000), names(np, 100_000)
    step = "m = k % (n + 9) == 0; x[k[m]] = n; k = k[~m]"
    assert trips_of_loop(cpu, step, ours, 10) <= 13
    trips_of_loop(cpu, step, theirs, 10)
    same(ours["x"], theirs["x"])
    k, short = ours["k"], tnp.zeros(50_000)
    short[k[k < 50_000]] = 1
    with pytest.raises(IndexError, match="50000"):
        short[k[k < 50_002]] = 2
    assert short.sum() == (theirs["k"] < 50_000).sum()


def test_a_long_loop_of_writes_by_picked_indices_keeps_the_last_value_for_each_place(cpu, monkeypatch):
    never_keep(monkeypatch)
    ours, theirs = names(tnp), names(np)
    for scope in (ours, theirs):
        scope["grid"] = scope["np"].zeros((70, 80))
        step = "m = k % 30 == n; grid[k[m] % 70, k[m] % 3] = x[m]; grid[k[m] % 7, -k[m] % 80] = n"
        trips_of_loop(cpu, step + "; grid[k[m] // 200, (k % 80)[m]] = -n", scope, 20)
    close(ours["grid"], theirs["grid"], 1e-12, 0)


def test_a_loop_over_many_arrays_settles_too(cpu):
    scope = {"fields": [tnp.zeros(SIZE) for _ in range(20)]}
    step = "fields = [x + 1 for x in fields]; fields[0][0]"
    trips_of_loop(cpu, step, scope, 150)
    assert trips_of_loop(cpu, step, scope, 50) == 0
    same(sum(scope["fields"]), np.full(SIZE, 4000.0))


def test_a_solver_that_takes_each_result_stops_making_round_trips(cpu):
    def solve(xp):
        rates = xp.linspace(1, 9, SIZE)
        return solve_ivp(lambda t, y: xp.roll(y, 1) - rates * y, (0, 9), xp.ones(SIZE))

    ours, theirs = solve(tnp), solve(np)
    assert cpu.stats().round_trips < 15 < 100 < ours.nfev == theirs.nfev
    close(ours.y, theirs.y, 1e-9, 1e-9)


@pytest.mark.parametrize(
    ("step", "size"),
    [
        ("x = x + 1; x[0]", 2_100_000),
        ("x = np.sin(x); x[0]", 200_000),
        ("x **= 1.01; x[0]", 200_000),
        ("x = x + x - x + x - x + x - x; x[0]", 800_000),
        ("(x.reshape(400, 400) @ x.reshape(400, 400))[0, 0]", 160_000),
        ("np.convolve(x, x[:300])[0]", SIZE),
        ("np.argsort(x)[0]", SIZE),
    ],
)
def test_work_that_outweighs_its_round_trip_goes_to_the_worker(cpu, step, size):
    start_keeping(cpu)
    scope = names(tnp, size)
    trips_of_loop(cpu, step, scope, 30)
    assert trips_of_loop(cpu, step, scope, 12) == 12


@pytest.mark.parametrize("step", ["x = x + 1", "x += k[n]", "x[1:] = x[:-1]", "x = x * m[0, :3].sum()"])
def test_work_that_is_no_longer_read_goes_back_to_the_worker(cpu, step):
    """Reading another array, which does not change, is no reason to keep it."""
    start_keeping(cpu)
    ours, theirs = names(tnp, 400_000), names(np, 400_000)
    for scope in (ours, theirs):
        trips_of_loop(cpu, step, scope, 80)
    assert is_on_worker(cpu, ours["x"])
    close(ours["x"], theirs["x"], 1e-12, 0)


def test_calls_that_are_read_later_are_not_waited_for_one_by_one(cpu):
    scope = {"step": tb.compile(lambda x: x + 1), "x": tnp.zeros(8), "found": []}
    for _ in range(3):
        start_keeping(cpu)
        assert trips_of_loop(cpu, "found.append(step(x) * n + 1)", scope, 30) == 0
        assert [scope["found"].pop()[0] for _ in range(30)] == list(range(30, 0, -1))


def test_kept_work_is_still_traced_and_differentiated(cpu):
    start_keeping(cpu)
    x = tnp.arange(float(SIZE))
    assert not is_on_worker(cpu, x * 2)
    same(tb.grad(lambda y: (y * y).sum())(x), np.arange(SIZE) * 2.0)
    shifted = tb.compile(lambda y: y + x * 2)
    for first in (0, 5):
        x[0] = first
        assert shifted(x)[0] == 3 * first


def test_kept_work_shares_memory_with_the_host(cpu):
    host = np.ones(SIZE)
    x, y = tnp.asarray(host), tnp.zeros(SIZE)
    outside = np.asarray(y)
    for n in range(30):
        host[0] = n
        y += x * 2
        x[1:] += 1
        assert (outside[0], host[1], (x + y)[0]) == (n * (n + 1), n + 2, n * (n + 2))
    assert not is_on_worker(cpu, x + y)


def test_with_no_threshold_no_work_is_kept(pool):
    with tb.connect(pool.address, backend="cpu", host_threshold=0) as client:
        assert trips_of_loop(client, "x = x + 1; x[0]", names(tnp, 100), 30) == 30
