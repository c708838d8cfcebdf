"""Seeded random programs. One text runs on NumPy and on tensorbroker, and its results are exact on both."""

import random

import numpy as np


def _any_axis(rng, x):
    return rng.randrange(x.ndim)


def _slices(rng, shape):
    key = []
    for size in shape:
        start, stop = sorted((rng.randrange(size), rng.randrange(size)))
        key.append(rng.choice([slice(None), slice(start, stop + 1), slice(None, None, -1), slice(start, None, 2)]))
    return tuple(key)


def _elementwise(rng, x, y):
    name = rng.choice(["add", "subtract", "multiply", "maximum", "minimum"])
    np.broadcast_shapes(x.shape, y.shape)
    return lambda xp, x, y: getattr(xp, name)(x, y)


def _scalar(rng, x, y):
    number = rng.randrange(1, 4)
    return rng.choice([lambda xp, x, y: x * number - 1, lambda xp, x, y: abs(x) % (number + 1)])


def _where(rng, x, y):
    np.broadcast_shapes(x.shape, y.shape)
    return lambda xp, x, y: xp.where(x > y, x, -y)


def _cast(rng, x, y):
    return lambda xp, x, y: xp.astype(xp.astype(x, xp.int32) // 2, xp.float32)


def _slice(rng, x, y):
    key = _slices(rng, x.shape)
    return lambda xp, x, y: x[key]


def _permute(rng, x, y):
    order = rng.sample(range(x.ndim), x.ndim)
    return lambda xp, x, y: xp.permute_dims(x, order)


def _reshape(rng, x, y):
    first = rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
    return lambda xp, x, y: xp.reshape(x, (first, -1), copy=True)


def _broadcast(rng, x, y):
    shape = (rng.choice([2, 4]), *x.shape)
    return lambda xp, x, y: xp.broadcast_to(x, shape) + 0


def _write(rng, x, y):
    key = _slices(rng, x.shape)

    def write(xp, x, y):
        x[key] = xp.flip(x[key]) + 1
        return x

    return write


def _update(rng, x, y):
    key = _slices(rng, x.shape)

    def update(xp, x, y):
        view = x[key]
        view -= xp.max(y)
        return view

    return update


def _concat(rng, x, y):
    axis = _any_axis(rng, x)
    return lambda xp, x, y: xp.concat([x, x * 2], axis=axis)


def _take(rng, x, y):
    axis = _any_axis(rng, x)
    picks = np.array([rng.randrange(-x.shape[axis], x.shape[axis]) for _ in range(rng.choice([3, 4]))])
    return lambda xp, x, y: xp.take(x, picks, axis=axis)


def _take_best(rng, x, y):
    axis = _any_axis(rng, x)
    return lambda xp, x, y: xp.take_along_axis(x * 2, xp.argmax(x, axis=axis, keepdims=True), axis=axis)


def _reduce(rng, x, y):
    name = rng.choice(["sum", "max", "min"])
    axes = tuple(rng.sample(range(x.ndim), rng.randint(1, x.ndim)))
    keepdims = len(axes) == x.ndim or rng.random() < 0.5
    return lambda xp, x, y: getattr(xp, name)(x, axis=axes, keepdims=keepdims)


def _count(rng, x, y):
    length = x.shape[-1]
    return lambda xp, x, y: x + xp.astype(xp.arange(length), xp.float32)


def _along(rng, x, y):
    name, axis = rng.choice(["cumulative_sum", "sort"]), _any_axis(rng, x)
    return lambda xp, x, y: getattr(xp, name)(x, axis=axis)


def _centre(rng, x, y):
    name, axes = rng.choice(["sum", "max"]), tuple(range(_any_axis(rng, x), x.ndim))
    return lambda xp, x, y: x - getattr(xp, name)(x, axis=axes, keepdims=True) % 5


def _write_by_index(rng, x, y):
    picks = np.array([rng.randrange(len(x)) for _ in range(3)])

    def write(xp, x, y):
        x[x < -2] = 1
        x[picks] = x[picks[::-1]] + 1
        return x

    return write


def _matmul(rng, x, y):
    if x.ndim > 1 and y.ndim > 1 and x.shape[-1] == y.shape[-2]:
        np.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        return lambda xp, x, y: x @ y
    if x.ndim < 2:
        raise ValueError("not a matrix")
    return lambda xp, x, y: x @ xp.matrix_transpose(x)


MAKERS = [
    *(_elementwise, _elementwise, _scalar, _where, _cast, _slice, _permute, _reshape, _broadcast, _write),
    *(_update, _concat, _take, _take_best, _reduce, _count, _matmul, _along, _centre, _write_by_index),
]


class RandomProgram:
    """Call it with a namespace and arrays of `shapes`. It returns every few of the values that it made."""

    def __init__(self, seed, length=10, makers=MAKERS):
        rng = random.Random(seed)
        rows, columns = rng.choice([2, 3, 4, 8]), rng.choice([3, 4, 5, 8])
        self.shapes = [(rows, columns), (columns, rows), (columns,)]
        self._steps = []
        # Steps that make values large are dropped, so that float32 stays exact in any order of summing.
        while len(self._steps) < length:
            values = self._values(np, [np.full(shape, 4, "float32") for shape in self.shapes])
            first, second = rng.choice([-1, -1, rng.randrange(len(values))]), rng.randrange(len(values))
            try:
                self._steps.append((rng.choice(makers)(rng, values[first], values[second]), first, second))
            except ValueError:
                continue
            trials = [self._values(np, self.inputs(trial)) for trial in range(4)]
            if trials[0][-1].size > 600 or trials[0][-1].ndim > 4 or max(abs(t[-1]).max() for t in trials) > 300:
                self._steps.pop()

    def inputs(self, seed):
        rng = np.random.default_rng(seed)
        return [rng.integers(-4, 5, shape).astype("float32") for shape in self.shapes]

    def __call__(self, xp, *inputs):
        return self._values(xp, inputs)[::-4]

    def _values(self, xp, inputs):
        values = [x.copy() for x in inputs]
        for step, first, second in self._steps:
            values.append(step(xp, values[first], values[second]))
        return values
