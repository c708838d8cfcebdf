"""Small inputs of the kinds that have broken other GPU array libraries."""

import numpy as np

import tensorbroker as tb
from support.arrays import same


def test_more_workgroups_than_one_dimension_holds(client):
    ones = tb.asarray(np.ones(16_776_961, "float32"))
    assert ((ones + 1).numpy() == 2).all()
    # Reversed, the elements cannot be taken four at a time, so this needs four times the workgroups.
    assert ((ones[::-1] + 1).numpy() == 2).all()


def test_fusion_past_the_limit_on_bindings(client):
    for count in (12, 100):
        total = sum(tb.asarray(np.full(4, n, "float32")) for n in range(1, count + 1))
        same(total, np.full(4, count * (count + 1) // 2, "float32"))


def test_empty_pieces(client):
    a = np.arange(6, dtype="float32").reshape(2, 3)
    same(tb.concat([tb.asarray(a), tb.zeros((2, 0))], axis=1), a)


def test_empty_reduction(client):
    same(tb.sum(tb.zeros((3, 0)), axis=1), np.float32([0, 0, 0]))
    same(tb.prod(tb.zeros((3, 0)), axis=1), np.float32([1, 1, 1]))
    same(tb.all(tb.zeros((0,))), np.True_)


def test_high_rank(client):
    x = tb.reshape(tb.arange(12), (2, 1, 3, 1, 2))
    same(tb.reshape(tb.permute_dims(x, (4, 3, 2, 1, 0)), -1), [0, 6, 2, 8, 4, 10, 1, 7, 3, 9, 5, 11])


def test_broadcast_bools(client):
    same(tb.broadcast_to(tb.asarray([[True], [False], [True], [False]]), (4, 3)), [[True] * 3, [False] * 3] * 2)


def test_integers_never_pass_through_floats(client):
    a = np.int32([[1, 2, 3], [4, 5, 16777217]])
    same(tb.asarray(a).T, a.T)


def test_remainder_of_negative_integers(client):
    same(tb.asarray(np.int32([-1, -5, -769])) % 768, np.int32([767, 763, 767]))


def test_nan_in_reductions(client):
    x = tb.asarray([1, np.nan, 3])
    assert np.isnan(float(tb.max(x)))
    assert int(tb.argmax(x)) == 1


def test_overflow_inside_a_function(client):
    same(tb.tanh(tb.asarray([-1000.0, 1000.0])), np.float32([-1, 1]))


def test_powers_of_negative_numbers(client):
    same(tb.asarray([-2, -2, -1.5]) ** tb.asarray([2.0, 3, 1]), np.float32([4, -8, -1.5]))


def test_inexact_division(client):
    assert float(tb.ceil(tb.asarray(165.0) / tb.asarray(15.0))) == 11


def test_grouped_convolution(client):
    x, w = tb.reshape(tb.asarray([1.0, 10]), (1, 2, 1, 1)), tb.reshape(tb.asarray([1.0, 2, 3, 4]), (4, 1, 1, 1))
    same(tb.nn.conv2d(x, w, groups=2).ravel(), np.float32([1, 2, 30, 40]))


def test_uneven_padding(client):
    x = tb.reshape(tb.arange(16, dtype="float32"), (1, 1, 4, 4))
    same(tb.nn.conv2d(x, tb.ones((1, 1, 3, 3)), stride=2, padding="same")[0, 0], np.float32([[45, 39], [66, 50]]))


def test_negative_indices(client):
    same(tb.take(tb.asarray([10, 20, 30]), tb.asarray([-1, -3])), [30, 10])
