"""A long sum is as accurate as NumPy's of the same program, though a worker has views where NumPy has copies."""

import numpy as np
import pytest

import tensorbroker as tb
import tensorbroker.numpy as tnp
from tensorbroker_worker.backends.numpy import sums

PROGRAMS = {
    "sum": lambda xp, x: xp.ascontiguousarray(x.T).sum(1),
    "mean": lambda xp, x: x.T.copy().mean(1),
    "norm": lambda xp, x: xp.linalg.norm(x.T.copy(), axis=1),
    "sum of a product": lambda xp, x: (x.T.copy() * 0.5).sum(1),
    "sum of columns": lambda xp, x: x[:, :2].copy().sum(),
    "sum of a broadcast": lambda xp, x: xp.broadcast_to(x[0], x.shape).T.copy().sum(1),
    "dot": lambda xp, x: x[:, 0].copy() @ x[:, 1].copy(),
    "vecdot": lambda xp, x: xp.vecdot(x.T.copy(), x.T.copy()),
    "matrix by vector": lambda xp, x: x[::-1].T.copy() @ x[::-1, 1].copy(),
    "vector by matrix": lambda xp, x: x[:, 0].copy() @ xp.asfortranarray(x) + x[0],
}


@pytest.fixture(params=[{}, {"host_threshold": 0}], ids=["default", "threshold 0"])
def connected(request, pool, backend):
    with tb.connect(pool.address, backend=backend, **request.param):
        yield


def test_sums_of_a_rearranged_array_are_as_accurate_as_numpys(connected):
    x = np.random.default_rng(0).normal(1e6, 10, (20001, 3)).astype("float32")
    ours = tnp.array(x)
    for name, program in PROGRAMS.items():
        exact = program(np, x.astype("float64"))
        own, numpys = (np.abs(np.asarray(y) / exact - 1).max() for y in (program(tnp, ours), program(np, x)))
        assert own <= 2 * numpys + 8 * np.finfo("float32").eps, name
    np.testing.assert_allclose(tnp.ascontiguousarray(ours.T).std(1), x.astype("float64").std(0), 1e-3)


def test_float16_is_rounded_once_along_any_axis(connected):
    x = np.random.default_rng(0).normal(1, 0.004, (3000, 4)).astype("float16")
    for kind in ("sum", "prod"):
        ours = getattr(tb, kind)(tb.asarray(x).T, axis=1).numpy()
        np.testing.assert_allclose(ours, getattr(x.T.copy(), kind)(1), 2e-3, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64"])
def test_no_layout_keeps_a_long_running_total(dtype):
    """A tenth is rounded the same way at each step, so a running total drifts."""
    rng, tenth = np.random.default_rng(0), np.array(0.1, dtype)
    for shape in [(300_001, 2), (70, 33, 129), (5, 6, 7, 8, 9, 10), (1000, 1, 300)]:
        base = np.full([2 * size for size in shape[:2]] + list(shape[2:]), tenth)
        for x in (base[: shape[0], : shape[1]], base[::-2, ::2], np.broadcast_to(tenth, shape)):
            for _ in range(4):
                x = x.transpose(rng.permutation(x.ndim))
                axes = tuple(np.flatnonzero(rng.random(x.ndim) < 0.7).tolist())
                whole = rng.integers(9, size=x.shape)
                assert np.array_equal(sums.total(axes, whole.astype(dtype)), whole.sum(axes))
                expected = np.ones(x.shape, "int64").sum(axes) * tenth.astype("complex128")
                np.testing.assert_allclose(sums.total(axes, x), expected, 12 * np.finfo(dtype).eps)
