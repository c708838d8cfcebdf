"""Elementwise ops and casts. No result shares an operand's memory."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from tensorbroker_protocol.ops.dtypes import COMPLEX, FLOATS, INTEGERS, REAL_FLOATS
from tensorbroker_worker.backends.torch.compiler.steps import REDONE_ON_HOST
from tensorbroker_worker.backends.torch.kernels.tensors import HELD, TRUE, WORDS, Function, copy, signed_order

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_RENAMED = {"equal": "eq", "bitwise_invert": "bitwise_not"}
# PyTorch's vector kernels for these overflow too soon, or miss the last bit.
_INEXACT_ON_CPU = frozenset({"cosh", "floor_divide", "remainder", "sinh", "sqrt"})


def elementwise(op: str, dtype: str, on_cpu: bool) -> Function:
    """`dtype` is the operands'."""
    if on_cpu and dtype in FLOATS and op in _INEXACT_ON_CPU:
        return lambda *operands: torch.from_numpy(np.asarray(getattr(np, op)(*map(Tensor.numpy, operands))))
    if dtype in REAL_FLOATS:
        own = _ON_FLOATS
    else:
        own = _ON_COMPLEX if dtype in COMPLEX else _ON_WORDS if dtype in WORDS else _ON_INTEGERS
    function = own.get(op) or getattr(torch, _RENAMED.get(op, op))
    if dtype in COMPLEX and op in REDONE_ON_HOST:
        return partial(_with_numpys_infinities, function, getattr(np, op))
    if op == "abs" and dtype == "bool":
        return copy
    if dtype == "float16" and op in ("floor_divide", "logaddexp", "pow", "remainder"):
        return lambda a, b: function(a.float(), b.float()).half()
    return function


def cast(source: str, target: str, x: Tensor) -> Tensor:
    if target == "bool":
        return x != 0
    if source in COMPLEX and target not in COMPLEX:
        x = x.real
    if x.dtype == torch.float64 and target == "float16":
        # PyTorch rounds to float32 first. Rounded there to an odd last bit, no value becomes a tie.
        back = (single := x.float()).double()
        x = ((single.view(torch.int32) - (back.abs() > x.abs()).int()) | (back != x)).view(torch.float32)
    x = x.view(TRUE[source]) if source in WORDS else x
    if x.is_floating_point() and target in INTEGERS and target != "uint64":
        x = x.long()  # so that it wraps on a card as on a processor
    return x.to(TRUE[target], copy=True, memory_format=torch.contiguous_format).view(HELD[target])


def _float_remainder(a: Tensor, b: Tensor) -> Tensor:
    rest = torch.remainder(a, b)
    return torch.where(rest == 0, rest.copysign(b), rest)


def _float_power(base: Tensor, exponent: Tensor) -> Tensor:
    number = exponent.item() if exponent.is_cpu and not exponent.ndim else None
    return base ** (number if number == 2 or (number == 3 and base.dtype == torch.float32) else exponent)


def _with_numpys_infinities(function: Function, numpys: np.ufunc, *operands: Tensor) -> Tensor:
    """It waits for a card, so no graph can hold it."""
    odd = ~(result := function(*operands)).isfinite()
    for x in operands:
        odd |= ~x.isfinite()
    if odd.any():
        with np.errstate(all="ignore"):
            redone = numpys(*[x.expand_as(odd)[odd].cpu().numpy() for x in operands])
        result[odd] = torch.from_numpy(redone).to(result.device)
    return result


def _on_parts(function: Function, *operands: Tensor) -> Tensor:
    """PyTorch's complex sums multiply by 1, which makes NaN beside an infinity."""
    return torch.view_as_complex(function(*map(torch.view_as_real, operands)).contiguous())


def _divisor(b: Tensor) -> Tensor:
    """Dividing by 0 raises, and dividing the least integer by -1 kills the process."""
    return b.masked_fill((b == 0) | (b == -1) if b.is_signed() else b == 0, 1)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(_divisor(b) == b, torch.floor_divide(a, _divisor(b)), a * b)


