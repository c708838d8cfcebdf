"""Fourier transforms. ONNX keeps real and imaginary parts along a last axis."""

from typing import Any

from tensorbroker._models.onnx.ops.table import Ints, Value, integers, op
from tensorbroker.nn._windows import windows


def _signal(x: Value) -> Value:
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _parts(xp: Any, spectrum: Value, like: Value) -> Value:
    return xp.stack([spectrum.real, spectrum.imag], axis=-1).astype(like.dtype, copy=False)


@op("DFT", static="length axis")
def transform(
    xp: Any,
    x: Value,
    length: Ints = None,
    /,
    axis: Ints = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    version: int,
) -> Value:
    (position,) = integers(axis) or [1 if version < 20 else -2]
    options = {"n": None if length is None else int(length.item()), "axis": position % x.ndim}
    if inverse and onesided:
        return xp.fft.irfft(_signal(x), **options)[..., None].astype(x.dtype, copy=False)
    return _parts(
        xp, (xp.fft.ifft if inverse else xp.fft.rfft if onesided else xp.fft.fft)(_signal(x), **options), x
    )


@op("STFT", static="step length")
def short_time_transform(
    xp: Any, x: Value, step: Ints, window: Value = None, length: Ints = None, /, *, onesided: int = 1
) -> Value:
    signal = _signal(x) if x.ndim == 3 else x
    frames = windows(signal, integers(length) or window.shape, integers(step), [(0, 0)], [1], 0)
    return _parts(xp, (xp.fft.rfft if onesided else xp.fft.fft)(frames if window is None else frames * window), x)
