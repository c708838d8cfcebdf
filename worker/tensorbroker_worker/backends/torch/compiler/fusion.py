"""Joins chains of elementwise steps into one kernel each. Sizes and strides are arguments, so shapes share text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorbroker_protocol.views import View
from tensorbroker_worker.backends.torch.compiler import expressions
from tensorbroker_worker.backends.torch.compiler.expressions import TYPES, loaded, stored_type, to_store
from tensorbroker_worker.backends.torch.compiler.steps import WIDTHS, Operand, Step

THREADS = 256
_LANES = 4  # elements for each thread, where rows are multiples of it
_MAX_OPS = 96
_MAX_LEAVES = 24
_MAX_AXES = 8


class Kernel(NamedTuple):
    """Its argument is an array of 64-bit words: the result's address, each operand's, and `numbers`."""

    text: str
    name: str
    threads: int
    offsets: tuple[int, ...]  # in bytes, of each operand in its base
    numbers: tuple[int, ...]


@dataclass(eq=False)
class _Group:
    root: Step
    members: list[Step] = field(default_factory=list)  # last first, with operands of the root's shape
    leaves: int = 1


def fuse(steps: Sequence[Step], stored: Collection[int]) -> list[Step]:
    """A step joins the kernel that all of its readers are in, if each reads its elements in order."""
    wanted_by: dict[int, _Group | None] = dict.fromkeys(stored)
    sizes = {step.value: step.spec.size for step in steps}
    result: list[Step | _Group] = []
    for step in reversed(steps):
        group, operands = None, step.operands
        if _fuses(step):
            group = wanted_by.get(step.value)
            has_room = group and len(group.members) < _MAX_OPS and group.leaves + len(operands) <= _MAX_LEAVES
            if not (group and has_room and (operands := _spread(step, group.root.spec.shape))):
                result.append(group := _Group(step))
                operands = _spread(step, step.spec.shape)
            group.members.append(step._replace(operands=operands))
            group.leaves += len(operands) - 1
        else:
            result.append(step)
        for base, _, view in operands:
            joins = wanted_by.get(base, group) is group and base in sizes and view.covers(sizes[base])
            wanted_by[base] = group if joins else None
    return [_fused(item) if isinstance(item, _Group) else item for item in reversed(result)]


def _fuses(step: Step) -> bool:
    axes = sum(size > 1 for size in step.spec.shape)
    return bool(step.spec.size) and axes <= _MAX_AXES and expressions.template(step) is not None


def _spread(step: Step, shape: tuple[int, ...]) -> tuple[Operand, ...]:
    """The operands, with an element for each of a result of this shape. Empty if strides cannot say that."""
    operands = []
    for operand in step.operands:
        if (view := operand.view.broadcast(step.spec.shape).reshaped(shape)) is None:
            return ()
        operands.append(operand._replace(view=view))
    return tuple(operands)


def _fused(group: _Group) -> Step:
    root, members = group.root, group.members[::-1]
    names = {step.value: f"v{number}" for number, step in enumerate(members)}
    leaves = list(dict.fromkeys(x for step in members for x in step.operands if x.base not in names))
    sizes, strides = _merged(root.spec.shape, [leaf.view for leaf in leaves])
    lanes = 1 if sizes[-1] % _LANES else _LANES
    reach = max([root.spec.size, *(leaf.view.bounds()[1] for leaf in leaves)])
    index = "int" if reach < 2**31 - THREADS * _LANES else "long long"
    numbers: list[int] = []

    def argument(number: int) -> str:
        numbers.append(number)
        return f"({index})given.at[{len(leaves) + len(numbers)}]"

    lines = [f"{index} first = (({index})blockIdx.x * {THREADS} + threadIdx.x) * {lanes};"]
    lines += [f"if (first >= {argument(root.spec.size)}) return;", f"unsigned {index} rest = first;"]
    for axis in range(len(sizes) - 1, 0, -1):
        size = argument(sizes[axis])
        lines += [f"{index} i{axis} = rest % (unsigned {index}){size};", f"rest /= (unsigned {index}){size};"]
    lines.append(f"{index} i0 = rest;")
    reads = {}
    for number, (leaf, own) in enumerate(zip(leaves, strides)):
        kind, name = stored_type(leaf.dtype), f"x{number}"
        at = "".join(f" + i{axis} * {argument(stride)}" for axis, stride in enumerate(own) if stride)
        address = f"((const {kind}*)given.at[{1 + number}]{at})"
        if own[-1] == 1 and not any(stride % lanes for stride in (*own[:-1], leaf.view.offset)):
            lines.append(f"Pack<{kind}, {lanes}> {name} = *(const Pack<{kind}, {lanes}>*){address};")
            reads[leaf] = loaded(leaf.dtype, f"{name}.at[lane]")
        else:
            lines.append(f"const {kind}* {name} = {address};")
            reads[leaf] = loaded(leaf.dtype, f"{name}[lane * {argument(own[-1])}]" if own[-1] else f"*{name}")
    pack = f"Pack<{stored_type(root.spec.dtype)}, {lanes}>"
    lines += [f"{pack} result;", "#pragma unroll", f"for (int lane = 0; lane < {lanes}; lane++) {{"]
    for step in members:
        dtype, text = step.spec.dtype, expressions.template(step) or ""
        value = f"({TYPES[dtype]})({text.format(*[names.get(x.base) or reads[x] for x in step.operands])})"
        if step is members[-1]:
            lines.append(f"result.at[lane] = {to_store(dtype, value)};")
        else:
            lines.append(f"{TYPES[dtype]} {names[step.value]} = {loaded(dtype, to_store(dtype, value))};")
    lines += ["}", f"(({pack}*)given.at[0])[first / {lanes}] = result;", "}"]
    head = f'extern "C" __global__ void fused(Pack<long long, {1 + len(leaves) + len(numbers)}> given) {{'
    kernel = Kernel(
        "\n".join([head, *lines]),
        members[0].op if len(members) == 1 else "elementwise",
        root.spec.size // lanes,
        tuple(leaf.view.offset * WIDTHS[leaf.dtype] for leaf in leaves),
        tuple(numbers),
    )
    return Step(root.value, "fused", kernel, tuple(leaves), root.spec)


def _merged(shape: tuple[int, ...], views: Sequence[View]) -> tuple[list[int], list[list[int]]]:
    """The sizes and each view's strides, with neighbouring axes joined where all views step evenly."""
    sizes: list[int] = []
    strides: list[list[int]] = [[] for _ in views]
    for axis, size in enumerate(shape):
        if size == 1:
            continue
        joins = bool(sizes) and all(own[-1] == size * view.strides[axis] for own, view in zip(strides, views))
        sizes.append(size * sizes.pop() if joins else size)
        for own, view in zip(strides, views):
            own[len(sizes) - 1 :] = [view.strides[axis]]
    return (sizes, strides) if sizes else ([1], [[0] for _ in views])
