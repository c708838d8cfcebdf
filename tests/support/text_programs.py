"""Seeded random programs over a batch of texts. One text runs on NumPy and on tensorbroker."""

import random

import numpy as np

import tensorbroker as tb

WIDTH, HEADS, WORDS, LONGEST = 8, 4, 30, 600
LEAST = float(np.finfo("float32").min)
_rng = np.random.default_rng(0)
WEIGHTS = {
    name: _rng.normal(0, 0.4, shape).astype("float32")
    for name, shape in {"words": (WORDS, WIDTH), "places": (LONGEST, WIDTH), "mix": (WIDTH, 3 * WIDTH)}.items()
}


def inputs(texts, length, seed, spoiled=False):
    """Ids, a mask with holes, features, and a number for each text. A text may have no visible token."""
    rng = np.random.default_rng(seed)
    mask = rng.random((texts, length)) < rng.choice([0, 0.3, 0.8, 1, 1], (texts, 1))
    features = rng.normal(size=(texts, length, WIDTH)).astype("float32")
    if spoiled:
        features[rng.random(features.shape) < 0.3] = rng.choice([np.nan, np.inf])
    return [rng.integers(0, WORDS, (texts, length)), mask.astype("int64"), features, rng.random(texts, "float32")]


def _softmax(xp, x, axis, by_hand):
    if xp is tb and not by_hand:
        return tb.nn.softmax(x, axis)
    powers = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return powers / xp.sum(powers, axis=axis, keepdims=True)


def _floats(xp, x):
    return xp.astype(x, xp.float32)


def _attention(rng):
    """As a layer or spelt out, with its mask in one of the ways that exports and people write it."""
    band = rng.choice([None, None, "causal", "window", "past"])
    has_keys, spelling = rng.random() < 0.7, rng.choice(["layer", "flag", "added", "chosen"])
    filling, by_hand, is_flat = rng.choice([-np.inf, LEAST, -1e9]), rng.random() < 0.5, rng.random() < 0.3
    is_grouped = rng.random() < 0.3
    if spelling == "added" and filling == -1e9:
        filling = LEAST  # beside -1e9 a score is rounded coarsely, so engines would differ

    def attend(xp, x, given):
        (texts, length, _), depth = x.shape, WIDTH // HEADS
        joined = (xp.tanh(x) @ given["mix"]).reshape(texts, length, 3, HEADS, depth)
        query, key, value = (xp.permute_dims(joined[:, :, n], (0, 2, 1, 3)) for n in range(3))
        if is_grouped:
            key, value = (xp.broadcast_to(y[:, ::2, None], (texts, 2, 2, length, depth)) for y in (key, value))
            key, value = (y.reshape(query.shape) for y in (key, value))
        rows, columns = xp.arange(length)[:, None], xp.arange(length)
        bands = {
            "causal": lambda: columns <= rows,
            "window": lambda: xp.abs(rows - columns) <= 2,
            "past": lambda: (rows - columns < 4) & (rows >= columns),
        }
        seen = given["mask"][:, None, None, :] > 0 if has_keys else None
        is_flagged = xp is tb and spelling == "flag" and band == "causal"
        if band and not is_flagged:
            seen = bands[band]() if seen is None else bands[band]() & seen
        if spelling in ("layer", "flag") and xp is tb:
            mixed = tb.nn.attention(query, key, value, mask=seen, causal=is_flagged)
        else:
            if is_flat:
                query, key = (y.reshape(texts * HEADS, length, depth) for y in (query, key))
            scores = (query @ key.mT).reshape(texts, HEADS, length, length) / depth**0.5
            hidden = np.float32(-np.inf if spelling in ("layer", "flag") else filling)
            if seen is not None:
                zero = np.float32(0)
                scores = (
                    scores + xp.where(seen, zero, hidden) if spelling == "added" else xp.where(seen, scores, hidden)
                )
            weights = _softmax(xp, scores, -1, by_hand)
            if spelling in ("layer", "flag") and seen is not None:
                weights = np.where(seen.any(-1, keepdims=True), weights, np.float32(0))
            mixed = weights @ value
        return x + xp.permute_dims(mixed, (0, 2, 1, 3)).reshape(texts, length, WIDTH)

    return attend


def _written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def _counts(xp, given):
    return xp.sum(given["mask"], axis=1, keepdims=True)


def _last(xp, x, given):
    return xp.take_along_axis(x, (_counts(xp, given) - 1)[:, :, None], axis=1)


