"""Fourier transforms. They run on the worker's CPU. Real input is taken where complex is expected."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tensorbroker._client import Device
from tensorbroker._graph import dtypes, ops
from tensorbroker._tensor.storage import cast, dtype_of, node_of
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api import _arguments as arguments
from tensorbroker.array_api._arguments import Axes
from tensorbroker.array_api.creation import asarray
from tensorbroker.array_api.elementwise import conj
from tensorbroker.array_api.manipulation import moveaxis
from tensorbroker.array_api.repetition import roll
from tensorbroker_protocol.ops.routines import TRANSFORMS, Length

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

Norm = Literal["backward", "ortho", "forward"] | None
Sizes = Sequence[int] | None
_OPPOSITE: dict[Norm, Norm] = {None: "forward", "backward": "forward", "forward": "backward"}


def fft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    return _transform("fft", x, n, axis, norm)


def ifft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    return _transform("ifft", x, n, axis, norm)


def rfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    return _transform("rfft", x, n, axis, norm)


def irfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    return _transform("irfft", x, n, axis, norm)


def hfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    return _transform("irfft", conj(x), n, axis, _OPPOSITE.get(norm, norm))


def ihfft(x: Tensor, /, *, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    return conj(_transform("rfft", x, n, axis, _OPPOSITE.get(norm, norm)))


def fftn(x: Tensor, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    return _over_axes("fft", "fft", x, s, axes, norm)


def ifftn(x: Tensor, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    return _over_axes("ifft", "ifft", x, s, axes, norm)


def rfftn(x: Tensor, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    return _over_axes("fft", "rfft", x, s, axes, norm)


def irfftn(x: Tensor, /, *, s: Sizes = None, axes: Sizes = None, norm: Norm = "backward") -> Tensor:
    return _over_axes("ifft", "irfft", x, s, axes, norm)


def fftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Device | None = None) -> Tensor:
    return asarray(np.fft.fftfreq(n, d), dtype=float if dtype is None else dtype, device=device)


def rfftfreq(n: int, /, *, d: float = 1.0, dtype: Any = None, device: Device | None = None) -> Tensor:
    return asarray(np.fft.rfftfreq(n, d), dtype=float if dtype is None else dtype, device=device)


def fftshift(x: Tensor, /, *, axes: Axes | None = None) -> Tensor:
    return _shifted(x, axes, 1)


def ifftshift(x: Tensor, /, *, axes: Axes | None = None) -> Tensor:
    return _shifted(x, axes, -1)


def _shifted(x: Tensor, axes: Axes | None, direction: int) -> Tensor:
    x = arguments.tensor(x)
    chosen = arguments.axes(axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], axis=chosen)


def _transform(op: str, x: Tensor, n: int | None, axis: int, norm: Norm) -> Tensor:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'norm must be "backward", "ortho" or "forward", not {norm!r}')
    rows = moveaxis(x, axis, -1)
    if n is None:
        n = 2 * (rows.shape[-1] - 1) if op == "irfft" else rows.shape[-1]
    dtype = dtypes.promote(dtypes.precise(dtype_of(rows)), float if op == "rfft" else complex)
    (n,) = arguments.integers(n)
    result = Tensor(ops.apply(op, Length(n), cast(node_of(rows), dtype)))
    if norm == "ortho" or (norm == "forward") != TRANSFORMS[op].inverse:
        result = result * (n**-0.5 if norm == "ortho" else 1 / n)
    return moveaxis(result, -1, axis)


def _over_axes(op: str, last_op: str, x: Tensor, s: Sizes, axes: Sizes, norm: Norm) -> Tensor:
    x = arguments.tensor(x)
    chosen = arguments.axes(range(-len(s), 0) if axes is None and s is not None else axes, x.ndim)
    if s is not None and len(s) != len(chosen):
        raise ValueError(f"s is {s}, and needs one size for each of axes {chosen}")
    sizes: Sequence[int | None] = s or [None for _ in chosen]
    steps = [
        (last_op if axis == chosen[-1] else op, x.shape[axis] if n == -1 else n, axis)
        for axis, n in zip(chosen, sizes)
    ]
    # A real signal's own axis is transformed while the values are real.
    for name, n, axis in steps if last_op == "irfft" else reversed(steps):
        x = _transform(name, x, n, axis, norm)
    return x
