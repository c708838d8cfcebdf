"""Seeded random programs of layers and plain ops, on operands either side of the default `host_threshold`.

Rows of (n, WIDTH) are large from n = 16 up, vectors of (n,) are always small, and squares of (n, n) cross over at
n = 32. So a GPU worker cuts a program into stages for the host and the device, and elsewhere for each size.
"""

import random
from types import SimpleNamespace

import numpy as np
import scipy.special

import tensorbroker as tb

WIDTH = 64
WEIGHTS = {
    name: (np.random.default_rng(0).normal(size=shape) / np.sqrt(shape[-1])).astype("float32")
    for name, shape in {"matrix": (WIDTH, WIDTH), "bias": (WIDTH,), "taps": (1, 1, 3)}.items()
}


def _attention(query, key, value, causal=False):
    scores = query @ key.T / np.sqrt(query.shape[-1])
    return (
        scipy.special.softmax(np.where(np.tri(len(query), dtype=bool) | (not causal), scores, -np.inf), -1) @ value
    )


def _windows(x, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=fill)
    return np.lib.stride_tricks.sliding_window_view(padded, 3, axis=-1)


# `tb.nn`'s layers, as NumPy and SciPy compute them.
_LAYERS = SimpleNamespace(
    attention=_attention,
    conv1d=lambda x, taps, padding: _windows(x, 0) @ taps[0, 0],
    gelu=lambda x: x * scipy.special.ndtr(x),
    layer_norm=lambda x, eps: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps),
    log_softmax=scipy.special.log_softmax,
    max_pool1d=lambda x, size, stride, padding: _windows(x, -np.inf).max(-1),
    rms_norm=lambda x, eps: x / np.sqrt((x * x).mean(-1, keepdims=True) + eps),
    softmax=scipy.special.softmax,
)


def _written(x, value):
    x = x.copy()
    x[::2] = value[::2]
    return x


# A step is the kinds of its operands and its result, and an expression. None magnifies a rounding error by much.
_ANY = """
xp.sin(a) | xp.cos(a) | xp.tanh(a) | abs(a) | -a | xp.exp(-a * a) | xp.atan(a) | a * 0.5 + 1 | xp.maximum(a, 0.1)
a - b | xp.tanh(a) * b | xp.minimum(a, b) | a[::-1] | written(a, b) | xp.cumulative_sum(a, axis=0) / a.shape[0]
nn.gelu(a) | nn.softmax(a, 0) | nn.log_softmax(a, -1) | nn.layer_norm(a, eps=0.1) | nn.rms_norm(a, eps=0.1)
a - a.mean(0) | xp.roll(a, 1, axis=0) | xp.concat([a[1:], b[:1]])
"""
_PARTICULAR = {
    "rows rows rows": """
        nn.attention(a, b, b) | nn.attention(a, a, b, causal=True) | a @ w["matrix"] + w["bias"] | a * w["bias"]
        nn.conv1d(a[:, None], w["taps"], padding=1)[:, 0] | nn.max_pool1d(a.T[None], 3, 1, padding=1)[0].T
    """,
    "rows vector rows": "a * xp.cos(b)[:, None] | nn.attention(a, a, a + b[:, None]) | a + b.max()",
    "rows rows square": "a @ b.T / WIDTH",
    "rows vector vector": 'a.mean(1) | a.max(1) - b | a[:, 3] * xp.sin(b) | a @ w["bias"]',
    "vector vector square": "a[:, None] - b",
    "square rows rows": "nn.softmax(a, -1) @ b",
    "square vector vector": "a @ xp.tanh(b) / a.shape[0] | a.min(0) + b",
}


def _expressions(text):
    return [expression for line in text.strip().splitlines() for expression in line.strip().split(" | ")]


def inputs(n, seed):
    rng = np.random.default_rng([n, seed])
    return [rng.normal(size=shape).astype("float32") for shape in [(n, WIDTH), (n,)]]


class MixedProgram:
    """Call it with a namespace, weights and `inputs`. It returns the last value of each kind."""

    def __init__(self, seed, length=16):
        rng, self.lines = random.Random(seed), []
        names = {"rows": ["x"], "vector": ["s"], "square": []}
        while len(self.lines) < length:
            if rng.random() < 0.35:
                kinds, text = rng.choice(
                    [*_PARTICULAR.items(), *[("rows rows rows", _PARTICULAR["rows rows rows"])] * 4]
                )
            else:
                kinds, text = f"{rng.choice(['rows', 'square', 'vector', 'vector', 'vector'])} " * 3, _ANY
            first, second, result = kinds.split()
            if names[first] and names[second]:
                operands = f"a, b = {names[first][-1]}, {rng.choice(names[second])}"
                names[result].append(name := f"v{len(self.lines)}")
                self.lines.append(f"{operands}; {name} = {rng.choice(_expressions(text))}")
        self.lines.append(f"results = [{', '.join(own[-1] for own in names.values() if len(own) > 1)}]")

    def __call__(self, xp, weights, x, s):
        names = {"xp": xp, "nn": tb.nn if xp is tb else _LAYERS, "w": weights, "x": x, "s": s}
        exec(str(self), names := names | {"written": _written, "WIDTH": WIDTH})
        return names["results"]

    def __str__(self):
        return "\n".join(self.lines)

    def expected(self, arrays):
        return self(np, WEIGHTS, *[array.astype(float) for array in arrays])
