"""Kernels whose texts are in `cuda/`. Those lack only the types and the sizes that a model never changes."""

from collections.abc import Mapping, Sequence
from importlib.resources import files

from tensorbroker_worker.backends.torch.compiler.source import THREADS, Kernel
from tensorbroker_worker.backends.torch.compiler.steps import WIDTHS, Operand, Step, Traits

CHUNK_BYTES = 16  # the widest load
_TEXTS = {path.name: path.read_text() for path in (files(__package__) / "cuda").iterdir() if path.is_file()}
_LEAST_CAPABILITY = {"float16": 75, "bfloat16": 80, "float32": 80}


def has_tensor_cores(traits: Traits, dtype: str) -> bool:
    return dtype in _LEAST_CAPABILITY and traits.capability >= _LEAST_CAPABILITY[dtype]


def strides_of(x: Operand) -> list[int]:
    return [stride * (size > 1) for size, stride in zip(x.view.shape, x.view.strides)]


def is_aligned(x: Operand, count: int) -> bool:
    """Can its rows be read so many elements at a time?"""
    *outer, inner = strides_of(x)
    return inner == 1 and not any(n % count for n in (x.view.shape[-1], x.view.offset, *outer))


def kernel_of(
    step: Step,
    constants: Mapping[str, object],
    names: Sequence[str],
    blocks: int,
    numbers: tuple[int, ...],
    block: int = THREADS,
) -> Kernel:
    head = "".join(f"#define {name} {value}\n" for name, value in {**constants, "BLOCK": block}.items())
    offsets = tuple(x.view.offset * WIDTHS[x.dtype] for x in step.operands)
    return Kernel(head + "".join(_TEXTS[name] for name in names), step.op, blocks, offsets, numbers, block=block)
