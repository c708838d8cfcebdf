"""How values are held. PyTorch has few kernels for unsigned words, so those are held as signed ones."""

from array import array
from collections.abc import Callable, Sequence
from operator import add

import torch
from torch import Tensor

from tensorbroker_protocol.ops.dtypes import REAL_FLOATS
from tensorbroker_protocol.ops.views import View
from tensorbroker_worker.backends.torch.compiler.steps import WIDTHS, Operand, Step

Function = Callable[..., Tensor]

WORDS = frozenset({"uint16", "uint32", "uint64"})
TRUE: dict[str, torch.dtype] = {name: getattr(torch, name) for name in WIDTHS}
HELD = {name: TRUE[name[1:] if name in WORDS else name] for name in WIDTHS}


def from_bytes(data: Tensor, dtype: str) -> Tensor:
    """Any byte but 0 is true, and PyTorch's kernels expect 1."""
    if data.storage_offset() % WIDTHS[dtype]:
        data = data.clone()
    return data != 0 if dtype == "bool" else data.view(HELD[dtype])


def as_bytes(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def part(x: Tensor, first: int, count: int) -> Tensor:
    return x.as_strided((count,), (1,), x.storage_offset() + first)


def copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def forwards(view: View) -> tuple[Function, list[int]]:
    """PyTorch has no negative strides. A function that gives the view with such axes reversed, and those axes."""
    shape = view.shape
    if not view.size:
        return lambda x: x.new_empty(shape), []
    strides = [abs(stride) if size > 1 else 1 for size, stride in zip(shape, view.strides)]
    axes = [axis for axis, stride in enumerate(view.strides) if stride < 0 and shape[axis] > 1]
    if start := view.bounds()[0]:
        return lambda x: x.as_strided(shape, strides, x.storage_offset() + start), axes
    return lambda x: x.as_strided(shape, strides), axes


def viewer(view: View) -> Function:
    show, axes = forwards(view)
    return (lambda x: show(x).flip(axes)) if axes else show


def reader(x: Operand) -> Function:
    """Of an operand, in its base. A weight of bfloat16 is held as words."""
    show = viewer(x.view)
    return (lambda base: show(base).view(torch.bfloat16)) if x.dtype == "bfloat16" else show


def signed_order(x: Tensor) -> Tensor:
    """Unsigned words as signed ones of the same order, and back."""
    return x ^ torch.iinfo(x.dtype).min


def sort_keys(x: Tensor, dtype: str) -> Tensor:
    """Integers in NumPy's order, in which NaN is last whatever its sign, and the two zeros are equal."""
    if dtype in REAL_FLOATS:
        bits = x.abs().view(TRUE[dtype.replace("float", "int")])
        return torch.where(x < 0, -bits, bits).masked_fill(x.isnan(), torch.iinfo(bits.dtype).max)
    return signed_order(x) if dtype in WORDS else x.view(torch.uint8) if dtype == "bool" else x


def fused_arguments(
    step: Step, bases: Sequence[Tensor], values: dict[int, Tensor], device: torch.device
) -> tuple[Tensor, "array[int]"]:
    """A fused step's result, and the array that its kernel takes. It puts the step's extras among the values.

    A result that has a tensor there already is stored in that.
    """
    results = []
    for value, spec in () if step.in_place else ((step.value, step.spec), *step.extras):
        if value not in values:
            values[value] = torch.empty(spec.size, dtype=HELD[spec.dtype], device=device)
        results.append(values[value])
    operands = map(add, map(Tensor.data_ptr, bases), step.attrs.offsets)
    words = [*map(Tensor.data_ptr, results), *operands, *step.attrs.numbers, 0]  # the struct may end in padding
    return (results or bases)[0], array("q", words)
