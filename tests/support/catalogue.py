"""A call for each function that is not in the elementwise table. `xp` is NumPy or tensorbroker, and x is 4 by 6."""

import numpy as np

from support.arrays import sample


def operand(dtype, seed=0):
    return sample((4, 6), dtype, seed)


def results_of(value):
    return list(value) if isinstance(value, tuple | list) else [value]


def _definite(xp, x):
    return x @ x.T + xp.eye(4, dtype=x.dtype)


def _written(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def _reassembled(factors):
    left, values, right = factors
    return (left[:, :4] * values) @ right[:4]


def _complex(xp, x):
    return xp.astype(x, xp.complex64)


ANY_DTYPE = {
    "all": lambda xp, x: xp.all(x, axis=0),
    "any": lambda xp, x: xp.any(x, axis=1),
    "argmax": lambda xp, x: xp.argmax(x, axis=1),
    "argmin": lambda xp, x: xp.argmin(x),
    "argsort": lambda xp, x: xp.argsort(x, axis=0, stable=True),
    "astype": lambda xp, x: xp.astype(x, xp.int32) + xp.arange(6),
    "clip": lambda xp, x: xp.clip(x, x[0], x[0] + x[0] * x[0] * (x[0] > x[1])),
    "concat": lambda xp, x: xp.concat([x, x[:1]]),
    "count_nonzero": lambda xp, x: xp.count_nonzero(x, axis=0),
    "cumulative_prod": lambda xp, x: xp.cumulative_prod(x, axis=0),
    "cumulative_sum": lambda xp, x: xp.cumulative_sum(x, axis=1, include_initial=True),
    "diff": lambda xp, x: xp.diff(x, n=2, prepend=x[:, :1]),
    "einsum": lambda xp, x: xp.einsum("ij,kj->ik", x, x),
    "linalg.diagonal": lambda xp, x: xp.linalg.diagonal(x, offset=3),
    "linalg.outer": lambda xp, x: xp.linalg.outer(x[0], x[:, 0]),
    "linalg.trace": lambda xp, x: xp.linalg.trace(x, offset=-1),
    "matmul": lambda xp, x: x @ x.T,
    "max": lambda xp, x: xp.max(x, axis=0),
    "meshgrid": lambda xp, x: xp.meshgrid(x[0], x[:, 0], x[1, :2]),
    "min": lambda xp, x: xp.min(x),
    "nonzero": lambda xp, x: xp.nonzero(x),
    "pad": lambda xp, x: [xp.pad(x, ((1, 2), (0, 7)), mode) for mode in ("constant", "edge", "reflect", "wrap")],
    "prod": lambda xp, x: xp.prod(x, axis=0),
    "repeat": lambda xp, x: [xp.repeat(x, 2, axis=1), xp.repeat(x, xp.asarray([2, 0, 1, 3]), axis=0)],
    "roll": lambda xp, x: [xp.roll(x, (1, -8), axis=(0, 1)), xp.roll(x, 5)],
    "searchsorted": lambda xp, x: [xp.searchsorted(xp.sort(x[0]), x, side=side) for side in ("left", "right")],
    "sort": lambda xp, x: xp.sort(x),
    "stack": lambda xp, x: xp.stack([x, x[::-1]], axis=1),
    "sum": lambda xp, x: xp.sum(x, axis=1),
    "take": lambda xp, x: xp.take(x, xp.argmax(abs(x), axis=1), axis=1),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, xp.argmin(abs(x), axis=0, keepdims=True), axis=0),
    "tensordot": lambda xp, x: xp.tensordot(
        xp.reshape(x, (2, 2, 6)), xp.reshape(x, (6, 2, 2)), axes=([0, 2], [1, 0])
    ),
    "tile": lambda xp, x: xp.tile(x, (2, 1, 3)),
    "tril": lambda xp, x: xp.tril(x, k=1),
    "triu": lambda xp, x: xp.triu(x, k=-1),
    "unique_all": lambda xp, x: xp.unique_all(x),
    "unique_counts": lambda xp, x: xp.unique_counts(x),
    "unique_inverse": lambda xp, x: xp.unique_inverse(x),
    "unique_values": lambda xp, x: xp.sort(xp.unique_values(x)),
    "vecdot": lambda xp, x: xp.vecdot(x, x[0]),
    "where": lambda xp, x: xp.where(abs(x[0]) > abs(x[1]), x, x[::-1]),
    "x[indices] = y": lambda xp, x: _written(x, (slice(None), xp.argmax(abs(x), axis=1)), x[:, :4]),
    "x[mask]": lambda xp, x: x[x != x[0]],
    "x[slices] = y": lambda xp, x: _written(x, (slice(1, 3), slice(None, None, 2)), x[0, :3]),
}
FLOATS = {
    "linalg.cross": lambda xp, x: xp.linalg.cross(x[:, :3], x[0, 3:]),
    "linalg.matrix_norm": lambda xp, x: [xp.linalg.matrix_norm(x, ord=n) for n in ("fro", 1, -np.inf)],
    "linalg.matrix_power": lambda xp, x: [xp.linalg.matrix_power(x[:, :4] / 2, n) for n in (0, 1, 5)],
    "linalg.vector_norm": lambda xp, x: [xp.linalg.vector_norm(x, axis=1, ord=n) for n in (0, 1, 2, 3, np.inf)],
    "mean": lambda xp, x: xp.mean(x, axis=0),
    "std": lambda xp, x: xp.std(x, axis=1, correction=1),
    "var": lambda xp, x: xp.var(x),
    "fft.fftshift": lambda xp, x: xp.fft.fftshift(x[:3]),
    "fft.ifftshift": lambda xp, x: xp.fft.ifftshift(x[:3], axes=0),
}
ON_THE_HOST = {
    "fft.fft": lambda xp, x: xp.fft.fft(_complex(xp, x), n=8, axis=0),
    "fft.fftn": lambda xp, x: xp.fft.fftn(_complex(xp, x), s=(3, 7), axes=(0, 1), norm="ortho"),
    "fft.hfft": lambda xp, x: xp.fft.hfft(x * (1 + 2j), norm="forward"),
    "fft.ifft": lambda xp, x: xp.fft.ifft(_complex(xp, x)),
    "fft.ifftn": lambda xp, x: xp.fft.ifftn(x, norm="forward"),
    "fft.ihfft": lambda xp, x: xp.fft.ihfft(x),
    "fft.irfft": lambda xp, x: xp.fft.irfft(x * (1 + 2j), n=9),
    "fft.irfftn": lambda xp, x: xp.fft.irfftn(x * (1 + 2j)),
    "fft.rfft": lambda xp, x: xp.fft.rfft(x, norm="ortho"),
    "fft.rfftn": lambda xp, x: xp.fft.rfftn(x, axes=(1, 0)),
    "linalg.cholesky": lambda xp, x: [xp.linalg.cholesky(_definite(xp, x), upper=upper) for upper in (False, True)],
    "linalg.det": lambda xp, x: xp.linalg.det(_definite(xp, x)),
    "linalg.eigh": lambda xp, x: [abs(part) for part in xp.linalg.eigh(_definite(xp, x))],
    "linalg.eigvalsh": lambda xp, x: xp.linalg.eigvalsh(_definite(xp, x)),
    "linalg.inv": lambda xp, x: xp.linalg.inv(_definite(xp, x)),
    "linalg.matrix_rank": lambda xp, x: xp.linalg.matrix_rank(xp.concat([x[:3], x[:3]])),
    "linalg.pinv": lambda xp, x: xp.linalg.pinv(x),
    "linalg.qr": lambda xp, x: [*xp.linalg.qr(x.T), *xp.linalg.qr(x.T, mode="complete")],
    "linalg.slogdet": lambda xp, x: xp.linalg.slogdet(-_definite(xp, x)[:3, :3]),
    "linalg.solve": lambda xp, x: [xp.linalg.solve(_definite(xp, x), b) for b in (x, x[:, 0])],
    "linalg.svd": lambda xp, x: [_reassembled(xp.linalg.svd(x, full_matrices=full)) for full in (False, True)],
    "linalg.svdvals": lambda xp, x: xp.linalg.svdvals(x),
}
CALLS = ANY_DTYPE | FLOATS | ON_THE_HOST
# The size of their result is read from the worker, so they cannot be compiled.
READING = {"nonzero", "repeat", "unique_all", "unique_counts", "unique_inverse", "unique_values", "x[mask]"}
