"""tensorbroker.numpy among other libraries, and what its small work costs."""

import copy
import io
import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse

import tensorbroker as tb
import tensorbroker.numpy as tnp
from support.arrays import close, same

pytestmark = pytest.mark.filterwarnings("error::tensorbroker.FallbackWarning")
HOST = np.linspace(0, 1, 10_000)


def trips(client, work):
    before = client.stats().round_trips
    work()
    return client.stats().round_trips - before


def test_a_mask_is_counted_once_for_each_of_its_values(cpu):
    x, expected = tnp.array(HOST) + 1, HOST + 1
    mask, found = x > 1.5, []
    assert trips(cpu, lambda: x.__setitem__(mask, x[mask][::1] * x[mask])) == 1
    expected[HOST > 0.5] **= 2
    mask[:6000] = False
    assert trips(cpu, lambda: found.extend([x[mask].ravel(), x[mask].ravel()])) == 1
    close(found[0], expected[6000:])
    close(x[:8000][mask[:8000]], expected[6000:8000])


@pytest.mark.parametrize(
    ("statement", "count"),
    [
        ("x[m] = x[m] ** 2 + np.sin(y[m])", 0),
        ("x[x > 0] = 1 / x[x > 0]", 0),
        ("x[m] += 2; x[m] *= y[m]; k[m] = x[m] * 9", 0),
        ("y = x[m]; x[...] = 0; m[...] = False; y -= 1", 0),
        ("y = np.array([x[m].sum(), x[m].mean(), (k[m] > 1).any(), k[m].mean()])", 4),
        ("y = np.array([(x[m] > 0.7).mean(), (x[m] * 1j).mean(), np.mean(k[m], dtype=complex)])", 3),
        ("y = np.array([x[x > 9].sum(), (x[x > 9] < 0).all()])", 2),
        ("x[x > 0] = y[x > 0.0001][:1]", 1),
        ("x[x > 0] = y[x[::-1] > 0]", 2),
        ("y = x[m] + y[m[::-1]]", 2),
        ("y = x[m]; y[0] = 5; y += 1; x[m] = y", 1),
        ("m = x > 0.5; y = np.concatenate([x[m], x[~m], x[np.logical_not(m)]])", 1),
        ("y = k[k > 0] ** k[k > 0]", 2),
    ],
)
def test_a_mask_is_counted_only_where_the_count_matters(cpu, statement, count):
    host = np.sin(np.arange(10_000.0)).reshape(50, 200)
    given = {"x": host, "y": host[::-1] + 3, "k": (host * 4).astype(int), "m": host > 0.5}
    ours, theirs = ({"np": xp} | {name: xp.array(a) * (a == a) for name, a in given.items()} for xp in (tnp, np))
    assert trips(cpu, lambda: exec(statement, ours)) == count
    exec(statement, theirs)
    for name in given:
        close(ours[name], theirs[name], 1e-12, 1e-12)


def test_what_a_mask_picked_keeps_few_whole_arrays_alive_and_serves_in_a_trace(cpu):
    parts = [(x := tnp.array(HOST) + n)[x > n + 0.99] for n in range(30)]
    del x
    assert cpu.memory().bytes < 8 * HOST.nbytes
    close(tb.compile(lambda y: y + parts[0])(parts[1]), 2 * HOST[HOST > 0.99] + 1)
    integers = tnp.arange(10_000)[tnp.array(HOST) + 0 > 0.5]
    with pytest.raises(TypeError, match="same_kind"):
        integers += 0.5


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
@pytest.mark.parametrize("bins", [1, 7, 1000, np.linspace(-3, 900, 302), np.arange(30.0) ** 2], ids=np.size)
def test_a_value_beside_an_edge_falls_in_numpys_bin(cpu, dtype, bins):
    edges = np.histogram_bin_edges(np.array([0, 1000], dtype), bins)
    near = np.concatenate([edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf), [0, 1000]])
    values = np.resize(near.clip(0, 1000).astype(dtype), 9000)
    same(tnp.histogram(tnp.asarray(values), bins)[0], np.histogram(values, bins)[0])
    spoilt = np.concatenate([values, [np.nan, np.inf, -np.inf]])
    same(*[xp.histogram(xp.asarray(spoilt), bins, (3, 800))[0] for xp in (tnp, np)])


