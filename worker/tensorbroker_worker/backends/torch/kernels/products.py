"""Matrix products. A card has no kernels for integers, so those go through float64, digit by digit."""

from collections.abc import Callable, Generator, Iterator
from itertools import product
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from tensorbroker_protocol.ops.dtypes import INTEGERS
from tensorbroker_protocol.ops.rules import Product
from tensorbroker_protocol.ops.views import broadcast_shapes
from tensorbroker_worker.backends.torch.compiler.costs import DIGIT_BITS, block_of, digits
from tensorbroker_worker.backends.torch.compiler.steps import HALVES, Step
from tensorbroker_worker.backends.torch.kernels.tensors import HELD

_EXACT_DEPTH = 2**20
_THIN, _LONGEST_RUN = 4, 256


def matmul(step: Step, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return _product(step, a, b, dtype := HELD[step.spec.dtype]).to(dtype)
    if a.is_cpu:
        return _with_epilogue(step, _product(step, a, b, a.dtype), bias).to(a.dtype)
    factors = a.reshape(-1, a.shape[-1]), b.reshape(b.shape[-2:])
    return (
        torch._addmm_activation(bias, *factors, use_gelu=True) if step.attrs.gelu else torch.addmm(bias, *factors)
    )


def _with_epilogue(step: Step, result: Tensor, bias: Tensor) -> Tensor:
    result = result.add_(bias)
    return functional.gelu(result, approximate="tanh") if step.attrs.gelu else result


def in_blocks(step: Step, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Generator[Tensor | None]:
    """Yields None after each block, and at last the result."""
    shape, (*block, depth) = step.spec.shape, block_of(step)
    result = a.new_empty(shape, dtype=HELD[step.spec.dtype])
    wide = torch.float32 if step.spec.dtype in HALVES else result.dtype
    a, b = (x[(None,) * (len(shape) - x.ndim)] for x in (a, b))
    for starts in product(*map(range, [0] * len(shape), shape, block)):
        *batch, rows, columns = cuts = [slice(start, start + size) for start, size in zip(starts, block)]
        left, right = (x[(*(cut if n > 1 else slice(None) for cut, n in zip(batch, x.shape)),)] for x in (a, b))
        total = None
        for at in range(0, a.shape[-1] or 1, depth):
            term = _product(step, left[..., rows, at : at + depth], right[..., at : at + depth, columns], wide)
            total = term if total is None else total.add_(term)
            yield None
        result[(*cuts,)] = total
    yield result if bias is None else _with_epilogue(step, result, bias)


def by_panels(
    step: Step, factors: Callable[..., Iterator[tuple[Tensor, Tensor]]], *operands: Tensor
) -> Generator[Tensor | None]:
    """Yields None after each panel, and at last the result."""
    plain, end = step._replace(attrs=Product()), 0
    result = operands[0].new_zeros((*operands[0].shape[:-1], step.spec.shape[-1]))
    for a, b in factors(*operands):
        end = b.shape[1] + (0 if step.attrs.by_depth else end)
        result[..., end - b.shape[1] : end] += _product(plain, a, b, result.dtype).to(result.dtype)
        yield None
    yield result


def _product(step: Step, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """In this dtype or a wider one."""
    if step.spec.dtype in INTEGERS:
        return _of_integers(a, b, digits(step.spec.dtype))
    if a.is_cpu and a.element_size() == 2:
        return _of_floats(a.float(), b.float(), torch.float32)
    if step.attrs.precision != "tf32":
        return _of_floats(a, b, dtype)
    # The setting is the process's. Only one thread starts a card's products of float32.
    torch.set_float32_matmul_precision("high")
    try:
        return _of_floats(a, b, dtype)
    finally:
        torch.set_float32_matmul_precision("highest")


def _of_floats(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if prod(b.shape[:-2]) == 1:
        a, b, multiply = a.reshape(prod(batch) * rows, depth), b.reshape(depth, columns), torch.mm
    else:
        a, b = (x.expand(*batch, -1, -1).reshape(prod(batch), *x.shape[-2:]) for x in (a, b))
        multiply = torch.bmm
    if _is_thin(a, a.shape[-2], b):
        multiply = _in_runs
    result = multiply(a, b) if dtype == a.dtype else multiply(a, b, out_dtype=dtype)
    return result.view(*batch, rows, columns)


def _is_thin(a: Tensor, rows: int, b: Tensor) -> bool:
    return bool(a.is_cpu) and min(rows, b.shape[-1]) <= _THIN and a.shape[-1] > 4 * _LONGEST_RUN


def _in_runs(a: Tensor, b: Tensor) -> Tensor:
    """The CPU's kernels for a thin product keep one running total, whose error grows with the depth."""
    if a.shape[-2] > b.shape[-1]:
        return _in_runs(b.mT, a.mT).mT.contiguous()  # which is several times as fast
    count, rest = divmod(a.shape[-1], _LONGEST_RUN)
    left = a[..., rest:].unflatten(-1, (count, _LONGEST_RUN)).transpose(-2, -3)
    total = (left @ b[..., rest:, :].unflatten(-2, (count, _LONGEST_RUN))).sum(-3)
    return total.add_(a[..., :rest] @ b[..., :rest, :]) if rest else total


def _of_integers(a: Tensor, b: Tensor, count: int) -> Tensor:
    total = a.new_zeros((), dtype=torch.int64)
    for at in range(0, a.shape[-1] or 1, _EXACT_DEPTH):
        left, right = (
            _digits(x, count) for x in (a[..., at : at + _EXACT_DEPTH], b[..., at : at + _EXACT_DEPTH, :])
        )
        for low, high in product(range(count), repeat=2):
            if low + high < count:
                term = _of_floats(left[low], right[high], torch.float64).long()
                total = total + (term << (DIGIT_BITS * (low + high)))
    return total


def _digits(x: Tensor, count: int) -> list[Tensor]:
    """The last keeps the sign."""
    lower = [(x >> (DIGIT_BITS * place)) & (2**DIGIT_BITS - 1) for place in range(count - 1)]
    return [digit.double() for digit in (*lower, x >> (DIGIT_BITS * (count - 1)))]