def _layer(rng):
    """From tokens' features to others."""
    kind, axes = rng.choice(["max", "min", "mean"]), rng.choice([(1,), (2,), (1, 2), (0, 1), (0, 1, 2)])
    by_hand, place = rng.random() < 0.5, rng.choice([0, -1])
    return rng.choice(
        [
            *[_attention(rng)] * 10,
            lambda xp, x, g: x + g["words"][g["ids"]],
            lambda xp, x, g: x + g["places"][: x.shape[1]],
            lambda xp, x, g: x + g["places"][xp.cumulative_sum(g["mask"], axis=1) * g["mask"] + 1],
            lambda xp, x, g: x * xp.cos(_floats(xp, xp.arange(x.shape[1]))[:, None] * g["words"][3]),
            lambda xp, x, g: (
                x + _floats(xp, xp.arange(x[0].size).reshape(-1, WIDTH) % 5 + xp.arange(x.shape[0])[:, None, None])
            ),
            lambda xp, x, g: x * g["scale"][:, None, None] / x.shape[1],
            lambda xp, x, g: x - getattr(xp, kind)(x, axis=axes, keepdims=True),
            lambda xp, x, g: x + _softmax(xp, x, axes[0] or 1, by_hand),
            lambda xp, x, g: x + x[:, place][:, None],
            lambda xp, x, g: x - _last(xp, x, g),
            lambda xp, x, g: x + x[:, ::-1] / 2,
            lambda xp, x, g: (x.reshape(-1, WIDTH) @ g["mix"][:, :WIDTH]).reshape(x.shape),
            lambda xp, x, g: (g["mix"][:, :WIDTH] @ x.mT).mT,
            lambda xp, x, g: xp.permute_dims(
                xp.sin(xp.permute_dims(x, (1, 0, 2)).reshape(-1)).reshape(x.shape[1], -1, WIDTH), (1, 0, 2)
            ),
            lambda xp, x, g: xp.concat([-x[..., WIDTH // 2 :], x[..., : WIDTH // 2]], axis=-1),
            lambda xp, x, g: _written(x, (..., slice(None, None, 2)), x[..., 1::2] * 2),
            lambda xp, x, g: xp.sort(x, axis=-1) + xp.cumulative_sum(x, axis=-1)[..., ::-1],
            lambda xp, x, g: xp.take_along_axis(x, g["ids"][:, :, None] % x.shape[1] - 1, axis=1),
            lambda xp, x, g: x + xp.take_along_axis(x, g["ids"][:, :, None] % WIDTH, axis=2),
            lambda xp, x, g: x + x.reshape(-1, WIDTH)[g["ids"] % g["ids"].size],
            lambda xp, x, g: x + _floats(xp, 2 ** (g["ids"] % 3))[..., None],
        ]
    )


def _without_rule(rng):
    return rng.choice(
        [
            lambda xp, x, g: x + xp.roll(x, 1, axis=1),
            lambda xp, x, g: xp.cumulative_sum(x, axis=1),
            lambda xp, x, g: xp.sort(x, axis=1),
            lambda xp, x, g: xp.tanh(x @ x.mT) @ x,
            lambda xp, x, g: _written(x, (slice(None), 0), 1.0),
        ]
    )


def _poolings(rng):
    return rng.sample(
        [
            lambda xp, x, g: x,
            lambda xp, x, g: x.mT,
            lambda xp, x, g: xp.stack([x, -x]),
            lambda xp, x, g: xp.permute_dims(x, (1, 0, 2)),
            lambda xp, x, g: xp.mean(x, axis=1),
            lambda xp, x, g: xp.mean(x, axis=1).T,
            lambda xp, x, g: xp.mean(x, axis=(0, 1)),
            lambda xp, x, g: x[:, 0] @ g["mix"],
            lambda xp, x, g: x[:, -1],
            _last,
            lambda xp, x, g: (
                xp.sum(x * _floats(xp, g["mask"])[..., None], axis=1) / _floats(xp, _counts(xp, g) + 1)
            ),
            lambda xp, x, g: _floats(xp, g["mask"])[:, None] @ x,
            lambda xp, x, g: xp.argmax(g["ids"], axis=1),
            lambda xp, x, g: xp.any(g["mask"] > 0, axis=1),
        ],
        2,
    )


class TextProgram:
    """One in eight has a step that cannot be packed."""

    def __init__(self, seed, length=4):
        rng = random.Random(seed)
        self.packs = seed % 8 != 7
        self._steps = [_layer(rng) for _ in range(length)] + ([] if self.packs else [_without_rule(rng)])
        self._poolings = _poolings(rng)

    def __call__(self, xp, weights, ids, mask, x, scale):
        given = {**{name: xp.asarray(x) for name, x in weights.items()}, "ids": ids, "mask": mask, "scale": scale}
        for step in self._steps:
            x = step(xp, x, given)
        return [pooling(xp, x, given) for pooling in self._poolings] + [xp.max(x, axis=-1)]

    def expected(self, *arrays):
        with np.errstate(all="ignore"):
            return self(np, WEIGHTS, *arrays)
