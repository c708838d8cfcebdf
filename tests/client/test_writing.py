"""Tensors change in place and share their data as NumPy's do."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same, sample


def through_a_slice(xp, x):
    x[1:, ::2][0] = 9


def through_a_transpose(xp, x):
    x.T[1] += x.T[0]


def through_a_reshape(xp, x):
    xp.reshape(x, (2, 6))[1, ::-2] = xp.arange(3)


def not_through_a_reshape_that_copies(xp, x):
    xp.reshape(x.T, (12,))[0] = 9


def not_through_a_copy(xp, x):
    x.copy()[...] = 9


def from_an_overlapping_view(xp, x):
    x[1:] = x[:-1]


def by_swapping_elements(xp, x):
    x[0, 0], x[2, 3] = x[2, 3], x[0, 0]


def by_broadcasting_a_host_array(xp, x):
    x[:, 1:3] = np.array([[5, 6]])


@pytest.mark.parametrize(
    "write",
    [
        *(through_a_slice, through_a_transpose, through_a_reshape, not_through_a_reshape_that_copies),
        *(not_through_a_copy, from_an_overlapping_view, by_swapping_elements, by_broadcasting_a_host_array),
    ],
)
def test_writes_reach_what_they_would_in_numpy(client, write):
    a = np.arange(12, dtype="float32").reshape(3, 4)
    x = tb.asarray(a)
    view, earlier = x[::-1], x + 0
    same(view, a[::-1])
    write(np, a)
    write(tb, x)
    same(x, a)
    same(view, a[::-1])
    same(earlier, np.arange(12, dtype="float32").reshape(3, 4))


def test_a_long_loop_of_updates_holds_one_tensor(client):
    x = tb.asarray(sample(100))
    for _ in range(2000):
        x += 1
    same(x, sample(100) + 2000)
    assert client.memory().tensors == 1
