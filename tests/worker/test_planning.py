"""Fusion, the caches and fallbacks, as a client's counters show them."""

import warnings

import numpy as np
import pytest

import tensorbroker as tb
from support.arrays import close, same, sample


def dispatches(client, work):
    before = client.stats().dispatches
    tb.eval(work())
    return client.stats().dispatches - before


def test_chains_views_and_epilogues_fuse_into_one_kernel(wgsl):
    x, w = tb.asarray(sample((8, 16))), tb.asarray(sample((16, 8)))
    assert dispatches(wgsl, lambda: 0.5 * x * (1 + tb.tanh(0.8 * (x + 0.04 * x**3)))) == 1
    assert dispatches(wgsl, lambda: (x[::2, ::-1] + w.T[:4]).T * 2) == 1
    assert dispatches(wgsl, lambda: tb.sqrt(tb.sum(x * x, axis=1))) == 1
    assert dispatches(wgsl, lambda: tb.maximum(x @ w + x[0, :8], 0)) == 1


def test_empty_pieces_of_a_concatenation_cost_nothing(client):
    x, others = tb.asarray(array := sample((8, 16))), [tb.asarray(sample((4, 16)) + n) for n in range(100)]
    tb.eval(x, others)
    assert dispatches(client, lambda: tb.concat([-x, *[other[:0] for other in others]])) <= 2
    same(tb.concat([others[0][:0], x, *[other[2:2] for other in others], -x]), np.concatenate([array, -array]))


def test_an_empty_piece_that_is_computed_still_raises_its_error(cpu):
    x = tb.asarray(sample((8, 16)))
    with pytest.raises(IndexError):
        tb.concat([x, x[tb.asarray([3]) * 4][:0]]).numpy()


def test_reductions_of_rows_fuse_with_what_is_spread_back_over_them(wgsl):
    x, w = tb.asarray(sample((8, 16))), tb.asarray(sample(16))
    assert dispatches(wgsl, lambda: tb.nn.softmax(x * 2)) == 1
    assert dispatches(wgsl, lambda: tb.nn.layer_norm(x + x[::-1], w, w)) == 1
    assert dispatches(wgsl, lambda: x / tb.linalg.vector_norm(x, axis=1, keepdims=True)) == 1


def test_a_convolution_makes_no_copy_of_its_windows(wgsl):
    x, w = tb.asarray(sample((2, 3, 8, 8))), tb.asarray(sample((4, 3, 3, 3)))
    assert dispatches(wgsl, lambda: tb.nn.relu(tb.nn.conv2d(x, w, w[:, 0, 0, 0]))) == 1


def test_windows_need_no_padded_copy_and_products_no_scaled_one(wgsl):
    x, w = tb.asarray(sample((2, 3, 8, 8))), tb.asarray(sample((3, 1, 3, 3)))
    assert dispatches(wgsl, lambda: tb.nn.conv2d(x, w, padding=1, groups=3)) == 1
    assert dispatches(wgsl, lambda: tb.nn.max_pool2d(x, 3, 2, padding=1)) == 1
    assert dispatches(wgsl, lambda: (x * 0.5) @ (2 * x.mT)) == 1


def test_reductions_of_padded_tensors(client):
    for shape, widths in [
        ((3, 4), ((1, 0), (0, 4))),
        ((1, 8), 2),
        ((4, 1, 5), ((0, 0), (1, 1), (3, 0))),
        ((7,), (1, 0)),
    ]:
        a = sample(shape)
        for axis in (None, 0, -1):
            for view in (lambda x: x, lambda x: x.T[::-1], lambda x: x.reshape(-1)[1:]):
                padded = tb.pad(tb.asarray(a)[::-1] * 2, widths, constant_values=3)
                total = tb.sum(view(padded), axis=axis)
                del padded
                same(total, view(np.pad(a[::-1] * 2, widths, constant_values=3)).sum(axis))


def test_a_repeated_call_with_nothing_to_compute(wgsl):
    double = tb.compile(lambda x: x * 2)
    for _ in range(4):
        same(double(sample((0, 3))), sample((0, 3)))
    assert wgsl.stats().recoveries == 0


