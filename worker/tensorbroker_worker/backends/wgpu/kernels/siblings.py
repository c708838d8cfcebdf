"""Finds the products that can share a kernel, because they have the same left operand."""

from collections.abc import Hashable, Sequence

from tensorbroker_worker.backends.subgraph import Subgraph
from tensorbroker_worker.backends.wgpu.codegen.expression import Kernel
from tensorbroker_worker.backends.wgpu.kernels.matmul import Factors, Product

_MAX_SIBLINGS = 4


def with_products(subgraph: Subgraph, kernels: Sequence[Kernel], max_loads: int) -> list[Kernel | Product]:
    """The kernels in order, with each matmul as a Product. One joins an earlier sibling if it can run that soon."""
    steps: list[Kernel | list[Factors]] = []
    families: dict[Hashable, tuple[int, list[Factors]]] = {}  # each with its step
    written: dict[int, int] = {}  # by memory, the last step that writes it
    used: dict[int, int] = {}  # and the last that reads or writes it
    for kernel in kernels:
        reads = {subgraph.memory_of(buffer_id) for buffer_id in _reads(kernel)}
        output, step = subgraph.memory_of(kernel.output), len(steps)
        if kernel.anchor is None or kernel.anchor.op != "matmul":
            steps.append(kernel)
        else:
            factors = Factors(kernel)
            earlier, family = families.get(factors.kinship, (-1, []))
            waits_for = max([used.get(output, -1), *(written.get(memory, -1) for memory in reads)])
            if factors.kinship is not None and waits_for < earlier and _has_room([*family, factors], max_loads):
                family.append(factors)
                step = earlier
            else:
                steps.append(family := [factors])
                families[factors.kinship] = (step, family)
        written[output] = step
        used.update({memory: max(step, used.get(memory, step)) for memory in (output, *reads)})
    return [Product(step) if isinstance(step, list) else step for step in steps]


def _reads(kernel: Kernel) -> list[int]:
    expressions = (kernel.result, *kernel.operands, *(stage.operand for stage in kernel.stages))
    return [load.buffer_id for x in expressions for load in x.loads if load.buffer_id is not None]


def _has_room(family: Sequence[Factors], max_loads: int) -> bool:
    """Each sibling's output takes a binding too."""
    return len(family) <= _MAX_SIBLINGS and sum(len(_reads(one.kernel)) + 1 for one in family) <= max_loads + 1
