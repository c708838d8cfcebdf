"""Sizes past one binding are right, on the device or by a visible fallback."""

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close

pytestmark = pytest.mark.filterwarnings("ignore::tensorbroker.FallbackWarning")


def largest_tensor(client):
    return next(row for row in tb.backends() if row.name == client.backend).limits["tensor_bytes"]


def test_reductions_over_a_hundred_million_elements(wgsl):
    a = np.random.default_rng(0).random(10**8 + 3, "float32")
    x = tb.asarray(a)
    close(tb.sum(x), a.sum(dtype="float64"), rtol=3e-7)
    assert int(tb.argmax(x)) == a.argmax()
    assert bool(wgsl.stats().fallbacks) == (a.nbytes > largest_tensor(wgsl))


def test_a_view_larger_than_a_binding_is_reduced_in_place(wgsl):
    a = np.random.default_rng(0).random(10**4, "float32")
    close(tb.sum(tb.broadcast_to(tb.asarray(a), (10**4, 10**4))), a.sum(dtype="float64") * 10**4, rtol=3e-7)
    assert wgsl.stats().fallbacks == {}


def test_a_view_that_needs_too_large_a_copy_falls_back(wgsl):
    rows = (largest_tensor(wgsl) // 4 // 3 // 7 + 1) * 7
    regrouped = tb.reshape(tb.broadcast_to(tb.asarray(np.uint8([1, 2, 3])), (rows, 3)), (-1, 7))
    assert tb.min(regrouped[::5], axis=0).tolist() == [1] * 7
    assert "larger than" in "".join(wgsl.stats().fallbacks)
