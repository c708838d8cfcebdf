"""numpy.fft."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbroker import fft
from tensorbroker.numpy._dispatch import (
    Given,
    composed,
    convert,
    on_tensors,
    require,
    xp,
)


def _inexact(x: Any) -> Any:
    return x.astype(np.promote_types(x.dtype, "float32") if x.dtype.kind in "fc" else float, copy=False)


def _add_rows() -> None:
    def single(function: Callable[..., Any]) -> Callable[..., Any]:
        def body(a: Given, n: Any = None, axis: int = -1, norm: Any = None, out: Any = None) -> Any:
            return on_tensors(function, _inexact(a), n=n, axis=axis, norm=norm or "backward")

        return body

    def several(function: Callable[..., Any], usual: Any) -> Callable[..., Any]:
        def body(a: Given, s: Any = None, axes: Any = usual, norm: Any = None, out: Any = None) -> Any:
            axes = range(-len(s), 0) if axes is None and s is not None else axes
            require(axes is None or len(set(axes)) == len(axes))
            return on_tensors(function, _inexact(a), s=s, axes=axes, norm=norm or "backward")

        return body

    for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
        composed(getattr(np.fft, name))(single(getattr(fft, name)))
    for name in ("fft", "ifft", "rfft", "irfft"):
        composed(getattr(np.fft, f"{name}n"))(several(getattr(fft, f"{name}n"), None))
        composed(getattr(np.fft, f"{name}2"))(several(getattr(fft, f"{name}n"), (-2, -1)))


_add_rows()
composed(np.fft.fftshift)(lambda x, axes=None: on_tensors(fft.fftshift, convert(x), axes=axes))
composed(np.fft.ifftshift)(lambda x, axes=None: on_tensors(fft.ifftshift, convert(x), axes=axes))
composed(np.fft.fftfreq, here=False)(
    lambda n, d=1.0, device=None: ((xp.arange(operator.index(n)) + n // 2) % n - n // 2) * (1 / (n * d))
)
composed(np.fft.rfftfreq, here=False)(
    lambda n, d=1.0, device=None: xp.arange(operator.index(n) // 2 + 1) * (1 / (n * d))
)