def test_a_value_that_nothing_needs_is_not_computed(wgsl):
    x = tb.asarray(sample((8, 8)))

    def work():
        x @ x
        return x + 1

    assert dispatches(wgsl, work) == 1


def test_a_new_scalar_never_compiles(wgsl):
    a = sample(64)
    x = tb.asarray(a)
    tb.eval(x * 1.5 + 2.0)
    before = wgsl.stats().compiles
    for number in (0.0, -1.0, 3.25, np.inf):
        same(x * 2.0 + number, a * 2 + np.float32(number))
    assert wgsl.stats().compiles == before


def test_a_stream_of_new_shapes_stops_compiling(wgsl):
    w = sample((8, 8))

    def run(lengths):
        for length in lengths:
            a = sample((length, 8))
            same(tb.sum(tb.asarray(a) @ w + 1, axis=0), (a @ w + 1).sum(axis=0))
        return wgsl.stats().compiles

    assert run(range(100, 116)) == run(range(60, 100))


def test_upload_compute_and_read_is_one_round_trip(client):
    x = tb.asarray(sample(16))
    for _ in range(100):
        x = x + 1.0
    same(x, sample(16) + 100)
    assert client.stats().round_trips == 1


def test_an_eager_client_runs_each_op_on_its_own_line(pool, wgsl_backend):
    with tb.connect(pool.address, backend=wgsl_backend, host_threshold=0, eager=True) as client:
        x = tb.asarray([1.0, 2.0])
        y = (x + 1) * 2
        assert client.stats().dispatches == 2
        with pytest.raises(IndexError):
            tb.take(y, tb.asarray([5]))


def test_a_fallback_is_right_counted_and_warned_of_once(wgsl):
    a = np.linspace(0, 1, 50)
    with pytest.warns(tb.FallbackWarning, match="float64") as caught:
        np.testing.assert_array_equal(tb.exp(tb.asarray(a)).numpy(), np.exp(a))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        close(tb.sin(tb.asarray(a)).astype("float32") * 2 + tb.ones(50), np.sin(a) * 2 + 1)
    stats = wgsl.stats()
    assert stats.fallbacks == {"this adapter has no float64 kernels": 3}
    assert stats.dispatches > 0


def test_without_op_fallback_only_the_op_at_fault_fails(pool, wgsl_backend):
    with tb.connect(pool.address, backend=wgsl_backend, host_threshold=0, op_fallback=False):
        good = tb.ones(4) + 1
        bad = good + tb.asarray(np.ones(4))
        with pytest.raises(tb.Unsupported, match=r"op_fallback is off.*float64"):
            bad.numpy()
        same(good, np.full(4, 2, "float32"))


def test_small_host_work_feeds_large_device_work(pool, wgsl_backend):
    a, b = sample((200, 30)), sample(30, seed=1)
    with tb.connect(pool.address, backend=wgsl_backend) as client:
        same(tb.sum(tb.asarray(a) * (tb.asarray(b) * 2 + 1), axis=0) - b, (a * (b * 2 + 1)).sum(axis=0) - b)
        assert client.stats().dispatches > 0


def test_long_reductions_that_feed_one_another(client):
    a = sample((3, 40_000))
    x = tb.asarray(a)
    first, second, third = (tb.sum(row) for row in x)
    results = tb.stack([tb.max(x[0] - first), second, tb.min(x[1] * third + second)])
    same(results, np.stack([(a[0] - a[0].sum()).max(), a[1].sum(), (a[1] * a[2].sum() + a[1].sum()).min()]))


def test_a_repeated_run_is_right_though_its_scalars_and_buffers_change(wgsl):
    """From its third time, its commands were encoded in advance."""
    x = tb.asarray(sample((64, 64)))

    def work(xp, x, scale):
        for _ in range(20):
            x = xp.flip(xp.sort(x, axis=0).T) + scale
        return x

    held = []
    for turn in range(12):
        np.testing.assert_array_equal(work(tb, x, turn % 5).numpy(), work(np, sample((64, 64)), turn % 5))
        if turn % 4 == 3:
            held.append(x + 1)  # takes a buffer that the run has used
            tb.eval(held)
