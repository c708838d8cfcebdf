"""The torch engine's copies and graphs: on a card if there is one, and else on a stand-in whose copies end late."""

import math

import numpy as np
import pytest

import tensorbroker as tb
import tensorbroker.numpy as tnp
from support.arrays import close, same
from support.cards import stand_in_card
from support.decoders import decoder, greedy
from support.pools import ServedPool, with_startup

torch = pytest.importorskip("torch")
STAND_IN = stand_in_card()


def mixed_traffic():
    """Of sizes that are enclosed, staged, locked, and too large to come back with their run."""
    step, rng = tb.compile(lambda x: x * 2 + 1), np.random.default_rng(0)
    for size in (5, 2**15, 2**17, 2**21 + 1):
        for _ in range(5):
            inputs = rng.integers(100, size=(3, size), dtype="int32")
            for result, x in zip([step(x) for x in inputs], inputs):
                same(result, x * 2 + 1)


def streams():
    """Each step is started before the last one's tokens have come back."""
    source, prompts, count = decoder(), ([5, 17, 3], [9, 9], [60, 41, 2, 8] * 5), 20
    model = tb.onnx.load(source)
    for _ in range(2):
        texts = [tb.generate(model, prompt, count) for prompt in prompts]
        assert [list(text) for text in zip(*zip(*texts))] == [greedy(source, prompt, count) for prompt in prompts]


def loop(xp, wait):
    """Its slices move, and its writes are in place, so its later turns replay a graph that changes its input."""
    x, z = xp.arange(2.0**14).reshape(128, 128) % 7, xp.ones((128, 128), "complex64")
    for n in range(1, 60):
        x[n] = x[n - 1] * 0.5 + x[n + 1]
        x[::-2, 5] += x[1::2, 6]
        z[3:6] = (z[4:7].conj() * (0.5 - 0.25j) - abs(z[:3]) + x[:3] / 1000)[::-1]
        wait(x, z)
    return x, z


def bad_indices():
    """A replay forgets the fault of the run before it."""
    pick, table = tb.compile(lambda x, rows: x[rows] * 2), tb.reshape(tb.arange(12), (4, 3))
    for last in (3, -4, 0, 4, 1, -5, 2**40, 2):
        rows = np.array([1, last])
        if -4 <= last < 4:
            same(pick(table, rows), np.arange(12).reshape(4, 3)[rows] * 2)
        else:
            with pytest.raises(IndexError):
                pick(table, rows).numpy()


def test_no_memory_is_read_or_reused_before_its_copy_has_ended(folder):
    env = {} if torch.cuda.is_available() else with_startup(folder, "tensorbroker_worker", STAND_IN)
    pool = ServedPool(folder, "--engine", "torch", "--cpu-workers", "0", env=env)
    try:
        with tb.connect(pool.address, backend="gpu", host_threshold=0, recover=False):
            mixed_traffic()
            bad_indices()
            for pair in zip(loop(tnp, tb.eval), loop(np, lambda *arrays: None)):
                close(*pair)
            streams()
    finally:
        pool.close()


def test_every_thread_keeps_to_its_card_and_a_mig_instance_runs_out_of_memory_as_others_do(serve, folder):
    env = with_startup(folder, "tensorbroker_worker", STAND_IN)
    address = serve("--cpu-workers", "0", "--engine", "auto", env=env).address
    with tb.connect(address, backend="gpu", host_threshold=0, recover=False) as client:
        assert (client.engine, client.worker.adapter) == ("torch", "stand-in")
        close(tb.linalg.inv(tb.asarray(np.diag([2.0, 4.0]))), np.diag([0.5, 0.25]))
        for large in (lambda: tb.arange(2**25, dtype="int64") * 3, lambda: tb.asarray(np.ones(2**25)) + 1):
            with pytest.raises(tb.OutOfMemory, match="more on the GPU"):
                large().max().numpy()
        same(tb.arange(3) * 3, np.arange(3) * 3)


def test_bins_are_totalled_by_integer_atomics(serve, folder):
    """So the totals' bits do not depend on the order of the weights, and each bin has its own range."""
    env = {} if torch.cuda.is_available() else with_startup(folder, "tensorbroker_worker", STAND_IN)
    rng = np.random.default_rng(0)
    bins = rng.integers(9, size=6000)
    weights = rng.normal(size=bins.size) * np.array([1e-315, 1e-30, 1, 1e305, 0, 1, 1, 1, 1])[bins]
    for number, values in {5: [np.inf], 6: [-np.inf, -np.inf], 7: [np.inf, -np.inf], 8: [np.nan]}.items():
        weights[np.flatnonzero(bins == number)[: len(values)]] = values
    exact = [math.fsum(weights[bins == n]) for n in range(7)] + [np.nan, np.nan, 0]
    with tb.connect(serve("--engine", "torch", "--cpu-workers", "0", env=env).address, backend="gpu"):
        first, second = (tnp.bincount(bins[::way], weights[::way], 10).numpy() for way in (1, -1))
        same(tnp.bincount(bins), np.bincount(bins))
    np.testing.assert_allclose(first, exact, rtol=1e-15)
    np.testing.assert_array_equal(first, second)
