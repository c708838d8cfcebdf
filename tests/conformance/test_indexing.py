"""Masks and arrays of integers, mixed with basic indices, for reading and writing."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorbroker as tb
import tensorbroker.numpy as tnp
from support.arrays import same, sample

SHAPE = (3, 4, 2, 5)


@st.composite
def keys(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    items, axis = [], 0
    while axis < len(SHAPE) and (not items or draw(st.integers(0, 5))):
        size = SHAPE[axis]
        kind = draw(st.sampled_from(["array", "array", "mask", "slice", "int", "none", "ellipsis", "bool"]))
        count = 1
        if kind == "array":
            items.append(rng.integers(-size, size, draw(st.sampled_from([(), (1,), (2,), (2,), (3, 1), (0,)]))))
        elif kind == "mask":
            count = draw(st.integers(1, 2))
            items.append(rng.random(SHAPE[axis : axis + count]) < 0.5)
        elif kind in ("slice", "int"):
            items.append(draw(st.slices(size) if kind == "slice" else st.integers(-size, size - 1)))
        else:
            items.append({"none": None, "ellipsis": ..., "bool": np.array(rng.random() < 0.8)}[kind])
            count = draw(st.integers(0, 2)) if kind == "ellipsis" else 0
        axis += count
    return tuple(items)


@settings(max_examples=250)
@given(key=keys(), on_worker=st.lists(st.booleans(), min_size=1, max_size=2), scalar=st.booleans())
def test_keys_read_and_write_as_in_numpy(client, key, on_worker, scalar):
    a = np.arange(np.prod(SHAPE), dtype="int32").reshape(SHAPE)
    x = tb.asarray(a)
    moved = [isinstance(item, np.ndarray) and on_worker[n % len(on_worker)] for n, item in enumerate(key)]
    own_key = tuple(tb.asarray(item) if move else item for item, move in zip(key, moved))
    try:
        expected = a[key].copy()
    except IndexError:
        with pytest.raises(IndexError):
            x[own_key].numpy()
        return
    same(x[own_key], expected)
    value = -7 if scalar else -np.arange(expected.size, dtype="int32").reshape(expected.shape)
    a[key] = x[own_key] = value
    same(x, a)


def test_the_last_of_many_writes_to_one_element_wins(client):
    indices = np.random.default_rng(0).integers(0, 50, 20_000)
    a, x = np.zeros((60, 4), "int64"), tb.zeros((60, 4), dtype="int64")
    a[indices] = x[tb.asarray(indices)] = np.arange(80_000).reshape(-1, 4)
    same(x, a)


def test_masked_writes_reach_the_base_and_need_no_read(client):
    a = sample((4, 6))
    x = tb.asarray(a)
    for array in (a, x):
        view = array.T[1:]
        view[view < 0] = 9
        array[array[:, 0] > 0] = array[0] * 2
    assert client.stats().round_trips == 0
    for array in (a, x):
        array[array > 3] += 0.5
    same(x, a)


def test_a_bad_index_is_refused_and_changes_nothing(client):
    x = tb.reshape(tb.arange(6), (2, 3))
    for key in (([0], [3]), [0.5], np.ones(3, bool), ([0, 1], [0, 1, 2])):
        with pytest.raises(IndexError):
            x[key] = 1
    with pytest.raises(ValueError, match="cannot broadcast"):
        x[x > 2] = tb.asarray([1, 2])
    with pytest.raises(IndexError, match="size 3"):
        x[tb.asarray([0]), tb.asarray([3])].numpy()
    same(x, [[0, 1, 2], [3, 4, 5]])
    with pytest.raises(IndexError, match="size 2"):
        x[tb.asarray([2])] = 1
    same(x, [[0, 1, 2], [3, 4, 5]])


@pytest.mark.parametrize(
    ("statement", "error"),
    [
        ("y[bad] = 0", IndexError),
        ("y[-bad - 2] += 1", IndexError),
        ("y.reshape(-1, 1)[bad, bad * 0] = 0", IndexError),
        ("y[:] = y[bad]", IndexError),
        ("y += xp.take(y, bad) * 2", IndexError),
        ("y[y[bad] > 0] = 0", IndexError),
        ("y[good] = y[bad]", IndexError),
        ("y[y[bad]] = 0", IndexError),
        ("y[...] = tb.compile(lambda y, rows: y[rows])(y, bad)", IndexError),
        ("y[...] = tb.compile(lambda y: y + 1)(y[bad])", IndexError),
        ("y **= -good", ValueError),
        ("np.add.at(np.asarray(y), bad, 1)", IndexError),
        ("np.put(np.asarray(y), bad, 1)", IndexError),
    ],
)
@pytest.mark.parametrize("xp", [tb, tnp], ids=["tensor", "array"])
def test_a_write_that_fails_on_the_worker_raises_at_once_and_loses_nothing(pool, backend, xp, statement, error):
    with tb.connect(pool.address, backend=backend):
        y, good = xp.arange(5000) * 2, xp.arange(5000)
        with pytest.raises(error):
            exec(statement, {"tb": tb, "np": tnp, "xp": xp, "y": y, "good": good, "bad": good + 1})
        same(y, np.arange(5000) * 2)


def test_a_singular_matrix_spoils_no_target(cpu):
    y = tb.ones((3, 3))
    with pytest.raises(np.linalg.LinAlgError):
        y += tb.linalg.inv(y)
    same(y, np.ones((3, 3), "float32"))


def test_indices_and_values_are_checked_once_for_many_writes(cpu):
    y, rows = tb.zeros(50), tb.arange(50)[::-1]
    values = tb.arange(50.0)[rows]
    for n in range(50):
        y[rows] = n
        y[n] = values[n]
    assert cpu.stats().round_trips == 2
    same(y, np.float32([49] * 49 + [0]))
