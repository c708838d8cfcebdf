"""Gradients of decompositions and Fourier transforms."""

from collections.abc import Callable

from tensorbroker import fft, linalg
from tensorbroker._programs.gradients.step import Backward, Rule, conjugate
from tensorbroker._tensor.tensor import Tensor
from tensorbroker.array_api.creation import arange, eye, tril
from tensorbroker.array_api.manipulation import concat
from tensorbroker.array_api.repetition import pad
from tensorbroker.array_api.searching import where
from tensorbroker_protocol.errors import Unsupported
from tensorbroker_protocol.ops.routines import DECOMPOSITIONS, TRANSFORMS

Parts = list[Tensor]


def _identity(like: Tensor) -> Tensor:
    return eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _symmetric(x: Tensor) -> Tensor:
    return (x + x.mT) / 2


def _over_gaps(numerators: Tensor, values: Tensor) -> Tensor:
    """Element (i, j) over values[j] - values[i], and zero on the diagonal."""
    gaps = values[..., None, :] - values[..., None]
    return where((_identity(gaps) == 1) | (numerators == 0), 0, numerators / gaps)


def _cholesky(a: Tensor, parts: Parts, gradients: Parts) -> Tensor:
    (lower,), (gradient,) = parts, gradients
    inverse = linalg.inv(lower)
    return _symmetric(inverse.mT @ (tril(lower.mT @ gradient) * (1 - _identity(a) / 2)) @ inverse)


def _det(a: Tensor, parts: Parts, gradients: Parts) -> Tensor:
    """The cofactors, by way of the SVD, since a singular matrix has them too."""
    left, values, right = linalg.svd(a)
    others = where(_identity(a) == 1, 1, values[..., None, :]).prod(-1)
    scale = gradients[0] * linalg.det(left) * linalg.det(right)
    return (left * (others * scale[..., None])[..., None, :]) @ right


def _eigh(a: Tensor, parts: Parts, gradients: Parts) -> Tensor:
    values, vectors = parts if len(parts) == 2 else linalg.eigh(a)
    inner = _identity(a) * gradients[0][..., None, :]
    if len(gradients) == 2:
        inner = inner + _over_gaps(vectors.mT @ gradients[1], values)
    return _symmetric(vectors @ inner @ vectors.mT)


def _qr(a: Tensor, parts: Parts, gradients: Parts) -> Tensor:
    (q, r), (of_q, of_r) = parts, gradients
    rows, columns = a.shape[-2:]
    if r.shape[-2] > columns:
        raise Unsupported('the spare columns of a complete QR have no gradient: use mode="reduced"')
    if rows < columns:
        of_rest = of_r[..., rows:]
        square = _qr(a[..., :rows], [q, r[..., :rows]], [of_q + a[..., rows:] @ of_rest.mT, of_r[..., :rows]])
        return concat([square, q @ of_rest], axis=-1)
    inner = r @ of_r.mT - of_q.mT @ q
    return linalg.solve(r, (of_q + q @ (tril(inner) + tril(inner, k=-1).mT)).mT).mT


def _svd(a: Tensor, parts: Parts, gradients: Parts) -> Tensor:
    """Spare singular vectors are arbitrary, so they count as constants."""
    if len(parts) == 1:
        left, _, right = linalg.svd(a, full_matrices=False)
        return (left * gradients[0][..., None, :]) @ right
    count = min(a.shape[-2:])
    (left, values, right), (of_left, of_values, of_right) = (
        (u[..., :count], s[..., None, :], vh[..., :count, :]) for u, s, vh in (parts, gradients)
    )
    turn_left, turn_right = left.mT @ of_left, right @ of_right.mT
    turns = (turn_left - turn_left.mT) * values + values.mT * (turn_right - turn_right.mT)
    inner = _over_gaps(turns, parts[1] ** 2) + _identity(turns) * of_values
    divisors = where(values == 0, 1, values)
    outside = ((of_left - left @ turn_left) / divisors) @ right + (left / divisors) @ (
        of_right - turn_right.mT @ right
    )
    return left @ inner @ right + outside


_DECOMPOSITIONS: dict[str, Callable[[Tensor, Parts, Parts], Tensor]] = {
    "cholesky": _cholesky,
    "det": _det,
    "inv": lambda a, parts, gradients: -parts[0].mT @ gradients[0] @ parts[0].mT,
    "slogdet": lambda a, parts, gradients: gradients[1][..., None, None] * linalg.inv(a).mT,
    **dict.fromkeys(("eigh", "eigvalsh"), _eigh),
    **dict.fromkeys(("qr", "qr_complete"), _qr),
    **dict.fromkeys(("svd", "svd_complete", "svdvals"), _svd),
}


def _decomposition(step: Backward, position: int) -> Tensor:
    name, (a,) = step.entry.op, step.operands
    if a.dtype.kind == "c":
        raise Unsupported(f"{name} has a gradient for real matrices only")
    return _DECOMPOSITIONS[name](a, *(linalg.split(name, a.shape, x) for x in (step.result, step.gradient)))


def _solve(step: Backward, position: int) -> Tensor:
    of_b = linalg.solve(conjugate(step.operands[0]).mT, step.gradient)
    return of_b if position else -of_b @ conjugate(step.result).mT


def _transform(step: Backward, position: int) -> Tensor:
    """The adjoint of an unscaled transform is the opposite one."""
    name, n, size = step.entry.op, step.attrs.n, step.operands[0].shape[-1]
    if name == "irfft":
        # Every frequency but the first and the middle one stands for its mirror image too.
        mirrored = arange(n // 2 + 1, device=step.gradient.device) * 2 % n != 0
        whole = fft.rfft(step.gradient) * where(mirrored, 2.0, 1.0)
    else:
        whole = fft.fft(step.gradient) if name == "ifft" else fft.ifft(step.gradient, n=n, norm="forward")
    return pad(whole[..., :size], [(0, 0)] * (whole.ndim - 1) + [(0, max(0, size - whole.shape[-1]))])


RULES: dict[str, Rule] = {
    **dict.fromkeys(DECOMPOSITIONS, _decomposition),
    **dict.fromkeys(TRANSFORMS, _transform),
    "solve": _solve,
}