@pytest.mark.parametrize("count", [1, 127, 128])
def test_many_weights_in_few_bins_add_up_and_a_nan_stays_in_its_own(cpu, count):
    rng = np.random.default_rng(count)
    bins, weights = rng.integers(count, size=20_011), rng.random(20_011) * 10.0 ** rng.integers(-9, 9, 20_011)
    weights[0] = np.nan if count > 1 else 0
    same(tnp.bincount(tnp.asarray(bins)), np.bincount(bins))
    close(tnp.bincount(tnp.asarray(bins), weights), np.bincount(bins, weights), 1e-12, 0)
    ours, theirs = (xp.histogram(xp.asarray(bins), count, (1, 99), weights=bins)[0] for xp in (tnp, np))
    same(ours, theirs)


def test_numpys_own_functions_leave_an_array_on_the_worker(cpu):
    x, found = tnp.array(HOST) + 1, []
    assert not trips(cpu, lambda: found.extend([np.sin(x), HOST * x, np.stack([x, HOST]), tb.asarray(HOST) - x]))
    assert {type(result) for result in found} == {tnp.ndarray}
    for result, expected in zip(
        found, [np.sin(HOST + 1), HOST * (HOST + 1), [HOST + 1, HOST], -np.ones(HOST.size)]
    ):
        close(result, expected)
    for target in (HOST.copy(), tb.asarray(HOST)):
        alias = target
        target += x
        assert alias is target
        np.testing.assert_allclose(alias, 2 * HOST + 1)
    assert type(np.sin(tb.asarray(HOST))) is np.ndarray


def test_the_long_tail_runs_in_numpy_and_says_so(cpu):
    x = tnp.array(HOST)
    for function in (tnp.i0, np.i0):
        with pytest.warns(tb.FallbackWarning, match=r"numpy\.i0") as caught:
            close(function(x), np.i0(HOST))
        assert caught[0].filename == __file__
    with pytest.warns(tb.FallbackWarning, match=r"numpy\.sin"):
        tnp.sin.at(x, [1])
    assert x[1] == np.sin(HOST[1])
    assert tnp.array(["a", "b"]).dtype == "U1"
    np.testing.assert_array_equal(tnp.zeros(2, "datetime64[s]"), np.zeros(2, "datetime64[s]"))


def test_other_libraries_take_these_arrays(cpu):
    import pandas
    import xarray
    from matplotlib.figure import Figure

    x = tnp.array(HOST) * 2
    frame = pandas.DataFrame({"x": x, "mean": x.mean()})
    assert list(frame.dtypes) == [float, float]
    assert (frame["x"] + x).iloc[x.argmax()] == (x + frame["x"]).max() == 4
    labelled = xarray.DataArray(x.reshape(100, 100), dims=("row", "column"))
    means = (np.sqrt(labelled) * 2).mean("row")
    assert type(means.data) is tnp.ndarray
    np.testing.assert_allclose(means, (np.sqrt(HOST * 2) * 2).reshape(100, 100).mean(0))
    axes = (figure := Figure()).subplots()
    (line,), _ = axes.plot(x, tnp.sin(x)), axes.imshow(x.reshape(100, 100))
    figure.savefig(io.BytesIO())
    np.testing.assert_allclose(line.get_ydata(), np.sin(HOST * 2))
    found = scipy.optimize.minimize(lambda p: tnp.mean((p[0] * x + p[1] - (3 * x + 1)) ** 2), tnp.zeros(2))
    np.testing.assert_allclose(found.x, [3, 1], atol=1e-4)
    for twin in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert type(twin) is tnp.ndarray
        same(twin, HOST * 2)


@pytest.mark.parametrize("count", [6, 6000])
def test_other_libraries_take_masks_and_share_operations(cpu, count):
    import pandas
    import xarray

    host = np.arange(count) * 1.0
    x, series = tnp.asarray(host) + 0, pandas.Series(host[::-1])
    for picked in (series[x > 2], series.loc[x > 2], series.iloc[x > 2], xarray.DataArray(host[::-1])[x > 2]):
        np.testing.assert_array_equal(picked, host[::-1][3:])
    with pytest.warns(tb.FallbackWarning):
        for larger in (tnp.maximum(series, x), np.maximum(x, series)):
            pandas.testing.assert_series_equal(larger, np.maximum(series, host))
        same(x @ scipy.sparse.eye_array(count), host)
    np.testing.assert_array_equal(scipy.linalg.circulant((x + 1)[:5]), scipy.linalg.circulant(host[:5] + 1))
    ours, theirs = (np.lib.stride_tricks.as_strided(a, (2, 2), a.strides * 2) for a in (x[::-2], host[::-2]))
    np.testing.assert_array_equal(ours, theirs)


def test_a_pandas_column_keeps_its_meaning_when_no_work_stays_here(pool):
    import pandas

    with tb.connect(pool.address, backend="cpu", host_threshold=0):
        assert tnp.mean(pandas.Series([1, np.nan, 3])) == 2