def _shift_words(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, a, _halved(a) >> (b - 1))


def _halved(words: Tensor) -> Tensor:
    return (words >> 1) & torch.iinfo(words.dtype).max


def _divide_words(a: Tensor, b: Tensor) -> Tensor:
    """Half of `a` is not negative, and twice its quotient is short by at most 1."""
    near = torch.where(b > 0, torch.floor_divide(_halved(a), b.clamp(min=1)) * 2, 0)
    return near + ((signed_order(a - near * b) >= signed_order(b)) & (b != 0))


def _power_of_words(base: Tensor, exponent: Tensor) -> Tensor:
    """Powers of an odd word repeat within a quarter of the range, and those of an even one are 0 by then."""
    most = torch.iinfo(exponent.dtype).max
    return base ** torch.where(exponent < 0, (exponent & most) | (most // 2 + 1), exponent)


def _in_order(function: Function, a: Tensor, b: Tensor) -> Tensor:
    result = function(signed_order(a), signed_order(b))
    return result if result.dtype == torch.bool else signed_order(result)


def _threefry(key: Tensor, counter: Tensor) -> Tensor:
    keys = [key.int(), (key >> 32).int()]
    keys.append(keys[0] ^ keys[1] ^ 0x1BD11BDA)
    low, high = counter.int() + keys[0], (counter >> 32).int() + keys[1]
    for number in range(20):
        low += high
        turn = _ROTATIONS[number % 8]
        high = ((high << turn) | ((high >> (32 - turn)) & (2**turn - 1))) ^ low
        if number % 4 == 3:
            low += keys[(number // 4 + 1) % 3]
            high += keys[(number // 4 + 2) % 3] + (number // 4 + 1)
    return (low.long() & 0xFFFFFFFF) | (high.long() << 32)


_UNCHANGED: dict[str, Function] = dict.fromkeys(("conj", "positive", "real"), copy)
_ON_FLOATS: dict[str, Function] = {
    **_UNCHANGED,
    "pow": _float_power,
    "remainder": _float_remainder,
    "sign": lambda x: torch.where(x.isnan(), x, x.sign()),
}
_ON_COMPLEX: dict[str, Function] = {
    **{op: partial(_on_parts, getattr(torch, op)) for op in ("add", "negative", "round", "subtract")},
    "conj": torch.conj_physical,
    # As on the NumPy engine, the special cases are the Array API's, which are those of exp.
    "expm1": lambda x: torch.where(x.isfinite(), x.expm1(), x.exp() - 1),
    "imag": lambda x: copy(x.imag),
    "positive": copy,
    "pow": lambda base, exponent: (base**exponent).masked_fill(exponent == 0, 1),
    "real": lambda x: copy(x.real),
    "sign": torch.sgn,
    "square": lambda x: x * x,
}
_ON_INTEGERS: dict[str, Function] = {
    **_UNCHANGED,
    **dict.fromkeys(("ceil", "floor", "round", "trunc"), _UNCHANGED["positive"]),
    "floor_divide": _floor_divide,
    "remainder": lambda a, b: torch.remainder(a, _divisor(b)),
}
_ORDERED = ("greater", "greater_equal", "less", "less_equal", "maximum", "minimum")
_ON_WORDS: dict[str, Function] = {
    **_ON_INTEGERS,
    **{op: partial(_in_order, getattr(torch, op)) for op in _ORDERED},
    "abs": copy,
    "bitwise_right_shift": _shift_words,
    "floor_divide": _divide_words,
    "from_bfloat16": lambda bits: bits.view(torch.bfloat16).float(),
    "pow": _power_of_words,
    "remainder": lambda a, b: (a - _divide_words(a, b) * b).masked_fill(b == 0, 0),
    "scramble": _threefry,
    "sign": lambda x: (x != 0).to(x.dtype),
}
