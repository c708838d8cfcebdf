"""Decompositions and Fourier transforms. As in NumPy, a decomposition is computed in double precision."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from numpy.linalg import LinAlgError
from torch import Tensor

from tensorbroker_protocol.ops.routines import TRANSFORMS
from tensorbroker_worker.backends.torch.compiler.steps import Step
from tensorbroker_worker.backends.torch.kernels.tensors import HELD

_VARIANTS: dict[str, Callable[..., Any]] = {
    "qr_complete": partial(torch.linalg.qr, mode="complete"),
    "svd": partial(torch.linalg.svd, full_matrices=False),
    "svd_complete": torch.linalg.svd,
}
_CAUSES = {"cholesky": "Matrix is not positive definite", "inv": "Singular matrix", "solve": "Singular matrix"}


def transform(step: Step, x: Tensor) -> Tensor:
    if not x.numel():
        return x.new_zeros(step.spec.shape, dtype=HELD[step.spec.dtype])
    n = step.attrs.n
    if step.op == "irfft":
        # NumPy ignores the imaginary parts of the first and middle points, and cuFFT does not.
        x = x.clone()
        x.imag[..., 0 :: max(1, n // 2) if n % 2 == 0 else n] = 0
    result: Tensor = getattr(torch.fft, step.op)(
        x, n=n, norm="forward" if TRANSFORMS[step.op].inverse else "backward"
    )
    return result.resolve_conj()


def decompose(step: Step, *operands: Tensor) -> Tensor:
    op, x = step.op, operands[0]
    # The iterations can go on for ever on infinities.
    if op.startswith("svd") and not x.isfinite().all():
        raise LinAlgError("cannot decompose a matrix that holds NaN or infinity")
    wide = torch.complex128 if x.is_complex() else torch.float64
    try:
        results = (_VARIANTS.get(op) or getattr(torch.linalg, op))(*[operand.to(wide) for operand in operands])
    except torch.linalg.LinAlgError:
        raise LinAlgError(_CAUSES.get(op, f"{op} did not converge")) from None
    batch, parts = x.shape[:-2], results if isinstance(results, tuple) else [results]
    flat = [part.to(x.dtype).reshape(*batch, prod(part.shape[len(batch) :])).resolve_conj() for part in parts]
    return torch.cat(flat, -1) if len(flat) > 1 else flat[0]