def test_an_array_of_objects_holds_the_very_objects(cpu):
    things = [{"a": 1}, [1, 2], (3,)]
    assert list(map(id, tnp.array(things, dtype=object))) == list(map(id, things))


def test_what_would_be_read_past_the_end_is_refused(cpu):
    x = tnp.arange(4.0)
    with pytest.raises(ValueError, match="outside"):
        tnp.lib.stride_tricks.as_strided(x, (3,), (16,))
    with pytest.raises(ValueError, match="whole elements"):
        tnp.lib.stride_tricks.as_strided(x, (2,), (4,))
    with pytest.raises(TypeError, match="cannot be subclassed"):
        type("Named", (tnp.ndarray,), {})
    for module in (tb, tnp):
        with pytest.raises(ValueError, match="at most 32 axes"):
            module.asarray(np.ones((5000,) + (1,) * 32))
    same(x + tb.ones(4), np.arange(1.0, 5))


def test_compile_grad_and_publish_keep_numpys_rules(cpu):
    offset, traces = tnp.zeros(3), []

    @tb.compile
    def step(x, scale):
        traces.append(type(x))
        return tnp.where(x > 1, x / 2, offset) * scale + x[0] / x.sum(0), tb.grad(lambda y: tnp.dot(y, y))(x * 1.0)

    for number in (1.0, 2.0):
        offset[0] = number
        result, slopes = step(tnp.arange(3), tnp.ones(1).sum() * number)
        same(result, np.array([number, 0, 1]) * number)
        same(slopes, np.arange(3) * 2.0)
    assert traces == [tnp.ndarray] == [type(result)]
    same(tb.grad(lambda x: tnp.mean(tnp.concatenate([x, x**2])) * 4)(tnp.array([1.0, 2])), [3.0, 5])
    shared = tb.publish("array", {"w": tnp.arange(4)})["w"]
    same(shared / 2, np.arange(4) / 2)
    with pytest.raises(ValueError, match="published"):
        shared[0] = 1
    tb.unpublish("array")


def test_small_work_needs_no_worker(cpu):
    def loop():
        a = tnp.zeros((20, 20))
        for n in range(1, 20):
            a[n] = tnp.sqrt(a[n - 1] + tnp.arange(20)) + a[n - 1, 3] if a.sum() >= 0 else 0
        assert float(a[1, 4]) == 2

    assert (trips(cpu, loop), cpu.stats().plans) == (0, 0)


def test_a_walk_down_a_diagonal_reads_ahead_and_sees_writes(cpu):
    ours, theirs = (xp.arange(1500.0**2).reshape(1500, 1500) for xp in (tnp, np))
    found = []
    assert trips(cpu, lambda: found.extend(ours[n, n] for n in range(1499, -1, -1))) <= 6
    assert found == theirs.diagonal()[::-1].tolist()
    ours += 1
    assert ours[3, 3] == theirs[3, 3] + 1


def test_elements_of_a_value_that_was_read_cost_no_round_trip(cpu):
    x, y = tnp.array(HOST) + 1, tnp.ones(10**6) * 2
    assert trips(cpu, lambda: np.testing.assert_array_equal(list(x), HOST + 1)) == 1
    assert trips(cpu, lambda: [x[n] for n in range(500)]) == 0
    assert trips(cpu, lambda: sum(y[:500])) == 1
    assert trips(cpu, lambda: [y[n] for n in range(5000)]) < 60


def test_printing_fetches_only_what_is_shown(pool):
    with tb.connect(pool.address, backend="cpu", memory_limit="8MiB"):
        huge = tnp.broadcast_to(tnp.arange(5000.0), (4, 10**5, 5000))
        for show in (repr, str):
            assert show(huge) == show(np.broadcast_to(np.arange(5000.0), huge.shape))


@pytest.mark.parametrize("key", ["n", ":, n", "n, 3 : 43"])
@pytest.mark.parametrize("host_threshold", [0])  # or the slices would be small enough to stay in this process
def test_a_loop_reuses_its_plan_at_every_offset(client, key):
    ours, theirs, plans = tnp.ones((200, 200), "float32"), np.ones((200, 200), "float32"), []
    for n in range(1, 90):
        for a in (ours, theirs):
            exec(f"a[{key}] = a[{key.replace('n', 'n - 1')}] * 0.5 + 2", {"a": a, "n": n})
        tb.eval(ours)
        plans.append(client.stats().plans)
    same(ours, theirs)
    assert plans[-1] == plans[30]
