"""A write takes over its base if nothing else holds the old value. A quota with no room for a copy shows it."""

import random

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same, sample
from support.pools import kill

SHAPE = (1024, 1024)
update = tb.compile(lambda x, rows, values: (x := x.copy(), x.__setitem__(rows, values))[0])


def swap_rows(x, n):
    x[n], x[n + 1] = x[n + 1].copy(), x[n].copy()


WRITES = {
    "a row": lambda x, n: x.__setitem__(n, sample(1024, seed=n)),
    "an element": lambda x, n: x.__setitem__((n, -n), n),
    "a column, updated": lambda x, n: x[:, n].__iadd__(x[n]),
    "rows by index": lambda x, n: x.__setitem__(np.array([n, 9, -1, 9]), sample((4, 1024), seed=n)),
    "elements by index": lambda x, n: x.__setitem__((np.array([n, 2]), np.array([3, n])), n),
    "a swap": swap_rows,
    "a sum of all": lambda x, n: x.__setitem__(n, x.sum(axis=0) % 3),
}


@pytest.fixture
def tight(pool, backend):
    with tb.connect(pool.address, backend=backend, memory_limit="11MiB") as client:
        yield client


@pytest.mark.parametrize("name", WRITES)
def test_a_write_needs_no_room_for_a_copy(tight, name):
    x, ballast, expected = tb.ones(SHAPE), tb.ones(2**20 // (1 + ("index" in name))), np.ones(SHAPE, "float32")
    tb.eval(x, ballast)
    for n in range(4):
        for array in (x, expected):
            WRITES[name](array, n)
            WRITES[name](array, n + 20)
        same(x[n], expected[n])
    same(x, expected)


def test_a_compiled_update_of_an_argument_that_is_dropped_needs_none_either(tight):
    x, ballast = tb.zeros(SHAPE), tb.ones(2**20)
    tb.eval(x, ballast)
    for n in range(5):
        x = update(x, np.array([n]), np.full((1, 1024), n, "float32"))
        tb.eval(x)
    same(x[:6, 0], np.float32([0, 1, 2, 3, 4, 0]))


def test_whatever_holds_the_old_value_keeps_it(client):
    rng, x, expected, kept = random.Random(0), tb.asarray(sample(SHAPE)), sample(SHAPE), []
    for n in range(40):
        hold = rng.choice(
            [lambda x: x.copy(), lambda x: x[3] + 1, lambda x: x.sum(axis=1), lambda x: x[::7].copy()]
        )
        write = rng.choice(list(WRITES.values()))
        kept.append((hold(x), hold(expected)))
        for array in (x, expected):
            write(array, n % 5)
        tb.eval(*rng.choice([[x], [x, kept[-1][0]], [kept[-1][0]], []]))
        if rng.random() < 0.7:
            same(*kept.pop())
    for pair in [*kept, (x, expected)]:
        same(*pair)


def test_a_fault_beside_a_write_does_not_repeat_it(client):
    x, index = tb.zeros(SHAPE), tb.asarray([2000])
    tb.eval(x, index)
    x[0] += 1
    bad = tb.take(x[0], index)
    with pytest.raises(IndexError):
        tb.eval(x, bad)
    same(x[:2, 0], np.float32([1, 0]))


def test_recovery_replays_writes_from_the_untouched_original(serve, backend):
    with tb.connect(serve().address, backend=backend) as client:
        x, expected = tb.asarray(sample(SHAPE)), sample(SHAPE)
        for n in range(6):
            for array in (x, expected):
                array[n % 2] += 1
            tb.eval(x)
        kill(client.worker.pid)
        same(x, expected)
        assert client.stats().recoveries == 1
