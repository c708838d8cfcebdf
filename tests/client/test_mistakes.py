"""A mistake raises on the line that made it, and names its cause."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import same

MISTAKES = [
    ("x + tb.ones(4)", ValueError, r"\(2, 3\) and \(4,\) cannot be broadcast"),
    ("x @ x", ValueError, r"shapes \(2, 3\) and \(2, 3\)"),
    ("x.reshape(4)", ValueError, "cannot reshape"),
    ("x[2]", IndexError, "out of range for axis 0"),
    ("x[0, 0, 0]", IndexError, "too many indices"),
    ("x[0.5]", IndexError, "must be an integer"),
    ("tb.take(x, [3], axis=1)", IndexError, "index 3 is out of range"),
    ("tb.sum(x, axis=2)", ValueError, "axis 2 is out of bounds"),
    ("tb.max(x[:0])", ValueError, "max of no elements"),
    ("tb.concat([x, x.T])", ValueError, "cannot concatenate"),
    ("x & 1", TypeError, "not defined for float32"),
    ("x + 'one'", TypeError, "unsupported operand"),
    ("tb.asarray(['one'])", TypeError, "cannot have dtype"),
    ("tb.asarray([[1], [1, 2]])", ValueError, "inhomogeneous"),
    ("tb.asarray(np.ma.array([1], mask=[1]))", TypeError, "mask"),
    ("tb.zeros((-1, 2))", ValueError, "negative size"),
    ("tb.zeros(2, dtype='uint8') + 300", OverflowError, "300"),
    ("tb.zeros(2, device='cuda')", ValueError, "a client's .device"),
    ("bool(x)", ValueError, "ambiguous"),
    ("float(x)", TypeError, "one element"),
    ("tb.broadcast_to(x, (2, 2, 3))[0] = 1", ValueError, "cannot write to a broadcast"),
    ("x[0] = tb.ones(2)", ValueError, "cannot broadcast"),
    ("i = tb.arange(3); i += 0.5", TypeError, "cannot be stored in place"),
    ("x.numpy(timeout=-1)", ValueError, "not a positive number"),
    ("tb.eval(3)", TypeError, "takes tensors"),
]


@pytest.mark.parametrize(("code", "error", "cause"), MISTAKES, ids=[row[0] for row in MISTAKES])
def test_a_mistake_raises_without_asking_the_worker(cpu, code, error, cause):
    x = tb.ones((2, 3))
    with pytest.raises(error, match=cause):
        exec(code, {"tb": tb, "np": np, "x": x})
    assert cpu.stats().round_trips == 0
    same(x, np.ones((2, 3), "float32"))


def test_an_index_that_only_the_worker_sees_fails_what_depends_on_it(client):
    x = tb.asarray([10, 20, 30]) + 0
    bad, good = tb.take(x, tb.asarray([1, 3])), x * 2
    with pytest.raises(IndexError, match="axis of size 3"):
        tb.eval(bad, good)
    with pytest.raises(IndexError, match="axis of size 3"):
        (bad + 1).numpy()
    same(good, [20, 40, 60])
