"""Copies that let one graph serve tensors at any addresses, as a training step's state is at new ones each time.

The graph's first kernels copy such inputs to temporaries, and its last ones copy the outputs to new tensors.
Each run sends a table of those addresses to the port, with its other bytes.
"""

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate

from torch import Tensor

from tensorbroker_protocol.ops.dtypes import Spec
from tensorbroker_worker.backends.torch.card.kernels import Module
from tensorbroker_worker.backends.torch.compiler.steps import Code, Step, Traits, whole
from tensorbroker_worker.backends.torch.compiler.texts import kernel_of

ADDRESS_BYTES = 8
_COPIES = 128  # of one launch, whose arguments must fit in 4 KiB
_BLOCK_BYTES = 2**13
_LEAST_STEPS = 16
_SECONDS_PER_STEP = 2e-6  # about a tenth of what it takes to start a step without a graph
_PART_OF_MEMORY = 32


def affordable_bytes(code: Code, traits: Traits) -> int:
    """Of a program's inputs that are worth copying for the sake of a graph, and as many of its outputs."""
    if len(code.steps) < _LEAST_STEPS or code.has_state:
        return 0
    copied = len(code.steps) * _SECONDS_PER_STEP * traits.bytes_per_second / 2
    return min(int(copied), traits.memory_bytes // _PART_OF_MEMORY)


def _step(tensors: Sequence[Tensor], is_from_table: bool) -> Step:
    unused, spec = [0] * (_COPIES - len(tensors)), Spec("uint8", (0,))
    sizes = [tensor.nbytes for tensor in tensors] + unused
    *firsts, blocks = [0, *accumulate([-(-size // _BLOCK_BYTES) for size in sizes])]
    numbers = (*map(Tensor.data_ptr, tensors), *unused, *sizes, *firsts, is_from_table)
    step = Step(0, "copies", (), (whole(0, spec),), spec, in_place=True)
    constants = {"COPIES": _COPIES, "BLOCK_BYTES": _BLOCK_BYTES}
    return step._replace(op="fused", attrs=kernel_of(step, constants, ["copies.cu"], max(1, blocks), numbers))


NOTHING = _step((), False)


def table_of(tensors: Iterable[Tensor | None]) -> bytes:
    return array("q", [tensor.data_ptr() for tensor in tensors if tensor is not None]).tobytes()


def start(module: Module, table: Tensor, tensors: Sequence[Tensor], *, is_from_table: bool) -> Tensor:
    """`table` is bytes, which will begin with an address for each of the tensors. Returns the rest of it."""
    for first in range(0, len(tensors), _COPIES):
        module.launch(_step(tensors[first : first + _COPIES], is_from_table), table[first * ADDRESS_BYTES :])
    return table[len(tensors) * ADDRESS_BYTES :]
