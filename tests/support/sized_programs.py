"""Seeded random programs that take two lengths. One text runs on NumPy and on tensorbroker."""

import random

import numpy as np

import tensorbroker as tb

WIDTH = 4
_KEYS = [
    *(slice(None), slice(None), slice(None, None, -1), slice(1, None), slice(None, -1), slice(None, None, 2)),
    *(slice(-3, None), slice(None, 3), slice(None, None, -2), 0, -1),
]


def _at(axis, key):
    return (slice(None),) * axis + (key,)


def _convolve(xp, x):
    """Of the last axis, with zeros around it."""
    taps = np.float32([1, -2, 1])
    if xp is tb:
        return tb.nn.conv1d(x.reshape(-1, 1, x.shape[-1]), taps[None, None], padding=1, stride=2)
    padded = np.pad(x.reshape(-1, 1, x.shape[-1]), [(0, 0), (0, 0), (1, 1)])
    return (np.lib.stride_tricks.sliding_window_view(padded, 3, axis=-1)[:, :, ::2] * taps).sum(-1)


def _pool(xp, x):
    if xp is tb:
        return tb.nn.max_pool2d(x, 3, 2, padding=1)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(1, 1)] * 2, constant_values=-np.inf)
    return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(-2, -1))[..., ::2, ::2, :, :].max(
        (-2, -1)
    )


def _written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def _positions(xp, x, axis):
    return xp.astype(xp.arange(x.shape[axis]), xp.float32).reshape((-1,) + (1,) * (x.ndim - 1 - axis))


def _best(xp, x, axis):
    return xp.argmax(x, axis=axis, keepdims=True)


def _step(rng, rank):
    """A function of a namespace and two values, the first of this rank. All keep whole numbers whole."""
    axis, order = rng.randrange(rank), rng.sample(range(rank), rank)
    axes = tuple(order[: rng.randint(1, rank)])
    key, other = (tuple(rng.choice(_KEYS) for _ in range(rank)) for _ in range(2))
    kind, mode = rng.choice(["sum", "max", "min"]), rng.choice(["constant", "edge", "wrap"])
    return rng.choice(
        [
            lambda xp, x, y: x + y,
            lambda xp, x, y: xp.where(x > y, x, -y),
            lambda xp, x, y: x * x.shape[axis] - 1,
            lambda xp, x, y: x + _positions(xp, x, axis),
            lambda xp, x, y: x - xp.astype(xp.arange(x.size), xp.float32).reshape(x.shape),
            lambda xp, x, y: x[key][None],
            lambda xp, x, y: xp.permute_dims(x, order),
            lambda xp, x, y: x.reshape(-1),
            lambda xp, x, y: x.reshape(-1, x.shape[-1]),
            lambda xp, x, y: x.reshape(x.shape[::-1]),
            lambda xp, x, y: x.reshape(-1) + x.T.reshape(-1),
            lambda xp, x, y: xp.stack([x, 2 * x], axis=axis),
            lambda xp, x, y: xp.concat([x, x[_at(axis, slice(1))], -x], axis=axis),
            lambda xp, x, y: xp.concat([x.reshape(-1), y.reshape(-1)]),
            lambda xp, x, y: xp.roll(x, 2, axis=axis),
            lambda xp, x, y: xp.pad(x, [(1, 2)] * x.ndim, mode),
            lambda xp, x, y: getattr(xp, kind)(x, axis=axes, keepdims=True),
            lambda xp, x, y: x - getattr(xp, kind)(x, axis=axes, keepdims=True),
            lambda xp, x, y: xp.astype(xp.argmin(x), xp.float32)[None],
            lambda xp, x, y: xp.astype(xp.any(x > 2, axis=axes, keepdims=True) ^ xp.all(x > -4), xp.float32),
            lambda xp, x, y: xp.cumulative_sum(x, axis=axis),
            lambda xp, x, y: xp.sort(x, axis=axis),
            lambda xp, x, y: xp.astype(xp.argsort(x, axis=axis, stable=True), xp.float32),
            lambda xp, x, y: xp.astype(xp.searchsorted(xp.sort(x.reshape(-1)), y, side="right"), xp.float32),
            lambda xp, x, y: xp.take(x, np.array([0, -1, 0]), axis=axis),
            lambda xp, x, y: xp.take_along_axis(x, xp.argsort(-x, axis=axis, stable=True), axis=axis),
            lambda xp, x, y: xp.take_along_axis(x + 1, _best(xp, x, axis), axis=axis),
            lambda xp, x, y: _written(x, key, xp.max(y)),
            lambda xp, x, y: _written(x, other, -x[other]),
            lambda xp, x, y: _written(x, np.array([-1, 0]), 3 * x[0]),
            lambda xp, x, y: _written(x.reshape(-1), xp.arange(x.size) // 2, x.reshape(-1)),
            lambda xp, x, y: x @ y,
            lambda xp, x, y: x @ x.mT,
            lambda xp, x, y: x.mT @ x,
            lambda xp, x, y: x.reshape(1, -1) @ x.T.reshape(-1, 1),
            lambda xp, x, y: _convolve(xp, x),
            lambda xp, x, y: _pool(xp, x),
            lambda xp, x, y: x + 1 if x.shape[axis] > 5 else -x,
        ]
    )


def inputs(n, m, seed, spoiled=False):
    rng = np.random.default_rng(seed)
    arrays = [rng.integers(-4, 5, shape).astype("float32") for shape in [(n, WIDTH), (m, n), (n,), (2, m, WIDTH)]]
    for array in arrays if spoiled else ():
        array[rng.random(array.shape) < 0.3] = rng.choice([np.nan, np.inf, -np.inf])
    return arrays


class SizedProgram:
    def __init__(self, seed, length=6):
        rng, self._steps = random.Random(seed), []
        while len(self._steps) < length:
            values = self._values(np, inputs(7, 5, 0))
            first, second = rng.choice([-1, -1, rng.randrange(len(values))]), rng.randrange(len(values))
            self._steps.append((_step(rng, values[first].ndim), first, second))
            try:
                trials = [self._values(np, inputs(n, m, 0))[-1] for n, m in [(7, 5), (11, 13), (20, 20)]]
                # Sums of small whole numbers are exact in any order.
                if not all(0 < x.size <= 4000 and x.ndim <= 4 and abs(x).max() < 2000 for x in trials):
                    self._steps.pop()
            except (ValueError, IndexError):
                self._steps.pop()

    def __call__(self, xp, *arrays):
        return self._values(xp, arrays)[:3:-2]

    def _values(self, xp, arrays):
        values = list(arrays)
        for step, first, second in self._steps:
            values.append(step(xp, values[first], values[second]))
        return values
